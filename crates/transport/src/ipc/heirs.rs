//! Keeps a segment unchanged for the children that a subscriber forked while it held the message.
//!
//! Nothing is copied, and nothing is done at the fork. The subscriber leaves the segment marked
//! until those children have ended. If it goes first, the publisher honours its marks until its
//! tether hangs up: a pipe, which children inherit.

use std::collections::HashMap;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use crate::sync::lock;
use crate::sys::{self, Epoch};

/// The subscriber's part, for one connection.
pub(super) struct Estate {
    /// The slot of each message that was dropped after a fork, and the start and end of its life.
    bequests: Mutex<Vec<(u16, Epoch, Epoch)>>,
    _tether: PipeWriter,
}

impl Estate {
    /// With the publisher's end of the tether.
    pub fn new() -> io::Result<(Self, PipeReader)> {
        let (theirs, ours) = io::pipe()?;
        Ok((Self { bequests: Mutex::default(), _tether: ours }, theirs))
    }

    /// Takes over a slot that has been held since `start`, if there has been a fork since.
    #[inline]
    pub fn keeps(&self, slot: u16, start: Epoch) -> bool {
        start.end_if_forked().map(|end| lock(&self.bequests).push((slot, start, end))).is_some()
    }

    /// Gives `release` the slots that no child can read any more.
    pub fn settle(&self, mut release: impl FnMut(u16)) {
        let mut bequests = lock(&self.bequests);
        if !bequests.is_empty() {
            Epoch::look_for_deaths();
        }
        let unclaimed = bequests.extract_if(.., |&mut (_, start, end)| !start.has_heirs(end));
        unclaimed.for_each(|(slot, ..)| release(slot));
    }
}

/// The publisher's part, by connection.
#[derive(Default)]
pub(super) struct Tethers {
    connected: HashMap<u64, OwnedFd>,
    departed: Vec<(u64, OwnedFd)>,
}

impl Tethers {
    pub fn tie(&mut self, id: u64, tether: OwnedFd) {
        self.connected.insert(id, tether);
    }

    /// Notes that a subscriber has hung up. Only one that was admitted can have marked anything.
    pub fn hung_up(&mut self, id: u64, was_admitted: bool) {
        let tether = self.connected.remove(&id).filter(|_| was_admitted);
        self.departed.extend(tether.map(|tether| (id, tether)));
    }

    /// Takes those that have hung up and left no child.
    pub fn take_loose(&mut self) -> impl Iterator<Item = u64> {
        self.departed.extract_if(.., |(_, tether)| sys::has_hung_up(tether)).map(|(id, _)| id)
    }
}
