//! Secret randomness.

use std::io;

use ndwire_protocol::seal::Secret;
use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};
use zeroize::Zeroizing;

pub(crate) fn random_secret() -> io::Result<Secret> {
    let mut bytes = Zeroizing::new([0; Secret::LEN]);
    match retry_on_intr(|| getrandom(&mut bytes[..], GetRandomFlags::empty()))? {
        Secret::LEN => Ok(Secret::new(&bytes)),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}
