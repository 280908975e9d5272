//! Checks that a new publisher receives at its source address, which a sender can forge.
//!
//! The challenge is an RTTM with a nonce as its receiver id. Stock Aeron echoes that too.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;

use crate::wire::{Rttm, Setup};
use crate::{SessionId, Time};

/// Beyond this, a SETUP displaces another, whose publisher repeats it.
const MAX_PENDING_SETUPS: usize = 4096;

/// The SETUPs that wait for the answer to their challenge.
pub(super) struct Challenges {
    seed: u64,
    pending: BTreeMap<(SessionId, SocketAddr), Setup>,
}

impl Challenges {
    pub fn new(seed: u64) -> Self {
        Self { seed, pending: BTreeMap::new() }
    }

    /// Keeps `setup`, and returns the request to send to `from`.
    pub fn start(&mut self, setup: Setup, from: SocketAddr, now: Time) -> Rttm {
        if self.pending.len() >= MAX_PENDING_SETUPS {
            self.pending.pop_first();
        }
        let Setup { stream, session, .. } = setup;
        self.pending.insert((session, from), setup);
        let receiver_id = self.derive_nonce(session, from);
        Rttm { stream, session, asked_at: now, receiver_id, is_request: true }
    }

    /// The SETUP that `echo` verifies, if any.
    pub fn verify(&mut self, echo: &Rttm, from: SocketAddr) -> Option<Setup> {
        let is_valid = echo.receiver_id == self.derive_nonce(echo.session, from);
        is_valid.then(|| self.pending.remove(&(echo.session, from)))?
    }

    pub fn clear(&mut self) {
        self.pending.clear();
    }

    fn derive_nonce(&self, session: SessionId, address: SocketAddr) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.seed, session, address).hash(&mut hasher);
        hasher.finish()
    }
}
