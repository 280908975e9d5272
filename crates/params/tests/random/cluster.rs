//! The nodes of one seed, a relay node behind them, and the ways that clients take to them.

use std::fmt;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ndwire_params::{Client, ClientOptions, Node, NodeOptions, WorkerId};
use ndwire_testkit::{Faults, Relay};

use crate::tally::Tally;

pub const PATIENCE: Duration = Duration::from_secs(60);
const FAULTS: Faults = Faults { loss: 0.02, ..Faults::HOSTILE };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    SharedMemory,
    LossyUdp,
}

struct Site {
    node: Node,
    lossy_link: Option<Relay>,
}

impl Site {
    fn start(transport: Transport, relay_of: Option<String>, seed: u64) -> Self {
        let options = NodeOptions { relay_of, ..NodeOptions::default() };
        let node = Node::start("127.0.0.1:0".parse().unwrap(), &options).unwrap();
        let is_lossy = transport == Transport::LossyUdp;
        Self { lossy_link: is_lossy.then(|| Relay::start(node.address(), FAULTS, seed)), node }
    }

    fn address(&self) -> String {
        match &self.lossy_link {
            Some(link) => format!("udp://{}", link.address()),
            None => self.node.address().to_string(),
        }
    }
}

pub struct Cluster {
    seed: u64,
    transport: Transport,
    relay: Site,
    sites: Vec<Site>,
}

impl Cluster {
    pub fn start(seed: u64, transport: Transport) -> Self {
        let site = |number| Site::start(transport, None, seed * 8 + number);
        let sites = Vec::from_iter((0..=seed % 4).map(site));
        let upstream = Vec::from_iter(sites.iter().map(Site::address)).join(",");
        Self { seed, transport, relay: Site::start(transport, Some(upstream), !seed), sites }
    }

    /// It lists the nodes in an order of its own.
    pub fn client(&self, worker: Option<usize>, rng: &mut Rng) -> Client {
        let mut addresses = Vec::from_iter(self.sites.iter().map(Site::address));
        rng.shuffle(&mut addresses);
        connect(&addresses.join(","), worker)
    }

    pub fn relayed_client(&self, worker: Option<usize>) -> Client {
        connect(&self.relay.address(), worker)
    }

    pub fn finish(self, tally: &mut Tally) {
        tally.note("nodes", self.sites.len());
        for Site { node, lossy_link } in self.sites.iter().chain([&self.relay]) {
            assert!(node.is_running(), "{self}: a node has panicked");
            let counters = lossy_link.as_ref().map(Relay::counters).unwrap_or_default();
            tally.note_if(counters.dropped > 0, "datagram", "dropped");
            tally.note_if(counters.duplicated > 0, "datagram", "duplicated");
            tally.note_if(counters.reordered > 0, "datagram", "reordered");
        }
    }
}

impl fmt::Display for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "seed {}, {} nodes, {:?}", self.seed, self.sites.len(), self.transport)
    }
}

fn connect(servers: &str, worker: Option<usize>) -> Client {
    let worker = worker.map(|number| WorkerId(number as u64));
    let options = ClientOptions { worker, timeout: PATIENCE, ..ClientOptions::default() };
    Client::connect(servers, &options).unwrap()
}

#[track_caller]
pub fn wait_until(mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}
