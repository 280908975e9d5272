//! Ids that need no one to hand them out.

use std::hash::{BuildHasher, RandomState};

/// A number that no other process, thread or call is likely to pick. It is no secret.
#[doc(hidden)]
pub fn random_id() -> u64 {
    RandomState::new().hash_one((std::process::id(), crate::clock::now().0))
}
