//! Who is behind, and who holds the others up.

use std::cmp::Reverse;
use std::collections::HashSet;

use super::Leader;
use crate::{ModelStatus, Updater, WorkerStatus};

const MAX_LISTED: usize = 1024;

impl Leader {
    /// Fills in what only the first node knows.
    pub fn report(&self, updater: &dyn Updater, status: &mut ModelStatus) {
        let (passes, culprits) = (&self.decisions.passes, updater.held_up_by());
        let is_held = |worker| passes.is_ahead(worker) || !updater.lets_read(worker);
        let is_held_up =
            culprits.is_some() || self.readers.iter().filter_map(|it| it.worker).any(is_held);
        let awaited = HashSet::<_>::from_iter(culprits.into_iter().flatten());

        let reached = |id| updater.clock(id).unwrap_or_else(|| passes.reached_by(id));
        let foremost = passes.workers().filter(|it| !it.1.has_left).map(|it| reached(it.0)).max();
        let mut workers = Vec::from_iter(passes.workers().map(|(id, worker)| WorkerStatus {
            id,
            next_pass: passes.next_of(id),
            behind: foremost.filter(|_| !worker.has_left).map_or(0, |it| it - reached(id)),
            is_awaited: awaited.contains(&id),
            has_left: worker.has_left,
            idle_s: worker.pushed_at.map(|at| at.elapsed().as_secs_f64()),
        }));
        let urgency = |it: &WorkerStatus| (!it.is_awaited, it.has_left, Reverse(it.behind), it.id);
        if workers.len() > MAX_LISTED {
            workers.select_nth_unstable_by_key(MAX_LISTED, urgency);
            status.unlisted_workers = workers.drain(MAX_LISTED..).len();
        }
        workers.sort_unstable_by_key(urgency);

        status.workers = workers;
        status.version_age_s = Some(self.published_at.elapsed().as_secs_f64());
        status.waiting_for = is_held_up.then(|| updater.waiting_for());
        status.waiting_readers = self.readers.len();
        status.figures = updater.status();
    }
}
