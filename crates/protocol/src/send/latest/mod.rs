//! Serving receivers that want only the newest message.
//!
//! A [`Tap`] copies the newest whole message out of the publisher's log, so that the log never
//! waits. Each such receiver has a [`Feed`]: a log of its own, which takes the newest message
//! whenever the one before has been sent.

mod feed;
mod tap;

pub(super) use feed::Feed;
pub(super) use tap::Tap;

/// A whole message. Feeds share it for as long as they are sending it.
#[derive(Default)]
pub struct Snapshot {
    bytes: Vec<u8>,
    number: u64,
}
