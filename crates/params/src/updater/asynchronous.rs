//! A version after every update.

use crate::{Parameters, Update, Updater};

/// Applies each update at once, and replicates it.
pub struct AsyncUpdater {
    parameters: Parameters,
    update_count: usize,
}

impl AsyncUpdater {
    /// An updater of `parameters`.
    pub fn new(parameters: Parameters) -> Self {
        Self { parameters, update_count: 0 }
    }
}

impl Updater for AsyncUpdater {
    super::usual_methods!(update_count);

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
        self.parameters.apply(update);
        self.update_count += 1;
    }

    fn reset(&mut self) {
        self.update_count = 0;
    }
}
