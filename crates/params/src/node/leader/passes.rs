//! Which pass each worker's next push belongs to, and what waits for a later pass.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::protocol::Ticket;
use crate::{Refusal, RefusalKind, WorkerId};

const MAX_WORKERS: usize = 1 << 20;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Early {
    /// With the bytes that it counts as.
    Push(Ticket, usize),
    Leave,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Worker {
    /// The pass after that of its last push.
    next: u64,
    pub has_left: bool,
    #[serde(skip)]
    pub pushed_at: Option<Instant>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Passes {
    /// The open pass, if workers go in step. Otherwise each has only its own count, and this is 0.
    pub open: u64,
    workers: HashMap<WorkerId, Worker>,
    early: BTreeMap<(u64, WorkerId), Early>,
    kept: HashSet<Ticket>,
    pub early_len: usize,
    pub in_step: bool,
}

impl Passes {
    pub fn next_of(&self, worker: WorkerId) -> u64 {
        self.worker(worker).next.max(self.open)
    }

    pub fn workers(&self) -> impl Iterator<Item = (WorkerId, &Worker)> {
        self.workers.iter().map(|(&id, worker)| (id, worker))
    }

    /// The pass after that of the worker's last push, or the open one if it has yet to push.
    pub fn reached_by(&self, worker: WorkerId) -> u64 {
        Some(self.worker(worker).next).filter(|&next| next > 0).unwrap_or(self.open)
    }

    /// Whether the worker's last push is in a pass that has not closed.
    pub fn is_ahead(&self, worker: WorkerId) -> bool {
        self.in_step && self.worker(worker).next > self.open
    }

    pub fn has_left(&self, worker: WorkerId) -> bool {
        self.worker(worker).has_left
    }

    pub fn is_kept(&self, ticket: Ticket) -> bool {
        self.kept.contains(&ticket)
    }

    /// Whether a push that may name its `pass` is new. One for a pass that was taken is not.
    pub fn is_new(&self, worker: Option<WorkerId>, pass: Option<u64>) -> Result<bool, Refusal> {
        let refuse = |cause: String| Err(RefusalKind::Worker.because(cause));
        let Some(worker) = worker else {
            return pass.map_or(Ok(true), |_| {
                refuse("a push that names its pass needs a worker id".into())
            });
        };
        let next = self.next_of(worker);
        match pass {
            Some(pass) if pass < self.worker(worker).next => Ok(false),
            _ if self.has_left(worker) => {
                refuse(format!("worker {worker} has left, and must join before it pushes"))
            }
            Some(pass) if pass != next => {
                refuse(format!("the next pass of worker {worker} is {next}, not {pass}"))
            }
            _ => self.check_room(worker).map(|()| true),
        }
    }

    pub fn check_room(&self, worker: WorkerId) -> Result<(), Refusal> {
        if self.workers.len() >= MAX_WORKERS && !self.workers.contains_key(&worker) {
            return Err(
                RefusalKind::Limit.because(format!("it has its limit of {MAX_WORKERS} workers"))
            );
        }
        Ok(())
    }

    pub fn count_push(&mut self, worker: WorkerId) {
        self.workers.entry(worker).or_default().next = self.next_of(worker) + 1;
    }

    /// It is not a fact: a push that is replayed has no time.
    pub fn time_push(&mut self, worker: WorkerId) {
        self.workers.entry(worker).or_default().pushed_at = Some(Instant::now());
    }

    /// Keeps something for the worker's next pass.
    pub fn defer(&mut self, worker: WorkerId, early: Early) {
        if let Early::Push(ticket, len) = early {
            self.kept.insert(ticket);
            self.early_len += len;
        }
        self.early.insert((self.next_of(worker), worker), early);
    }

    /// The next thing that was kept for the open pass.
    pub fn next_due(&self) -> Option<Early> {
        self.early
            .first_key_value()
            .filter(|((pass, _), _)| *pass <= self.open)
            .map(|(_, early)| *early)
    }

    pub fn take_due(&mut self) -> Option<(WorkerId, Early)> {
        let first = self.early.first_entry().filter(|first| first.key().0 <= self.open)?;
        let ((_, worker), early) = first.remove_entry();
        if let Early::Push(ticket, len) = early {
            self.kept.remove(&ticket);
            self.early_len -= len;
        }
        Some((worker, early))
    }

    pub fn leave(&mut self, worker: WorkerId) {
        self.workers.entry(worker).or_default().has_left = true;
    }

    /// Takes back a leave that has not had its turn.
    pub fn join(&mut self, worker: WorkerId) {
        self.early.remove(&(self.next_of(worker), worker));
        self.workers.entry(worker).or_default().has_left = false;
    }

    fn worker(&self, worker: WorkerId) -> Worker {
        self.workers.get(&worker).copied().unwrap_or_default()
    }
}
