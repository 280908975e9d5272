//! How much may be in flight on a path, and how fast it may leave.
//!
//! The window grows and shrinks as TCP's does, so the two share a bottleneck. But a loss shrinks it
//! only when a full queue explains it: when several datagrams in a row are gone, when the round
//! trip has grown, or when very many are lost. Scattered loss on an idle path is only repaired.

use std::ops::Range;
use std::time::Duration;

use crate::{Position, Time};

const INITIAL_WINDOW: usize = 64 << 10;
const MIN_WINDOW_DATAGRAMS: usize = 2;
/// Up to here the window grows even if it is not used, so that a slow stream needs few reports.
const FREE_WINDOW: usize = 256 << 10;
/// A large window grows by this fraction in each round trip, if that is more than a datagram.
const GROWTH_DIVISOR: usize = 32;
const KEPT_TENTHS: usize = 7;
/// Chance does not lose this many datagrams in a row.
const OVERFLOW_RUN: usize = 4;
/// A round trip that has grown by less than this shows only the scheduler.
const LEAST_QUEUE: Duration = Duration::from_micros(150);
/// Loss is measured over about this many datagrams, and a fifth of them is too many.
const LOSS_HORIZON: usize = 512;
const HEAVY_LOSS_DIVISOR: usize = 5;
/// The pacer lets this much of its rate leave at once.
const BURST: Duration = Duration::from_micros(100);
/// On a shorter path, the receiver's reports space the data out well enough.
const SHORTEST_PACED: Duration = Duration::from_micros(500);
/// The shortest round trip is forgotten after one to two of these, in case the route has changed.
const BASE_LIFETIME: Duration = Duration::from_secs(10);
/// A slow receiver is spared probes for this many times its lag, up to the longest.
const RESPITE_PER_LAG: u32 = 16;
const LONGEST_RESPITE: Duration = Duration::from_millis(4);
/// After a loss there is no respite for this long.
const LOSS_MEMORY: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct Congestion {
    mtu: usize,
    window: usize,
    is_starting: bool,
    /// The most in flight, in this round trip and in the one before.
    peaks: [usize; 2],
    round_end: Position,
    /// Losses below this belong to the overflow that the window was last cut for.
    recovery_end: Position,
    recent_sent: usize,
    recent_lost: usize,
    lossy_until: Time,
    /// Bytes sent since the receiver was last asked for a report.
    unreported: usize,
    /// Whether the last send was a lone datagram, though the window had room for many.
    is_trickling: bool,
    delay: Delay,
    /// When the bytes sent so far would have left, at the paced rate.
    paced_until: Time,
}

impl Congestion {
    pub fn new(mtu: usize) -> Self {
        Self {
            mtu,
            window: INITIAL_WINDOW.max(MIN_WINDOW_DATAGRAMS * mtu),
            is_starting: true,
            peaks: [0; 2],
            round_end: Position(0),
            recovery_end: Position(0),
            recent_sent: 0,
            recent_lost: 0,
            lossy_until: Time::ZERO,
            unreported: 0,
            is_trickling: false,
            delay: Delay::default(),
            paced_until: Time::ZERO,
        }
    }

    /// The bytes that may leave now in one run: none, or at least a datagram.
    #[inline]
    pub fn allowance(&self, in_flight: usize, now: Time) -> usize {
        if in_flight >= self.window || now < self.paced_at() {
            return 0;
        }
        let burst = self.pace().map_or(usize::MAX, |(len, span)| {
            (len as u128 * BURST.as_nanos() / span.as_nanos()) as usize
        });
        (self.window - in_flight).min(self.report_interval()).min(burst).max(self.mtu)
    }

    pub fn window(&self) -> usize {
        self.window
    }

    /// When the pacer next lets anything leave.
    #[inline]
    pub fn paced_at(&self) -> Time {
        Time(self.paced_until.0.saturating_sub(BURST.as_nanos() as u64))
    }

    #[inline]
    pub fn on_sent(&mut self, len: usize, in_flight: usize, now: Time) {
        self.peaks[0] = self.peaks[0].max(in_flight);
        self.unreported += len;
        self.is_trickling = len <= self.mtu && self.window >= FREE_WINDOW;
        self.recent_sent += len;
        if self.recent_sent > 2 * LOSS_HORIZON * self.mtu {
            (self.recent_sent, self.recent_lost) = (self.recent_sent / 2, self.recent_lost / 2);
        }
        if let Some((paced_len, span)) = self.pace() {
            self.paced_until =
                self.paced_until.max(now) + span.mul_f64(len as f64 / paced_len as f64);
        }
    }

    /// Whether to ask the receiver now what has arrived. Its answers clock the window.
    #[inline]
    pub fn wants_report(&self, in_flight: usize) -> bool {
        // A report delays the message beside it, and a trickle does not need its window back soon.
        let intervals = if self.is_trickling { 3 } else { 1 };
        self.unreported + self.mtu > intervals * self.report_interval()
            || (self.unreported > 0 && in_flight >= self.window)
    }

    pub fn on_report_asked(&mut self) {
        self.unreported = 0;
    }

    /// `len` more bytes have arrived. That makes `arrived` in all, of `sent`.
    pub fn on_arrival(&mut self, len: usize, arrived: Position, sent: Position) {
        let is_used = self.peaks[0].max(self.peaks[1]) * 2 >= self.window;
        if arrived >= self.round_end {
            (self.peaks, self.round_end) = ([0, self.peaks[0]], sent);
        }
        if self.is_starting && (is_used || self.window < FREE_WINDOW) {
            self.window += len.min(self.window);
        } else if is_used && arrived >= self.recovery_end {
            // Many senders with tiny windows would overflow a queue if each added a whole datagram.
            let step = self.mtu.clamp(self.window / GROWTH_DIVISOR, self.window / 16);
            self.window += (len.min(self.window) * step).div_ceil(self.window);
        }
    }

    pub fn on_round_trip(&mut self, sample: Duration, now: Time) {
        self.delay.sample(sample, now);
    }

    /// Returns whether the loss has cut the window.
    pub fn on_loss(&mut self, lost: &Range<Position>, sent: Position, now: Time) -> bool {
        self.lossy_until = now + LOSS_MEMORY;
        if lost.start < self.recovery_end {
            return false;
        }
        let len = lost.end - lost.start;
        self.recent_lost += len;
        let is_heavy = self.recent_lost * HEAVY_LOSS_DIVISOR
            > self.recent_sent.max(LOSS_HORIZON / 4 * self.mtu);
        let is_overflow =
            len > (OVERFLOW_RUN - 1) * self.mtu || self.delay.shows_queue() || is_heavy;
        if is_overflow {
            self.window = (self.window * KEPT_TENTHS / 10).max(MIN_WINDOW_DATAGRAMS * self.mtu);
            (self.is_starting, self.recovery_end, self.recent_lost) = (false, sent, 0);
        }
        is_overflow
    }

    /// How much longer than usual a probe should wait. Answers that come late on a path that loses
    /// nothing show a busy host, which each probe wakes once more for nothing.
    #[inline]
    pub fn respite(&self, now: Time) -> Duration {
        if now < self.lossy_until { Duration::ZERO } else { self.delay.respite }
    }

    /// A recent round trip, or zero before the first.
    pub fn round_trip(&self) -> Duration {
        self.delay.recent()
    }

    #[inline]
    fn report_interval(&self) -> usize {
        // What waits to be reported is not in flight, and a long path needs all of its window.
        let reports = if self.pace().is_some() { 32 } else { 4 };
        (self.window / reports).max(2 * self.mtu)
    }

    /// The paced rate as bytes in a span, on a path that is long enough to need one.
    #[inline]
    fn pace(&self) -> Option<(usize, Duration)> {
        let len = if self.is_starting { self.window * 2 } else { self.window / 4 * 5 };
        Some((len, self.delay.base?)).filter(|&(_, base)| base > SHORTEST_PACED)
    }
}

/// Round trips, as seen by the sender.
#[derive(Debug, Default)]
struct Delay {
    latest: [Duration; 4],
    /// The shortest for a long while: that of an empty path.
    base: Option<Duration>,
    next_base: Duration,
    renew_at: Time,
    respite: Duration,
}

impl Delay {
    fn sample(&mut self, sample: Duration, now: Time) {
        self.latest.rotate_right(1);
        self.latest[0] = sample;
        if now >= self.renew_at {
            self.base = self.base.map(|_| self.next_base);
            (self.next_base, self.renew_at) = (sample, now + BASE_LIFETIME);
        }
        self.next_base = self.next_base.min(sample);
        let base = *self.base.insert(self.base.map_or(sample, |base| base.min(sample)));
        // One late answer shows nothing.
        let mut sorted = self.latest;
        sorted.sort_unstable();
        let lag = sorted[sorted.len() - 2].saturating_sub(base + LEAST_QUEUE / 2);
        self.respite = lag.saturating_mul(RESPITE_PER_LAG).min(LONGEST_RESPITE);
    }

    /// The least of the last few, which one late wake-up does not move.
    fn recent(&self) -> Duration {
        self.latest.into_iter().min().unwrap_or_default()
    }

    fn shows_queue(&self) -> bool {
        self.base.is_some_and(|base| self.recent() > base + LEAST_QUEUE.max(base / 8))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn probes_wait_longer_only_while_answers_are_late_and_nothing_is_lost() {
        let (mut congestion, now) = (Congestion::new(1408), Time(1));
        let mut respite_after = |micros: &[u64]| {
            micros.iter().for_each(|&it| congestion.on_round_trip(Duration::from_micros(it), now));
            congestion.respite(now)
        };
        assert_eq!(respite_after(&[20, 30, 5000, 20]), Duration::ZERO);
        assert_eq!(respite_after(&[5000]), LONGEST_RESPITE);
        assert_eq!(respite_after(&[30; 4]), Duration::ZERO);
        assert_eq!(respite_after(&[5000; 4]), LONGEST_RESPITE);
        congestion.on_loss(&(Position(0)..Position(32)), Position(64), now);
        assert_eq!(congestion.respite(now), Duration::ZERO);
        assert_eq!(congestion.respite(now + LOSS_MEMORY), LONGEST_RESPITE);
    }
}
