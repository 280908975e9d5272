//! Joins frames that are in order into messages.

use crate::wire::{Alike, DataFrame, DataHeader};
use crate::{Event, Source};

/// Where a [`Receiver`](crate::Receiver) puts messages and events, in one order.
pub trait Sink {
    /// A message that is still arriving. Dropping it cancels it.
    type Partial;

    /// Whether one more message can be started or taken. While not, publishers are held back.
    fn has_room(&mut self) -> bool;

    /// Takes a message that came in one frame, after `skipped` that did not come.
    fn whole(&mut self, source: &Source, bytes: &[u8], skipped: u64);

    /// Takes some messages that follow a [`whole`](Self::whole) one with none skipped, or the first
    /// few of them. Returns how many. The rest come singly.
    fn alike(&mut self, source: &Source, alike: Alike<'_>) -> usize {
        let take = |bytes| self.has_room().then(|| self.whole(source, bytes, 0));
        alike.messages().map_while(take).count()
    }

    /// Starts a message that will have `len` bytes, if the publisher has said so. That is a claim
    /// from the wire, and must commit no memory. An error refuses the stream with that reason.
    fn begin(&mut self, len: Option<usize>) -> Result<Self::Partial, String>;

    /// Adds a fragment. An error refuses the stream with that reason.
    fn extend(&mut self, partial: &mut Self::Partial, bytes: &[u8]) -> Result<(), String>;

    /// Takes a message whose last fragment has been added.
    fn finish(&mut self, source: &Source, partial: Self::Partial, skipped: u64);

    /// Whether a new publisher may connect. This bounds the events that a full sink must hold.
    fn admits_session(&self) -> bool;

    /// Takes an event, with or without room.
    fn event(&mut self, event: Event);
}

/// Why a frame was not taken.
pub(super) enum Untaken {
    NoRoom,
    Refused(String),
}

pub(super) struct Assembler<P> {
    /// Whether frames carry the length and the number of their message.
    extended: bool,
    max_message_len: usize,
    open: Option<Open<P>>,
    pub next_number: Option<u64>,
    /// The messages that it has given to the sink.
    pub message_count: u64,
}

struct Open<P> {
    partial: P,
    received: usize,
    len: Option<usize>,
}

impl<P> Assembler<P> {
    pub fn new(extended: bool, max_message_len: usize) -> Self {
        Self { extended, max_message_len, open: None, next_number: None, message_count: 0 }
    }

    /// Drops the open message.
    pub fn cancel(&mut self) {
        self.open = None;
    }

    /// The bytes received of the open message, and its length if that is known.
    pub fn progress(&self) -> Option<(usize, Option<usize>)> {
        self.open.as_ref().map(|open| (open.received, open.len))
    }

    #[inline(always)]
    pub fn take(
        &mut self,
        frame: &DataFrame<'_>,
        source: &Source,
        sink: &mut impl Sink<Partial = P>,
    ) -> Result<(), Untaken> {
        let flags = frame.header.flags & DataHeader::WHOLE;
        if frame.header.is_pad() {
            self.open = None;
            self.next_number =
                self.next_number.or(Some(frame.header.reserved).filter(|&it| it > 0));
        } else if flags != 0 && !sink.has_room() {
            return Err(Untaken::NoRoom);
        } else if flags == DataHeader::WHOLE && self.open.is_none() {
            self.check_len(frame.payload().len()).map_err(Untaken::Refused)?;
            sink.whole(source, frame.payload(), self.skipped_before(frame));
            self.message_count += 1;
        } else {
            self.take_fragment(frame, source, sink).map_err(Untaken::Refused)?;
        }
        Ok(())
    }

    /// Offers the messages that follow a whole one which it has just taken. Returns how many went.
    #[inline]
    pub fn take_alike(
        &mut self,
        messages: Alike<'_>,
        source: &Source,
        sink: &mut impl Sink,
    ) -> usize {
        let count = sink.alike(source, messages);
        self.message_count += count as u64;
        self.next_number = self.next_number.map(|number| number.wrapping_add(count as u64));
        count
    }

    #[inline(never)]
    fn take_fragment(
        &mut self,
        frame: &DataFrame<'_>,
        source: &Source,
        sink: &mut impl Sink<Partial = P>,
    ) -> Result<(), String> {
        let is_last = frame.header.flags & DataHeader::END != 0;
        if frame.header.flags & DataHeader::BEGIN != 0 {
            let len = (self.extended && !is_last).then_some(frame.header.reserved as usize);
            self.check_len(len.unwrap_or(0))?;
            self.open = Some(Open { partial: sink.begin(len)?, received: 0, len });
        }
        // Without an open message, this receiver joined in the middle of one.
        let Some(open) = &mut self.open else { return Ok(()) };
        open.received += frame.payload().len();
        let received = open.received;
        if let Some(len) = open.len.filter(|&len| received > len || (is_last && received < len)) {
            return Err(format!("a message announced as {len} bytes has {received}"));
        }
        if received <= self.max_message_len {
            sink.extend(&mut open.partial, frame.payload())?;
        }
        self.check_len(received)?;
        if let Some(open) = self.open.take_if(|_| is_last) {
            sink.finish(source, open.partial, self.skipped_before(frame));
            self.message_count += 1;
        }
        Ok(())
    }

    #[inline]
    fn skipped_before(&mut self, last_frame: &DataFrame<'_>) -> u64 {
        let number = last_frame.header.reserved;
        let expected = self.next_number.replace(number.wrapping_add(1)).filter(|_| self.extended);
        expected.map_or(0, |expected| number.saturating_sub(expected))
    }

    #[inline]
    fn check_len(&self, len: usize) -> Result<(), String> {
        let limit = self.max_message_len;
        if len > limit {
            return Err(too_long(len, limit));
        }
        Ok(())
    }
}

#[cold]
fn too_long(len: usize, limit: usize) -> String {
    format!("a message of {len} bytes is over the receiver limit of {limit}")
}
