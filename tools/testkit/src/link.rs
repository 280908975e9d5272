//! A seeded link that drops, duplicates, delays and reorders.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

/// What a [`Link`] does to each packet. The default is a perfect link.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// The chance that a packet is dropped.
    pub loss: f64,
    /// The chance that the packet after a dropped one is dropped too, which makes loss bursty.
    pub loss_after_loss: f64,
    /// The chance that a packet arrives twice.
    pub duplication: f64,
    /// The chance that a packet is held back, by up to `reorder_delay`.
    pub reordering: f64,
    /// The longest that a packet is held back.
    pub reorder_delay: Duration,
    /// The delay of every packet.
    pub delay: Duration,
    /// The length above which packets are dropped.
    pub longest: Option<usize>,
    /// A place where packets queue.
    pub bottleneck: Option<Bottleneck>,
}

/// A queue that is emptied at a fixed rate, and drops what does not fit.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names carry their units")]
pub struct Bottleneck {
    pub bytes_per_s: f64,
    pub queue_len: usize,
}

impl Faults {
    /// Drops a tenth of the packets, and duplicates and reorders others.
    pub const HOSTILE: Self = Self {
        loss: 0.1,
        loss_after_loss: 0.1,
        duplication: 0.05,
        reordering: 0.1,
        reorder_delay: Duration::from_millis(1),
        delay: Duration::ZERO,
        longest: None,
        bottleneck: None,
    };

    /// Drops everything.
    pub fn partition() -> Self {
        Self { loss: 1.0, ..Self::default() }
    }
}

/// What a link has done so far.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs, reason = "each is a count of packets")]
pub struct LinkCounters {
    pub offered: u64,
    pub dropped: u64,
    pub duplicated: u64,
    pub reordered: u64,
}

/// Packets in flight. Times are spans since a start that the caller chooses.
#[derive(Debug)]
pub struct Link<P> {
    /// May be changed at any time.
    pub faults: Faults,
    /// What the link has done so far.
    pub counters: LinkCounters,
    rng: Rng,
    dropped_last: bool,
    /// When the bottleneck will be empty.
    busy_until: Duration,
    in_flight: BTreeMap<(Duration, u64), P>,
    next_id: u64,
}

impl<P: Clone> Link<P> {
    /// An empty link.
    pub fn new(faults: Faults, seed: u64) -> Self {
        let (counters, rng) = (LinkCounters::default(), Rng::with_seed(seed));
        Self {
            faults,
            counters,
            rng,
            dropped_last: false,
            busy_until: Duration::ZERO,
            in_flight: BTreeMap::new(),
            next_id: 0,
        }
    }

    /// Puts a packet of `len` bytes on the link.
    pub fn send(&mut self, packet: P, len: usize, now: Duration) {
        self.counters.offered += 1;
        let burst = if self.dropped_last { self.faults.loss_after_loss } else { 0.0 };
        self.dropped_last = self.rng.f64() < self.faults.loss.max(burst);
        let passes = !self.dropped_last && self.faults.longest.is_none_or(|longest| len <= longest);
        let Some(now) = passes.then(|| self.queue(len, now)).flatten() else {
            self.counters.dropped += 1;
            return;
        };
        if self.rng.f64() < self.faults.duplication {
            self.counters.duplicated += 1;
            self.schedule(packet.clone(), now);
        }
        self.schedule(packet, now);
    }

    /// The next packet that has arrived by `now`.
    pub fn receive(&mut self, now: Duration) -> Option<P> {
        self.in_flight.first_entry().filter(|first| first.key().0 <= now).map(|it| it.remove())
    }

    /// When the next packet arrives.
    pub fn next_arrival(&self) -> Option<Duration> {
        self.in_flight.first_key_value().map(|(key, _)| key.0)
    }

    /// The number of packets in flight.
    pub fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// When the packet is through the bottleneck, if there is room for it.
    fn queue(&mut self, len: usize, now: Duration) -> Option<Duration> {
        let Some(Bottleneck { bytes_per_s, queue_len }) = self.faults.bottleneck else {
            return Some(now);
        };
        let waiting_len = self.busy_until.saturating_sub(now).as_secs_f64() * bytes_per_s;
        (waiting_len as usize + len <= queue_len).then(|| {
            self.busy_until =
                self.busy_until.max(now) + Duration::from_secs_f64(len as f64 / bytes_per_s);
            self.busy_until
        })
    }

    fn schedule(&mut self, packet: P, now: Duration) {
        let mut arrival = now + self.faults.delay;
        if self.rng.f64() < self.faults.reordering {
            self.counters.reordered += 1;
            arrival += self.faults.reorder_delay.mul_f64(self.rng.f64());
        }
        self.next_id += 1;
        self.in_flight.insert((arrival, self.next_id), packet);
    }
}
