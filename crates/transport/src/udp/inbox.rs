//! Carries whole messages and events, in one order, from the engine to a subscription.
//!
//! A short message, or one of a single frame, lies in a ring. For anything else the ring has a marker, and the item
//! itself goes through a queue.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use crossbeam_queue::ArrayQueue;
use ndwire_protocol::wire::Alike;
use ndwire_protocol::{Event, EventKind, LogWriter, Position, SessionId, Sink, Source};

use crate::pool::{Buffer, Pool};
use crate::records::{self, Header, Kind, Records};
use crate::subscription::{Item, MessageRef, Next, Payload};
use crate::sync::lock;
use crate::sys::Bell;
use crate::{Options, ring};

const RING_LEN: usize = 1 << 20;
const ROOM_FOR_ANY_FRAME: usize = records::room_for(64 << 10);
const MAX_QUEUED_ITEMS: usize = 4096;
/// With this many bytes of unread messages in the queue, the inbox is full.
const MAX_QUEUED_LEN: usize = 16 << 20;

/// Up to here, copying a message's fragments twice takes less than the pool and the queue would.
const LONGEST_JOINED_ASIDE: usize = 4 << 10;

/// A message that is still arriving.
pub(super) enum Partial {
    Short(Vec<u8>),
    Pooled(Buffer),
}

/// One publisher's newest unread message, and how many it has taken the place of.
type Newest = Arc<Mutex<Option<(Buffer, u64)>>>;

enum Queued {
    Message(Buffer, Source, u64),
    Newest(Newest, Source),
    Event(Event),
}

/// What becomes of a message when the user has not read the earlier ones.
enum Policy {
    /// It waits, and holds its publisher back.
    Wait,
    /// It is dropped if the inbox is full. This counts the drops for each publisher.
    Drop(HashMap<SessionId, u64>),
    /// It takes their place.
    Replace(HashMap<SessionId, Newest>),
}

struct Shared {
    queue: ArrayQueue<Queued>,
    queued_len: AtomicUsize,
    /// Only a hint: timers and empty polls also resume a stream that was held back.
    was_full: AtomicBool,
    arrived_len: AtomicU64,
    /// Events of publishers that have arrived.
    unread_arrivals: AtomicUsize,
}

pub(super) fn inbox(pool: Arc<Pool>, options: &Options) -> io::Result<(InboxWriter, InboxReader)> {
    let (ring, reader) = ring::ring(RING_LEN)?;
    let shared = Arc::new(Shared {
        queue: ArrayQueue::new(MAX_QUEUED_ITEMS),
        queued_len: AtomicUsize::new(0),
        was_full: AtomicBool::new(false),
        arrived_len: AtomicU64::new(0),
        unread_arrivals: AtomicUsize::new(0),
    });
    let policy = match options {
        Options { latest: true, .. } => Policy::Replace(HashMap::new()),
        Options { tether: false, .. } => Policy::Drop(HashMap::new()),
        _ => Policy::Wait,
    };
    let reader = InboxReader {
        records: Records::new(reader),
        shared: shared.clone(),
        sources: HashMap::new(),
        latest_source: None,
        discarded_sessions: HashSet::new(),
    };
    let (overflow, committed, other_len, bell) = Default::default();
    let spares = vec![Vec::with_capacity(LONGEST_JOINED_ASIDE)];
    Ok((
        InboxWriter { ring, shared, pool, policy, overflow, committed, spares, other_len, bell },
        reader,
    ))
}

pub(super) struct InboxWriter {
    ring: ring::Writer,
    shared: Arc<Shared>,
    pool: Arc<Pool>,
    policy: Policy,
    /// Items that found no room. No message passes them.
    overflow: VecDeque<Queued>,
    committed: Position,
    /// For short messages that come in fragments. One is there from the start, since a burst may
    /// cut any message in two.
    spares: Vec<Vec<u8>>,
    /// The bytes that have arrived and did not go into the ring.
    other_len: u64,
    /// Is rung once, when there is next something to read.
    pub bell: Option<Arc<Bell>>,
}

/// What has reached an inbox since its last commit.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Arrival {
    Nothing,
    Fragments,
    Items,
}

impl InboxWriter {
    /// Lets the reader see what has arrived.
    #[inline]
    pub fn commit(&mut self) -> Arrival {
        while !self.overflow.is_empty() && self.has_space() {
            self.overflow.pop_front().into_iter().for_each(|item| self.enqueue(item));
        }
        let arrived_len = self.ring.tail().0 + self.other_len;
        if arrived_len == self.shared.arrived_len.load(Ordering::Relaxed) {
            return Arrival::Nothing;
        }
        self.shared.arrived_len.store(arrived_len, Ordering::Relaxed);
        self.ring.commit();
        if std::mem::replace(&mut self.committed, self.ring.tail()) == self.ring.tail() {
            return Arrival::Fragments;
        }
        self.bell.take().inspect(|bell| bell.ring());
        Arrival::Items
    }

    #[inline(always)]
    fn has_space(&mut self) -> bool {
        self.ring.has_room(ROOM_FOR_ANY_FRAME) && !self.shared.queue.is_full()
    }

    #[inline(always)]
    fn takes_message(&mut self) -> bool {
        self.has_space()
            && self.overflow.is_empty()
            && self.shared.queued_len.load(Ordering::Relaxed) < MAX_QUEUED_LEN
    }

    /// How many messages were skipped before this one, or `None` if it is dropped too.
    #[inline]
    fn admit(&mut self, session: SessionId, skipped: u64) -> Option<u64> {
        let is_full = matches!(self.policy, Policy::Drop(_)) && !self.takes_message();
        let Policy::Drop(drops) = &mut self.policy else { return Some(skipped) };
        let count = drops.entry(session).or_default();
        *count = count.saturating_add(skipped).saturating_add(is_full.into());
        (!is_full).then(|| std::mem::take(count))
    }

    fn enqueue_or_keep(&mut self, item: Queued) {
        if self.overflow.is_empty() && self.has_space() {
            self.enqueue(item)
        } else {
            self.overflow.push_back(item)
        }
    }

    fn enqueue(&mut self, item: Queued) {
        assert!(
            self.shared.queue.push(item).is_ok() && self.ring.prepare_record(0),
            "there was room"
        );
        self.ring.finish_record(Header::new(Kind::Reference, 0, 0, 0));
    }

    #[inline(always)]
    fn write_inline(&mut self, source: &Source, bytes: &[u8], skipped: u64) {
        assert!(self.ring.prepare_record(bytes.len()), "there was room");
        records::copy(self.ring.record_payload(bytes.len()), bytes);
        self.ring.finish_record(Header::new(Kind::Inline, bytes.len(), source.session.0, skipped));
    }

    fn finish_pooled(&mut self, source: &Source, message: Buffer, skipped: u64) {
        if let Policy::Replace(slots) = &mut self.policy {
            let slot = slots.entry(source.session).or_default().clone();
            let mut newest = lock(&slot);
            let replaced = newest.take().map(|(_, skipped)| skipped.saturating_add(1));
            *newest = Some((message, skipped.saturating_add(replaced.unwrap_or(0))));
            drop(newest);
            if replaced.is_none() {
                self.enqueue_or_keep(Queued::Newest(slot, *source));
            }
        } else if let Some(skipped) = self.admit(source.session, skipped) {
            self.shared.queued_len.fetch_add(message.len(), Ordering::Relaxed);
            self.enqueue(Queued::Message(message, *source, skipped));
        }
    }

    #[inline(never)]
    fn drop_or_replace(&mut self, source: &Source, bytes: &[u8], skipped: u64) {
        if let Policy::Replace(_) = self.policy {
            // Without memory it is skipped, and its successor takes its place.
            if let Ok(copy) = self.pool.copy_of(bytes) {
                self.other_len += bytes.len() as u64;
                self.finish_pooled(source, copy, skipped);
            }
        } else if let Some(skipped) = self.admit(source.session, skipped) {
            self.write_inline(source, bytes, skipped);
        }
    }
}

impl Sink for InboxWriter {
    type Partial = Partial;

    #[inline(always)]
    fn has_room(&mut self) -> bool {
        let has_room = self.takes_message() || !matches!(self.policy, Policy::Wait);
        if !has_room {
            self.shared.was_full.store(true, Ordering::Relaxed);
        }
        has_room
    }

    #[inline(always)]
    fn whole(&mut self, source: &Source, bytes: &[u8], skipped: u64) {
        match self.policy {
            Policy::Wait => self.write_inline(source, bytes, skipped),
            _ => self.drop_or_replace(source, bytes, skipped),
        }
    }

    #[inline]
    fn alike(&mut self, source: &Source, alike: Alike<'_>) -> usize {
        let (header, messages) =
            (Header::new(Kind::Inline, alike.message_len(), source.session.0, 0), alike.messages());
        let is_plain = matches!(self.policy, Policy::Wait) && self.takes_message();
        if is_plain { self.ring.write_records(header, messages) } else { 0 }
    }

    fn begin(&mut self, len: Option<usize>) -> Result<Partial, String> {
        if len.is_some_and(|len| len <= LONGEST_JOINED_ASIDE) {
            let new = || Vec::with_capacity(LONGEST_JOINED_ASIDE);
            return Ok(Partial::Short(self.spares.pop().unwrap_or_else(new)));
        }
        let len = len.unwrap_or(0);
        self.pool.buffer(len).map(Partial::Pooled).map_err(|_| no_memory(len))
    }

    #[inline]
    fn extend(&mut self, partial: &mut Partial, bytes: &[u8]) -> Result<(), String> {
        self.other_len += bytes.len() as u64;
        match partial {
            Partial::Short(joined) => joined.extend_from_slice(bytes),
            Partial::Pooled(buffer) => {
                buffer.extend(bytes).map_err(|_| no_memory(buffer.len() + bytes.len()))?
            }
        }
        Ok(())
    }

    fn finish(&mut self, source: &Source, message: Partial, skipped: u64) {
        match message {
            Partial::Short(mut joined) => {
                self.whole(source, &joined, skipped);
                joined.clear();
                self.spares.push(joined);
            }
            Partial::Pooled(buffer) => self.finish_pooled(source, buffer, skipped),
        }
    }

    fn admits_session(&self) -> bool {
        self.overflow.len() < MAX_QUEUED_ITEMS
    }

    fn event(&mut self, event: Event) {
        match &mut self.policy {
            Policy::Wait => {}
            Policy::Drop(drops) => drop(drops.remove(&event.peer.session)),
            Policy::Replace(slots) => drop(slots.remove(&event.peer.session)),
        }
        let is_arrival = event.kind == EventKind::Arrived;
        self.shared.unread_arrivals.fetch_add(is_arrival.into(), Ordering::Relaxed);
        self.enqueue_or_keep(Queued::Event(event));
    }
}

fn no_memory(len: usize) -> String {
    format!("the subscriber has no memory for a message of {len} bytes")
}

pub(super) struct InboxReader {
    records: Records<ring::Local>,
    shared: Arc<Shared>,
    sources: HashMap<SessionId, Source>,
    latest_source: Option<Source>,
    /// Their messages are passed over. They have no entry in `sources`.
    discarded_sessions: HashSet<SessionId>,
}

impl InboxReader {
    /// Whether anything is unread.
    #[inline]
    pub fn refresh(&mut self) -> bool {
        self.records.refresh()
    }

    /// The next record that is known as of the last refresh.
    #[inline]
    pub fn next(&mut self) -> Option<Next<'_>> {
        let skipped = loop {
            let header = self.records.next()?;
            if header.is(Kind::Reference) {
                let Some(item) = self.dequeue() else { continue };
                return Some(Next::Item(item));
            }
            let session = SessionId(header.tag);
            if self.latest_source.as_ref().is_none_or(|source| source.session != session) {
                self.latest_source = self.sources.get(&session).copied();
            }
            if self.latest_source.is_some() {
                break header.value;
            }
        };
        let source = self.latest_source.as_ref()?;
        Some(Next::Lent(MessageRef { bytes: self.records.payload(), source, skipped }))
    }

    /// Discards all that is unread, and returns the number of messages of each session.
    pub fn drain_unread(&mut self) -> HashMap<SessionId, u64> {
        let mut message_counts = HashMap::new();
        while self.refresh() {
            let session = match self.next() {
                Some(Next::Lent(message)) => message.source.session,
                Some(Next::Item(Item::Message(_, source, _))) => source.session,
                Some(Next::Item(Item::Event(_))) | None => continue,
            };
            *message_counts.entry(session).or_default() += 1;
        }
        message_counts
    }

    /// Hands out no more messages of `session`.
    pub fn discard_session(&mut self, session: SessionId) {
        self.discarded_sessions.insert(session);
        self.sources.remove(&session);
        self.latest_source = None;
    }

    /// See [`Reads::lend_run`](crate::link::Reads::lend_run).
    #[inline(always)]
    pub fn lend_run(&mut self, mut handler: impl FnMut(MessageRef<'_>) -> bool) {
        let Some(source) = &self.latest_source else { return };
        self.records.lend_run(source.session.0, |bytes, skipped| {
            handler(MessageRef { bytes, source, skipped })
        });
    }

    /// Whether publishers were held back and there is now room for them to go on.
    #[inline]
    pub fn should_resume(&mut self) -> bool {
        let resumes = self.shared.was_full.load(Ordering::Relaxed)
            && self.records.unread_len() < RING_LEN / 2
            && self.shared.queued_len.load(Ordering::Relaxed) < MAX_QUEUED_LEN;
        if resumes {
            self.records.release();
            self.shared.was_full.store(false, Ordering::Relaxed);
        }
        resumes
    }

    /// Grows with every byte that arrives, of unfinished messages too.
    pub fn arrived_len(&self) -> u64 {
        self.shared.arrived_len.load(Ordering::Relaxed)
    }

    pub fn has_unread_arrival(&self) -> bool {
        self.shared.unread_arrivals.load(Ordering::Relaxed) > 0
    }

    fn dequeue(&mut self) -> Option<Item> {
        Some(match self.shared.queue.pop()? {
            Queued::Message(buffer, source, skipped) => {
                self.shared.queued_len.fetch_sub(buffer.len(), Ordering::Relaxed);
                if self.discarded_sessions.contains(&source.session) {
                    return None;
                }
                Item::Message(Payload::Pooled(buffer), source, skipped)
            }
            Queued::Newest(slot, source) => {
                let (buffer, skipped) = lock(&slot).take()?;
                Item::Message(Payload::Pooled(buffer), source, skipped)
            }
            Queued::Event(event) => {
                self.latest_source = None;
                match event.kind {
                    EventKind::Arrived => {
                        self.shared.unread_arrivals.fetch_sub(1, Ordering::Relaxed);
                        if !self.discarded_sessions.contains(&event.peer.session) {
                            self.sources.insert(event.peer.session, event.peer);
                        }
                    }
                    EventKind::Left | EventKind::Lost(_) => {
                        self.sources.remove(&event.peer.session);
                    }
                }
                Item::Event(event)
            }
        })
    }
}
