//! Reads a UDP stream's counters from its engine.

use std::sync::Arc;

use ndwire_protocol::wire::{Control, Status};
use ndwire_protocol::{Agenda, StreamId};

use super::driver::Driver;
use super::engine::{Engine, InletKey, OutletKey};
use super::outlet::Outlet;
use crate::StreamStats;
use crate::stats::Probe;

/// The datagrams of a socket that reached no stream.
#[derive(Default)]
pub(super) struct Unclaimed {
    pub foreign: u64,
    /// From an address whose socket is closed or another user's.
    pub refused: u64,
    /// Of a session that the subscriptions to its stream filter out.
    pub other_sessions: u64,
    other_streams: u64,
    last_stream: Option<StreamId>,
}

impl Unclaimed {
    #[cold]
    pub fn count(&mut self, stream: StreamId) {
        (self.other_streams, self.last_stream) = (self.other_streams + 1, Some(stream));
    }

    /// A subscriber that joins names its stream only in the extension, and a stock one not at all.
    pub fn count_unless_published(
        &mut self,
        frame: &Control<'_>,
        outlets: &Agenda<OutletKey, Outlet>,
    ) {
        if let Control::Status(Status { extension: Some(block), .. }) = frame
            && outlets.iter().all(|((stream, _), _)| stream != block.stream)
        {
            self.count(block.stream);
        }
    }
}

pub(super) fn of_publication(driver: &Arc<Driver>, key: OutletKey) -> Probe {
    of_socket(driver, key.0, move |engine, stats| {
        stats.socket_error = socket_error(engine, Some(key));
        let Some(outlet) = engine.outlets.wake(key) else { return };
        outlet.log.refresh();
        let counters = outlet.publisher.counters();
        stats.peers = outlet.publisher.peers(&outlet.log).map(Into::into).collect();
        stats.naks = counters.naks;
        stats.sent_bytes = counters.sent_bytes;
        stats.repaired_bytes = counters.repaired_bytes;
        stats.slowdowns = counters.slowdowns;
        stats.drops.malformed = counters.invalid_frames;
        stats.drops.too_many_peers += counters.refused_subscribers;
    })
}

pub(super) fn of_subscription(driver: &Arc<Driver>, key: InletKey) -> Probe {
    of_socket(driver, key.0, move |engine, stats| {
        stats.socket_error = socket_error(engine, None);
        let Some(inlet) = engine.inlets.get(&key) else { return };
        let counters = inlet.counters();
        stats.peers = inlet.peers().map(Into::into).collect();
        stats.naks = counters.naks;
        stats.unrepaired_bytes = counters.unrepaired_bytes;
        stats.drops.duplicate = counters.duplicates;
        stats.drops.overrun = counters.overruns;
        stats.drops.malformed = counters.malformed;
        stats.drops.stray = counters.strays + engine.unclaimed.other_sessions;
        stats.drops.too_many_peers += counters.refused_sessions;
    })
}

fn of_socket(
    driver: &Arc<Driver>,
    stream: StreamId,
    more: impl Fn(&mut Engine, &mut StreamStats) + Send + Sync + 'static,
) -> Probe {
    let driver = driver.clone();
    Box::new(move |stats| {
        driver.peek(|engine| {
            let (unclaimed, seal) = (&engine.unclaimed, engine.wire.seal_counters());
            stats.stream = stream.0;
            stats.other_stream = unclaimed.last_stream.map(|it| it.0);
            stats.handshakes = seal.handshakes;
            stats.drops.other_stream = unclaimed.other_streams;
            stats.drops.foreign = unclaimed.foreign;
            stats.drops.unsealed = seal.unsealed + unclaimed.refused;
            stats.drops.forged = seal.forged;
            stats.drops.replayed = seal.replayed;
            stats.drops.too_many_peers = seal.refused_peers;
            more(engine, stats);
        });
    })
}

/// Why no peer may be answering.
pub(super) fn socket_error(engine: &Engine, outlet: Option<OutletKey>) -> Option<String> {
    let of_sending = outlet.and_then(|key| engine.outlets.get(key)?.socket_error.as_ref());
    let stranger = engine.wire.stranger.map(|(it, why)| format!("{it} was turned away: {why}"));
    engine.wire.error.as_ref().or(of_sending).map(ToString::to_string).or(stranger)
}
