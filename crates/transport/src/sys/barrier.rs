//! A pair of fences of which the frequent one costs nothing, since the rare one has the kernel
//! fence every running thread of the process.

use std::sync::atomic::{AtomicU8, Ordering, compiler_fence, fence};

use rustix::thread::{MembarrierCommand, membarrier};

use super::Thread;

const UNASKED: u8 = 0;
const ASKED: u8 = 1;
const GRANTED: u8 = 2;

/// Until the kernel grants it, both are plain fences. A forked child inherits the grant.
static STATE: AtomicU8 = AtomicU8::new(UNASKED);

/// Acts as a `SeqCst` fence toward a thread that calls [`heavy`].
#[inline(always)]
pub(crate) fn light() {
    match STATE.load(Ordering::SeqCst) {
        GRANTED => compiler_fence(Ordering::SeqCst),
        _ => fence_and_ask(),
    }
}

pub(crate) fn heavy() {
    fence(Ordering::SeqCst);
    if STATE.load(Ordering::SeqCst) == GRANTED {
        // It fails only while the kernel is out of memory, or under a new seccomp filter.
        if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
            STATE.store(ASKED, Ordering::SeqCst);
            std::thread::sleep(std::time::Duration::from_micros(50));
        }
    }
}

/// Tells the running threads apart.
#[inline(always)]
pub(crate) fn thread_token() -> u64 {
    thread_local!(static PLACE: u8 = const { 0 });
    PLACE.with(|place| std::ptr::from_ref(place).addr() as u64)
}

#[inline(never)]
fn fence_and_ask() {
    fence(Ordering::SeqCst);
    if STATE.load(Ordering::Relaxed) == UNASKED
        && STATE.compare_exchange(UNASKED, ASKED, Ordering::Relaxed, Ordering::Relaxed).is_ok()
    {
        // Asking takes milliseconds.
        drop(Thread::spawn(c"ndwire-barrier", || {
            if membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok() {
                STATE.store(GRANTED, Ordering::SeqCst);
            }
        }));
    }
}
