//! The two ends of a send log: a ring of frames exactly as they go on the wire.

use crate::Position;

/// The end of the log that an [`Appender`](crate::Appender) writes.
pub trait LogWriter {
    /// Where the next frame goes.
    fn tail(&self) -> Position;

    /// Whether `len` bytes past the tail are free.
    fn has_room(&mut self, len: usize) -> bool;

    /// The `len` bytes at the tail. They are free, and do not cross the end of the ring.
    fn vacant(&mut self, len: usize) -> &mut [u8];

    /// Moves the tail over a finished frame. The owner of the log decides when the reader sees it.
    fn advance(&mut self, len: usize);

    /// A hint that `len` bytes of `rest` are copied into the log next, and the others later.
    fn expect_copy(&self, _rest: &[u8], _len: usize) {}
}

/// The end of the log that a [`Publisher`](crate::Publisher) reads.
pub trait LogReader {
    /// The end of the last frame that can be read.
    fn committed(&self) -> Position;

    /// The bytes from `start` to the committed position or the end of the ring, whichever is first.
    /// `start` is not below what the publisher has [released](crate::Publisher::released).
    fn bytes_from(&self, start: Position) -> &[u8];
}

/// A log whose two ends are on one thread.
pub struct LocalLog {
    bytes: Vec<u8>,
    tail: Position,
    released: Position,
}

impl LocalLog {
    /// `len` is a power of two.
    pub fn new(len: usize) -> Self {
        Self { bytes: vec![0; len], tail: Position(0), released: Position(0) }
    }

    /// Frees the bytes below `position`.
    pub fn release(&mut self, position: Position) {
        assert!((self.released..=self.tail).contains(&position), "released {position:?}");
        self.released = position;
    }
}

impl LogWriter for LocalLog {
    fn tail(&self) -> Position {
        self.tail
    }

    fn has_room(&mut self, len: usize) -> bool {
        self.tail + len <= self.released + self.bytes.len()
    }

    fn vacant(&mut self, len: usize) -> &mut [u8] {
        assert!(self.has_room(len), "wrote over frames that are not acknowledged");
        let offset = self.tail.offset_in(self.bytes.len());
        &mut self.bytes[offset..offset + len]
    }

    fn advance(&mut self, len: usize) {
        assert!(self.has_room(len), "advanced over frames that are not acknowledged");
        self.tail += len;
    }
}

impl LogReader for LocalLog {
    fn committed(&self) -> Position {
        self.tail
    }

    fn bytes_from(&self, start: Position) -> &[u8] {
        assert!(start >= self.released, "read frames that were released");
        let rest = &self.bytes[start.offset_in(self.bytes.len())..];
        &rest[..rest.len().min(self.tail - start)]
    }
}
