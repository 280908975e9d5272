//! Names for streams and for places in them.

use std::fmt;
use std::ops::{Add, AddAssign, Sub};

/// Tells apart the streams that share a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamId(pub i32);

/// Tells apart the publishers of one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId(pub i32);

/// Names a term on the wire. It starts anywhere and wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TermId(pub i32);

/// Bytes from the start of a stream, with headers and padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position(pub u64);

impl From<i32> for StreamId {
    fn from(id: i32) -> Self {
        Self(id)
    }
}

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Position {
    /// The offset within a span whose length is a power of two.
    #[inline]
    pub fn offset_in(self, span: usize) -> usize {
        self.0 as usize & (span - 1)
    }

    /// The bytes from here to the end of a span whose length is a power of two.
    #[inline]
    pub fn left_in(self, span: usize) -> usize {
        span - self.offset_in(span)
    }
}

impl Add<usize> for Position {
    type Output = Self;

    #[inline]
    fn add(self, len: usize) -> Self {
        Self(self.0 + len as u64)
    }
}

impl AddAssign<usize> for Position {
    #[inline]
    fn add_assign(&mut self, len: usize) {
        *self = *self + len;
    }
}

impl Sub for Position {
    type Output = usize;

    /// Zero if `earlier` is not earlier.
    #[inline]
    fn sub(self, earlier: Self) -> usize {
        self.0.saturating_sub(earlier.0) as usize
    }
}

/// How a stream is cut into terms: converts between positions and what the wire carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    initial_id: TermId,
    len_bits: u32,
}

impl Terms {
    /// The shortest term.
    pub const MIN_LEN: usize = 64 << 10;
    /// The longest term.
    pub const MAX_LEN: usize = 1 << 30;
    /// No real stream gets this far, and sums below it cannot overflow.
    const LAST_POSITION: u64 = 1 << 62;

    /// `None` unless `len` is a power of two within the limits.
    pub fn new(initial_id: TermId, len: usize) -> Option<Self> {
        (len.is_power_of_two() && (Self::MIN_LEN..=Self::MAX_LEN).contains(&len))
            .then(|| Self { initial_id, len_bits: len.trailing_zeros() })
    }

    /// The id of the term at position 0.
    pub fn initial_id(self) -> TermId {
        self.initial_id
    }

    /// The length of each term.
    #[inline]
    pub fn term_len(self) -> usize {
        1 << self.len_bits
    }

    /// The longest message that a stock Aeron client sends or expects.
    pub fn stock_max_message_len(self) -> usize {
        (self.term_len() / 8).min(16 << 20)
    }

    /// The term id and offset of `position`.
    #[inline]
    pub fn locate(self, position: Position) -> (TermId, u32) {
        let id = self.initial_id.0.wrapping_add((position.0 >> self.len_bits) as i32);
        (TermId(id), position.offset_in(self.term_len()) as u32)
    }

    /// The position with this term id and offset that is closest to `near`. Ids may therefore wrap
    /// any number of times. `None` if it is no frame boundary of the stream.
    #[inline]
    pub fn position(self, id: TermId, offset: u32, near: Position) -> Option<Position> {
        let terms_ahead = id.0.wrapping_sub(self.locate(near).0.0);
        let term = (near.0 >> self.len_bits).checked_add_signed(terms_ahead.into())?;
        let valid = (offset as usize) < self.term_len()
            && (offset as usize).is_multiple_of(crate::wire::FRAME_ALIGNMENT)
            && term < Self::LAST_POSITION >> self.len_bits;
        valid.then(|| Position(term << self.len_bits | u64::from(offset)))
    }
}
