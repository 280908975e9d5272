//! The writing of one publisher's shared memory. One thread at a time has it.

mod greeter;
mod subscribers;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ndwire_protocol::{Address, Audience, LogWriter, SessionId, Source, StreamId, Time};

use self::greeter::Greeter;
pub(super) use self::subscribers::Change;
use self::subscribers::Subscriber;
use super::door::{Door, Greeting, News};
use super::heirs::Tethers;
use super::leftovers::Generation;
use super::memory::{Ending, FreeSegment, LentSegment, Log, Segment, SegmentReference, WriterEnds};
use super::probe::Peers;
use super::segments::Segments;
use super::{WAKE_CHECK_INTERVAL, let_stores_land};
use crate::events::Events;
use crate::link::Untaken;
use crate::publication::Lane;
use crate::records::{self, Header, Kind};
use crate::sys::SharedFile;
use crate::{OpenError, Options, random_id, ring};

/// A longer message gets a segment, where a subscriber can keep it without a copy.
const LONGEST_INLINE: usize = 16 << 10;
/// The record of such a message holds a [`SegmentReference`].
const REFERENCE_LEN: usize = size_of::<u64>();

pub(super) struct Publisher {
    ring: ring::Writer<WriterEnds>,
    subscribers: Vec<Subscriber>,
    /// Subscribers that have left, and may still hold segments or have children that do.
    former: Vec<Subscriber>,
    generation: Generation,
    is_in_loan_call: bool,
    /// The news of subscribers that wait for older loans, and since when there has been any.
    deferred: Vec<Change>,
    deferred_since: Option<Time>,
    segments: Segments,
    /// The segment of the message that is being written.
    open: Option<FreeSegment>,
    /// Messages of this length and more get a segment. That is all of them, if any goes in a mailbox.
    segments_from: usize,
    /// Shorter ones are inline, and there is a subscriber that takes them.
    short_below: usize,
    next_number: u64,
    /// The owned messages that wait in the pump.
    pub(super) queued_count: u64,
    audience: Audience,
    min_group_size: usize,
    source: Source,
    events: Events,
    pub(super) news: Arc<News<Change>>,
    _door: Door,
}

impl Publisher {
    pub(super) fn open(
        name: &str,
        stream: StreamId,
        options: &Options,
        peers: Arc<Peers>,
    ) -> Result<Self, OpenError> {
        let (file, news) = (Arc::new(SharedFile::new()?), News::new()?);
        let session = options.session_id.unwrap_or(SessionId(random_id() as i32));
        let ring = Log::create(&file, options.log_len)?;
        let log = Arc::new(Log::map_cursors(&file)?);
        let greeting = Greeting::for_publisher(options.log_len, session);
        Ok(Self {
            ring,
            subscribers: Vec::new(),
            former: Vec::new(),
            generation: Generation::default(),
            is_in_loan_call: false,
            deferred: Vec::new(),
            deferred_since: None,
            segments: Segments::new(file.clone(), Log::file_len(options.log_len) as u64),
            open: None,
            segments_from: LONGEST_INLINE + 1,
            short_below: 0,
            next_number: 1,
            queued_count: 0,
            audience: Audience::default(),
            min_group_size: options.min_group_size,
            source: Source { address: Address::Process(0), stream, session },
            events: Events::default(),
            _door: Door::open(
                name,
                stream,
                options.key.as_ref(),
                Greeter {
                    file,
                    greeting,
                    news: news.clone(),
                    tethers: Tethers::default(),
                    controls: HashMap::new(),
                    log,
                    peers,
                },
            )?,
            news,
        })
    }

    /// Takes in the subscribers that have come or gone. No message may be open.
    #[inline]
    pub fn update(&mut self, events: &mut Events) -> Audience {
        if self.news.is_fresh() {
            self.read_news();
            self.events.move_to(events);
        }
        self.audience
    }

    pub fn audience(&self) -> Audience {
        self.audience
    }

    /// See [`Lane`].
    pub fn lend_lane(&mut self) -> Option<Lane> {
        let (stretch, len_limit) = (self.ring.stretch(), self.short_below);
        let lane = Lane { stretch, len_limit, left: u32::MAX };
        self.open.is_none().then_some(lane)
    }

    pub fn catch_up(&mut self, lane: &Lane, count: u32) {
        if count > 0 {
            self.ring.advance(lane.stretch.position - self.ring.tail());
            self.next_number += u64::from(count);
        }
    }

    #[inline(always)]
    pub fn wake_subscribers(&self) {
        self.subscribers.iter().for_each(|it| it.control.subscriber_sleeps().wake(&it.bell));
    }

    #[inline]
    pub fn claim(&mut self, len: usize) -> Result<(), Untaken> {
        if len >= self.segments_from || self.open.is_some() {
            return self.claim_slowly(len);
        }
        if self.ring.prepare_record(len) { Ok(()) } else { Err(Untaken::Full) }
    }

    /// A claim that need not be written all of. The ring also holds headers and dropped claims, so
    /// room in it is always zeroed.
    #[inline]
    pub fn claim_for_user(&mut self, len: usize) -> Result<(), Untaken> {
        self.claim(len)?;
        match &mut self.open {
            Some(segment) => segment.zero_stale_bytes(),
            None => records::fill_zeros(self.ring.record_payload(len)),
        }
        Ok(())
    }

    #[inline]
    pub fn claimed(&mut self, len: usize) -> &mut [u8] {
        match &mut self.open {
            Some(segment) => segment.message(len),
            None => self.ring.record_payload(len),
        }
    }

    #[inline]
    pub fn commit_claim(&mut self, len: usize) {
        match self.open.take() {
            Some(segment) => self.publish_segment(segment.seal(len, self.next_number)),
            None => self.ring.finish_record(Header::new(Kind::Inline, len, 0, 0)),
        }
        self.commit();
    }

    /// A segment for a message of `len` bytes. `None` if so short a message is better copied.
    pub fn lend(&mut self, len: usize) -> Result<Option<LentSegment>, Untaken> {
        if len <= LONGEST_INLINE {
            return Ok(None);
        }
        self.take_segment(len).map(|segment| Some(self.segments.lend(segment, len)))
    }

    /// False if it must be copied: it is another publisher's, was published before, or was forked.
    pub fn publish_lent(&mut self, lent: &mut LentSegment) -> Result<bool, Untaken> {
        if !self.ring.prepare_record(REFERENCE_LEN) {
            return Err(Untaken::Full);
        }
        let Some(segment) = self.segments.recall(lent) else { return Ok(false) };
        self.publish_segment(lent.seal(segment, self.next_number));
        self.commit();
        Ok(true)
    }

    pub fn mark_loan_copied(&mut self, lent: &LentSegment) {
        self.segments.mark_loan_copied(lent);
    }

    #[inline(always)]
    fn commit(&mut self) {
        self.ring.commit();
        self.next_number += 1;
        self.wake_subscribers();
    }

    #[inline]
    pub fn append(&mut self, parts: &[impl AsRef<[u8]>], len: usize) -> Result<(), Untaken> {
        self.claim(len)?;
        let mut room = self.claimed(len);
        for part in parts.iter().map(AsRef::as_ref) {
            room.split_off_mut(..part.len())
                .into_iter()
                .for_each(|piece| piece.copy_from_slice(part));
        }
        self.commit_claim(len);
        Ok(())
    }

    pub(super) fn end(&mut self, ending: Ending) {
        self.ring.ends().end(ending);
        self.reclaim(true);
        self.segments.release_all();
    }

    /// Changes whenever a subscriber reads on or acknowledges.
    pub fn progress(&self) -> u64 {
        self.subscribers.iter().fold(0, |sum: u64, Subscriber { control, .. }| {
            sum.wrapping_add(control.cursor().0).wrapping_add(control.get_taken_count())
        })
    }

    /// Sleeps up to `span`, unless there is news or the progress is past `seen`.
    pub fn sleep(&self, seen: u64, span: Duration) {
        self.subscribers.iter().for_each(|it| it.control.publisher_sleeps().raise());
        let_stores_land();
        if self.progress() == seen && !self.news.is_fresh() {
            self.news.bell.sleep(&[], span.min(WAKE_CHECK_INTERVAL));
        }
    }

    fn claim_slowly(&mut self, len: usize) -> Result<(), Untaken> {
        self.open.take().into_iter().for_each(|unused| self.segments.give_back(unused));
        let is_inline = len < self.segments_from;
        if !self.ring.prepare_record(if is_inline { len } else { REFERENCE_LEN }) {
            return Err(Untaken::Full);
        }
        if !is_inline {
            self.open = Some(self.take_segment(len)?);
        }
        Ok(())
    }

    fn take_segment(&mut self, len: usize) -> Result<FreeSegment, Untaken> {
        self.reclaim(false);
        let mut segment = self.segments.take(len).inspect_err(|_| self.reclaim(true))?;
        segment.begin_message(len, self.generation, self.deferred.is_empty());
        Ok(segment)
    }

    fn reclaim(&mut self, thoroughly: bool) {
        let controls = self.subscribers.iter().chain(&self.former).map(|it| &*it.control);
        self.segments.reclaim(self.ring.released(), controls, thoroughly);
    }

    fn publish_segment(&mut self, segment: Segment) {
        let reference = SegmentReference::new(segment.offset, self.next_number);
        for Subscriber { control, mailed, .. } in
            self.subscribers.iter_mut().filter(|it| it.is_latest)
        {
            control.set_held(segment.slot, true);
            if control.swap_mail(Some(reference)).is_some() {
                control.set_held(*mailed, false);
            }
            *mailed = segment.slot;
        }
        self.ring.record_payload(REFERENCE_LEN).copy_from_slice(&reference.0.to_ne_bytes());
        self.ring.finish_record(Header::new(Kind::Reference, REFERENCE_LEN, 0, 0));
        self.segments.publish(self.ring.tail(), segment);
    }
}
