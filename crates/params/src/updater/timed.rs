//! A version at intervals.

use std::time::{Duration, Instant};

use crate::{Parameters, Update, Updater};

/// Sums updates, and applies the sum at the next multiple of its interval.
pub struct TimedUpdater {
    parameters: Parameters,
    every: Duration,
    began_at: Instant,
    due_at: Option<Instant>,
    is_due: bool,
    update_count: usize,
}

impl TimedUpdater {
    /// An updater of `parameters`, whose intervals start now.
    pub fn new(parameters: Parameters, every: Duration) -> Self {
        let began_at = Instant::now();
        Self { parameters, every, began_at, due_at: None, is_due: false, update_count: 0 }
    }

    fn start_timer(&mut self) {
        if self.update_count > 0 && self.due_at.is_none() {
            let now = Instant::now();
            let gone = (now - self.began_at).as_nanos().checked_rem(self.every.as_nanos());
            self.due_at =
                now.checked_add(self.every - Duration::from_nanos_u128(gone.unwrap_or(0)));
        }
    }
}

impl Updater for TimedUpdater {
    super::usual_methods!(update_count, is_due; start_timer);

    fn required_updates(&self) -> usize {
        1
    }

    fn update_count(&self) -> usize {
        self.update_count
    }

    fn is_async(&self) -> bool {
        true
    }

    fn update(&mut self, update: &Update<'_>) {
        self.parameters.accumulate(update, 1.0);
        self.update_count += 1;
        self.start_timer();
    }

    fn reset(&mut self) {
        (self.update_count, self.due_at, self.is_due) = (0, None, false);
    }

    fn is_ready(&self) -> bool {
        self.is_due
    }

    fn deadline(&self) -> Option<Instant> {
        self.due_at
    }

    fn expire(&mut self) {
        (self.is_due, self.due_at) = (self.update_count > 0, None);
    }
}
