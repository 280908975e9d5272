//! What each stream has done so far, for its own process and for `ndwire stat`.
//!
//! A handle counts its messages in a `meter`. All else is read from the engine or from shared
//! memory, by a probe, when someone asks. The `registry` lists a process's meters, and the
//! `reporter` tells other processes of them.

mod meter;
mod registry;
mod reporter;

pub(crate) use meter::{Meter, Probe, Tally};
pub(crate) use registry::Registered;
pub use reporter::ProcessStats;
use serde::{Deserialize, Serialize};

/// Which end of a stream a handle is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StreamEnd {
    /// It sends.
    #[default]
    Publication,
    /// It receives.
    Subscription,
}

/// The counters of one publication or subscription. Those that do not apply to it are zero.
///
/// ```
/// # use ndwire_transport::{Publication, Subscription};
/// # let timeout = std::time::Duration::from_secs(5);
/// # let mut subscription = Subscription::open("udp://127.0.0.1:0", 1)?;
/// # let mut publication = Publication::open(&subscription.channel().to_string(), 1)?;
/// publication.send(b"hello", timeout)?;
/// publication.flush(timeout)?;
/// let stats = publication.stats();
/// assert_eq!((stats.messages, stats.bytes, stats.peers[0].behind_bytes), (1, 5, 0));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct StreamStats {
    /// Which end it is.
    pub end: StreamEnd,
    /// Its channel.
    pub channel: String,
    /// Its stream id.
    pub stream: i32,
    /// Messages that the user has sent or received.
    pub messages: u64,
    /// Their bytes, without headers.
    pub bytes: u64,
    /// Messages in a second, over the last one to two.
    pub messages_per_s: f64,
    /// Bytes in a second, over the same time.
    pub bytes_per_s: f64,
    /// Messages that were refused, or had to wait, until a subscriber made room.
    pub back_pressured: u64,
    /// Messages that a subscription has skipped, as a `latest` one does.
    pub skipped: u64,
    /// NAKs that a subscription has sent, or a publication has received.
    pub naks: u64,
    /// Bytes that a publication has sent over UDP for the first time, with headers.
    pub sent_bytes: u64,
    /// Bytes that it has sent again.
    pub repaired_bytes: u64,
    /// Bytes that were lost and, as the subscription asked, not repaired.
    pub unrepaired_bytes: u64,
    /// How often a publication took a loss for congestion, and slowed down.
    pub slowdowns: u64,
    /// Sealed connections that its socket has made.
    pub handshakes: u64,
    /// What it has thrown away, by cause.
    pub drops: Drops,
    /// The other ends that are connected.
    pub peers: Vec<PeerStats>,
    /// The stream that a peer last sent or asked for in vain on this socket.
    pub other_stream: Option<i32>,
    /// The socket's last error, or why it last turned a peer away.
    pub socket_error: Option<String>,
}

impl StreamStats {
    /// Those of every stream that this process has open, oldest first.
    pub fn of_process() -> Vec<Self> {
        registry::map(Meter::read)
    }
}

/// Datagrams and frames that were thrown away. None of them costs a message.
///
/// Those from `other_stream` on are counted for the socket, which streams may share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Drops {
    /// It had arrived before.
    pub duplicate: u64,
    /// It lay beyond the window.
    pub overrun: u64,
    /// It broke the wire format, or named a place outside the stream.
    pub malformed: u64,
    /// Its session was unknown or over.
    pub stray: u64,
    /// It came from one peer too many.
    pub too_many_peers: u64,
    /// It was for a stream that is not open here.
    pub other_stream: u64,
    /// It was not of this protocol, or was sealed and this end has no key.
    pub foreign: u64,
    /// This end has a key, and it was not sealed; or it has none, and the sender on loopback was
    /// another user or had closed its socket.
    pub unsealed: u64,
    /// No key opens it: it was forged or altered, or its connection is forgotten.
    pub forged: u64,
    /// It was sealed and had arrived before, or came too late to tell.
    pub replayed: u64,
}

/// A stream between this end and one other.
///
/// Positions count the bytes of the publisher's log, with headers and padding. In shared memory a
/// message of over 16 KiB lies beside the log, and counts only its header.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PeerStats {
    /// Where the other end is: `HOST:PORT`, or `process ID`.
    pub address: String,
    /// How far the subscriber has got.
    pub position: u64,
    /// How far the publisher is known to be past that.
    pub behind_bytes: u64,
    /// The most that may be on its way.
    pub window_bytes: u64,
    /// The round trip, if it has been measured.
    pub round_trip_us: Option<f64>,
    /// Whether the subscriber takes only the newest message.
    pub is_latest: bool,
}

impl From<ndwire_protocol::PeerState> for PeerStats {
    fn from(peer: ndwire_protocol::PeerState) -> Self {
        Self {
            address: peer.address.to_string(),
            position: peer.position.0,
            behind_bytes: peer.head.0.saturating_sub(peer.position.0),
            window_bytes: peer.window as u64,
            round_trip_us: peer.round_trip.map(|span| span.as_nanos() as f64 / 1e3),
            is_latest: peer.is_latest,
        }
    }
}
