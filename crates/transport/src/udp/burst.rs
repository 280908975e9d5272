//! Tells a lone message, which is sent at once, from a burst, which is packed.

use std::time::Duration;

use ndwire_protocol::{Position, Time};

/// Messages that follow each other this closely come faster than a system call could send them.
const BACK_TO_BACK: Duration = Duration::from_micros(2);
/// Each copy of a message takes such a call. This many count.
const MOST_COPIES: usize = 16;
/// This many such messages in a row make a burst, so a pair is never held back.
const SHORTEST_BURST: u32 = 3;
/// While a burst lasts, no message is held back for longer than about this.
const LONGEST_HOLD: Duration = Duration::from_micros(40);
/// Reading the clock costs more than appending a small message.
const MESSAGES_PER_CLOCK_READ: u32 = 64;

#[derive(Default)]
pub(super) struct Burst {
    streak: u32,
    /// Messages that may still be held back without a look at the clock.
    allowance: u32,
    unclocked: u32,
    clocked_at: Time,
    sent_at: Time,
    /// Where the log holds a full batch.
    full_at: Position,
}

impl Burst {
    /// Whether the message that ends at `tail` can be held back, without a look at the clock.
    #[inline]
    pub fn holds_unclocked(&mut self, tail: Position) -> bool {
        self.unclocked += 1;
        self.unclocked <= self.allowance && tail < self.full_at
    }

    /// How many more messages that goes for, and how many bytes past `tail`. `None` for none.
    #[inline]
    pub fn unclocked_room(&self, tail: Position) -> Option<(u32, usize)> {
        let count = self.allowance.checked_sub(self.unclocked).filter(|&count| count > 0)?;
        Some((count, (self.full_at - tail).checked_sub(1)?))
    }

    #[inline]
    pub fn held_unclocked(&mut self, count: u32) {
        self.unclocked += count;
    }

    /// Whether it can be held back, given the time and how many `copies` of it will be sent.
    #[inline]
    pub fn holds(&mut self, tail: Position, now: Time, copies: usize) -> bool {
        let calls = self.unclocked * copies.clamp(1, MOST_COPIES) as u32;
        let took = now - self.clocked_at;
        self.streak = if took < BACK_TO_BACK * calls { self.streak.saturating_add(1) } else { 1 };
        self.allowance = if self.is_on() { messages_per_hold(self.unclocked, took) } else { 0 };
        (self.unclocked, self.clocked_at) = (0, now);
        self.is_on() && tail < self.full_at && now - self.sent_at < LONGEST_HOLD
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.streak >= SHORTEST_BURST
    }

    /// Notes the end of a send. The time that it took is no gap between messages.
    #[inline]
    pub fn sent(&mut self, full_at: Position, now: Time) {
        (self.full_at, self.sent_at, self.clocked_at) = (full_at, now, now);
    }
}

/// How many can go by unclocked within the longest hold, if the last `count` of them `took` so long.
#[inline]
fn messages_per_hold(count: u32, took: Duration) -> u32 {
    let nanos = |time: Duration| time.as_nanos() as u64;
    let fitting = nanos(LONGEST_HOLD) * u64::from(count) / nanos(took).max(1);
    fitting.min(MESSAGES_PER_CLOCK_READ.into()) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether each message is held back, when it comes `gap` after the one before.
    fn verdicts(gap: Duration, copies: usize) -> impl Iterator<Item = bool> {
        let (mut burst, mut now) = (Burst::default(), Time::ZERO + Duration::from_secs(1));
        std::iter::repeat_with(move || {
            now = now + gap;
            let holds = burst.holds_unclocked(Position(0)) || burst.holds(Position(0), now, copies);
            if !holds {
                burst.sent(Position(1), now);
            }
            holds
        })
    }

    #[test]
    fn messages_are_held_only_when_they_come_faster_than_their_copies_could_be_sent() {
        let micros = Duration::from_micros;
        let held = |gap, copies| verdicts(gap, copies).take(10).filter(|&held| held).count();
        assert_eq!([held(micros(1), 1), held(micros(5), 1)], [8, 0]);
        assert_eq!([held(micros(5), 32), held(micros(35), 1000)], [8, 0]);
    }

    #[test]
    fn a_slow_burst_is_held_no_longer_than_a_fast_one() {
        for (nanos, copies) in [(100, 1), (1_900, 1), (5_000, 32), (30_000, 32)] {
            let gap = Duration::from_nanos(nanos);
            let verdicts = Vec::from_iter(verdicts(gap, copies).take(1000));
            let most_held = verdicts.split(|&held| !held).map(<[bool]>::len).max().unwrap();
            assert!(most_held > 0 && gap * most_held as u32 <= 2 * LONGEST_HOLD, "{gap:?}");
        }
    }
}
