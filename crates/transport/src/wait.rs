//! The pace of a blocking call: spin, then yield, then sleep, until a deadline.

use std::time::{Duration, Instant};

use ndwire_protocol::Time;

use crate::{Deadline, INTERRUPT_INTERVAL, Interrupt, Options, Waiting, clock};

/// Waking from sleep costs about this much, so spinning longer would gain little.
const LONGEST_SPIN: Duration = Duration::from_micros(200);
/// Beyond this a spinning thread offers its core to others.
const SELFISH_SPIN: Duration = Duration::from_micros(20);
/// A yield that takes this long has let another thread run, so spinning would hold that one up.
const SHARED_YIELD: Duration = Duration::from_micros(2);
/// One that takes this long has lost the core to a thread that computes. A sleeper gets it back
/// sooner, so for a while the thread sleeps where it would have yielded.
const LOST_YIELD: Duration = Duration::from_micros(700);
const YIELD_REST: Duration = Duration::from_millis(20);

/// Why a wait ends without what it was for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stop {
    TimedOut,
    Interrupted,
}

/// What a waiting thread does before it looks again.
pub(crate) enum Pause {
    Spin,
    Yield,
    SleepUntil(Time),
}

/// Numbers that change when something happens.
#[derive(Clone, Copy, Default)]
pub(crate) struct Marks {
    /// Changes with the stream that is waited on, and puts off a [`Deadline::Stalled`].
    pub progress: u64,
    /// Changes with any work that the waiting thread does, and keeps it from sleeping.
    pub activity: u64,
}

/// One blocking call. It reads no clock until it has to wait.
pub(crate) struct Wait {
    deadline: Deadline,
    expires_at: Option<Time>,
    marks: Marks,
    active_at: Time,
    is_interruptible: bool,
}

impl Wait {
    #[inline]
    pub fn new(deadline: impl Into<Deadline>) -> Self {
        Self {
            deadline: deadline.into(),
            expires_at: None,
            marks: Marks::default(),
            active_at: Time::ZERO,
            is_interruptible: true,
        }
    }

    /// A short wait that tidies up, which must work after an interrupt too.
    pub fn to_the_end(deadline: impl Into<Deadline>) -> Self {
        Self { is_interruptible: false, ..Self::new(deadline) }
    }

    #[inline]
    pub fn has_begun(&self) -> bool {
        self.expires_at.is_some()
    }

    fn span(&self) -> Duration {
        match self.deadline {
            Deadline::After(span) | Deadline::Stalled(span) => span,
            Deadline::At(moment) => moment.saturating_duration_since(Instant::now()),
            Deadline::Never => Duration::MAX,
        }
    }
}

/// Remembers whether spinning has lately paid off for one publication or subscription.
pub(crate) struct Pacer {
    waiting: Waiting,
    interrupt: Option<Interrupt>,
    interrupt_asked_at: Time,
    /// How long the latest lull has lasted, and the two before it.
    lull: Duration,
    previous_lulls: [Duration; 2],
    shares_core: bool,
    yields_from: Time,
}

impl Pacer {
    pub fn new(options: &Options) -> Self {
        let (waiting, interrupt) = (options.waiting, options.interrupt.clone());
        Self {
            waiting,
            interrupt,
            interrupt_asked_at: Time::ZERO,
            lull: Duration::ZERO,
            previous_lulls: [Duration::ZERO; 2],
            shares_core: false,
            yields_from: Time::ZERO,
        }
    }

    #[inline]
    pub fn check_interrupt(&mut self, now: Time) -> Result<(), Stop> {
        if let Some(interrupt) = &self.interrupt
            && now - self.interrupt_asked_at >= INTERRUPT_INTERVAL
        {
            if interrupt.is_set() {
                return Err(Stop::Interrupted);
            }
            self.interrupt_asked_at = now;
        }
        Ok(())
    }

    /// What to do next. Every wait gets one look, however short it is.
    #[inline]
    pub fn pause(&mut self, wait: &mut Wait, marks: Marks) -> Result<Pause, Stop> {
        let now = clock::now();
        let is_first = !wait.has_begun();
        let before = std::mem::replace(&mut wait.marks, marks);
        let has_moved = marks.progress != before.progress;
        if is_first || (has_moved && matches!(wait.deadline, Deadline::Stalled(_))) {
            wait.expires_at = Some(now + wait.span());
        }
        if is_first || has_moved || marks.activity != before.activity {
            (wait.active_at, self.previous_lulls) = (now, [self.lull, self.previous_lulls[0]]);
        }
        let mut wake_at =
            wait.expires_at.filter(|&at| is_first || now < at).ok_or(Stop::TimedOut)?;
        if self.interrupt.is_some() && wait.is_interruptible && !is_first {
            self.check_interrupt(now)?;
            wake_at = wake_at.min(self.interrupt_asked_at + INTERRUPT_INTERVAL);
        }
        self.lull = now - wait.active_at;
        let pays_off = self.previous_lulls[0] < LONGEST_SPIN * 3;
        // Many threads that each spin a little in vain would keep the one that works from its core.
        let is_in_vain =
            self.shares_core || self.previous_lulls.iter().all(|&it| it > LONGEST_SPIN);
        let is_selfish = self.lull < SELFISH_SPIN && (is_first || !is_in_vain);
        Ok(if is_selfish || self.waiting == Waiting::Spin {
            Pause::Spin
        } else if self.lull < LONGEST_SPIN && pays_off && now >= self.yields_from {
            Pause::Yield
        } else {
            self.shares_core = false;
            Pause::SleepUntil(wake_at)
        })
    }

    /// Carries out a [`Pause::Yield`], and learns from it who else wants the core.
    pub fn yield_core(&mut self) {
        let before = clock::now();
        std::thread::yield_now();
        let now = clock::now();
        self.shares_core = (SHARED_YIELD..LOST_YIELD).contains(&(now - before));
        if now - before >= LOST_YIELD {
            self.yields_from = now + YIELD_REST;
        }
    }

    /// Notes the end of a sleep, which belongs to the lull.
    pub fn woke(&mut self, wait: &Wait) {
        self.lull = clock::now() - wait.active_at;
    }
}
