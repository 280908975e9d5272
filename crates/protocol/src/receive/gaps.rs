//! Which parts of a stream are missing, and when to ask for each.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use crate::{Position, Time};

/// Repeats back off to this at most, unless the round trip is longer still.
const LONGEST_RETRY: Duration = Duration::from_millis(100);
/// A path that has reordered is expected to for this long.
const DISORDER_MEMORY: Duration = Duration::from_secs(1);

#[derive(Debug)]
struct Gap {
    range: Range<Position>,
    /// When it was noticed, or last asked for, or last shrank. `None` until it is noticed.
    active_at: Option<Time>,
    naks: u32,
}

impl Gap {
    fn new(range: Range<Position>) -> Self {
        Self { range, active_at: None, naks: 0 }
    }

    fn wait(&self, patience: Duration, retry: Duration) -> Duration {
        let backed_off = |repeats: u32| retry * (1 << repeats.min(10));
        self.naks.checked_sub(1).map_or(patience, backed_off).min(LONGEST_RETRY.max(retry))
    }
}

/// The gaps below the high-water mark, in order. None crosses a term, since a NAK cannot.
#[derive(Debug)]
pub(super) struct Gaps {
    gaps: VecDeque<Gap>,
    high_water: Position,
    term_len: usize,
    /// No gap is due before this.
    due: Time,
    /// From the end of what was asked for twice to the end of what was asked for at all.
    asked_once: Range<Position>,
    /// Until then, a frame that has been overtaken gets time to come before it is asked for.
    /// Each NAK slows its sender down, which is right only for a loss.
    reorders_until: Time,
}

impl Gaps {
    pub fn new(start: Position, term_len: usize) -> Self {
        let (gaps, asked_once, reorders_until) = (VecDeque::new(), start..start, Time::ZERO);
        Self { gaps, high_water: start, term_len, due: Time::NEVER, asked_once, reorders_until }
    }

    /// The stream is known to reach this far.
    pub fn high_water(&self) -> Position {
        self.high_water
    }

    /// Everything below this has arrived.
    #[inline]
    pub fn contiguous(&self) -> Position {
        self.gaps.front().map_or(self.high_water, |gap| gap.range.start)
    }

    /// How many bytes beyond `position` have arrived. No gap lies below it.
    pub fn held_beyond(&self, position: Position) -> usize {
        let missing: usize = self.gaps.iter().map(|gap| gap.range.end - gap.range.start).sum();
        (self.high_water - position).saturating_sub(missing)
    }

    /// Gives up on the first gap if it starts at `position`, and returns its end.
    pub fn abandon(&mut self, position: Position) -> Option<Position> {
        self.gaps.pop_front_if(|gap| gap.range.start == position).map(|gap| gap.range.end)
    }

    pub fn deadline(&self) -> Time {
        if self.gaps.is_empty() { Time::NEVER } else { self.due }
    }

    /// Notes that the sender has sent everything below `position`.
    pub fn raise_high_water(&mut self, position: Position) {
        while self.high_water < position {
            let start = self.high_water;
            self.high_water = position.min(start + start.left_in(self.term_len));
            let joins = |last: &Gap| last.range.end == start && start.offset_in(self.term_len) != 0;
            let joined =
                self.gaps.back().is_some_and(joins).then(|| self.gaps.pop_back()).flatten();
            let start = joined.map_or(start, |last| last.range.start);
            self.gaps.push_back(Gap::new(start..self.high_water));
            self.due = Time::ZERO;
        }
    }

    /// Notes the arrival of a frame. False if any part of it had arrived before.
    #[inline]
    pub fn fill(&mut self, frame: Range<Position>, now: Time) -> bool {
        if frame.start == self.high_water {
            self.high_water = frame.end;
            return true;
        }
        self.fill_out_of_order(frame, now)
    }

    fn fill_out_of_order(&mut self, frame: Range<Position>, now: Time) -> bool {
        if frame.start > self.high_water {
            self.raise_high_water(frame.start);
            self.high_water = frame.end;
            return true;
        }
        self.raise_high_water(frame.end);
        let index = self.gaps.partition_point(|gap| gap.range.end < frame.end);
        let Some(gap) = self.gaps.get_mut(index).filter(|gap| gap.range.start <= frame.start)
        else {
            // Both the frame and its one repair have come, so it was only late.
            if self.asked_once.contains(&frame.start) {
                self.reorders_until = now + DISORDER_MEMORY;
            }
            return false;
        };
        let before = gap.range.start..frame.start;
        gap.range.start = frame.end;
        // The rest of the repair is on its way.
        if gap.naks > 0 {
            gap.active_at = Some(now);
        }
        if gap.range.is_empty() {
            self.gaps.remove(index);
        }
        // Repairs come in order, so what this one has overtaken was lost again.
        if !before.is_empty() {
            self.gaps.insert(index, Gap::new(before));
            self.due = Time::ZERO;
        }
        true
    }

    /// Calls `nak` for each gap that is due: a new one, or one whose repair has taken `retry`.
    pub fn poll_naks(&mut self, now: Time, retry: Duration, mut nak: impl FnMut(Range<Position>)) {
        self.due = Time::NEVER;
        let patience = if now < self.reorders_until { retry / 2 } else { Duration::ZERO };
        for gap in &mut self.gaps {
            let mut due = *gap.active_at.get_or_insert(now) + gap.wait(patience, retry);
            if due <= now {
                nak(gap.range.clone());
                let Range { start, end } = &mut self.asked_once;
                let mark = if gap.range.start < *end { start } else { end };
                *mark = gap.range.end.max(*mark);
                (gap.active_at, gap.naks) = (Some(now), gap.naks.saturating_add(1));
                due = now + gap.wait(patience, retry);
            }
            self.due = self.due.min(due);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RETRY: Duration = Duration::from_millis(1);

    fn frame(number: u64) -> Range<Position> {
        Position(number * 64)..Position(number * 64 + 64)
    }

    /// Lets the frame after this one overtake it. Returns how long it takes to be asked for.
    fn overtake(gaps: &mut Gaps, number: u64, start: Time) -> Duration {
        assert!(gaps.fill(frame(number + 1), start));
        let (mut now, mut asked) = (start, None);
        while asked.is_none() {
            now = now.max(gaps.deadline());
            gaps.poll_naks(now, RETRY, |range| asked = Some(range));
        }
        assert_eq!(asked, Some(frame(number)));
        now - start
    }

    #[test]
    fn a_gap_is_asked_for_at_once_unless_the_path_has_lately_reordered() {
        let (mut gaps, now) = (Gaps::new(Position(0), 1 << 16), Time(1));
        for number in [0, 2] {
            assert_eq!(overtake(&mut gaps, number, now), Duration::ZERO);
            assert!(gaps.fill(frame(number), now));
        }
        assert!(!gaps.fill(frame(2), now));
        assert_eq!(overtake(&mut gaps, 4, now), RETRY / 2);
        assert!(gaps.fill(frame(4), now + RETRY));
        assert_eq!(overtake(&mut gaps, 6, now + DISORDER_MEMORY), Duration::ZERO);
    }

    #[test]
    fn a_repair_that_was_asked_for_twice_and_comes_twice_shows_no_reordering() {
        let (mut gaps, now) = (Gaps::new(Position(0), 1 << 16), Time(1) + RETRY);
        overtake(&mut gaps, 0, Time(1));
        gaps.poll_naks(now, RETRY, drop);
        assert!(gaps.fill(frame(0), now) && !gaps.fill(frame(0), now));
        assert_eq!(overtake(&mut gaps, 2, now), Duration::ZERO);
    }
}
