//! A subscriber's access to the segments that hold long messages.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{io, slice};

use super::{Connection, SegmentHeader, SegmentReference};
use crate::sys::{Access, Epoch, Mapping, SharedFile, WriteDetector};

/// A subscriber copies a segment's message rather than keep it, if it is this short or if it
/// keeps this many already.
const LONGEST_COPIED: usize = 1 << 10;
const MAX_LEASES: usize = 8192;

/// A subscriber's mapping of a segment. If it is copy-on-write, a page that was written hides the
/// segment's later messages, so the mapping is then replaced.
pub(in crate::ipc) struct SegmentMapping {
    map: Mapping,
    /// `None` if it is read-only.
    write_detector: Option<WriteDetector>,
    is_stale: AtomicBool,
}

impl SegmentMapping {
    pub fn new(
        file: &SharedFile,
        offset: u64,
        capacity: usize,
        is_copy_on_write: bool,
    ) -> io::Result<Self> {
        if capacity < SegmentHeader::LEN {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let access = if is_copy_on_write { Access::CopyOnWrite } else { Access::ReadOnly };
        Ok(Self {
            map: file.map(offset, capacity, access)?,
            write_detector: is_copy_on_write.then(WriteDetector::new),
            is_stale: AtomicBool::new(false),
        })
    }

    pub fn len(&self) -> usize {
        self.map.len()
    }

    /// Whether it shows the message of `reference`, which this subscriber has not released.
    /// `mlockall` copies the pages of an idle mapping too, which leaves an old header in it.
    pub fn is_current(&self, reference: SegmentReference) -> bool {
        !self.is_stale.load(Ordering::Acquire) && reference.matches(self.read_header().number)
    }

    fn read_header(&self) -> SegmentHeader {
        // SAFETY: `new` checked that the header lies in the mapping. Both callers have a reference
        // that is not released, so the publisher is not writing the segment.
        unsafe { self.map.as_ptr().cast::<SegmentHeader>().read() }
    }
}

/// A message in a segment, which its publisher leaves alone until this is dropped.
pub(crate) struct Lease {
    mapping: Arc<SegmentMapping>,
    pub(in crate::ipc) header: SegmentHeader,
    connection: Arc<Connection>,
    taken_in: Epoch,
}

impl Lease {
    /// Holds the segment in `mapping`, which this subscriber has just taken from its mailbox or
    /// found in a record that it has not released.
    pub(in crate::ipc) fn new(
        mapping: Arc<SegmentMapping>,
        connection: &Arc<Connection>,
    ) -> io::Result<Self> {
        let header = mapping.read_header();
        if header.len > mapping.len() - SegmentHeader::LEN {
            return Err(io::ErrorKind::InvalidData.into());
        }
        connection.control.set_held(header.slot, true);
        connection.leases.fetch_add(1, Ordering::Relaxed);
        Ok(Self { mapping, header, connection: connection.clone(), taken_in: Epoch::start() })
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        let start = self.mapping.map.as_ptr().wrapping_add(SegmentHeader::LEN);
        // SAFETY: `new` checked the length, and the publisher does not write a held segment.
        unsafe { slice::from_raw_parts(start, self.header.len) }
    }

    /// Whether keeping it would tie up more than a copy costs.
    pub fn is_better_copied(&self) -> bool {
        self.header.len <= LONGEST_COPIED
            || self.connection.leases.load(Ordering::Relaxed) > MAX_LEASES
    }

    fn discard_writes(&mut self) {
        let SegmentMapping { map, write_detector, is_stale } = &*self.mapping;
        if write_detector.as_ref().is_some_and(|detector| detector.may_be_written(map)) {
            is_stale.store(true, Ordering::Release);
            // SAFETY: a segment has one lease at a time, and `&mut self` ends the borrows of it.
            unsafe { map.discard_copied_pages() };
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.connection.origin.is_inherited() {
            return;
        }
        self.discard_writes();
        if !self.connection.estate.keeps(self.header.slot, self.taken_in) {
            self.connection.release(self.header.slot);
        }
    }
}
