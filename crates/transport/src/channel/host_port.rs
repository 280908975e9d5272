//! Hosts, by name or by address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::sync::Arc;
use std::{fmt, io};

use crate::sys::{IpProtocol, SocketTable};
use crate::{OpenError, Options};

type Lookup = dyn Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync;

/// Turns `HOST:PORT` into addresses, in place of the system's resolver.
#[derive(Clone)]
pub struct Resolver(Arc<Lookup>);

impl Resolver {
    /// Wraps `look_up`.
    pub fn new(
        look_up: impl Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(look_up))
    }
}

impl fmt::Debug for Resolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Resolver")
    }
}

/// A host name or address, and a port. An IPv6 address stands in brackets, with its zone if it is
/// link-local: `[fe80::1%eth0]:7000`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort(String);

impl HostPort {
    /// The address. IPv4 wins where a name has both kinds, so that both ends pick the same.
    pub fn resolve(&self, options: &Options) -> Result<SocketAddr, OpenError> {
        let address = self.resolve_all(options)?.into_iter().min_by_key(SocketAddr::is_ipv6);
        address.ok_or_else(|| self.create_not_found_error())
    }

    /// The address to connect to. It is that of [`resolve`](Self::resolve), unless the name has
    /// several on loopback, as `localhost` has, and a UDP socket listens only on another of them.
    pub fn resolve_peer(&self, options: &Options) -> Result<SocketAddr, OpenError> {
        let mut addresses = self.resolve_all(options)?;
        addresses.sort_by_key(SocketAddr::is_ipv6);
        let has_choice = addresses.len() > 1 && addresses.iter().all(|it| it.ip().is_loopback());
        let listening = addresses.iter().find(|&&address| has_choice && has_listener(address));
        listening.or(addresses.first()).copied().ok_or_else(|| self.create_not_found_error())
    }

    pub(crate) fn resolve_all(&self, options: &Options) -> Result<Vec<SocketAddr>, OpenError> {
        let (host, port) = self.split_port();
        match options.resolver.as_ref().filter(|_| self.may_move()) {
            Some(Resolver(look_up)) => look_up(&self.0),
            // RFC 6761 reserves it for loopback, whatever the host's files say.
            None if self.is_localhost() => {
                let ips: [IpAddr; 2] = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
                Ok(ips.map(|ip| SocketAddr::new(ip, port)).to_vec())
            }
            None if let Ok(address) = self.0.parse() => Ok(vec![address]),
            None => (host.trim_matches(['[', ']']), port).to_socket_addrs().map(Vec::from_iter),
        }
        .map_err(|source| OpenError::Resolve { name: self.0.clone(), source })
    }

    /// Whether it is a name that can come to mean another address.
    pub(crate) fn may_move(&self) -> bool {
        self.0.parse::<SocketAddr>().is_err() && !self.0.starts_with('[') && !self.is_localhost()
    }

    pub(crate) fn is_localhost(&self) -> bool {
        self.split_port().0 == "localhost"
    }

    fn split_port(&self) -> (&str, u16) {
        let split =
            self.0.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
        split.expect("parsing has checked the port")
    }

    fn create_not_found_error(&self) -> OpenError {
        OpenError::Resolve { name: self.0.clone(), source: io::ErrorKind::NotFound.into() }
    }

    /// The same host, with `port` if its own is 0.
    pub(crate) fn or_port(&self, port: u16) -> Self {
        self.0
            .strip_suffix(":0")
            .map_or_else(|| self.clone(), |host| Self(format!("{host}:{port}")))
    }
}

/// Whether a UDP socket of this host is known to receive at the loopback `address`.
pub(crate) fn has_listener(address: SocketAddr) -> bool {
    let remote = SocketAddr::new(address.ip(), 0);
    SocketTable::open_each(IpProtocol::Udp).any(|table| table.find_owner(address, remote).is_some())
}

impl From<SocketAddr> for HostPort {
    fn from(address: SocketAddr) -> Self {
        Self(address.to_string())
    }
}

impl FromStr for HostPort {
    type Err = OpenError;

    fn from_str(text: &str) -> Result<Self, OpenError> {
        let is_name = |host: &str| {
            !host.is_empty() && host.chars().all(|it| it.is_alphanumeric() || "-._".contains(it))
        };
        let is_zoned = |host: &str| {
            let parts = host.strip_circumfix('[', ']').and_then(|inner| inner.split_once('%'));
            parts.is_some_and(|(ip, zone)| ip.parse::<Ipv6Addr>().is_ok() && is_name(zone))
        };
        let reason = match text.rsplit_once(':') {
            _ if text.parse::<SocketAddr>().is_ok() => return Ok(Self(text.to_owned())),
            None => "it must have the form HOST:PORT",
            Some((_, port)) if port.parse::<u16>().is_err() => "the port must be 0 to 65535",
            Some((host, _)) if is_name(host) || is_zoned(host) => return Ok(Self(text.to_owned())),
            Some(_) => "the host must be a name, an IPv4 address or an IPv6 address in brackets",
        };
        Err(OpenError::Address { text: text.to_owned(), reason })
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
