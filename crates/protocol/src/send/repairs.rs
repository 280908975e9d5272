//! The ranges that receivers have asked for again.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use crate::{Position, Time};

/// A receiver asks again for whatever does not fit.
const CAPACITY: usize = 4096;
/// A stock receiver repeats its NAK every 100 us, however long the round trip is, and the members
/// of a group ask for the same range at the same time.
const REPEAT_IGNORED_FOR: Duration = Duration::from_millis(1);
const REMEMBERED: usize = 32;

#[derive(Debug, Default)]
pub(super) struct Repairs {
    /// In order, and with no overlap.
    queue: VecDeque<Range<Position>>,
    len: usize,
    recent: VecDeque<(Range<Position>, Time)>,
}

impl Repairs {
    /// The bytes that wait to be sent again.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether this range has only just been asked for. If not, that is remembered.
    pub fn is_repeat(&mut self, range: &Range<Position>, now: Time) -> bool {
        self.recent.retain(|(_, at)| now - *at < REPEAT_IGNORED_FOR);
        let is_repeat = self.recent.iter().any(|(asked, _)| asked.contains(&range.start));
        if !is_repeat {
            self.recent.truncate(REMEMBERED - 1);
            self.recent.push_front((range.clone(), now));
        }
        is_repeat
    }

    pub fn request(&mut self, mut range: Range<Position>) {
        if range.is_empty() || self.queue.len() >= CAPACITY {
            return;
        }
        let index = self.queue.partition_point(|queued| queued.end < range.start);
        while let Some(queued) = self.queue.get(index).filter(|queued| queued.start <= range.end) {
            self.len -= queued.end - queued.start;
            range = range.start.min(queued.start)..range.end.max(queued.end);
            self.queue.remove(index);
        }
        self.len += range.end - range.start;
        self.queue.insert(index, range);
    }

    /// Takes out the oldest range.
    #[inline]
    pub fn pop(&mut self) -> Option<Range<Position>> {
        self.queue.pop_front().inspect(|range| self.len -= range.end - range.start)
    }

    pub fn forget_below(&mut self, position: Position) {
        while self.queue.front().is_some_and(|range| range.start < position) {
            self.pop().into_iter().for_each(|range| self.request(position..range.end));
        }
    }
}
