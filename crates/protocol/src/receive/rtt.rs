//! The round-trip estimate that times repeated NAKs.

use std::time::Duration;

use crate::Time;

/// Used until the first sample.
const INITIAL_RETRY: Duration = Duration::from_millis(2);
/// Below this, scheduling noise would look like loss.
const SHORTEST_RETRY: Duration = Duration::from_micros(100);
const SAMPLE_INTERVAL: Duration = Duration::from_millis(1);
/// A longer sample says that a process was paused, not that the path is slow.
const LONGEST_SAMPLE: Duration = Duration::from_secs(1);

/// A smoothed round trip and its variation, with the weights of RFC 6298.
#[derive(Debug, Default)]
pub(super) struct RoundTrip {
    smoothed: Option<Duration>,
    variation: Duration,
    next_sample_at: Time,
}

impl RoundTrip {
    /// Whether to ask for a sample now.
    pub fn poll_request(&mut self, now: Time) -> bool {
        let due = now >= self.next_sample_at;
        if due {
            self.next_sample_at = now + SAMPLE_INTERVAL;
        }
        due
    }

    pub fn sample(&mut self, sample: Duration) {
        let sample = sample.min(LONGEST_SAMPLE);
        (self.smoothed, self.variation) = match self.smoothed {
            None => (Some(sample), sample / 2),
            Some(smoothed) => (
                Some((smoothed * 7 + sample) / 8),
                (self.variation * 3 + smoothed.abs_diff(sample)) / 4,
            ),
        };
    }

    pub fn smoothed(&self) -> Option<Duration> {
        self.smoothed
    }

    /// How long to wait for a repair before asking again.
    pub fn retry(&self) -> Duration {
        let estimate = |smoothed| smoothed + (self.variation * 4).max(SHORTEST_RETRY);
        self.smoothed.map_or(INITIAL_RETRY, estimate)
    }
}
