//! When a pass is complete and its values are replicated.

mod asynchronous;
mod buffers;
mod parameters;
mod roster;
mod soft_sync;
mod stale_sync;
mod sum;
mod synchronous;
mod timed;

use std::collections::BTreeMap;
use std::time::Instant;

pub use asynchronous::AsyncUpdater;
pub(crate) use buffers::PendingBuffers;
pub(crate) use parameters::Tally;
pub use parameters::{Change, Parameters, Update};
use serde_json::Value;
pub use soft_sync::SoftSyncUpdater;
pub use stale_sync::SspUpdater;
pub use synchronous::SyncUpdater;
pub use timed::TimedUpdater;

use crate::{Holder, Refusal, WorkerId};

/// An updater's figures, by name.
pub type Figures = BTreeMap<String, Value>;

/// Takes a model's updates, and decides when they make a version.
///
/// After each [`update`](Self::update) a node asks [`should_replicate`](Self::should_replicate).
/// If so, it calls [`close_pass`](Self::close_pass), publishes the [`holders`](Self::holders) as
/// the next version, and calls [`reset`](Self::reset).
///
/// Each of a model's nodes has an updater, and all get those three calls in the same order. Only
/// the first node's is asked anything or told of workers, so its answers may depend on its clock.
///
/// `examples/own_updater.rs` has one.
pub trait Updater: Send {
    /// What it works on.
    fn parameters(&self) -> &Parameters;

    /// The same, to change.
    fn parameters_mut(&mut self) -> &mut Parameters;

    /// How many updates complete a pass.
    fn required_updates(&self) -> usize;

    /// The updates taken since the last reset.
    fn update_count(&self) -> usize;

    /// Whether workers go on without waiting for each other. If not, a node gives the updater one
    /// push of each worker in each pass, and a worker's read waits for the pass of its last push.
    fn is_async(&self) -> bool;

    /// Takes an update that was [admitted](Self::admit).
    fn update(&mut self, update: &Update<'_>);

    /// Clears the count. The values stay.
    fn reset(&mut self);

    /// The values that it updates.
    fn holders(&self) -> &[Holder] {
        self.parameters().holders()
    }

    /// Whether the pass is complete.
    fn is_ready(&self) -> bool {
        self.update_count() >= self.required_updates().max(1)
    }

    /// Whether subscribers are due the new values.
    fn should_replicate(&self) -> bool {
        self.is_ready()
    }

    /// Applies what the pass has [accumulated](Parameters::accumulate).
    fn close_pass(&mut self) {
        self.parameters_mut().step();
    }

    /// Refuses a push that it will not take, in this pass or a later one.
    fn admit(&mut self, _worker: Option<WorkerId>) -> Result<(), Refusal> {
        Ok(())
    }

    /// Refuses the leave of a worker that it does not count on.
    fn check_leave(&self, _worker: WorkerId) -> Result<(), Refusal> {
        Ok(())
    }

    /// Stops counting on an admitted worker, whose pushes it has all had.
    fn leave(&mut self, _worker: WorkerId) {}

    /// Counts on one more worker.
    fn join(&mut self, _worker: WorkerId) {}

    /// Whether a worker's read may be answered now.
    fn lets_read(&self, _worker: WorkerId) -> bool {
        true
    }

    /// When to call [`expire`](Self::expire).
    fn deadline(&self) -> Option<Instant> {
        None
    }

    /// The deadline has come. Afterwards it must have moved.
    fn expire(&mut self) {}

    /// Whether the holders change only as a pass is replicated. If not, a node keeps a snapshot
    /// of the published version for readers.
    fn changes_only_to_replicate(&self) -> bool {
        false
    }

    /// Its own state, for a node that stores models, which refuses an updater that has `None`.
    /// Its parameters are stored apart from this.
    fn save(&self) -> Option<Value> {
        None
    }

    /// Takes back what [`save`](Self::save) gave, when it has just been made.
    fn restore(&mut self, _saved: Value) -> serde_json::Result<()> {
        Ok(())
    }

    /// What readers are waiting for, to follow "which needs".
    fn waiting_for(&self) -> String {
        format!("{} more updates", self.required_updates().saturating_sub(self.update_count()))
    }

    /// The workers that others cannot go on without, or `None` if nobody is held up. Those that
    /// have never come are not listed.
    fn held_up_by(&self) -> Option<Vec<WorkerId>> {
        None
    }

    /// How far a worker has got, if that is not the count of its passes.
    fn clock(&self, _worker: WorkerId) -> Option<u64> {
        None
    }

    /// Its figures.
    fn status(&self) -> Figures {
        figures(self, [])
    }

    /// Its figures as a JSON object.
    fn to_json(&self) -> String {
        Value::from_iter(self.status()).to_string()
    }
}

/// The figures that every updater has, and `more`.
fn figures<const N: usize>(updater: &(impl Updater + ?Sized), more: [(&str, Value); N]) -> Figures {
    let figures = [
        ("workers", updater.required_updates().into()),
        ("accumulated_updates", updater.update_count().into()),
        ("is_ready", updater.is_ready().into()),
        ("is_async", updater.is_async().into()),
    ];
    figures.into_iter().chain(more).map(|(name, value)| (name.to_owned(), value)).collect()
}

/// The methods that are the same for every built-in updater, given the fields that it stores.
macro_rules! usual_methods {
    ($($field:ident),* $(; $resume:ident)?) => {
        fn save(&self) -> Option<serde_json::Value> {
            Some(serde_json::json!({ $(stringify!($field): self.$field),* }))
        }

        fn restore(&mut self, mut saved: serde_json::Value) -> serde_json::Result<()> {
            $(self.$field = serde_json::from_value(saved[stringify!($field)].take())?;)*
            $(self.$resume();)?
            Ok(())
        }

        fn parameters(&self) -> &Parameters {
            &self.parameters
        }

        fn parameters_mut(&mut self) -> &mut Parameters {
            &mut self.parameters
        }

        fn changes_only_to_replicate(&self) -> bool {
            true
        }
    };
}
use usual_methods;
