//! The layout of the shared files, and every access to them.
//!
//! Both processes belong to one user and are trusted to keep these rules:
//!
//! - The ring has the rules of [`crate::ring`], with a cursor for each reader.
//! - A publisher writes a segment only while no subscriber can come to it and none holds it.
//! - A subscriber marks a segment as held before its cursor passes the record that names it. For a
//!   segment in a mailbox, the publisher does the marking.
#![allow(unsafe_code, reason = "processes borrow disjoint parts of shared mappings")]

mod lease;
mod segment;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize, Ordering};

use ndwire_protocol::Position;

pub(crate) use self::lease::Lease;
pub(super) use self::lease::SegmentMapping;
pub(crate) use self::segment::LentSegment;
pub(super) use self::segment::{FreeSegment, Segment, SegmentHeader, SegmentReference};
use super::heirs::Estate;
use crate::ring::{self, Ends};
use crate::sys::{Access, Bell, LocalSocket, Mapping, Origin, SharedFile};
use crate::{NoMemory, sync};

pub(super) const PAGE_LEN: usize = 4096;
/// The most segments of one publisher.
pub(super) const MAX_SLOTS: usize = 1 << 16;
/// Words that different sides write are this far apart.
const LINE_PAIR: usize = 128;

/// The word at the start of the `index`th pair of cache lines.
#[inline]
fn word(map: &Mapping, index: usize) -> &AtomicU64 {
    assert!((index + 1) * LINE_PAIR <= map.len().min(PAGE_LEN));
    // SAFETY: it is aligned and within the mapping, and both sides use it only as an atomic.
    // A subscriber's mapping of the log is read-only, and it only loads from that.
    unsafe { AtomicU64::from_ptr(map.as_mut_ptr().add(index * LINE_PAIR).cast()) }
}

/// How a publisher has ended its stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    Finished = 1,
    Aborted = 2,
}

/// The start of a publisher's file: a page of cursors, and the ring.
pub(super) struct Log {
    map: Mapping,
    ring_len: usize,
}

impl Log {
    pub fn file_len(ring_len: usize) -> usize {
        PAGE_LEN + ring_len
    }

    /// The ring's one writer.
    pub fn create(
        file: &SharedFile,
        ring_len: usize,
    ) -> Result<ring::Writer<WriterEnds>, NoMemory> {
        assert!(ring_len.is_power_of_two());
        let log = Self { map: file.allocate(0, Self::file_len(ring_len))?, ring_len };
        Ok(ring::Writer::new(WriterEnds { log, readers: Vec::new() }))
    }

    pub fn map(file: &SharedFile, ring_len: usize) -> io::Result<Self> {
        if !ring_len.is_power_of_two() || !(PAGE_LEN..=u32::MAX as usize).contains(&ring_len) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(Self { map: file.map(0, Self::file_len(ring_len), Access::ReadOnly)?, ring_len })
    }

    /// Maps only enough to read the cursors.
    pub fn map_cursors(file: &SharedFile) -> io::Result<Self> {
        Self::map(file, PAGE_LEN)
    }

    #[inline]
    pub fn committed(&self) -> Position {
        Position(word(&self.map, 0).load(Ordering::Acquire))
    }

    pub fn ring_len(&self) -> usize {
        self.ring_len
    }

    pub fn ending(&self) -> Option<Ending> {
        let code = word(&self.map, 1).load(Ordering::Acquire);
        [Ending::Finished, Ending::Aborted].into_iter().find(|&ending| ending as u64 == code)
    }

    #[inline]
    fn ring(&self) -> (*mut u8, usize) {
        (self.map.as_mut_ptr().wrapping_add(PAGE_LEN), self.ring_len)
    }
}

/// How far a subscriber has got with leaving.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Presence {
    Here = 0,
    /// It is taking its last records.
    Leaving = 1,
    /// Its cursor is final.
    Left = 2,
}

/// A flag that one side raises before it sleeps, and the other lowers when it wakes it.
pub(super) struct Sleeping<'a>(&'a AtomicU64);

impl Sleeping<'_> {
    pub fn raise(&self) {
        self.0.store(1, Ordering::Relaxed);
    }

    fn is_raised(&self) -> bool {
        self.0.load(Ordering::Relaxed) != 0
    }

    /// Call it after the store that the sleeper waits for. See [`super::STORE_DELAY`].
    #[inline]
    pub fn wake(&self, bell: &Bell) {
        std::sync::atomic::compiler_fence(Ordering::SeqCst);
        if self.is_raised() && self.0.swap(0, Ordering::Relaxed) != 0 {
            bell.ring();
        }
    }
}

/// What one subscriber and one publisher tell each other: a page of words, and a byte for each slot.
pub(super) struct Control(Mapping);

impl Control {
    const LEN: usize = PAGE_LEN + MAX_SLOTS;
    /// The part of the first page that has the text of a failure, padded with zeros.
    const FAILURE_RANGE: Range<usize> = PAGE_LEN - 256..PAGE_LEN;

    pub fn create(file: &SharedFile) -> Result<Self, NoMemory> {
        file.allocate(0, Self::LEN).map(Self)
    }

    pub fn map(file: &SharedFile) -> io::Result<Self> {
        file.map(0, Self::LEN, Access::ReadWrite).map(Self)
    }

    #[inline]
    pub fn cursor(&self) -> Position {
        Position(word(&self.0, 0).load(Ordering::Acquire))
    }

    #[inline]
    pub fn subscriber_sleeps(&self) -> Sleeping<'_> {
        Sleeping(word(&self.0, 1))
    }

    #[inline]
    pub fn publisher_sleeps(&self) -> Sleeping<'_> {
        Sleeping(word(&self.0, 2))
    }

    pub fn presence(&self) -> Presence {
        let code = word(&self.0, 3).load(Ordering::Acquire);
        [Presence::Here, Presence::Leaving]
            .into_iter()
            .find(|&it| it as u64 == code)
            .unwrap_or(Presence::Left)
    }

    pub fn set_presence(&self, presence: Presence) {
        word(&self.0, 3).store(presence as u64, Ordering::Release);
    }

    /// The number of the subscriber's first message, once the publisher has admitted it.
    pub fn first_number(&self) -> Option<u64> {
        Some(word(&self.0, 4).load(Ordering::Acquire)).filter(|&number| number > 0)
    }

    pub fn has_mail(&self) -> bool {
        word(&self.0, 5).load(Ordering::Relaxed) != 0
    }

    /// Puts a message, or nothing, in the mailbox, and returns what was there.
    pub fn swap_mail(&self, mail: Option<SegmentReference>) -> Option<SegmentReference> {
        let previous = word(&self.0, 5).swap(mail.map_or(0, |it| it.0), Ordering::AcqRel);
        (previous != 0).then_some(SegmentReference(previous))
    }

    /// The messages that the subscriber has acknowledged. If it acknowledges automatically, it
    /// sets this only as it leaves.
    pub fn get_taken_count(&self) -> u64 {
        word(&self.0, 6).load(Ordering::Acquire)
    }

    pub fn set_taken_count(&self, count: u64) {
        word(&self.0, 6).store(count, Ordering::Release);
    }

    /// The bytes that the subscriber could recently still map. `usize::MAX` if it has no limit.
    pub fn get_address_space(&self) -> usize {
        word(&self.0, 7).load(Ordering::Relaxed) as usize
    }

    pub fn set_address_space(&self, len: usize) {
        word(&self.0, 7).store(len as u64, Ordering::Relaxed);
    }

    /// Whether the publisher's next call is sure to see that the subscriber has left.
    pub fn is_departure_posted(&self) -> bool {
        word(&self.0, 8).load(Ordering::Acquire) != 0
    }

    pub fn mark_departure_posted(&self) {
        word(&self.0, 8).store(1, Ordering::Release);
    }

    /// Why the subscriber gave up, if it did. It is final once the subscriber has left.
    pub fn get_failure(&self) -> Option<String> {
        let bytes = Self::FAILURE_RANGE.map(|index| self.get_byte(index).load(Ordering::Relaxed));
        let bytes = Vec::from_iter(bytes.take_while(|&byte| byte != 0));
        (!bytes.is_empty()).then(|| String::from_utf8_lossy(&bytes).into_owned())
    }

    pub fn set_failure(&self, reason: &str) {
        for (index, byte) in Self::FAILURE_RANGE.zip(reason.bytes()) {
            self.get_byte(index).store(byte, Ordering::Relaxed);
        }
    }

    pub fn holds(&self, slot: u16) -> bool {
        self.mark(slot).load(Ordering::Acquire) != 0
    }

    pub fn set_held(&self, slot: u16, is_held: bool) {
        self.mark(slot).store(is_held.into(), Ordering::Release);
    }

    fn mark(&self, slot: u16) -> &AtomicU8 {
        self.get_byte(PAGE_LEN + usize::from(slot))
    }

    /// `index` must lie past the words.
    fn get_byte(&self, index: usize) -> &AtomicU8 {
        assert!((Self::FAILURE_RANGE.start..Self::LEN).contains(&index));
        // SAFETY: it is within the mapping, and both sides use it only as an atomic byte.
        unsafe { AtomicU8::from_ptr(self.0.as_mut_ptr().add(index)) }
    }
}

/// The publisher's view of the ring.
pub(super) struct WriterEnds {
    log: Log,
    readers: Vec<Arc<Control>>,
}

impl WriterEnds {
    /// Lets a subscriber start at the commit position, where the writer's free bytes start too.
    /// One that does not read the ring has its mailbox instead.
    pub fn admit(&mut self, control: &Arc<Control>, first_number: u64, reads_ring: bool) {
        word(&control.0, 0).store(self.log.committed().0, Ordering::Relaxed);
        word(&control.0, 4).store(first_number, Ordering::Release);
        self.readers.extend(reads_ring.then(|| control.clone()));
    }

    /// Forgets a subscriber that has left or died, and so reads no more.
    pub fn dismiss(&mut self, control: &Arc<Control>) {
        self.readers.retain(|reader| !Arc::ptr_eq(reader, control));
    }

    pub fn end(&self, ending: Ending) {
        word(&self.log.map, 1).store(ending as u64, Ordering::Release);
    }
}

// SAFETY: the mapping holds the ring, `Log::create` makes the one writer, and every subscriber that
// reads is in `readers`.
unsafe impl Ends for WriterEnds {
    #[inline]
    fn bytes(&self) -> (*mut u8, usize) {
        self.log.ring()
    }

    #[inline]
    fn commit_word(&self) -> *const sync::AtomicU64 {
        word(&self.log.map, 0).as_ptr().cast()
    }

    fn committed(&self) -> Position {
        self.log.committed()
    }

    fn release(&self, _: Position) {
        unreachable!("a writer has no cursor of its own to release")
    }

    fn released(&self) -> Position {
        self.readers
            .iter()
            .map(|reader| reader.cursor())
            .min()
            .unwrap_or_else(|| self.log.committed())
    }
}

/// A subscriber's connection to one publisher. It lasts for as long as any lease does, so the
/// publisher knows that the segments are still in use.
pub(super) struct Connection {
    /// It goes before the socket, so that the publisher finds both closed.
    pub estate: Estate,
    pub socket: Arc<LocalSocket>,
    pub control: Control,
    pub log: Log,
    pub publisher_bell: Bell,
    pub leases: AtomicUsize,
    pub origin: Origin,
}

impl Connection {
    /// Ends the hold of a lease that no process has any more.
    #[inline]
    pub fn release(&self, slot: u16) {
        self.leases.fetch_sub(1, Ordering::Relaxed);
        self.control.set_held(slot, false);
    }
}

/// A subscriber's view of the ring.
pub(super) struct ReaderEnds(Arc<Connection>);

impl ReaderEnds {
    /// `None` until the publisher has admitted this subscriber.
    pub fn reader(connection: &Arc<Connection>) -> Option<ring::Reader<Self>> {
        connection.control.first_number().map(|_| ring::Reader::new(Self(connection.clone())))
    }
}

// SAFETY: the mapping holds the ring, and the publisher has admitted this cursor.
unsafe impl Ends for ReaderEnds {
    #[inline]
    fn bytes(&self) -> (*mut u8, usize) {
        self.0.log.ring()
    }

    fn commit_word(&self) -> *const sync::AtomicU64 {
        unreachable!("a reader commits nothing")
    }

    #[inline]
    fn committed(&self) -> Position {
        self.0.log.committed()
    }

    #[inline]
    fn release(&self, position: Position) {
        word(&self.0.control.0, 0).store(position.0, Ordering::Release);
        self.0.control.publisher_sleeps().wake(&self.0.publisher_bell);
    }

    fn released(&self) -> Position {
        self.0.control.cursor()
    }
}
