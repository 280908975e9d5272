//! How one message becomes one frame, and how frames fill datagrams.

use crate::wire::{DATA_HEADER_LEN, DataHeader, FRAME_ALIGNMENT};

/// The space that a frame with `payload_len` bytes takes.
#[inline(always)]
pub(super) fn span_of(payload_len: usize) -> usize {
    (DATA_HEADER_LEN + payload_len + FRAME_ALIGNMENT - 1) & !(FRAME_ALIGNMENT - 1)
}

/// Writes all of a frame but its payload of `len` bytes, and returns that.
#[inline(always)]
pub(super) fn start_frame(frame: &mut [u8], header: DataHeader, len: usize) -> &mut [u8] {
    // Alignment bytes travel too, and must not carry an earlier message to a later subscriber.
    if !len.is_multiple_of(FRAME_ALIGNMENT) {
        frame.last_chunk_mut::<FRAME_ALIGNMENT>().into_iter().for_each(|last| last.fill(0));
    }
    let header = DataHeader { frame_len: (DATA_HEADER_LEN + len) as u32, ..header };
    frame[..DATA_HEADER_LEN].copy_from_slice(bytemuck::bytes_of(&header));
    &mut frame[DATA_HEADER_LEN..][..len]
}

/// Follows the sender in grouping frames into datagrams.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Packing {
    pub mtu: usize,
    /// Whether messages may be cut to fill datagrams.
    pub may_cut: bool,
    /// What is left of the datagram that the last frame goes in.
    pub room: usize,
    pub previous_span: usize,
}

impl Packing {
    /// Whether a message that would take `span` bytes is cut to fill the current datagram.
    /// A run of equal messages makes equal datagrams by itself.
    #[inline(always)]
    pub fn cuts(&self, span: usize) -> bool {
        span != self.previous_span && (1..span).contains(&self.room) && self.may_cut
    }

    #[inline(always)]
    pub fn add(&mut self, span: usize) {
        self.room = if span <= self.room { self.room } else { self.mtu } - span;
        self.previous_span = span;
    }
}

/// Frames messages in place of an [`Appender`](crate::Appender), for a caller that writes the log
/// itself. See [`Appender::shortcut`](crate::Appender::shortcut).
#[derive(Clone, Copy, Debug)]
pub struct Shortcut {
    /// What all its headers share. It is never changed, since a wide load of a field that has just
    /// been stored waits for every store before it.
    pub(super) shared: DataHeader,
    /// Those of the next message.
    pub(super) term_offset: u32,
    pub(super) number: u64,
    pub(super) packing: Packing,
}

impl Shortcut {
    /// The bytes of log that a message of `len` bytes takes.
    #[inline(always)]
    pub fn span(len: usize) -> usize {
        span_of(len)
    }

    /// Whether the next message may have `len` bytes, which fit one frame.
    #[inline(always)]
    pub fn takes(&self, len: usize) -> bool {
        !self.packing.cuts(span_of(len))
    }

    /// Makes `frame`, which has the message's [span](Self::span), the next one. Returns its payload.
    #[inline(always)]
    pub fn start_frame<'a>(&self, frame: &'a mut [u8], len: usize) -> &'a mut [u8] {
        let header =
            DataHeader { term_offset: self.term_offset, reserved: self.number, ..self.shared };
        start_frame(frame, header, len)
    }

    /// Moves on past that message.
    #[inline(always)]
    pub fn end_frame(&mut self, len: usize) {
        self.term_offset += span_of(len) as u32;
        self.number += 1;
        self.packing.add(span_of(len));
    }
}
