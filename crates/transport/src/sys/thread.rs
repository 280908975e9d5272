//! Background threads that a forked child can always start.
//!
//! A thread of `std` takes a process-wide lock as it starts and as it ends. If a fork falls on such
//! a moment, every thread of `std` in the child hangs at its start.
#![allow(unsafe_code, reason = "no library starts a thread without `std`")]

use std::ffi::{CStr, c_void};
use std::mem::{self, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{io, ptr};

use super::Origin;

const STACK_LEN: usize = 2 << 20;

type Job = (&'static CStr, Box<dyn FnOnce() + Send>);

/// Dropping it lets the thread run on.
pub(crate) struct Thread {
    id: libc::pthread_t,
    origin: Origin,
}

// SAFETY: the id, which is a pointer on some systems, may be used from any thread.
unsafe impl Send for Thread {}
// SAFETY: a shared reference gives no access to it.
unsafe impl Sync for Thread {}

impl Thread {
    pub fn spawn(name: &'static CStr, work: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        let job = Box::into_raw(Box::<Job>::new((name, Box::new(work))));
        let (mut id, mut attributes) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the attributes are initialised first, which cannot fail on Linux. Either the call
        // sets the id and `run` owns the job, or it fails and the job is still this thread's.
        unsafe {
            libc::pthread_attr_init(attributes);
            libc::pthread_attr_setstacksize(attributes, STACK_LEN);
            let status = libc::pthread_create(id.as_mut_ptr(), attributes, run, job.cast());
            libc::pthread_attr_destroy(attributes);
            if status != 0 {
                drop(Box::from_raw(job));
                return Err(io::Error::from_raw_os_error(status));
            }
            Ok(Self { id: id.assume_init(), origin: Origin::here() })
        }
    }

    /// Waits for its end, unless it is the caller: the owner of a sent buffer can hold the last
    /// handle, and be dropped on that very thread.
    pub fn join(self) {
        // SAFETY: the thread is of this process, and has been neither joined nor detached.
        let is_joined = !self.origin.is_inherited()
            && unsafe {
                libc::pthread_equal(self.id, libc::pthread_self()) == 0
                    && libc::pthread_join(self.id, ptr::null_mut()) == 0
            };
        if is_joined {
            mem::forget(self);
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            // SAFETY: the thread is of this process, and has been neither joined nor detached.
            unsafe { libc::pthread_detach(self.id) };
        }
    }
}

extern "C" fn run(job: *mut c_void) -> *mut c_void {
    // SAFETY: `spawn` has given this thread the box.
    let (name, work) = *unsafe { Box::from_raw(job.cast::<Job>()) };
    // SAFETY: the call only reads the name, which ends in a zero.
    unsafe { libc::pthread_setname_np(libc::pthread_self(), name.as_ptr()) };
    // The panic hook has reported it.
    drop(catch_unwind(AssertUnwindSafe(work)));
    ptr::null_mut()
}
