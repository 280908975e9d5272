//! What happens at a `fork`, which copies a process without its other threads.
//!
//! - A handle is [`Homebound`]: the child neither uses nor drops it.
//! - A socket is [`Uninherited`]: the child's copy is closed before `fork` returns.
//! - A static is [`PerProcess`]: the child starts a new one.
//! - Shared memory that a child may read is kept for as long as [`Epoch::has_heirs`].

mod handlers;
mod values;

use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) use handlers::Epoch;
pub use handlers::Uninherited;
pub(crate) use values::{Homebound, PerProcess};

use crate::Inherited;

/// How many forks lie between the first process and this one.
static DEPTH: AtomicU64 = AtomicU64::new(0);

/// The process that made something, for telling later whether a `fork` came between.
///
/// Asking is one load from memory, so every call of a handle can afford it.
///
/// ```
/// let origin = ndwire_transport::Origin::here();
/// assert!(!origin.is_inherited());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin(u64);

impl Origin {
    /// This process.
    pub fn here() -> Self {
        handlers::install();
        Self(DEPTH.load(Ordering::Relaxed))
    }

    /// Whether the caller is a forked child of that process, and so lacks its threads.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != DEPTH.load(Ordering::Relaxed)
    }

    /// Fails if it [is inherited](Self::is_inherited).
    #[inline]
    pub fn check(self) -> Result<(), Inherited> {
        if self.is_inherited() { Err(Inherited) } else { Ok(()) }
    }
}
