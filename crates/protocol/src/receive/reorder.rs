//! Holds frames that cannot be delivered yet.

use crate::Position;
use crate::wire::{DataFrame, FRAME_ALIGNMENT, Malformed};

/// Frames stored by position, for one window. A frame comes here only when it is behind a gap or
/// the sink is full, so a healthy stream never touches this memory.
pub(super) struct ReorderBuffer {
    /// A power of two.
    capacity: usize,
    bytes: Vec<u8>,
}

impl ReorderBuffer {
    /// A frame that starts near the end runs on into this much slack rather than wrapping.
    const LONGEST_FRAME: usize = u16::MAX as usize + FRAME_ALIGNMENT;

    pub fn new(window: usize) -> Self {
        Self {
            capacity: window.max(Self::LONGEST_FRAME / 2).next_power_of_two(),
            bytes: Vec::new(),
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Whether a frame at `start` can be held while nothing from `oldest` on is overwritten.
    #[inline]
    pub fn fits(&self, frame: &DataFrame<'_>, start: Position, oldest: Position) -> bool {
        start + frame.bytes.len() <= oldest + self.capacity
            && frame.bytes.len() <= Self::LONGEST_FRAME
    }

    pub fn store(&mut self, frame: &DataFrame<'_>, start: Position) {
        if self.bytes.is_empty() {
            self.bytes = vec![0; self.capacity + Self::LONGEST_FRAME];
        }
        let slot = &mut self.bytes[start.offset_in(self.capacity)..][..frame.bytes.len()];
        slot.copy_from_slice(frame.bytes);
    }

    /// The frame that was stored at `start`.
    pub fn frame(&self, start: Position, term_len: usize) -> Result<DataFrame<'_>, Malformed> {
        let bytes = self.bytes.get(start.offset_in(self.capacity)..).unwrap_or_default();
        DataFrame::read(bytes, start.offset_in(term_len))
    }
}
