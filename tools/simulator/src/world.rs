//! Plays a scenario, jumping from one deadline to the next.

use std::time::Duration;

use fastrand::Rng;
use ndwire_protocol::{LossCause, Time};

use crate::ledger::Ledger;
use crate::network::{Network, change_address};
use crate::publisher::Publisher;
use crate::subscriber::Subscriber;
use crate::{Incident, Scenario, Topology};

/// The faults end here at the latest.
const HEAL_AT: Duration = Duration::from_secs(120);
/// By now, every publisher must have closed and every subscriber must have noticed.
const DONE_BY: Duration = Duration::from_secs(400);

/// What a run came to.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The messages that reached each subscriber.
    pub delivered: Vec<u64>,
    /// The messages that each was told it had skipped.
    pub skipped: Vec<u64>,
    /// When the last message reached one, in virtual time.
    pub last_delivery: Duration,
    /// When each publisher had everything acknowledged.
    pub flushed_at: Vec<Duration>,
    /// Bytes sent for the first time, by the publishers that closed.
    pub sent_bytes: u64,
    /// Bytes that they sent again.
    pub repaired_bytes: u64,
    /// The losses that publishers reported.
    pub publisher_losses: Vec<LossCause>,
    /// The losses that subscribers reported.
    pub subscriber_losses: Vec<LossCause>,
    /// The messages that each subscriber which said goodbye counted as not taken.
    pub untaken_counts: Vec<u64>,
}

struct World<'a> {
    scenario: &'a Scenario,
    rng: Rng,
    now: Time,
    net: Network,
    ledger: Ledger,
    publishers: Vec<Publisher>,
    subscribers: Vec<Subscriber>,
    publishers_started: usize,
    untaken_counts: Vec<u64>,
    /// When each subscriber, and then each publisher, next has work unless a datagram comes first.
    due: Vec<Time>,
}

/// Plays `scenario` to its end.
///
/// # Panics
/// When the protocol breaks a promise.
pub fn run(scenario: &Scenario) -> Outcome {
    let mut world = World::new(scenario);
    let mut incidents = scenario.incidents.iter().peekable();
    let (mut delivered, mut last_delivery) = (0, Duration::ZERO);
    while !world.is_done() {
        let elapsed = world.now - Time::ZERO;
        assert!(elapsed < DONE_BY, "the stream made no progress after the network healed");
        while let Some((_, incident)) = incidents.next_if(|(at, _)| *at <= elapsed) {
            world.strike(*incident);
        }
        if elapsed >= HEAL_AT {
            world.net.heal();
        }
        world.step();
        let total: u64 = world.ledger.delivered.iter().sum();
        if std::mem::replace(&mut delivered, total) < total {
            last_delivery = elapsed;
        }
        let next_incident = incidents.peek().map_or(Time::NEVER, |(at, _)| Time::ZERO + *at);
        let next =
            world.due.iter().copied().fold(world.net.deadline().min(next_incident), Time::min);
        world.now = next.max(world.now + Duration::from_nanos(100));
    }
    let counters = || world.publishers.iter().map(|publisher| publisher.engine.counters());
    Outcome {
        last_delivery,
        flushed_at: world
            .publishers
            .iter()
            .flat_map(|it| it.flushed_at)
            .map(|at| at - Time::ZERO)
            .collect(),
        sent_bytes: counters().map(|counters| counters.sent_bytes).sum(),
        repaired_bytes: counters().map(|counters| counters.repaired_bytes).sum(),
        delivered: world.ledger.delivered,
        skipped: world.ledger.skipped,
        publisher_losses: world.ledger.publisher_losses,
        subscriber_losses: world.ledger.subscriber_losses,
        untaken_counts: world.untaken_counts,
    }
}

impl<'a> World<'a> {
    fn new(scenario: &'a Scenario) -> Self {
        let mut rng = Rng::with_seed(!scenario.seed);
        let indices = 0..scenario.subscribers.len();
        Self {
            scenario,
            now: Time::ZERO,
            net: Network::new(scenario, &mut rng),
            ledger: Ledger::new(scenario),
            publishers: (0..scenario.publishers)
                .map(|it| Publisher::new(scenario, it, rng.fork()))
                .collect(),
            subscribers: indices
                .map(|index| Subscriber::new(scenario, index, rng.u64(1..)))
                .collect(),
            publishers_started: scenario.publishers,
            untaken_counts: Vec::new(),
            due: vec![Time::ZERO; scenario.subscribers.len() + scenario.publishers],
            rng,
        }
    }

    fn replace_subscriber(&mut self) {
        let address = self.subscribers[0].address;
        let successor = Subscriber::new(self.scenario, 0, self.rng.u64(1..));
        let former = std::mem::replace(&mut self.subscribers[0], successor);
        self.untaken_counts.extend(former.count_untaken());
        self.subscribers[0].address = address;
        self.net.close_socket(address);
        self.ledger.new_subscriber(0);
        self.due[0] = Time::ZERO;
    }

    fn strike(&mut self, incident: Incident) {
        let now = self.now;
        self.due.fill(Time::ZERO);
        match incident {
            Incident::Partition { forward, backward, span } => {
                let paths = self.net.paths[0].iter_mut().zip([forward, backward]);
                paths
                    .filter(|(_, is_cut)| *is_cut)
                    .for_each(|(path, _)| path.cut_until = now + span);
            }
            Incident::UserPause(span) => self.subscribers[0].user_paused_until = now + span,
            Incident::SubscriberPause(span) => self.subscribers[0].paused_until = now + span,
            Incident::PublisherPause(span) => self.publishers[0].paused_until = now + span,
            Incident::SubscriberRestart => self.replace_subscriber(),
            Incident::SubscriberLeave => self.subscribers[0].leave(now),
            Incident::PublisherRestart => {
                self.net.close_socket(self.publishers[0].address);
                self.publishers[0] =
                    Publisher::new(self.scenario, self.publishers_started, self.rng.fork());
                self.publishers_started += 1;
            }
            Incident::AddressChange => {
                let address = match self.scenario.topology {
                    Topology::Fanout => &mut self.subscribers[0].address,
                    Topology::Unicast | Topology::Multicast => &mut self.publishers[0].address,
                };
                self.net.close_socket(*address);
                *address = change_address(*address);
            }
        }
    }

    /// Runs each end only when it said it was due or has a datagram, so a wrong deadline shows.
    fn step(&mut self) {
        let Self { net, ledger, now, .. } = self;
        net.deliver(*now);
        let (subscribers_due, publishers_due) = self.due.split_at_mut(self.subscribers.len());
        for (subscriber, due) in self.subscribers.iter_mut().zip(subscribers_due) {
            if *due <= *now || net.has_waiting(subscriber.address) {
                subscriber.step(net, ledger, *now);
                *due = subscriber.deadline(*now);
            }
        }
        for (publisher, due) in self.publishers.iter_mut().zip(publishers_due) {
            if *due <= *now || net.has_waiting(publisher.address) {
                publisher.step(self.scenario, net, ledger, *now);
                *due = publisher.deadline(*now);
            }
        }
        if self.subscribers[0].is_gone(self.now) {
            self.replace_subscriber();
        }
    }

    fn is_done(&self) -> bool {
        self.publishers.iter().all(|publisher| publisher.engine.is_closed())
            && self
                .subscribers
                .iter()
                .all(|it| it.receiver.publishers() == 0 && it.count_untaken().is_none())
    }
}
