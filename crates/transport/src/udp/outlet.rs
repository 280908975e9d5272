//! The engine's half of a publication: it sends the log and hears the subscribers.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use bytes::Bytes;
use ndwire_protocol::wire::Control;
use ndwire_protocol::{Audience, LogReader, Network, Publisher, Run, SenderCounters, Time};

use super::pump::Pump;
use super::wire::Wire;
use crate::events::{Events, costs_messages};
use crate::ring;

/// After this many batches of an owned message, the other streams have their turn.
const PUMPED_BATCHES_PER_TURN: usize = 4;

/// What an outlet tells its writer without a lock.
#[derive(Default)]
pub(super) struct Notices {
    /// There are events to fetch, or the audience has changed.
    pub has_news: AtomicBool,
    /// [`Publisher::acknowledged`]. It is written after the news that explains it.
    pub acknowledged: AtomicU64,
    /// Changes whenever a subscriber acknowledges more.
    pub progress: AtomicU64,
}

pub(super) struct Outlet {
    pub publisher: Publisher,
    pub log: ring::Reader,
    pub pump: Option<Pump>,
    pub events: Events,
    pub socket_error: Option<io::Error>,
    notices: Arc<Notices>,
    audience: Audience,
    was_closed: bool,
    has_more: bool,
}

impl Outlet {
    pub fn new(publisher: Publisher, log: ring::Reader, notices: Arc<Notices>) -> Self {
        let (pump, events, socket_error, audience) = Default::default();
        Self {
            publisher,
            log,
            pump,
            events,
            socket_error,
            notices,
            audience,
            was_closed: false,
            has_more: false,
        }
    }

    pub fn handle_control(&mut self, frame: &Control<'_>, from: SocketAddr, now: Time) {
        if matches!(frame, Control::Status(status) if status.is_goodbye) {
            // The confirmation leaves before `settle`. A call that follows it must wait for this turn.
            self.notices.has_news.store(true, Ordering::Release);
        }
        self.log.refresh();
        self.publisher.set_queued_message_count(self.pump.as_ref().map_or(0, Pump::message_count));
        self.publisher.handle_control(frame, from, &self.log, now);
    }

    /// Sends what is due. Returns whether anything happened but heartbeats.
    #[inline]
    pub fn transmit(&mut self, wire: &mut Wire, now: Time, spent: &mut Vec<Bytes>) -> bool {
        let mut changed = false;
        for _ in 0..=PUMPED_BATCHES_PER_TURN {
            self.log.refresh();
            changed |= self.publisher.transmit(
                &self.log,
                &mut Sending { wire, error: &mut self.socket_error, now },
                now,
            );
            changed |= self.settle(spent);
            self.has_more = self.pump.is_some() && self.fill(spent);
            if !self.has_more {
                break;
            }
            changed = true;
        }
        changed
    }

    #[inline]
    pub fn deadline(&self, now: Time) -> Time {
        if self.has_more { Time::ZERO } else { self.publisher.deadline(now) }
    }

    /// Whether the log has grown since the last look.
    #[inline]
    pub fn finds_frames(&mut self) -> bool {
        let known = self.log.committed();
        self.log.refresh();
        self.log.committed() > known
    }

    /// Whether committed frames wait for a window or the socket.
    #[inline]
    pub fn is_held_up(&self) -> bool {
        self.publisher.is_held_up(&self.log)
    }

    fn fill(&mut self, spent: &mut Vec<Bytes>) -> bool {
        let (Some(pump), Some(limits)) = (&mut self.pump, self.audience.limits) else {
            return false;
        };
        let has_written = pump.fill(limits, self.publisher.sent(), spent);
        if pump.refusal.is_some() {
            self.notices.has_news.store(true, Ordering::Release);
        }
        has_written
    }

    /// Reports events before it counts anything as acknowledged, so that no flush takes a loss for
    /// success.
    #[inline]
    fn settle(&mut self, spent: &mut Vec<Bytes>) -> bool {
        let audience = self.publisher.audience();
        let mut has_news = std::mem::replace(&mut self.audience, audience) != audience;
        while let Some(event) = self.publisher.poll_event() {
            if let Some(pump) =
                self.pump.as_mut().filter(|_| costs_messages(&event) && audience.count == 0)
            {
                pump.discard(spent);
            }
            self.events.push(event);
            has_news = true;
        }
        let Notices { acknowledged, progress, .. } = &*self.notices;
        if has_news {
            self.notices.has_news.store(true, Ordering::Release);
        }
        let SenderCounters { acknowledged_bytes, late_acknowledgements, .. } =
            self.publisher.counters();
        let is_closed = self.publisher.is_closed();
        let changed = self.publisher.released() > self.log.released();
        self.log.release(self.publisher.released());
        changed
            | has_news
            | update(acknowledged, self.publisher.acknowledged().0)
            | update(progress, acknowledged_bytes.wrapping_add(late_acknowledgements))
            | (std::mem::replace(&mut self.was_closed, is_closed) != is_closed)
    }
}

#[inline]
fn update(notice: &AtomicU64, value: u64) -> bool {
    let differs = notice.load(Ordering::Relaxed) != value;
    if differs {
        notice.store(value, Ordering::Release);
    }
    differs
}

struct Sending<'a> {
    wire: &'a mut Wire,
    error: &'a mut Option<io::Error>,
    now: Time,
}

impl Network for Sending<'_> {
    #[inline]
    fn send_runs(&mut self, to: SocketAddr, runs: &[Run<'_>]) -> usize {
        let (route, mut sent) = (self.wire.route(to), 0);
        while sent < runs.len() {
            match self.wire.send_runs(to, &route, &runs[sent..], self.now) {
                Ok(count) => sent += count,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                // A firewall or a missing route is one more way to lose a datagram.
                Err(error) => (*self.error, sent) = (Some(error), sent + 1),
            }
        }
        sent
    }

    fn send_control(&mut self, to: SocketAddr, frame: Control<'_>) {
        if let Err(error) = self.wire.send_control(to, frame, self.now) {
            *self.error = Some(error);
        }
    }
}
