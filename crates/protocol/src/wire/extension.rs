//! The blocks that ndwire appends to SETUP and SM, beyond the frame length, where stock Aeron
//! never reads. A peer that sends one can take messages that span terms.

use super::fields::{Fields, put};
use crate::{Position, StreamId, Time};

/// A block only ever grows at its end. An incompatible one would get another magic number.
const MAGIC: [u8; 4] = *b"NDW1";
const LATEST: u32 = 1;

fn open(bytes: &[u8]) -> Option<Fields<'_>> {
    bytes.strip_prefix(&MAGIC).map(Fields)
}

/// What an ndwire sender adds to SETUP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SetupExtension {
    /// The size of the sender's log, which bounds the bytes in flight.
    pub log_len: u32,
    /// The oldest position that the sender can still repair.
    pub oldest: Position,
    /// Goes up each time that the session starts anew towards an address.
    pub epoch: u32,
    /// Whether the stream carries only the newest messages, for one `latest` receiver.
    pub is_latest: bool,
    /// The sender's MTU, if it gave up on the receiver because the path drops datagrams that long.
    pub dropped_mtu: Option<u16>,
    /// The answer to the last goodbye, if there has been one.
    pub departure: Option<Departure>,
}

/// What a sender has counted for a receiver that said goodbye.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Departure {
    /// The receiver.
    pub receiver_id: u64,
    /// The messages that were sent and had not reached it.
    pub undelivered_count: u64,
}

impl SetupExtension {
    pub(super) fn read(bytes: &[u8]) -> Option<Self> {
        let mut fields = open(bytes)?;
        let (log_len, oldest) = (fields.take().ok()?, Position(fields.take().ok()?));
        let (epoch, [flags, dropped_mtu]): (u32, [u16; 2]) =
            (fields.take().ok()?, fields.take().ok()?);
        let (is_latest, dropped_mtu) =
            (u32::from(flags) & LATEST != 0, Some(dropped_mtu).filter(|&mtu| mtu > 0));
        let departure = fields.take().ok().map(|[receiver_id, undelivered_count]: [u64; 2]| {
            Departure { receiver_id, undelivered_count }
        });
        Some(Self { log_len, oldest, epoch, is_latest, dropped_mtu, departure })
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        put!(out; MAGIC, self.log_len, self.oldest.0, self.epoch);
        put!(out; u16::from(self.is_latest) * LATEST as u16, self.dropped_mtu.unwrap_or(0));
        if let Some(Departure { receiver_id, undelivered_count }) = self.departure {
            put!(out; receiver_id, undelivered_count);
        }
    }
}

/// What an ndwire receiver adds to SM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StatusExtension {
    /// Where this receiver joined the stream. Its SMs acknowledge nothing before that.
    pub joined_at: Position,
    /// The longest message that it takes.
    pub max_message_len: u64,
    /// The stamp of the heartbeat that this answers, or zero.
    pub echo: Time,
    /// The bytes that have arrived beyond the SM's position, and so are no longer in flight.
    pub held_len: u32,
    /// The stream that it wants, which the SM that joins a fan-out does not name.
    pub stream: StreamId,
    /// Whether it wants only the newest message.
    pub is_latest: bool,
    /// The messages below the SM's position that its program has not taken. It is 0 unless the
    /// program acknowledges manually, or this is a goodbye.
    pub pending_count: u64,
}

impl StatusExtension {
    pub(super) fn read(bytes: &[u8]) -> Option<Self> {
        let mut fields = open(bytes)?;
        let [joined_at, max_message_len, echo]: [u64; 3] = fields.take().ok()?;
        let [held_len, stream, flags]: [u32; 3] = fields.take().ok()?;
        let (joined_at, echo, stream) = (Position(joined_at), Time(echo), StreamId(stream as i32));
        Some(Self {
            joined_at,
            max_message_len,
            echo,
            held_len,
            stream,
            is_latest: flags & LATEST != 0,
            pending_count: fields.take().unwrap_or(0),
        })
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        put!(out; MAGIC, self.joined_at.0, self.max_message_len, self.echo.0, self.held_len);
        put!(out; self.stream.0, u32::from(self.is_latest) * LATEST, self.pending_count);
    }
}
