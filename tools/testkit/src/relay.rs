//! A UDP relay on loopback that passes datagrams, both ways, through a faulty link.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mio::net::UdpSocket;
use mio::{Events, Interest, Poll, Token};

use crate::{Faults, Link, LinkCounters};

/// A datagram, the index of the socket that it leaves by, and where it goes.
type Packet = (Vec<u8>, usize, SocketAddr);

/// Forwards what clients send to its address to a target, and the replies back.
/// Each client reaches the target from a port of its own. It stops when dropped.
pub struct Relay {
    address: SocketAddr,
    link: Arc<Mutex<Link<Packet>>>,
    switches: Arc<Switches>,
    thread: Option<JoinHandle<io::Result<()>>>,
}

#[derive(Default)]
struct Switches {
    stop: AtomicBool,
    cuts_replies: AtomicBool,
    clients: AtomicUsize,
}

impl Relay {
    /// Starts a relay in front of `target`, which must be on loopback.
    pub fn start(target: SocketAddr, faults: Faults, seed: u64) -> Self {
        assert!(target.ip().is_loopback(), "test traffic stays on loopback");
        Self::start_at(target.ip(), target, faults, seed)
    }

    pub(crate) fn start_at(local: IpAddr, target: SocketAddr, faults: Faults, seed: u64) -> Self {
        let link = Arc::new(Mutex::new(Link::new(faults, seed)));
        let switches = Arc::new(Switches::default());
        let poll = Poll::new().expect("a poller");
        let mut ports = Ports { local, target, poll, sockets: Vec::new(), clients: Vec::new() };
        let address = ports.open().expect("a socket");
        let thread = thread::spawn({
            let (link, switches) = (link.clone(), switches.clone());
            move || ports.run(&link, &switches)
        });
        Self { address, link, switches, thread: Some(thread) }
    }

    /// Where clients send.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Changes the faults.
    pub fn set_faults(&self, faults: Faults) {
        self.link.lock().unwrap().faults = faults;
    }

    /// Drops everything that the target sends, or stops doing so.
    pub fn cut_replies(&self, cuts: bool) {
        self.switches.cuts_replies.store(cuts, Ordering::SeqCst);
    }

    /// How many addresses have sent to the relay.
    pub fn clients(&self) -> usize {
        self.switches.clients.load(Ordering::SeqCst)
    }

    /// What the link has done so far.
    pub fn counters(&self) -> LinkCounters {
        self.link.lock().unwrap().counters
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.switches.stop.store(true, Ordering::Relaxed);
        let outcome = self.thread.take().map(JoinHandle::join);
        assert!(thread::panicking() || matches!(outcome, Some(Ok(Ok(())))), "{outcome:?}");
    }
}

/// Socket 0 faces the clients. Socket `n + 1` faces the target for client `n`.
struct Ports {
    local: IpAddr,
    target: SocketAddr,
    poll: Poll,
    sockets: Vec<UdpSocket>,
    clients: Vec<SocketAddr>,
}

impl Ports {
    fn open(&mut self) -> io::Result<SocketAddr> {
        let mut socket = UdpSocket::bind(SocketAddr::new(self.local, 0))?;
        socket2::SockRef::from(&socket).set_recv_buffer_size(4 << 20)?;
        self.poll.registry().register(&mut socket, Token(0), Interest::READABLE)?;
        let address = socket.local_addr();
        self.sockets.push(socket);
        address
    }

    fn run(&mut self, link: &Mutex<Link<Packet>>, switches: &Switches) -> io::Result<()> {
        let (start, mut events) = (Instant::now(), Events::with_capacity(16));
        let mut buffer = vec![0; 1 << 16];
        while !switches.stop.load(Ordering::Relaxed) {
            let mut link = link.lock().unwrap();
            for index in 0..self.sockets.len() {
                while let Ok((len, from)) = self.sockets[index].recv_from(&mut buffer) {
                    let (exit, to) = self.route(index, from)?;
                    switches.clients.store(self.clients.len(), Ordering::SeqCst);
                    if index == 0 || !switches.cuts_replies.load(Ordering::SeqCst) {
                        link.send((buffer[..len].to_vec(), exit, to), len, start.elapsed());
                    }
                }
            }
            while let Some((bytes, exit, to)) = link.receive(start.elapsed()) {
                // A full socket is one more kind of loss.
                let _ = self.sockets[exit].send_to(&bytes, to);
            }
            let wait = Duration::from_millis(if link.in_flight() > 0 { 1 } else { 20 });
            drop(link);
            match self.poll.poll(&mut events, Some(wait)) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    fn route(&mut self, entry: usize, from: SocketAddr) -> io::Result<(usize, SocketAddr)> {
        if entry > 0 {
            return Ok((0, self.clients[entry - 1]));
        }
        if let Some(client) = self.clients.iter().position(|&client| client == from) {
            return Ok((client + 1, self.target));
        }
        self.open()?;
        self.clients.push(from);
        Ok((self.clients.len(), self.target))
    }
}
