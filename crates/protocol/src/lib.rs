//! Aeron's UDP wire format and ndwire's sender and receiver, without I/O or clocks.
//!
//! One message takes this way:
//!
//! 1. An [`Appender`] cuts it into frames in a log.
//! 2. A [`Publisher`] sends [`Run`]s of datagrams from that log, within each receiver's window,
//!    and sends them again when a NAK asks.
//! 3. A [`Receiver`] puts each publisher's frames in order and hands whole messages to a [`Sink`].
//!
//! With a key, each datagram also passes a [`seal::Gate`] at both ends.
//!
//! `handle_*` methods take input, `poll_*` methods give output, and the caller passes the time in.
#![forbid(unsafe_code)]

#[cfg(not(all(target_endian = "little", target_pointer_width = "64")))]
compile_error!("ndwire casts little-endian bytes in place and needs a 64-bit little-endian target");

mod agenda;
mod event;
mod liveness;
mod peer_state;
mod position;
mod receive;
pub mod seal;
mod send;
mod time;
pub mod wire;

pub use agenda::{Agenda, Fate};
pub use event::{Address, Event, EventKind, Loss, LossCause, Source};
pub use peer_state::PeerState;
pub use position::{Position, SessionId, StreamId, TermId, Terms};
pub use receive::{Receiver, ReceiverConfig, ReceiverCounters, Shares, Sink};
pub use send::{
    Appender, Audience, FlowControl, LocalLog, LogFull, LogReader, LogWriter, Network, PeerLimits,
    Publisher, PublisherConfig, Run, SenderCounters, Session, Shortcut,
};
pub use time::Time;
