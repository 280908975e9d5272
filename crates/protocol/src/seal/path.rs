//! The two addresses of a connection.

use std::net::{IpAddr, SocketAddr};

/// The two ends of a connection, as one of them sees it. Its datagrams open on no other path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Path {
    /// The peer.
    pub remote: SocketAddr,
    /// This end. For a socket on a wildcard address, the one that the datagrams really have.
    pub local: SocketAddr,
}

impl Path {
    /// How the peer sees it, unless something between them translates addresses.
    #[must_use]
    pub fn reversed(self) -> Self {
        Self { remote: self.local, local: self.remote }
    }

    /// An IPv4 address gives the same bytes whichever kind of socket has seen it.
    pub(super) fn to_bytes(self) -> Vec<u8> {
        let bytes = |address: SocketAddr| {
            let ip = match address.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            };
            ip.octets().into_iter().chain(address.port().to_le_bytes())
        };
        bytes(self.local).chain(bytes(self.remote)).collect()
    }
}
