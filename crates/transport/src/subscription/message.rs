//! What a subscription hands out.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ndwire_protocol::{Event, Source};

use crate::ipc::Lease;
use crate::pool::Buffer;

/// A message that is lent for one call. Its bytes start on a 64-byte boundary.
#[derive(Clone, Copy)]
pub struct MessageRef<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) source: &'a Source,
    pub(crate) skipped: u64,
}

impl<'a> MessageRef<'a> {
    /// The bytes.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The publisher.
    pub fn source(&self) -> &'a Source {
        self.source
    }

    /// See [`Message::skipped`].
    pub fn skipped(&self) -> u64 {
        self.skipped
    }
}

/// A message that the user owns. Its bytes start on a 64-byte boundary, and keeping it does not
/// stall the stream.
pub struct Message {
    payload: Payload,
    source: Source,
    skipped: u64,
    /// The bytes of all messages that the user holds.
    held: Arc<AtomicUsize>,
}

impl Message {
    pub(super) fn new(
        payload: Payload,
        source: Source,
        skipped: u64,
        held: &Arc<AtomicUsize>,
    ) -> Self {
        held.fetch_add(payload.len(), Ordering::Relaxed);
        Self { payload, source, skipped, held: held.clone() }
    }

    /// How many messages of its publisher were passed over just before this one. Stock Aeron does
    /// not number its messages, so those that it never delivered are not counted.
    pub fn skipped(&self) -> u64 {
        self.skipped
    }

    /// The publisher.
    pub fn source(&self) -> &Source {
        &self.source
    }
}

impl Deref for MessageRef<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.bytes
    }
}

impl Deref for Message {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.payload
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        self.held.fetch_sub(self.payload.len(), Ordering::Relaxed);
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for MessageRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes from {}", self.len(), self.source)
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        MessageRef { bytes: self, source: &self.source, skipped: self.skipped }.fmt(f)
    }
}

/// A message or an event, in the order in which they came.
#[derive(Debug)]
pub enum Incoming<M> {
    /// A whole message.
    Message(M),
    /// A publisher has arrived, left or been lost.
    Event(Event),
}

/// A message of which a part has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arriving {
    /// The bytes so far.
    pub received: usize,
    /// Its length. A stock Aeron publisher does not tell.
    pub len: Option<usize>,
}

/// What comes next from a link.
pub(crate) enum Next<'a> {
    Lent(MessageRef<'a>),
    Item(Item),
}

pub(crate) enum Item {
    /// With how many were skipped before it.
    Message(Payload, Source, u64),
    Event(Event),
}

/// The bytes of a message that is not in a ring.
pub(crate) enum Payload {
    Pooled(Buffer),
    Shared(Lease),
}

impl Deref for Payload {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Pooled(buffer) => buffer,
            Self::Shared(lease) => lease.bytes(),
        }
    }
}
