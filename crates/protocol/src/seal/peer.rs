//! What a gate keeps for a path that it sends to, or that has proved the key.

use std::time::Duration;

use super::Path;
use super::cipher::{Opener, Rejection, Sealer};
use super::handshake::{Chains, Handshaker, Noise, Signed};
use super::message::{ConnectionId, Header};
use crate::Time;

/// A peer that leaves datagrams unanswered this long may have restarted, and is knocked at. The
/// old connection is used meanwhile, so a wrong guess costs nothing but the handshake.
const UNANSWERED_FOR: Duration = Duration::from_millis(250);
/// A handshake that has stuck for this long starts again.
const ATTEMPT_LIFETIME: Duration = Duration::from_secs(2);
/// A KNOCK arrives on another path than its own if addresses are translated, or if it is an
/// observer's copy. The answer to the real one gets this long to come, before the former is assumed.
const DETOUR_WAIT: Duration = Duration::from_millis(100);
const FIRST_RETRY: Duration = Duration::from_micros(500);
const LONGEST_RETRY: Duration = Duration::from_millis(50);
/// Both ends may knock at once, and each may still have datagrams of an earlier connection on the way.
const MAX_CONNECTIONS: usize = 4;
/// A datagram stops opening between one and four of these after a later one, or a later
/// connection. A receiver remembers an ended stream for longer, so that a datagram which was held
/// back and has since been repeated cannot start that stream again.
const OVERTAKEN_FOR: Duration = Duration::from_secs(10);
/// How long a connection lasts that has been succeeded, or that the peer has not used yet.
const RETIREMENT: Duration = OVERTAKEN_FOR.saturating_mul(3);

pub(super) struct Connection {
    id: ConnectionId,
    sealer: Sealer,
    opener: Box<Opener>,
    /// Datagrams below this number have been overtaken for too long.
    floor: u64,
    /// The number after the highest so far, and when any was last opened.
    newest: (u64, Time),
    /// What that number was, and when, a while ago.
    mark: (u64, Time),
    /// Never, for the one connection that is in use.
    retires_at: Time,
}

impl Connection {
    pub fn new(id: ConnectionId, chains: Chains, datagrams_per_key: u64, now: Time) -> Self {
        let sealer = Sealer::new(id, chains.sending, datagrams_per_key, now);
        let opener = Box::new(Opener::new(chains.receiving));
        Self {
            id,
            sealer,
            opener,
            floor: 0,
            newest: (0, now),
            mark: (0, now),
            retires_at: now + RETIREMENT,
        }
    }

    #[inline]
    fn open<'a>(
        &mut self,
        header: Header,
        rest: &[u8],
        room: &'a mut [u8],
        now: Time,
    ) -> Result<&'a [u8], Rejection> {
        if now - self.mark.1 >= OVERTAKEN_FOR {
            self.floor =
                if now - self.newest.1 >= OVERTAKEN_FOR { self.newest.0 } else { self.mark.0 };
            self.mark = (self.newest.0, now);
        }
        if header.number < self.floor {
            return Err(Rejection::Replayed);
        }
        let plain = self.opener.open(header, rest, room)?;
        self.newest = (self.newest.0.max(header.number.saturating_add(1)), now);
        Ok(plain)
    }
}

/// A handshake that this end has begun.
struct Attempt {
    id: ConnectionId,
    /// The KNOCK, and once there is `noise`, the HELLO.
    message: Vec<u8>,
    noise: Option<Noise>,
    /// From when a CHALLENGE by a detour is answered.
    takes_detour_at: Option<Time>,
    expires_at: Time,
    retry_at: Time,
    retry: Duration,
}

impl Attempt {
    fn new(id: ConnectionId, message: Vec<u8>, noise: Option<Noise>, now: Time) -> Self {
        let expires_at = now + ATTEMPT_LIFETIME;
        Self {
            id,
            message,
            noise,
            takes_detour_at: None,
            expires_at,
            retry_at: now,
            retry: FIRST_RETRY,
        }
    }

    fn send_if_due(&mut self, now: Time, send: &mut impl FnMut(&[u8])) {
        if now >= self.retry_at {
            send(&self.message);
            (self.retry_at, self.retry) = (now + self.retry, LONGEST_RETRY.min(self.retry * 2));
        }
    }
}

#[derive(Default)]
pub(super) struct Peer {
    /// The newest first. In use is the newest that the peer is known to have.
    connections: Vec<Connection>,
    attempt: Option<Attempt>,
    /// The header of the last HELLO that was taken, and its answer.
    pub welcomed: Option<(Header, Vec<u8>)>,
    /// The last datagram that found no connection. It leaves as soon as there is one.
    pub held: Vec<u8>,
    unanswered_since: Option<Time>,
    pub used_at: Time,
}

impl Peer {
    /// What to seal with now. It knocks if there is nothing, or if the peer has gone quiet.
    #[inline]
    pub fn sealer(
        &mut self,
        handshaker: &mut Handshaker,
        path: Path,
        now: Time,
        send: &mut impl FnMut(&[u8]),
    ) -> Option<&mut Sealer> {
        self.used_at = now;
        let since = *self.unanswered_since.get_or_insert(now);
        if self.connections.is_empty() || now >= since + UNANSWERED_FOR {
            self.knock(handshaker, path, now, send);
        }
        let index = self.in_use().unwrap_or(0);
        let sealer = &mut self.connections.get_mut(index)?.sealer;
        sealer.refresh(now);
        Some(sealer)
    }

    #[inline]
    pub fn open<'a>(
        &mut self,
        header: Header,
        rest: &[u8],
        room: &'a mut [u8],
        now: Time,
    ) -> Result<&'a [u8], Rejection> {
        let index = self.connections.iter().position(|it| it.id == header.id);
        let index = index.ok_or(Rejection::Forged)?;
        let plain = self.connections[index].open(header, rest, room, now)?;
        match self.in_use().filter(|&used| used <= index) {
            None => {
                self.confirm(index, now);
                self.heard(now);
            }
            // Ends that knocked at once may each use the connection that the other is retiring. Just
            // one of them then takes that for silence, and its next handshake settles the matter.
            Some(used) if header.id.0 > self.connections[used].id.0 => self.used_at = now,
            Some(_) => self.heard(now),
        }
        Ok(plain)
    }

    pub fn is_attempting(&self, id: ConnectionId) -> bool {
        self.attempt.as_ref().is_some_and(|attempt| attempt.id == id)
    }

    /// Answers one CHALLENGE to its KNOCK, a direct one if it can. `None` for any that comes later.
    pub fn handle_challenge(
        &mut self,
        challenge: Signed<'_>,
        handshaker: &mut Handshaker,
        now: Time,
        send: &mut impl FnMut(&[u8]),
    ) -> Option<()> {
        let id = challenge.header.id;
        let attempt = self.attempt.as_mut().filter(|it| it.id == id && it.noise.is_none())?;
        if challenge.is_detour() && now < *attempt.takes_detour_at.get_or_insert(now + DETOUR_WAIT)
        {
            return Some(());
        }
        let (noise, hello) = handshaker.hello(challenge)?;
        *attempt = Attempt::new(id, hello, Some(noise), now);
        attempt.send_if_due(now, send);
        Some(())
    }

    /// Takes the first WELCOME to its HELLO. `None` for any other.
    pub fn handle_welcome(&mut self, welcome: Signed<'_>, per_key: u64, now: Time) -> Option<()> {
        let id = welcome.header.id;
        let noise = self.attempt.as_mut().filter(|it| it.id == id)?.noise.as_mut()?;
        let connection = Connection::new(id, noise.finish(welcome)?, per_key, now);
        self.insert(connection);
        self.confirm(0, now);
        self.heard(now);
        Some(())
    }

    /// Takes a connection that the peer has begun. Its WELCOME may yet be lost, so it does not
    /// displace one that works.
    pub fn admit(&mut self, connection: Connection, now: Time) {
        self.insert(connection);
        (self.unanswered_since, self.used_at) = (None, now);
    }

    pub fn drop_retired(&mut self, now: Time) {
        self.connections.retain(|connection| now < connection.retires_at);
    }

    #[inline]
    fn in_use(&self) -> Option<usize> {
        self.connections.iter().position(|connection| connection.retires_at == Time::NEVER)
    }

    /// Uses a connection that the peer has too, and retires all earlier ones for good.
    #[cold]
    fn confirm(&mut self, index: usize, now: Time) {
        self.connections[index].retires_at = Time::NEVER;
        for earlier in &mut self.connections[index + 1..] {
            earlier.retires_at = earlier.retires_at.min(now + RETIREMENT);
        }
    }

    fn insert(&mut self, connection: Connection) {
        if self.connections.len() == MAX_CONNECTIONS {
            let oldest_spare = self.connections.iter().rposition(|it| it.retires_at != Time::NEVER);
            oldest_spare.into_iter().for_each(|index| drop(self.connections.remove(index)));
        }
        self.connections.insert(0, connection);
    }

    #[inline]
    fn heard(&mut self, now: Time) {
        (self.unanswered_since, self.used_at) = (None, now);
        if self.attempt.is_some() {
            self.attempt = None;
        }
    }

    #[cold]
    fn knock(
        &mut self,
        handshaker: &mut Handshaker,
        path: Path,
        now: Time,
        send: &mut impl FnMut(&[u8]),
    ) {
        self.attempt.take_if(|attempt| now >= attempt.expires_at);
        let begin = || {
            let (id, knock) = handshaker.knock(path);
            Attempt::new(id, knock, None, now)
        };
        self.attempt.get_or_insert_with(begin).send_if_due(now, send);
    }
}
