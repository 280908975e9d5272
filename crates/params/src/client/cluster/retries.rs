//! Backoff between attempts.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use ndwire_transport::{Deadline, INTERRUPT_INTERVAL};

use super::is_interrupted;
use crate::ClientOptions;

/// The first wait before connecting again, which doubles up to the second.
const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(500)];
/// An attempt that outlasts the timeout was moving bytes, so the timeout starts again. That is
/// bounded, because a long transfer may break at the same point every time.
const MAX_TIMEOUT_RESTARTS: u32 = 3;

/// Spaces out the attempts after a failure, and ends them a timeout after the first one.
pub(in crate::client) struct Retries {
    timeout: Duration,
    /// When the timeout began, and when the latest attempt did.
    run: Option<(Instant, Instant)>,
    restart_count: u32,
    pause: Duration,
    /// The indexes of the links that have broken.
    pub broken_links: BTreeSet<usize>,
}

impl Retries {
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            run: None,
            restart_count: 0,
            pause: RETRY_PAUSES[0],
            broken_links: BTreeSet::new(),
        }
    }

    /// How long the latest attempt has lasted. `None` if it is the first.
    pub fn attempt_duration(&self) -> Option<Duration> {
        self.run.map(|(_, tried_at)| tried_at.elapsed())
    }

    /// Waits before the next attempt. False if there is to be none.
    pub fn pause(&mut self, options: &ClientOptions) -> bool {
        self.pause_until(Deadline::Never, options)
    }

    /// Like [`pause`](Self::pause), but the wait is cut short at `deadline`.
    pub fn pause_until(&mut self, deadline: Deadline, options: &ClientOptions) -> bool {
        if self.attempt_duration() > Some(self.timeout) && self.restart_count < MAX_TIMEOUT_RESTARTS
        {
            (self.run, self.pause) = (None, RETRY_PAUSES[0]);
            self.restart_count += 1;
        }
        let began_at = self.run.map_or_else(Instant::now, |(began_at, _)| began_at);
        let (mut left, slices) = (self.pause, deadline.slices());
        self.pause = (left * 2).min(RETRY_PAUSES[1]);
        while began_at.elapsed() < self.timeout && !is_interrupted(options) {
            std::thread::sleep(left.min(INTERRUPT_INTERVAL).min(slices.next_slice()));
            left = left.saturating_sub(INTERRUPT_INTERVAL);
            if left.is_zero() || slices.next_slice().is_zero() {
                self.run = Some((began_at, Instant::now()));
                return true;
            }
        }
        false
    }
}
