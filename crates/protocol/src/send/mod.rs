//! The sending side: messages into a log, and the log into datagrams.

mod appender;
mod congestion;
mod destination;
mod framing;
mod latest;
mod log;
mod peers;
mod publisher;
mod repairs;
mod scanner;
mod sender;

use std::net::SocketAddr;
use std::time::Duration;

pub use appender::{Appender, LogFull};
pub use framing::Shortcut;
pub use log::{LocalLog, LogReader, LogWriter};
pub use publisher::Publisher;
pub use scanner::Run;

use crate::wire::Control;
use crate::{SessionId, StreamId, Terms};

/// What is fixed for the life of one publisher's stream.
#[derive(Clone, Copy, Debug)]
pub struct Session {
    /// The stream.
    pub stream: StreamId,
    /// The publisher, picked at random.
    pub id: SessionId,
    /// The terms.
    pub terms: Terms,
    /// The longest datagram: a valid MTU of at least 128, and at most a quarter of the log and
    /// of a term.
    pub mtu: usize,
    /// What is added to each datagram on its way to the socket: 0, or the overhead of sealing.
    pub overhead: usize,
    /// The size of the log, a power of two. It need not be that of a term.
    pub log_len: usize,
}

impl Session {
    /// No frame crosses a multiple of this, so each lies within one term and one lap of the log.
    #[inline]
    fn lap_len(&self) -> usize {
        self.log_len.min(self.terms.term_len())
    }

    /// The most bytes in a [`Run`] that still fits one packet when its overhead is added.
    #[inline]
    fn run_len(&self) -> usize {
        (Run::MAX_LEN - Run::MAX_DATAGRAMS * self.overhead).max(self.mtu)
    }

    /// The most bytes of full datagrams that one [`Run`] holds.
    pub fn batch_len(&self) -> usize {
        (self.run_len() / self.mtu).min(Run::MAX_DATAGRAMS) * self.mtu
    }

    /// The longest message that is sure to fit in the empty log, with its headers.
    pub fn max_append_len(&self) -> usize {
        self.log_len / 2
    }
}

/// Which subscribers a publisher waits for. Any other that falls a quarter of the log behind
/// loses messages, and both ends are told.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FlowControl {
    /// All of them, so nothing is lost.
    #[default]
    Min,
    /// The fastest.
    Max,
    /// Those with this group tag, or the fastest while there are none.
    Tagged(i64),
}

/// What is fixed for the life of a [`Publisher`].
#[derive(Clone, Copy, Debug)]
pub struct PublisherConfig {
    /// The stream.
    pub session: Session,
    /// How long a subscriber may be silent before it counts as lost.
    pub peer_timeout: Duration,
    /// Which subscribers it waits for.
    pub flow_control: FlowControl,
    /// The stream counts as connected only with this many of those.
    pub min_group_size: usize,
    /// Whether whoever asks becomes a destination.
    pub takes_joins: bool,
    /// The most subscribers at one time.
    pub max_subscribers: usize,
}

/// What every connected subscriber takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerLimits {
    /// Whether all are ndwire rather than stock Aeron.
    pub extended: bool,
    /// The longest message.
    pub max_message_len: usize,
    /// A stock receiver acknowledges only when it has consumed more than this since the last time.
    pub acknowledgement_step: usize,
}

impl PeerLimits {
    /// What both take.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        let max_message_len = self.max_message_len.min(other.max_message_len);
        let acknowledgement_step = self.acknowledgement_step.max(other.acknowledgement_step);
        Self { extended: self.extended && other.extended, max_message_len, acknowledgement_step }
    }
}

/// The subscribers of a publisher.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Audience {
    /// How many are connected.
    pub count: usize,
    /// What they take, if there are enough of them to send.
    pub limits: Option<PeerLimits>,
}

/// What a publisher has done so far, to all its destinations together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SenderCounters {
    /// Bytes sent for the first time, with headers.
    pub sent_bytes: u64,
    /// Bytes sent again.
    pub repaired_bytes: u64,
    /// Bytes that subscribers have acknowledged.
    pub acknowledged_bytes: u64,
    /// Messages that subscribers have acknowledged manually, some time after their arrival. It
    /// shows progress, and does not count them all.
    pub late_acknowledgements: u64,
    /// NAKs received.
    pub naks: u64,
    /// How often a loss was taken for congestion, and the sender slowed down.
    pub slowdowns: u64,
    /// Status messages and NAKs that named a place outside the stream.
    pub invalid_frames: u64,
    /// Subscribers ignored because there were too many.
    pub refused_subscribers: u64,
}

/// Where a publisher's datagrams go.
pub trait Network {
    /// Sends runs from the first on, and returns how many there was room for.
    fn send_runs(&mut self, to: SocketAddr, runs: &[Run<'_>]) -> usize;

    /// Sends a frame that is repeated if it does not get through.
    fn send_control(&mut self, to: SocketAddr, frame: Control<'_>);
}
