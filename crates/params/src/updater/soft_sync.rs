//! A version after a number of updates from anyone.

use std::num::NonZeroU32;

use crate::{Parameters, Update, Updater};

/// Sums updates from anyone until it has enough, then applies the sum.
pub struct SoftSyncUpdater {
    parameters: Parameters,
    required: usize,
    scales_by_staleness: bool,
    update_count: usize,
}

impl SoftSyncUpdater {
    /// An updater of `parameters`. It may divide each update by its staleness, if that is above 1.
    pub fn new(parameters: Parameters, updates: NonZeroU32, scales_by_staleness: bool) -> Self {
        Self { parameters, required: updates.get() as usize, scales_by_staleness, update_count: 0 }
    }
}

impl Updater for SoftSyncUpdater {
    super::usual_methods!(update_count);

    fn required_updates(&self) -> usize {
        self.required
    }

    fn update_count(&self) -> usize {
        self.update_count
    }

    fn is_async(&self) -> bool {
        true
    }

    fn update(&mut self, update: &Update<'_>) {
        let divisor = if self.scales_by_staleness { update.staleness.max(1) } else { 1 };
        if self.required == 1 && divisor == 1 && update.is_its_own_sum() {
            self.parameters.apply(update);
        } else {
            self.parameters.accumulate(update, 1.0 / divisor as f64);
        }
        self.update_count += 1;
    }

    fn reset(&mut self) {
        self.update_count = 0;
    }
}
