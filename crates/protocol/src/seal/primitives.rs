//! Gives `snow` its X25519, AES-GCM and SHA-256 from AWS-LC, which zeroes what it frees, and its
//! randomness from the caller.

use aws_lc_rs::aead::{Aad, LessSafeKey};
use aws_lc_rs::agreement::{self, PrivateKey, UnparsedPublicKey, X25519};
use aws_lc_rs::digest::{self, SHA256};
use snow::Error;
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::CryptoResolver;
use snow::types::{Cipher, Dh, Hash, Random};
use zeroize::Zeroizing;

use super::cipher::{aes_gcm, nonce};
use super::{Secret, TAG_LEN};

const POINT_LEN: usize = 32;

/// The primitives of one handshake, with the seed of its ephemeral key.
pub(super) struct Primitives(pub Secret);

impl CryptoResolver for Primitives {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        Some(Box::new(Generator(self.0.clone())))
    }

    fn resolve_dh(&self, _: &DHChoice) -> Option<Box<dyn Dh>> {
        Some(Box::<KeyPair>::default())
    }

    fn resolve_hash(&self, _: &HashChoice) -> Option<Box<dyn Hash>> {
        Some(Box::new(Sha256::new()))
    }

    fn resolve_cipher(&self, _: &CipherChoice) -> Option<Box<dyn Cipher>> {
        Some(Box::new(AesGcm(None)))
    }
}

struct Generator(Secret);

impl Random for Generator {
    fn try_fill_bytes(&mut self, out: &mut [u8]) -> Result<(), Error> {
        for part in out.chunks_mut(Secret::LEN) {
            part.copy_from_slice(&self.0.draw().expose()[..part.len()]);
        }
        Ok(())
    }
}

#[derive(Default)]
struct KeyPair {
    private: Option<PrivateKey>,
    public: [u8; POINT_LEN],
}

impl Dh for KeyPair {
    fn name(&self) -> &'static str {
        "25519"
    }

    fn pub_len(&self) -> usize {
        POINT_LEN
    }

    fn priv_len(&self) -> usize {
        Secret::LEN
    }

    fn set(&mut self, private: &[u8]) {
        self.private = PrivateKey::from_private_key(&X25519, private).ok();
    }

    fn generate(&mut self, random: &mut dyn Random) -> Result<(), Error> {
        let mut private = Zeroizing::new([0; Secret::LEN]);
        random.try_fill_bytes(&mut *private)?;
        self.set(&*private);
        let public = self.private.as_ref().and_then(|it| it.compute_public_key().ok());
        self.public = public.and_then(|it| it.as_ref().try_into().ok()).ok_or(Error::Dh)?;
        Ok(())
    }

    fn pubkey(&self) -> &[u8] {
        &self.public
    }

    /// Only a static key is ever asked for, and this pattern has none.
    fn privkey(&self) -> &[u8] {
        &[]
    }

    fn dh(&self, public: &[u8], out: &mut [u8]) -> Result<(), Error> {
        let public = UnparsedPublicKey::new(&X25519, &public[..POINT_LEN]);
        agreement::agree(self.private.as_ref().ok_or(Error::Dh)?, public, Error::Dh, |shared| {
            out[..shared.len()].copy_from_slice(shared);
            Ok(())
        })
    }
}

struct Sha256(digest::Context);

impl Sha256 {
    fn new() -> Self {
        Self(digest::Context::new(&SHA256))
    }
}

impl Hash for Sha256 {
    fn name(&self) -> &'static str {
        "SHA256"
    }

    fn block_len(&self) -> usize {
        SHA256.block_len()
    }

    fn hash_len(&self) -> usize {
        SHA256.output_len()
    }

    fn reset(&mut self) {
        *self = Self::new();
    }

    fn input(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn result(&mut self, out: &mut [u8]) {
        let digest = std::mem::replace(self, Self::new()).0.finish();
        out[..SHA256.output_len()].copy_from_slice(digest.as_ref());
    }
}

struct AesGcm(Option<LessSafeKey>);

impl Cipher for AesGcm {
    fn name(&self) -> &'static str {
        "AESGCM"
    }

    fn set(&mut self, key: &[u8; Secret::LEN]) {
        self.0 = Some(aes_gcm(key));
    }

    /// It cannot fail here. If it did, the message would lack its tag, and be refused.
    fn encrypt(&self, counter: u64, associated: &[u8], plain: &[u8], out: &mut [u8]) -> usize {
        let len = plain.len() + TAG_LEN;
        let (body, tag) = out[..len].split_at_mut(plain.len());
        let (nonce, associated) = (nonce([0; 4], counter.to_be_bytes()), Aad::from(associated));
        let seal = |key: &LessSafeKey| {
            key.seal_out_of_place_scatter(nonce, associated, plain, body, &[], tag).ok()
        };
        self.0.as_ref().and_then(seal).map_or(0, |()| len)
    }

    fn decrypt(
        &self,
        counter: u64,
        associated: &[u8],
        sealed: &[u8],
        out: &mut [u8],
    ) -> Result<usize, Error> {
        let (body, tag) = sealed.split_last_chunk::<TAG_LEN>().ok_or(Error::Decrypt)?;
        let (key, plain) = self.0.as_ref().zip(out.get_mut(..body.len())).ok_or(Error::Decrypt)?;
        let nonce = nonce([0; 4], counter.to_be_bytes());
        key.open_separate_gather(nonce, Aad::from(associated), body, tag, plain)
            .map_or(Err(Error::Decrypt), |()| Ok(body.len()))
    }
}
