//! What happens to the peers of a stream.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use thiserror::Error;

use crate::seal::Mismatch;
use crate::{SessionId, StreamId};

/// Where a peer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    /// At a UDP socket.
    Socket(SocketAddr),
    /// In the process of this host that has this id.
    Process(u32),
}

impl Address {
    /// The socket, if the peer is at one.
    pub fn socket(self) -> Option<SocketAddr> {
        if let Self::Socket(address) = self { Some(address) } else { None }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Socket(SocketAddr::V6(address))
                if let Some(ip) = address.ip().to_ipv4_mapped() =>
            {
                SocketAddr::from((ip, address.port())).fmt(f)
            }
            Self::Socket(address) => address.fmt(f),
            Self::Process(id) => write!(f, "process {id}"),
        }
    }
}

/// The other end of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    /// Where it is.
    pub address: Address,
    /// The stream.
    pub stream: StreamId,
    /// The publisher's session.
    pub session: SessionId,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (stream {})", self.address, self.stream)
    }
}

/// A change among the peers of a stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// The peer that it happened to.
    pub peer: Source,
    /// What happened.
    pub kind: EventKind,
}

/// What happened to a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// It is connected.
    Arrived,
    /// It said goodbye, and every message got through.
    Left,
    /// It is gone, and messages may be missing.
    Lost(LossCause),
}

/// Why a peer was lost.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[non_exhaustive]
pub enum LossCause {
    /// Nothing was heard for this long.
    #[error("it was silent for {0:.1?}")]
    Silent(Duration),
    /// The subscriber closed with messages that its program had not taken: they were unread, not
    /// acknowledged, or still on their way.
    #[error("it closed before it had taken {message_count} of the messages that were sent")]
    NotTaken {
        /// How many.
        message_count: u64,
    },
    /// The subscriber closed in the middle of a message, or is stock Aeron and had not acknowledged
    /// every message.
    #[error("it closed before it had received every message")]
    LeftEarly,
    /// The subscriber's address now answers as a new subscriber.
    #[error("it restarted, or gave up on this publisher and joined again")]
    Rejoined,
    /// The publisher no longer holds data that this subscriber lacks.
    #[error("it gave up on this subscriber and dropped data that had not arrived")]
    Evicted,
    /// Flow control did not wait for the subscriber, and the log moved on.
    #[error("it fell too far behind the other subscribers")]
    FellBehind,
    /// The path drops long datagrams and says nothing.
    #[error(
        "short datagrams get through, but those of up to {mtu} bytes do not; set a smaller mtu at \
         the sending end"
    )]
    NarrowPath {
        /// The longest datagram that was sent.
        mtu: usize,
    },
    /// The peer's process has gone without a goodbye.
    #[error("its process ended without closing the stream")]
    Died,
    /// The publisher ended the stream without waiting for acknowledgement.
    #[error("it closed before all of its messages had arrived")]
    Aborted,
    /// The stream cannot be taken, for the reason given.
    #[error("the stream was refused: {0}")]
    Refused(String),
    /// The two ends do not agree on the key, or have none and belong to different users. The peer
    /// never connected, and nothing is missing.
    #[error(transparent)]
    Key(Mismatch),
    /// The handshake failed for the reason given, so the peer never connected and nothing is missing.
    #[error("{0}")]
    Handshake(String),
}

impl LossCause {
    fn is_connection_failure(&self) -> bool {
        matches!(self, Self::Key(_) | Self::Handshake(_))
    }
}

/// A lost peer, as an error.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
pub struct Loss {
    /// The peer.
    pub peer: Source,
    /// Why it was lost.
    pub cause: LossCause,
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { peer, cause } = self;
        match cause.is_connection_failure() {
            true => write!(f, "cannot connect to {}: {cause}", peer.address),
            false => write!(f, "lost the peer at {peer}, so messages may be missing: {cause}"),
        }
    }
}

impl Event {
    /// How the peer's key differs, if that has kept it from connecting.
    pub fn mismatch(&self) -> Option<Mismatch> {
        if let EventKind::Lost(LossCause::Key(mismatch)) = self.kind {
            Some(mismatch)
        } else {
            None
        }
    }

    /// Whether the peer never connected, so that no message is missing.
    pub fn is_connection_failure(&self) -> bool {
        matches!(&self.kind, EventKind::Lost(cause) if cause.is_connection_failure())
    }

    /// Whether messages may be missing.
    pub fn is_loss(&self) -> bool {
        matches!(self.kind, EventKind::Lost(_))
    }

    /// An error if this event is a loss.
    pub fn into_result(self) -> Result<(), Loss> {
        match self.kind {
            EventKind::Lost(cause) => Err(Loss { peer: self.peer, cause }),
            EventKind::Arrived | EventKind::Left => Ok(()),
        }
    }
}
