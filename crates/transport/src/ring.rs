//! A lock-free ring of bytes with one writer, and one reader or several.
//!
//! The writer owns the bytes from `committed` to `released + len`, and the reader those from
//! `released` to `committed`. Each end moves only its own cursor, and only forward.
#![allow(unsafe_code, reason = "the two ends borrow disjoint parts of one mapping")]

use std::ops::Range;
use std::sync::Arc;
use std::{io, ptr, slice};

use crossbeam_utils::CachePadded;
use memmap2::MmapRaw;
use ndwire_protocol::{LogReader, LogWriter, Position};

use crate::sync::{AtomicU64, Ordering};
use crate::sys;

/// A writer fetches the line that is this far ahead, so that its stores do not wait for memory.
const WRITE_AHEAD: usize = 2048;
/// The lines for short records are taken from their last reader this many bytes at a time.
const TAKEN_LEN: usize = 4096;
pub(crate) const LINE_LEN: usize = 64;

/// Where a ring's bytes and cursors are.
///
/// # Safety
/// [`bytes`](Self::bytes) always gives the same initialised memory, whose length is a power of two.
/// It starts on a page. Each load acquires what the matching store released. Only one [`Writer`]
/// stores the commit, and `released` is never above the cursor of any [`Reader`].
pub(crate) unsafe trait Ends {
    fn bytes(&self) -> (*mut u8, usize);
    /// The word that [`committed`](Self::committed) loads, for the writer to store.
    fn commit_word(&self) -> *const AtomicU64;
    fn committed(&self) -> Position;
    fn release(&self, position: Position);
    fn released(&self) -> Position;

    #[cfg(all(test, ndwire_loom))]
    fn shadow(&self) -> Option<&models::Shadow> {
        None
    }
}

/// The byte at `position`, and how many follow it before the ring wraps.
#[inline]
fn locate(ends: &impl Ends, position: Position) -> (*mut u8, usize) {
    let (start, len) = ends.bytes();
    (start.wrapping_add(position.offset_in(len)), position.left_in(len))
}

/// A ring within this process.
#[derive(Clone)]
pub(crate) struct Local(Arc<Shared>);

struct Shared {
    committed: CachePadded<AtomicU64>,
    released: CachePadded<AtomicU64>,
    memory: MmapRaw,
    #[cfg(all(test, ndwire_loom))]
    shadow: models::Shadow,
}

// SAFETY: `ring` maps `len` bytes, and makes one writer and one reader.
unsafe impl Ends for Local {
    #[inline]
    fn bytes(&self) -> (*mut u8, usize) {
        (self.0.memory.as_mut_ptr(), self.0.memory.len())
    }

    #[inline]
    fn commit_word(&self) -> *const AtomicU64 {
        &*self.0.committed
    }

    #[inline]
    fn committed(&self) -> Position {
        Position(self.0.committed.load(Ordering::Acquire))
    }

    #[inline]
    fn release(&self, position: Position) {
        self.0.released.store(position.0, Ordering::Release);
    }

    #[inline]
    fn released(&self) -> Position {
        Position(self.0.released.load(Ordering::Acquire))
    }

    #[cfg(all(test, ndwire_loom))]
    fn shadow(&self) -> Option<&models::Shadow> {
        Some(&self.0.shadow)
    }
}

/// A ring of `len` bytes, a power of two.
pub(crate) fn ring(len: usize) -> io::Result<(Writer, Reader)> {
    assert!(len.is_power_of_two());
    let ends = Local(Arc::new(Shared {
        committed: CachePadded::new(AtomicU64::new(0)),
        released: CachePadded::new(AtomicU64::new(0)),
        memory: sys::map_touched(len)?.into(),
        #[cfg(all(test, ndwire_loom))]
        shadow: models::Shadow::new(len),
    }));
    Ok((Writer::new(ends.clone()), Reader::new(ends)))
}

/// Free bytes at a writer's tail, and the word that commits them. Whoever uses these pointers must
/// keep the writer alive and at rest meanwhile.
pub(crate) struct Stretch {
    pub start: *mut u8,
    pub len: usize,
    pub position: Position,
    commit: *const AtomicU64,
}

impl Stretch {
    /// Lets the reader see the first `len` bytes.
    ///
    /// # Safety
    /// It must be that long, and its writer alive and at rest.
    #[inline(always)]
    pub unsafe fn commit(&mut self, len: usize) {
        (self.start, self.len) = (self.start.wrapping_add(len), self.len - len);
        self.position += len;
        sys::prefetch_to_write(self.start.wrapping_add(WRITE_AHEAD));
        // SAFETY: the word lives as long as the writer, which stores nothing meanwhile.
        unsafe { &*self.commit }.store(self.position.0, Ordering::Release);
    }

    /// Follows the commit of a short record of `len` bytes. Its many stores fill the processor's
    /// queue, which then holds the misses of only a few lines, and some processors do not prefetch
    /// a line that they share. So now and then each line ahead gets one store, and those overlap.
    ///
    /// # Safety
    /// Its writer must be alive and at rest.
    #[inline(always)]
    pub unsafe fn take_lines_ahead(&mut self, len: usize) {
        #[inline(never)]
        fn touch(free: &mut [u8]) {
            let ahead = free.get_mut(WRITE_AHEAD..).unwrap_or_default();
            ahead.iter_mut().take(TAKEN_LEN).step_by(LINE_LEN).for_each(|byte| *byte = 0);
        }
        if self.position.offset_in(TAKEN_LEN) < len {
            // SAFETY: the bytes are free and past the commit, and their writer does not use them.
            touch(unsafe { slice::from_raw_parts_mut(self.start, self.len) });
        }
    }
}

// SAFETY: only unsafe code uses its pointers.
unsafe impl Send for Stretch {}
// SAFETY: as above.
unsafe impl Sync for Stretch {}

impl Default for Stretch {
    fn default() -> Self {
        Self { start: ptr::null_mut(), len: 0, position: Position(0), commit: ptr::null() }
    }
}

pub(crate) struct Writer<E: Ends = Local> {
    ends: E,
    tail: Position,
    /// The end of the free bytes, as of the last look at the reader's cursor.
    limit: Position,
    /// The end of those that follow the tail in memory, and the address that position 0 would then
    /// have. With these, finding room for a short message takes one comparison.
    stop: Position,
    zero: *mut u8,
}

// SAFETY: the pointer leads only into the memory of `ends`, and is used only through `&mut self`.
unsafe impl<E: Ends + Send> Send for Writer<E> {}
// SAFETY: as above.
unsafe impl<E: Ends + Sync> Sync for Writer<E> {}

impl<E: Ends> Writer<E> {
    pub fn new(ends: E) -> Self {
        let tail = ends.committed();
        let mut writer = Self { ends, tail, limit: tail, stop: tail, zero: ptr::null_mut() };
        writer.look_for_room(0);
        writer
    }

    #[inline]
    pub fn ends(&self) -> &E {
        &self.ends
    }

    pub fn ends_mut(&mut self) -> &mut E {
        &mut self.ends
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.ends.bytes().1
    }

    /// Lets the reader see everything below the tail.
    #[inline]
    pub fn commit(&mut self) {
        // SAFETY: the word lives as long as `ends`.
        unsafe { &*self.ends.commit_word() }.store(self.tail.0, Ordering::Release);
    }

    /// The free bytes that follow the tail in memory, as far as is known.
    #[inline]
    pub fn stretch(&mut self) -> Stretch {
        let (start, len) = (self.zero.wrapping_add(self.tail.0 as usize), self.stop - self.tail);
        Stretch { start, len, position: self.tail, commit: self.ends.commit_word() }
    }

    /// How far the reader has got.
    #[inline]
    pub fn released(&self) -> Position {
        self.ends.released().min(self.tail)
    }

    /// Whether `len` bytes are known to be free, and lie before the end of the ring.
    #[inline(always)]
    pub fn has_plain_room(&self, len: usize) -> bool {
        len as u64 <= self.stop.0 - self.tail.0
    }

    /// These bytes past the tail. They are free, and do not cross the end of the ring.
    #[inline(always)]
    pub fn vacant_part(&mut self, part: Range<usize>) -> &mut [u8] {
        self.insist_on_room(part.end);
        #[cfg(all(test, ndwire_loom))]
        self.ends.shadow().inspect(|shadow| shadow.write(self.tail + part.start, part.len()));
        let start = self.zero.wrapping_add(self.tail.0 as usize + part.start.min(part.end));
        // SAFETY: the bytes are below `stop`, so they lie in the mapping, which is initialised and
        // outlives `self`. They are past the commit, so the reader cannot borrow them, and below
        // `limit`, so its borrows of their last lap ended before the release that was acquired
        // there. `&mut self` keeps the tail from moving while they are lent.
        unsafe { slice::from_raw_parts_mut(start, part.len()) }
    }

    #[inline(always)]
    fn insist_on_room(&mut self, len: usize) {
        if !self.has_plain_room(len) {
            self.insist_on_next_lap(len);
        }
    }

    #[cold]
    fn insist_on_next_lap(&mut self, len: usize) {
        self.look_for_room(0);
        assert!(self.has_plain_room(len));
    }

    /// Reads the reader's cursor only if it must, since that takes a cache line from it.
    #[cold]
    fn look_for_room(&mut self, len: usize) -> bool {
        if len > self.limit - self.tail {
            self.limit = self.limit.max(self.released() + self.len());
        }
        let (start, before_wrap) = locate(&self.ends, self.tail);
        self.stop = self.limit.min(self.tail + before_wrap);
        self.zero = start.wrapping_sub(self.tail.0 as usize);
        len <= self.limit - self.tail
    }
}

impl<E: Ends> LogWriter for Writer<E> {
    #[inline]
    fn tail(&self) -> Position {
        self.tail
    }

    #[inline(always)]
    fn has_room(&mut self, len: usize) -> bool {
        self.has_plain_room(len) || self.look_for_room(len)
    }

    #[inline(always)]
    fn vacant(&mut self, len: usize) -> &mut [u8] {
        self.vacant_part(0..len)
    }

    #[inline(always)]
    fn advance(&mut self, len: usize) {
        self.insist_on_room(len);
        self.tail += len;
        sys::prefetch_to_write(self.zero.wrapping_add(self.tail.0 as usize + WRITE_AHEAD));
    }

    #[inline]
    fn expect_copy(&self, rest: &[u8], len: usize) {
        sys::lines_ahead(rest, len).for_each(sys::prefetch);
    }
}

pub(crate) struct Reader<E: Ends = Local> {
    ends: E,
    /// The writer's cursor as of the last refresh.
    committed: Position,
    released: Position,
}

impl<E: Ends> Reader<E> {
    pub fn new(ends: E) -> Self {
        Self { committed: ends.released(), released: ends.released(), ends }
    }

    /// Takes in what the writer has committed since.
    #[inline]
    pub fn refresh(&mut self) {
        self.committed = self.ends.committed().max(self.committed);
    }

    /// Starts to fetch the cache line at `position`, whoever owns it.
    #[inline]
    pub fn prefetch(&self, position: Position) {
        sys::prefetch(locate(&self.ends, position).0);
    }

    /// Gives the bytes below `position` back to the writer.
    #[inline]
    pub fn release(&mut self, position: Position) {
        assert!(position <= self.committed);
        if position > self.released {
            self.released = position;
            self.ends.release(position);
        }
    }

    #[inline]
    pub fn released(&self) -> Position {
        self.released
    }
}

impl<E: Ends> LogReader for Reader<E> {
    #[inline]
    fn committed(&self) -> Position {
        self.committed
    }

    #[inline]
    fn bytes_from(&self, start: Position) -> &[u8] {
        assert!(start >= self.released);
        let (first, before_wrap) = locate(&self.ends, start);
        let len = before_wrap.min(self.committed - start);
        #[cfg(all(test, ndwire_loom))]
        self.ends.shadow().inspect(|shadow| shadow.read(start, len));
        // SAFETY: the bytes lie in the mapping, which is initialised and outlives `self`. They were
        // written before the commit that was acquired, and the writer cannot have them again
        // until `release`, which needs `&mut self` and so ends this borrow.
        unsafe { slice::from_raw_parts(first, len) }
    }
}

#[cfg(all(test, ndwire_loom))]
mod models {
    use std::sync::atomic::AtomicU8;

    use loom::cell::UnsafeCell;
    use loom::thread;

    use super::*;

    /// One cell for each byte, by which loom sees a race on the mapping.
    pub struct Shadow(Vec<UnsafeCell<()>>);

    // SAFETY: the cells hold nothing.
    unsafe impl Sync for Shadow {}

    impl Shadow {
        pub fn new(len: usize) -> Self {
            Self((0..len).map(|_| UnsafeCell::new(())).collect())
        }

        pub fn write(&self, start: Position, len: usize) {
            self.0[start.offset_in(self.0.len())..][..len].iter().for_each(|it| it.with_mut(drop));
        }

        pub fn read(&self, start: Position, len: usize) {
            self.0[start.offset_in(self.0.len())..][..len].iter().for_each(|it| it.with(drop));
        }
    }

    fn read(reader: &mut Reader, seen: &mut Vec<u8>) {
        reader.refresh();
        seen.extend_from_slice(reader.bytes_from(reader.released()));
        reader.release(Position(seen.len() as u64));
    }

    /// Calls `write` four times on a ring of two bytes, if there is room, while another thread
    /// reads. The reader must get exactly the bytes 0, 1, 2 and so on that `write` is given.
    fn check(write: fn(&mut Writer, u8)) {
        static MOST_WRITTEN: AtomicU8 = AtomicU8::new(0);
        loom::model(move || {
            let (mut writer, mut reader) = ring(2).unwrap();
            let writing = thread::spawn(move || {
                let mut written = 0;
                for _ in 0..4 {
                    if writer.has_room(1) {
                        write(&mut writer, written);
                        written += 1;
                    }
                }
                written
            });
            let mut seen = Vec::new();
            (0..3).for_each(|_| read(&mut reader, &mut seen));
            let written = writing.join().unwrap();
            (0..2).for_each(|_| read(&mut reader, &mut seen));
            assert_eq!(seen, Vec::from_iter(0..written));
            MOST_WRITTEN.fetch_max(written, Ordering::Relaxed);
        });
        assert_eq!(MOST_WRITTEN.load(Ordering::Relaxed), 4, "no run got to a second lap");
    }

    fn append(writer: &mut Writer, byte: u8) {
        writer.vacant(1)[0] = byte;
        writer.advance(1);
        writer.commit();
    }

    #[test]
    fn bytes_cross_in_order_over_two_laps_without_a_race() {
        check(append);
    }

    #[test]
    fn a_claim_that_is_dropped_publishes_nothing() {
        check(|writer, byte| {
            writer.vacant(1)[0] = 99;
            writer.commit();
            append(writer, byte);
        });
    }
}
