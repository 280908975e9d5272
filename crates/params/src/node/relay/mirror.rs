//! A thread that follows one model upstream, and keeps the relay's copy up to date.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use ndwire_transport::{Deadline, Interrupt, OpenError, Options};

use super::{refusal_for, spawn};
use crate::client::{Delivery, Model as Upstream, Place};
use crate::layout::{Member, Plan};
use crate::node::address_space::AddressSpace;
use crate::node::catalog::gone;
use crate::node::model::Model;
use crate::node::replies::Asker;
use crate::node::server::Server;
use crate::node::services::Mailbox;
use crate::protocol::{Answer, ModelId, Standing};
use crate::{Error, Holder, Refusal, RefusalKind, Region, Selection, Training};

/// The wait before connecting again, after an outage or when the system has refused a socket.
const RECONNECT_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Mirror {
    /// Those who have opened the model, and wait for its first version.
    pub openers: Vec<(Asker, Standing)>,
    newest_seen: u64,
    learning_rate: Option<f64>,
    /// The number of times that the feed has reported a learning rate.
    rate_report_count: u64,
    must_stop: Arc<AtomicBool>,
}

impl Mirror {
    pub fn start(
        upstream: &Upstream,
        transport: &Options,
        mailbox: Mailbox,
    ) -> Result<Self, Refusal> {
        let must_stop = Arc::new(AtomicBool::new(false));
        let is_stopped = Interrupt::new({
            let must_stop = must_stop.clone();
            move || must_stop.load(Ordering::Relaxed)
        });
        let (upstream, transport) =
            (upstream.sibling(), Options { interrupt: Some(is_stopped), ..transport.clone() });
        spawn("ndwire-mirror", move || {
            let (id, cause) = (upstream.id(), follow(&upstream, transport, &mailbox));
            if !matches!(cause, Error::Interrupted) {
                mailbox.post(move |server| server.end_mirror(id, refusal_for(cause)));
            }
        })?;
        Ok(Self {
            openers: Vec::new(),
            newest_seen: 0,
            learning_rate: None,
            rate_report_count: 0,
            must_stop,
        })
    }

    pub fn rate_report_count(&self) -> u64 {
        self.rate_report_count
    }

    /// Notes that upstream has this version, and returns the newest that it is known to have.
    pub fn has_seen(&mut self, version: u64) -> u64 {
        self.newest_seen = self.newest_seen.max(version);
        self.newest_seen
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        self.must_stop.store(true, Ordering::Relaxed);
    }
}

/// Goes on through outages, in which the relay serves the version that it has.
fn follow(upstream: &Upstream, transport: Options, mailbox: &Mailbox) -> Error {
    let is_stopped = transport.interrupt.clone();
    let (mut feed, id, rate_mailbox) =
        (upstream.feed(Some(transport)), upstream.id(), mailbox.clone());
    feed.watch_learning_rate(move |rate| {
        rate_mailbox.post(move |server| server.set_relayed_learning_rate(id, rate, None));
    });
    loop {
        let outcome = feed.advance(Deadline::Never, |delivery| {
            let (name, (installed, wait)) = (upstream.name().to_owned(), mpsc::channel());
            mailbox.post(move |server| drop(installed.send(server.install(id, &name, &delivery))));
            Ok(wait.recv().map_err(|_| Error::Interrupted)??)
        });
        match outcome {
            Ok(_) => {}
            Err(
                error @ (Error::TimedOut(_)
                | Error::Open(OpenError::System(_) | OpenError::Bind { .. })),
            ) => {
                let cause = refusal_for(error);
                tracing::warn!("{cause}; trying again");
                mailbox.post(move |server| server.refuse_openers(id, &cause));
                std::thread::sleep(RECONNECT_PAUSE);
                if is_stopped.as_ref().is_some_and(Interrupt::is_set) {
                    return Error::Interrupted;
                }
            }
            // Anyone on the path can forge the hint that it comes from.
            Err(error @ Error::Open(OpenError::KeyOfPeer { .. })) => tracing::warn!("{error}"),
            Err(error) => return error,
        }
    }
}

impl Server {
    fn install(&mut self, id: ModelId, name: &str, delivery: &Delivery) -> Result<(), Refusal> {
        let patches = delivery.patches().map_err(|cause| RefusalKind::Invalid.because(cause))?;
        let learning_rate = self.mirror_mut(id).ok_or_else(gone)?.learning_rate;
        self.services.budget.address_space = AddressSpace::measure();
        if self.catalog.get(id).is_none() {
            if let Some(earlier) = self.catalog.named(name) {
                self.end_mirror(earlier.id, gone());
            }
            let here = Member { id: self.id, address: self.address.to_string() };
            let plan = Plan::on_one_node(delivery.plan.spec.clone(), here)?;
            let mut model =
                Model::new((id, name, 0), plan, &Training::default(), &mut self.services)?;
            model.confirm();
            self.catalog.adopt(model);
        }
        let copy_len = self.catalog.get_mut(id)?.shard.footprint;
        self.services.budget.address_space.check(copy_len + delivery.len())?;
        let write = |holders: &mut [Holder]| {
            for patch in &patches {
                let holder = &mut holders[patch.tensor];
                let region = match &patch.place {
                    Place::Rows(ids) => holder.make(Selection::Rows(ids)),
                    Place::Spans(spans) => Region::of(spans.iter().cloned()),
                };
                holder.set(&region, patch.values.values());
            }
        };
        self.catalog.get_mut(id)?.lead(&mut self.services, |it| {
            it.set_upstream_learning_rate(learning_rate);
            it.shard.overwrite(write, it.services);
            it.shard.number_version(delivery.version);
            it.serve_waiting();
        });
        self.answer_openers(id);
        self.services.budget.check_growth(0)
    }

    pub(super) fn mirror_mut(&mut self, id: ModelId) -> Option<&mut Mirror> {
        self.relay.as_mut()?.mirrors.get_mut(&id)
    }

    /// Records a rate from the feed, or from a call upstream that began at `report_count`. The
    /// latter is ignored if the feed has reported since, because it may be the older of the two.
    pub(super) fn set_relayed_learning_rate(
        &mut self,
        id: ModelId,
        rate: f64,
        report_count: Option<u64>,
    ) {
        let Some(mirror) = self.mirror_mut(id) else { return };
        match report_count {
            Some(count) if count != mirror.rate_report_count => return,
            Some(_) => {}
            None => mirror.rate_report_count += 1,
        }
        mirror.learning_rate = Some(rate);
        if let Ok(model) = self.catalog.get_mut(id) {
            model.lead(&mut self.services, |it| it.set_upstream_learning_rate(Some(rate)));
        }
    }

    /// Ends the copy if a refusal from upstream says that its model is gone. The mirror may be
    /// slow to hear that, and nobody must read what a client has been told is no more.
    pub(super) fn heed_refusal(&mut self, copy: ModelId, refusal: &Refusal) {
        if matches!(refusal.kind, RefusalKind::UnknownModel | RefusalKind::WentBack) {
            self.end_mirror(copy, gone());
        }
    }

    fn end_mirror(&mut self, id: ModelId, cause: Refusal) {
        self.refuse_openers(id, &cause);
        self.relay.iter_mut().for_each(|relay| drop(relay.mirrors.remove(&id)));
        self.catalog.remove(id, cause, &mut self.services);
    }

    fn refuse_openers(&mut self, id: ModelId, cause: &Refusal) {
        let openers = self.mirror_mut(id).map(|mirror| std::mem::take(&mut mirror.openers));
        for (asker, _) in openers.unwrap_or_default() {
            self.services.replies.send(asker, Answer::Refused(cause.clone()));
        }
    }
}
