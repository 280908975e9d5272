//! Which bytes of a reused segment a claim or a loan may expose, and which it must zero.

use std::ops::Range;

/// Counts the subscribers that a publisher has admitted. While it is unchanged, every present
/// subscriber was sent each message that was published.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Generation(pub u64);

/// The contents of one segment, as lengths from the start of its message.
#[derive(Default)]
pub(super) struct Leftovers {
    generation: Generation,
    /// These bytes are zero, or were sent in `generation`.
    sent_len: usize,
    /// What `sent_len` becomes if the open message is sent.
    pending_len: usize,
    /// The bytes from here on were never handed out, and are zero.
    used_len: usize,
    /// The part of the open message that no subscriber may see.
    stale_range: Range<usize>,
}

impl Leftovers {
    /// Opens a message of `len` bytes. With `keeps_sent_bytes` off, all earlier bytes are stale.
    pub fn begin_message(&mut self, len: usize, generation: Generation, keeps_sent_bytes: bool) {
        let is_current = keeps_sent_bytes && generation == self.generation;
        let kept_len = if is_current { self.sent_len } else { 0 };
        *self = Self {
            generation,
            sent_len: 0,
            pending_len: kept_len.max(len),
            used_len: self.used_len.max(len),
            stale_range: kept_len.min(len)..self.used_len.min(len),
        };
    }

    pub fn get_stale_range(&self) -> Range<usize> {
        self.stale_range.clone()
    }

    /// Whether the open message starts with earlier ones' bytes, which a new subscriber never got.
    pub fn has_sent_bytes(&self) -> bool {
        self.stale_range.start > 0
    }

    /// The open message was sent as a copy, and its user may go on writing the segment.
    pub fn abandon_message(&mut self) {
        self.stale_range = 0..0;
    }

    pub fn mark_sent(&mut self) {
        self.sent_len = self.pending_len;
    }
}
