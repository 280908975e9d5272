//! The quick way for short messages, which is inlined into the user's loop.
//!
//! After a message has gone the usual way, the link lends the free bytes at its tail as a lane.
//! Messages are written and committed there with none of the link's checks and bookkeeping. Any
//! other use of the link first closes the lane, and the link then catches up.
#![allow(unsafe_code, reason = "a lane writes the ring through pointers, while its writer rests")]

use std::ops::{Deref, DerefMut};
use std::slice;

use ndwire_protocol::Shortcut;

use crate::link::Writer;
use crate::records::{self, Header, Kind};
use crate::ring::Stretch;

/// After a longer message, a lane would save less than it takes to open.
const LONGEST_OPENER: usize = 1 << 10;
/// A longer message covers enough lines for its own misses to overlap.
const LONGEST_TAKING_AHEAD: usize = 256;

/// What a link lends.
#[derive(Default)]
pub(crate) struct Lane {
    pub stretch: Stretch,
    /// Only shorter messages may use it. Zero while it is closed.
    pub len_limit: usize,
    /// How many more may.
    pub left: u32,
}

/// A link, which can be changed only through here, and its lane.
pub(crate) struct Outbound {
    link: Writer,
    lane: Lane,
    /// What the lane had `left` when it was opened.
    allowed: u32,
}

impl Outbound {
    pub fn new(link: Writer) -> Self {
        Self { link, lane: Lane::default(), allowed: 0 }
    }

    /// Follows a message of `len` bytes. The user must have no event to be told of.
    pub fn open_lane(&mut self, len: usize) {
        let lane = match &mut **self {
            _ if len > LONGEST_OPENER => None,
            Writer::Udp(link) => link.lend_lane(),
            Writer::Ipc(link) => link.lend_lane(),
        };
        if let Some(lane) = lane {
            (self.allowed, self.lane) = (lane.left, lane);
        }
    }

    /// Whether the lane takes a message of `len` bytes now.
    #[inline(always)]
    pub fn has_slot(&self, len: usize) -> bool {
        let has_news = match &self.link {
            Writer::Udp(link) => link.has_news(),
            Writer::Ipc(link) => link.has_news(),
        };
        !has_news && self.fits(len)
    }

    /// # Panics
    /// Unless it [has one](Self::has_slot).
    #[inline(always)]
    pub fn slot(&mut self, len: usize) -> Slot<'_> {
        assert!(self.fits(len));
        // SAFETY: it fits the stretch, which nothing else uses while the lane is open.
        let room = unsafe { slice::from_raw_parts_mut(self.lane.stretch.start, self.span(len)) };
        let payload = match &self.link {
            Writer::Udp(link) => link.shortcut.start_frame(room, len).as_mut_ptr(),
            Writer::Ipc(_) => {
                Header::new(Kind::Inline, len, 0, 0).write(room);
                room[records::place(len)].as_mut_ptr()
            }
        };
        Slot { outbound: self, payload, len, is_zeroed: false }
    }

    /// The bytes of the ring that a message takes.
    #[inline(always)]
    fn span(&self, len: usize) -> usize {
        match self.link {
            Writer::Udp(_) => Shortcut::span(len),
            Writer::Ipc(_) => records::span(len),
        }
    }

    #[inline(always)]
    fn fits(&self, len: usize) -> bool {
        let Lane { stretch, len_limit, left } = &self.lane;
        let is_cut = || matches!(&self.link, Writer::Udp(link) if !link.shortcut.takes(len));
        len < *len_limit && *left > 0 && self.span(len) <= stretch.len && !is_cut()
    }

    #[inline(never)]
    fn close_lane(&mut self) {
        self.lane.len_limit = 0;
        let count = self.allowed - self.lane.left;
        match &mut self.link {
            Writer::Udp(link) => link.catch_up(&self.lane, count),
            Writer::Ipc(link) => link.catch_up(&self.lane, count),
        }
    }

    #[cold]
    fn send_what_was_held(&mut self) {
        if let Writer::Udp(link) = &mut **self {
            link.publish();
        }
    }
}

impl Deref for Outbound {
    type Target = Writer;

    #[inline]
    fn deref(&self) -> &Writer {
        &self.link
    }
}

impl DerefMut for Outbound {
    #[inline]
    fn deref_mut(&mut self) -> &mut Writer {
        if self.lane.len_limit > 0 {
            self.close_lane();
        }
        &mut self.link
    }
}

impl Drop for Outbound {
    fn drop(&mut self) {
        self.deref_mut();
    }
}

/// The place of the lane's next message.
pub(crate) struct Slot<'a> {
    outbound: &'a mut Outbound,
    payload: *mut u8,
    len: usize,
    is_zeroed: bool,
}

// SAFETY: the pointer stands for a `&mut [u8]` that is borrowed from the outbound.
unsafe impl Send for Slot<'_> {}
// SAFETY: as above.
unsafe impl Sync for Slot<'_> {}

impl Slot<'_> {
    #[inline(always)]
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: it lies in the stretch, past the commit, and the lane stays open while it is borrowed.
        unsafe { slice::from_raw_parts_mut(self.payload, self.len) }
    }

    /// The bytes for a claim. They are zeroed only now, next to the user's own stores, so that the
    /// compiler can drop the zeroing where those overwrite all of it.
    #[inline(always)]
    pub fn get_claimed_bytes(&mut self) -> &mut [u8] {
        if !std::mem::replace(&mut self.is_zeroed, true) {
            records::fill_zeros(self.bytes());
        }
        self.bytes()
    }

    #[inline(always)]
    pub fn commit(self) {
        let Self { outbound, len, .. } = self;
        let span = outbound.span(len);
        let Outbound { link, lane, .. } = outbound;
        lane.left -= 1;
        // SAFETY: the message fits the stretch, whose writer rests in the link.
        unsafe { lane.stretch.commit(span) };
        match link {
            Writer::Udp(link) => {
                link.shortcut.end_frame(len);
                if !link.is_turn_promised() {
                    outbound.send_what_was_held();
                }
            }
            Writer::Ipc(link) => {
                link.wake_subscribers();
                if len <= LONGEST_TAKING_AHEAD {
                    // SAFETY: the writer still rests.
                    unsafe { lane.stretch.take_lines_ahead(span) };
                }
            }
        }
    }
}
