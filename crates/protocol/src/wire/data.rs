//! DATA and PAD frames, and the heartbeat that shares their header.

use bytemuck::{Pod, Zeroable};

use super::{DATA_HEADER_LEN, FRAME_ALIGNMENT, Malformed, kind};
use crate::{SessionId, StreamId, TermId, Time};

/// The header of a DATA or PAD frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct DataHeader {
    pub(crate) frame_len: u32,
    pub(crate) version: u8,
    pub(crate) flags: u8,
    pub(crate) kind: u16,
    pub(crate) term_offset: u32,
    pub(crate) session: i32,
    pub(crate) stream: i32,
    pub(crate) term_id: i32,
    /// ndwire puts a message's number in its last frame, and its length in the first of several.
    pub(crate) reserved: u64,
}

impl DataHeader {
    pub(crate) const BEGIN: u8 = 0x80;
    pub(crate) const END: u8 = 0x40;
    pub(crate) const WHOLE: u8 = Self::BEGIN | Self::END;
    const END_OF_STREAM: u8 = 0x20;
    const REVOKED: u8 = 0x10;

    #[inline]
    pub(crate) fn read(bytes: &[u8]) -> Option<Self> {
        bytes.get(..DATA_HEADER_LEN).map(bytemuck::pod_read_unaligned)
    }

    #[inline]
    fn words(self) -> [u64; 4] {
        bytemuck::cast(self)
    }

    /// The stream that the frame belongs to.
    pub fn stream(&self) -> StreamId {
        StreamId(self.stream)
    }

    /// The session that the frame belongs to.
    pub fn session(&self) -> SessionId {
        SessionId(self.session)
    }

    /// Whether the frame is padding, of which only the header travels.
    #[inline]
    pub fn is_pad(&self) -> bool {
        self.kind == kind::PAD
    }

    #[inline]
    pub(crate) fn is_whole(&self) -> bool {
        self.kind == kind::DATA && self.flags & Self::WHOLE == Self::WHOLE
    }

    /// How far the frame moves the stream's position.
    #[inline]
    pub fn span(&self) -> usize {
        (self.frame_len as usize).next_multiple_of(FRAME_ALIGNMENT)
    }
}

/// One frame of a run.
#[derive(Clone, Copy, Debug)]
pub struct DataFrame<'a> {
    /// The header.
    pub header: DataHeader,
    /// The header and the payload; for padding, the header alone.
    pub bytes: &'a [u8],
}

impl<'a> DataFrame<'a> {
    /// Reads the frame at the start of `bytes`, which must say that it is at `term_offset`.
    #[inline]
    pub(crate) fn read(bytes: &'a [u8], term_offset: usize) -> Result<Self, Malformed> {
        let header = DataHeader::read(bytes).ok_or(Malformed::Truncated)?;
        let len = header.frame_len as usize;
        if header.term_offset as usize != term_offset {
            return Err(Malformed::Field("term offset"));
        }
        if len < DATA_HEADER_LEN {
            return Err(Malformed::Field("length"));
        }
        let bytes = match header.kind {
            kind::DATA => bytes.get(..len).ok_or(Malformed::Truncated)?,
            kind::PAD => &bytes[..DATA_HEADER_LEN],
            other => return Err(Malformed::Kind(other)),
        };
        Ok(Self { header, bytes })
    }

    /// The user's bytes.
    #[inline]
    pub fn payload(&self) -> &'a [u8] {
        &self.bytes[DATA_HEADER_LEN..]
    }
}

/// A datagram of adjacent frames from one term.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Data<'a> {
    /// The header of the first frame, which names the stream, session and term of all.
    pub first: DataHeader,
    rest: &'a [u8],
    term_offset: usize,
}

impl<'a> Data<'a> {
    #[inline]
    pub(super) fn read(datagram: &'a [u8]) -> Result<Self, Malformed> {
        let first = DataHeader::read(datagram).ok_or(Malformed::Truncated)?;
        Ok(Self { first, rest: datagram, term_offset: first.term_offset as usize })
    }

    /// The frames that follow `last`, which was just read, as far as they differ from it only by
    /// their payloads, their places and their consecutive numbers. At most `limit` bytes of them.
    #[inline]
    pub(crate) fn alike(&self, last: &DataFrame<'_>, limit: usize) -> Alike<'a> {
        let (span, [kind, mut place, term, mut number]) = (last.header.span(), last.header.words());
        let is_next = |frame: &&[u8]| {
            // The term offset is the low half of its word, and `limit` keeps it within the term.
            (place, number) = (place.wrapping_add(span as u64), number.wrapping_add(1));
            let [a, b, c, d] = DataHeader::read(frame).map_or([0; 4], DataHeader::words);
            (a ^ kind) | (b ^ place) | (c ^ term) | (d ^ number) == 0
        };
        let frames = &self.rest[..self.rest.len().min(limit)];
        let count = frames.chunks_exact(span).take_while(is_next).count();
        Alike { frames: &frames[..count * span], span, len: last.payload().len() }
    }

    /// Goes past that many bytes of whole frames.
    #[inline]
    pub(crate) fn pass(&mut self, len: usize) {
        (self.rest, self.term_offset) = (&self.rest[len..], self.term_offset + len);
    }
}

impl<'a> Iterator for Data<'a> {
    type Item = Result<DataFrame<'a>, Malformed>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.rest.is_empty() {
            return None;
        }
        let frame = DataFrame::read(self.rest, self.term_offset);
        let span = frame.map_or(self.rest.len(), |frame| frame.header.span());
        self.rest = self.rest.get(span..).unwrap_or_default();
        self.term_offset += span;
        Some(frame)
    }
}

/// Messages of one length, each in one frame, that follow each other in a datagram.
#[derive(Clone, Copy, Debug)]
pub struct Alike<'a> {
    frames: &'a [u8],
    span: usize,
    len: usize,
}

impl<'a> Alike<'a> {
    /// The length of each.
    #[inline]
    pub fn message_len(self) -> usize {
        self.len
    }

    /// The messages.
    #[inline]
    pub fn messages(self) -> impl ExactSizeIterator<Item = &'a [u8]> {
        self.frames.chunks_exact(self.span).map(move |it| &it[DATA_HEADER_LEN..][..self.len])
    }
}

/// How a publisher ends its stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamEnd {
    /// In order: what was sent can still be repaired.
    Finished,
    /// At once: nothing more will come.
    Revoked,
}

/// Tells how far the sender has got when it has no data to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are those of the wire format")]
pub struct Heartbeat {
    pub stream: StreamId,
    pub session: SessionId,
    pub term_id: TermId,
    pub term_offset: u32,
    pub end: Option<StreamEnd>,
    /// When ndwire sent it. An ndwire receiver echoes this.
    pub stamp: Time,
}

impl Heartbeat {
    pub(super) fn read(datagram: &[u8]) -> Result<Self, Malformed> {
        let header = DataHeader::read(datagram).ok_or(Malformed::Truncated)?;
        let revoked = header.flags & DataHeader::REVOKED != 0;
        Ok(Self {
            stream: header.stream(),
            session: header.session(),
            term_id: TermId(header.term_id),
            term_offset: header.term_offset,
            stamp: Time(header.reserved),
            end: (header.flags & DataHeader::END_OF_STREAM != 0).then_some(if revoked {
                StreamEnd::Revoked
            } else {
                StreamEnd::Finished
            }),
        })
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        let end_flags = match self.end {
            None => 0,
            Some(StreamEnd::Finished) => DataHeader::END_OF_STREAM,
            Some(StreamEnd::Revoked) => DataHeader::END_OF_STREAM | DataHeader::REVOKED,
        };
        out.extend_from_slice(bytemuck::bytes_of(&DataHeader {
            flags: DataHeader::WHOLE | end_flags,
            kind: kind::DATA,
            term_offset: self.term_offset,
            session: self.session.0,
            stream: self.stream.0,
            term_id: self.term_id.0,
            reserved: self.stamp.0,
            ..DataHeader::zeroed()
        }));
    }
}
