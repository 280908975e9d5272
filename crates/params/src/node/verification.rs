//! Catches a node that has started on an older copy of its data directory.
//!
//! Such a node must stage nothing: an edit that only the older copy has would be acknowledged, and
//! be missing from the current copy for good. So after a restart a node other than a model's first
//! takes part only once a client has shown it the first node's log. The first node in turn
//! compares its log with the others' step counts in every operation.

use std::net::SocketAddr;

use super::model::Model;
use crate::protocol::Step;
use crate::{Refusal, RefusalKind};

impl Model {
    pub fn is_verified(&self) -> bool {
        self.stored.as_ref().is_none_or(|stored| stored.is_verified)
    }

    /// `steps` are all that the first node still has, from the number `from` on. `address` is this
    /// node's.
    pub fn verify(
        &mut self,
        from: u64,
        steps: &[Step],
        address: SocketAddr,
    ) -> Result<(), Refusal> {
        let Some(stored) = self.stored.as_mut().filter(|it| !it.is_verified) else { return Ok(()) };
        let can_take = |step: &Step| match *step {
            Step::Apply(ticket) | Step::Keep(ticket) => self.shard.staged.contains(ticket),
            _ => true,
        };
        let taken_count = self.shard.steps_taken.checked_sub(from);
        if !taken_count.is_some_and(|count| steps.iter().skip(count as usize).all(can_take)) {
            return Err(RefusalKind::Storage.because(format!(
                "the node at {address} has lost updates that the model's first node has \
                 acknowledged, as on an older copy of its data directory; start it on the current copy"
            )));
        }
        stored.is_verified = true;
        Ok(())
    }
}
