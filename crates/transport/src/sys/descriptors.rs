//! Descriptors that all streams of a process share.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};

use rustix::event::{EventfdFlags, eventfd};

use super::PerProcess;
use crate::sync::lock;

/// A value that exists for as long as it has a user.
pub(super) struct WeakCache<T>(Mutex<Weak<T>>);

impl<T> Default for WeakCache<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> WeakCache<T> {
    pub fn get_or_create(&self, create: impl FnOnce() -> io::Result<T>) -> io::Result<Arc<T>> {
        let mut cached = lock(&self.0);
        let value = cached.upgrade().map_or_else(|| create().map(Arc::new), Ok)?;
        *cached = Arc::downgrade(&value);
        Ok(value)
    }
}

/// Keeps one descriptor number free, so that a process which has run out can still tell its peers.
pub(crate) struct ReserveDescriptor(Mutex<Option<OwnedFd>>);

impl ReserveDescriptor {
    pub fn get_shared() -> io::Result<Arc<Self>> {
        static RESERVE: PerProcess<WeakCache<ReserveDescriptor>> = PerProcess::new();
        RESERVE.get().get_or_create(|| Ok(Self(Mutex::new(Some(open_placeholder()?)))))
    }

    /// Frees the number during `work`, which must close what it opens. Another thread may take it.
    pub fn release_during<T>(&self, work: impl FnOnce() -> T) -> T {
        let mut placeholder = lock(&self.0);
        *placeholder = None;
        let outcome = work();
        *placeholder = open_placeholder().ok();
        outcome
    }

    /// Reserves a number again, if another thread took the last one.
    pub fn replenish(&self) {
        let mut placeholder = lock(&self.0);
        if placeholder.is_none() {
            *placeholder = open_placeholder().ok();
        }
    }
}

fn open_placeholder() -> io::Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC)?)
}
