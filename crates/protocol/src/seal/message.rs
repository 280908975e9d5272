//! The datagrams of a keyed socket.

use bytemuck::{Pod, Zeroable};

use super::{Mismatch, TAG_LEN};
use crate::wire::Packet;

pub(super) const HEADER_LEN: usize = size_of::<Header>();
/// What sealing adds to a datagram.
pub const OVERHEAD: usize = HEADER_LEN + TAG_LEN;

/// Stands where Aeron has its version, 0, so neither kind of datagram is taken for the other.
const VERSION: u8 = 0xE1;

pub(super) mod kind {
    pub const SEALED: u8 = 0;
    pub const KNOCK: u8 = 1;
    pub const CHALLENGE: u8 = 2;
    pub const HELLO: u8 = 3;
    pub const WELCOME: u8 = 4;
    pub const OTHER_KEY: u8 = 5;
    pub const NO_KEY: u8 = 6;
    pub const NEEDS_KEY: u8 = 7;
    pub const OTHER_USER: u8 = 8;
}

/// Names a connection and the handshake that makes it. The end that knocks picks it at random.
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct ConnectionId(pub u32);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    pub id: ConnectionId,
    version: u8,
    pub kind: u8,
    /// Which of a direction's keys has sealed it. In a CHALLENGE, 1 for a detour.
    pub generation: u16,
    /// The send counter of a sealed datagram, or when a handshake's cookie was made.
    pub number: u64,
}

impl Header {
    #[inline]
    pub fn new(kind: u8, id: ConnectionId, number: u64) -> Self {
        Self { id, version: VERSION, kind, generation: 0, number }
    }

    /// The header and the rest, unless the datagram is of another protocol.
    #[inline]
    pub fn read(datagram: &[u8]) -> Option<(Self, &[u8])> {
        let (header, rest) = datagram.split_first_chunk::<HEADER_LEN>()?;
        let header: Self = bytemuck::cast(*header);
        (header.version == VERSION).then_some((header, rest))
    }

    #[inline]
    pub fn to_bytes(self) -> [u8; HEADER_LEN] {
        bytemuck::cast(self)
    }

    /// What it says of its sender, if it is a hint. Anyone can forge one.
    pub fn hint(self) -> Option<Mismatch> {
        match self.kind {
            kind::OTHER_KEY => Some(Mismatch::OtherKey),
            kind::NO_KEY => Some(Mismatch::NoKey),
            kind::NEEDS_KEY => Some(Mismatch::NeedsKey),
            _ => None,
        }
    }
}

/// Whether a plaintext end has sent it to open or keep up a stream, and it is no shorter than a hint.
pub(super) fn is_plaintext_control(datagram: &[u8]) -> bool {
    datagram.len() >= HEADER_LEN && matches!(Packet::parse(datagram), Ok(Packet::Control(_)))
}

/// What a datagram from a keyed socket means to one without a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unkeyed {
    /// Its sender wants a handshake, and is owed this answer.
    Asked([u8; HEADER_LEN]),
    /// Its sender says why it takes no plaintext from this socket.
    Refused(Mismatch),
}

impl Unkeyed {
    /// Reads a datagram that is not Aeron's.
    pub fn read(datagram: &[u8]) -> Option<Self> {
        let (header, _) = Header::read(datagram)?;
        match header.kind {
            kind::KNOCK => Some(Self::Asked(Header::new(kind::NO_KEY, header.id, 0).to_bytes())),
            kind::NEEDS_KEY => Some(Self::Refused(Mismatch::NeedsKey)),
            kind::OTHER_USER => Some(Self::Refused(Mismatch::OtherUser)),
            _ => None,
        }
    }

    /// The hint that reads as [`Mismatch::OtherUser`].
    pub fn encode_other_user_hint() -> [u8; HEADER_LEN] {
        Header::new(kind::OTHER_USER, ConnectionId::default(), 0).to_bytes()
    }
}
