//! The counts that one handle keeps, and any thread may read.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use super::{StreamEnd, StreamStats};
use crate::Channel;
use crate::sync::lock;

/// Fills in what a link knows. It runs on any thread, and calls no code of the user's.
pub(crate) type Probe = Box<dyn Fn(&mut StreamStats) + Send + Sync>;

/// It has one writer, so adding takes no locked instruction.
#[derive(Default)]
struct Count(AtomicU64);

impl Count {
    #[inline]
    fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    #[inline]
    fn add(&self, more: u64) {
        self.0.store(self.get().wrapping_add(more), Ordering::Relaxed);
    }
}

/// The messages of a run, which can be counted in registers.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    messages: u64,
    bytes: u64,
    skipped: u64,
}

impl Tally {
    #[inline(always)]
    pub fn add(&mut self, len: usize, skipped: u64) {
        self.messages += 1;
        self.bytes += len as u64;
        self.skipped = self.skipped.wrapping_add(skipped);
    }
}

#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    messages: u64,
    bytes: u64,
}

/// The alignment keeps two handles' counts out of one cache line.
#[repr(align(128))]
pub(crate) struct Meter {
    messages: Count,
    bytes: Count,
    skipped: Count,
    back_pressured: Count,
    /// The number, from 1, of the message that last met back pressure.
    last_held: AtomicU64,
    /// The last two, oldest first. Rates count from that one.
    samples: Mutex<[Sample; 2]>,
    end: StreamEnd,
    channel: String,
    probe: Probe,
}

impl Meter {
    pub fn new(end: StreamEnd, channel: &Channel, probe: Probe) -> Self {
        let (messages, bytes, skipped, back_pressured, last_held) = Default::default();
        let samples = Mutex::new([Sample { at: Instant::now(), messages: 0, bytes: 0 }; 2]);
        let channel = channel.to_string();
        Self { messages, bytes, skipped, back_pressured, last_held, samples, end, channel, probe }
    }

    #[inline]
    pub fn count(&self, len: usize) {
        self.messages.add(1);
        self.bytes.add(len as u64);
    }

    #[inline]
    pub fn count_received(&self, len: usize, skipped: u64) {
        self.count_all(Tally { messages: 1, bytes: len as u64, skipped });
    }

    #[inline]
    pub fn count_all(&self, tally: Tally) {
        self.messages.add(tally.messages);
        self.bytes.add(tally.bytes);
        if tally.skipped > 0 {
            self.skipped.add(tally.skipped);
        }
    }

    /// A message counts once, however often it is tried.
    #[cold]
    pub fn count_back_pressure(&self) {
        let number = self.messages.get() + 1;
        if self.last_held.load(Ordering::Relaxed) != number {
            self.last_held.store(number, Ordering::Relaxed);
            self.back_pressured.add(1);
        }
    }

    /// Moves the start of the rates on.
    pub(super) fn tick(&self) {
        let mut samples = lock(&self.samples);
        *samples = [samples[1], self.sample()];
    }

    pub fn read(&self) -> StreamStats {
        let [before, _] = *lock(&self.samples);
        let now = self.sample();
        let seconds = (now.at - before.at).as_secs_f64().max(1e-9);
        let mut stats = StreamStats {
            end: self.end,
            channel: self.channel.clone(),
            messages: now.messages,
            bytes: now.bytes,
            messages_per_s: now.messages.wrapping_sub(before.messages) as f64 / seconds,
            bytes_per_s: now.bytes.wrapping_sub(before.bytes) as f64 / seconds,
            back_pressured: self.back_pressured.get(),
            skipped: self.skipped.get(),
            ..StreamStats::default()
        };
        (self.probe)(&mut stats);
        stats
    }

    fn sample(&self) -> Sample {
        Sample { at: Instant::now(), messages: self.messages.get(), bytes: self.bytes.get() }
    }
}
