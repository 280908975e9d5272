//! A socket, its engine, and the background thread that runs it while callers are away.

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use ndwire_protocol::{Source, Time};

use super::access::AccessControl;
use super::companions;
use super::driver::{Driver, Turn};
use super::engine::find_inlet;
use super::wire::Sealing;
use crate::sys::{Bell, Group, Socket, Thread};
use crate::wait::{Marks, Pacer, Pause, Stop, Wait};
use crate::{Key, OpenError, Options, clock};

pub(crate) struct Port {
    pub(super) driver: Arc<Driver>,
    pub key: Option<Key>,
    /// Whether only the same user and root are let in.
    pub checks_users: bool,
    address: SocketAddr,
    stop: Arc<AtomicBool>,
    background: Option<Thread>,
}

impl Port {
    pub fn bind(
        address: SocketAddr,
        group: Option<Group>,
        options: &Options,
    ) -> Result<Self, OpenError> {
        let Options { receive_buffer_len, send_buffer_len, offload, .. } = *options;
        let socket = Socket::bind(address, receive_buffer_len, send_buffer_len, offload)
            .map_err(|source| OpenError::Bind { address, source })?;
        if let Some(group) = group {
            socket
                .join(address.ip(), group)
                .map_err(|source| OpenError::Join { group: address, source })?;
        }
        let address = socket.local_address()?;
        options.tos.map_or(Ok(()), |tos| socket.set_tos(tos))?;
        let checks_users = !options.reaches_beyond_loopback();
        let access_control = checks_users.then(|| AccessControl::new(&socket)).transpose()?;
        let poll = mio::Poll::new()?;
        let sealing = options.key.as_ref().map(|key| Sealing::new(key, address)).transpose()?;
        let driver = Arc::new(Driver::new(socket, sealing, poll.registry())?);
        driver.inspect(|engine| engine.wire.access_control = access_control);
        let stop = Arc::new(AtomicBool::new(false));
        let background = Thread::spawn(c"ndwire", {
            let (driver, stop) = (driver.clone(), stop.clone());
            move || run_in_background(poll, &driver, &stop)
        })?;
        Ok(Self {
            driver,
            key: options.key.clone(),
            checks_users,
            address,
            stop,
            background: Some(background),
        })
    }

    pub fn connect(&self, peer: SocketAddr) {
        self.driver.inspect(|engine| engine.wire.connect(self.map_address(peer)));
    }

    /// `peer` as this socket sees it.
    pub fn map_address(&self, peer: SocketAddr) -> SocketAddr {
        map_address(self.address, peer)
    }

    /// Notes a peer whose address comes from the program, and returns it as this socket sees it.
    pub fn add_named_peer(&self, peer: SocketAddr) -> SocketAddr {
        let peer = self.map_address(peer);
        self.driver.inspect(|engine| engine.wire.add_named_peer(peer));
        peer
    }

    /// The present address of a connected publisher, which `source` lacks if that has changed.
    pub fn find_publisher(&self, source: &Source) -> Option<SocketAddr> {
        self.driver.inspect(|engine| {
            find_inlet(&mut engine.inlets, source.stream, source.session)?
                .find_publisher(source.session)
        })
    }

    pub fn answer_in(&self, group: Option<SocketAddr>) {
        self.driver.inspect(|engine| engine.wire.answers_in = group);
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Release);
        self.driver.wake_background();
        self.background.take().into_iter().for_each(Thread::join);
    }
}

/// A socket on `[::]` reaches an IPv4 `peer` at its IPv4-mapped address.
pub(super) fn map_address(local: SocketAddr, peer: SocketAddr) -> SocketAddr {
    match peer {
        SocketAddr::V4(peer) if local.is_ipv6() && local.ip().is_unspecified() => {
            (peer.ip().to_ipv6_mapped(), peer.port()).into()
        }
        _ => peer,
    }
}

fn run_in_background(mut poll: mio::Poll, driver: &Driver, stop: &AtomicBool) {
    let mut events = mio::Events::with_capacity(4);
    while !stop.load(Ordering::Acquire) {
        if !driver.background_turn() {
            // It fails only when a signal interrupts it.
            let _ = poll.poll(&mut events, None);
        }
    }
}

/// One publication's or subscription's use of a port.
pub(super) struct Caller {
    pub port: Arc<Port>,
    pub bell: Arc<Bell>,
    pub pacer: Pacer,
    /// The engine's changes as of this caller's last turn.
    pub seen: u64,
}

impl Caller {
    pub fn new(port: Arc<Port>, options: &Options) -> io::Result<Self> {
        Ok(Self { port, bell: Arc::new(Bell::new()?), pacer: Pacer::new(options), seen: 0 })
    }

    #[inline]
    pub fn driver(&self) -> &Arc<Driver> {
        &self.port.driver
    }

    /// Does the work that is there, without waiting.
    #[inline]
    pub fn poll(&mut self) {
        self.take_turn(Turn::Poll);
    }

    #[inline]
    fn take_turn(&mut self, turn: Turn) {
        let now = clock::now();
        companions::tend(self.driver(), now);
        match self.driver().try_turn(turn, now) {
            Some(changes) => self.seen = changes,
            // The holder may be waiting for this very core.
            None => thread::yield_now(),
        }
    }

    pub fn sleep(&mut self, others: &[BorrowedFd<'_>], until: Time) {
        self.seen = self.port.driver.sleep(&self.bell, others, self.seen, until);
    }

    /// Works or sleeps for a moment, after which the caller looks again.
    #[inline]
    pub fn pause(&mut self, wait: &mut Wait, progress: u64) -> Result<(), Stop> {
        match self.pacer.pause(wait, Marks { progress, activity: self.seen })? {
            Pause::Spin => self.take_turn(Turn::Spin),
            Pause::Yield => {
                self.pacer.yield_core();
                self.poll();
            }
            Pause::SleepUntil(until) => {
                self.sleep(&[], until);
                self.pacer.woke(wait);
            }
        }
        Ok(())
    }
}
