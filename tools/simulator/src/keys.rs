//! The gates of a keyed run, a check that no nonce repeats, and someone who meddles on the path.

use std::collections::{BTreeMap, HashSet};
use std::net::SocketAddr;

use fastrand::Rng;
use ndwire_protocol::Time;
use ndwire_protocol::seal::{Gate, GateConfig, OVERHEAD, Opened, Path, Secret, TAG_LEN};

/// How many datagrams the meddler keeps to send again.
const RECORDED: usize = 256;

/// How a run uses its key.
#[derive(Clone, Copy, Debug)]
pub struct Keying {
    /// Far fewer than in earnest, so that keys change within a run.
    pub datagrams_per_key: u64,
    /// The chance that a datagram is followed by an earlier one, as it was or altered.
    pub meddling: f64,
}

type Recording = (SocketAddr, SocketAddr, Vec<u8>);

pub struct Keys {
    keying: Keying,
    key: Secret,
    /// Whether ends know themselves by other addresses than their peers do, as behind a NAT.
    is_translated: bool,
    gates: BTreeMap<SocketAddr, Gate>,
    rng: Rng,
    recorded: Vec<Recording>,
    /// The start of each keystream so far. One repeats just when a key meets a nonce twice.
    keystreams: HashSet<[u8; 16]>,
    /// The tag of each datagram that was sealed and has not been opened.
    unopened: HashSet<[u8; TAG_LEN]>,
}

impl Keys {
    pub fn new(keying: Keying, mut rng: Rng) -> Self {
        let (gates, recorded, keystreams, unopened) = Default::default();
        let (key, is_translated) = (secret(&mut rng), rng.u8(..4) == 0);
        Self { keying, key, is_translated, gates, rng, recorded, keystreams, unopened }
    }

    /// What leaves `from` when a stream sends `plain`.
    pub fn seal(
        &mut self,
        from: SocketAddr,
        to: SocketAddr,
        plain: &[u8],
        now: Time,
    ) -> Vec<Vec<u8>> {
        let (mut out, path) = (Vec::new(), self.path(from, to));
        self.gate(from, now).send(path, plain, now, &mut |bytes| out.push(bytes.to_vec()));
        if let Some(sealed) = out.last().filter(|it| is_sealed(it)) {
            assert_eq!(sealed.len(), plain.len() + OVERHEAD);
            let body = &sealed[OVERHEAD - TAG_LEN..];
            let keystream = std::array::from_fn(|index| plain[index] ^ body[index]);
            assert!(self.keystreams.insert(keystream), "a nonce was used twice with one key");
        }
        self.note_sent(&out);
        out
    }

    /// What the streams at `to` get of a datagram, and what goes back to `from`.
    pub fn open(
        &mut self,
        from: SocketAddr,
        to: SocketAddr,
        bytes: &[u8],
        now: Time,
    ) -> (Option<Vec<u8>>, Vec<Vec<u8>>) {
        let (mut room, mut out) = (vec![0; bytes.len()], Vec::new());
        let answer = &mut |bytes: &[u8]| out.push(bytes.to_vec());
        let path = self.path(to, from);
        let plain = match self.gate(to, now).open(bytes, path, &mut room, now, answer) {
            Opened::Datagram(plain) => Some(plain.to_vec()),
            _ => None,
        };
        assert!(plain.is_none() || self.unopened.remove(&tag(bytes)), "a replay was let in");
        self.note_sent(&out);
        (plain, out)
    }

    /// Perhaps records a datagram, and perhaps gives one to slip in after it.
    pub fn meddle(&mut self, from: SocketAddr, to: SocketAddr, bytes: &[u8]) -> Option<Recording> {
        let Self { rng, recorded, keying, .. } = self;
        if recorded.len() < RECORDED {
            recorded.push((from, to, bytes.to_vec()));
        } else if !is_sealed(bytes) || rng.u8(..8) == 0 {
            recorded[rng.usize(..RECORDED)] = (from, to, bytes.to_vec());
        }
        if rng.f64() >= keying.meddling {
            return None;
        }
        let (from, to, mut bytes) = rng.choice(&*recorded)?.clone();
        let index = rng.usize(..bytes.len());
        match rng.u8(..4) {
            0 => bytes[index] ^= 1 << rng.u8(..8),
            1 => bytes.truncate(index),
            _ => {}
        }
        Some((from, to, bytes))
    }

    /// The process at `address` dies, with all its connections.
    pub fn forget(&mut self, address: SocketAddr) {
        self.gates.remove(&address);
    }

    fn path(&self, mut local: SocketAddr, remote: SocketAddr) -> Path {
        if self.is_translated {
            local.set_ip([192, 168, 0, 1].into());
        }
        Path { remote, local }
    }

    fn note_sent(&mut self, datagrams: &[Vec<u8>]) {
        self.unopened.extend(datagrams.iter().filter(|it| is_sealed(it)).map(|it| tag(it)));
    }

    fn gate(&mut self, address: SocketAddr, now: Time) -> &mut Gate {
        let Keying { datagrams_per_key, .. } = self.keying;
        let config = GateConfig { datagrams_per_key, ..GateConfig::default() };
        let new = || Gate::new(&self.key, secret(&mut self.rng), config, now);
        self.gates.entry(address).or_insert_with(new)
    }
}

fn secret(rng: &mut Rng) -> Secret {
    Secret::new(&std::array::from_fn(|_| rng.u8(..)))
}

/// The sixth byte is the kind.
fn is_sealed(datagram: &[u8]) -> bool {
    datagram[5] == 0
}

fn tag(sealed: &[u8]) -> [u8; TAG_LEN] {
    *sealed.last_chunk().expect("a sealed datagram ends with its tag")
}
