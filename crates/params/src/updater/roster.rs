//! The workers that an updater counts on.

use std::collections::BTreeSet;
use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

use crate::error::listed;
use crate::{Refusal, RefusalKind, WorkerId};

/// A number of seats, which go to the first workers that come.
#[derive(Serialize, Deserialize)]
pub(super) struct Roster {
    pub members: BTreeSet<WorkerId>,
    /// The seats that nobody has taken yet.
    pub unseen: usize,
    /// The number of seats at first, while all ids so far are below it.
    counted_from_zero: Option<u64>,
    gone: BTreeSet<WorkerId>,
}

impl Roster {
    pub fn new(workers: NonZeroU32) -> Self {
        let (members, gone) = Default::default();
        let counted_from_zero = Some(workers.get().into());
        Self { members, unseen: workers.get() as usize, counted_from_zero, gone }
    }

    pub fn len(&self) -> usize {
        self.members.len() + self.unseen
    }

    pub fn admit(&mut self, worker: Option<WorkerId>, updater: &str) -> Result<(), Refusal> {
        let refuse = |cause: String| RefusalKind::Worker.because(cause);
        let worker = worker
            .ok_or_else(|| refuse(format!("it is {updater}, so a push needs a worker id")))?;
        if self.unseen == 0 && !self.members.contains(&worker) {
            let members = listed(&self.members);
            return Err(refuse(format!(
                "its workers are {members}, and {worker} is not one of them"
            )));
        }
        self.join(worker);
        Ok(())
    }

    /// Gives a new worker a free seat if there is one, and otherwise one more.
    pub fn join(&mut self, worker: WorkerId) -> bool {
        let is_new = self.members.insert(worker);
        if is_new && !self.gone.remove(&worker) {
            self.unseen = self.unseen.saturating_sub(1);
            self.counted_from_zero.take_if(|count| worker.0 >= *count);
        }
        is_new
    }

    /// A worker that has never come gives up a free seat only if that is plainly its own, since a
    /// mistyped id would give up another's.
    pub fn check_leave(&self, worker: WorkerId) -> Result<(), Refusal> {
        let has_seat = self.counted_from_zero.is_some_and(|count| worker.0 < count);
        if has_seat || self.unseen == 0 || self.members.contains(&worker) {
            return Ok(());
        }
        Err(RefusalKind::Worker.because(format!(
            "worker {worker} has never pushed or joined, so it cannot leave; \
             to give up a free seat, join with it first"
        )))
    }

    pub fn leave(&mut self, worker: WorkerId) {
        self.members.remove(&worker);
        self.gone.insert(worker);
    }

    /// Names the `missing` members, and with `unseen`, the workers that have never come.
    pub fn describe(&self, missing: impl Iterator<Item = WorkerId>, unseen: bool) -> String {
        let missing = Some(listed(missing)).filter(|it| !it.is_empty());
        let mut parts = Vec::from_iter(missing.map(|missing| format!("worker {missing}")));
        if unseen && self.unseen > 0 {
            let guess = self.counted_from_zero.map_or_else(String::new, |count| {
                let is_unseen =
                    |id: &WorkerId| !self.members.contains(id) && !self.gone.contains(id);
                let ids = listed((0..count).map(WorkerId).filter(is_unseen));
                format!(" (worker {ids}, if they count from 0)")
            });
            parts.push(format!(
                "{} of {} workers to push for the first time{guess}",
                self.unseen,
                self.len()
            ));
        }
        parts.join(" and ")
    }
}
