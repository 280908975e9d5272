//! What a model's first node decides for all its nodes: the order of operations, which pushes
//! make a pass, and when each reader is answered.

mod decisions;
mod learning_rate;
mod log;
mod pacing;
mod passes;
mod tickets;
mod workers;

use std::time::Instant;

use ndwire_transport::Source;

pub(super) use self::decisions::Decisions;
use self::learning_rate::LearningRate;
use self::log::Log;
use self::pacing::Pacing;
use self::passes::{Early, Passes};
pub(super) use self::tickets::Fate;
use self::tickets::Tickets;
use super::budget::Budget;
use super::replies::{Asker, Replies};
use super::server::Caller;
use super::services::Services;
use super::shard::{Pieces, Shard, StagedEdit, StagedRead};
use super::storage::Fact;
use crate::protocol::{
    Answer, Edit, Reading, Report, RequestId, Standing, Step, StepCounts, Ticket,
};
use crate::{Refusal, RefusalKind, WorkerId};

/// What the shortest push that is kept for a later pass counts as, and the longest.
const LEAST_EARLY_LEN: usize = 1 << 10;
const MOST_EARLY_LEN: usize = 1 << 40;

/// A read that may have to wait for its turn.
pub(super) struct Reader {
    pub client: u64,
    pub read: StagedRead,
    pub worker: Option<WorkerId>,
    /// On a relay: the version to wait for, and what the worker's next pass is.
    pub upstream: Standing,
}

pub(super) struct Leader {
    pub decisions: Decisions,
    readers: Vec<Reader>,
    pacing: Pacing,
    learning_rate: LearningRate,
    published_at: Instant,
}

/// A leader with what it acts on.
pub(super) struct Leading<'a> {
    pub leader: &'a mut Leader,
    pub shard: &'a mut Shard,
    pub services: &'a mut Services,
}

impl Leader {
    pub fn new(shard: &Shard) -> Self {
        let mut passes = Passes::default();
        passes.in_step = !shard.updater.is_async();
        let decisions = Decisions {
            log: Log::new(shard.plan.layout.spread),
            tickets: Tickets::default(),
            passes,
        };
        Self {
            decisions,
            readers: Vec::new(),
            pacing: Pacing::default(),
            learning_rate: LearningRate::default(),
            published_at: Instant::now(),
        }
    }

    /// Goes on from a checkpoint.
    pub fn resume(&mut self, decisions: Decisions, budget: &mut Budget) {
        budget.early_len += decisions.passes.early_len;
        self.decisions = decisions;
    }

    /// Goes on from a saved model.
    pub fn start_at(&mut self, pass: u64) {
        self.decisions.passes.open = if self.decisions.passes.in_step { pass } else { 0 };
    }

    pub fn standing(&self, shard: &Shard, worker: Option<WorkerId>) -> Standing {
        Standing {
            version: shard.version,
            next_pass: worker.map(|it| self.decisions.passes.next_of(it)),
        }
    }

    /// The open pass, if workers go in step.
    pub fn open_pass(&self) -> Option<u64> {
        self.decisions.passes.in_step.then_some(self.decisions.passes.open)
    }

    /// Whether the next push of `worker` belongs to a later pass.
    pub fn is_ahead(&self, worker: Option<WorkerId>) -> bool {
        worker.is_some_and(|worker| self.decisions.passes.is_ahead(worker))
    }

    /// Ends a client's wait for a read. Returns whether there was one.
    pub fn give_up(&mut self, connection: &Source) -> bool {
        self.readers.extract_if(.., |reader| reader.read.asker.connection == *connection).count()
            > 0
    }

    pub fn forget(&mut self, connection: &Source) {
        self.give_up(connection);
        self.pacing.remove(connection);
        self.learning_rate.remove_watcher(connection);
        self.decisions.log.forget(connection);
    }

    /// Tells those who wait that no answer will come. Returns the bytes that it had kept.
    pub fn dismiss(&mut self, cause: &Refusal, replies: &mut Replies) -> usize {
        self.readers
            .drain(..)
            .for_each(|it| replies.send(it.read.asker, Answer::Unread(cause.clone())));
        std::mem::take(&mut self.decisions.passes).early_len
    }
}

impl Leading<'_> {
    /// Puts an operation in the model's order: takes its edit once, and then answers its read.
    pub fn run(
        &mut self,
        caller @ Caller { asker, worker, .. }: Caller,
        (edit, reading): (Option<(Ticket, Edit)>, Option<Reading>),
        pieces: Pieces,
        report: Report,
    ) -> Result<(), Refusal> {
        let has_grant = self.services.budget.release(&asker.connection);
        self.leader.give_up(&asker.connection);
        self.leader.decisions.log.forget(&asker.connection);
        self.leader.decisions.log.settle(report.settled)?;
        report.doubtful.into_iter().for_each(|ticket| self.abandon(ticket));

        // A grant is for the values, so the headers count only if they are a real share.
        let arrived_len = pieces.message.len() - pieces.message.len() / 16;
        let len = report.len.max(arrived_len).clamp(LEAST_EARLY_LEN, MOST_EARLY_LEN);
        let (edit, read_pieces) = match edit {
            Some(edit) => (Some((edit, pieces)), None),
            None => (None, Some(pieces)),
        };
        let read = reading
            .map(|it| self.shard.check_read(asker, it, read_pieces, self.services))
            .transpose()?;
        if let Some(((ticket, edit), pieces)) = edit {
            let setback = match self.leader.decisions.tickets.fate(ticket) {
                Some(Fate::Accepted) => None,
                Some(Fate::Abandoned) => Some(Answer::Abandoned),
                None => {
                    if !pieces.headers.is_empty() {
                        let address_space = &self.services.budget.address_space;
                        address_space.check_edit(&pieces.message, self.shard.footprint)?;
                    }
                    let staged = self.shard.check_edit(&edit, worker, pieces, self.services)?;
                    let has_room = has_grant
                        || !self.leader.is_ahead(worker)
                        || self.services.budget.has_room_for_early(len);
                    match self.accept(ticket, &edit, staged, worker, has_room.then_some(len))? {
                        true => None,
                        false => Some(Answer::Full),
                    }
                }
            };
            if let Some(answer) = setback {
                self.services.replies.send(asker, answer);
                return Ok(());
            }
        }
        match read {
            Some(read) => self.read(Reader {
                client: caller.client,
                read,
                worker,
                upstream: Standing::default(),
            }),
            None => {
                self.leader.decisions.log.tell(asker, &mut self.services.replies);
                self.services
                    .replies
                    .send(asker, Answer::Done(self.leader.standing(self.shard, worker)));
            }
        }
        Ok(())
    }

    /// Answers a read now, or when it is its turn.
    pub fn read(&mut self, reader: Reader) {
        if self.is_due(&reader) {
            return self.answer(reader);
        }
        self.leader.decisions.log.tell(reader.read.asker, &mut self.services.replies);
        self.leader.readers.push(reader);
    }

    pub fn follow(
        &mut self,
        Caller { asker, client, .. }: Caller,
        has: Option<u64>,
        confirms: bool,
        settled: StepCounts,
    ) -> Result<(), Refusal> {
        self.leader.decisions.log.settle(settled)?;
        self.shard.add_follower(client, asker);
        if self.leader.pacing.ask(asker, client, has, self.shard.version) {
            self.send_version(asker, client);
        }
        if confirms {
            self.services.replies.send(asker, Answer::Done(Standing::default()));
        }
        Ok(())
    }

    /// Sends all steps that are not settled, and keeps nothing for the connection.
    pub fn send_log(&mut self, asker: Asker) {
        let log = &mut self.leader.decisions.log;
        log.forget(&asker.connection);
        log.tell(asker, &mut self.services.replies);
        log.forget(&asker.connection);
    }

    /// Tells the updater if its deadline has come.
    pub fn expire(&mut self, now: Instant) {
        if self.shard.updater.deadline().is_some_and(|at| at <= now) {
            self.record(Fact::Expired);
            self.close_passes();
        }
    }

    /// Serves the readers and followers that the version is due to.
    pub fn serve_waiting(&mut self) {
        for reader in std::mem::take(&mut self.leader.readers) {
            if self.is_due(&reader) {
                self.answer(reader)
            } else {
                self.leader.readers.push(reader)
            }
        }
        if !self.leader.pacing.is_empty() {
            let Shard { plan, version, .. } = &*self.shard;
            let lens = self.shard.published().iter().map(|it| match it.spec().is_table() {
                true => it.footprint() * plan.layout.spread,
                false => it.spec().byte_len(),
            });
            let due = self.leader.pacing.due(*version, lens.sum(), &mut self.services.replies);
            due.into_iter().for_each(|(asker, client)| self.send_version(asker, client));
        }
    }

    /// Takes a checked edit, or refuses it and changes nothing. `room` is the length that it may
    /// be kept with. Returns false if it needed that and had none.
    fn accept(
        &mut self,
        ticket: Ticket,
        edit: &Edit,
        staged: Option<StagedEdit>,
        worker: Option<WorkerId>,
        room: Option<usize>,
    ) -> Result<bool, Refusal> {
        let step = match *edit {
            Edit::Push { pass, .. } if !self.leader.decisions.passes.is_new(worker, pass)? => {
                Step::Discard(ticket)
            }
            Edit::Push { .. } => {
                let Some(len) = room else { return Ok(false) };
                self.shard.updater.admit(worker)?;
                let early = self.leader.is_ahead(worker).then_some((ticket, len));
                self.record(Fact::Pushed(worker, early));
                if let Some(worker) = worker {
                    self.leader.decisions.passes.time_push(worker);
                }
                early.map_or(Step::Apply(ticket), |_| Step::Keep(ticket))
            }
            Edit::Call(_) => Step::Apply(ticket),
            Edit::LearningRate(rate) => Step::LearningRate(rate),
            Edit::Leave | Edit::Join => {
                let lacking =
                    || RefusalKind::Worker.because("leaving and joining need a worker id");
                self.change_workers(worker.ok_or_else(lacking)?, matches!(edit, Edit::Join))?;
                self.record(Fact::Decided(ticket, Fate::Accepted));
                self.close_passes();
                return Ok(true);
            }
        };
        self.record(Fact::Decided(ticket, Fate::Accepted));
        if let Some(staged) = staged.filter(|_| !matches!(step, Step::Discard(_))) {
            self.shard.stage_edit(ticket, staged, self.services);
        }
        self.record(Fact::Step(step));
        match (edit, step) {
            (Edit::Push { .. }, Step::Apply(_)) => self.close_passes(),
            (Edit::Call(_), _) => self.serve_waiting(),
            (Edit::LearningRate(_), _) => self.answer_learning_rate_watchers(),
            _ => {}
        }
        Ok(true)
    }

    fn change_workers(&mut self, worker: WorkerId, joins: bool) -> Result<(), Refusal> {
        self.leader.decisions.passes.check_room(worker)?;
        if joins {
            self.record(Fact::Joined(worker));
        } else if !self.leader.decisions.passes.has_left(worker) {
            self.shard.updater.check_leave(worker)?;
            self.shard.updater.admit(Some(worker))?;
            self.record(Fact::Leaving(worker));
        }
        Ok(())
    }

    /// Publishes the open pass if it is complete, and any that the early pushes complete.
    fn close_passes(&mut self) {
        let mut has_news = true;
        while has_news && self.shard.updater.should_replicate() {
            has_news = false;
            self.record(Fact::Step(Step::Publish));
            self.leader.published_at = Instant::now();
            self.serve_waiting();
            while let Some(early) = self.leader.decisions.passes.next_due() {
                has_news = true;
                self.record(Fact::Due);
                if let Early::Push(ticket, _) = early {
                    self.record(Fact::Step(Step::Apply(ticket)));
                }
            }
        }
        // An updater may let a reader go on without a new version.
        self.serve_waiting();
    }

    /// Whether an edit has been accepted. If not, it no longer can be.
    pub fn settle(&mut self, ticket: Ticket) -> bool {
        if self.leader.decisions.tickets.fate(ticket).is_none() {
            self.record(Fact::Decided(ticket, Fate::Abandoned));
        }
        self.leader.decisions.tickets.fate(ticket) == Some(Fate::Accepted)
    }

    /// Has the other nodes let go of a staged edit whose client has gone, unless its turn is to come.
    fn abandon(&mut self, ticket: Ticket) {
        if !self.leader.decisions.passes.is_kept(ticket) {
            self.settle(ticket);
            self.record(Fact::Step(Step::Discard(ticket)));
        }
    }

    fn is_due(&self, reader: &Reader) -> bool {
        let may_read =
            |it| !self.leader.decisions.passes.is_ahead(it) && self.shard.updater.lets_read(it);
        self.shard.version >= reader.upstream.version && reader.worker.is_none_or(may_read)
    }

    fn answer(&mut self, Reader { client, read, worker, upstream }: Reader) {
        self.announce(Step::Read(RequestId { client, serial: read.asker.serial }));
        self.leader.decisions.log.tell(read.asker, &mut self.services.replies);
        let own = self.leader.standing(self.shard, worker);
        let standing = Standing { next_pass: own.next_pass.or(upstream.next_pass), ..own };
        read.answer(self.shard, standing, self.services);
    }

    fn send_version(&mut self, asker: Asker, client: u64) {
        self.announce(Step::Send(client));
        self.leader.decisions.log.tell(asker, &mut self.services.replies);
        self.shard.take(Step::Send(client), self.services);
    }
}
