//! Room for one message, lent to the user.

use super::lane::{Outbound, Slot};
use crate::Origin;
use crate::link::Writes;
use crate::stats::Meter;

/// Room for one message. Nothing is sent unless it is [committed](Self::commit).
///
/// It stays the parent's in a `fork`: what the child writes and commits goes nowhere.
#[must_use = "a claim that is dropped sends nothing"]
pub struct Claim<'a> {
    pub(super) place: Place<'a>,
    pub(super) origin: Origin,
    pub(super) meter: &'a Meter,
    pub(super) len: usize,
}

pub(super) enum Place<'a> {
    Lane(Slot<'a>),
    Link(&'a mut Outbound),
}

impl Claim<'_> {
    /// The message. Each byte starts out as zero, or as one that this publication has already sent
    /// to every present subscriber.
    #[inline(always)]
    pub fn bytes(&mut self) -> &mut [u8] {
        match &mut self.place {
            _ if self.origin.is_inherited() => decoy(self.len),
            Place::Lane(slot) => slot.get_claimed_bytes(),
            Place::Link(link) => claimed(link, self.len),
        }
    }

    /// Sends the message.
    #[inline(always)]
    pub fn commit(self) {
        match self.place {
            _ if self.origin.is_inherited() => return,
            Place::Lane(mut slot) => {
                slot.get_claimed_bytes();
                slot.commit();
            }
            Place::Link(link) => commit(link, self.len),
        }
        self.meter.count(self.len);
    }
}

#[inline(never)]
fn claimed(link: &mut Outbound, len: usize) -> &mut [u8] {
    link.claimed(len)
}

#[inline(never)]
fn commit(link: &mut Outbound, len: usize) {
    link.commit_claim(len);
    link.open_lane(len);
}

/// For a forked child, since the room may be shared memory. It can make no more claims.
#[cold]
fn decoy(len: usize) -> &'static mut [u8] {
    vec![0; len].leak()
}
