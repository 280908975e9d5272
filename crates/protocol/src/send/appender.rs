//! Cuts messages into frames.

use super::framing::{self, Packing, span_of};
use super::{LogWriter, Session, Shortcut};
use crate::Position;
use crate::wire::{DATA_HEADER_LEN, DataHeader, FRAME_ALIGNMENT, kind};

/// The log has no room until the receiver acknowledges more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogFull;

/// Room is always kept for the PAD that cancels a message.
const CANCEL_LEN: usize = DATA_HEADER_LEN;

/// Writes messages into a log as DATA frames.
///
/// A message is [appended](Self::append) at once, or [begun](Self::begin), [written](Self::write)
/// as room allows and [finished](Self::finish). One that is never finished is never delivered.
#[derive(Debug)]
pub struct Appender<L> {
    log: L,
    session: Session,
    open: Option<OpenMessage>,
    /// Whether the receiver is ndwire, which takes messages that span terms.
    extended: bool,
    packing: Packing,
    messages_end: Position,
    /// Messages are numbered from 1, so that a receiver can tell how many it has missed.
    next_number: u64,
}

#[derive(Debug)]
struct OpenMessage {
    len: usize,
    /// Bytes that belong to frames after the current one.
    unframed: usize,
    has_fragments: bool,
    /// The payload length of the frame at the tail, if one is being filled.
    frame: Option<usize>,
    filled: usize,
}

impl<L: LogWriter> Appender<L> {
    /// An appender that keeps to stock Aeron's rules until told otherwise.
    pub fn new(log: L, session: Session) -> Self {
        Self {
            messages_end: log.tail(),
            log,
            session,
            open: None,
            extended: false,
            packing: Packing { mtu: session.mtu, ..Packing::default() },
            next_number: 1,
        }
    }

    /// The log.
    #[inline]
    pub fn log(&mut self) -> &mut L {
        &mut self.log
    }

    /// The end of the last whole message. Only padding and unfinished messages follow it.
    #[inline]
    pub fn messages_end(&self) -> Position {
        self.messages_end
    }

    /// Says whether the receiver is ndwire. If it is not, no message may be longer than
    /// [`stock_max_message_len`](crate::Terms::stock_max_message_len).
    #[inline]
    pub fn set_extended(&mut self, extended: bool) {
        self.extended = extended;
        self.packing.may_cut &= extended;
    }

    /// Says that the sender has taken all frames so far, and whether the next ones will leave
    /// together. If so, messages are cut to fill datagrams, because only datagrams of one length
    /// can share a system call.
    pub fn start_burst(&mut self, packing: bool) {
        (self.packing.may_cut, self.packing.room) = (packing && self.extended, 0);
    }

    /// The longest message that fits in one frame.
    #[inline]
    pub fn max_payload(&self) -> usize {
        self.session.mtu - DATA_HEADER_LEN
    }

    /// Appends the message made of `parts`, which are `len` bytes in all, or nothing of it.
    /// `len` is at most [`Session::max_append_len`].
    #[inline]
    pub fn append(&mut self, parts: &[&[u8]], len: usize) -> Result<(), LogFull> {
        if len > self.max_payload() || self.packing.cuts(span_of(len)) {
            return self.append_fragments(parts, len);
        }
        let mut payload = self.claim(len)?;
        for part in parts {
            let (filled, rest) = payload.split_at_mut(part.len());
            filled.copy_from_slice(part);
            payload = rest;
        }
        self.commit_claim(len);
        Ok(())
    }

    /// Lends the payload of a one-frame message. Nothing is appended until
    /// [`commit_claim`](Self::commit_claim). `len` is at most [`max_payload`](Self::max_payload).
    #[inline]
    pub fn claim(&mut self, len: usize) -> Result<&mut [u8], LogFull> {
        if self.open.is_some() || span_of(len) > self.left_in_lap() {
            self.prepare(len)?;
        }
        self.need(span_of(len))?;
        Ok(self.start_frame(len, DataHeader::WHOLE, self.next_number))
    }

    /// Lets the caller write one-frame messages itself, as far as [`shortcut_len`](Self::shortcut_len)
    /// allows. It must then [`catch_up`](Self::catch_up) before any other call.
    #[inline]
    pub fn shortcut(&self) -> Shortcut {
        let shared = self.header(kind::DATA, DataHeader::WHOLE, 0);
        let (term_offset, number, packing) = (shared.term_offset, self.next_number, self.packing);
        Shortcut { shared, term_offset, number, packing }
    }

    /// How many of the `free_len` bytes past the tail a shortcut may take. `None` in mid-message.
    #[inline]
    pub fn shortcut_len(&self, free_len: usize) -> Option<usize> {
        self.open.is_none().then(|| free_len.saturating_sub(CANCEL_LEN).min(self.left_in_lap()))
    }

    /// Takes in the messages that were written with `shortcut`, which end at `tail`.
    #[inline]
    pub fn catch_up(&mut self, shortcut: &Shortcut, tail: Position) {
        if let len @ 1.. = tail - self.log.tail() {
            self.log.advance(len);
            (self.packing, self.next_number) = (shortcut.packing, shortcut.number);
            self.messages_end = tail;
        }
    }

    /// The payload of the latest claim, of `len` bytes.
    #[inline(always)]
    pub fn claimed(&mut self, len: usize) -> &mut [u8] {
        &mut self.log.vacant(span_of(len))[DATA_HEADER_LEN..][..len]
    }

    /// Appends the latest claim, of `len` bytes.
    #[inline(always)]
    pub fn commit_claim(&mut self, len: usize) {
        self.end_frame(span_of(len));
        self.messages_end = self.log.tail();
        self.next_number += 1;
    }

    /// Makes sure that an [`append`](Self::append) of `len` bytes, if it comes next, succeeds.
    pub fn reserve(&mut self, len: usize) -> Result<(), LogFull> {
        self.prepare(len)?;
        self.need(self.most_framed_len(len))
    }

    /// Starts a message of `len` bytes, which may be more than the log holds.
    pub fn begin(&mut self, len: usize) -> Result<(), LogFull> {
        self.prepare(len)?;
        let mut message =
            OpenMessage { len, unframed: len, has_fragments: false, frame: None, filled: 0 };
        self.next_fragment(&mut message)?;
        self.open = Some(message);
        Ok(())
    }

    /// Adds bytes to the open message, and returns how many. It stops at the message's length,
    /// when the log is full, and when the tail reaches `stop`.
    pub fn write(&mut self, bytes: &[u8], stop: Position) -> usize {
        let Some(mut message) = self.open.take() else { return 0 };
        let mut rest = bytes;
        while !rest.is_empty() {
            let Some(len) = message.frame else {
                if self.log.tail() >= stop || self.next_fragment(&mut message).is_err() {
                    break;
                }
                continue;
            };
            let (piece, after) = rest.split_at(rest.len().min(len - message.filled));
            self.log.expect_copy(rest, piece.len());
            self.claimed(len)[message.filled..][..piece.len()].copy_from_slice(piece);
            message.filled += piece.len();
            rest = after;
            if message.unframed == 0 {
                break;
            }
            if message.filled == len {
                self.end_frame(span_of(len));
                (message.frame, message.filled, message.has_fragments) = (None, 0, true);
            }
        }
        self.open = Some(message);
        bytes.len() - rest.len()
    }

    /// The bytes that the open message still lacks, or `None` if there is no open message.
    pub fn missing(&self) -> Option<usize> {
        let message = self.open.as_ref()?;
        Some(message.unframed + message.frame.unwrap_or(0) - message.filled)
    }

    /// Appends the last frame of the open message. If it still lacks bytes, it is cancelled.
    pub fn finish(&mut self) {
        if self.missing() != Some(0) {
            return self.cancel();
        }
        if let Some(len) = self.open.take().and_then(|message| message.frame) {
            self.commit_claim(len);
        }
    }

    /// Gives up the open message, if any. A PAD makes receivers drop the fragments that they have.
    pub fn cancel(&mut self) {
        if self.open.take().is_some_and(|message| message.has_fragments) {
            self.pad(CANCEL_LEN, 0);
        }
    }

    /// Pads, as far as there is room, until more than `len` bytes follow the last message. That is
    /// the only way to make a stock receiver acknowledge it. Only the headers travel.
    /// Returns whether it wrote anything.
    pub fn pad_past_messages(&mut self, len: usize) -> bool {
        let (start, end) =
            (self.log.tail(), self.messages_end + (len + 1).next_multiple_of(FRAME_ALIGNMENT));
        while self.open.is_none() && self.log.tail() < end {
            let span =
                (end - self.log.tail()).min(self.left_in_lap()).min(self.session.log_len / 8);
            if self.need(span).is_err() {
                break;
            }
            self.pad(span, 0);
        }
        self.log.tail() > start
    }

    pub(super) fn set_next_number(&mut self, number: u64) {
        self.next_number = number;
    }

    /// Writes a PAD which says that the receiver's count starts at message `number`.
    pub(super) fn announce_number(&mut self, number: u64) -> Result<(), LogFull> {
        self.need(DATA_HEADER_LEN)?;
        self.pad(DATA_HEADER_LEN, number);
        Ok(())
    }

    fn append_fragments(&mut self, parts: &[&[u8]], len: usize) -> Result<(), LogFull> {
        self.reserve(len)?;
        self.begin(len)?;
        for part in parts {
            self.write(part, Position(u64::MAX));
        }
        self.finish();
        Ok(())
    }

    /// Pads until a message of `len` bytes may start at the tail.
    fn prepare(&mut self, len: usize) -> Result<(), LogFull> {
        self.cancel();
        while self.must_pad(len) {
            let span = self.left_in_lap().min(self.session.log_len / 4);
            self.need(span)?;
            self.pad(span, 0);
        }
        Ok(())
    }

    fn must_pad(&self, len: usize) -> bool {
        if len <= self.max_payload() {
            return span_of(len) > self.left_in_lap();
        }
        if self.extended {
            return false;
        }
        let (full_frames, rest) = (len / self.max_payload(), len % self.max_payload());
        let uncut_len = full_frames * self.session.mtu + if rest > 0 { span_of(rest) } else { 0 };
        let left_in_term = self.log.tail().left_in(self.session.terms.term_len());
        uncut_len > self.left_in_lap() && self.most_framed_len(len) > left_in_term
    }

    /// Allows for one more frame where a datagram is filled and at the end of each lap.
    fn most_framed_len(&self, len: usize) -> usize {
        let frames = len / self.max_payload() + 2 * len / self.session.lap_len() + 3;
        len + frames * DATA_HEADER_LEN + FRAME_ALIGNMENT
    }

    fn next_fragment(&mut self, message: &mut OpenMessage) -> Result<(), LogFull> {
        let first = !message.has_fragments;
        let fills = first && self.packing.cuts(span_of(message.len));
        let room = if fills { self.packing.room } else { self.session.mtu };
        let len = message.unframed.min(room.min(self.left_in_lap()) - DATA_HEADER_LEN);
        self.need(span_of(len))?;
        message.unframed -= len;
        message.frame = Some(len);
        let (flags, reserved) = match (first, message.unframed == 0) {
            (true, true) => (DataHeader::WHOLE, self.next_number),
            (true, false) => (DataHeader::BEGIN, message.len as u64),
            (false, true) => (DataHeader::END, self.next_number),
            (false, false) => (0, 0),
        };
        self.start_frame(len, flags, reserved);
        Ok(())
    }

    #[inline(always)]
    fn start_frame(&mut self, len: usize, flags: u8, reserved: u64) -> &mut [u8] {
        let header = self.header(kind::DATA, flags, reserved);
        framing::start_frame(self.log.vacant(span_of(len)), header, len)
    }

    #[inline(always)]
    fn end_frame(&mut self, span: usize) {
        self.log.advance(span);
        self.packing.add(span);
    }

    fn pad(&mut self, span: usize, reserved: u64) {
        let header = self.header(kind::PAD, DataHeader::WHOLE, reserved);
        let header = DataHeader { frame_len: span as u32, ..header };
        self.log.vacant(DATA_HEADER_LEN).copy_from_slice(bytemuck::bytes_of(&header));
        self.log.advance(span);
        self.packing.room = 0;
    }

    /// That of a frame at the tail, but for its length.
    #[inline(always)]
    fn header(&self, kind: u16, flags: u8, reserved: u64) -> DataHeader {
        let (term_id, term_offset) = self.session.terms.locate(self.log.tail());
        DataHeader {
            frame_len: 0,
            version: 0,
            flags,
            kind,
            term_offset,
            session: self.session.id.0,
            stream: self.session.stream.0,
            term_id: term_id.0,
            reserved,
        }
    }

    #[inline(always)]
    fn need(&mut self, len: usize) -> Result<(), LogFull> {
        if self.log.has_room(len + CANCEL_LEN) { Ok(()) } else { Err(LogFull) }
    }

    #[inline]
    fn left_in_lap(&self) -> usize {
        self.log.tail().left_in(self.session.lap_len())
    }
}
