//! A faulty network for ndwire's tests: a [`Link`] in virtual time, a [`Relay`] that puts one
//! between real sockets, and [`Hosts`] in network namespaces. Also a [`fork`].

mod fork;
mod hosts;
mod link;
mod namespace;
mod relay;

use std::net::{SocketAddr, UdpSocket};

pub use fork::{Child, Line, fork, fork_within};
pub use hosts::{Host, Hosts, Wiring};
pub use link::{Bottleneck, Faults, Link, LinkCounters};
pub use namespace::{enter_private_network, shell};
pub use relay::Relay;

/// A loopback address whose port was free a moment ago.
pub fn free_address() -> SocketAddr {
    UdpSocket::bind("127.0.0.1:0").and_then(|socket| socket.local_addr()).expect("a free port")
}

/// `len` bytes that depend on `seed` and on their offset, so that misplaced ones show.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
