//! Requests to several nodes, repeated over new connections when old ones break.

mod heartbeats;
mod reclaim;
mod retries;

use std::time::Duration;

use ndwire_transport::{Deadline, Interrupt};

use self::heartbeats::Heartbeats;
pub(super) use self::retries::Retries;
use super::link::{Failure, Link, Received};
use crate::piece::Cargo;
use crate::protocol::{self, Answer, Ask, Request, RequestId};
use crate::{Client, ClientOptions, Error, RefusalKind, WorkerId};

/// A failure, and the link that it is of.
pub(super) struct Fault(pub usize, pub Failure);

impl Fault {
    pub fn is_refusal(&self, kind: RefusalKind) -> bool {
        matches!(&self.1, Failure::Other(Error::Refused(refusal)) if refusal.kind == kind)
    }
}

pub(super) struct Cluster {
    pub links: Vec<Link>,
    pub options: ClientOptions,
    /// That of the open request.
    pub id: RequestId,
    pub worker: Option<WorkerId>,
    meta: Vec<u8>,
    heartbeats: Heartbeats,
}

impl Cluster {
    pub fn new(links: Vec<Link>, options: ClientOptions) -> Self {
        let id = RequestId { client: ndwire_transport::random_id(), serial: 0 };
        Self {
            links,
            options,
            id,
            worker: None,
            meta: Vec::new(),
            heartbeats: Heartbeats::default(),
        }
    }

    /// Starts a request. Replies to earlier ones are passed over from now on.
    pub fn next_id(&mut self) -> RequestId {
        self.id.serial += 1;
        self.id
    }

    pub fn send(&mut self, link: usize, ask: Ask, arrays: &[Cargo<'_>]) -> Result<(), Fault> {
        let has_reply = !matches!(ask, Ask::Model(_, _, protocol::ModelAsk::Carry(..)));
        protocol::encode(&Request { id: self.id, worker: self.worker, ask }, &mut self.meta);
        let on_upload = self.heartbeats.as_callback();
        let sent = self.links[link].send(&self.meta, arrays, &self.options, has_reply, on_upload);
        sent.map_err(|failure| Fault(link, failure))
    }

    /// See [`Link::post`].
    pub fn post(&mut self, link: usize, ask: Ask) -> Result<(), Fault> {
        protocol::encode(&Request { id: self.id, worker: self.worker, ask }, &mut self.meta);
        let none: &[Cargo<'_>] = &[];
        let posted = protocol::with_frame(&self.meta, none, |it| {
            self.links[link].post(it, &self.options.transport)
        });
        posted.unwrap_or_else(|error| Err(error.into())).map_err(|failure| Fault(link, failure))
    }

    /// The next reply to any request.
    pub fn receive(&mut self, link: usize, deadline: Deadline) -> Result<Received, Fault> {
        let received =
            self.links[link].receive(deadline, &self.options, self.heartbeats.as_callback());
        received.map_err(|failure| Fault(link, failure))
    }

    /// The next reply to the open request. A refusal is an error.
    pub fn reply(&mut self, link: usize) -> Result<Received, Fault> {
        loop {
            match self.receive(link, Deadline::Stalled(self.options.timeout))? {
                Received { serial, .. } if serial != self.id.serial && serial != 0 => {}
                Received { answer: Answer::Refused(refusal), .. } => {
                    return Err(Fault(link, refusal.into()));
                }
                Received { answer: Answer::Unconfirmed(cause), .. } => {
                    return Err(Fault(link, Error::Unconfirmed(Error::from(cause).into()).into()));
                }
                Received { answer: Answer::StillWaiting, .. } => {}
                Received { answer: Answer::UpstreamFailure(cause), .. } => {
                    self.links[link].last_error = Some(cause);
                }
                received => return Ok(received),
            }
        }
    }

    /// Asks each of `links` something that can be repeated safely, and returns their answers.
    pub fn ask_each<'a>(
        &mut self,
        links: &[usize],
        ask: impl Fn(usize) -> (Ask, &'a [Cargo<'a>]),
    ) -> Result<Vec<Answer>, Error> {
        let mut retries = Retries::new(self.options.timeout);
        loop {
            self.next_id();
            let sent = links.iter().enumerate().try_for_each(|(place, &link)| {
                let (ask, arrays) = ask(place);
                self.send(link, ask, arrays)
            });
            match sent
                .and_then(|()| links.iter().map(|&link| Ok(self.reply(link)?.answer)).collect())
            {
                Err(Fault(link, Failure::Broken))
                    if self.prepare_retry(link, &mut retries, Deadline::Never) => {}
                outcome => return outcome.map_err(|fault| self.error(fault)),
            }
        }
    }

    /// Waits, until `deadline` at most, after the connection of `link` has broken. False if there
    /// is to be no further attempt.
    pub fn prepare_retry(
        &mut self,
        link: usize,
        retries: &mut Retries,
        deadline: Deadline,
    ) -> bool {
        // A restart breaks a connection once. If it breaks again, shared memory may be the cause.
        if !retries.broken_links.insert(link) {
            self.links[link].avoid_broken_shared_memory();
        }
        retries.pause_until(deadline, &self.options)
    }

    /// Runs `work` with a timeout of `span`.
    pub fn hastily<T>(&mut self, span: Duration, work: impl FnOnce(&mut Self) -> T) -> T {
        let usual = self.options.timeout;
        self.options.timeout = span;
        let outcome = work(self);
        self.options.timeout = usual;
        outcome
    }

    pub fn error(&self, Fault(link, failure): Fault) -> Error {
        match failure {
            Failure::Broken if is_interrupted(&self.options) => Error::Interrupted,
            Failure::Broken | Failure::Silent | Failure::Unreachable => self.links[link].silence(),
            Failure::Other(error) => error,
        }
    }

    pub fn heed_interrupt(&self) -> Result<(), Error> {
        if is_interrupted(&self.options) { Err(Error::Interrupted) } else { Ok(()) }
    }

    pub fn wrong_answer(&self, link: usize) -> Fault {
        Fault(link, self.links[link].unreadable("it answers another question").into())
    }
}

/// What a relay needs of its connections upstream.
impl Client {
    /// Calls `renew`, several times per `grant_lifetime`, while the bytes of a request are moving.
    pub(crate) fn set_forwarded_grant_renewal(
        &self,
        grant_lifetime: Duration,
        renew: impl FnMut() + Send + Sync + 'static,
    ) -> Result<(), Error> {
        self.cluster(None).map(|mut it| it.set_forwarded_grant_renewal(grant_lifetime, renew))
    }

    /// The timeout error for the first node that is not answering, if there is one.
    pub(crate) fn find_unreachable_node(&self) -> Option<Error> {
        self.cluster(None).ok()?.links.iter().find(|link| !link.is_answering()).map(Link::silence)
    }
}

fn is_interrupted(options: &ClientOptions) -> bool {
    options.transport.interrupt.as_ref().is_some_and(Interrupt::is_set)
}
