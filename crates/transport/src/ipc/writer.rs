//! A publication through shared memory.

use std::sync::Arc;

use bytes::Bytes;
use ndwire_protocol::{Audience, StreamId};

use super::LentSegment;
use super::door::News;
use super::probe::Peers;
use super::publisher::{Change, Publisher};
use super::pump::Pump;
use crate::events::Events;
use crate::link::{MAX_OWNED_MESSAGES, Untaken, Writes};
use crate::publication::Lane;
use crate::stats::Probe;
use crate::sync::lock;
use crate::sys::Thread;
use crate::wait::{Marks, Pacer, Pause, Stop, Wait};
use crate::{Endpoint, OpenError, Options, clock};

const ANY_LEN: usize = isize::MAX as usize;
/// A longer owned message is left to the pump, whose start costs little beside the copy.
const LONGEST_COPIED_AT_ONCE: usize = 8 << 20;

pub(crate) struct Writer {
    /// `None` while the pump has it, and until what the pump has to tell is fetched.
    publisher: Option<Box<Publisher>>,
    pump: Arc<Pump>,
    pump_thread: Option<Thread>,
    news: Arc<News<Change>>,
    peers: Arc<Peers>,
    audience: Audience,
    /// The length of the message that is being written in pieces, and how much of it has been.
    streaming: (usize, usize),
    pacer: Pacer,
    /// The subscribers' progress as of the last pause.
    seen: u64,
}

impl Writer {
    pub fn open(name: &str, stream: StreamId, options: &Options) -> Result<Self, OpenError> {
        let peers = Peers::new(stream);
        let publisher = Box::new(Publisher::open(name, stream, options, peers.clone())?);
        let (news, pump, pacer) = (publisher.news.clone(), Pump::new()?, Pacer::new(options));
        Ok(Self {
            publisher: Some(publisher),
            pump,
            pump_thread: None,
            news,
            peers,
            audience: Audience::default(),
            streaming: (0, 0),
            pacer,
            seen: 0,
        })
    }

    #[inline]
    fn publisher(&mut self) -> Result<&mut Publisher, Untaken> {
        self.publisher.as_deref_mut().ok_or(Untaken::Full)
    }

    /// See [`Lane`].
    pub fn lend_lane(&mut self) -> Option<Lane> {
        self.publisher.as_mut()?.lend_lane()
    }

    pub fn catch_up(&mut self, lane: &Lane, count: u32) {
        self.claimant().catch_up(lane, count);
    }

    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.news.is_fresh()
    }

    #[inline(always)]
    pub fn wake_subscribers(&self) {
        self.publisher.iter().for_each(|publisher| publisher.wake_subscribers());
    }

    #[inline]
    fn claimant(&mut self) -> &mut Publisher {
        self.publisher.as_mut().expect("it made the claim")
    }

    /// See [`Publisher::lend`].
    pub fn lend(&mut self, len: usize) -> Result<Option<LentSegment>, Untaken> {
        self.publisher()?.lend(len)
    }

    /// See [`Publisher::publish_lent`].
    pub fn publish_lent(&mut self, lent: &mut LentSegment) -> Result<bool, Untaken> {
        self.publisher()?.publish_lent(lent)
    }

    /// See [`Publisher::set_in_loan_call`].
    pub fn set_in_loan_call(&mut self, is_in_loan_call: bool) {
        self.publisher.iter_mut().for_each(|it| it.set_in_loan_call(is_in_loan_call));
    }

    pub fn mark_loan_copied(&mut self, lent: &LentSegment) {
        self.publisher.iter_mut().for_each(|publisher| publisher.mark_loan_copied(lent));
    }

    #[cold]
    fn read_board(&mut self, events: &mut Events) {
        let mut board = lock(&self.pump.board);
        board.events.move_to(events);
        self.audience = board.audience;
        self.publisher = board.publisher.take();
    }
}

impl Writes for Writer {
    #[inline]
    fn max_offer_len(&self) -> usize {
        ANY_LEN
    }

    #[inline]
    fn max_in_place_len(&self) -> usize {
        ANY_LEN
    }

    #[inline]
    fn max_append_len(&self) -> usize {
        ANY_LEN
    }

    #[inline]
    fn update(&mut self, events: &mut Events) -> Audience {
        if self.publisher.is_none() {
            self.read_board(events);
        }
        match &mut self.publisher {
            Some(publisher) => publisher.update(events),
            None => self.audience,
        }
    }

    #[inline]
    fn append(&mut self, parts: &[&[u8]], len: usize) -> Result<(), Untaken> {
        self.publisher()?.append(parts, len)
    }

    #[inline]
    fn claim(&mut self, len: usize) -> Result<(), Untaken> {
        self.publisher()?.claim_for_user(len)
    }

    #[inline]
    fn claimed(&mut self, len: usize) -> &mut [u8] {
        self.claimant().claimed(len)
    }

    #[inline]
    fn commit_claim(&mut self, len: usize) {
        self.claimant().commit_claim(len);
    }

    fn begin(&mut self, len: usize) -> Result<(), Untaken> {
        self.streaming = (len, 0);
        self.publisher()?.claim(len)
    }

    #[inline]
    fn write(&mut self, bytes: &[u8]) -> usize {
        let (len, written) = self.streaming;
        self.claimed(len)[written..][..bytes.len()].copy_from_slice(bytes);
        self.streaming.1 += bytes.len();
        bytes.len()
    }

    fn is_log_full(&mut self) -> bool {
        false
    }

    fn finish(&mut self) {
        self.commit_claim(self.streaming.0);
    }

    /// The next claim takes its room over.
    fn cancel(&mut self) {}

    fn hand_over(&mut self, parts: &[Bytes], len: usize) -> Result<(), Untaken> {
        let is_quick = len <= LONGEST_COPIED_AT_ONCE;
        if let Some(publisher) =
            self.publisher.as_mut().filter(|it| is_quick && it.audience().limits.is_some())
        {
            match publisher.append(parts, len) {
                Err(Untaken::Full) => {}
                outcome => return outcome,
            }
        }
        let mut board = lock(&self.pump.board);
        if board.messages.len() >= MAX_OWNED_MESSAGES {
            return Err(Untaken::Full);
        }
        board.messages.push_back((parts.to_vec(), len));
        if let Some(publisher) = self.publisher.take().or_else(|| board.publisher.take()) {
            (board.audience, board.progress) = (publisher.audience(), publisher.progress());
            drop(board);
            match self.pump.start(publisher) {
                Ok(thread) => self.pump_thread = Some(thread),
                // Without a thread, the message is written now or is not taken.
                Err(publisher) => {
                    lock(&self.pump.board).messages.clear();
                    let publisher = self.publisher.insert(publisher);
                    publisher.audience().limits.ok_or(Untaken::Full)?;
                    return publisher.append(parts, len);
                }
            }
        }
        Ok(())
    }

    fn is_pumping(&mut self) -> bool {
        self.publisher.is_none() && !lock(&self.pump.board).messages.is_empty()
    }

    fn is_flushed(&mut self) -> bool {
        self.publisher.as_mut().is_some_and(|publisher| publisher.is_flushed())
    }

    fn request_acknowledgement(&mut self) {}

    /// Subscribers keep the memory, and read on after the publisher has gone.
    fn end(&mut self) {}

    fn mark_cut_short(&mut self) {
        lock(&self.pump.board).is_cut_short = true;
    }

    fn has_ended(&self) -> bool {
        true
    }

    fn poll(&mut self) {}

    fn pause(&mut self, wait: &mut Wait) -> Result<(), Stop> {
        let progress = self.progress();
        let seen = std::mem::replace(&mut self.seen, progress);
        match (self.pacer.pause(wait, Marks { progress, activity: 0 })?, &self.publisher) {
            (Pause::Spin, _) => std::hint::spin_loop(),
            (Pause::Yield, _) => self.pacer.yield_core(),
            (Pause::SleepUntil(until), Some(publisher)) => {
                publisher.sleep(seen, until - clock::now())
            }
            (Pause::SleepUntil(until), None) => {
                self.pump.bell.sleep(&[], (until - clock::now()).min(super::WAKE_CHECK_INTERVAL))
            }
        }
        self.pacer.woke(wait);
        Ok(())
    }

    fn check_interrupt(&mut self) -> Result<(), Stop> {
        self.pacer.check_interrupt(clock::now())
    }

    fn socket_error(&self) -> Option<String> {
        None
    }

    fn progress(&self) -> u64 {
        self.publisher.as_ref().map_or_else(|| lock(&self.pump.board).progress, |it| it.progress())
    }

    fn probe(&self) -> Probe {
        self.peers.probe()
    }

    fn endpoint(&self) -> Option<&Endpoint> {
        None
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        lock(&self.pump.board).must_stop = true;
        self.news.bell.ring();
        self.pump_thread.take().into_iter().for_each(Thread::join);
        let mut board = lock(&self.pump.board);
        if let Some(mut publisher) = self.publisher.take().or(board.publisher.take()) {
            publisher.end(board.ending());
        }
    }
}
