//! Seals all that one socket sends, and opens all that it receives.

use std::collections::BTreeMap;
use std::time::Duration;

use super::cipher::Rejection;
use super::handshake::{COOKIE_LIFETIME, Handshaker, Signed};
use super::message::{ConnectionId, Header, OVERHEAD, is_plaintext_control, kind};
use super::peer::{Connection, Peer};
use super::{Mismatch, Path, Sealer, Secret};
use crate::{Run, Time};

/// A peer that is neither sent to nor heard for this long is forgotten, with its keys.
const FORGET_AFTER: Duration = Duration::from_secs(30);
// A HELLO must be remembered until its cookie has expired, or it could be replayed.
const _: () = assert!(FORGET_AFTER.as_secs() > COOKIE_LIFETIME.as_secs());

/// What is fixed for the life of a [`Gate`].
#[derive(Clone, Copy, Debug)]
pub struct GateConfig {
    /// A key is replaced when it has sealed this many datagrams.
    pub datagrams_per_key: u64,
    /// With this many peers, no further one is let in.
    pub max_peers: usize,
}

impl Default for GateConfig {
    /// At the largest MTU, a key then seals 2^34 blocks of AES.
    fn default() -> Self {
        Self { datagrams_per_key: 1 << 22, max_peers: 1 << 16 }
    }
}

/// What a keyed socket has seen so far, on all its streams together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SealCounters {
    /// Connections made.
    pub handshakes: u64,
    /// Datagrams dropped because no key opens them: forged, altered, or of a forgotten connection.
    pub forged: u64,
    /// Datagrams dropped because they had arrived before, or came too late to tell.
    pub replayed: u64,
    /// Datagrams dropped because they were not sealed.
    pub unsealed: u64,
    /// Handshakes refused because there were too many peers.
    pub refused_peers: u64,
}

/// What a received datagram came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opened<'a> {
    /// It is genuine and new, and held this.
    Datagram(&'a [u8]),
    /// It claims that this end's handshake was refused. It may be forged.
    Refused(Mismatch),
    /// Its sender seems to want in without the key, and has been told so.
    Stranger(Mismatch),
    /// It was part of a handshake, or has been dropped.
    Nothing,
}

/// The connections of one keyed socket.
///
/// Methods that take `send` call it for each datagram of their own that has to go to the peer.
pub struct Gate {
    config: GateConfig,
    handshaker: Handshaker,
    peers: BTreeMap<Path, Box<Peer>>,
    sweep_at: Time,
    counters: SealCounters,
    scratch: Vec<u8>,
}

impl Gate {
    /// A gate for `key`. All its randomness comes from `seed`, which must be random and new.
    pub fn new(key: &Secret, seed: Secret, config: GateConfig, now: Time) -> Self {
        let (peers, counters, scratch) = Default::default();
        let handshaker = Handshaker::new(key, seed, now);
        Self { config, handshaker, peers, sweep_at: now, counters, scratch }
    }

    /// What seals datagrams for `path`. Until there is a connection, they are to be taken as lost.
    #[inline]
    pub fn sealer(
        &mut self,
        path: Path,
        now: Time,
        send: &mut impl FnMut(&[u8]),
    ) -> Option<&mut Sealer> {
        self.sweep(now);
        self.peers.entry(path).or_default().sealer(&mut self.handshaker, path, now, send)
    }

    /// Seals and sends one datagram. Until there is a connection, only the last one is kept.
    pub fn send(&mut self, path: Path, bytes: &[u8], now: Time, send: &mut impl FnMut(&[u8])) {
        self.sweep(now);
        let peer = self.peers.entry(path).or_default();
        let Some(sealer) = peer.sealer(&mut self.handshaker, path, now, send) else {
            return bytes.clone_into(&mut peer.held);
        };
        self.scratch.resize(bytes.len() + OVERHEAD, 0);
        let run = Run { bytes, datagram_len: bytes.len().max(1) };
        sealer.seal(run, &mut &mut self.scratch[..]).into_iter().for_each(|it| send(it.bytes));
    }

    /// Takes a datagram, and opens it into `room`. To a sender that has not just proved the key, it
    /// sends at most one reply, which is no longer than `datagram`, and keeps nothing.
    #[inline]
    pub fn open<'a>(
        &mut self,
        datagram: &[u8],
        path: Path,
        room: &'a mut [u8],
        now: Time,
        send: &mut impl FnMut(&[u8]),
    ) -> Opened<'a> {
        let Some((header, rest)) = Header::read(datagram).filter(|it| it.0.kind == kind::SEALED)
        else {
            return self.handle_unsealed(datagram, path, now, send);
        };
        self.sweep(now);
        let peer = self.peers.get_mut(&path).ok_or(Rejection::Forged);
        match peer.and_then(|peer| peer.open(header, rest, room, now)) {
            Ok(plain) => return Opened::Datagram(plain),
            Err(Rejection::Forged) => self.counters.forged += 1,
            Err(Rejection::Replayed) => self.counters.replayed += 1,
        }
        Opened::Nothing
    }

    /// The number of paths that it keeps anything for.
    pub fn peers(&self) -> usize {
        self.peers.len()
    }

    /// What has been seen so far.
    pub fn counters(&self) -> SealCounters {
        self.counters
    }

    #[cold]
    fn handle_unsealed(
        &mut self,
        datagram: &[u8],
        path: Path,
        now: Time,
        send: &mut impl FnMut(&[u8]),
    ) -> Opened<'static> {
        let Some((header, _)) = Header::read(datagram) else {
            self.counters.unsealed += 1;
            if !is_plaintext_control(datagram) {
                return Opened::Nothing;
            }
            send(&Header::new(kind::NEEDS_KEY, ConnectionId::default(), 0).to_bytes());
            return Opened::Stranger(Mismatch::NoKey);
        };
        if let Some(message) = self.handshaker.verify(datagram) {
            let outcome = self.handle_handshake(message, path, now, send);
            self.counters.replayed += u64::from(outcome.is_none());
            return Opened::Nothing;
        }
        let is_awaited = self.peers.get(&path).is_some_and(|peer| peer.is_attempting(header.id));
        if let Some(mismatch) = header.hint().filter(|_| is_awaited) {
            return Opened::Refused(mismatch);
        }
        self.counters.forged += 1;
        if header.kind != kind::KNOCK {
            return Opened::Nothing;
        }
        send(&Header::new(kind::OTHER_KEY, header.id, 0).to_bytes());
        Opened::Stranger(Mismatch::OtherKey)
    }

    /// `None` for a message that has had its day.
    fn handle_handshake(
        &mut self,
        message: Signed<'_>,
        path: Path,
        now: Time,
        send: &mut impl FnMut(&[u8]),
    ) -> Option<()> {
        let Self { handshaker, peers, config, .. } = self;
        match message.header.kind {
            kind::KNOCK => send(&handshaker.challenge(message, path, now)),
            kind::CHALLENGE => {
                peers.get_mut(&path)?.handle_challenge(message, handshaker, now, send)?
            }
            kind::HELLO => self.handle_hello(message, path, now, send)?,
            _ => {
                peers.get_mut(&path)?.handle_welcome(message, config.datagrams_per_key, now)?;
                self.connected(path, now, send);
            }
        }
        Some(())
    }

    fn handle_hello(
        &mut self,
        hello: Signed<'_>,
        path: Path,
        now: Time,
        send: &mut impl FnMut(&[u8]),
    ) -> Option<()> {
        let header = hello.header;
        self.handshaker.is_timely(hello, path, now).then_some(())?;
        // Each cookie makes one connection. The same HELLO comes again if its WELCOME was lost.
        let welcomed = self.peers.get(&path).and_then(|peer| peer.welcomed.as_ref());
        if let Some((last, welcome)) = welcomed.filter(|(last, _)| header.number <= last.number) {
            (last.id == header.id).then(|| send(welcome));
            return None;
        }
        // Whoever sends this end's own messages back must not connect it to itself.
        if self.peers.values().any(|peer| peer.is_attempting(header.id)) {
            return None;
        }
        self.sweep(now);
        if self.peers.len() >= self.config.max_peers && !self.peers.contains_key(&path) {
            self.counters.refused_peers += 1;
            return Some(());
        }
        let (chains, welcome) = self.handshaker.welcome(hello)?;
        send(&welcome);
        let peer = self.peers.entry(path).or_default();
        peer.admit(Connection::new(header.id, chains, self.config.datagrams_per_key, now), now);
        peer.welcomed = Some((header, welcome));
        self.connected(path, now, send);
        Some(())
    }

    fn connected(&mut self, path: Path, now: Time, send: &mut impl FnMut(&[u8])) {
        self.counters.handshakes += 1;
        let held = self.peers.get_mut(&path).map(|peer| std::mem::take(&mut peer.held));
        if let Some(held) = held.filter(|held| !held.is_empty()) {
            self.send(path, &held, now, send);
        }
    }

    #[inline]
    fn sweep(&mut self, now: Time) {
        if now >= self.sweep_at {
            self.peers.retain(|_, peer| now - peer.used_at < FORGET_AFTER);
            self.peers.values_mut().for_each(|peer| peer.drop_retired(now));
            self.sweep_at = now + FORGET_AFTER / 4;
        }
    }
}
