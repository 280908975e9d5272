//! What a publication and a subscription need of each kind of channel.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use bytes::Bytes;
use enum_dispatch::enum_dispatch;
use ndwire_protocol::{Audience, LogFull, Source, StreamId, Time};

use crate::channel::{Mode, UdpPlan};
use crate::events::Events;
use crate::pool::Pool;
use crate::stats::Probe;
use crate::subscription::{Arriving, MessageRef, Next};
use crate::wait::{Stop, Wait};
use crate::{Channel, Endpoint, NoMemory, OfferError, OpenError, Options, ipc, udp};

/// Past this many waiting owned messages, an offer meets back pressure.
pub(crate) const MAX_OWNED_MESSAGES: usize = 1024;

/// Why a link did not take a message.
pub(crate) enum Untaken {
    Full,
    NoMemory(NoMemory),
}

impl From<LogFull> for Untaken {
    fn from(_: LogFull) -> Self {
        Self::Full
    }
}

impl From<Untaken> for OfferError {
    #[inline]
    fn from(cause: Untaken) -> Self {
        match cause {
            Untaken::Full => Self::BackPressure,
            Untaken::NoMemory(error) => error.into(),
        }
    }
}

#[enum_dispatch(Writes)]
pub(crate) enum Writer {
    Udp(udp::Writer),
    Ipc(ipc::Writer),
}

#[enum_dispatch]
pub(crate) trait Writes {
    /// The longest message that `append` and `claim` take.
    fn max_offer_len(&self) -> usize;
    /// The longest claim that is not copied.
    fn max_in_place_len(&self) -> usize;
    /// A longer message leaves sooner through `begin` and `write`.
    fn max_append_len(&self) -> usize;

    /// Moves what has happened to `events`.
    fn update(&mut self, events: &mut Events) -> Audience;

    fn append(&mut self, parts: &[&[u8]], len: usize) -> Result<(), Untaken>;

    fn claim(&mut self, len: usize) -> Result<(), Untaken>;
    fn claimed(&mut self, len: usize) -> &mut [u8];
    fn commit_claim(&mut self, len: usize);

    fn begin(&mut self, len: usize) -> Result<(), Untaken>;
    /// Adds to the open message, and returns how many bytes it took.
    fn write(&mut self, bytes: &[u8]) -> usize;
    /// Whether the open message can go no further until more is acknowledged.
    fn is_log_full(&mut self) -> bool;
    fn finish(&mut self);
    fn cancel(&mut self);

    /// Takes a message to write in the background, as room appears.
    fn hand_over(&mut self, parts: &[Bytes], len: usize) -> Result<(), Untaken>;
    /// Whether such messages are still being written.
    fn is_pumping(&mut self) -> bool;

    /// Whether every message is acknowledged or reported lost. Look for events after this.
    fn is_flushed(&mut self) -> bool;
    fn request_acknowledgement(&mut self);
    /// Starts to end the stream in order. Dropping the link ends it at once.
    fn end(&mut self);
    /// Makes the subscribers report a loss at the end, for messages that never reached the link.
    fn mark_cut_short(&mut self);
    fn has_ended(&self) -> bool;

    /// Does the work that is there, without waiting.
    fn poll(&mut self);
    /// Works or sleeps for a moment, after which the caller looks again.
    fn pause(&mut self, wait: &mut Wait) -> Result<(), Stop>;
    fn check_interrupt(&mut self) -> Result<(), Stop>;

    /// Why no subscriber may be answering.
    fn socket_error(&self) -> Option<String>;
    /// Changes whenever a subscriber takes more.
    fn progress(&self) -> u64;
    fn probe(&self) -> Probe;
    fn endpoint(&self) -> Option<&Endpoint>;
}

#[enum_dispatch(Reads)]
pub(crate) enum Reader {
    Udp(udp::Reader),
    Ipc(ipc::Reader),
}

#[enum_dispatch]
pub(crate) trait Reads {
    fn pool(&self) -> &Arc<Pool>;

    /// Whether `next` has anything. It does no I/O.
    fn refresh(&mut self) -> bool;
    /// The next item that is known as of the last refresh.
    fn next(&mut self) -> Option<Next<'_>>;
    /// A quicker `next`, for the short messages of one publisher that follow each other. It
    /// goes on while `handler` returns true.
    fn lend_run(&mut self, handler: impl FnMut(MessageRef<'_>) -> bool);
    /// Lets publishers go on if the user has just made room for them.
    fn done_reading(&mut self);

    /// Does the work that is there, without waiting.
    fn poll(&mut self);
    /// Works or sleeps for a moment, after which the caller looks again.
    fn pause(&mut self, wait: &mut Wait) -> Result<(), Stop>;
    /// Changes with any work that `poll` does.
    fn activity(&self) -> u64;
    /// Sleeps until `until`, until there may be work, or until one of `others` is readable.
    fn sleep(&mut self, others: &[BorrowedFd<'_>], until: Time);
    fn bell(&self) -> BorrowedFd<'_>;
    /// Has the bell rung when `refresh` has anything.
    fn arm(&mut self);

    /// Says goodbye. What was acknowledged stays readable.
    fn leave(&mut self);
    /// Says goodbye, unless it has. Returns how many messages of all publishers were not taken.
    fn close(&mut self) -> u64;
    /// Acknowledges the oldest `message_count` messages of `source` that were handed out and are
    /// not acknowledged. Only with [`Options::acknowledges_manually`].
    fn acknowledge(&mut self, source: &Source, message_count: u64);

    fn publishers(&mut self) -> usize;
    /// Whether a publisher has arrived since the last item that was read.
    fn has_unread_arrival(&mut self) -> bool;
    fn arriving(&self) -> Vec<Arriving>;
    fn probe(&self) -> Probe;
    fn endpoint(&self) -> Option<&Endpoint>;
}

impl Channel {
    /// Opens a link with `udp` or `ipc`, after it has put the channel's own settings in `options`.
    fn open<T>(
        &self,
        options: &mut Options,
        udp: impl FnOnce(&UdpPlan, &Options) -> Result<T, OpenError>,
        ipc: impl FnOnce(&str, &Options) -> Result<T, OpenError>,
    ) -> Result<T, OpenError> {
        let plan = match self {
            Self::Ipc(name) => return options.check().and_then(|()| ipc(&name.0, options)),
            Self::Udp(place) => UdpPlan { endpoint: Some(place.clone()), ..UdpPlan::default() },
            Self::Fanout(place) => {
                UdpPlan { control: Some(place.clone()), mode: Mode::Dynamic, ..UdpPlan::default() }
            }
            Self::Aeron(uri) => uri
                .apply(options)
                .map_err(|reason| OpenError::Channel { text: self.to_string(), reason })?,
        };
        udp(&plan, options)
    }

    pub(crate) fn writer(
        &self,
        stream: StreamId,
        options: &mut Options,
    ) -> Result<Writer, OpenError> {
        self.open(
            options,
            |plan, it| Ok(udp::writer(plan, stream, it)?.into()),
            |name, it| Ok(ipc::Writer::open(name, stream, it)?.into()),
        )
    }

    pub(crate) fn reader(
        &self,
        stream: StreamId,
        options: &mut Options,
    ) -> Result<Reader, OpenError> {
        self.open(
            options,
            |plan, it| Ok(udp::reader(plan, stream, it)?.into()),
            |name, it| Ok(ipc::Reader::open(name, stream, it)?.into()),
        )
    }

    /// The same channel, without what is particular to one stream.
    pub(crate) fn for_replies(&self) -> Self {
        match self {
            Self::Aeron(uri) => Self::Aeron(uri.without_stream_parameters().into()),
            _ => self.clone(),
        }
    }

    /// Whether its publisher has a list of destinations.
    pub(crate) fn has_many_destinations(&self) -> bool {
        let is_listed = |uri: &crate::AeronUri| {
            uri.apply(&mut Options::default()).is_ok_and(|it| it.mode != Mode::Endpoint)
        };
        matches!(self, Self::Fanout(_)) || matches!(self, Self::Aeron(uri) if is_listed(uri))
    }

    /// The same channel, with the port that was picked for the end that listens on `endpoint`.
    pub(crate) fn listening_at(&self, endpoint: Option<&Endpoint>, is_publisher: bool) -> Self {
        let Some(address) = endpoint.map(Endpoint::address) else { return self.clone() };
        let picked = |place: &crate::HostPort| place.or_port(address.port());
        match self {
            Self::Udp(place) if !is_publisher => Self::Udp(picked(place)),
            Self::Fanout(place) if is_publisher => Self::Fanout(picked(place)),
            Self::Aeron(uri) => Self::Aeron(
                uri.with_port(if is_publisher { "control" } else { "endpoint" }, address.port())
                    .into(),
            ),
            _ => self.clone(),
        }
    }
}
