//! Everything that decides a run.

use std::time::Duration;

use fastrand::Rng;
use ndwire_protocol::FlowControl;
use ndwire_testkit::{Bottleneck, Faults};

use crate::Keying;

/// How publishers and subscribers find each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topology {
    /// Each publisher is given the address of each subscriber.
    Unicast,
    /// Subscribers ask the first publisher, which is the only one.
    Fanout,
    /// Publishers send to a group.
    Multicast,
}

/// What a subscriber asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Want {
    /// Every message.
    Everything,
    /// The newest message.
    Latest,
    /// What arrives without repair.
    Unreliable,
}

/// Something that goes wrong at one moment of a run, to the first publisher or first subscriber.
#[derive(Clone, Copy, Debug)]
pub enum Incident {
    /// Nothing gets through for a while.
    Partition {
        /// Whether data is cut off.
        forward: bool,
        /// Whether status messages and NAKs are cut off.
        backward: bool,
        /// For how long.
        span: Duration,
    },
    /// The subscriber's user takes no messages for a while. Its engine runs on.
    UserPause(Duration),
    /// The subscriber's whole process stops for a while.
    SubscriberPause(Duration),
    /// The publisher's whole process stops for a while.
    PublisherPause(Duration),
    /// The subscriber dies, and a new one takes its address.
    SubscriberRestart,
    /// The subscriber says goodbye, and a new one takes its address.
    SubscriberLeave,
    /// The publisher dies, and a new one takes its place.
    PublisherRestart,
    /// The end that connects gets a new address: a fan-out's subscriber, or else the publisher.
    AddressChange,
}

/// The configuration, the load and the faults of one run.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the names are those of the protocol's settings")]
pub struct Scenario {
    pub seed: u64,
    /// Whether to print each control frame and event.
    pub traces: bool,
    pub topology: Topology,
    pub flow_control: FlowControl,
    pub publishers: usize,
    pub subscribers: Vec<Want>,
    /// How many subscribers a publisher waits for before its first message.
    pub awaited: usize,
    /// For each publisher.
    pub messages: u64,
    pub longest_message: usize,
    /// The longest wait between two messages.
    pub longest_pause: Duration,
    /// The chance that a message is given up part-way.
    pub cancel_chance: f64,
    pub mtu: usize,
    pub term_len: usize,
    pub log_len: usize,
    pub window: usize,
    /// The messages that the subscriber holds for its user.
    pub inbox_len: usize,
    pub peer_timeout: Duration,
    /// Whether the extension blocks are removed, so that each end takes the other for stock Aeron.
    pub stock: bool,
    /// Whether datagrams are sealed, and how. Not for a group.
    pub keying: Option<Keying>,
    /// Whether subscribers acknowledge a message only when their user has taken it.
    pub acknowledges_manually: bool,
    /// Whether subscribers challenge a new publisher. Not in a group.
    pub challenges: bool,
    pub faults: Faults,
    /// When each incident starts, in order.
    pub incidents: Vec<(Duration, Incident)>,
}

impl Default for Scenario {
    /// One publisher on a perfect link with a round trip of 100 us.
    fn default() -> Self {
        Self {
            seed: 0,
            traces: false,
            topology: Topology::Unicast,
            flow_control: FlowControl::Min,
            publishers: 1,
            subscribers: vec![Want::Everything],
            awaited: 1,
            messages: 200,
            longest_message: 20_000,
            longest_pause: Duration::ZERO,
            cancel_chance: 0.0,
            mtu: 1408,
            term_len: 1 << 20,
            log_len: 256 << 10,
            window: 128 << 10,
            inbox_len: 64,
            peer_timeout: Duration::from_secs(10),
            stock: false,
            keying: None,
            acknowledges_manually: false,
            challenges: false,
            faults: Faults { delay: Duration::from_micros(50), ..Faults::default() },
            incidents: Vec::new(),
        }
    }
}

impl Scenario {
    /// Draws everything from `seed`.
    pub fn from_seed(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let mut incidents: Vec<_> = (0..pick(rng, &[0, 0, 1, 2, 5]))
            .map(|_| (micros(rng, &[300, 3_000, 100_000, 15_000_000]), incident(rng)))
            .collect();
        incidents.sort_by_key(|(at, _)| *at);
        let longest_message: usize = pick(rng, &[32, 300, 3_000, 30_000, 400_000]);
        let topology = pick(
            rng,
            &[Topology::Unicast, Topology::Unicast, Topology::Fanout, Topology::Multicast],
        );
        let (stock, mtu) = (rng.u8(..5) == 0, pick(rng, &[128, 512, 1408, 1408, 8192]));
        let wants =
            [Want::Everything, Want::Everything, Want::Everything, Want::Unreliable, Want::Latest];
        // A stock publisher cannot tell that a subscriber wants only the latest.
        let wants = &wants[..wants.len() - usize::from(stock)];
        let subscribers = Vec::from_iter((0..pick(rng, &[1, 1, 2, 3])).map(|_| pick(rng, wants)));
        let longest_message = longest_message.min(mtu * 300);
        let bottleneck = Bottleneck {
            bytes_per_s: pick(rng, &[1e6, 1e8]),
            queue_len: pick(rng, &[20_000, 200_000]),
        };
        let mut scenario = Self {
            seed,
            traces: false,
            topology,
            flow_control: pick(
                rng,
                &[FlowControl::Min, FlowControl::Min, FlowControl::Max, FlowControl::Tagged(0)],
            ),
            publishers: if topology == Topology::Fanout { 1 } else { pick(rng, &[1, 1, 2, 3]) },
            awaited: rng.usize(1..=subscribers.len()),
            subscribers,
            messages: rng.u64(1..=(mtu * 700 / longest_message).clamp(5, 200) as u64),
            longest_message,
            longest_pause: pick(rng, &[0, 0, 200, 5_000, 200_000].map(Duration::from_micros)),
            cancel_chance: pick(rng, &[0.0, 0.0, 0.1]),
            mtu,
            term_len: 1 << rng.u32(16..=24),
            log_len: 1 << rng.u32(16..=19),
            window: 1 << rng.u32(16..=18),
            inbox_len: pick(rng, &[1, 8, 1000]),
            peer_timeout: Duration::from_secs(10),
            stock,
            faults: Faults {
                loss: pick(rng, &[0.0, 0.001, 0.01, 0.1, 0.3]),
                loss_after_loss: pick(rng, &[0.0, 0.0, 0.5, 0.8]),
                duplication: pick(rng, &[0.0, 0.01, 0.3]),
                reordering: pick(rng, &[0.0, 0.01, 0.5]),
                reorder_delay: micros(rng, &[100, 5_000, 100_000]),
                delay: micros(rng, &[10, 500, 20_000]) + Duration::from_micros(1),
                longest: None,
                bottleneck: (rng.u8(..4) == 0).then_some(bottleneck),
            },
            incidents,
            keying: {
                let keying = Keying {
                    datagrams_per_key: pick(rng, &[50, 1000]),
                    meddling: pick(rng, &[0.0, 0.01, 0.2]),
                };
                (topology != Topology::Multicast && !stock && rng.u8(..3) == 0).then_some(keying)
            },
            acknowledges_manually: rng.u8(..3) == 0,
            challenges: topology != Topology::Multicast && rng.u8(..3) == 0,
        };
        // Stock Aeron does not follow a peer to a new address.
        if !stock && rng.u8(..5) == 0 {
            scenario.incidents.push((micros(rng, &[300, 3_000, 100_000]), Incident::AddressChange));
            scenario.incidents.sort_by_key(|(at, _)| *at);
        }
        scenario
    }
}

fn incident(rng: &mut Rng) -> Incident {
    let span = micros(rng, &[2_000, 1_000_000, 30_000_000, 90_000_000]);
    match rng.u8(..9) {
        0 => Incident::Partition { forward: true, backward: true, span },
        1 => Incident::Partition { forward: true, backward: false, span },
        2 => Incident::Partition { forward: false, backward: true, span },
        3 => Incident::UserPause(span),
        4 => Incident::SubscriberPause(span),
        5 => Incident::PublisherPause(span),
        6 => Incident::SubscriberRestart,
        7 => Incident::SubscriberLeave,
        _ => Incident::PublisherRestart,
    }
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// A span up to one of `limits`, so that every scale is likely.
fn micros(rng: &mut Rng, limits: &[u64]) -> Duration {
    let limit = pick(rng, limits);
    Duration::from_micros(rng.u64(..=limit))
}
