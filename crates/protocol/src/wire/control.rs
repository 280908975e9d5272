//! The frames that carry no stream data.
#![allow(missing_docs, reason = "the fields are those of the wire format")]

use super::fields::{Fields, put};
use super::{Heartbeat, Malformed, SetupExtension, StatusExtension, is_valid_mtu, kind};
use crate::{SessionId, StreamId, TermId, Terms, Time};

/// Any frame but DATA and PAD. Each travels in a datagram of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control<'a> {
    Setup(Setup),
    Heartbeat(Heartbeat),
    Status(Status),
    Nak(Nak),
    Rttm(Rttm),
    Reject(Reject<'a>),
}

/// SETUP: a sender describes its stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setup {
    pub stream: StreamId,
    pub session: SessionId,
    pub terms: Terms,
    pub term_id: TermId,
    pub term_offset: u32,
    pub mtu: usize,
    /// The stream goes to a multicast group.
    pub is_group: bool,
    pub extension: Option<SetupExtension>,
}

/// SM: a receiver tells how far it has got, and how much more it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub stream: StreamId,
    pub session: SessionId,
    pub term_id: TermId,
    pub term_offset: u32,
    pub window: u32,
    pub receiver_id: u64,
    pub group_tag: Option<i64>,
    /// The receiver does not know this session. The position and window mean nothing.
    pub wants_setup: bool,
    /// The receiver is finished with the stream.
    pub is_goodbye: bool,
    pub extension: Option<StatusExtension>,
}

/// NAK: a receiver asks for a range again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nak {
    pub stream: StreamId,
    pub session: SessionId,
    pub term_id: TermId,
    pub term_offset: u32,
    pub len: u32,
}

/// RTTM: a receiver measures the round trip.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rttm {
    pub stream: StreamId,
    pub session: SessionId,
    pub asked_at: Time,
    pub receiver_id: u64,
    pub is_request: bool,
}

/// ERR: a receiver refuses a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reject<'a> {
    pub stream: StreamId,
    pub session: SessionId,
    pub receiver_id: u64,
    pub reason: &'a [u8],
}

const COMMON_HEADER_LEN: usize = 8;
const WANTS_SETUP: u8 = 0x80;
const GOODBYE: u8 = 0x40;
const GROUP: u8 = 0x40;
const RTTM_REQUEST: u8 = 0x80;
const IMAGE_REJECTED: i32 = 13;
const MAX_REASON_LEN: usize = 1023;

impl<'a> Control<'a> {
    /// `trailer` is what follows the frame in its datagram.
    pub(super) fn read(
        kind: u16,
        flags: u8,
        frame: &'a [u8],
        trailer: &[u8],
    ) -> Result<Self, Malformed> {
        let mut fields = Fields(frame);
        fields.bytes(COMMON_HEADER_LEN)?;
        Ok(match kind {
            kind::SETUP => Self::Setup(Setup::read(fields, flags, trailer)?),
            kind::STATUS => Self::Status(Status {
                session: SessionId(fields.take()?),
                stream: StreamId(fields.take()?),
                term_id: TermId(fields.take()?),
                term_offset: fields.take()?,
                window: fields.take()?,
                receiver_id: fields.take()?,
                group_tag: fields.take().ok().filter(|_| fields.0.is_empty()),
                wants_setup: flags & WANTS_SETUP != 0,
                is_goodbye: flags & GOODBYE != 0,
                extension: StatusExtension::read(trailer),
            }),
            kind::NAK => Self::Nak(Nak {
                session: SessionId(fields.take()?),
                stream: StreamId(fields.take()?),
                term_id: TermId(fields.take()?),
                term_offset: fields.take()?,
                len: fields.take()?,
            }),
            kind::RTTM => Self::Rttm(Rttm::read(fields, flags)?),
            kind::ERROR => Self::Reject(Reject::read(fields)?),
            _ => return Err(Malformed::Kind(kind)),
        })
    }

    /// Appends the frame's datagram to `out`.
    pub fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::Heartbeat(heartbeat) => heartbeat.write(out),
            Self::Setup(setup) => setup.write(out),
            Self::Status(status) => status.write(out),
            Self::Nak(nak) => {
                put_header(out, 28, 0, kind::NAK);
                put!(out; nak.session.0, nak.stream.0, nak.term_id.0, nak.term_offset, nak.len);
            }
            Self::Rttm(rttm) => {
                put_header(out, 40, flag(rttm.is_request, RTTM_REQUEST), kind::RTTM);
                put!(out; rttm.session.0, rttm.stream.0, rttm.asked_at.0, 0u64, rttm.receiver_id);
            }
            Self::Reject(reject) => {
                let reason = &reject.reason[..reject.reason.len().min(MAX_REASON_LEN)];
                put_header(out, 40 + reason.len(), 0, kind::ERROR);
                put!(out; reject.session.0, reject.stream.0, reject.receiver_id, 0u64);
                put!(out; IMAGE_REJECTED, reason.len() as u32);
                out.extend_from_slice(reason);
            }
        }
    }

    pub(crate) fn ids(&self) -> (StreamId, SessionId) {
        match *self {
            Self::Setup(Setup { stream, session, .. })
            | Self::Heartbeat(Heartbeat { stream, session, .. })
            | Self::Status(Status { stream, session, .. })
            | Self::Nak(Nak { stream, session, .. })
            | Self::Rttm(Rttm { stream, session, .. })
            | Self::Reject(Reject { stream, session, .. }) => (stream, session),
        }
    }
}

impl Setup {
    fn read(mut fields: Fields<'_>, flags: u8, trailer: &[u8]) -> Result<Self, Malformed> {
        let [term_offset, session, stream, initial_id, term_id, term_len, mtu, _ttl]: [i32; 8] =
            fields.take()?;
        if !is_valid_mtu(mtu as usize) {
            return Err(Malformed::Field("MTU"));
        }
        Ok(Self {
            stream: StreamId(stream),
            session: SessionId(session),
            terms: Terms::new(TermId(initial_id), term_len as usize)
                .ok_or(Malformed::Field("term length"))?,
            term_id: TermId(term_id),
            term_offset: term_offset as u32,
            mtu: mtu as usize,
            is_group: flags & GROUP != 0,
            extension: SetupExtension::read(trailer),
        })
    }

    fn write(&self, out: &mut Vec<u8>) {
        put_header(out, 40, flag(self.is_group, GROUP), kind::SETUP);
        put!(out; self.term_offset, self.session.0, self.stream.0, self.terms.initial_id().0);
        put!(out; self.term_id.0, self.terms.term_len() as u32, self.mtu as u32, 0u32);
        self.extension.inspect(|extension| extension.write(out));
    }
}

impl Status {
    /// Whether the receiver wants only the newest message.
    pub fn is_latest(&self) -> bool {
        self.extension.is_some_and(|block| block.is_latest)
    }

    /// See [`StatusExtension::pending_count`].
    pub fn pending_count(&self) -> u64 {
        self.extension.map_or(0, |block| block.pending_count)
    }

    fn write(&self, out: &mut Vec<u8>) {
        let flags = flag(self.wants_setup, WANTS_SETUP) | flag(self.is_goodbye, GOODBYE);
        put_header(out, if self.group_tag.is_some() { 44 } else { 36 }, flags, kind::STATUS);
        put!(out; self.session.0, self.stream.0, self.term_id.0, self.term_offset);
        put!(out; self.window, self.receiver_id);
        out.extend(self.group_tag.into_iter().flat_map(i64::to_le_bytes));
        self.extension.inspect(|extension| extension.write(out));
    }
}

impl Rttm {
    fn read(mut fields: Fields<'_>, flags: u8) -> Result<Self, Malformed> {
        let [session, stream]: [i32; 2] = fields.take()?;
        let [asked_at, _held_ns, receiver_id]: [u64; 3] = fields.take()?;
        Ok(Self {
            stream: StreamId(stream),
            session: SessionId(session),
            asked_at: Time(asked_at),
            receiver_id,
            is_request: flags & RTTM_REQUEST != 0,
        })
    }
}

impl<'a> Reject<'a> {
    fn read(mut fields: Fields<'a>) -> Result<Self, Malformed> {
        let [session, stream]: [i32; 2] = fields.take()?;
        let [receiver_id, _group_tag]: [u64; 2] = fields.take()?;
        let [_code, reason_len]: [u32; 2] = fields.take()?;
        let reason = fields.bytes((reason_len as usize).min(MAX_REASON_LEN))?;
        Ok(Self { stream: StreamId(stream), session: SessionId(session), receiver_id, reason })
    }
}

fn put_header(out: &mut Vec<u8>, frame_len: usize, flags: u8, kind: u16) {
    put!(out; frame_len as u32, 0u8, flags, kind);
}

fn flag(set: bool, bit: u8) -> u8 {
    if set { bit } else { 0 }
}
