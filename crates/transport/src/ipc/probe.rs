//! Reads a shared-memory stream's positions, without its owner.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use ndwire_protocol::{Address, PeerState, StreamId};

use super::memory::{Connection, Control, Log, Presence};
use crate::stats::Probe;
use crate::sync::lock;

type Look = Box<dyn Fn() -> Option<PeerState> + Send>;

/// The connections of one end, as its door sees them come and go. It keeps none of them alive.
pub(super) struct Peers {
    stream: StreamId,
    looks: Mutex<BTreeMap<u64, Look>>,
}

impl Peers {
    pub fn new(stream: StreamId) -> Arc<Self> {
        Arc::new(Self { stream, looks: Mutex::default() })
    }

    pub fn add_subscriber(
        &self,
        (id, process): (u64, u32),
        (log, ring_len): (&Arc<Log>, usize),
        control: &Arc<Control>,
        is_latest: bool,
    ) {
        let (log, control) = (Arc::downgrade(log), Arc::downgrade(control));
        let look =
            move || state(process, (&*log.upgrade()?, ring_len), &*control.upgrade()?, is_latest);
        lock(&self.looks).insert(id, Box::new(look));
    }

    pub fn add_publisher(&self, id: u64, connection: &Arc<Connection>, is_latest: bool) {
        let connection = Arc::downgrade(connection);
        let look = move || {
            let Connection { socket, log, control, .. } = &*connection.upgrade()?;
            state(socket.peer_process, (log, log.ring_len()), control, is_latest)
        };
        lock(&self.looks).insert(id, Box::new(look));
    }

    pub fn remove(&self, id: u64) {
        lock(&self.looks).remove(&id);
    }

    pub fn probe(self: &Arc<Self>) -> Probe {
        let peers = self.clone();
        Box::new(move |stats| {
            stats.stream = peers.stream.0;
            stats.peers.extend(lock(&peers.looks).values().filter_map(|look| Some(look()?.into())));
        })
    }
}

fn state(
    process: u32,
    (log, window): (&Log, usize),
    control: &Control,
    is_latest: bool,
) -> Option<PeerState> {
    // A cursor does not move if its subscriber is `latest`, or is not admitted yet.
    let cursor = (!is_latest && control.first_number().is_some()).then(|| control.cursor());
    let head = log.committed();
    (control.presence() == Presence::Here).then_some(PeerState {
        address: Address::Process(process),
        position: cursor.unwrap_or(head),
        head,
        window,
        round_trip: None,
        is_latest,
    })
}
