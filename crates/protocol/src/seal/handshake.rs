//! The four messages that make a connection. Each is a header, a cookie, perhaps a Noise message,
//! and a tag, so one hash turns away a datagram that was made without the key.

use std::time::Duration;

use snow::{Builder, HandshakeState};
use zeroize::Zeroizing;

use super::message::{ConnectionId, HEADER_LEN, Header, kind};
use super::primitives::Primitives;
use super::{Path, Secret, TAG_LEN, Tag};
use crate::Time;

const PATTERN: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
/// An ephemeral key, and the tag of an empty payload.
const NOISE_LEN: usize = 32 + TAG_LEN;
/// How long a cookie is good for.
pub(super) const COOKIE_LIFETIME: Duration = Duration::from_secs(5);

/// A handshake message whose tag is right. It may still be a replay.
#[derive(Clone, Copy)]
pub(super) struct Signed<'a> {
    pub header: Header,
    cookie: Tag,
    noise: &'a [u8],
}

impl Signed<'_> {
    /// Whether this CHALLENGE answers a KNOCK that arrived with other addresses than it was sent with.
    pub fn is_detour(&self) -> bool {
        self.header.generation != 0
    }
}

/// The first keys of a connection.
pub(super) struct Chains {
    pub sending: Secret,
    pub receiving: Secret,
}

/// A Noise handshake that is under way.
pub(super) struct Noise(Box<HandshakeState>);

impl Noise {
    fn state(psk: &Secret, seed: Secret, prologue: &[u8], starts: bool) -> Option<HandshakeState> {
        let builder = Builder::with_resolver(PATTERN.parse().ok()?, Box::new(Primitives(seed)));
        let builder = builder.psk(0, psk.expose()).ok()?.prologue(prologue).ok()?;
        if starts { builder.build_initiator() } else { builder.build_responder() }.ok()
    }

    fn write(&mut self) -> Option<[u8; NOISE_LEN]> {
        let mut message = [0; NOISE_LEN];
        (self.0.write_message(&[], &mut message).ok()? == NOISE_LEN).then_some(message)
    }

    fn read(&mut self, message: &[u8]) -> Option<()> {
        self.0.read_message(message, &mut []).ok().map(drop)
    }

    fn split(&mut self) -> Chains {
        let keys = Zeroizing::new(self.0.dangerously_get_raw_split());
        let (out, back) = (Secret::new(&keys.0), Secret::new(&keys.1));
        let (sending, receiving) = if self.0.is_initiator() { (out, back) } else { (back, out) };
        Chains { sending, receiving }
    }

    /// Takes the WELCOME.
    pub fn finish(&mut self, welcome: Signed<'_>) -> Option<Chains> {
        self.read(welcome.noise).map(|()| self.split())
    }
}

impl Drop for Noise {
    /// `snow` zeroes nothing, so a blank state is written over its key and its chaining key.
    fn drop(&mut self) {
        let zero = Secret::new(&[0; Secret::LEN]);
        if let Some(blank) = Self::state(&zero, zero.clone(), &[], true) {
            *self.0 = blank;
            std::hint::black_box(&mut *self.0);
        }
    }
}

/// Writes and checks the handshakes of one socket. It keeps nothing about any peer.
pub(super) struct Handshaker {
    psk: Secret,
    signing: Secret,
    tracing: Secret,
    /// Only this socket has it, so a cookie does not outlive a restart.
    baking: Secret,
    random: Secret,
    /// Cookies count from here, so that they do not tell how long the host has been up.
    started_at: Time,
}

impl Handshaker {
    pub fn new(key: &Secret, mut random: Secret, now: Time) -> Self {
        let (psk, signing) = (key.derive("ndwire 1 noise"), key.derive("ndwire 1 handshake tag"));
        let tracing = key.derive("ndwire 1 path tag");
        Self { psk, signing, tracing, baking: random.draw(), random, started_at: now }
    }

    /// `None` unless `datagram` is a handshake message that was made with the key.
    pub fn verify<'a>(&self, datagram: &'a [u8]) -> Option<Signed<'a>> {
        let (signed, tag) = datagram.split_last_chunk::<TAG_LEN>()?;
        let (header, rest) = Header::read(signed)?;
        let (&cookie, noise) = rest.split_first_chunk()?;
        let noise_len = match header.kind {
            kind::KNOCK | kind::CHALLENGE => 0,
            kind::HELLO | kind::WELCOME => NOISE_LEN,
            _ => return None,
        };
        let is_genuine = noise.len() == noise_len && self.signing.verify(&[signed], tag);
        is_genuine.then_some(Signed { header, cookie, noise })
    }

    /// In place of a cookie it has a tag of the path, by which the peer knows a copy from elsewhere.
    pub fn knock(&mut self, path: Path) -> (ConnectionId, Vec<u8>) {
        let id = bytemuck::pod_read_unaligned(&self.random.draw().expose()[..size_of::<u32>()]);
        let header = Header::new(kind::KNOCK, id, 0);
        (id, self.sign(header, self.tracing.sign(&[&recipe(header, path)]), &[]))
    }

    pub fn challenge(&self, knock: Signed<'_>, path: Path, now: Time) -> Vec<u8> {
        let is_direct =
            self.tracing.verify(&[&recipe(knock.header, path.reversed())], &knock.cookie);
        let mut header = Header::new(kind::CHALLENGE, knock.header.id, self.age(now));
        header.generation = (!is_direct).into();
        self.sign(header, self.baking.sign(&[&recipe(header, path)]), &[])
    }

    pub fn hello(&mut self, challenge: Signed<'_>) -> Option<(Noise, Vec<u8>)> {
        let mut noise = self.noise(challenge, true)?;
        let message = noise.write()?;
        Some((noise, self.answer(kind::HELLO, challenge, &message)))
    }

    /// Whether its cookie was lately given on `path`.
    pub fn is_timely(&self, hello: Signed<'_>, path: Path, now: Time) -> bool {
        Time(self.age(now)) - Time(hello.header.number) < COOKIE_LIFETIME
            && self.baking.verify(&[&recipe(hello.header, path)], &hello.cookie)
    }

    pub fn welcome(&mut self, hello: Signed<'_>) -> Option<(Chains, Vec<u8>)> {
        let mut noise = self.noise(hello, false)?;
        noise.read(hello.noise)?;
        let message = noise.write()?;
        Some((noise.split(), self.answer(kind::WELCOME, hello, &message)))
    }

    fn age(&self, now: Time) -> u64 {
        now.0.saturating_sub(self.started_at.0)
    }

    /// The prologue ties the keys to the connection's id and its cookie.
    fn noise(&mut self, about: Signed<'_>, starts: bool) -> Option<Noise> {
        let header = Header::new(kind::HELLO, about.header.id, about.header.number);
        let prologue = [header.to_bytes(), about.cookie];
        let state = Noise::state(&self.psk, self.random.draw(), prologue.as_flattened(), starts);
        state.map(Box::new).map(Noise)
    }

    fn answer(&self, kind: u8, to: Signed<'_>, noise: &[u8]) -> Vec<u8> {
        self.sign(Header::new(kind, to.header.id, to.header.number), to.cookie, noise)
    }

    fn sign(&self, header: Header, cookie: Tag, noise: &[u8]) -> Vec<u8> {
        let mut message = Vec::with_capacity(HEADER_LEN + NOISE_LEN + 2 * TAG_LEN);
        message.extend([&header.to_bytes()[..], &cookie, noise].into_iter().flatten());
        message.extend(self.signing.sign(&[&message]));
        message
    }
}

/// What a cookie vouches for: this connection, at this time, on this path.
fn recipe(header: Header, path: Path) -> Vec<u8> {
    let (id, time) = (header.id.0.to_le_bytes(), header.number.to_le_bytes());
    [&id[..], &time, &path.to_bytes()].concat()
}
