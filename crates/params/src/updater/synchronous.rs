//! A version when every worker has pushed.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use super::roster::Roster;
use crate::{Figures, Parameters, Refusal, Update, Updater, WorkerId};

/// Sums one update from each worker, then applies the sum. Its workers are the first that push.
pub struct SyncUpdater {
    parameters: Parameters,
    roster: Roster,
    pushed: BTreeSet<WorkerId>,
    /// The members that this pass still waits for.
    missing: BTreeSet<WorkerId>,
    /// Members that have missed a pass, and whether those that never came have.
    left_out: BTreeSet<WorkerId>,
    awaits_unseen: bool,
    patience: Option<Duration>,
    deadline: Option<Instant>,
}

impl SyncUpdater {
    /// An updater of `parameters`. Workers that are still missing `patience` after a pass's first
    /// push are left out until they push again.
    pub fn new(parameters: Parameters, workers: NonZeroU32, patience: Option<Duration>) -> Self {
        let (roster, (pushed, missing, left_out)) = (Roster::new(workers), Default::default());
        Self {
            parameters,
            roster,
            pushed,
            missing,
            left_out,
            awaits_unseen: true,
            patience,
            deadline: None,
        }
    }

    fn start_timer(&mut self) {
        if self.deadline.is_none() && !self.pushed.is_empty() {
            self.deadline = self.patience.and_then(|span| Instant::now().checked_add(span));
        }
    }
}

impl Updater for SyncUpdater {
    super::usual_methods!(roster, pushed, missing, left_out, awaits_unseen; start_timer);

    fn required_updates(&self) -> usize {
        self.roster.len()
    }

    fn update_count(&self) -> usize {
        self.pushed.len()
    }

    fn is_async(&self) -> bool {
        false
    }

    /// A second update of one worker in one pass is ignored.
    fn update(&mut self, update: &Update<'_>) {
        let Some(worker) = update.worker.filter(|&worker| self.pushed.insert(worker)) else {
            return;
        };
        self.missing.remove(&worker);
        self.left_out.remove(&worker);
        self.start_timer();
        if self.roster.len() == 1
            && self.pushed.len() == 1
            && self.is_ready()
            && update.is_its_own_sum()
        {
            self.parameters.apply(update);
        } else {
            self.parameters.accumulate(update, 1.0);
        }
    }

    fn reset(&mut self) {
        self.missing = &self.roster.members - &self.left_out;
        self.pushed.clear();
        self.deadline = None;
    }

    fn is_ready(&self) -> bool {
        let awaits_unseen = self.awaits_unseen && self.roster.unseen > 0;
        !self.pushed.is_empty() && self.missing.is_empty() && !awaits_unseen
    }

    fn admit(&mut self, worker: Option<WorkerId>) -> Result<(), Refusal> {
        self.roster.admit(worker, "sync")
    }

    fn check_leave(&self, worker: WorkerId) -> Result<(), Refusal> {
        self.roster.check_leave(worker)
    }

    fn leave(&mut self, worker: WorkerId) {
        self.roster.leave(worker);
        self.missing.remove(&worker);
        self.left_out.remove(&worker);
    }

    fn join(&mut self, worker: WorkerId) {
        if self.roster.join(worker) && !self.pushed.contains(&worker) {
            self.missing.insert(worker);
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    fn expire(&mut self) {
        tracing::warn!("a pass goes on without {}", self.waiting_for());
        self.left_out.append(&mut self.missing);
        (self.awaits_unseen, self.deadline) = (false, None);
    }

    fn waiting_for(&self) -> String {
        self.roster.describe(self.missing.iter().copied(), self.awaits_unseen)
    }

    fn held_up_by(&self) -> Option<Vec<WorkerId>> {
        (!self.pushed.is_empty()).then(|| self.missing.iter().copied().collect())
    }

    fn status(&self) -> Figures {
        let ids = |workers: &BTreeSet<WorkerId>| workers.iter().map(|worker| worker.0).collect();
        let (pushed, missing, left_out) =
            (ids(&self.pushed), ids(&self.missing), ids(&self.left_out));
        super::figures(self, [("pushed", pushed), ("missing", missing), ("left_out", left_out)])
    }
}
