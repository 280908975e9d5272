//! Aeron's UDP frames, and the extension blocks that ndwire appends to two of them.

mod control;
mod data;
mod extension;
mod fields;

pub use control::{Control, Nak, Reject, Rttm, Setup, Status};
pub use data::{Alike, Data, DataFrame, DataHeader, Heartbeat, StreamEnd};
pub use extension::{Departure, SetupExtension, StatusExtension};
use thiserror::Error;

use crate::{SessionId, StreamId};

/// Every frame of a stream starts at a multiple of this.
pub const FRAME_ALIGNMENT: usize = 32;
/// The length of a DATA or PAD header.
pub const DATA_HEADER_LEN: usize = 32;
/// The smallest MTU that the protocol allows.
pub const MIN_MTU: usize = 64;
/// The largest MTU that the protocol allows.
pub const MAX_MTU: usize = 65_504;

pub(crate) mod kind {
    pub const PAD: u16 = 0;
    pub const DATA: u16 = 1;
    pub const NAK: u16 = 2;
    pub const STATUS: u16 = 3;
    pub const ERROR: u16 = 4;
    pub const SETUP: u16 = 5;
    pub const RTTM: u16 = 6;
}

/// Whether `mtu` is one that the protocol allows.
pub fn is_valid_mtu(mtu: usize) -> bool {
    (MIN_MTU..=MAX_MTU).contains(&mtu) && mtu.is_multiple_of(FRAME_ALIGNMENT)
}

/// A datagram that breaks the wire format.
#[derive(Clone, Copy, Debug, Error, PartialEq, Eq)]
pub enum Malformed {
    /// It ends inside a frame.
    #[error("the datagram is cut short")]
    Truncated,
    /// Its version is not 0.
    #[error("the frame has the unknown version {0}")]
    Version(u8),
    /// Its type is not one that ndwire reads.
    #[error("the frame has the unknown type {0}")]
    Kind(u16),
    /// A field is out of its range.
    #[error("the frame's {0} is out of range")]
    Field(&'static str),
}

/// One received datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet<'a> {
    /// A run of DATA and PAD frames.
    Data(Data<'a>),
    /// Any other frame.
    Control(Control<'a>),
}

impl<'a> Packet<'a> {
    /// Reads a datagram. Frames after the first of a run are checked as they are read.
    #[inline]
    pub fn parse(datagram: &'a [u8]) -> Result<Self, Malformed> {
        let &[a, b, c, d, version, flags, low, high] =
            datagram.first_chunk().ok_or(Malformed::Truncated)?;
        if version != 0 {
            return Err(Malformed::Version(version));
        }
        let frame_len = u32::from_le_bytes([a, b, c, d]) as usize;
        match u16::from_le_bytes([low, high]) {
            kind::DATA if frame_len == 0 => {
                Ok(Self::Control(Control::Heartbeat(Heartbeat::read(datagram)?)))
            }
            kind::DATA | kind::PAD => Data::read(datagram).map(Self::Data),
            other => {
                let (frame, rest) =
                    datagram.split_at_checked(frame_len).ok_or(Malformed::Truncated)?;
                Control::read(other, flags, frame, rest).map(Self::Control)
            }
        }
    }

    /// The stream and session that the packet is about.
    #[inline]
    pub fn ids(&self) -> (StreamId, SessionId) {
        match self {
            Self::Data(data) => (data.first.stream(), data.first.session()),
            Self::Control(control) => control.ids(),
        }
    }

    /// Whether the packet is for a sender rather than a receiver.
    #[inline]
    pub fn is_for_sender(&self) -> bool {
        match self {
            Self::Control(Control::Status(_) | Control::Nak(_) | Control::Reject(_)) => true,
            Self::Control(Control::Rttm(rttm)) => rttm.is_request,
            Self::Control(Control::Setup(_) | Control::Heartbeat(_)) | Self::Data(_) => false,
        }
    }
}
