//! Lossless low-latency publications and subscriptions, with no driver process.
//!
//! ```
//! use ndwire_transport::{Publication, Subscription};
//! use std::time::Duration;
//!
//! let timeout = Duration::from_secs(5);
//! let mut subscription = Subscription::open("udp://127.0.0.1:0", 1)?;
//! let mut publication = Publication::open(&subscription.channel().to_string(), 1)?;
//! publication.send(b"hello", timeout)?;
//! assert_eq!(&subscription.recv(timeout)?[..], b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The calling thread does the I/O while it is in a call. When it is away, a background thread
//! keeps the stream alive and repairs it.

mod channel;
mod clock;
mod deadline;
mod disconnect;
mod endpoint;
mod error;
mod events;
mod handover;
mod ipc;
mod key;
mod link;
mod options;
mod pool;
mod publication;
mod random;
mod records;
mod replies;
mod ring;
mod stats;
mod subscription;
mod sync;
mod sys;
mod udp;
mod wait;

pub use bytes::Bytes;
pub use channel::{AeronUri, Channel, HostPort, Interface, IpcName, Resolver};
pub use deadline::{DEFAULT_TIMEOUT, Deadline, Slices};
use endpoint::Endpoint;
pub use error::{
    Inherited, KeyError, NoMemory, OfferError, OpenError, RecvError, SendError, Stall, TooLong,
};
pub use key::Key;
pub use ndwire_protocol::seal::Mismatch;
pub use ndwire_protocol::{
    Address, Event, EventKind, FlowControl, Loss, LossCause, SessionId, Source, StreamId,
};
pub use options::{INTERRUPT_INTERVAL, Interrupt, Options, Waiting};
pub use publication::{Claim, Loan, MessageWriter, Publication, SharedPublication};
pub use random::random_id;
pub use stats::{Drops, PeerStats, ProcessStats, StreamEnd, StreamStats};
pub use subscription::{Arriving, Incoming, Message, MessageRef, Selector, Subscription, Waker};
pub use sys::{Origin, Uninherited, write_uncached};
#[doc(hidden)]
pub use sys::{read_available_address_space, read_available_memory, read_memory_limit};
#[doc(hidden)]
pub use udp::is_tcp_peer_trusted;

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct ReadmeExamples;
