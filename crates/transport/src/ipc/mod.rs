//! Streams through shared memory.
//!
//! A publisher owns one memory file. It starts with a ring of records, which holds short messages
//! and which all subscribers read. A long message has a segment of the file to itself, and a
//! record names it. Each subscriber has a small control file, for its cursor and for the segments
//! that it still holds. The files travel over a Unix socket, whose hang-up means that the peer
//! has gone.
//!
//! A forked child has no share in the socket, but may still read messages that its parent held.
//! [`heirs`] keeps those unchanged.

mod door;
mod heirs;
mod image;
mod leftovers;
mod mappings;
mod memory;
mod probe;
mod publisher;
mod pump;
mod reader;
mod segments;
mod vetting;
mod writer;

pub(crate) use door::has_first_subscriber;
pub(crate) use memory::{Lease, LentSegment};
pub(crate) use reader::Reader;
pub(crate) use writer::Writer;

/// A thread that is about to sleep sets a flag, and the other side reads that flag without a fence,
/// which would cost it more than a message does. So each can miss the other's latest store. Such a
/// store lands within this time, which the sleeper waits before its last look.
const STORE_DELAY: std::time::Duration = std::time::Duration::from_micros(2);
/// Nothing guarantees that, so a wake-up that was missed all the same is made up for this often.
const WAKE_CHECK_INTERVAL: std::time::Duration = std::time::Duration::from_millis(100);

fn let_stores_land() {
    std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    let end = crate::clock::now() + STORE_DELAY;
    while crate::clock::now() < end {
        std::hint::spin_loop();
    }
}
