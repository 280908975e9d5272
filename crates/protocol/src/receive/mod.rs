//! The receiving side: datagrams into order, and frames into messages.

mod assembler;
mod challenges;
mod ended;
mod gaps;
mod image;
mod receiver;
mod reorder;
mod rtt;
mod shares;

use std::time::Duration;

pub use assembler::Sink;
pub use receiver::Receiver;
pub use shares::Shares;

use crate::wire::{Status, StatusExtension};
use crate::{Position, SessionId, StreamId, TermId, Time};

/// What is fixed for the life of a [`Receiver`].
#[derive(Clone, Copy, Debug)]
pub struct ReceiverConfig {
    /// The stream to receive.
    pub stream: StreamId,
    /// Tells this receiver from others, and from earlier ones at its address. Random, and not 0.
    pub id: u64,
    /// The most bytes that one publisher may have in flight.
    pub max_window: usize,
    /// The longest message to take.
    pub max_message_len: usize,
    /// The most publishers at one time.
    pub max_sessions: usize,
    /// How long a publisher may be silent before it counts as lost.
    pub peer_timeout: Duration,
    /// Asks publishers for only their newest message.
    pub is_latest: bool,
    /// Whether gaps are repaired. If not, they are skipped.
    pub is_reliable: bool,
    /// Tells a publisher with tagged flow control to wait for this receiver.
    pub group_tag: Option<i64>,
    /// A publisher's flush waits for [`Receiver::acknowledge`], and not only for arrival in the sink.
    pub acknowledges_manually: bool,
    /// If set, a publisher connects only after it has shown that it receives at its source address.
    /// Random and secret.
    pub challenge_seed: Option<u64>,
}

impl ReceiverConfig {
    /// A status message that asks for a SETUP. Every other kind is built on it.
    fn setup_request(&self, stream: StreamId, session: SessionId) -> Status {
        let extension = StatusExtension {
            joined_at: Position(0),
            max_message_len: self.max_message_len as u64,
            echo: Time::ZERO,
            held_len: 0,
            stream: self.stream,
            is_latest: self.is_latest,
            pending_count: 0,
        };
        Status {
            stream,
            session,
            term_id: TermId(0),
            term_offset: 0,
            window: 0,
            receiver_id: self.id,
            group_tag: self.group_tag,
            wants_setup: true,
            is_goodbye: false,
            extension: Some(extension),
        }
    }
}

/// What a receiver has seen so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReceiverCounters {
    /// NAKs sent.
    pub naks: u64,
    /// Bytes of the stream that were lost and, as asked, not repaired.
    pub unrepaired_bytes: u64,
    /// Frames dropped because they had arrived before.
    pub duplicates: u64,
    /// Datagrams dropped because they lay beyond the window.
    pub overruns: u64,
    /// Datagrams dropped because they broke the wire format.
    pub malformed: u64,
    /// Datagrams dropped because their session was unknown or over.
    pub strays: u64,
    /// SETUPs refused because there were too many sessions.
    pub refused_sessions: u64,
}
