//! A UDP port that carries streams in both directions.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex, Weak};

use ndwire_protocol::StreamId;

use crate::sync::lock;
use crate::sys::{Group, PerProcess, network_id};
use crate::udp::{self, Port};
use crate::{Channel, OpenError, Options, Publication, Subscription};

/// The ports that streams of this process listen on.
static LISTENING: PerProcess<Mutex<Ports>> = PerProcess::new();

/// By network namespace and address.
type Ports = BTreeMap<(u64, SocketAddr), Weak<Port>>;

/// One UDP socket for any number of publications and subscriptions. It closes with the last.
#[derive(Clone)]
pub(crate) struct Endpoint {
    pub port: Arc<Port>,
    pub options: Options,
}

impl Endpoint {
    /// Listens on `address`. Port 0 picks a free one.
    pub fn bind(address: SocketAddr, options: &Options) -> Result<Self, OpenError> {
        options.check()?;
        options.check_exposure(address)?;
        if address.ip().is_multicast() {
            return Err(OpenError::Unsupported(
                "listening on a multicast address, other than with udp://,",
            ));
        }
        Ok(Self { port: Arc::new(Port::bind(address, None, options)?), options: options.clone() })
    }

    /// Listens in the multicast group at `address`. Its subscriptions answer in `answers_in`.
    pub fn in_group(
        mut address: SocketAddr,
        answers_in: Option<SocketAddr>,
        options: &Options,
    ) -> Result<Self, OpenError> {
        options.check()?;
        options.check_peer(address)?;
        let found = options.interface.map(|it| it.find(address.is_ipv6())).transpose()?;
        let interface =
            found.map_or((Ipv4Addr::UNSPECIFIED.into(), 0), |(local, index)| (local.ip(), index));
        if let SocketAddr::V6(address) = &mut address {
            address.set_scope_id(interface.1.max(address.scope_id()));
        }
        let port = Port::bind(address, Some(Group { interface, ttl: options.ttl }), options)?;
        port.answer_in(answers_in);
        Ok(Self { port: Arc::new(port), options: options.clone() })
    }

    /// Listens on a free port, for `peer` alone.
    pub fn connect(peer: SocketAddr, options: &Options) -> Result<Self, OpenError> {
        options.check_exposure(peer)?;
        let local = match peer {
            _ if peer.ip().to_canonical().is_loopback() => peer.ip(),
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let chosen = options.interface.map(|it| it.find(peer.is_ipv6())).transpose()?;
        let local = chosen.map_or(SocketAddr::new(local, 0), |(address, _)| address);
        Self::bind_and_connect(peer, || Self::bind(local, options))
    }

    /// Like [`connect`](Self::connect), with a socket that can later be connected to a loopback
    /// address of the other family. Its address is a wildcard, but it hears only its peer.
    pub fn connect_dual_stack(peer: SocketAddr, options: &Options) -> Result<Self, OpenError> {
        options.check()?;
        Self::bind_and_connect(peer, || {
            let port = Port::bind((Ipv6Addr::UNSPECIFIED, 0).into(), None, options)?;
            Ok(Self { port: Arc::new(port), options: options.clone() })
        })
    }

    fn bind_and_connect(
        peer: SocketAddr,
        bind: impl Fn() -> Result<Self, OpenError>,
    ) -> Result<Self, OpenError> {
        let mut endpoint = bind()?;
        if endpoint.address().port() == peer.port() {
            // The peer has not started yet, and will need that port. One that was asked for stays.
            endpoint = bind().unwrap_or(endpoint);
        }
        endpoint.port.connect(peer);
        Ok(endpoint)
    }

    /// The endpoint that streams of this process share on `address`.
    pub fn shared(address: SocketAddr, options: &Options) -> Result<Self, OpenError> {
        options.check()?;
        options.check_exposure(address)?;
        let mut listening = lock(LISTENING.get());
        listening.retain(|_, port| port.strong_count() > 0);
        if let Some(port) = listening.get(&(network_id(), address)).and_then(Weak::upgrade) {
            if port.key != options.key || port.checks_users == options.reaches_beyond_loopback() {
                return Err(OpenError::KeyOfPort(address));
            }
            return Ok(Self { port, options: options.clone() });
        }
        let endpoint = Self::bind(address, options)?;
        listening.insert((network_id(), endpoint.address()), Arc::downgrade(&endpoint.port));
        Ok(endpoint)
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// Starts a stream to the subscriber at `to`.
    pub fn publish(
        &self,
        to: SocketAddr,
        stream: impl Into<StreamId>,
    ) -> Result<Publication, OpenError> {
        let writer = udp::Writer::open(self, stream.into(), false)?;
        writer.start_sending(to)?;
        Ok(Publication::new(writer.into(), Channel::Udp(to.into()), &self.options))
    }

    /// Receives a stream from any number of publishers.
    pub fn subscribe(&self, stream: impl Into<StreamId>) -> Result<Subscription, OpenError> {
        let reader = udp::Reader::open(self, stream.into(), None)?;
        Ok(Subscription::new(reader.into(), Channel::Udp(self.address().into()), &self.options))
    }
}
