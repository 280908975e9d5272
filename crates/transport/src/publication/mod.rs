//! The sending end of a stream.

mod claim;
mod combiner;
mod lane;
mod loan;
mod shared;
mod writer;

use std::fmt;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
pub use claim::Claim;
use claim::Place;
pub(crate) use lane::Lane;
use lane::Outbound;
pub use loan::Loan;
use ndwire_protocol::{Event, Loss, LossCause, StreamId};
pub use shared::SharedPublication;
pub use writer::MessageWriter;

use crate::events::Events;
use crate::link::{Untaken, Writer, Writes};
use crate::pool::Pool;
use crate::replies::WayBack;
use crate::stats::{Meter, Registered};
use crate::sys::Homebound;
use crate::wait::{Stop, Wait};
use crate::{
    Channel, Deadline, HostPort, Interrupt, OfferError, OpenError, Options, SendError, Stall,
    StreamEnd, StreamStats, TooLong, records, udp,
};

/// How long a goodbye, or the last message of a `latest` subscriber, may go unanswered. All that
/// was promised is acknowledged by then.
const GOODBYE_WAIT: Duration = Duration::from_millis(500);

/// Sends messages, which each subscriber gets in order and exactly once.
///
/// When a subscriber is lost, the next call fails with that loss, once, unless
/// [`next_event`](Self::next_event) has taken it. Dropping a publication waits for what is not yet
/// acknowledged; [`close`](Self::close) tells whether that worked.
pub struct Publication {
    pub(crate) link: Homebound<Outbound>,
    meter: Registered,
    channel: Channel,
    pub(crate) way_back: Box<WayBack>,
    events: Events,
    min_subscribers: usize,
    interrupt: Option<Interrupt>,
    /// For loans that are not in shared memory.
    loans: Option<Arc<Pool>>,
    /// `None` once the stream has been ended.
    linger: Option<Duration>,
}

impl Publication {
    /// Opens `stream` on `channel` with the default options. It does not wait for a subscriber.
    pub fn open(channel: &str, stream: impl Into<StreamId>) -> Result<Self, OpenError> {
        Self::open_with(&channel.parse()?, stream, &Options::default())
    }

    /// Opens `stream` on `channel`. It does not wait for a subscriber.
    pub fn open_with(
        channel: &Channel,
        stream: impl Into<StreamId>,
        options: &Options,
    ) -> Result<Self, OpenError> {
        let mut options = options.clone();
        let link = channel.writer(stream.into(), &mut options)?;
        let channel = channel.listening_at(link.endpoint(), true);
        Ok(Self::new(link, channel, &options))
    }

    pub(crate) fn new(link: Writer, channel: Channel, options: &Options) -> Self {
        Self {
            way_back: WayBack::new(link.endpoint(), &channel, options),
            meter: Registered::new(Meter::new(StreamEnd::Publication, &channel, link.probe())),
            link: Homebound::new(Outbound::new(link)),
            channel,
            events: Events::default(),
            interrupt: options.interrupt.clone(),
            min_subscribers: options.min_group_size.max(1),
            loans: None,
            linger: Some(options.linger),
        }
    }

    /// The channel, with the port that was picked if it listens on port 0.
    pub fn channel(&self) -> &Channel {
        &self.channel
    }

    /// Also sends to the subscriber at `place`, from the next message on. False if it already does.
    /// It works on `fanout://` and on `aeron:udp?control-mode=manual`.
    pub fn add_destination(&mut self, place: &HostPort) -> Result<bool, OpenError> {
        let link = self.with_destinations()?;
        link.add_destination(link.resolve(place)?)
    }

    /// Ends the stream to `place`, after the messages so far. False if there is none.
    pub fn remove_destination(&mut self, place: &HostPort) -> Result<bool, OpenError> {
        let link = self.with_destinations()?;
        Ok(link.remove_destination(link.resolve(place)?))
    }

    fn with_destinations(&mut self) -> Result<&mut udp::Writer, OpenError> {
        match (&mut **self.link.get_mut()?, self.channel.has_many_destinations()) {
            (Writer::Udp(link), true) => Ok(link),
            _ => Err(OpenError::Unsupported("a destination of its own on this kind of channel")),
        }
    }

    /// The longest message that an offer or a claim takes.
    pub fn max_offer_len(&self) -> usize {
        self.link.max_offer_len()
    }

    /// The longest claim that is written in place. A longer one is copied when it is committed.
    #[inline]
    pub fn max_in_place_len(&self) -> usize {
        self.link.max_in_place_len()
    }

    /// Sends `message` if that needs no waiting.
    #[inline]
    pub fn offer(&mut self, message: &[u8]) -> Result<(), OfferError> {
        if self.offer_short(message) { Ok(()) } else { self.offer_vectored(&[message]) }
    }

    /// Sends one message made of `parts` if that needs no waiting.
    pub fn offer_vectored(&mut self, parts: &[&[u8]]) -> Result<(), OfferError> {
        let len = total_len(parts);
        self.without_waiting(len, |link| link.append(parts, len))?;
        self.link.open_lane(len);
        self.meter.count(len);
        Ok(())
    }

    /// Lends room for a message of `len` bytes if that needs no waiting.
    ///
    /// ```
    /// # use ndwire_transport::{Publication, Subscription};
    /// # let timeout = std::time::Duration::from_secs(5);
    /// # let mut subscription = Subscription::open("udp://127.0.0.1:0", 1)?;
    /// # let mut publication = Publication::open(&subscription.channel().to_string(), 1)?;
    /// publication.wait_for(1, timeout)?;
    /// let mut claim = publication.claim(8)?;
    /// claim.bytes().copy_from_slice(&7u64.to_le_bytes());
    /// claim.commit();
    /// # assert_eq!(subscription.recv(timeout)?[0], 7);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline(always)]
    pub fn claim(&mut self, len: usize) -> Result<Claim<'_>, OfferError> {
        let origin = self.link.origin();
        let place = if self.has_slot(len) {
            Place::Lane(self.link.slot(len))
        } else {
            self.claim_any(len)?;
            Place::Link(&mut self.link)
        };
        Ok(Claim { place, origin, meter: &self.meter, len })
    }

    /// Takes a share in `parts` and sends them as one message, of any size, in the background.
    /// The message waits for a subscriber if there is none yet.
    pub fn offer_owned(&mut self, parts: &[Bytes]) -> Result<(), OfferError> {
        let (len, peer) = (total_len(parts), self.link.get_mut()?.update(&mut self.events).limits);
        self.events.check()?;
        peer.map_or(Ok(()), |peer| TooLong::check_peer(len, peer))?;
        self.link.hand_over(parts, len).map_err(|cause| self.refusal(cause))?;
        self.meter.count(len);
        Ok(())
    }

    /// Whether a message given to [`offer_owned`](Self::offer_owned) is not yet all in the log.
    pub fn has_owned_messages(&mut self) -> bool {
        self.link.get_mut().is_ok_and(|link| link.is_pumping())
    }

    /// Sends a message of any size. It waits for a subscriber and for room, but not for the
    /// acknowledgement. After an error, nothing of the message is delivered.
    #[inline]
    pub fn send(&mut self, message: &[u8], deadline: impl Into<Deadline>) -> Result<(), SendError> {
        if self.offer_short(message) { Ok(()) } else { self.send_any(message, deadline.into()) }
    }

    #[inline(never)]
    fn send_any(&mut self, message: &[u8], deadline: Deadline) -> Result<(), SendError> {
        let (len, mut wait) = (message.len(), Wait::new(deadline));
        if len <= self.link.max_append_len() {
            self.waiting(len, &mut wait, |link| link.append(&[message], len))?;
            self.link.open_lane(len);
            self.meter.count(len);
            return Ok(());
        }
        let mut writer = MessageWriter::begin(self, len, wait)?;
        writer.write_bytes(message)?;
        writer.finish()
    }

    /// Like [`send`](Self::send), for a message of `len` bytes that `write` produces in pieces.
    pub fn send_with(
        &mut self,
        len: usize,
        deadline: impl Into<Deadline>,
        write: impl FnOnce(&mut MessageWriter<'_>) -> io::Result<()>,
    ) -> Result<(), SendError> {
        let mut writer = MessageWriter::begin(self, len, Wait::new(deadline))?;
        write(&mut writer)?;
        writer.finish()
    }

    /// The number of connected subscribers.
    pub fn subscribers(&mut self) -> usize {
        self.link.get_mut().map_or(0, |link| link.update(&mut self.events).count)
    }

    /// Waits until `count` subscribers are connected.
    pub fn wait_for(
        &mut self,
        count: usize,
        deadline: impl Into<Deadline>,
    ) -> Result<(), SendError> {
        self.link.check()?;
        let mut wait = Wait::new(deadline);
        while self.subscribers() < count {
            self.check()?;
            self.link.pause(&mut wait).map_err(|stop| self.stopped(stop, count))?;
        }
        Ok(())
    }

    /// Waits until every subscriber has acknowledged every message so far.
    pub fn flush(&mut self, deadline: impl Into<Deadline>) -> Result<(), SendError> {
        let mut wait = Wait::new(deadline);
        let mut has_asked = false;
        loop {
            let is_flushed = self.link.get_mut()?.is_flushed();
            self.link.update(&mut self.events);
            self.check()?;
            if is_flushed {
                return Ok(());
            }
            if !has_asked && !self.link.is_pumping() {
                self.link.request_acknowledgement();
                has_asked = true;
            } else {
                self.pause(&mut wait)?;
            }
        }
    }

    /// Flushes, and ends the stream. If the flush fails, subscribers that lack part of the stream
    /// report a loss.
    pub fn close(mut self, deadline: impl Into<Deadline>) -> Result<(), SendError> {
        self.end(deadline.into())
    }

    /// Ends the stream at once. Subscribers that lack part of it report a loss.
    pub fn abort(mut self) {
        self.linger = None;
    }

    /// The next subscriber that has arrived, left or been lost.
    pub fn next_event(&mut self) -> Option<Event> {
        self.link.get_mut().ok()?.update(&mut self.events);
        self.events.pop()
    }

    /// Its counters, and how far each subscriber has got.
    pub fn stats(&self) -> StreamStats {
        self.meter.stats()
    }

    /// A function that gives its [`stats`](Self::stats) on any thread, also while a call waits. It
    /// gives `None` once the publication is closed, and in a forked child.
    pub fn stats_reader(&self) -> impl Fn() -> Option<StreamStats> + Send + Sync + use<> {
        let (meter, origin) = (Arc::downgrade(&self.meter.share()), self.link.origin());
        move || meter.upgrade().filter(|_| !origin.is_inherited()).map(|meter| meter.read())
    }

    /// A number that changes whenever a subscriber takes more, for [`Slices`](crate::Slices).
    pub fn progress(&self) -> u64 {
        self.link.get().map_or(0, |link| link.progress())
    }

    fn check(&mut self) -> Result<(), SendError> {
        self.events.check().map_err(SendError::from_offer)
    }

    /// Waits up to `span` for anything that may let an offer through.
    fn wait_for_room(&mut self, span: Duration) {
        let mut wait = Wait::to_the_end(span);
        let state = |this: &mut Self| (this.subscribers(), this.progress());
        let before = state(self);
        while self.link.pause(&mut wait).is_ok() && state(self) == before {}
    }

    /// The loss of one subscriber does not cut the others short.
    fn end(&mut self, deadline: Deadline) -> Result<(), SendError> {
        self.linger = None;
        let (deadline, mut outcome) = (deadline.fixed(), Ok(()));
        while let Err(error) = self.flush(deadline) {
            let goes_on = matches!(error, SendError::Lost(_)) && self.subscribers() > 0;
            outcome = outcome.and(Err(error));
            if !goes_on {
                return outcome;
            }
        }
        self.link.end();
        let mut wait = Wait::to_the_end(Deadline::Stalled(GOODBYE_WAIT));
        while !self.link.has_ended() && self.link.pause(&mut wait).is_ok() {}
        // A subscriber may have closed with unread messages since the flush.
        let is_not_taken = |loss: &Loss| matches!(loss.cause, LossCause::NotTaken { .. });
        let events = std::iter::from_fn(|| self.next_event());
        let late_loss = events.filter_map(|event| event.into_result().err()).find(is_not_taken);
        outcome.and(late_loss.map_or(Ok(()), |loss| Err(Box::new(loss).into())))
    }

    #[inline(always)]
    fn has_slot(&self, len: usize) -> bool {
        self.link.get().is_ok_and(|link| link.has_slot(len))
    }

    #[inline(never)]
    fn claim_any(&mut self, len: usize) -> Result<(), OfferError> {
        self.without_waiting(len, |link| link.claim(len))
    }

    #[inline(always)]
    fn offer_short(&mut self, message: &[u8]) -> bool {
        let is_short = self.has_slot(message.len());
        if is_short {
            let mut slot = self.link.slot(message.len());
            records::copy(slot.bytes(), message);
            slot.commit();
            self.meter.count(message.len());
        }
        is_short
    }

    #[inline]
    fn attempt(
        &mut self,
        len: usize,
        write: &mut impl FnMut(&mut Writer) -> Result<(), Untaken>,
    ) -> Result<(), OfferError> {
        let peer = self.link.get_mut()?.update(&mut self.events).limits;
        self.events.check()?;
        let Some(peer) = peer else { return Err(OfferError::NotConnected) };
        TooLong::check_peer(len, peer)?;
        write(&mut self.link).map_err(|cause| self.refusal(cause))
    }

    #[cold]
    fn refusal(&self, cause: Untaken) -> OfferError {
        if let Untaken::Full = cause {
            self.meter.count_back_pressure();
        }
        cause.into()
    }

    #[inline]
    fn without_waiting(
        &mut self,
        len: usize,
        mut write: impl FnMut(&mut Writer) -> Result<(), Untaken>,
    ) -> Result<(), OfferError> {
        let limit = self.max_offer_len();
        if len > limit {
            return Err(TooLong::ForOffer { len, limit }.into());
        }
        let outcome = self.attempt(len, &mut write);
        if outcome.as_ref().is_err_and(OfferError::is_transient) {
            self.link.poll();
        }
        outcome
    }

    #[inline]
    fn waiting(
        &mut self,
        len: usize,
        wait: &mut Wait,
        mut write: impl FnMut(&mut Writer) -> Result<(), Untaken>,
    ) -> Result<(), SendError> {
        loop {
            match self.attempt(len, &mut write) {
                Ok(()) => return Ok(()),
                Err(error) if error.is_transient() => self.pause(wait)?,
                Err(error) => return Err(SendError::from_offer(error)),
            }
        }
    }

    fn pause(&mut self, wait: &mut Wait) -> Result<(), SendError> {
        self.link.pause(wait).map_err(|stop| self.stopped(stop, self.min_subscribers))
    }

    fn stopped(&mut self, stop: Stop, wanted: usize) -> SendError {
        let connected = self.subscribers();
        match stop {
            Stop::Interrupted => SendError::Interrupted,
            Stop::TimedOut if connected >= wanted => SendError::TimedOut(Stall::BackPressure),
            Stop::TimedOut => SendError::TimedOut(Stall::Subscribers {
                wanted,
                connected,
                socket_error: self.link.socket_error(),
            }),
        }
    }
}

impl Drop for Publication {
    fn drop(&mut self) {
        let Some(linger) = self.linger.filter(|_| self.link.check().is_ok()) else { return };
        if let Err(error) = self.end(Deadline::Stalled(linger)) {
            tracing::warn!("a publication was dropped before its messages had arrived: {error}");
        }
    }
}

#[inline]
fn total_len(parts: &[impl AsRef<[u8]>]) -> usize {
    parts.iter().fold(0, |len, part| len.saturating_add(part.as_ref().len()))
}

impl fmt::Debug for Publication {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Publication({})", self.channel)
    }
}
