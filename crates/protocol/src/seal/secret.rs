//! Keys, and what is derived from them.

use std::fmt;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::hmac;
use zeroize::Zeroizing;

/// The length of a [`Tag`].
pub const TAG_LEN: usize = 16;

/// Shows that some bytes come from one who has a secret.
pub type Tag = [u8; TAG_LEN];

/// 256 secret bits. They lie on the heap, so that a move leaves no copy, and are zeroed on drop.
#[derive(Clone)]
pub struct Secret(Box<Zeroizing<[u8; Self::LEN]>>);

impl Secret {
    /// Its length in bytes.
    pub const LEN: usize = 32;

    /// A copy of `bytes`.
    pub fn new(bytes: &[u8; Self::LEN]) -> Self {
        let mut secret = Self(Box::default());
        secret.0.copy_from_slice(bytes);
        secret
    }

    /// Its bytes.
    pub fn expose(&self) -> &[u8; Self::LEN] {
        &self.0
    }

    /// A secret for one purpose, which tells nothing of this one or of those for others.
    #[must_use]
    pub fn derive(&self, purpose: &str) -> Self {
        let mut derived = Self(Box::default());
        derived.0.copy_from_slice(self.hmac(&[purpose.as_bytes()]).as_ref());
        derived
    }

    /// The tag of `parts`, joined. At most one of them may vary in length.
    pub fn sign(&self, parts: &[&[u8]]) -> Tag {
        let full = self.hmac(parts);
        std::array::from_fn(|index| full.as_ref()[index])
    }

    /// Whether `tag` is that of `parts`. The time that it takes tells nothing.
    pub fn verify(&self, parts: &[&[u8]], tag: &[u8]) -> bool {
        verify_slices_are_equal(&self.sign(parts), tag).is_ok()
    }

    /// Uses it as a generator: gives a new secret, and forgets how that was made.
    pub(super) fn draw(&mut self) -> Self {
        let drawn = self.derive("drawn");
        *self = self.derive("next");
        drawn
    }

    fn hmac(&self, parts: &[&[u8]]) -> hmac::Tag {
        let mut context = hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, &self.0[..]));
        parts.iter().for_each(|part| context.update(part));
        context.sign()
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        verify_slices_are_equal(self.expose(), other.expose()).is_ok()
    }
}

impl Eq for Secret {}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}
