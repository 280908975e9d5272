//! How far a stream to or from one peer has got.

use std::time::Duration;

use crate::{Address, Position};

/// A stream between this end and one other, at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerState {
    /// Where the other end is.
    pub address: Address,
    /// The receiver has everything below this.
    pub position: Position,
    /// The stream is known to reach this far.
    pub head: Position,
    /// The most bytes that may be in flight.
    pub window: usize,
    /// The round trip, if it has been measured.
    pub round_trip: Option<Duration>,
    /// Whether the receiver takes only the newest message.
    pub is_latest: bool,
}
