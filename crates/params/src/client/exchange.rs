//! One operation on all of a model's nodes: stage it on the others, have the first one run it,
//! and carry its steps to the others. On one node that is a single round trip.

use std::sync::Arc;
use std::time::Duration;

use ndwire_transport::Deadline;

use super::cluster::{Cluster, Fault, Retries};
use super::link::{Failure, Received};
use crate::layout::Plan;
use crate::piece::Shipment;
use crate::protocol::{
    Answer, Ask, Edit, ModelAsk, ModelId, Operation, Reading, Report, Standing, Step, Ticket,
};
use crate::{Error, RefusalKind};

/// How long the nodes get to explain a timeout, or to tidy up after a refusal.
const AFTERWORD_WAIT: Duration = Duration::from_secs(1);

/// The way to a model.
#[derive(Clone)]
pub(super) struct Route {
    pub id: ModelId,
    pub name: Arc<str>,
    pub plan: Arc<Plan>,
    /// The link to each node that holds partitions.
    pub links: Vec<usize>,
    /// A longer edit needs a reservation.
    pub unreserved_len: usize,
    /// A relay does not know what became of an edit that it was sent before.
    pub is_relayed: bool,
    /// The learning rate that was in force when the model was opened, if its rule has one.
    pub learning_rate: Option<f64>,
}

impl Route {
    pub fn ask(&self, member: usize, ask: ModelAsk) -> Ask {
        Ask::Model(self.id, member, ask)
    }

    /// Ends the wait at the first node, and returns what it says about it.
    pub fn give_up(&self, cluster: &mut Cluster, ticket: Option<Ticket>) -> Option<Answer> {
        let ask = |_| (self.ask(0, ModelAsk::GiveUp(ticket)), &[][..]);
        cluster
            .hastily(AFTERWORD_WAIT, |cluster| cluster.ask_each(&self.links[..1], ask))
            .ok()?
            .pop()
    }
}

pub(crate) enum Setback {
    /// The ticket that was given cannot be used.
    Abandoned,
    Error(Error),
}

/// What is known of the edit.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Untaken,
    Unknown,
    Accepted,
}

enum Outcome {
    /// The replies of all nodes to a read, or none.
    Done(Vec<Received>),
    Full,
    Abandoned,
    /// Nodes that had restarted are now verified, and nothing was run.
    Verified,
}

pub(super) struct Exchange<'a> {
    cluster: &'a mut Cluster,
    route: &'a Route,
    /// Is kept up to date whatever the outcome.
    standing: &'a mut Standing,
    shipments: &'a [Shipment<'a>],
    edit: Option<(Ticket, Edit)>,
    read: Option<Reading>,
    fate: Fate,
    must_reserve: bool,
    /// Whether the current attempt has asked the first node to run the operation.
    has_sent_run: bool,
}

impl<'a> Exchange<'a> {
    /// There is one of `shipments` for each node, or none at all.
    pub fn new(
        cluster: &'a mut Cluster,
        route: &'a Route,
        standing: &'a mut Standing,
        shipments: &'a [Shipment<'a>],
    ) -> Self {
        Self {
            cluster,
            route,
            standing,
            shipments,
            edit: None,
            read: None,
            fate: Fate::Untaken,
            must_reserve: false,
            has_sent_run: false,
        }
    }

    /// Returns each node's reply to the read. An edit without a ticket is given as many as it needs.
    pub fn run(
        mut self,
        edit: Option<(Option<Ticket>, Edit)>,
        read: Option<Reading>,
    ) -> Result<Vec<Received>, Setback> {
        let Cluster { links, options, .. } = &mut *self.cluster;
        self.route.links.iter().for_each(|&link| links[link].move_closer(&options.transport));
        let is_given = edit.as_ref().is_some_and(|(ticket, _)| ticket.is_some());
        self.edit =
            edit.map(|(ticket, edit)| (ticket.unwrap_or_else(|| self.cluster.next_id()), edit));
        (self.read, self.must_reserve) = (read, self.len() > self.route.unreserved_len);
        let mut retries = Retries::new(self.cluster.options.timeout);
        let mut can_reopen = self.route.is_relayed;
        loop {
            let was_unknown = self.fate == Fate::Unknown;
            let outcome = self.attempt();
            self.cluster.stop_grant_renewal();
            match outcome {
                Ok(Outcome::Verified) => {}
                Ok(Outcome::Done(replies)) => return Ok(replies),
                Ok(Outcome::Full) => (self.fate, self.must_reserve) = (Fate::Untaken, true),
                Ok(Outcome::Abandoned) if is_given => return Err(Setback::Abandoned),
                Ok(Outcome::Abandoned) => {
                    self.fate = Fate::Untaken;
                    self.edit.iter_mut().for_each(|(ticket, _)| *ticket = self.cluster.next_id());
                }
                Err(Fault(link, Failure::Broken))
                    if self.cluster.prepare_retry(link, &mut retries, Deadline::Never) =>
                {
                    can_reopen = self.route.is_relayed;
                }
                Err(fault) if can_reopen && fault.is_refusal(RefusalKind::UnknownModel) => {
                    can_reopen = false;
                    if self.fate == Fate::Unknown && !was_unknown {
                        self.fate = Fate::Untaken;
                    }
                    self.reopen(fault)
                        .map_err(|it| Setback::Error(self.explain(it, was_unknown)))?;
                }
                Err(fault) => return Err(Setback::Error(self.explain(fault, was_unknown))),
            }
        }
    }

    /// A relay that has restarted has no copy of the model until it is opened by name. Fails with
    /// `refusal` if the model is really gone.
    fn reopen(&mut self, refusal: Fault) -> Result<(), Fault> {
        match self
            .cluster
            .request_surveys(&self.route.links, &self.route.name)
            .map(|mut it| it.pop())
        {
            Ok(survey) => {
                let model = survey.and_then(|survey| survey.model);
                if model.is_some_and(|(it, _)| it.id == self.route.id) {
                    Ok(())
                } else {
                    Err(refusal)
                }
            }
            Err(Error::Refused(it)) if it.kind == RefusalKind::UnknownModel => Err(refusal),
            Err(error) => Err(Fault(refusal.0, error.into())),
        }
    }

    fn attempt(&mut self) -> Result<Outcome, Fault> {
        self.has_sent_run = false;
        let (route, first) = (self.route, self.route.links[0]);
        let edit = self.edit.clone().filter(|_| self.fate != Fate::Accepted);
        let shipments = if edit.is_none() && self.edit.is_some() { &[] } else { self.shipments };
        let read = self.read.clone();
        let operation = |member: usize| {
            let (headers, arrays) =
                shipments.get(member).map_or((&[][..], &[][..]), |it| (&it.headers, &it.arrays));
            (
                Operation { edit: edit.clone(), read: read.clone(), headers: headers.to_vec() },
                arrays,
            )
        };
        if let Some((_, edit)) = edit.as_ref().filter(|_| self.must_reserve) {
            self.reserve(matches!(edit, Edit::Push { .. }))?;
        }

        self.cluster.next_id();
        for (member, &link) in route.links.iter().enumerate().skip(1) {
            let (operation, arrays) = operation(member);
            self.cluster.send(link, route.ask(member, ModelAsk::Stage(operation)), arrays)?;
        }
        let (mut report, mut unverified) =
            (Report { len: self.len(), ..Report::default() }, Vec::new());
        for (member, &link) in route.links.iter().enumerate().skip(1) {
            match self.cluster.reply(link)?.answer {
                Answer::Staged { steps_taken, doubtful } => {
                    report.settled.include(steps_taken);
                    report.doubtful.extend(doubtful);
                }
                Answer::Unverified => unverified.push(member),
                _ => return Err(self.cluster.wrong_answer(link)),
            }
        }
        if !unverified.is_empty() {
            return unverified
                .into_iter()
                .try_for_each(|it| self.verify(it))
                .map(|()| Outcome::Verified);
        }
        report.doubtful.sort_unstable();
        report.doubtful.dedup();

        let (operation, arrays) = operation(0);
        self.cluster.send(first, route.ask(0, ModelAsk::Run(operation, report)), arrays)?;
        self.has_sent_run = true;
        if edit.is_some() {
            self.fate = Fate::Unknown;
        }
        self.finish()
    }

    fn reserve(&mut self, is_push: bool) -> Result<(), Fault> {
        let (first, len) = (self.route.links[0], self.len());
        self.cluster.next_id();
        self.cluster.send(first, self.route.ask(0, ModelAsk::Reserve { len, is_push }), &[])?;
        let Answer::Granted(grant) = self.cluster.reply(first)?.answer else {
            return Err(self.cluster.wrong_answer(first));
        };
        self.cluster.start_grant_renewal(first, grant);
        Ok(())
    }

    /// Has a node that has restarted check its state against the first node's log.
    fn verify(&mut self, member: usize) -> Result<(), Fault> {
        let (first, link) = (self.route.links[0], self.route.links[member]);
        self.cluster.next_id();
        self.cluster.send(first, self.route.ask(0, ModelAsk::ReadLog), &[])?;
        let Answer::Steps(from, steps) = self.cluster.reply(first)?.answer else {
            return Err(self.cluster.wrong_answer(first));
        };
        self.cluster.send(link, self.route.ask(member, ModelAsk::Verify(from, steps)), &[])?;
        self.cluster.reply(link).map(drop)
    }

    /// Takes the first node's answers, and then the others'.
    fn finish(&mut self) -> Result<Outcome, Fault> {
        let mut replies = Vec::new();
        while let Some(&link) = self.route.links.get(replies.len()) {
            let received = self.cluster.reply(link)?;
            self.cluster.stop_grant_renewal();
            if !matches!(received.answer, Answer::Full | Answer::Abandoned) {
                self.fate = Fate::Accepted;
            }
            match received.answer {
                Answer::Steps(from, steps) => self.carry(from, &steps)?,
                Answer::Full => return Ok(Outcome::Full),
                Answer::Abandoned => return Ok(Outcome::Abandoned),
                Answer::Unread(refusal) => return Err(Fault(link, refusal.into())),
                Answer::Done(standing) if self.read.is_none() => {
                    self.note(standing);
                    break;
                }
                Answer::Values(standing, _)
                    if replies.is_empty() || standing.version == self.standing.version =>
                {
                    self.note(standing);
                    replies.push(received);
                }
                _ => return Err(self.cluster.wrong_answer(link)),
            }
        }
        Ok(Outcome::Done(replies))
    }

    /// Only a read depends on it. Otherwise the next client makes up for a failure.
    fn carry(&mut self, from: u64, steps: &[Step]) -> Result<(), Fault> {
        for (member, &link) in self.route.links.iter().enumerate().skip(1) {
            let sent = self.cluster.send(
                link,
                self.route.ask(member, ModelAsk::Carry(from, steps.to_vec())),
                &[],
            );
            sent.or_else(|fault| if self.read.is_some() { Err(fault) } else { Ok(()) })?;
        }
        Ok(())
    }

    /// `was_unknown` says whether an earlier attempt may have been accepted.
    fn explain(&mut self, fault: Fault, was_unknown: bool) -> Error {
        let (link, is_silent) = (fault.0, matches!(fault.1, Failure::Silent));
        let (is_first, is_unreachable) =
            (link == self.route.links[0], matches!(fault.1, Failure::Unreachable));
        let (mut error, is_refusal) = match self.cluster.error(fault) {
            Error::Unconfirmed(cause) => (*cause, false),
            error => (error, true),
        };
        match &error {
            Error::Refused(refusal) if is_refusal && self.fate != Fate::Accepted => {
                let knows = match refusal.kind {
                    RefusalKind::UnknownModel => true,
                    RefusalKind::Failed | RefusalKind::Storage => false,
                    _ => is_first && self.has_sent_run,
                };
                if !was_unknown || (knows && !self.route.is_relayed) {
                    self.tidy();
                    return error;
                }
            }
            _ if is_first && (is_silent || is_unreachable) => {
                let answer =
                    self.route.give_up(self.cluster, self.edit.as_ref().map(|(ticket, _)| *ticket));
                if let Some(Answer::WasWaiting { for_what, is_accepted, standing }) = answer {
                    self.note(standing);
                    self.fate = if is_accepted { Fate::Accepted } else { Fate::Untaken };
                    error = for_what.map_or(error, Error::TimedOut);
                } else if self.route.is_relayed && self.cluster.links[link].last_error.is_some() {
                    error = self.cluster.links[link].silence();
                }
            }
            _ => {}
        }
        match self.fate {
            _ if self.edit.is_none() => error,
            Fate::Untaken => error,
            Fate::Unknown => Error::Unconfirmed(error.into()),
            Fate::Accepted => Error::Accepted(error.into()),
        }
    }

    /// An empty operation frees what a refused edit has staged or reserved.
    fn tidy(&mut self) {
        if self.edit.take().is_some() && (self.route.links.len() > 1 || self.must_reserve) {
            let (route, standing) = (self.route, &mut *self.standing);
            drop(
                self.cluster.hastily(AFTERWORD_WAIT, |it| {
                    Exchange::new(it, route, standing, &[]).attempt()
                }),
            );
        }
    }

    fn note(&mut self, Standing { version, next_pass }: Standing) {
        *self.standing = Standing { version, next_pass: next_pass.or(self.standing.next_pass) };
    }

    fn len(&self) -> usize {
        self.shipments.iter().map(Shipment::len).sum()
    }
}
