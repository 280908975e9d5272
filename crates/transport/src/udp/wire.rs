//! The way out of an engine, and with a key, the gate that everything passes both ways.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ndwire_protocol::seal::{
    Gate, GateConfig, Mismatch, Opened, Path, SealCounters, Sealer, Unkeyed,
};
use ndwire_protocol::wire::{Control, Packet};
use ndwire_protocol::{Run, Time};
use smallvec::SmallVec;

use super::access::{Access, AccessControl};
use crate::sys::{self, Origin, Received, Route, Scout, Socket};
use crate::{Key, clock};

/// Forgetting them all is harmless, since each peer's next heartbeat tells again.
const MAX_KNOWN_PEERS: usize = 1 << 16;
/// Anyone can send a stranger's datagram, and must not be able to fill the log with it.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);
/// A connected socket that has received nothing for this long may have lost its source address.
const RECONNECT_AFTER: Duration = Duration::from_millis(300);

/// What only a keyed socket has.
pub(super) struct Sealing {
    gate: Gate,
    /// Holds one call's sealed runs. It is reused at once, so it stays in the cache.
    room: Vec<u8>,
    origin: Origin,
    /// The socket's address.
    local: SocketAddr,
    /// For as long as that is a wildcard.
    scout: Option<Scout>,
}

impl Sealing {
    pub fn new(key: &Key, local: SocketAddr) -> io::Result<Box<Self>> {
        let gate = Gate::new(&key.0, sys::random_secret()?, GateConfig::default(), clock::now());
        let scout = local.ip().is_unspecified().then(|| Scout::new(local)).transpose()?;
        let (room, origin) = (vec![0; Run::MAX_LEN], Origin::here());
        Ok(Box::new(Self { gate, room, origin, local, scout }))
    }

    /// The path to `remote` from the host's address `ip`, or else from the socket's own.
    #[inline]
    fn path(&self, remote: SocketAddr, ip: Option<IpAddr>) -> Path {
        Path { remote, local: SocketAddr::new(ip.unwrap_or(self.local.ip()), self.local.port()) }
    }

    /// A forked child has its parent's counters, and would repeat its nonces. Its handles refuse
    /// every call, but a slip there must not cost the key.
    #[inline]
    fn check_process(&self) -> io::Result<()> {
        self.origin.check().map_err(io::Error::other)
    }
}

pub(super) struct Wire {
    pub socket: Arc<Socket>,
    /// What the network last said of a datagram to the connected peer.
    pub error: Option<io::Error>,
    /// The group in which the members of a multicast group answer.
    pub answers_in: Option<SocketAddr>,
    pub connected_to: Option<SocketAddr>,
    /// When the socket last had a datagram, or was last connected again.
    pub active_at: Time,
    /// The socket's address, if that leaves the source address to the kernel.
    wildcard: Option<SocketAddr>,
    /// `None` with a key or with `plaintext`.
    pub access_control: Option<Box<AccessControl>>,
    /// The last address that nothing was sent to, because it is another user's.
    pub refused_peer: Option<SocketAddr>,
    /// The last that was turned away for its key or its user.
    pub stranger: Option<(SocketAddr, Mismatch)>,
    warn_at: Time,
    sealing: Option<Box<Sealing>>,
    /// The local address that each peer sends to. It hears replies from no other.
    known_as: HashMap<SocketAddr, IpAddr>,
    scratch: Vec<u8>,
}

impl Wire {
    pub fn new(socket: Arc<Socket>, sealing: Option<Box<Sealing>>) -> Self {
        Self {
            wildcard: socket.local_address().ok().filter(|local| local.ip().is_unspecified()),
            socket,
            active_at: clock::now(),
            access_control: None,
            refused_peer: None,
            error: None,
            answers_in: None,
            connected_to: None,
            stranger: None,
            warn_at: Time::ZERO,
            sealing,
            known_as: HashMap::new(),
            scratch: Vec::new(),
        }
    }

    /// Saves a route lookup for each datagram. Without a route yet, it works all the same.
    /// Connecting again lets the kernel pick the source address anew.
    pub fn connect(&mut self, peer: SocketAddr) {
        let was_connected = self.connected_to.is_some();
        self.wildcard.filter(|_| was_connected).inspect(|&it| self.socket.disconnect(it));
        let local = self.socket.connect(peer).and_then(|()| self.socket.local_address());
        self.connected_to = (was_connected || local.is_ok()).then_some(peer);
        match (local, &mut self.sealing) {
            (Ok(local), Some(sealing)) => (sealing.local, sealing.scout) = (local, None),
            (Ok(_), None) => {}
            (Err(error), _) => self.error = was_connected.then_some(error),
        }
    }

    /// Notes a peer whose address comes from the program, and not from a datagram.
    pub fn add_named_peer(&mut self, peer: SocketAddr) {
        self.access_control.iter_mut().for_each(|control| control.add_named_peer(peer));
    }

    /// Whether a packet of `received` may reach its stream. Another user is told why not.
    #[inline]
    pub fn admits(&mut self, packet: &Packet<'_>, received: &Received<'_>, now: Time) -> bool {
        let Some(control) = &mut self.access_control else { return true };
        let access = control.check_incoming(packet, received.from(), now);
        if access == Access::OtherUser && matches!(packet, Packet::Control(_)) {
            answer(&self.socket, received, &Unkeyed::encode_other_user_hint());
            self.note_stranger(received.from(), Mismatch::OtherUser, now);
        }
        access == Access::Granted
    }

    pub fn note_local_address(&mut self, peer: SocketAddr, local: IpAddr) {
        if self.known_as.len() >= MAX_KNOWN_PEERS {
            self.known_as.clear();
        }
        self.known_as.insert(peer, local);
    }

    #[inline]
    pub fn is_keyed(&self) -> bool {
        self.sealing.is_some()
    }

    pub fn seal_counters(&self) -> SealCounters {
        self.sealing.as_ref().map(|sealing| sealing.gate.counters()).unwrap_or_default()
    }

    /// A sealed connection is tied to its local address, so that is never left to the kernel.
    #[inline]
    pub fn route(&self, to: SocketAddr) -> Route {
        let scouted = || self.sealing.as_ref()?.scout.as_ref()?.source_for(to);
        match self.connected_to == Some(to) {
            true => Route::CONNECTED,
            false => Route::new(to, self.known_as.get(&to).copied().or_else(scouted)),
        }
    }

    /// Sends the first of `runs` or more, and returns how many.
    #[inline]
    pub fn send_runs(
        &mut self,
        to: SocketAddr,
        route: &Route,
        runs: &[Run<'_>],
        now: Time,
    ) -> io::Result<usize> {
        if let Some(control) = &mut self.access_control
            && control.check_outgoing_data(to, now) != Access::Granted
        {
            return Ok(runs.len());
        }
        let Some(sealing) = &mut self.sealing else { return self.socket.send(runs, route) };
        sealing.check_process()?;
        let knock = &mut |bytes: &[u8]| drop(self.socket.send_datagram(bytes, route));
        let path = sealing.path(to, route.source);
        let Some(sealer) = sealing.gate.sealer(path, now, knock) else { return Ok(runs.len()) };
        let mut room = &mut sealing.room[..];
        let seal = |run: &Run<'_>| Sealer::seal(sealer, *run, &mut room);
        let sealed = SmallVec::<_, 16>::from_iter(runs.iter().map_while(seal));
        match sealed.is_empty() {
            true => Err(io::Error::other("a datagram could not be sealed")),
            false => self.socket.send(&sealed, route),
        }
    }

    pub fn send_control(
        &mut self,
        to: SocketAddr,
        frame: Control<'_>,
        now: Time,
    ) -> io::Result<()> {
        let control = self.access_control.as_mut();
        match control.map_or(Access::Granted, |it| it.check_outgoing_control(&frame, to, now)) {
            Access::Granted => {}
            Access::Closed => return Err(io::Error::from_raw_os_error(libc::ECONNREFUSED)),
            Access::OtherUser => {
                self.refused_peer = Some(to);
                return Err(io::Error::other(format!("{to}: {}", Mismatch::OtherUser)));
            }
        }
        self.reconnect_if_silent(now);
        let outcome = self.write_control(to, frame, now);
        if outcome.as_ref().is_err_and(is_invalid_source) {
            self.known_as.remove(&to);
        }
        outcome
    }

    /// IPv6 goes on sending from an address that the host has lost, so only silence shows that.
    fn reconnect_if_silent(&mut self, now: Time) {
        if let (Some(peer), Some(_)) = (self.connected_to, self.wildcard)
            && now - self.active_at >= RECONNECT_AFTER
            && !peer.ip().to_canonical().is_loopback()
        {
            self.active_at = now;
            self.connect(peer);
        }
    }

    fn write_control(&mut self, to: SocketAddr, frame: Control<'_>, now: Time) -> io::Result<()> {
        self.scratch.clear();
        frame.write(&mut self.scratch);
        let route = self.route(to);
        let Some(sealing) = &mut self.sealing else {
            return self.socket.send_datagram(&self.scratch, &route);
        };
        sealing.check_process()?;
        let mut outcome = Ok(());
        let send = &mut |bytes: &[u8]| outcome = self.socket.send_datagram(bytes, &route);
        sealing.gate.send(sealing.path(to, route.source), &self.scratch, now, send);
        outcome
    }

    /// For a receiver, which repeats whatever does not get through.
    pub fn replies(&mut self, now: Time) -> impl FnMut(SocketAddr, Control<'_>) {
        move |to, frame| drop(self.send_control(self.answers_in.unwrap_or(to), frame, now))
    }

    /// Who sent a packet, by the address that this end sends to. `0.0.0.0` answers as another.
    #[inline]
    pub fn sender_of(&self, received: &Received<'_>) -> SocketAddr {
        self.connected_to.unwrap_or_else(|| received.from())
    }

    /// Takes a datagram of `received` through the gate, into `room`.
    #[inline]
    pub fn open<'a>(
        &mut self,
        datagram: &[u8],
        received: &Received<'_>,
        room: &'a mut [u8],
        now: Time,
    ) -> Opened<'a> {
        let from = self.sender_of(received);
        let Some(sealing) = self.sealing.as_mut().filter(|it| !it.origin.is_inherited()) else {
            return Opened::Nothing;
        };
        let answer = &mut |bytes: &[u8]| answer(&self.socket, received, bytes);
        let path = sealing.path(from, sealing.scout.as_ref().and_then(|_| received.to()));
        let opened = sealing.gate.open(datagram, path, room, now, answer);
        if let Opened::Stranger(mismatch) = opened {
            self.note_stranger(from, mismatch, now);
        }
        opened
    }

    /// Takes a datagram that is not Aeron's, at a socket without a key. Returns its hint.
    #[cold]
    pub fn handle_foreign(
        &mut self,
        datagram: &[u8],
        received: &Received<'_>,
        now: Time,
    ) -> Option<Mismatch> {
        match Unkeyed::read(datagram)? {
            Unkeyed::Refused(mismatch) => return Some(mismatch),
            Unkeyed::Asked(hint) => answer(&self.socket, received, &hint),
        }
        self.note_stranger(received.from(), Mismatch::NeedsKey, now);
        None
    }

    #[cold]
    fn note_stranger(&mut self, from: SocketAddr, mismatch: Mismatch, now: Time) {
        self.stranger = Some((from, mismatch));
        if now >= self.warn_at {
            self.warn_at = now + WARNING_INTERVAL;
            tracing::warn!("{from} was turned away: {mismatch}");
        }
    }
}

/// Whether a send may have failed because the host no longer has the source address.
fn is_invalid_source(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENETUNREACH | libc::EADDRNOTAVAIL))
}

/// Replies from the address that was sent to, and keeps nothing. A peer asks again if it fails.
#[cold]
fn answer(socket: &Socket, received: &Received<'_>, bytes: &[u8]) {
    drop(socket.send_datagram(bytes, &Route::new(received.from(), received.to())));
}

#[cfg(all(test, not(ndwire_loom)))]
mod tests {
    use ndwire_testkit::fork;

    use super::*;

    #[test]
    fn a_forked_child_seals_nothing_with_its_parents_keys() {
        let socket = Socket::bind(([127, 0, 0, 1], 0).into(), 1 << 16, 1 << 16, false).unwrap();
        let to = socket.local_address().unwrap();
        let sealing = Sealing::new(&Key::from_bytes(&[1; 32]), to).unwrap();
        let send = |wire: &mut Wire| {
            let runs = [Run { bytes: b"secret", datagram_len: 6 }];
            wire.send_runs(to, &wire.route(to), &runs, clock::now()).map_err(|it| it.to_string())
        };
        let (mut wire, child) = fork(Wire::new(Arc::new(socket), Some(sealing)), |mut wire, _| {
            assert_eq!(send(&mut wire), Err(crate::Inherited.to_string()));
        });
        child.succeeds();
        assert_eq!(send(&mut wire), Ok(1));
    }
}
