//! Streams over UDP.
//!
//! A message goes from a [`Writer`] through a send log to its `Outlet` in the `Engine`, over the
//! socket to the other engine's `Receiver`, and through an inbox to a [`Reader`]. Whichever thread
//! is there takes a turn at the engine: a caller, or else the [`Port`]'s background thread.

mod access;
mod burst;
mod companions;
mod driver;
mod engine;
mod inbox;
mod names;
mod open;
mod outlet;
mod port;
mod probe;
mod pump;
mod reader;
mod watch;
mod wire;
mod writer;

pub use access::is_tcp_peer_trusted;
pub(crate) use open::{reader, writer};
pub(crate) use port::Port;
pub(crate) use reader::Reader;
pub(crate) use writer::Writer;
