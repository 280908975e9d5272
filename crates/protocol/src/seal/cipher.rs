//! The two directions of a connection, each with a chain of keys.
//!
//! No header is passed as associated data, which would cost time and add nothing: the id and the
//! counter are the nonce, the generation picks the key, and the other two bytes are constants.

use std::time::Duration;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

use super::message::{ConnectionId, HEADER_LEN, Header, OVERHEAD, kind};
use super::replay::ReplayWindow;
use super::{Secret, TAG_LEN};
use crate::{Run, Time};

/// A quiet connection changes its keys this often, so that old traffic cannot be read with them.
const KEY_LIFETIME: Duration = Duration::from_secs(120);

pub(super) fn aes_gcm(key: &[u8; Secret::LEN]) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).expect("a key of 256 bits"))
}

#[inline]
pub(super) fn nonce(prefix: [u8; 4], counter: [u8; 8]) -> Nonce {
    let mut nonce = [0; 12];
    nonce[..4].copy_from_slice(&prefix);
    nonce[4..].copy_from_slice(&counter);
    Nonce::assume_unique_for_key(nonce)
}

#[inline]
fn nonce_of(header: Header) -> Nonce {
    nonce(header.id.0.to_le_bytes(), header.number.to_le_bytes())
}

fn next_key(chain: &mut Secret) -> LessSafeKey {
    aes_gcm(chain.draw().expose())
}

/// Seals the datagrams to one peer.
pub struct Sealer {
    /// That of the next datagram. Its counter never starts again, even with a new key.
    header: Header,
    key: LessSafeKey,
    chain: Secret,
    datagrams_per_key: u64,
    /// The counter and the time at which the key is worn out.
    worn_at: (u64, Time),
}

impl Sealer {
    pub(super) fn new(id: ConnectionId, mut chain: Secret, per_key: u64, now: Time) -> Self {
        Self {
            header: Header::new(kind::SEALED, id, 0),
            key: next_key(&mut chain),
            chain,
            datagrams_per_key: per_key,
            worn_at: (per_key, now + KEY_LIFETIME),
        }
    }

    /// The room that `run` takes when it is sealed.
    #[inline]
    pub fn sealed_len(run: Run<'_>) -> usize {
        run.bytes.len() + run.bytes.len().div_ceil(run.datagram_len) * OVERHEAD
    }

    /// Seals each datagram of `run` into the start of `room`, and leaves the rest in `room`. The
    /// result is a run too. `None` if the room is too short.
    #[inline]
    pub fn seal<'a>(&mut self, run: Run<'_>, room: &mut &'a mut [u8]) -> Option<Run<'a>> {
        let bytes = room.split_off_mut(..Self::sealed_len(run))?;
        let datagram_len = run.datagram_len + OVERHEAD;
        for (plain, out) in run.bytes.chunks(run.datagram_len).zip(bytes.chunks_mut(datagram_len)) {
            let header = self.header;
            self.header.number = header.number.checked_add(1)?;
            let (head, rest) = out.split_at_mut(HEADER_LEN);
            let (body, tag) = rest.split_at_mut(plain.len());
            head.copy_from_slice(&header.to_bytes());
            self.key
                .seal_out_of_place_scatter(nonce_of(header), Aad::empty(), plain, body, &[], tag)
                .ok()?;
        }
        Some(Run { bytes, datagram_len })
    }

    /// Moves to the next key if this one is worn out.
    #[inline]
    pub(super) fn refresh(&mut self, now: Time) {
        if self.header.number >= self.worn_at.0 || now >= self.worn_at.1 {
            self.key = next_key(&mut self.chain);
            self.header.generation = self.header.generation.wrapping_add(1);
            self.worn_at =
                (self.header.number.saturating_add(self.datagrams_per_key), now + KEY_LIFETIME);
        }
    }
}

/// Why a sealed datagram was not opened.
pub(super) enum Rejection {
    Forged,
    Replayed,
}

/// Opens the datagrams from one peer.
pub(super) struct Opener {
    generation: u16,
    /// For datagrams that were overtaken.
    previous: Option<LessSafeKey>,
    current: LessSafeKey,
    /// Is made ahead, so that a forged generation costs no more than any other forgery.
    next: LessSafeKey,
    chain: Secret,
    window: ReplayWindow,
}

impl Opener {
    pub fn new(mut chain: Secret) -> Self {
        let (current, next) = (next_key(&mut chain), next_key(&mut chain));
        Self { generation: 0, previous: None, current, next, chain, window: ReplayWindow::new() }
    }

    /// Opens `rest`, which follows `header`, into `room`. Only a genuine datagram changes anything.
    #[inline]
    pub fn open<'a>(
        &mut self,
        header: Header,
        rest: &[u8],
        room: &'a mut [u8],
    ) -> Result<&'a [u8], Rejection> {
        let (body, tag) = rest.split_last_chunk::<TAG_LEN>().ok_or(Rejection::Forged)?;
        let plain = room.get_mut(..body.len()).ok_or(Rejection::Forged)?;
        if !self.window.is_fresh(header.number) {
            return Err(Rejection::Replayed);
        }
        let step = header.generation.wrapping_sub(self.generation) as i16;
        let key = match (step, &self.previous) {
            (0, _) => &self.current,
            (1, _) => &self.next,
            (-1, Some(previous)) => previous,
            _ => return Err(Rejection::Forged),
        };
        key.open_separate_gather(nonce_of(header), Aad::empty(), body, tag, plain)
            .map_err(|_| Rejection::Forged)?;
        self.window.mark(header.number);
        if step == 1 {
            let next = std::mem::replace(&mut self.next, next_key(&mut self.chain));
            self.previous = Some(std::mem::replace(&mut self.current, next));
            self.generation = header.generation;
        }
        Ok(plain)
    }
}
