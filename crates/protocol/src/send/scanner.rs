//! Groups the frames of a log into datagrams, and datagrams into batches.

use std::ops::Range;

use super::{LogReader, Session};
use crate::Position;
use crate::wire::{DATA_HEADER_LEN, DataFrame, DataHeader, MAX_MTU};

/// Datagrams that `UDP_SEGMENT` can send in one go: they lie side by side, all have one length but
/// for a shorter last one, and each holds whole frames.
#[derive(Clone, Copy, Debug, Default)]
pub struct Run<'a> {
    /// The datagrams.
    pub bytes: &'a [u8],
    /// The length of each.
    pub datagram_len: usize,
}

impl Run<'_> {
    /// The most bytes in a run: what fits in one UDP packet.
    pub const MAX_LEN: usize = MAX_MTU;
    /// The most datagrams in a run: what every kernel with `UDP_SEGMENT` takes.
    pub const MAX_DATAGRAMS: usize = 64;
}

/// The place of a [`Run`] in a log.
#[derive(Clone, Copy, Debug)]
pub(super) struct Batch {
    pub start: Position,
    pub len: usize,
    datagram_len: usize,
    /// Where the next frame is. A PAD puts it beyond `start + len`.
    pub end: Position,
    pub is_repair: bool,
    /// Whether the last frame leaves no message open.
    pub ends_message: bool,
    /// The end of its last DATA frame, if it has any.
    pub data_end: Option<Position>,
}

impl Batch {
    #[inline]
    pub fn run<'a>(&self, log: &'a impl LogReader) -> Run<'a> {
        Run { bytes: &log.bytes_from(self.start)[..self.len], datagram_len: self.datagram_len }
    }
}

/// The longest batch at the start of `range`. `None` if not one frame fits, or if the range does
/// not start at a frame. Only the header of a PAD has to lie within the range.
pub(super) fn scan(
    log: &impl LogReader,
    session: &Session,
    range: Range<Position>,
    is_repair: bool,
) -> Option<Batch> {
    let start = range.start;
    let bytes = log.bytes_from(start);
    let bytes = &bytes[..bytes.len().min(range.end - start).min(start.left_in(session.lap_len()))];
    let term_offset = start.offset_in(session.terms.term_len());
    let datagram_at = |offset: usize| {
        let rest = &bytes[offset..];
        datagram(&rest[..rest.len().min(session.mtu)], term_offset + offset)
    };

    let mut last = datagram_at(0)?;
    let datagram_len = last.len;
    let max_len = session.run_len().min(Run::MAX_DATAGRAMS * datagram_len);
    let (mut len, mut span) = (last.len, last.span);
    while last.len == datagram_len && span == len {
        let fits = |next: &Datagram| next.len <= datagram_len && len + next.len <= max_len;
        let Some(next) = datagram_at(len).filter(fits) else { break };
        (len, span, last) = (len + next.len, span + next.span, next);
    }
    // A forged NAK can point into a payload that looks like a PAD of any length.
    let (end, ends_message) = (start + span, last.ends_message);
    let data_end = Some(start + (len - last.pad_len)).filter(|&it| it > start);
    (end <= log.committed()).then_some(Batch {
        start,
        len,
        datagram_len,
        end,
        is_repair,
        ends_message,
        data_end,
    })
}

/// The number of messages that end within `range`.
pub(super) fn count_messages(
    log: &impl LogReader,
    session: &Session,
    range: Range<Position>,
) -> u64 {
    let (mut position, mut message_count) = (range.start, 0);
    while position < range.end
        && let Ok(DataFrame { header, .. }) =
            DataFrame::read(log.bytes_from(position), position.offset_in(session.terms.term_len()))
    {
        message_count += u64::from(!header.is_pad() && header.flags & DataHeader::END != 0);
        position += header.span();
    }
    message_count
}

struct Datagram {
    len: usize,
    /// How far it moves the position.
    span: usize,
    /// The length of the PAD header at its end, or zero.
    pad_len: usize,
    ends_message: bool,
}

/// The whole frames at the start of `bytes`, if there are any.
#[inline]
fn datagram(bytes: &[u8], term_offset: usize) -> Option<Datagram> {
    let (mut len, mut flags) = (0, 0);
    while let Ok(frame) = DataFrame::read(&bytes[len..], term_offset + len) {
        let span = frame.header.span();
        if frame.header.is_pad() {
            return Some(Datagram {
                len: len + DATA_HEADER_LEN,
                span: len + span,
                pad_len: DATA_HEADER_LEN,
                ends_message: true,
            });
        }
        if len + span > bytes.len() {
            break;
        }
        (len, flags) = (len + span, frame.header.flags);
        // Frames of one length are passed over without waiting to learn where each ends.
        let is_alike = |other: &&[u8]| other.first_chunk::<8>() == frame.bytes.first_chunk();
        len += span * bytes[len..].chunks_exact(span).take_while(is_alike).count();
    }
    (len > 0).then_some(Datagram {
        len,
        span: len,
        pad_len: 0,
        ends_message: flags & DataHeader::END != 0,
    })
}
