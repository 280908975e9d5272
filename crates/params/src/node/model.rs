//! One model on a node, and the requests about it.

use std::sync::Arc;
use std::time::Instant;

use ndwire_transport::{Bytes, Source};

use super::budget::Wish;
use super::leader::{Leader, Leading};
use super::server::Caller;
use super::services::{Services, guarded};
use super::shard::{Pieces, Shard, StagedEdit};
use super::storage::{Fact, Stored};
use crate::layout::Plan;
use crate::piece::{Form, malformed};
use crate::protocol::{
    Answer, Bookmark, Description, Edit, ModelAsk, ModelId, Operation, Reading, Standing, Step,
    Ticket,
};
use crate::{Figures, Holder, ModelStatus, Parameters, Refusal, RefusalKind, Training, WorkerId};

pub(super) struct Model {
    pub id: ModelId,
    pub name: String,
    /// This node's place among the model's.
    pub member: usize,
    pub shard: Shard,
    pub leader: Option<Leader>,
    pub is_confirmed: bool,
    pub stored: Option<Stored>,
    /// Why it can no longer be used.
    pub failure: Option<Refusal>,
}

impl Model {
    /// A model of zeros that is updated by `training`. It is counted in the budget until it is
    /// [dismissed](Self::dismiss).
    pub fn new(
        (id, name, member): (ModelId, &str, usize),
        plan: Plan,
        training: &Training,
        services: &mut Services,
    ) -> Result<Self, Refusal> {
        let Services { executor, extensions, budget, .. } = services;
        let plan = Arc::new(plan);
        let lens = plan.spec.tensors.iter().zip(&plan.placements);
        let lens =
            lens.map(|(tensor, placement)| placement.share(member).len * tensor.dtype.size());
        budget.check_growth(lens.fold(0, usize::saturating_add))?;
        let holders =
            (0..plan.placements.len()).map(|tensor| Holder::zeros(&plan, tensor, member, executor));
        let updater = guarded(|| {
            let parameters = Parameters::new(
                holders.collect(),
                extensions.build_rule(&training.rule)?,
                executor.clone(),
            )?;
            extensions.build_updater(&training.updater, parameters)
        })??;
        let shard = Shard::new(plan, updater);
        budget.check_growth(shard.footprint)?;
        budget.models_len += shard.footprint;
        let leader = (member == 0).then(|| Leader::new(&shard));
        Ok(Self {
            id,
            name: name.to_owned(),
            member,
            shard,
            leader,
            is_confirmed: false,
            stored: None,
            failure: None,
        })
    }

    pub fn describe(&self) -> Description {
        let (spec, layout) = (self.shard.plan.spec.clone(), self.shard.plan.layout.clone());
        Description { id: self.id, member: self.member, spec, layout }
    }

    /// Writes initial values.
    pub fn load(&mut self, pieces: &Pieces, services: &mut Services) -> Result<(), Refusal> {
        let keeps_masters = self.shard.updater.parameters().keeps_masters;
        self.shard.check_pieces(pieces, true, services, |_, piece| match piece.header.form {
            Form::Operands(1) | Form::State(_) => Ok(()),
            Form::Masters if keeps_masters => Ok(()),
            _ => Err(malformed()),
        })?;
        let write = |holders: &mut [Holder]| {
            for piece in pieces.parse() {
                let holder = &mut holders[piece.header.tensor];
                let region = holder.make(piece.selection);
                match piece.header.form {
                    Form::State(number) => holder.modify(&region, |it| {
                        it.state[number].copy_from_slice(piece.data.slice(it.elements).bytes)
                    }),
                    Form::Masters => holder.load_masters(&region, piece.data),
                    _ => holder.set(&region, piece.data),
                }
            }
        };
        self.shard.overwrite(write, services);
        Ok(())
    }

    /// Makes it go on from where a saved model was.
    pub fn turn_to(&mut self, bookmark: Bookmark) -> Result<(), Refusal> {
        let Bookmark { version, passes, learning_rate, steps, .. } = bookmark;
        learning_rate.map_or(Ok(()), |rate| self.shard.check_learning_rate(rate))?;
        let parameters = self.shard.updater.parameters_mut();
        if steps.len() != parameters.steps.len()
            || steps.iter().chain([&version, &passes]).any(|&it| it > u64::MAX / 2)
        {
            return Err(RefusalKind::Invalid.because("its saved counts do not fit it"));
        }
        parameters.steps = steps;
        learning_rate.into_iter().for_each(|rate| parameters.set_learning_rate(rate));
        (self.shard.version, self.shard.passes_closed) = (version, passes);
        self.leader.iter_mut().for_each(|leader| leader.start_at(passes));
        Ok(())
    }

    /// Ends the replay of format 1, whose updates were applied without master values.
    pub fn upgrade_format(&mut self) {
        let parameters = self.shard.updater.parameters_mut();
        parameters.keeps_masters = parameters.rule().uses_master_values();
    }

    /// Lets it be opened.
    pub fn confirm(&mut self) {
        self.shard.take_snapshot();
        self.is_confirmed = true;
    }

    /// Does again what a journal has recorded. If that panicked, it fails again.
    pub fn replay(
        &mut self,
        fact: Fact,
        message: &Bytes,
        services: &mut Services,
    ) -> Result<(), Refusal> {
        match fact {
            _ if self.failure.is_some() => {}
            Fact::Confirmed => self.confirm(),
            Fact::Staged(ticket, worker, edit, headers) => {
                let pieces = Pieces { headers, message: message.clone() };
                self.shard.staged.insert(ticket, StagedEdit::new(edit, worker, pieces, services)?);
            }
            Fact::Step(step) if self.leader.is_none() => {
                _ = self.guard(services, |model, services| model.shard.take(step, services))
            }
            fact => self.lead(services, |it| it.replay(fact)),
        }
        Ok(())
    }

    /// Answers a request about a model that is confirmed.
    pub fn serve(
        &mut self,
        caller: Caller,
        ask: ModelAsk,
        message: Bytes,
        services: &mut Services,
    ) -> Result<(), Refusal> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let served = self
            .guard(services, |model, services| model.take_request(caller, ask, message, services));
        served.unwrap_or_else(|failure| {
            services.replies.send(caller.asker, Answer::Unconfirmed(failure));
            Ok(())
        })
    }

    /// Acts as the first node, if this is it.
    pub fn lead(&mut self, services: &mut Services, act: impl FnOnce(&mut Leading<'_>)) {
        // A failure is kept for the next request.
        let _ = self
            .guard(services, |model, services| model.leading(services).map(|mut it| act(&mut it)));
    }

    /// When its updater or its next checkpoint is due.
    pub fn deadline(&self) -> Option<Instant> {
        let updater = self.leader.as_ref().and_then(|_| self.shard.updater.deadline());
        let checkpoint = self.stored.as_ref().and_then(Stored::deadline);
        updater.into_iter().chain(checkpoint).min().filter(|_| self.failure.is_none())
    }

    pub fn is_ahead(&self, worker: Option<WorkerId>) -> bool {
        self.leader.as_ref().is_some_and(|leader| leader.is_ahead(worker))
    }

    pub fn forget(&mut self, connection: &Source) {
        self.shard.forget(connection);
        self.leader.iter_mut().for_each(|leader| leader.forget(connection));
    }

    /// Tells those who wait why they get no answer, and gives its memory and its disk back.
    pub fn dismiss(mut self, cause: Refusal, services: &mut Services) {
        let sealer = self.stored.as_ref().and_then(|stored| stored.sealer);
        sealer
            .into_iter()
            .for_each(|asker| services.replies.send(asker, Answer::Refused(cause.clone())));
        self.fail(cause, services);
        if let (Some(stored), Some(storage)) = (self.stored, &mut services.storage) {
            storage.remove(stored, &mut services.replies);
        }
        services.budget.models_len -= self.shard.footprint;
    }

    pub fn status(&self) -> ModelStatus {
        let (Shard { plan, updater, .. }, holders) = (&self.shard, self.shard.published());
        let mut status = ModelStatus {
            name: self.name.clone(),
            version: self.shard.version,
            version_age_s: None,
            failure: self.failure.as_ref().map(|it| it.message.clone()),
            waiting_for: None,
            waiting_readers: 0,
            workers: Vec::new(),
            unlisted_workers: 0,
            nodes: plan.layout.spread,
            is_first: self.leader.is_some(),
            partitions: holders.iter().map(Holder::partitions).sum(),
            bytes: holders.iter().map(|holder| holder.len() * holder.spec().dtype.size()).sum(),
            table_rows: holders.iter().filter_map(Holder::table_rows).sum(),
            staged: self.shard.staged.len(),
            followers: self.shard.follower_count(),
            learning_rate: updater.parameters().learning_rate(),
            figures: Figures::new(),
            spec: plan.spec.clone(),
        };
        if let Some(leader) = &self.leader {
            // An updater that panics here has only failed to describe itself.
            let _ = guarded(|| leader.report(&**updater, &mut status));
        }
        status
    }

    fn take_request(
        &mut self,
        caller: Caller,
        ask: ModelAsk,
        message: Bytes,
        services: &mut Services,
    ) -> Result<(), Refusal> {
        match (ask, self.leader.is_some()) {
            (ModelAsk::Stage(operation), false) => {
                self.stage(caller, operation, message, services)?
            }
            (ModelAsk::Carry(from, steps), false) => self.carry(from, &steps, services),
            (ModelAsk::Reserve { len, is_push }, true) => {
                let pusher = caller.worker.filter(|_| is_push);
                services.budget.wish(Wish { asker: caller.asker, model: self.id, pusher, len });
            }
            (ModelAsk::Run(Operation { edit, read, headers }, report), true) => {
                if let (Some((_, Edit::Push { .. })), Some(Reading::Pull(None))) = (&edit, &read) {
                    self.shard.begin_mirror(caller.asker, message.len(), services);
                }
                let pieces = Pieces { headers, message };
                let ran = self.leading(services)?.run(caller, (edit, read), pieces, report);
                // A read that has to wait gets a reply of its own.
                drop(self.shard.take_mirror(caller.asker));
                ran?;
            }
            (ModelAsk::Follow { has, confirms, settled }, _) => {
                self.leading(services)?.follow(caller, has, confirms, settled)?
            }
            (ModelAsk::GiveUp(ticket), true) => self.give_up(caller, ticket, services),
            _ => return Err(misdirected()),
        }
        Ok(())
    }

    fn stage(
        &mut self,
        caller: Caller,
        operation: Operation,
        message: Bytes,
        services: &mut Services,
    ) -> Result<(), Refusal> {
        let (Operation { edit, read, headers }, shard) = (operation, &mut self.shard);
        let mut pieces = Some(Pieces { headers, message });
        shard.staged.watch(caller.asker.connection, edit.as_ref().map(|(ticket, _)| *ticket));
        if let Some((ticket, edit)) = edit
            && let Some(pieces) = pieces.take()
            && let Some(staged) = shard.check_edit(&edit, caller.worker, pieces, services)?
        {
            shard.stage_edit(ticket, staged, services);
        }
        match read {
            Some(Reading::Follow) => shard.add_follower(caller.client, caller.asker),
            Some(reading) => shard.stage_read(
                caller.client,
                shard.check_read(caller.asker, reading, pieces, services)?,
            ),
            None => {}
        }
        let answer =
            Answer::Staged { steps_taken: shard.steps_taken, doubtful: shard.staged.doubtful() };
        services.replies.send(caller.asker, answer);
        Ok(())
    }

    /// Steps after a gap are left for a client that has all.
    fn carry(&mut self, from: u64, steps: &[Step], services: &mut Services) {
        let known = self.shard.steps_taken.checked_sub(from);
        let new = known.and_then(|known| steps.get(known as usize..)).unwrap_or_default();
        for &step in new {
            if matches!(step, Step::Apply(ticket) if !self.shard.staged.contains(ticket)) {
                return tracing::warn!(
                    "model {:?} was told to apply an update that it lacks",
                    self.name
                );
            }
            self.shard.notes.add(&Fact::Step(step), services);
            self.shard.take(step, services);
        }
    }

    fn give_up(
        &mut self,
        Caller { asker, worker, .. }: Caller,
        ticket: Option<Ticket>,
        services: &mut Services,
    ) {
        let is_reading =
            self.leader.as_mut().is_some_and(|leader| leader.give_up(&asker.connection));
        let open =
            self.leader.as_ref().and_then(Leader::open_pass).map(|it| format!("pass {it} of "));
        let pass = || {
            format!(
                "{}model {:?}, which needs {}",
                open.as_deref().unwrap_or_default(),
                self.name,
                self.shard.updater.waiting_for()
            )
        };
        let for_what = match services.budget.wish_of(&asker.connection) {
            Some(wish) if self.is_ahead(wish.pusher) => {
                Some(format!("room for a push that is ahead of {}", pass()))
            }
            Some(_) => Some("memory on the node, which other updates have".to_owned()),
            None => is_reading.then(pass),
        };
        services.budget.release(&asker.connection);
        let is_accepted = self
            .leading(services)
            .ok()
            .zip(ticket)
            .is_some_and(|(mut leading, it)| leading.settle(it));
        let standing = self.standing(worker);
        services.replies.send(asker, Answer::WasWaiting { for_what, is_accepted, standing });
    }

    pub fn standing(&self, worker: Option<WorkerId>) -> Standing {
        self.leader.as_ref().map(|leader| leader.standing(&self.shard, worker)).unwrap_or_default()
    }

    fn leading<'a>(&'a mut self, services: &'a mut Services) -> Result<Leading<'a>, Refusal> {
        let leader = self.leader.as_mut().ok_or_else(misdirected)?;
        Ok(Leading { leader, shard: &mut self.shard, services })
    }

    /// A panic may leave an update half applied, so it ends the model, but not the node.
    fn guard<T>(
        &mut self,
        services: &mut Services,
        work: impl FnOnce(&mut Self, &mut Services) -> T,
    ) -> Result<T, Refusal> {
        guarded(|| work(self, services)).map_err(|cause| {
            let failure =
                RefusalKind::Failed.because(format!("it has failed, and must be dropped: {cause}"));
            self.fail(failure.clone(), services);
            failure.about(&self.name, None)
        })
    }

    fn fail(&mut self, cause: Refusal, services: &mut Services) {
        let told = cause.clone().about(&self.name, None);
        self.shard.dismiss(&told, &mut services.replies);
        services.budget.early_len -=
            self.leader.as_mut().map_or(0, |it| it.dismiss(&told, &mut services.replies));
        self.failure = Some(cause);
    }
}

fn misdirected() -> Refusal {
    RefusalKind::Invalid.because("the request is not for this node, or not at this time")
}
