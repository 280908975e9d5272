//! A sender together with the log that it reads: the publisher's, or one of its own.

use std::net::SocketAddr;

use super::latest::{Feed, Tap};
use super::scanner::Batch;
use super::sender::{Reach, Reports, Sender};
use super::{LogReader, Network, PublisherConfig, Session};
use crate::seal::Doubt;
use crate::wire::Control;
use crate::{Position, TermId, Terms, Time};

/// After this many batches of a feed, the other destinations have their turn.
const FED_BATCHES_PER_TURN: usize = 8;

/// Runs `$body` with `$log` bound to the log that `$destination` sends.
macro_rules! on_own_log {
    ($destination:expr, $log:ident => $body:expr) => {
        match &mut $destination.feed {
            Some(feed) => {
                let $log = &*feed.log();
                $body
            }
            None => $body,
        }
    };
}

pub(super) struct Destination {
    pub doubt: Doubt,
    pub sender: Sender,
    pub feed: Option<Box<Feed>>,
    /// When it was last heard from, if it joined by itself and so expires.
    pub heard_at: Option<Time>,
    is_finishing: bool,
    has_more: bool,
}

impl Destination {
    pub fn new(
        mut config: PublisherConfig,
        address: SocketAddr,
        reach: Reach,
        epoch: u32,
        start: Position,
    ) -> Self {
        let feed = (reach == Reach::Latest).then(|| {
            config.session = feed_session(config.session, epoch);
            Box::new(Feed::new(config.session))
        });
        let start = if feed.is_some() { Position(0) } else { start };
        let sender = Sender::new(config, address, reach, epoch, start);
        Self {
            doubt: Doubt::default(),
            sender,
            feed,
            heard_at: None,
            is_finishing: false,
            has_more: false,
        }
    }

    pub fn handle_control(
        &mut self,
        frame: &Control<'_>,
        from: SocketAddr,
        log: &impl LogReader,
        reports: &mut Reports,
        now: Time,
    ) {
        self.heard_at = self.heard_at.map(|_| now);
        let events = reports.events.len();
        on_own_log!(self, log => self.sender.handle_control(frame, from, log, reports, now));
        if reports.events.len() > events {
            self.feed.iter_mut().for_each(|feed| feed.reset());
        }
    }

    #[inline]
    pub fn transmit(
        &mut self,
        log: &impl LogReader,
        tap: Option<&Tap>,
        network: &mut impl Network,
        batches: &mut Vec<Batch>,
        reports: &mut Reports,
        now: Time,
    ) -> bool {
        let Some(feed) = &mut self.feed else {
            return self.sender.transmit(log, network, batches, reports, now);
        };
        let mut sent_any = false;
        for _ in 0..FED_BATCHES_PER_TURN {
            if !self.sender.is_connected() {
                feed.reset();
            }
            let needed_from = self.sender.release(Position(0), false, feed.log(), reports, now);
            feed.release(needed_from);
            let has_written = tap.is_some_and(|tap| feed.fill(tap, self.sender.sent()));
            if self.is_finishing && feed.is_up_to_date(tap) {
                self.sender.finish(feed.log());
            }
            let has_sent = self.sender.transmit(feed.log(), network, batches, reports, now);
            (sent_any, self.has_more) = (sent_any || has_sent, has_written || has_sent);
            if !self.has_more {
                break;
            }
        }
        sent_any
    }

    #[inline]
    pub fn deadline(&self, now: Time) -> Time {
        if self.has_more { Time::ZERO } else { self.sender.deadline(now) }
    }

    /// A feed goes on until it has sent the newest message.
    pub fn finish(&mut self, log: &impl LogReader) {
        self.is_finishing = true;
        if self.feed.is_none() {
            self.sender.finish(log);
        }
    }

    pub fn is_finishing(&self) -> bool {
        self.is_finishing
    }

    pub fn abort(&mut self, log: &impl LogReader) {
        on_own_log!(self, log => self.sender.abort(log));
    }

    pub fn replace(&mut self, log: &impl LogReader, reports: &mut Reports) {
        on_own_log!(self, log => self.sender.replace(log, reports));
    }
}

/// Each feed has term ids far from those of every other, so their frames are never confused.
fn feed_session(session: Session, epoch: u32) -> Session {
    const GOLDEN_STEP: u32 = 0x9E37_79B9;
    let initial_id =
        TermId(session.terms.initial_id().0.wrapping_add(epoch.wrapping_mul(GOLDEN_STEP) as i32));
    Session {
        terms: Terms::new(initial_id, session.terms.term_len()).unwrap_or(session.terms),
        ..session
    }
}
