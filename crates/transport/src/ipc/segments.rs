//! A publisher's segments: each is free, lent, unread, or held.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use ndwire_protocol::Position;

use super::memory::{
    Control, FreeSegment, LentSegment, MAX_SLOTS, PAGE_LEN, Segment, SegmentHeader,
};
use crate::NoMemory;
use crate::link::Untaken;
use crate::sys::{self, Epoch, SharedFile};

/// With this many bytes in segments that a subscriber has not come to, the log is full.
const MAX_UNREAD_LEN: usize = 16 << 20;
/// Free segments are kept up to this size, or that of two of the latest.
const MAX_FREE_LEN: usize = 256 << 20;
/// A segment is not used again until this much more has been read. Its lines have then left the
/// reader's own cache for the shared one, where the writer gets them at twice the rate.
const COOLING_LEN: usize = 3 << 20;
/// Or this many others, since a process has only so many mappings.
const MAX_COOLING: usize = 32;
/// Each message looks at this many held segments.
const HELD_CHECKS: usize = 8;
/// Each doubling of the size has this many classes.
const CLASS_BITS: u32 = 3;

pub(super) struct Segments {
    file: Arc<SharedFile>,
    /// No range is used twice, so a subscriber's mapping of an offset is never out of date.
    end: u64,
    /// By capacity. The last one in is the warmest.
    free: BTreeMap<usize, Vec<FreeSegment>>,
    free_len: usize,
    max_free_len: usize,
    /// Whether the kernel took the last segment back. If not, free ones are all kept for reuse.
    can_destroy: bool,
    cooling: VecDeque<FreeSegment>,
    cooling_len: usize,
    /// With the end of the record that names each.
    unread: VecDeque<(Position, Segment)>,
    unread_len: usize,
    held: VecDeque<Segment>,
    /// The user is filling them.
    lent: Vec<Segment>,
    slots_made: usize,
    spare_slots: Vec<u16>,
}

impl Segments {
    pub fn new(file: Arc<SharedFile>, start: u64) -> Self {
        let (free, cooling, unread, held, lent, spare_slots) = Default::default();
        Self {
            file,
            end: start,
            free,
            free_len: 0,
            max_free_len: sys::clamp_cache_len(MAX_FREE_LEN),
            can_destroy: true,
            cooling,
            cooling_len: 0,
            unread,
            unread_len: 0,
            held,
            lent,
            slots_made: 0,
            spare_slots,
        }
    }

    /// Frees those that every cursor has `passed` and none of `controls` holds.
    pub fn reclaim<'a>(
        &mut self,
        passed: Position,
        controls: impl Iterator<Item = &'a Control> + Clone,
        thoroughly: bool,
    ) {
        while let Some((_, segment)) = self.unread.pop_front_if(|(end, _)| *end <= passed) {
            self.unread_len -= segment.capacity();
            match segment.reclaim(controls.clone()) {
                Ok(free) => self.cool(free),
                Err(held) => self.held.push_back(held),
            }
        }
        self.held.extend(self.lent.extract_if(.., |segment| !segment.is_lent()));
        // The newest are the likeliest to be let go. Those that are not move to the front.
        for _ in 0..self.held.len().min(if thoroughly { usize::MAX } else { HELD_CHECKS }) {
            match self.held.pop_back().map(|segment| segment.reclaim(controls.clone())) {
                Some(Ok(free)) => self.cool(free),
                Some(Err(held)) => self.held.push_front(held),
                None => {}
            }
        }
    }

    /// A segment for a message of `len` bytes.
    pub fn take(&mut self, len: usize) -> Result<FreeSegment, Untaken> {
        if self.unread_len >= MAX_UNREAD_LEN {
            return Err(Untaken::Full);
        }
        let capacity = capacity_for(len)
            .ok_or(Untaken::NoMemory(NoMemory { needed: len, available: None }))?;
        // A short message must not fill the log by taking a large segment.
        let takes_any = !self.can_destroy && capacity >= MAX_UNREAD_LEN;
        let capacity_limit = if takes_any { usize::MAX } else { capacity.saturating_mul(2) };
        let mut fitting = self.free.range_mut(capacity..capacity_limit);
        if let Some(segment) = fitting.find_map(|(_, segments)| segments.pop()) {
            self.free_len -= segment.capacity();
            return Ok(segment);
        }
        if !self.lent.is_empty() || !self.held.is_empty() {
            Epoch::look_for_deaths();
        }
        self.create(capacity).or_else(|_| {
            self.release_all();
            self.create(capacity)
        })
    }

    pub fn lend(&mut self, segment: FreeSegment, len: usize) -> LentSegment {
        let (segment, lent) = segment.lend(len);
        self.lent.push(segment);
        lent
    }

    /// The segment of a loan that has yet to be published, and that no other process can write.
    pub fn recall(&mut self, lent: &LentSegment) -> Option<Segment> {
        self.lent
            .iter()
            .position(|it| lent.is_of(it) && !it.was_lent_across_a_fork())
            .map(|index| self.lent.swap_remove(index))
    }

    /// Whether a loan that is being filled has bytes of earlier messages.
    pub fn has_loans_with_sent_bytes(&mut self) -> bool {
        self.lent.iter_mut().any(|segment| segment.leftovers.has_sent_bytes() && segment.is_lent())
    }

    pub fn mark_loan_copied(&mut self, lent: &LentSegment) {
        let segments = self.lent.iter_mut().filter(|segment| lent.is_of(segment));
        segments.for_each(|segment| segment.leftovers.abandon_message());
    }

    /// The most address space that a subscriber at `cursor` needs for its unread messages.
    pub fn sum_unread_mapping_lens(&self, cursor: Position) -> usize {
        let unread = self.unread.iter().filter(|(record_end, _)| *record_end > cursor);
        unread.map(|(_, segment)| SharedFile::get_mapping_len(segment.capacity())).sum()
    }

    pub fn give_back(&mut self, segment: FreeSegment) {
        self.trim(self.max_free_len.max(segment.capacity()));
        self.insert_free(segment);
    }

    pub fn publish(&mut self, record_end: Position, segment: Segment) {
        self.unread_len += segment.capacity();
        self.unread.push_back((record_end, segment));
    }

    /// Gives all free segments back to the system.
    pub fn release_all(&mut self) {
        self.end_cooling(0);
        self.trim(0);
    }

    fn insert_free(&mut self, segment: FreeSegment) {
        self.free_len += segment.capacity();
        self.free.entry(segment.capacity()).or_default().push(segment);
    }

    fn cool(&mut self, segment: FreeSegment) {
        self.cooling_len += segment.capacity();
        self.cooling.push_back(segment);
        self.end_cooling(COOLING_LEN);
    }

    /// Frees the segments that have cooled longest, until at most `len` bytes of them are left.
    fn end_cooling(&mut self, len: usize) {
        while (self.cooling_len > len || self.cooling.len() > MAX_COOLING)
            && let Some(segment) = self.cooling.pop_front()
        {
            self.cooling_len -= segment.capacity();
            self.give_back(segment);
        }
    }

    /// Gives free segments back to the system until at most `len` bytes of them are left.
    fn trim(&mut self, len: usize) {
        while self.free_len > len
            && let Some(segment) = self.free.values_mut().rev().find_map(Vec::pop)
        {
            self.free_len -= segment.capacity();
            let outcome = segment.destroy(&self.file);
            self.can_destroy = outcome.is_ok();
            match outcome {
                Ok(slot) => self.spare_slots.push(slot),
                Err(segment) => return self.insert_free(segment),
            }
        }
    }

    fn create(&mut self, capacity: usize) -> Result<FreeSegment, Untaken> {
        if self.spare_slots.is_empty() && self.slots_made < MAX_SLOTS {
            self.spare_slots.push(self.slots_made as u16);
            self.slots_made += 1;
        }
        let &slot = self.spare_slots.last().ok_or(Untaken::Full)?;
        let start = SharedFile::start_for(capacity, self.end);
        let segment =
            FreeSegment::create(&self.file, start, capacity, slot).map_err(Untaken::NoMemory)?;
        self.spare_slots.pop();
        self.end = start + capacity as u64;
        Ok(segment)
    }
}

/// The message's class, and a page for the header: a power of two is then not pushed a class up.
fn capacity_for(len: usize) -> Option<usize> {
    let step = (1 << len.max(1).ilog2() >> CLASS_BITS).max(PAGE_LEN);
    if len <= PAGE_LEN - SegmentHeader::LEN {
        Some(PAGE_LEN)
    } else {
        len.checked_next_multiple_of(step)?.checked_add(PAGE_LEN)
    }
}
