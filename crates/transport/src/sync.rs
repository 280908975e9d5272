//! The primitives of the lock-free code, which loom replaces when it checks that code.

#[cfg(all(test, ndwire_loom))]
use loom::sync as primitives;
#[cfg(not(all(test, ndwire_loom)))]
use std::sync as primitives;

pub(crate) use primitives::atomic::{AtomicBool, AtomicU64, Ordering, fence};
pub(crate) use primitives::{Mutex, MutexGuard};

#[cfg(not(all(test, ndwire_loom)))]
pub(crate) use crate::sys::barrier;

/// Loom has plain fences only, so it checks that each is there, and not which kind it is.
#[cfg(all(test, ndwire_loom))]
pub(crate) mod barrier {
    pub use self::heavy as light;

    pub fn heavy() {
        super::fence(super::Ordering::SeqCst);
    }

    pub fn thread_token() -> u64 {
        1
    }
}

/// Locks a mutex whose contents stay valid even if a thread panics with it.
pub(crate) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
