//! Takes each request to its model.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use ndwire_transport::{
    Bytes, Channel, Deadline, EventKind, Incoming, OpenError, Options, Selector, Source,
    Subscription,
};

use super::NodeOptions;
use super::address_space::AddressSpace;
use super::admission::{admit_local, open_replies};
use super::budget::Budget;
use super::catalog::Catalog;
use super::model::Model;
use super::relay::Relay;
use super::replies::{Asker, Replies};
use super::services::{Letter, Mailbox, Services};
use super::shard::Pieces;
use super::storage::{Storage, not_stored};
use crate::layout::NodeId;
use crate::protocol::{self, Answer, Ask, ModelAsk, ModelId, REQUESTS, Request, Standing, Survey};
use crate::{Error, NodeStatus, Refusal, RefusalKind, WorkerId};

/// How long a node that stops waits for its last replies to arrive.
const DRAIN_TIME: Duration = Duration::from_millis(500);
/// The limits on the address space are read again for a request this long, and for a new model.
const MIN_MEASURED_REQUEST_LEN: usize = 256 << 10;

/// Who has sent a request.
#[derive(Clone, Copy)]
pub(super) struct Caller {
    pub asker: Asker,
    pub client: u64,
    pub worker: Option<WorkerId>,
}

pub(super) struct Server {
    pub id: NodeId,
    pub address: SocketAddr,
    pub catalog: Catalog,
    pub services: Services,
    pub relay: Option<Relay>,
    pub must_stop: bool,
    /// Why the node cannot go on.
    failure: Option<Error>,
    /// When some models are due to be looked after.
    timers: HashMap<ModelId, Instant>,
    letters: Receiver<Letter>,
    selector: Selector,
    requests: [Subscription; 2],
}

impl Server {
    pub fn open(address: SocketAddr, options: &NodeOptions) -> Result<Self, Error> {
        if address.ip().is_multicast() {
            return Err(OpenError::Unsupported("a node on a multicast address").into());
        }
        if options.data.is_some() && options.relay_of.is_some() {
            return Err(OpenError::Unsupported("a data folder for a relay").into());
        }
        // A node must always be able to take the next request. Its own limits bound what it holds.
        let transport =
            Options { max_held_len: usize::MAX, interrupt: None, ..options.transport.clone() };
        let udp = Subscription::open_with(
            &Channel::Udp(address.into()),
            REQUESTS,
            &protocol::lossless(&transport),
        )?;
        let address = udp.local_address().unwrap_or(address);
        let shared_memory = protocol::shared_memory_of(address);
        let local = Subscription::open_with(
            &shared_memory,
            REQUESTS,
            &protocol::in_shared_memory(&transport),
        )?;
        let (requests, options) = ([udp, local], &NodeOptions { transport, ..options.clone() });
        let selector = Selector::new(&options.transport)?;
        let (mailbox, letters) = Mailbox::new(selector.waker());
        let relay =
            options.relay_of.as_deref().map(|it| Relay::new(it, &options.transport)).transpose()?;
        let (executor, extensions) = (options.executor.clone(), options.extensions.clone());
        let storage = options.data.as_ref().map(|it| Storage::open(it, &mailbox)).transpose()?;
        let id =
            storage.as_ref().map_or_else(|| NodeId(ndwire_transport::random_id()), Storage::node);
        let services = Services {
            storage,
            replies: Replies::new(executor.clone()),
            budget: Budget::new(options),
            executor,
            extensions,
            mailbox,
        };
        let (catalog, timers) = (Catalog::new(options.max_models), HashMap::new());
        Ok(Self {
            id,
            address,
            catalog,
            services,
            relay,
            must_stop: false,
            failure: None,
            timers,
            letters,
            selector,
            requests,
        })
    }

    pub fn run(mut self) -> Result<(), Error> {
        while !self.must_stop {
            let Services { budget, replies, .. } = &self.services;
            let due_at = self
                .timers
                .values()
                .copied()
                .chain(budget.deadline())
                .chain(replies.deadline())
                .min();
            match self
                .selector
                .wait(&mut self.requests, due_at.map_or(Deadline::Never, Deadline::At))
            {
                Ok(Some(door)) => self.receive(door),
                Ok(None) => self.read_letters(),
                Err(_) => {}
            }
            if due_at.is_some_and(|at| at <= Instant::now()) {
                self.expire(Instant::now());
            }
            self.grant();
        }
        self.drain()
    }

    /// Ends the node, because it can no longer keep what it acknowledges.
    pub fn halt(&mut self, cause: Error) {
        self.must_stop = true;
        self.failure.get_or_insert(cause);
    }

    /// Stores what a model has noted, and sets its timer.
    pub fn look_after(&mut self, id: ModelId) {
        let due_at = self.catalog.get_mut(id).ok().and_then(|model| {
            model.commit(&mut self.services);
            model.deadline()
        });
        match due_at {
            Some(due_at) => _ = self.timers.insert(id, due_at),
            None if self.timers.is_empty() => {}
            None => _ = self.timers.remove(&id),
        }
    }

    fn read_letters(&mut self) {
        while let Ok(letter) = self.letters.try_recv() {
            letter(self);
        }
    }

    /// Finishes storing, and lets the replies that are due get out.
    fn drain(mut self) -> Result<(), Error> {
        if self.services.storage.is_some() {
            for model in self.catalog.iter_mut() {
                model
                    .close(&mut self.services)
                    .unwrap_or_else(|it| tracing::warn!("{}", it.about(&model.name, None)));
            }
            self.services.storage.iter_mut().for_each(Storage::finish);
            self.read_letters();
        }
        self.failure
            .iter()
            .for_each(|error| self.services.replies.give_up_held(&not_stored(error)));
        self.services.replies.flush(Instant::now() + DRAIN_TIME);
        self.failure.map_or(Ok(()), Err)
    }

    /// What the node knows of a name, which may be that of `model`.
    pub fn survey(&self, name: &str, model: Option<(&Model, Standing)>) -> Answer {
        Answer::Surveyed(Box::new(Survey {
            node: self.id,
            unreserved_len: self.services.budget.unreserved_len(),
            is_relay: self.relay.is_some(),
            model: model.map(|(model, standing)| (model.describe(), standing)),
            learning_rate: model.and_then(|(it, _)| it.leader.as_ref()?.learning_rate(&it.shard)),
            unconfirmed: self.catalog.unconfirmed(name),
            pending_parts: self.catalog.pending_parts(),
            names: self.catalog.names(),
        }))
    }

    fn receive(&mut self, door: usize) {
        match self.requests[door].recv_incoming(Duration::ZERO) {
            Ok(Incoming::Message(message)) => {
                let (connection, replies) = (*message.source(), &mut self.services.replies);
                let mut asker = Asker { connection, serial: 0 };
                if (replies.is_open(&connection)
                    || open_replies(connection, &mut self.requests, replies))
                    && let Err(refusal) = self.serve(&mut asker, Bytes::from_owner(message))
                {
                    self.services.replies.send(asker, Answer::Refused(refusal));
                }
            }
            Ok(Incoming::Event(event)) if event.kind != EventKind::Arrived => {
                self.forget(&event.peer);
            }
            // It holds descriptors even if it never makes a request.
            Ok(Incoming::Event(event)) if event.peer.address.socket().is_none() => {
                admit_local(&event.peer, &mut self.requests[door]);
            }
            Ok(Incoming::Event(_)) | Err(_) => {}
        }
    }

    /// Ends all that a connection was waiting for or holding.
    pub fn forget(&mut self, connection: &Source) {
        self.services.replies.close(connection);
        self.services.budget.release(connection);
        self.catalog.forget(connection, &mut self.services);
        self.relay.iter_mut().for_each(|relay| relay.forget(connection));
    }

    pub fn grant(&mut self) {
        let Services { budget, replies, .. } = &mut self.services;
        budget.grant(
            |wish| self.catalog.get(wish.model).is_some_and(|it| it.is_ahead(wish.pusher)),
            replies,
        );
    }

    pub fn serve(&mut self, asker: &mut Asker, message: Bytes) -> Result<(), Refusal> {
        let Request { id, worker, ask } = protocol::decode(&message).map_err(|cause| {
            RefusalKind::Invalid.because(format!("the node cannot read the request: {cause}"))
        })?;
        asker.serial = id.serial;
        let caller = Caller { asker: *asker, client: id.client, worker };
        let budget = &mut self.services.budget;
        if message.len() >= MIN_MEASURED_REQUEST_LEN
            || matches!(
                ask,
                Ask::Create(..) | Ask::Survey(_) | Ask::Model(_, _, ModelAsk::Reserve { .. })
            )
        {
            budget.address_space = AddressSpace::measure();
        } else {
            budget.address_space.refresh(budget.models_len);
        }
        let Some((ask, message)) = self.relay(caller, ask, message)? else { return Ok(()) };
        let (catalog, services) = (&mut self.catalog, &mut self.services);
        let done = |()| Answer::Done(Standing::default());
        let answer = match ask {
            Ask::Status => {
                Answer::Status(serde_json::json!(self.status(self.catalog.iter())).to_string())
            }
            Ask::Survey(name) => {
                self.survey(&name, self.catalog.named(&name).map(|it| (it, it.standing(worker))))
            }
            Ask::Renew(grant_id) => {
                services.budget.renew(grant_id, &mut services.replies);
                return Ok(());
            }
            Ask::Model(id, _, ModelAsk::QueryCreation) => {
                Answer::Creation(catalog.creation_state(id))
            }
            Ask::Create(name, description) => catalog
                .create(&name, *description, asker.connection, services)
                .map_err(|refusal| refusal.about(&name, worker))?,
            Ask::Model(id, _, ModelAsk::Load(headers)) => {
                done(catalog.load(id, &Pieces { headers, message }, services)?)
            }
            Ask::Model(id, _, ModelAsk::Seal(bookmark)) => {
                return catalog.seal(id, bookmark, *asker, services);
            }
            Ask::Model(id, _, ModelAsk::Confirm) => {
                catalog.confirm(id, services)?;
                self.look_after(id);
                done(())
            }
            Ask::Model(id, _, ModelAsk::Drop) => {
                catalog.remove(id, RefusalKind::UnknownModel.because("it was dropped"), services);
                done(())
            }
            Ask::Model(id, member, ask) => {
                return self.serve_model(id, member, caller, ask, message);
            }
        };
        self.services.replies.send(*asker, answer);
        Ok(())
    }

    fn serve_model(
        &mut self,
        id: ModelId,
        member: usize,
        caller: Caller,
        ask: ModelAsk,
        message: Bytes,
    ) -> Result<(), Refusal> {
        let release = |_: &_| _ = self.services.budget.release(&caller.asker.connection);
        let model = self.catalog.get_mut(id).inspect_err(release)?;
        let (services, asker) = (&mut self.services, caller.asker);
        let served = match ask {
            _ if model.member != member => {
                Err(RefusalKind::Nodes.because("another of its nodes is now at this address"))
            }
            ModelAsk::WatchLearningRate(known_rate) if member == 0 => {
                model.lead(services, |it| it.watch_learning_rate(asker, known_rate));
                Ok(())
            }
            ModelAsk::ReadLog if member == 0 => {
                model.lead(services, |it| it.send_log(asker));
                Ok(())
            }
            ModelAsk::Verify(from, steps) => model
                .verify(from, &steps, self.address)
                .map(|()| services.replies.send(asker, Answer::Done(Standing::default()))),
            ModelAsk::Stage(_) if !model.is_verified() => {
                services.replies.send(asker, Answer::Unverified);
                Ok(())
            }
            ModelAsk::Carry(..) if !model.is_verified() => Ok(()),
            ask => check_address_space(model, &ask, &message, &services.budget)
                .and_then(|()| model.serve(caller, ask, message, services)),
        };
        let served = served.map_err(|refusal| refusal.about(&model.name, caller.worker));
        if let Err(refusal @ Refusal { kind: RefusalKind::NotFinite, .. }) = &served {
            tracing::warn!("{refusal}");
        }
        self.look_after(id);
        served
    }

    pub fn expire(&mut self, now: Instant) {
        self.services.replies.check_background_sends(now);
        for (id, _) in Vec::from_iter(self.timers.extract_if(|_, due_at| *due_at <= now)) {
            if let Ok(model) = self.catalog.get_mut(id) {
                model.lead(&mut self.services, |it| it.expire(now));
            }
            self.look_after(id);
        }
    }

    pub fn status<'a>(&self, models: impl IntoIterator<Item = &'a Model>) -> NodeStatus {
        let Services { replies, budget, .. } = &self.services;
        let held = models.into_iter().filter(|it| it.member < it.shard.plan.layout.spread);
        NodeStatus {
            id: format!("{:016x}", self.id.0),
            address: self.address.to_string(),
            relay_of: self.relay.as_ref().map(|relay| relay.upstream.clone()),
            clients: replies.connections().count(),
            local_clients: replies.connections().filter(|it| it.address.socket().is_none()).count(),
            pending_bytes: budget.pending_len(),
            held_back: budget.held_back(),
            unfinished: self.catalog.unfinished(),
            models: held.map(Model::status).collect(),
        }
    }
}

/// The first node checks an edit later, once it knows that it is no repeat.
fn check_address_space(
    model: &Model,
    ask: &ModelAsk,
    message: &[u8],
    budget: &Budget,
) -> Result<(), Refusal> {
    match ask {
        ModelAsk::Stage(operation) if operation.edit.is_some() && !operation.headers.is_empty() => {
            budget.address_space.check_edit(message, model.shard.footprint)
        }
        // While other updates hold memory, this one waits for it instead.
        ModelAsk::Reserve { len, .. } if budget.pending_len() == 0 => {
            let own_len = len / model.shard.plan.layout.spread.max(1);
            budget.address_space.check(own_len.saturating_mul(2))
        }
        _ => Ok(()),
    }
}
