//! The receiving end of a stream.

mod message;
mod selector;
mod unacknowledged;

use std::fmt;
use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

pub use message::{Arriving, Incoming, Message, MessageRef};
pub(crate) use message::{Item, Next, Payload};
use ndwire_protocol::{Event, Loss, StreamId};

use self::unacknowledged::Unacknowledged;
use crate::link::{Reader, Reads};
use crate::pool::Pool;
use crate::replies::WayBack;
use crate::stats::{Meter, Registered, Tally};
use crate::sys::Homebound;
use crate::wait::{Stop, Wait};
use crate::{
    Channel, Deadline, Endpoint, Inherited, OpenError, Options, RecvError, StreamEnd, StreamStats,
};
pub use selector::{Selector, Waker};

/// Receives a stream: the messages of each publisher in order and exactly once.
///
/// When a publisher is lost, [`poll`](Self::poll) and [`recv`](Self::recv) fail with that loss,
/// once, after the last message that came before it. The `_incoming` methods give it as an event.
///
/// Dropping it is the same as [`close`](Self::close).
pub struct Subscription {
    pub(crate) link: Homebound<Reader>,
    meter: Registered,
    pool: Arc<Pool>,
    held: Arc<AtomicUsize>,
    channel: Channel,
    pub(crate) way_back: Box<WayBack>,
    max_held_len: usize,
    /// `None` if messages are acknowledged when they arrive.
    unacknowledged: Option<Unacknowledged>,
    has_left: bool,
    is_closed: bool,
}

impl Subscription {
    /// Subscribes to `stream` on `channel` with the default options.
    pub fn open(channel: &str, stream: impl Into<StreamId>) -> Result<Self, OpenError> {
        Self::open_with(&channel.parse()?, stream, &Options::default())
    }

    /// Subscribes to `stream` on `channel`. Subscriptions of one process may share a port; the
    /// first one's options size its socket.
    pub fn open_with(
        channel: &Channel,
        stream: impl Into<StreamId>,
        options: &Options,
    ) -> Result<Self, OpenError> {
        let mut options = options.clone();
        let link = channel.reader(stream.into(), &mut options)?;
        let channel = channel.listening_at(link.endpoint(), false);
        Ok(Self::new(link, channel, &options))
    }

    pub(crate) fn new(link: Reader, channel: Channel, options: &Options) -> Self {
        let (pool, max_held_len) = (link.pool().clone(), options.max_held_len);
        Self {
            way_back: WayBack::new(link.endpoint(), &channel, options),
            meter: Registered::new(Meter::new(StreamEnd::Subscription, &channel, link.probe())),
            link: Homebound::new(link),
            pool,
            held: Arc::default(),
            channel,
            max_held_len,
            unacknowledged: options.acknowledges_manually().then(Unacknowledged::default),
            has_left: false,
            is_closed: false,
        }
    }

    /// The channel, with the port that was picked if it was 0.
    pub fn channel(&self) -> &Channel {
        &self.channel
    }

    /// Where its socket listens, if it has one.
    pub fn local_address(&self) -> Option<SocketAddr> {
        self.link.endpoint().map(Endpoint::address)
    }

    /// Lends each message that has arrived to `handler`, without waiting. Returns how many.
    #[inline]
    pub fn poll(&mut self, mut handler: impl FnMut(MessageRef<'_>)) -> Result<usize, RecvError> {
        let mut count = 0;
        let flow = self.lend(|incoming| match incoming {
            Incoming::Message(message) => {
                count += 1;
                handler(message);
                ControlFlow::Continue(())
            }
            Incoming::Event(event) => match event.into_result() {
                Ok(()) => ControlFlow::Continue(()),
                Err(loss) => ControlFlow::Break(loss),
            },
        })?;
        flow.break_value().map_or(Ok(count), |loss: Loss| Err(Box::new(loss).into()))
    }

    /// Like [`poll`](Self::poll), with events among the messages.
    #[inline]
    pub fn poll_incoming(
        &mut self,
        mut handler: impl FnMut(Incoming<MessageRef<'_>>),
    ) -> Result<(), Inherited> {
        let ControlFlow::<std::convert::Infallible>::Continue(()) = self.lend(|incoming| {
            handler(incoming);
            ControlFlow::Continue(())
        })?;
        Ok(())
    }

    /// Waits until a poll has a message or an event to give.
    #[inline]
    pub fn wait(&mut self, deadline: impl Into<Deadline>) -> Result<(), RecvError> {
        self.link.check()?;
        self.wait_with(&mut Wait::new(deadline))
    }

    /// Makes the subscription's [descriptor](AsFd) readable as soon as a poll has anything to give,
    /// and at once if it has already. Call it before each wait in `mio` or an async runtime.
    ///
    /// ```
    /// # use std::os::fd::AsRawFd;
    /// # use ndwire_transport::{Publication, Subscription};
    /// # let mut subscription = Subscription::open("udp://127.0.0.1:0", 1)?;
    /// # let mut publication = Publication::open(&subscription.channel().to_string(), 1)?;
    /// # publication.offer_owned(&["hello".into()])?;
    /// let (mut poll, mut events) = (mio::Poll::new()?, mio::Events::with_capacity(8));
    /// let source = &mut mio::unix::SourceFd(&subscription.as_raw_fd());
    /// poll.registry().register(source, mio::Token(0), mio::Interest::READABLE)?;
    /// while subscription.poll(|message| println!("{message:?}"))? == 0 {
    ///     subscription.arm();
    ///     poll.poll(&mut events, None)?;
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn arm(&mut self) {
        self.link.get_mut().into_iter().for_each(Reader::arm);
    }

    /// Waits for the next message.
    pub fn recv(&mut self, deadline: impl Into<Deadline>) -> Result<Message, RecvError> {
        let mut wait = Wait::new(deadline);
        loop {
            match self.take(&mut wait)? {
                Incoming::Message(message) => return Ok(message),
                Incoming::Event(event) => event.into_result().map_err(Box::new)?,
            }
        }
    }

    /// Waits for the next message or event.
    pub fn recv_incoming(
        &mut self,
        deadline: impl Into<Deadline>,
    ) -> Result<Incoming<Message>, RecvError> {
        self.take(&mut Wait::new(deadline))
    }

    /// Acknowledges the oldest `message_count` messages that were received and are not acknowledged
    /// yet, or all of them if they are fewer. It does nothing with [`Options::auto_acknowledge`].
    ///
    /// A publisher's flush then means that the program is done with the messages, such as that they
    /// are on disk. Further messages arrive meanwhile, so one call can follow a whole batch.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use ndwire_transport::{Options, Publication, Subscription};
    /// # let timeout = Duration::from_secs(5);
    /// let options = Options { auto_acknowledge: false, ..Options::default() };
    /// let mut subscription = Subscription::open_with(&"udp://127.0.0.1:0".parse()?, 1, &options)?;
    /// let mut publication = Publication::open(&subscription.channel().to_string(), 1)?;
    /// publication.send(b"hello", timeout)?;
    /// subscription.recv(timeout)?;
    /// assert!(publication.flush(Duration::from_millis(10)).is_err());
    /// subscription.acknowledge(1);
    /// publication.flush(timeout)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn acknowledge(&mut self, mut message_count: u64) {
        let (Some(unacknowledged), Ok(link)) = (&mut self.unacknowledged, self.link.get_mut())
        else {
            return;
        };
        while let Some((source, run_count)) = unacknowledged.pop(message_count) {
            link.acknowledge(&source, run_count);
            message_count -= run_count;
        }
    }

    /// Says goodbye to the publishers and takes nothing more from them. What they have been told
    /// has arrived can still be received, and they count it as taken: receive until it is empty.
    pub fn leave(&mut self) {
        if !std::mem::replace(&mut self.has_left, true)
            && let Ok(link) = self.link.get_mut()
        {
            link.leave();
        }
    }

    /// Says goodbye, and returns how many messages were sent to it and not taken: not received, or
    /// without [`Options::auto_acknowledge`], not acknowledged. Each publisher that is still open
    /// fails with its share of them, as [`LossCause::NotTaken`](crate::LossCause::NotTaken).
    /// It is 0 for a `latest` subscription.
    pub fn close(mut self) -> u64 {
        self.close_once()
    }

    /// The number of connected publishers.
    pub fn publishers(&mut self) -> usize {
        self.link.get_mut().map_or(0, Reader::publishers)
    }

    /// The messages of which a part has arrived.
    pub fn arriving(&self) -> Vec<Arriving> {
        self.link.get().map(Reader::arriving).unwrap_or_default()
    }

    /// Its counters, and how far it has got with each publisher.
    pub fn stats(&self) -> StreamStats {
        self.meter.stats()
    }

    fn close_once(&mut self) -> u64 {
        let was_closed = std::mem::replace(&mut self.is_closed, true);
        self.link.get_mut().ok().filter(|_| !was_closed).map_or(0, Reader::close)
    }

    /// Nothing that a peer without the key has said may fail a stream that works, or has since.
    fn is_moot(&mut self, event: &Event) -> bool {
        event.is_connection_failure()
            && (self.link.publishers() > 0 || self.link.has_unread_arrival())
    }

    #[inline]
    fn wait_with(&mut self, wait: &mut Wait) -> Result<(), RecvError> {
        while !self.link.refresh() {
            self.link.pause(wait)?;
        }
        Ok(())
    }

    #[inline]
    fn lend<B>(
        &mut self,
        mut handler: impl FnMut(Incoming<MessageRef<'_>>) -> ControlFlow<B>,
    ) -> Result<ControlFlow<B>, Inherited> {
        if !self.link.get_mut()?.refresh() {
            self.link.poll();
            self.link.refresh();
        }
        let origin = self.link.origin();
        loop {
            let mut run = Tally::default();
            // A run does not record the publisher of each message.
            if self.unacknowledged.is_none() {
                self.link.lend_run(|message| {
                    run.add(message.len(), message.skipped);
                    // Only an event ends a poll early.
                    let _ = handler(Incoming::Message(message));
                    !origin.is_inherited()
                });
            }
            self.meter.count_all(run);
            origin.check()?;
            let Some(next) = self.link.next() else { break };
            let flow = match next {
                Next::Lent(message) => {
                    self.meter.count_received(message.len(), message.skipped);
                    self.unacknowledged.iter_mut().for_each(|it| it.push(message.source));
                    handler(Incoming::Message(message))
                }
                Next::Item(Item::Message(payload, source, skipped)) => {
                    self.meter.count_received(payload.len(), skipped);
                    self.unacknowledged.iter_mut().for_each(|it| it.push(&source));
                    handler(Incoming::Message(MessageRef {
                        bytes: &payload,
                        source: &source,
                        skipped,
                    }))
                }
                Next::Item(Item::Event(event)) => match self.is_moot(&event) {
                    true => continue,
                    false => handler(Incoming::Event(event)),
                },
            };
            // The handler may have forked.
            self.link.check()?;
            if flow.is_break() {
                return Ok(flow);
            }
        }
        self.link.done_reading();
        Ok(ControlFlow::Continue(()))
    }

    fn take(&mut self, wait: &mut Wait) -> Result<Incoming<Message>, RecvError> {
        self.link.check()?;
        let (held, limit) = (self.held.load(Ordering::Relaxed), self.max_held_len);
        if held > limit {
            return Err(RecvError::HoldingTooMuch { held, limit });
        }
        let copy = |pool: &Arc<Pool>, bytes: &[u8]| {
            pool.copy_of(bytes)
                .map(Payload::Pooled)
                .map_err(|_| RecvError::OutOfMemory(bytes.len()))
        };
        let (payload, source, skipped) = loop {
            self.wait_with(wait)?;
            match self.link.next() {
                Some(Next::Lent(it)) => break (copy(&self.pool, &it)?, *it.source, it.skipped),
                Some(Next::Item(Item::Message(Payload::Shared(lease), source, skipped)))
                    if lease.is_better_copied() =>
                {
                    break (
                        copy(&self.pool, lease.bytes()).unwrap_or(Payload::Shared(lease)),
                        source,
                        skipped,
                    );
                }
                Some(Next::Item(Item::Message(payload, source, skipped))) => {
                    break (payload, source, skipped);
                }
                Some(Next::Item(Item::Event(event))) => match self.is_moot(&event) {
                    true => continue,
                    false => return Ok(Incoming::Event(event)),
                },
                None => {}
            }
        };
        self.link.done_reading();
        self.meter.count_received(payload.len(), skipped);
        self.unacknowledged.iter_mut().for_each(|it| it.push(&source));
        Ok(Incoming::Message(Message::new(payload, source, skipped, &self.held)))
    }
}

impl From<Stop> for RecvError {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::TimedOut => Self::TimedOut,
            Stop::Interrupted => Self::Interrupted,
        }
    }
}

impl AsFd for Subscription {
    /// See [`Subscription::arm`].
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link.bell()
    }
}

impl AsRawFd for Subscription {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.close_once();
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Subscription({})", self.channel)
    }
}
