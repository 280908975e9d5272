//! A version after every update, with a bound on how far readers run ahead.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;

use super::roster::Roster;
use crate::{Figures, Parameters, Refusal, Update, Updater, WorkerId};

/// Stale synchronous parallel. A worker's clock counts its pushes, and its read at clock `c` waits
/// until the slowest clock is at least `c - staleness`.
pub struct SspUpdater {
    parameters: Parameters,
    roster: Roster,
    staleness: u64,
    clocks: BTreeMap<WorkerId, u64>,
    by_clock: BTreeSet<(u64, WorkerId)>,
    update_count: usize,
}

impl SspUpdater {
    /// An updater of `parameters`.
    pub fn new(parameters: Parameters, workers: NonZeroU32, staleness: u32) -> Self {
        let (roster, (clocks, by_clock)) = (Roster::new(workers), Default::default());
        Self { parameters, roster, staleness: staleness.into(), clocks, by_clock, update_count: 0 }
    }

    fn slowest(&self) -> u64 {
        self.by_clock.first().filter(|_| self.roster.unseen == 0).map_or(0, |&(clock, _)| clock)
    }

    fn slowest_workers(&self) -> impl Iterator<Item = WorkerId> {
        let slowest = self.by_clock.iter().take_while(|(clock, _)| *clock == self.slowest());
        slowest.map(|&(_, worker)| worker)
    }

    fn set_clock(&mut self, worker: WorkerId, clock: u64) {
        self.clocks.insert(worker, clock).map(|before| self.by_clock.remove(&(before, worker)));
        self.by_clock.insert((clock, worker));
    }
}

impl Updater for SspUpdater {
    super::usual_methods!(roster, clocks, by_clock, update_count);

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
        if let Some(worker) = update.worker {
            self.set_clock(worker, self.clocks.get(&worker).map_or(1, |clock| clock + 1));
        }
        self.parameters.apply(update);
        self.update_count += 1;
    }

    fn reset(&mut self) {
        self.update_count = 0;
    }

    fn admit(&mut self, worker: Option<WorkerId>) -> Result<(), Refusal> {
        self.roster.admit(worker, "ssp")
    }

    fn check_leave(&self, worker: WorkerId) -> Result<(), Refusal> {
        self.roster.check_leave(worker)
    }

    fn leave(&mut self, worker: WorkerId) {
        self.roster.leave(worker);
        self.clocks.remove(&worker).map(|clock| self.by_clock.remove(&(clock, worker)));
    }

    /// It starts level with the slowest.
    fn join(&mut self, worker: WorkerId) {
        let slowest = self.slowest();
        if self.roster.join(worker) {
            self.set_clock(worker, slowest);
        }
    }

    fn lets_read(&self, worker: WorkerId) -> bool {
        self.clocks.get(&worker).is_none_or(|&clock| clock <= self.slowest() + self.staleness)
    }

    fn waiting_for(&self) -> String {
        self.roster.describe(self.slowest_workers(), true)
    }

    fn held_up_by(&self) -> Option<Vec<WorkerId>> {
        let &(_, foremost) = self.by_clock.last()?;
        (!self.lets_read(foremost)).then(|| self.slowest_workers().collect())
    }

    fn clock(&self, worker: WorkerId) -> Option<u64> {
        self.clocks.get(&worker).copied()
    }

    fn status(&self) -> Figures {
        let clocks =
            self.clocks.iter().map(|(worker, &clock)| (worker.to_string(), clock)).collect();
        let (workers, slowest) = (self.roster.len().into(), self.slowest().into());
        super::figures(self, [("workers", workers), ("clocks", clocks), ("slowest_clock", slowest)])
    }
}
