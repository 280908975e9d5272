//! The steps that the other nodes may not have taken yet.

use std::collections::{HashMap, VecDeque};

use ndwire_transport::Source;
use serde::{Deserialize, Serialize};

use crate::node::replies::{Asker, Replies};
use crate::protocol::{Answer, Step, StepCounts};
use crate::{Refusal, RefusalKind};

/// A model on one node keeps none.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Log {
    has_readers: bool,
    /// The number of the first of `steps`.
    start: u64,
    steps: VecDeque<Step>,
    /// The first step that each client has yet to be told.
    #[serde(skip)]
    cursors: HashMap<Source, u64>,
}

impl Log {
    pub fn new(nodes: usize) -> Self {
        Self { has_readers: nodes > 1, start: 0, steps: VecDeque::new(), cursors: HashMap::new() }
    }

    pub fn push(&mut self, step: Step) {
        if self.has_readers {
            self.steps.push_back(step);
        }
    }

    /// A client says how many steps the other nodes have taken.
    pub fn settle(&mut self, settled: StepCounts) -> Result<(), Refusal> {
        if self.has_readers && settled.max > self.start + self.steps.len() as u64 {
            let cause = "its first node has lost updates that the others have, \
                         as on an older copy of its data directory; start it on the current copy";
            return Err(RefusalKind::Storage.because(cause));
        }
        let count = self.steps.len().min(settled.min.saturating_sub(self.start) as usize);
        self.steps.drain(..count);
        self.start += count as u64;
        Ok(())
    }

    /// Sends a client the steps that it is to carry.
    pub fn tell(&mut self, asker: Asker, replies: &mut Replies) {
        if self.has_readers {
            let end = self.start + self.steps.len() as u64;
            let from = self.cursors.insert(asker.connection, end).unwrap_or(0).max(self.start);
            let steps = self.steps.range((from - self.start) as usize..).copied().collect();
            replies.send(asker, Answer::Steps(from, steps));
        }
    }

    /// The client is next told all steps that are not settled.
    pub fn forget(&mut self, connection: &Source) {
        if self.has_readers {
            self.cursors.remove(connection);
        }
    }
}
