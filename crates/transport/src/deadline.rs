//! How long a blocking call may wait.

use std::time::{Duration, Instant};

/// How long the command, Python and a node's client wait unless they are told otherwise.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// When a blocking call gives up. A `Duration`, an `Instant` or an `Option<Duration>` converts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deadline {
    /// This long after the call first has to wait.
    After(Duration),
    /// At this moment.
    At(Instant),
    /// When no byte has moved for this long. It suits transfers of any size.
    Stalled(Duration),
    /// It never does.
    Never,
}

impl Deadline {
    /// Turns [`After`](Self::After) into [`At`](Self::At), so that several calls can share it.
    #[must_use]
    pub fn fixed(self) -> Self {
        match self {
            Self::After(span) => Instant::now().checked_add(span).map_or(Self::Never, Self::At),
            other => other,
        }
    }

    /// Cuts a wait into short ones, for a caller that must look at something else in between.
    pub fn slices(self) -> Slices {
        Slices { deadline: self.fixed(), progress: None, moved_at: Instant::now() }
    }
}

/// A long wait as a series of short ones.
///
/// ```
/// # use ndwire_transport::{Deadline, Subscription};
/// # let mut subscription = Subscription::open("udp://127.0.0.1:0", 1)?;
/// let mut slices = Deadline::Stalled(std::time::Duration::from_millis(200)).slices();
/// while subscription.wait(slices.next_slice()).is_err() {
///     let received: usize = subscription.arriving().iter().map(|it| it.received).sum();
///     println!("{received} bytes so far");
///     if !slices.goes_on(received as u64) {
///         break;
///     }
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Slices {
    deadline: Deadline,
    progress: Option<u64>,
    moved_at: Instant,
}

impl Slices {
    const LONGEST: Duration = Duration::from_millis(100);

    /// How long to wait next: 100 ms at most.
    pub fn next_slice(&self) -> Duration {
        self.left().min(Self::LONGEST)
    }

    /// Whether to wait for another slice. `progress` is any number that changes as bytes move.
    pub fn goes_on(&mut self, progress: u64) -> bool {
        if self.progress.replace(progress).is_some_and(|before| before != progress) {
            self.moved_at = Instant::now();
        }
        !self.left().is_zero()
    }

    fn left(&self) -> Duration {
        match self.deadline {
            Deadline::After(span) | Deadline::Stalled(span) => {
                span.saturating_sub(self.moved_at.elapsed())
            }
            Deadline::At(moment) => moment.saturating_duration_since(Instant::now()),
            Deadline::Never => Duration::MAX,
        }
    }
}

impl From<Duration> for Deadline {
    fn from(span: Duration) -> Self {
        Self::After(span)
    }
}

impl From<Instant> for Deadline {
    fn from(moment: Instant) -> Self {
        Self::At(moment)
    }
}

impl From<Option<Duration>> for Deadline {
    fn from(span: Option<Duration>) -> Self {
        span.map_or(Self::Never, Self::After)
    }
}
