//! A node that follows others, serves reads from its copy, and forwards edits.
//!
//! To its clients, each model lies whole on the relay. It is followed from when it is first opened.

mod mirror;
mod proxy;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::SocketAddr;

use ndwire_transport::{Bytes, OpenError, Options, Source};

use self::mirror::Mirror;
use self::proxy::Proxy;
use super::catalog::gone;
use super::leader::Reader;
use super::server::{Caller, Server};
use super::shard::Pieces;
use crate::client::Model as Upstream;
use crate::protocol::{Answer, Ask, ModelAsk, ModelId, Operation, Reading, Standing};
use crate::{Client, ClientOptions, Error, Refusal, RefusalKind, UpdaterSpec};

pub(super) struct Relay {
    pub upstream: String,
    transport: Options,
    mirrors: HashMap<ModelId, Mirror>,
    proxies: HashMap<Source, Proxy>,
}

impl Relay {
    pub fn new(upstream: &str, transport: &Options) -> Result<Self, Error> {
        Client::connect(upstream, &client_options(transport.clone()))?;
        let (mirrors, proxies) = Default::default();
        Ok(Self { upstream: upstream.to_owned(), transport: transport.clone(), mirrors, proxies })
    }

    /// A relay of itself would pass each request on to itself, with one more thread each time.
    pub fn check_not_own(&self, address: SocketAddr) -> Result<(), Error> {
        let client = Client::unopened(&self.upstream, &client_options(self.transport.clone()))?;
        match client.lists(address)? {
            true => Err(OpenError::Unsupported("a relay of itself").into()),
            false => Ok(()),
        }
    }

    pub fn forget(&mut self, connection: &Source) {
        self.proxies.remove(connection);
    }
}

impl Server {
    /// Takes the requests that a relay treats in its own way, and returns the others.
    pub(super) fn relay(
        &mut self,
        caller: Caller,
        ask: Ask,
        message: Bytes,
    ) -> Result<Option<(Ask, Bytes)>, Refusal> {
        let Some(relay) = &mut self.relay else { return Ok(Some((ask, message))) };
        let is_forwarding =
            relay.proxies.get(&caller.asker.connection).is_some_and(Proxy::interrupt);
        match ask {
            Ask::Survey(name) if caller.worker.is_some() || self.catalog.named(&name).is_none() => {
                let copy = self.catalog.named(&name).map(|model| model.id);
                self.proxy(caller)?.open(caller, name, copy);
            }
            Ask::Create(..)
            | Ask::Model(
                _,
                _,
                ModelAsk::Load(_) | ModelAsk::Seal(_) | ModelAsk::Confirm | ModelAsk::Drop,
            ) => {
                let cause = format!(
                    "a relay neither makes nor drops models; do that on {}",
                    relay.upstream
                );
                return Err(RefusalKind::Invalid.because(cause));
            }
            Ask::Model(id, _, ModelAsk::Run(operation, _)) => {
                self.run_through(id, caller, operation, message)?
            }
            Ask::Model(id, _, ModelAsk::GiveUp(ticket)) if is_forwarding || ticket.is_some() => {
                let name = self.catalog.get_mut(id)?.name.clone();
                let was_held_back =
                    self.services.budget.wish_of(&caller.asker.connection).is_some();
                self.proxy(caller)?.explain(caller, (id, name), ticket, was_held_back);
            }
            ask => return Ok(Some((ask, message))),
        }
        Ok(None)
    }

    /// An edit goes upstream, and so does the wait of a worker's read.
    fn run_through(
        &mut self,
        id: ModelId,
        caller: Caller,
        operation: Operation,
        message: Bytes,
    ) -> Result<(), Refusal> {
        let (Operation { edit, read, headers }, model) = (operation, self.catalog.get_mut(id)?);
        let (pieces, holders) = (Pieces { headers, message }, model.shard.published());
        let never_waits = matches!(
            model.shard.plan.spec.training.updater,
            UpdaterSpec::Async | UpdaterSpec::SoftSync { .. } | UpdaterSpec::Timed { .. }
        );
        if let Some(Reading::Everything) = read {
            return Err(RefusalKind::Invalid
                .because("a relay lacks the rule's state; save the model from its own nodes"));
        }
        if edit.is_none() && (caller.worker.is_none() || never_waits) {
            return self.read_copy(id, caller, read, Some(pieces), Standing::default());
        }
        let checked = model.shard.check_pieces(&pieces, false, &self.services, |_, _| Ok(()));
        checked.map_err(|refusal| refusal.about(&model.name, None))?;
        let decoded = Vec::from_iter(pieces.parse().iter().map(|piece| piece.decoded(holders)));
        let name = model.name.clone();
        let rate_report_count = self.mirror_mut(id).map_or(0, |mirror| mirror.rate_report_count());
        self.proxy(caller)?.forward(
            caller,
            (id, name),
            (edit, read),
            pieces,
            decoded,
            rate_report_count,
        );
        Ok(())
    }

    /// Answers from the copy, once that is as new as anything that has passed through the relay.
    fn read_copy(
        &mut self,
        id: ModelId,
        Caller { asker, client, .. }: Caller,
        reading: Option<Reading>,
        pieces: Option<Pieces>,
        standing: Standing,
    ) -> Result<(), Refusal> {
        self.services.budget.release_grant(&asker.connection);
        let mirror = self.relay.as_mut().and_then(|relay| relay.mirrors.get_mut(&id));
        let version = mirror.map_or(0, |mirror| mirror.has_seen(standing.version));
        let Some(reading) = reading else {
            self.services.replies.send(asker, Answer::Done(standing));
            return Ok(());
        };
        let model = self.catalog.get_mut(id)?;
        let read = model.shard.check_read(asker, reading, pieces, &self.services);
        let read = read.map_err(|refusal| refusal.about(&model.name, None))?;
        let reader =
            Reader { client, read, worker: None, upstream: Standing { version, ..standing } };
        model.lead(&mut self.services, |it| {
            it.leader.give_up(&asker.connection);
            it.read(reader);
        });
        Ok(())
    }

    /// Answers a survey when the relay has a copy of what was opened.
    fn opened(
        &mut self,
        caller: Caller,
        upstream: &Upstream,
        standing: Standing,
    ) -> Result<(), Refusal> {
        let (id, relay) = (upstream.id(), self.relay.as_mut().ok_or_else(gone)?);
        let mirror = match relay.mirrors.entry(id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(Mirror::start(
                upstream,
                &relay.transport,
                self.services.mailbox.clone(),
            )?),
        };
        mirror.has_seen(standing.version);
        mirror.openers.push((caller.asker, standing));
        self.answer_openers(id);
        Ok(())
    }

    fn answer_openers(&mut self, id: ModelId) {
        let (Some(model), Some(relay)) = (self.catalog.get(id), &mut self.relay) else { return };
        let openers = relay.mirrors.get_mut(&id).map(|mirror| std::mem::take(&mut mirror.openers));
        for (asker, standing) in openers.unwrap_or_default() {
            let answer = self.survey(&model.name, Some((model, standing)));
            self.services.replies.send(asker, answer);
        }
    }

    fn proxy(&mut self, caller: Caller) -> Result<&Proxy, Refusal> {
        let (Relay { upstream, transport, proxies, .. }, connection) =
            (self.relay.as_mut().ok_or_else(gone)?, caller.asker.connection);
        Ok(match proxies.entry(connection) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                place.insert(Proxy::start(upstream, transport, connection, &self.services)?)
            }
        })
    }
}

fn client_options(transport: Options) -> ClientOptions {
    ClientOptions { transport, ..ClientOptions::default() }
}

/// What a relay's client is told of an error upstream.
fn refusal_for(error: Error) -> Refusal {
    match error {
        Error::Refused(refusal) => refusal,
        Error::Unconfirmed(cause) | Error::Accepted(cause) => refusal_for(*cause),
        other => RefusalKind::Failed.because(format!("the relay has failed upstream: {other}")),
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<(), Refusal> {
    let spawned = std::thread::Builder::new().name(name.to_owned()).spawn(work);
    spawned.map(drop).map_err(|error| {
        RefusalKind::Limit.because(format!("the relay has no thread left: {error}"))
    })
}
