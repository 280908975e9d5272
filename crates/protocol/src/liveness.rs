//! Deciding that a silent peer is gone.

use std::time::Duration;

use crate::Time;

/// Adds up a peer's silence, counting only the time in which this end was there to listen.
/// A process that was paused therefore does not blame its peers when it wakes.
#[derive(Debug)]
pub(crate) struct Liveness {
    silence: Duration,
    checked_at: Time,
}

impl Liveness {
    /// Timers run more often than this, so a longer step was a pause.
    const LONGEST_STEP: Duration = Duration::from_millis(500);

    pub fn heard_at(now: Time) -> Self {
        Self { silence: Duration::ZERO, checked_at: now }
    }

    pub fn silence(&mut self, now: Time) -> Duration {
        self.silence += (now - self.checked_at).min(Self::LONGEST_STEP);
        self.checked_at = now;
        self.silence
    }
}
