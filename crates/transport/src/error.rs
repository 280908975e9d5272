//! One error type for each kind of operation.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::{fmt, io};

use ndwire_protocol::seal::Mismatch;
use ndwire_protocol::{Loss, PeerLimits, StreamId};
use thiserror::Error;

/// A handle that a forked child has from its parent. Only the parent can use it.
#[derive(Clone, Copy, Debug, Error, PartialEq, Eq)]
#[error("this handle was opened before a fork, and is the parent's; open a new one in the child")]
pub struct Inherited;

/// A publication or subscription that cannot be opened.
#[derive(Debug, Error)]
#[allow(missing_docs, reason = "each variant's message explains it and its fields")]
#[non_exhaustive]
pub enum OpenError {
    #[error("{text:?} is not a channel: {reason}")]
    Channel { text: String, reason: String },
    #[error("{text:?} is not an address: {reason}")]
    Address { text: String, reason: &'static str },
    #[error("cannot resolve {name}")]
    Resolve { name: String, source: io::Error },
    #[error(
        "{0} is beyond loopback, where anyone on the network could read and forge messages; \
         use a key, or ask for plaintext"
    )]
    NeedsPlaintext(SocketAddr),
    #[error(
        "a key cannot protect the multicast group {0}; use fanout:// with the key, or give up the \
         key and ask for plaintext"
    )]
    KeyedMulticast(SocketAddr),
    #[error(
        "this process already listens on {0}, and streams that share a port need the same key, or \
         with no key the same plaintext setting"
    )]
    KeyOfPort(SocketAddr),
    #[error(
        "cannot keep other users of this host out of a loopback socket: {0}; use a key, or ask for \
         plaintext"
    )]
    UnknownSocketOwners(&'static str),
    #[error("cannot connect to {peer}: {mismatch}")]
    KeyOfPeer { peer: String, mismatch: Mismatch },
    #[error("{name} is {value}; it must be {rule}")]
    Option { name: &'static str, value: String, rule: String },
    #[error("cannot listen on {address}")]
    Bind { address: SocketAddr, source: io::Error },
    #[error("this process already subscribes to stream {stream} on {address}")]
    AlreadySubscribed { address: SocketAddr, stream: StreamId },
    #[error("cannot join the group {group}; name an interface, or add a route for it")]
    Join { group: SocketAddr, source: io::Error },
    #[error("{0} is not supported")]
    Unsupported(&'static str),
    #[error("{0} is taken already")]
    Taken(String),
    #[error(transparent)]
    NoMemory(#[from] NoMemory),
    #[error("the system refused a resource")]
    System(#[from] io::Error),
    #[error(transparent)]
    Inherited(#[from] Inherited),
}

/// A key file that cannot be read or written. No message holds any part of a key.
#[derive(Debug, Error)]
#[allow(missing_docs, reason = "each variant's message explains it and its fields")]
#[non_exhaustive]
pub enum KeyError {
    #[error("cannot read the key file {path:?}")]
    Read { path: PathBuf, source: io::Error },
    #[error("a key was given in place of the name of its file")]
    NotAPath,
    #[error(
        "{path:?} is not a key file: {reason}; a key is 64 hexadecimal digits, as `ndwire keygen` \
         writes them"
    )]
    Malformed { path: PathBuf, reason: String },
    #[error("{0:?} exists already, and a key never replaces a file")]
    Exists(PathBuf),
    #[error("cannot write the key file {path:?}")]
    Write { path: PathBuf, source: io::Error },
}

/// Shared memory that the host cannot give.
#[derive(Clone, Copy, Debug, Error, PartialEq, Eq)]
#[error("{needed} bytes of shared memory are needed, and {}", match available {
    Some(available) => format!("only {available} are available"),
    None => "the system refuses them".to_owned(),
})]
pub struct NoMemory {
    /// The bytes that were asked for.
    pub needed: usize,
    /// The bytes that were to be had, if that is known.
    pub available: Option<usize>,
}

/// A message that is over a limit.
#[derive(Clone, Copy, Debug, Error, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's message explains it and its fields")]
#[non_exhaustive]
pub enum TooLong {
    #[error("a message of {len} bytes is over the limit of {limit} for an offer; use send")]
    ForOffer { len: usize, limit: usize },
    #[error("a message of {len} bytes is over the subscriber's limit of {limit}")]
    ForSubscriber { len: usize, limit: usize },
    #[error(
        "a message of {len} bytes is over the limit of {limit} for a stock Aeron subscriber \
         (an eighth of the term length, and 16 MiB at most)"
    )]
    ForStockAeron { len: usize, limit: usize },
}

impl TooLong {
    #[inline]
    pub(crate) fn check_peer(len: usize, peer: PeerLimits) -> Result<(), Self> {
        match peer.max_message_len {
            limit if len <= limit => Ok(()),
            limit if peer.extended => Err(Self::ForSubscriber { len, limit }),
            limit => Err(Self::ForStockAeron { len, limit }),
        }
    }
}

/// An offer or claim that was not taken. Nothing of the message is sent.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's message explains it and its fields")]
#[non_exhaustive]
pub enum OfferError {
    #[error("no subscriber is connected")]
    NotConnected,
    #[error("the log is full until a subscriber catches up")]
    BackPressure,
    #[error(transparent)]
    NoMemory(#[from] NoMemory),
    #[error(transparent)]
    TooLong(#[from] TooLong),
    #[error(transparent)]
    Lost(#[from] Box<Loss>),
    #[error(transparent)]
    Inherited(#[from] Inherited),
}

impl OfferError {
    /// Whether the same offer may be taken later, with nothing lost meanwhile.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::NotConnected | Self::BackPressure)
    }
}

/// What a publication was waiting for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stall {
    /// Subscribers to connect.
    Subscribers {
        /// How many it needed.
        wanted: usize,
        /// How many it had.
        connected: usize,
        /// The last error of the socket, if there was one.
        socket_error: Option<String>,
    },
    /// A subscriber to take what it was sent.
    BackPressure,
}

impl fmt::Display for Stall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Subscribers { wanted: 1, socket_error: None, .. } => write!(f, "a subscriber"),
            Self::Subscribers { wanted: 1, socket_error: Some(error), .. } => {
                write!(f, "a subscriber; the network says: {error}")
            }
            Self::Subscribers { wanted, connected, .. } => {
                write!(f, "{wanted} subscribers, with {connected} connected")
            }
            Self::BackPressure => write!(f, "a subscriber to take what it was sent"),
        }
    }
}

/// A send, flush or close that failed. A message that was under way is never delivered.
#[derive(Debug, Error)]
#[allow(missing_docs, reason = "each variant's message explains it and its fields")]
#[non_exhaustive]
pub enum SendError {
    #[error("timed out waiting for {0}")]
    TimedOut(Stall),
    #[error("interrupted")]
    Interrupted,
    #[error(transparent)]
    TooLong(#[from] TooLong),
    #[error(transparent)]
    Lost(#[from] Box<Loss>),
    #[error(transparent)]
    NoMemory(#[from] NoMemory),
    #[error("a message announced as {announced} bytes was given {given}")]
    WrongLength { announced: usize, given: usize },
    #[error("the message could not be written")]
    Writer(#[source] io::Error),
    #[error(transparent)]
    Inherited(#[from] Inherited),
}

impl SendError {
    /// The error of a call that gives up after this refusal.
    pub(crate) fn from_offer(error: OfferError) -> Self {
        match error {
            OfferError::NotConnected => {
                Self::TimedOut(Stall::Subscribers { wanted: 1, connected: 0, socket_error: None })
            }
            OfferError::BackPressure => Self::TimedOut(Stall::BackPressure),
            OfferError::NoMemory(error) => error.into(),
            OfferError::TooLong(error) => error.into(),
            OfferError::Lost(loss) => loss.into(),
            OfferError::Inherited(error) => error.into(),
        }
    }
}

impl From<SendError> for io::Error {
    fn from(error: SendError) -> Self {
        let timed_out = matches!(error, SendError::TimedOut(_));
        Self::new(if timed_out { io::ErrorKind::TimedOut } else { io::ErrorKind::Other }, error)
    }
}

impl From<io::Error> for SendError {
    /// Unwraps an error that a [`MessageWriter`](crate::MessageWriter) gave through `io::Write`.
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(Self::Writer)
    }
}

/// A receive that failed. The subscription can be used again after any but the last.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's message explains it and its fields")]
#[non_exhaustive]
pub enum RecvError {
    #[error("timed out waiting for a message")]
    TimedOut,
    #[error("interrupted")]
    Interrupted,
    #[error(transparent)]
    Lost(#[from] Box<Loss>),
    #[error(
        "{held} bytes of received messages are still held, and the limit is {limit}; drop some"
    )]
    HoldingTooMuch { held: usize, limit: usize },
    #[error("a message of {0} bytes was dropped, because there is no memory for it")]
    OutOfMemory(usize),
    #[error(transparent)]
    Inherited(#[from] Inherited),
}
