//! Values that a forked child must leave alone, since a thread that it lacks may have been using them.
#![allow(unsafe_code, reason = "a drop that is skipped, and a static without a lock")]

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use super::Origin;
use crate::Inherited;

/// A value that only the process which made it drops. Ask [`check`](Self::check) before using it.
pub(crate) struct Homebound<T> {
    origin: Origin,
    value: ManuallyDrop<T>,
}

impl<T> Homebound<T> {
    pub fn new(value: T) -> Self {
        Self { origin: Origin::here(), value: ManuallyDrop::new(value) }
    }

    #[inline]
    pub fn origin(&self) -> Origin {
        self.origin
    }

    #[inline]
    pub fn check(&self) -> Result<(), Inherited> {
        self.origin.check()
    }

    #[inline]
    pub fn get(&self) -> Result<&T, Inherited> {
        self.check().map(|()| &*self.value)
    }

    #[inline]
    pub fn get_mut(&mut self) -> Result<&mut T, Inherited> {
        self.check().map(|()| &mut *self.value)
    }
}

impl<T> Deref for Homebound<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Homebound<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for Homebound<T> {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            // SAFETY: nothing uses it after this.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

/// A static that each process finds at its default.
pub(crate) struct PerProcess<T>(AtomicPtr<(Origin, T)>);

impl<T: Default + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub fn get(&'static self) -> &'static T {
        loop {
            let current = self.0.load(Ordering::Acquire);
            // SAFETY: it is null or a box from below, which is never freed or borrowed mutably.
            match unsafe { current.as_ref() } {
                Some((origin, value)) if !origin.is_inherited() => return value,
                _ => {}
            }
            let new = Box::into_raw(Box::new((Origin::here(), T::default())));
            // A thread that loses the race leaks its default, once.
            let _ = self.0.compare_exchange(current, new, Ordering::Release, Ordering::Relaxed);
        }
    }
}
