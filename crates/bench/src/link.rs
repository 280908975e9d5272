//! A connection in both directions.

use std::time::Duration;

use anyhow::Result;

/// A reliable, ordered connection to the other end of a benchmark.
pub trait Link {
    /// Sends a message of `len` bytes that `fill` writes, and waits for room if it must.
    fn send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()>;

    /// Gives `handler` the messages that have arrived, after waiting up to `patience` for the
    /// first. Returns how many.
    fn receive(&mut self, patience: Duration, handler: impl FnMut(&[u8])) -> Result<usize>;
}
