//! The links between the publishers and the subscribers, and the sockets at their ends.

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use fastrand::Rng;
use ndwire_protocol::Time;
use ndwire_protocol::wire::{Control, Setup, Status};
use ndwire_testkit::{Faults, Link};

use crate::Scenario;
use crate::keys::Keys;

/// What a socket holds while its process is paused.
const SOCKET_DATAGRAMS: usize = 4096;
/// Far more than every window together: beyond this, something is flooding the link.
const MOST_IN_FLIGHT: usize = 100_000;
const FIRST_PUBLISHER_PORT: u16 = 1000;

pub fn subscriber_address(index: usize) -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 1], index as u16))
}

pub fn publisher_address(index: usize) -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 1], FIRST_PUBLISHER_PORT + index as u16))
}

/// The same port, at the next address of its host.
pub fn change_address(address: SocketAddr) -> SocketAddr {
    let IpAddr::V4(ip) = address.ip() else { unreachable!("every address is IPv4") };
    SocketAddr::from((Ipv4Addr::from_bits(ip.to_bits() + 1), address.port()))
}

/// It reaches every subscriber. Nothing here touches a real network.
pub fn group_address() -> SocketAddr {
    SocketAddr::from(([239, 0, 0, 1], 1))
}

#[derive(Clone)]
pub struct Datagram {
    pub from: SocketAddr,
    to: SocketAddr,
    pub bytes: Vec<u8>,
}

/// One direction between one subscriber and all publishers.
pub struct Path {
    link: Link<Datagram>,
    pub cut_until: Time,
}

pub struct Network {
    /// For each subscriber, the path to it and the path back.
    pub paths: Vec<[Path; 2]>,
    sockets: BTreeMap<SocketAddr, VecDeque<Datagram>>,
    keys: Option<Keys>,
    stock: bool,
    traces: bool,
}

impl Network {
    pub fn new(scenario: &Scenario, rng: &mut Rng) -> Self {
        let mut path =
            |faults| Path { link: Link::new(faults, rng.u64(..)), cut_until: Time::ZERO };
        let paths =
            scenario.subscribers.iter().map(|_| [scenario.faults; 2].map(&mut path)).collect();
        let keys = scenario.keying.map(|keying| Keys::new(keying, rng.fork()));
        Self {
            paths,
            sockets: BTreeMap::new(),
            keys,
            stock: scenario.stock,
            traces: scenario.traces,
        }
    }

    pub fn heal(&mut self) {
        for path in self.paths.iter_mut().flatten() {
            path.link.faults = Faults { delay: path.link.faults.delay, ..Faults::default() };
        }
    }

    pub fn send(&mut self, from: SocketAddr, to: SocketAddr, bytes: &[u8], now: Time) {
        if to == group_address() {
            return (0..self.paths.len())
                .for_each(|index| self.send(from, subscriber_address(index), bytes, now));
        }
        let Some(keys) = &mut self.keys else { return self.carry(from, to, bytes, now) };
        let datagrams = keys.seal(from, to, bytes, now);
        for bytes in &datagrams {
            self.carry(from, to, bytes, now);
        }
    }

    /// Puts a datagram on its path, and after it whatever a meddler adds.
    fn carry(&mut self, from: SocketAddr, to: SocketAddr, bytes: &[u8], now: Time) {
        self.enter_path(from, to, bytes, now);
        if let Some((from, to, bytes)) =
            self.keys.as_mut().and_then(|it| it.meddle(from, to, bytes))
        {
            self.enter_path(from, to, &bytes, now);
        }
    }

    fn enter_path(&mut self, from: SocketAddr, to: SocketAddr, bytes: &[u8], now: Time) {
        let is_back = to.port() >= FIRST_PUBLISHER_PORT;
        let path = &mut self.paths[usize::from(from.port().min(to.port()))][usize::from(is_back)];
        if now >= path.cut_until {
            path.link.send(
                Datagram { from, to, bytes: bytes.to_vec() },
                bytes.len(),
                now - Time::ZERO,
            );
        }
        assert!(path.link.in_flight() < MOST_IN_FLIGHT, "the link is flooded");
    }

    pub fn send_control(
        &mut self,
        from: SocketAddr,
        to: SocketAddr,
        frame: Control<'_>,
        now: Time,
    ) {
        let frame = match frame {
            Control::Setup(it) if self.stock => Control::Setup(Setup { extension: None, ..it }),
            Control::Status(it) if self.stock => Control::Status(Status { extension: None, ..it }),
            other => other,
        };
        if self.traces {
            println!("{:?} {from} -> {to} {frame:?}", now - Time::ZERO);
        }
        let mut bytes = Vec::with_capacity(96);
        frame.write(&mut bytes);
        self.send(from, to, &bytes, now);
    }

    /// Moves what has arrived into the sockets.
    pub fn deliver(&mut self, now: Time) {
        for path in self.paths.iter_mut().flatten() {
            while let Some(datagram) = path.link.receive(now - Time::ZERO) {
                let socket = self.sockets.entry(datagram.to).or_default();
                if socket.len() < SOCKET_DATAGRAMS {
                    socket.push_back(datagram);
                }
            }
        }
    }

    pub fn has_waiting(&self, address: SocketAddr) -> bool {
        self.sockets.get(&address).is_some_and(|socket| !socket.is_empty())
    }

    pub fn receive(&mut self, address: SocketAddr, now: Time) -> Option<Datagram> {
        loop {
            let datagram = self.sockets.get_mut(&address)?.pop_front()?;
            let Some(keys) = &mut self.keys else { return Some(datagram) };
            let (plain, answers) = keys.open(datagram.from, address, &datagram.bytes, now);
            answers.iter().for_each(|it| self.carry(address, datagram.from, it, now));
            if let Some(bytes) = plain {
                return Some(Datagram { bytes, ..datagram });
            }
        }
    }

    pub fn close_socket(&mut self, address: SocketAddr) {
        self.sockets.remove(&address);
        self.keys.iter_mut().for_each(|keys| keys.forget(address));
    }

    pub fn deadline(&self) -> Time {
        let arrivals = self.paths.iter().flatten().filter_map(|path| path.link.next_arrival());
        arrivals.min().map_or(Time::NEVER, |at: Duration| Time::ZERO + at)
    }
}
