//! Messages in a ring, as records whose payloads start on a cache line.
//!
//! A record's first line ends with its header. A payload that fits before that lies there, so that
//! a short message is one line. A longer one starts on the next.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use ndwire_protocol::{LogReader, LogWriter, Position};

use crate::ring::{Ends, LINE_LEN, Reader, Writer};
use crate::sys;

const READ_AHEAD: usize = 1024;
const HEADER_AT: usize = LINE_LEN - size_of::<Header>();

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// The payload is the message.
    Inline = 0,
    /// The message, or an event, is elsewhere.
    Reference = 1,
    /// Nothing, up to the end of the ring.
    Skip = 2,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    /// The payload's length, shifted left by two, and the kind.
    len_and_kind: u32,
    /// These two are for the ring's owner to use.
    pub tag: i32,
    pub value: u64,
}

impl Header {
    #[inline]
    pub fn new(kind: Kind, len: usize, tag: i32, value: u64) -> Self {
        Self { len_and_kind: (len as u32) << 2 | kind as u32, tag, value }
    }

    #[inline(always)]
    fn read(record: &[u8]) -> Option<Self> {
        record.get(HEADER_AT..LINE_LEN).map(bytemuck::pod_read_unaligned)
    }

    #[inline(always)]
    pub fn write(self, record: &mut [u8]) {
        record[HEADER_AT..LINE_LEN].copy_from_slice(bytemuck::bytes_of(&self));
    }

    #[inline]
    pub fn is(self, kind: Kind) -> bool {
        self.len_and_kind & 3 == kind as u32
    }

    #[inline]
    fn len(self) -> usize {
        (self.len_and_kind >> 2) as usize
    }
}

/// Where a payload lies in its record.
#[inline(always)]
pub(crate) fn place(payload_len: usize) -> Range<usize> {
    let start = if payload_len <= HEADER_AT { 0 } else { LINE_LEN };
    start..start + payload_len
}

#[inline(always)]
pub(crate) fn span(payload_len: usize) -> usize {
    if payload_len <= HEADER_AT {
        LINE_LEN
    } else {
        (payload_len + 2 * LINE_LEN - 1) & !(LINE_LEN - 1)
    }
}

/// A short message is copied as two blocks that overlap, which takes less than a call would.
#[inline(always)]
pub(crate) fn copy(room: &mut [u8], bytes: &[u8]) {
    const BLOCK: usize = 16;
    if (BLOCK..=2 * BLOCK).contains(&bytes.len()) {
        let last = bytes.len() - BLOCK;
        room[..BLOCK].copy_from_slice(&bytes[..BLOCK]);
        room[last..][..BLOCK].copy_from_slice(&bytes[last..]);
    } else {
        room.copy_from_slice(bytes);
    }
}

/// Zeroes a short message as two blocks, as [`copy`] would write it.
#[inline(always)]
pub(crate) fn fill_zeros(room: &mut [u8]) {
    const ZEROS: [u8; 32] = [0; 32];
    match room.len() {
        len @ 16..=32 => copy(room, &ZEROS[..len]),
        _ => room.fill(0),
    }
}

/// The room that is sure to take a payload of `len` bytes, wherever the ring wraps.
pub(crate) const fn room_for(len: usize) -> usize {
    2 * (len + 2 * LINE_LEN)
}

impl<E: Ends> Writer<E> {
    /// Makes room at the tail for a record of `len` bytes, which is at most a quarter of the ring.
    #[inline(always)]
    pub fn prepare_record(&mut self, len: usize) -> bool {
        self.has_plain_room(span(len)) || self.prepare_near_an_end(span(len))
    }

    #[cold]
    fn prepare_near_an_end(&mut self, span: usize) -> bool {
        let before_wrap = self.tail().left_in(self.len());
        let skipped = if span <= before_wrap { 0 } else { before_wrap };
        let has_room = self.has_room(skipped + span);
        if has_room && skipped > 0 {
            self.finish_record(Header::new(Kind::Skip, skipped - LINE_LEN, 0, 0));
        }
        has_room
    }

    /// Writes records with one header, as far as they fit before the end of the ring. Returns how many.
    #[inline]
    pub fn write_records<'a>(
        &mut self,
        header: Header,
        payloads: impl ExactSizeIterator<Item = &'a [u8]>,
    ) -> usize {
        let span = span(header.len());
        let count = payloads.len().min(self.tail().left_in(self.len()) / span);
        if !self.has_room(count * span) {
            return 0;
        }
        for (record, payload) in self.vacant(count * span).chunks_exact_mut(span).zip(payloads) {
            header.write(record);
            copy(&mut record[place(payload.len())], payload);
        }
        self.advance(count * span);
        count
    }

    /// The payload of the record that was prepared.
    #[inline(always)]
    pub fn record_payload(&mut self, len: usize) -> &mut [u8] {
        self.vacant_part(place(len))
    }

    #[inline(always)]
    pub fn finish_record(&mut self, header: Header) {
        header.write(self.vacant(LINE_LEN));
        self.advance(span(header.len()));
    }
}

/// Reads records in order.
pub(crate) struct Records<E: Ends> {
    ring: Reader<E>,
    /// The end of the last record that was handed out.
    head: Position,
    /// Its payload.
    payload: (Position, usize),
}

impl<E: Ends> Records<E> {
    pub fn new(ring: Reader<E>) -> Self {
        Self { head: ring.released(), payload: (ring.released(), 0), ring }
    }

    /// Looks for new records once the known ones are read. Returns whether any is unread.
    #[inline(always)]
    pub fn refresh(&mut self) -> bool {
        if self.unread_len() == 0 {
            self.release();
            // What comes next then travels beside the news of it, and not after.
            self.ring.prefetch(self.head);
            self.ring.refresh();
        }
        self.unread_len() > 0
    }

    /// The bytes of records that are known as of the last refresh.
    #[inline]
    pub fn unread_len(&self) -> usize {
        self.ring.committed() - self.head
    }

    /// Moves on to the next known record.
    #[inline]
    pub fn next(&mut self) -> Option<Header> {
        loop {
            let bytes = self.ring.bytes_from(self.head);
            let header = Header::read(bytes)?;
            self.payload = (self.head, header.len());
            self.head += span(header.len()).min(bytes.len());
            if !header.is(Kind::Skip) {
                return Some(header);
            }
        }
    }

    /// Lends the payload and the value of the next known records, as far as they are inline, have
    /// this tag and lie before the end of the ring, and while `handler` returns true.
    #[inline(always)]
    pub fn lend_run(&mut self, tag: i32, mut handler: impl FnMut(&[u8], u64) -> bool) {
        let mut rest = self.ring.bytes_from(self.head);
        while let Some(header) = Header::read(rest)
            && header.is(Kind::Inline)
            && header.tag == tag
            && let Some((record, after)) = rest.split_at_checked(span(header.len()))
        {
            // Each header tells where the next is, so their misses would not overlap.
            after.get(READ_AHEAD).into_iter().for_each(|byte| sys::prefetch(byte));
            (self.head, rest) = (self.head + record.len(), after);
            if !handler(&record[place(header.len())], header.value) {
                break;
            }
        }
    }

    /// The payload of that record, until the next release.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        let (start, len) = self.payload;
        &self.ring.bytes_from(start)[place(len)]
    }

    /// Gives back all records that were handed out.
    #[inline]
    pub fn release(&mut self) {
        self.ring.release(self.head);
    }
}
