//! The way to one node: through shared memory if it is on this host, and otherwise over UDP.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::ops::Range;
use std::time::{Duration, Instant};

use ndwire_frame::{EncodeError, Encoder, MAX_ARRAYS};
use ndwire_transport::{
    Bytes, Channel, Deadline, Event, EventKind, HostPort, Incoming, LossCause, Message, OfferError,
    OpenError, Options, Publication, RecvError, SendError, SessionId, StreamId, Subscription,
};
use rustix::io::Errno;

use crate::executor::LEAST_SHARED_COPY;
use crate::piece::{Cargo, VERDICT, pack};
use crate::protocol::{self, Answer, REPLIES, REQUESTS, Reply};
use crate::{ClientOptions, Error};

/// A node that has not connected through shared memory by then is tried over UDP.
const SHARED_MEMORY_WAIT: Duration = Duration::from_secs(3);
/// Half of the open-file limit is kept for the program, and for links over UDP, which take 7 each.
const DESCRIPTOR_RESERVE_RATIO: u64 = 2;
const CLOSED_BY_NODE: &str = "it closed the connection";
/// How long a closing link waits for a request that has no reply. Others make up for its loss.
const PARTING_WAIT: Duration = Duration::from_millis(200);
/// Such a request is copied into shared memory by several threads. A longer one goes in pieces,
/// between which it can be interrupted.
const SHARED_COPY_LENS: Range<usize> = LEAST_SHARED_COPY..1 << 30;

/// Why a link gave no answer.
pub(super) enum Failure {
    /// The connection is gone, and the request may be repeated on another.
    Broken,
    /// No reply came in time.
    Silent,
    /// The connection is gone, and a long message would fail on another one too.
    Unreachable,
    Other(Error),
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Other(error.into())
    }
}

pub(super) struct Received {
    pub serial: u64,
    pub answer: Answer,
    pub message: Message,
}

struct Streams {
    requests: Option<Publication>,
    replies: Subscription,
    is_local: bool,
    /// When a request was first sent.
    asked_at: Option<Instant>,
    has_answered: bool,
    /// Whether the last request was one without a reply.
    must_flush: bool,
}

impl Drop for Streams {
    fn drop(&mut self) {
        let Some(mut requests) = self.requests.take() else { return };
        if self.must_flush && !self.is_local {
            drop(requests.flush(PARTING_WAIT));
        }
        requests.abort();
    }
}

pub(super) struct Link {
    pub place: HostPort,
    insists_on_udp: bool,
    /// Shared memory has failed, so the next connection does without.
    avoids_memory: bool,
    /// The node was not there when the connection was opened, and may turn out to be on this host.
    may_move: bool,
    /// Whether the latest connection was through shared memory.
    was_local: bool,
    /// Why the node has not answered, until it does.
    pub last_error: Option<String>,
    streams: Option<Streams>,
}

impl Link {
    /// A link to `HOST:PORT` or `udp://HOST:PORT`, which is not open yet.
    pub fn new(text: &str) -> Result<Self, OpenError> {
        let udp = text.strip_prefix("udp://");
        let place = udp.unwrap_or(text).parse()?;
        Ok(Self::unopened(place, udp.is_some()))
    }

    /// Another link to the same node, which is not open yet.
    pub fn copy_for_udp(&self) -> Self {
        Self::unopened(self.place.clone(), true)
    }

    fn unopened(place: HostPort, insists_on_udp: bool) -> Self {
        Self {
            place,
            insists_on_udp,
            avoids_memory: false,
            may_move: false,
            was_local: false,
            last_error: None,
            streams: None,
        }
    }

    pub fn is_answering(&self) -> bool {
        self.last_error.is_none() && self.streams.as_ref().is_some_and(|it| it.has_answered)
    }

    /// If the connection that broke was through shared memory, the next one uses UDP.
    pub fn avoid_broken_shared_memory(&mut self) {
        self.avoids_memory |= self.was_local;
    }

    pub fn close(&mut self) {
        self.streams.iter_mut().for_each(|streams| streams.must_flush = false);
        self.streams = None;
    }

    /// Closes it in order, after a last request that has no reply.
    pub fn part(&mut self) {
        self.streams = None;
    }

    /// Leaves UDP for shared memory if the node has turned out to be on this host. The node
    /// forgets a connection's waits, so no operation may be under way.
    pub fn move_closer(&mut self, options: &Options) {
        if self.may_move && self.streams.as_ref().is_some_and(|it| it.has_answered) {
            self.may_move = false;
            self.shared_memory(options).map(|_| self.streams.take());
        }
    }

    pub fn open(&mut self, options: &Options) -> Result<(), Error> {
        self.streams(options).map(drop)
    }

    /// Sends a request, and waits for the node and for room if it must. It calls `on_upload`
    /// as the bytes leave.
    pub fn send(
        &mut self,
        meta: &[u8],
        arrays: &[Cargo<'_>],
        options: &ClientOptions,
        has_reply: bool,
        on_upload: Option<impl FnMut()>,
    ) -> Result<(), Failure> {
        let streams = self.streams(&options.transport)?;
        let requests = streams.requests.as_mut().ok_or(Failure::Broken)?;
        // Waiting here would miss a node that comes back at another address of its name.
        if streams.is_local && streams.has_answered && requests.subscribers() == 0 {
            return Err(self.break_off(CLOSED_BY_NODE));
        }
        if streams.is_local
            && !streams.has_answered
            && let Err(error) = requests.wait_for(1, get_shared_memory_timeout(options))
        {
            return Err(match error {
                SendError::Interrupted => Error::Interrupted.into(),
                SendError::Lost(loss) if matches!(loss.cause, LossCause::Key(_)) => {
                    self.lose(&loss.cause)
                }
                error => self.fall_back(error),
            });
        }
        let deadline = Deadline::Stalled(options.timeout);
        let sent = if streams.is_local && options.progress.is_none() && suits_packing(arrays) {
            on_upload.into_iter().for_each(|mut on_upload| on_upload());
            send_in_place(requests, meta, arrays, deadline)?
        } else {
            protocol::with_frame(meta, arrays, |frame| {
                requests.send_with(frame.encoded_len(), deadline, |writer| {
                    super::progress::write(frame, writer, options.progress.as_ref(), on_upload)
                })
            })?
        };
        let failure = match sent {
            Ok(()) => {
                streams.must_flush = !has_reply;
                streams.asked_at.get_or_insert_with(Instant::now);
                return Ok(());
            }
            Err(SendError::Lost(loss)) => return Err(self.lose(&loss.cause)),
            Err(SendError::TimedOut(_)) => {
                self.diagnose_silence(&options.transport);
                self.silence().into()
            }
            Err(SendError::NoMemory(error)) if streams.is_local => self.fall_back(error),
            Err(SendError::Interrupted) => return Err(Error::Interrupted.into()),
            Err(SendError::TooLong(error)) => return Err(error.into()),
            Err(other) => return Err(Error::Unsendable(other.to_string()).into()),
        };
        self.close();
        Err(failure)
    }

    /// Has a short request sent as soon as the node is there. It never waits.
    pub fn post(&mut self, frame: &Encoder<'_>, options: &Options) -> Result<(), Failure> {
        let streams = self.streams(options)?;
        streams.asked_at.get_or_insert_with(Instant::now);
        let requests = streams.requests.as_mut().ok_or(Failure::Broken)?;
        requests.offer_owned(&[Bytes::from_owner(frame.to_bytes())]).map_err(|error| {
            if let OfferError::Lost(loss) = error {
                return self.lose(&loss.cause);
            }
            self.break_off(error)
        })
    }

    /// Whether a request that was posted has yet to leave.
    pub fn is_posting(&mut self) -> bool {
        self.streams
            .as_mut()
            .and_then(|it| it.requests.as_mut())
            .is_some_and(Publication::has_owned_messages)
    }

    pub fn receive(
        &mut self,
        deadline: Deadline,
        options: &ClientOptions,
        on_upload: Option<impl FnMut()>,
    ) -> Result<Received, Failure> {
        let message = self.next_message(deadline, options, on_upload)?;
        self.last_error = None;
        let Reply { serial, answer } =
            protocol::decode(&message).map_err(|cause| self.unreadable(cause))?;
        match answer {
            Answer::UseUdp(cause) => Err(self.fall_back(cause)),
            answer => Ok(Received { serial, answer, message }),
        }
    }

    pub fn silence(&self) -> Error {
        let cause = self.last_error.as_ref().map(|cause| format!("; last error: {cause}"));
        Error::TimedOut(format!("the node at {}{}", self.place, cause.unwrap_or_default()))
    }

    pub fn unreadable(&self, cause: impl ToString) -> Error {
        Error::Unreadable { node: self.place.to_string(), cause: cause.to_string() }
    }

    /// Waits in slices, between which it looks after the stream of requests and shows progress.
    fn next_message(
        &mut self,
        deadline: Deadline,
        options: &ClientOptions,
        mut on_upload: Option<impl FnMut()>,
    ) -> Result<Message, Failure> {
        let streams = self.streams.as_mut().ok_or(Failure::Broken)?;
        let (mut slices, mut sent_len) = (deadline.slices(), None);
        loop {
            match streams.replies.recv_incoming(slices.next_slice()) {
                Ok(Incoming::Message(message)) => {
                    streams.has_answered = true;
                    return Ok(message);
                }
                Ok(Incoming::Event(event)) if event.kind == EventKind::Arrived => continue,
                Ok(Incoming::Event(Event { kind: EventKind::Lost(cause), .. })) => {
                    return Err(self.lose(&cause));
                }
                Ok(Incoming::Event(_)) => return Err(self.break_off(CLOSED_BY_NODE)),
                Err(RecvError::TimedOut) => {}
                Err(RecvError::Interrupted) => return Err(Error::Interrupted.into()),
                Err(other) => return Err(Error::Receive(other).into()),
            }
            let Some(requests) = &mut streams.requests else {
                return Err(self.break_off(CLOSED_BY_NODE));
            };
            let mut kinds = std::iter::from_fn(|| requests.next_event().map(|event| event.kind));
            match kinds.find(|kind| *kind != EventKind::Arrived) {
                Some(EventKind::Lost(cause)) => return Err(self.lose(&cause)),
                Some(_) => return Err(self.break_off(CLOSED_BY_NODE)),
                None => {}
            }
            let waited = streams.asked_at.map_or(Duration::ZERO, |since| since.elapsed());
            if streams.is_local
                && waited > get_shared_memory_timeout(options)
                && streams.replies.publishers() == 0
            {
                return Err(self.fall_back("the node has not connected"));
            }
            if requests.subscribers() == 0 && waited > options.timeout {
                self.diagnose_silence(&options.transport);
                self.close();
                return Err(self.silence().into());
            }
            if let Some(on_upload) = &mut on_upload
                && sent_len.replace(requests.progress()).is_some_and(|it| it != requests.progress())
            {
                on_upload();
            }
            let arriving = streams.replies.arriving().pop();
            if let (Some(progress), Some(arriving)) = (&options.progress, arriving) {
                progress.report(arriving.received, arriving.len.unwrap_or(0));
            }
            if !slices.goes_on(requests.progress() + arriving.map_or(0, |it| it.received as u64)) {
                // Other deadlines are a follower's polls, which are no failure.
                if let Deadline::Stalled(_) = deadline {
                    self.diagnose_silence(&options.transport);
                }
                return Err(Failure::Silent);
            }
        }
    }

    /// Records what the stream of requests knows about a timeout.
    fn diagnose_silence(&mut self, options: &Options) {
        let udp_streams = self.streams.as_ref().filter(|it| !it.is_local);
        let Some(requests) = udp_streams.and_then(|it| it.requests.as_ref()) else { return };
        let stats = requests.stats();
        let cause = match stats.peers.first().map(|peer| peer.behind_bytes as usize) {
            // That nothing listens there adds nothing to the timeout.
            None => stats.socket_error.filter(|it| *it != Errno::CONNREFUSED.to_string()),
            Some(len) => (len >= options.mtu).then(|| {
                format!(
                    "it has not acknowledged {len} bytes; if the path drops datagrams of {} bytes, \
                     set a smaller mtu",
                    options.mtu
                )
            }),
        };
        self.last_error = cause.or(self.last_error.take());
    }

    /// Closes the link. Another connection may fare better, unless the key or the path is to blame.
    fn lose(&mut self, cause: &LossCause) -> Failure {
        let failure = self.break_off(cause);
        match *cause {
            LossCause::Key(mismatch) => {
                OpenError::KeyOfPeer { peer: format!("the node at {}", self.place), mismatch }
                    .into()
            }
            LossCause::NarrowPath { .. } => Failure::Unreachable,
            LossCause::Handshake(_) | LossCause::Refused(_) if self.was_local => {
                self.fall_back(cause)
            }
            _ => failure,
        }
    }

    fn fall_back(&mut self, cause: impl Display) -> Failure {
        tracing::debug!(
            "using UDP instead of shared memory for the node at {}: {cause}",
            self.place
        );
        self.avoids_memory = true;
        self.break_off(format_args!("shared memory failed: {cause}"))
    }

    fn break_off(&mut self, cause: impl Display) -> Failure {
        self.last_error = Some(cause.to_string());
        self.close();
        Failure::Broken
    }

    fn streams(&mut self, options: &Options) -> Result<&mut Streams, Error> {
        if self.streams.is_none() {
            self.streams = Some(self.connect(options)?);
        }
        Ok(self.streams.as_mut().expect("they were just opened"))
    }

    fn connect(&mut self, options: &Options) -> Result<Streams, Error> {
        let has_failed = std::mem::take(&mut self.avoids_memory);
        let channel = self.shared_memory(options);
        self.may_move = channel.is_none() && !has_failed;
        let local = channel.filter(|_| !has_failed).and_then(|channel| {
            protocol::check_descriptors_for_shared_memory(DESCRIPTOR_RESERVE_RATIO).ok()?;
            let session = ndwire_transport::random_id() as i32;
            let options = Options {
                session_id: Some(SessionId(session)),
                ..protocol::in_shared_memory(options)
            };
            open_both(&channel, StreamId(session), &options).ok()
        });
        let is_local = local.is_some();
        let udp =
            || open_both(&Channel::Udp(self.place.clone()), REPLIES, &protocol::lossless(options));
        let (requests, replies) = local.map_or_else(udp, Ok)?;
        self.was_local = is_local;
        let requests = Some(requests);
        Ok(Streams {
            requests,
            replies,
            is_local,
            asked_at: None,
            has_answered: false,
            must_flush: false,
        })
    }

    /// The channel of a node of this user that listens on the address, or on all of this host's.
    fn shared_memory(&self, options: &Options) -> Option<Channel> {
        let address = (!self.insists_on_udp).then(|| self.place.resolve_peer(options).ok())??;
        options.check_exposure(address).ok()?;
        let listening_on = |ip: IpAddr| {
            let channel = protocol::shared_memory_of(SocketAddr::new(ip, address.port()));
            matches!(&channel, Channel::Ipc(name) if name.has_sole_subscriber(REQUESTS))
                .then_some(channel)
        };
        let any = if address.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        listening_on(address.ip())
            .or_else(|| listening_on(any).filter(|_| is_this_host(address, any)))
    }
}

/// It leaves time for UDP within the call's timeout.
fn get_shared_memory_timeout(options: &ClientOptions) -> Duration {
    SHARED_MEMORY_WAIT.min(options.timeout / 2)
}

/// The verdict needs an array of its own.
fn suits_packing(arrays: &[Cargo<'_>]) -> bool {
    arrays.len() < MAX_ARRAYS && SHARED_COPY_LENS.contains(&arrays.iter().map(Cargo::len).sum())
}

fn send_in_place(
    requests: &mut Publication,
    meta: &[u8],
    arrays: &[Cargo<'_>],
    deadline: Deadline,
) -> Result<Result<(), SendError>, EncodeError> {
    let all = Vec::from_iter(arrays.iter().map(|it| Cargo::Source(it)).chain([VERDICT]));
    protocol::with_frame(meta, &all, |frame| {
        let mut loan = requests.loan(frame.encoded_len(), deadline)?;
        let room = loan.bytes_mut().expect("it is not sent yet");
        pack(frame, arrays, room).map_err(SendError::Writer)?;
        requests.send_loan(&mut loan, deadline)
    })
}

fn open_both(
    channel: &Channel,
    replies: StreamId,
    options: &Options,
) -> Result<(Publication, Subscription), OpenError> {
    let requests = Publication::open_with(channel, REQUESTS, options)?;
    let replies = requests.subscribe_to_replies(replies)?;
    Ok((requests, replies))
}

/// The route to an address of this host starts at that address. Asking for it sends nothing.
fn is_this_host(address: SocketAddr, any: IpAddr) -> bool {
    let source = || {
        UdpSocket::bind((any, 0)).and_then(|it| it.connect(address).and_then(|()| it.local_addr()))
    };
    address.ip().is_loopback() || source().is_ok_and(|source| source.ip() == address.ip())
}
