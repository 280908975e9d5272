//! The segments that hold long messages, in each of the states that the rules allow.

use std::sync::Arc;
use std::{io, slice};

use bytemuck::{Pod, Zeroable};

use super::{Control, PAGE_LEN};
use crate::NoMemory;
use crate::ipc::leftovers::{Generation, Leftovers};
use crate::sys::{Epoch, Mapping, SharedFile};

/// Names a message in a record or a mailbox: its segment's offset, which is a multiple of a page,
/// and in the low bits those of the message's number.
#[derive(Clone, Copy)]
pub(in crate::ipc) struct SegmentReference(pub u64);

impl SegmentReference {
    const NUMBER_MASK: u64 = PAGE_LEN as u64 - 1;

    pub fn new(offset: u64, number: u64) -> Self {
        Self(offset | number & Self::NUMBER_MASK)
    }

    pub fn get_offset(self) -> u64 {
        self.0 & !Self::NUMBER_MASK
    }

    pub fn matches(self, number: u64) -> bool {
        (self.0 ^ number) & Self::NUMBER_MASK == 0
    }
}

/// Opens a segment, and keeps its message aligned.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::ipc) struct SegmentHeader {
    /// The size of the segment, with this header.
    pub capacity: usize,
    pub len: usize,
    pub number: u64,
    pub slot: u16,
    unused: [u16; 19],
}

impl SegmentHeader {
    pub const LEN: usize = size_of::<Self>();

    pub fn read(file: &SharedFile, offset: u64) -> io::Result<Self> {
        let mut header = Self::zeroed();
        file.read_at(offset, bytemuck::bytes_of_mut(&mut header)).map(|()| header)
    }
}

/// A publisher's mapping of a segment.
pub(in crate::ipc) struct Segment {
    pub offset: u64,
    pub slot: u16,
    pub leftovers: Leftovers,
    /// A loan shares it.
    map: Arc<Mapping>,
    /// When its latest loan began, and when that ended if there was a fork in between.
    loan: Option<(Epoch, Option<Epoch>)>,
}

/// A segment that no subscriber can come to or holds.
pub(in crate::ipc) struct FreeSegment(Segment);

impl Segment {
    pub fn capacity(&self) -> usize {
        self.map.len()
    }

    /// Whether a loan has it, here or in a child that was forked meanwhile.
    pub fn is_lent(&mut self) -> bool {
        let Some((start, end)) = &mut self.loan else { return false };
        if Arc::get_mut(&mut self.map).is_some() {
            *end = end.or_else(|| start.end_if_forked());
            if end.is_none_or(|end| !start.has_heirs(end)) {
                self.loan = None;
            }
        }
        self.loan.is_some()
    }

    /// Whether a child may have inherited its loan, and write to it.
    pub fn was_lent_across_a_fork(&self) -> bool {
        self.loan.is_some_and(|(start, _)| start.end_if_forked().is_some())
    }

    /// Takes it back unless a loan or one of `controls` holds it. No record or mailbox may still
    /// lead to it, and `controls` must be those of every subscriber that is alive or has a living child.
    pub fn reclaim<'a>(
        mut self,
        mut controls: impl Iterator<Item = &'a Control>,
    ) -> Result<FreeSegment, Self> {
        if self.is_lent() || controls.any(|control| control.holds(self.slot)) {
            Err(self)
        } else {
            Ok(FreeSegment(self))
        }
    }

    /// # Safety
    /// Nobody may be reading its header.
    unsafe fn sealed(mut self, len: usize, number: u64) -> Self {
        self.leftovers.mark_sent();
        let (capacity, slot) = (self.capacity(), self.slot);
        let header = SegmentHeader { capacity, len, number, slot, unused: [0; 19] };
        // SAFETY: the mapping is writable, backed, and at least a page long.
        unsafe { self.map.as_mut_ptr().cast::<SegmentHeader>().write(header) };
        self
    }
}

impl FreeSegment {
    /// Makes a segment in a range that has never been used.
    pub fn create(
        file: &SharedFile,
        offset: u64,
        capacity: usize,
        slot: u16,
    ) -> Result<Self, NoMemory> {
        let map = file.allocate(offset, capacity)?.into();
        Ok(Self(Segment { offset, slot, leftovers: Leftovers::default(), map, loan: None }))
    }

    pub fn capacity(&self) -> usize {
        self.0.capacity()
    }

    /// See [`Leftovers::begin_message`].
    pub fn begin_message(&mut self, len: usize, generation: Generation, keeps_sent_bytes: bool) {
        self.0.leftovers.begin_message(len, generation, keeps_sent_bytes);
    }

    /// Call it before the user gets a message that it need not write all of.
    pub fn zero_stale_bytes(&mut self) {
        let range = self.0.leftovers.get_stale_range();
        self.message(range.end)[range].fill(0);
    }

    pub fn message(&mut self, len: usize) -> &mut [u8] {
        &mut self.bytes()[SegmentHeader::LEN..][..len]
    }

    /// Ends the writing.
    pub fn seal(self, len: usize, number: u64) -> Segment {
        // SAFETY: no subscriber reads a free segment.
        unsafe { self.0.sealed(len, number) }
    }

    pub fn lend(mut self, len: usize) -> (Segment, LentSegment) {
        assert!(len <= self.capacity() - SegmentHeader::LEN);
        self.zero_stale_bytes();
        self.0.loan = Some((Epoch::start(), None));
        let lent = LentSegment { map: self.0.map.clone(), len, is_sealed: false };
        (self.0, lent)
    }

    /// Gives the memory back and returns the slot, unless the kernel refuses.
    pub fn destroy(self, file: &SharedFile) -> Result<u16, Self> {
        if file.free(self.0.offset, self.capacity()).is_ok() { Ok(self.0.slot) } else { Err(self) }
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is writable and backed, and no subscriber reads a free segment.
        unsafe { slice::from_raw_parts_mut(self.0.map.as_mut_ptr(), self.0.map.len()) }
    }
}

/// The message of a segment, in the hands of the publisher's user. The segment is not used again
/// until this is dropped.
pub(crate) struct LentSegment {
    map: Arc<Mapping>,
    len: usize,
    is_sealed: bool,
}

impl LentSegment {
    pub fn message(&self) -> &[u8] {
        // SAFETY: `lend` checked the length, and only this value writes the message.
        unsafe { slice::from_raw_parts(self.map.as_ptr().add(SegmentHeader::LEN), self.len) }
    }

    pub fn message_mut(&mut self) -> Option<&mut [u8]> {
        let start = self.map.as_mut_ptr().wrapping_add(SegmentHeader::LEN);
        // SAFETY: as above, and no subscriber can come to it before it is sealed.
        (!self.is_sealed).then(|| unsafe { slice::from_raw_parts_mut(start, self.len) })
    }

    pub(in crate::ipc) fn is_of(&self, segment: &Segment) -> bool {
        Arc::ptr_eq(&self.map, &segment.map)
    }

    /// Ends the writing.
    pub(in crate::ipc) fn seal(&mut self, segment: Segment, number: u64) -> Segment {
        assert!(self.is_of(&segment) && !std::mem::replace(&mut self.is_sealed, true));
        // SAFETY: it has not been published since it was free.
        unsafe { segment.sealed(self.len, number) }
    }
}
