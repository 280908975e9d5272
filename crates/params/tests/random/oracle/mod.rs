//! A model as the semantics describe it: in one piece, with every version that it has had.
//!
//! Of the crate under test, it uses only the types that describe a request.

mod encoder;
mod functions;
mod rules;
mod sheet;

use std::collections::VecDeque;
use std::rc::Rc;

pub use encoder::Encoder;
pub use functions::Figure;
use ndwire_params::{ModelSpec, RuleSpec, UpdaterSpec};
pub use sheet::{Cell, Master, Sheet};

use self::rules::{Memory, Pass};
use crate::number::is_integer;
use crate::pick::Patch;

/// One version. It shares the sheets that have not changed with the one before.
pub type Sheets = Vec<Rc<Sheet>>;

pub struct Push {
    pub patches: Vec<Patch>,
    divisor: u64,
}

#[derive(Default)]
pub struct Worker {
    /// Whether `sync` and `ssp` count on it.
    pub is_awaited: bool,
    pub has_left: bool,
    pub has_come: bool,
    pub last_pass: Option<u64>,
    clock: u64,
    early: VecDeque<Push>,
}

pub struct Oracle {
    pub spec: ModelSpec,
    pub versions: Vec<Sheets>,
    /// The last one is spare: `sync` and `ssp` take it only if it joins.
    pub workers: Vec<Worker>,
    pub new_rate: Option<f64>,
    pub open_pushes: Vec<Push>,
    /// Stays 0 unless workers go in step.
    open_pass: u64,
    memories: Vec<Memory>,
}

impl Oracle {
    pub fn new(spec: ModelSpec, initial: Sheets) -> Self {
        let seats = match spec.training.updater {
            UpdaterSpec::Sync { workers, .. } | UpdaterSpec::Ssp { workers, .. } => workers.get(),
            _ => 2,
        };
        let worker = |number| Worker { is_awaited: number < seats, ..Worker::default() };
        Self {
            memories: spec.tensors.iter().map(|_| Memory::default()).collect(),
            spec,
            versions: vec![initial],
            workers: (0..=seats).map(worker).collect(),
            new_rate: None,
            open_pushes: Vec::new(),
            open_pass: 0,
        }
    }

    pub fn version(&self) -> u64 {
        self.versions.len() as u64 - 1
    }

    pub fn sheets(&self) -> &Sheets {
        self.versions.last().unwrap()
    }

    pub fn counts_workers(&self) -> bool {
        matches!(self.updater(), UpdaterSpec::Sync { .. } | UpdaterSpec::Ssp { .. })
    }

    pub fn is_timed(&self) -> bool {
        matches!(self.updater(), UpdaterSpec::Timed { .. })
    }

    pub fn has_rate(&self) -> bool {
        !matches!(self.spec.training.rule, RuleSpec::Add | RuleSpec::Mean | RuleSpec::Set)
    }

    pub fn scales_by_staleness(&self) -> bool {
        matches!(self.updater(), UpdaterSpec::SoftSync { scales_by_staleness: true, .. })
    }

    pub fn takes_pushes_to(&self, tensor: usize) -> bool {
        let is_plain = matches!(self.spec.training.rule, RuleSpec::Add | RuleSpec::Set);
        !is_integer(self.spec.tensors[tensor].dtype) || (is_plain && !self.scales_by_staleness())
    }

    pub fn takes_pushes_from(&self, worker: Option<usize>) -> bool {
        match worker.map(|worker| &self.workers[worker]) {
            None => !self.counts_workers(),
            Some(worker) if self.counts_workers() => worker.is_awaited,
            Some(worker) => !worker.has_left,
        }
    }

    /// Until then, the spare worker would take another's seat.
    pub fn has_seen_all_workers(&self) -> bool {
        self.workers.iter().all(|worker| worker.has_come || !worker.is_awaited)
    }

    pub fn next_pass(&self, worker: usize) -> u64 {
        self.workers[worker].last_pass.map_or(0, |pass| pass + 1).max(self.open_pass)
    }

    /// Whether its last push is in a `sync` pass that has not closed.
    pub fn is_ahead(&self, worker: usize) -> bool {
        matches!(self.updater(), UpdaterSpec::Sync { .. })
            && self.next_pass(worker) > self.open_pass
    }

    pub fn waits_only_for(&self, worker: Option<usize>) -> bool {
        let missing = self.awaited().filter(|&it| !self.is_ahead(it)).map(Some);
        !self.open_pushes.is_empty() && missing.eq([worker])
    }

    /// Whether a read would be answered at once: now, or after one more push of that worker.
    pub fn answers(&self, worker: Option<usize>, pushes_first: bool) -> bool {
        let Some(worker) = worker else { return true };
        let mut others = self.awaited().filter(|&other| other != worker);
        match *self.updater() {
            UpdaterSpec::Sync { .. } => {
                !self.is_ahead(worker) && (!pushes_first || others.all(|it| self.is_ahead(it)))
            }
            UpdaterSpec::Ssp { staleness, .. } if self.workers[worker].is_awaited => {
                let clock = self.workers[worker].clock + u64::from(pushes_first);
                others.all(|other| self.workers[other].clock + u64::from(staleness) >= clock)
            }
            _ => true,
        }
    }

    /// `basis` is the version that the pusher last read.
    pub fn push(&mut self, worker: Option<usize>, patches: Vec<Patch>, basis: u64) {
        let staleness = if self.scales_by_staleness() { self.version() - basis } else { 1 };
        let push = Push { patches, divisor: staleness.max(1) };
        match worker.filter(|&worker| self.is_ahead(worker)) {
            Some(worker) => self.workers[worker].early.push_back(push),
            None => self.open_pushes.push(push),
        }
        if let Some(worker) = worker {
            let pass = self.next_pass(worker);
            let worker = &mut self.workers[worker];
            (worker.last_pass, worker.has_come) = (Some(pass), true);
            worker.clock += 1;
        }
        self.close_passes();
    }

    pub fn leave(&mut self, worker: usize) {
        let worker = &mut self.workers[worker];
        (worker.is_awaited, worker.has_left) = (false, true);
        self.close_passes();
    }

    pub fn join(&mut self, worker: usize) {
        let slowest = self.awaited().map(|it| self.workers[it].clock).min().unwrap_or(0);
        let worker = &mut self.workers[worker];
        if !worker.is_awaited {
            worker.clock = slowest;
        }
        (worker.is_awaited, worker.has_left, worker.has_come) = (true, false, true);
    }

    fn updater(&self) -> &UpdaterSpec {
        &self.spec.training.updater
    }

    fn awaited(&self) -> impl Iterator<Item = usize> {
        (0..self.workers.len()).filter(|&worker| self.workers[worker].is_awaited)
    }

    fn is_pass_complete(&self) -> bool {
        match self.updater() {
            _ if self.open_pushes.is_empty() => false,
            UpdaterSpec::Sync { .. } => self.awaited().all(|worker| self.is_ahead(worker)),
            UpdaterSpec::SoftSync { updates, .. } => {
                self.open_pushes.len() == updates.get() as usize
            }
            // A run waits for each tick of `timed`, so its passes have one push too.
            _ => true,
        }
    }

    fn close_passes(&mut self) {
        while self.is_pass_complete() {
            self.publish_pass();
            self.open_pass += u64::from(matches!(self.updater(), UpdaterSpec::Sync { .. }));
            // Early pushes come in the order of their workers, which matters to `set`.
            let early = self.workers.iter_mut().filter_map(|worker| worker.early.pop_front());
            self.open_pushes = early.collect();
        }
    }

    fn publish_pass(&mut self) {
        let mut sheets = self.sheets().clone();
        for (tensor, (sheet, memory)) in sheets.iter_mut().zip(&mut self.memories).enumerate() {
            let patches = self.open_pushes.iter().flat_map(|push| {
                push.patches.iter().filter(|it| it.tensor == tensor).map(|it| (it, push.divisor))
            });
            let pass = Pass {
                rule: &self.spec.training.rule,
                new_rate: self.new_rate,
                pushes: self.open_pushes.len() as u64,
                patches: patches.collect(),
            };
            if !pass.patches.is_empty() {
                pass.apply(Rc::make_mut(sheet), memory);
            }
        }
        self.versions.push(sheets);
    }
}
