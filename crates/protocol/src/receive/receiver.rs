//! The state machine that receives one stream from any number of publishers.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use super::challenges::Challenges;
use super::ended::Ended;
use super::image::Image;
use super::{ReceiverConfig, ReceiverCounters, Shares, Sink};
use crate::seal::{Doubt, Mismatch};
use crate::wire::{Control, Packet, Reject, Setup, Status, StreamEnd};
use crate::{
    Address, Agenda, Event, EventKind, Fate, LossCause, PeerState, SessionId, Source, StreamId,
    Time,
};

/// What one publisher may put in a contended sink before the next has its turn.
const DRAIN_QUANTUM: usize = 64 << 10;
/// Far longer than a network holds a duplicate.
const REMEMBER_ENDED_FOR: Duration = Duration::from_secs(60);
const MAX_REMEMBERED: usize = 1 << 16;
const SETUP_REQUEST_INTERVAL: Duration = Duration::from_millis(1);
/// Joins start at the first pace, back off to the second, and go on at the third once connected.
const JOIN_INTERVALS: [Duration; 3] =
    [Duration::from_millis(1), Duration::from_millis(100), Duration::from_secs(1)];
const FIRST_GOODBYE_RETRY: Duration = Duration::from_millis(1);
const LONGEST_GOODBYE_RETRY: Duration = Duration::from_millis(20);

/// The publishers that have not yet confirmed this receiver's goodbye.
struct Leaving {
    goodbyes: BTreeMap<SessionId, (SocketAddr, Status)>,
    /// The messages that the others had sent, and that had not arrived.
    undelivered_count: u64,
    retry_at: Time,
    retry: Duration,
}

/// A publisher that listens, and has to be asked for its stream.
struct Join {
    address: SocketAddr,
    asked_at: Time,
    doubt: Doubt,
    retry: Duration,
}

/// Receives one stream, and gives each publisher's messages to a [`Sink`] in order and once.
///
/// Methods that take `send` call it for each control frame that has to go out.
pub struct Receiver<S: Sink> {
    config: ReceiverConfig,
    sink: S,
    images: Agenda<SessionId, Image<S::Partial>>,
    /// How many of them are counted as active.
    active: usize,
    ended: BTreeMap<SessionId, Ended>,
    /// The pending messages of images that are over. They precede those of the session's next image.
    orphan_counts: BTreeMap<SessionId, u64>,
    challenges: Option<Challenges>,
    /// The old and the new address of the publisher that last moved.
    migration: Option<(SocketAddr, SocketAddr)>,
    join: Option<Join>,
    leaving: Option<Leaving>,
    last_drained: SessionId,
    setup_request_at: Time,
    sweep_at: Time,
    counters: ReceiverCounters,
}

impl<S: Sink> Receiver<S> {
    /// A receiver with no publishers yet.
    pub fn new(config: ReceiverConfig, sink: S) -> Self {
        Self {
            config,
            sink,
            images: Agenda::default(),
            active: 0,
            ended: BTreeMap::new(),
            orphan_counts: BTreeMap::new(),
            challenges: config.challenge_seed.map(Challenges::new),
            migration: None,
            join: None,
            leaving: None,
            last_drained: SessionId(i32::MIN),
            setup_request_at: Time::ZERO,
            sweep_at: Time::ZERO,
            counters: ReceiverCounters::default(),
        }
    }

    /// Keeps asking the publisher that listens at `address` for the stream.
    pub fn join(&mut self, address: SocketAddr) {
        if self.leaving.is_none() {
            let (asked_at, doubt, retry) = Default::default();
            self.join = Some(Join { address, asked_at, doubt, retry });
        }
    }

    /// Takes a packet of this receiver's stream.
    #[inline]
    pub fn handle_packet(
        &mut self,
        packet: Packet<'_>,
        from: SocketAddr,
        now: Time,
        send: &mut impl FnMut(SocketAddr, Control<'_>),
    ) {
        let Some(image) = self.images.wake(packet.ids().1) else {
            return self.handle_stray(packet, from, now, send);
        };
        if let Packet::Control(frame) = &packet
            && let Some(former) = image.follow_publisher(frame, from)
        {
            self.migration = Some((former, from));
        }
        match packet {
            Packet::Data(data) => image.handle_data(data, now, &mut self.sink, &mut self.counters),
            Packet::Control(Control::Heartbeat(beat)) => image.handle_heartbeat(&beat, now),
            Packet::Control(Control::Setup(setup)) => image.handle_setup(&setup, now),
            Packet::Control(Control::Rttm(echo)) => image.handle_echo(&echo, now),
            Packet::Control(Control::Status(_) | Control::Nak(_) | Control::Reject(_)) => {}
        }
    }

    /// The old and the new address of a publisher that the last packet has shown to have moved.
    #[inline]
    pub fn poll_migration(&mut self) -> Option<(SocketAddr, SocketAddr)> {
        self.migration.take()
    }

    /// Where the publisher of `session` is now, if it is connected.
    pub fn find_publisher(&self, session: SessionId) -> Option<SocketAddr> {
        self.images.get(session).map(|image| image.reply_to)
    }

    /// Notes that the program is done with the oldest `message_count` pending messages of `session`.
    /// Returns whether [`poll_control`](Self::poll_control) now has work.
    pub fn acknowledge(&mut self, session: SessionId, mut message_count: u64) -> bool {
        if let Some(orphan_count) = self.orphan_counts.remove(&session) {
            if orphan_count > message_count {
                self.orphan_counts.insert(session, orphan_count - message_count);
            }
            message_count = message_count.saturating_sub(orphan_count);
        }
        message_count > 0
            && self.images.wake(session).is_some_and(|image| image.acknowledge(message_count))
    }

    /// Has the goodbye of [`leave`](Self::leave) say that the newest `message_count` messages of
    /// `session` were not read. Not for a receiver that acknowledges manually.
    pub fn mark_unread(&mut self, session: SessionId, message_count: u64) {
        self.images.wake(session).into_iter().for_each(|it| it.set_pending_count(message_count));
    }

    /// The messages in the sink that are not acknowledged or are marked unread, of all publishers so far.
    pub fn count_pending(&self) -> u64 {
        let of_images = self.images.iter().map(|(_, image)| image.pending_count());
        of_images.chain(self.orphan_counts.values().copied()).sum()
    }

    /// The messages that had not arrived at its goodbye, according to the publishers that confirmed it.
    pub fn count_undelivered(&self) -> u64 {
        self.leaving.as_ref().map_or(0, |leaving| leaving.undelivered_count)
    }

    /// The connected publishers that learn of pending messages. Stock Aeron does not.
    pub fn extended_sessions(&self) -> impl Iterator<Item = SessionId> {
        self.images.iter().filter(|(_, image)| image.is_extended()).map(|(session, _)| session)
    }

    /// Takes a hint that the key at `from` differs. It counts only while nobody is connected, and
    /// only from the publisher that is being asked.
    pub fn handle_hint(&mut self, mismatch: Mismatch, from: SocketAddr, now: Time) {
        if let Some(join) = self.join.as_mut().filter(|join| join.address == from)
            && self.images.is_empty()
            && self.sink.admits_session()
            && join.doubt.is_settled_by_hint(now)
        {
            let (address, stream) = (Address::Socket(from), self.config.stream);
            let peer = Source { address, stream, session: SessionId(0) };
            self.sink.event(Event { peer, kind: EventKind::Lost(LossCause::Key(mismatch)) });
        }
    }

    /// Delivers frames that waited for a repair or for room, taking the publishers in turn.
    /// Returns whether there were any.
    pub fn drain(&mut self) -> bool {
        let mut delivered = false;
        while let Some(session) = self.next_with_backlog() {
            let image = self.images.wake(session);
            if !image.is_some_and(|image| image.drain(&mut self.sink, DRAIN_QUANTUM)) {
                break;
            }
            (self.last_drained, delivered) = (session, true);
        }
        delivered
    }

    /// Runs the timers, and reports sessions that are over.
    pub fn poll_control(
        &mut self,
        now: Time,
        shares: Shares,
        send: &mut impl FnMut(SocketAddr, Control<'_>),
    ) {
        self.images.take_turns(now, |session, image, may_rest| {
            image.poll_control(now, shares, &mut self.counters, send);
            let Some(outcome) = image.outcome() else {
                return if may_rest { Fate::IdleUntil(image.idle_until()) } else { Fate::BUSY };
            };
            self.active -= usize::from(image.is_counted);
            // A `latest` receiver joins again, and is then told how many messages it skipped.
            let is_skip = self.config.is_latest && outcome == EventKind::Lost(LossCause::Evicted);
            self.sink.event(Event {
                peer: image.source,
                kind: if is_skip { EventKind::Left } else { outcome.clone() },
            });
            add_orphans(&mut self.orphan_counts, image);
            let ended = image.remains(outcome, now);
            ended.answer(image.reply_to, send);
            if self.ended.len() >= MAX_REMEMBERED {
                self.ended.pop_first();
            }
            self.ended.insert(session, ended);
            Fate::Over
        });
        if let Some(leaving) = self.leaving.as_mut().filter(|leaving| now >= leaving.retry_at) {
            leaving.goodbyes.values().for_each(|&(to, goodbye)| send(to, Control::Status(goodbye)));
            leaving.retry_at = now + leaving.retry;
            leaving.retry = (leaving.retry * 2).min(LONGEST_GOODBYE_RETRY);
        }
        if now >= self.join_deadline()
            && let Some(join) = &mut self.join
        {
            send(
                join.address,
                Control::Status(self.config.setup_request(StreamId(0), SessionId(0))),
            );
            (join.asked_at, join.retry) =
                (now, (join.retry * 2).clamp(JOIN_INTERVALS[0], JOIN_INTERVALS[1]));
        }
        if now >= self.sweep_at {
            self.ended.retain(|_, ended| now - ended.ended_at < REMEMBER_ENDED_FOR);
            self.challenges.iter_mut().for_each(Challenges::clear);
            self.sweep_at = now + REMEMBER_ENDED_FOR;
        }
    }

    /// When [`poll_control`](Self::poll_control) next has work, unless input comes first.
    pub fn deadline(&self) -> Time {
        let leaving = self.leaving.iter().filter(|leaving| !leaving.goodbyes.is_empty());
        let deadlines = self.images.awake().map(|(_, image)| image.deadline());
        deadlines
            .chain(leaving.map(|leaving| leaving.retry_at))
            .fold(self.join_deadline().min(self.images.next_alarm()), Time::min)
    }

    /// Stops receiving, and tells each publisher exactly how much reached the sink, and how many of
    /// those messages are pending.
    pub fn leave(&mut self) {
        self.images.iter().for_each(|(_, image)| add_orphans(&mut self.orphan_counts, image));
        let goodbyes = std::mem::take(&mut self.images)
            .iter()
            .map(|(session, image)| (session, (image.reply_to, image.status(true))))
            .collect();
        (self.join, self.active) = (None, 0);
        self.challenges = None;
        let (retry_at, retry) = (Time::ZERO, FIRST_GOODBYE_RETRY);
        self.leaving.get_or_insert(Leaving { goodbyes, undelivered_count: 0, retry_at, retry });
    }

    /// Whether every publisher has confirmed the goodbye.
    pub fn has_left(&self) -> bool {
        self.leaving.as_ref().is_some_and(|leaving| leaving.goodbyes.is_empty())
    }

    /// The number of connected publishers.
    pub fn publishers(&self) -> usize {
        self.images.len()
    }

    /// How many of them have lately sent data.
    #[inline]
    pub fn active_publishers(&mut self, now: Time) -> usize {
        self.images.for_each_due(now, |image| {
            self.active -= usize::from(image.is_counted);
            image.is_counted = image.is_active(now);
            self.active += usize::from(image.is_counted);
        });
        self.active
    }

    /// For each message that is arriving: the bytes so far, and its length if that is known.
    pub fn progress(&self) -> impl Iterator<Item = (usize, Option<usize>)> {
        self.images.iter().filter_map(|(_, image)| image.progress())
    }

    /// How far the stream of each publisher has got.
    pub fn peers(&self) -> impl Iterator<Item = PeerState> {
        self.images.iter().map(|(_, image)| image.state())
    }

    /// The sink.
    pub fn sink(&mut self) -> &mut S {
        &mut self.sink
    }

    /// What has been seen so far.
    pub fn counters(&self) -> ReceiverCounters {
        self.counters
    }

    #[inline]
    fn join_deadline(&self) -> Time {
        let wait =
            |join: &Join| if self.images.is_empty() { join.retry } else { JOIN_INTERVALS[2] };
        self.join.as_ref().map_or(Time::NEVER, |join| join.asked_at + wait(join))
    }

    #[inline]
    fn next_with_backlog(&mut self) -> Option<SessionId> {
        if !self.config.is_reliable {
            self.images.for_each_due(Time::ZERO, |image| image.skip_gaps(&mut self.counters));
        }
        let waiting = self.images.awake().filter(|(_, image)| image.has_backlog());
        waiting.map(|(session, _)| session).min_by_key(|&it| (it <= self.last_drained, it))
    }

    /// Takes a packet of a session that has no image.
    fn handle_stray(
        &mut self,
        packet: Packet<'_>,
        from: SocketAddr,
        now: Time,
        send: &mut impl FnMut(SocketAddr, Control<'_>),
    ) {
        let session = packet.ids().1;
        let (setup, end) = match packet {
            Packet::Control(Control::Setup(setup)) => (Some(setup), None),
            Packet::Control(Control::Heartbeat(heartbeat)) => (None, heartbeat.end),
            Packet::Control(Control::Rttm(echo)) => {
                let verified = self.challenges.as_mut().and_then(|it| it.verify(&echo, from));
                return verified.iter().for_each(|setup| self.admit(setup, from, true, now, send));
            }
            Packet::Control(_) => return,
            Packet::Data(_) => (None, None),
        };
        self.counters.strays += u64::from(setup.is_none());
        if let Some(ended) = self.ended.get(&session).filter(|ended| ended.bars(setup.as_ref())) {
            // A heartbeat that goes on after the end may belong to a later epoch.
            let may_be_new = setup.is_none() && end.is_none() && ended.epoch.is_some();
            // A SETUP confirms a goodbye, so answering it with one would never end.
            let is_confirmation = setup.is_some() && ended.outcome == EventKind::Left;
            if end != Some(StreamEnd::Revoked)
                && matches!(packet, Packet::Control(_))
                && !is_confirmation
            {
                ended.answer(from, send);
            }
            if !may_be_new || self.leaving.is_some() || ended.outcome != EventKind::Left {
                return;
            }
        }
        if let Some(leaving) = &mut self.leaving {
            // A SETUP that comes before the first goodbye has left confirms nothing.
            let is_confirmed = (setup.is_some() && leaving.retry_at > Time::ZERO) || end.is_some();
            let confirmed = is_confirmed.then(|| leaving.goodbyes.remove(&session)).flatten();
            let Some((to, goodbye)) = confirmed else { return };
            if let Some(departure) = setup.and_then(|setup| setup.extension?.departure)
                && departure.receiver_id == self.config.id
            {
                leaving.undelivered_count =
                    leaving.undelivered_count.saturating_add(departure.undelivered_count);
            }
            // A publisher that announces its end may still be waiting for the goodbye.
            if end == Some(StreamEnd::Finished) {
                send(to, Control::Status(goodbye));
            }
        } else if let Some(setup) = setup.filter(|setup| self.is_right_kind(setup)) {
            self.admit(&setup, from, false, now, send);
        } else if end.is_none() && (setup.is_some() || now >= self.setup_request_at) {
            self.setup_request_at = now + SETUP_REQUEST_INTERVAL;
            send(from, Control::Status(self.config.setup_request(self.config.stream, session)));
        }
    }

    /// An ndwire publisher makes a stream to suit a `latest` receiver, unless it is for a group.
    fn is_right_kind(&self, setup: &Setup) -> bool {
        setup.is_group
            || setup.extension.is_none_or(|block| block.is_latest == self.config.is_latest)
    }

    /// Opens an image, but not below what an earlier image of the session delivered.
    fn admit(
        &mut self,
        setup: &Setup,
        from: SocketAddr,
        is_verified: bool,
        now: Time,
        send: &mut impl FnMut(SocketAddr, Control<'_>),
    ) {
        let near = setup.extension.map(|block| block.oldest).unwrap_or_default();
        let Some(start) = setup.terms.position(setup.term_id, setup.term_offset, near) else {
            self.counters.malformed += 1;
            return;
        };
        let Setup { stream, session, .. } = *setup;
        if self.images.len() >= self.config.max_sessions {
            self.counters.refused_sessions += 1;
            // Short, so that a forged SETUP gets no more bytes back than it took.
            let (receiver_id, reason) = (self.config.id, b"too many senders");
            return send(from, Control::Reject(Reject { stream, session, receiver_id, reason }));
        }
        if let Some(challenges) = self.challenges.as_mut().filter(|_| !is_verified) {
            return send(from, Control::Rttm(challenges.start(*setup, from, now)));
        }
        let is_stale = |ended: &Ended| ended.terms == setup.terms && start < ended.delivered;
        if !self.ended.get(&session).is_some_and(is_stale) && self.sink.admits_session() {
            let next_number = self.ended.remove(&session).and_then(|ended| ended.next_number);
            let image = Image::new(self.config, setup, from, start, next_number, now);
            self.sink.event(Event { peer: image.source, kind: EventKind::Arrived });
            self.images.insert(session, image);
        }
    }
}

fn add_orphans<P>(orphan_counts: &mut BTreeMap<SessionId, u64>, image: &Image<P>) {
    if let pending_count @ 1.. = image.pending_count() {
        *orphan_counts.entry(image.source.session).or_default() += pending_count;
    }
}
