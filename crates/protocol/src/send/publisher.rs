//! The state machine that sends one log to any number of destinations.

use std::net::SocketAddr;

use super::destination::Destination;
use super::latest::Tap;
use super::peers::leading;
use super::scanner::Batch;
use super::sender::{Reach, Reports};
use super::{Audience, LogReader, Network, PeerLimits, PublisherConfig, SenderCounters};
use crate::seal::Mismatch;
use crate::wire::{Control, Status};
use crate::{Event, EventKind, LossCause, PeerState, Position, Time};

/// Sends one log to its subscribers, each of which has a send position of its own unless they
/// share a multicast address.
///
/// After any input, call [`transmit`](Self::transmit), and then free the log up to
/// [`released`](Self::released).
pub struct Publisher {
    config: PublisherConfig,
    destinations: Vec<Destination>,
    tap: Option<Tap>,
    epoch: u32,
    /// How many destinations have ever been added by hand.
    added: usize,
    is_ending: bool,
    released: Position,
    acknowledged: Position,
    audience: Audience,
    reports: Reports,
    batches: Vec<Batch>,
}

impl Publisher {
    /// A publisher with no destination yet.
    pub fn new(config: PublisherConfig) -> Self {
        Self {
            config,
            destinations: Vec::new(),
            tap: None,
            epoch: 0,
            added: 0,
            is_ending: false,
            released: Position(0),
            acknowledged: Position(0),
            audience: Audience::default(),
            reports: Reports::default(),
            batches: Vec::with_capacity(16),
        }
    }

    /// Sends to `address` from now on. False if it already does.
    pub fn add_destination(&mut self, address: SocketAddr, log: &impl LogReader) -> bool {
        let is_new = self.open_index_of(address).is_none();
        if is_new {
            let destination = self.new_destination(
                address,
                if address.ip().is_multicast() { Reach::Group } else { Reach::One },
                log,
            );
            self.destinations.push(destination);
            self.added += 1;
        }
        is_new
    }

    /// Ends the stream to `address` after what the log holds now. False if there is none.
    pub fn remove_destination(&mut self, address: SocketAddr, log: &impl LogReader) -> bool {
        self.open_index_of(address).map(|index| self.destinations[index].finish(log)).is_some()
    }

    /// Goes on at `to` with the stream to a subscriber that has moved there from `from`. False if
    /// there is none.
    pub fn move_destination(&mut self, from: SocketAddr, to: SocketAddr) -> bool {
        let index = self.open_index_of(from).filter(|_| self.open_index_of(to).is_none());
        index.map(|index| self.destinations[index].sender.destination = to).is_some()
    }

    /// Says how many messages wait for room in the log, for the count of those that a subscriber
    /// has not taken.
    pub fn set_queued_message_count(&mut self, message_count: u64) {
        self.reports.queued_message_count = message_count;
    }

    /// Takes a frame from a receiver. A status message of another session counts as a join.
    pub fn handle_control(
        &mut self,
        frame: &Control<'_>,
        from: SocketAddr,
        log: &impl LogReader,
        now: Time,
    ) {
        let session = self.config.session;
        if frame.ids() != (session.stream, session.id) {
            if let Control::Status(status) = frame {
                self.handle_join(status, from, log, now);
            }
            return;
        }
        let status = if let Control::Status(status) = frame { Some(status) } else { None };
        let index = self.index_for(from).or_else(|| self.follow_or_admit(status?, from, log, now));
        let Some(index) = index else { return };
        status.into_iter().for_each(|status| self.suit(index, status, log));
        self.destinations[index].handle_control(frame, from, log, &mut self.reports, now);
    }

    /// Takes a hint that the key at `from` differs. It counts only while nobody is connected, and
    /// only from an address that the user has named.
    pub fn handle_hint(&mut self, mismatch: Mismatch, from: SocketAddr, now: Time) {
        let Some(index) = self.open_index_of(from).filter(|_| !self.is_running()) else { return };
        let Destination { sender, doubt, heard_at, .. } = &mut self.destinations[index];
        if heard_at.is_none() && doubt.is_settled_by_hint(now) {
            sender.report(from, EventKind::Lost(LossCause::Key(mismatch)), &mut self.reports);
        }
    }

    /// Sends all that is due, and returns whether any data was.
    #[inline]
    pub fn transmit(
        &mut self,
        log: &impl LogReader,
        network: &mut impl Network,
        now: Time,
    ) -> bool {
        self.read_tap(log);
        let mut sent_any = false;
        for destination in &mut self.destinations {
            sent_any |= destination.transmit(
                log,
                self.tap.as_ref(),
                network,
                &mut self.batches,
                &mut self.reports,
                now,
            );
        }
        self.settle(log, now);
        sent_any
    }

    /// The next change among the subscribers.
    #[inline]
    pub fn poll_event(&mut self) -> Option<Event> {
        self.reports.events.pop_front()
    }

    /// When [`transmit`](Self::transmit) next has work, unless input comes first.
    #[inline]
    pub fn deadline(&self, now: Time) -> Time {
        self.destinations.iter().map(|it| it.deadline(now)).min().unwrap_or(Time::NEVER)
    }

    /// Asks now for the acknowledgements that would otherwise come later.
    pub fn request_acknowledgement(&mut self) {
        self.destinations.iter_mut().for_each(|it| it.sender.request_acknowledgement());
    }

    /// Ends the stream once the subscribers have everything that the log holds now.
    pub fn finish(&mut self, log: &impl LogReader) {
        self.is_ending = true;
        self.destinations.iter_mut().for_each(|destination| destination.finish(log));
    }

    /// Ends the stream at once. A subscriber that lacks part of it reports the loss.
    pub fn abort(&mut self, log: &impl LogReader) {
        self.is_ending = true;
        self.destinations.iter_mut().for_each(|destination| destination.abort(log));
    }

    /// Like [`abort`](Self::abort), when there was more to send than the log holds. Every
    /// subscriber reports the loss.
    pub fn cut_short(&mut self, log: &impl LogReader) {
        self.abort(log);
        self.destinations.iter_mut().for_each(|destination| destination.sender.claim_more());
    }

    /// Whether the stream has ended and nothing more will be sent.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.is_ending && self.destinations.is_empty()
    }

    /// The subscribers.
    #[inline]
    pub fn audience(&self) -> Audience {
        self.audience
    }

    /// The log is not needed below this.
    #[inline]
    pub fn released(&self) -> Position {
        self.released
    }

    /// Every subscriber that it waits for has acknowledged the log up to here, or its loss was
    /// reported.
    #[inline]
    pub fn acknowledged(&self) -> Position {
        self.acknowledged
    }

    /// How far the fastest destination has got.
    pub fn sent(&self) -> Position {
        self.sharing()
            .map(|it| it.sender.sent())
            .fold(self.acknowledged.max(self.released), Position::max)
    }

    /// Whether frames wait for a window or for the socket.
    #[inline]
    pub fn is_held_up(&self, log: &impl LogReader) -> bool {
        self.sharing().any(|it| it.sender.sent() < log.committed())
    }

    /// Whether a NAK may be on its way.
    pub fn is_in_flight(&self) -> bool {
        self.destinations.iter().any(|it| it.sender.is_in_flight())
    }

    /// What has been done so far.
    #[inline]
    pub fn counters(&self) -> SenderCounters {
        self.reports.counters
    }

    /// How far each subscriber has got.
    pub fn peers(&self, log: &impl LogReader) -> impl Iterator<Item = PeerState> {
        let committed = log.committed();
        self.destinations.iter().flat_map(move |Destination { sender, feed, .. }| {
            sender.peer_states(if feed.is_some() { sender.sent() } else { committed })
        })
    }

    /// The connected destinations that read the publisher's own log.
    #[inline]
    fn sharing(&self) -> impl Iterator<Item = &Destination> {
        self.destinations.iter().filter(|it| it.feed.is_none() && it.sender.is_connected())
    }

    #[inline]
    fn is_running(&self) -> bool {
        self.destinations.iter().any(|it| it.sender.is_connected())
    }

    fn open_index_of(&self, address: SocketAddr) -> Option<usize> {
        self.destinations
            .iter()
            .position(|it| it.sender.destination == address && !it.is_finishing())
    }

    /// The members of a group, and a host with several addresses, answer from other ones.
    fn index_for(&self, from: SocketAddr) -> Option<usize> {
        let find =
            |matches: &dyn Fn(&Destination) -> bool| self.destinations.iter().position(matches);
        find(&|it| it.sender.destination == from)
            .or_else(|| find(&|it| it.sender.reach == Reach::Group))
            .or_else(|| find(&|_| self.added == 1 && !self.config.takes_joins))
    }

    /// What was written while nobody listened waits for the first subscriber.
    fn new_destination(
        &mut self,
        address: SocketAddr,
        reach: Reach,
        log: &impl LogReader,
    ) -> Destination {
        self.epoch = self.epoch.wrapping_add(1);
        let start = if self.is_running() { log.committed() } else { self.released };
        Destination::new(self.config, address, reach, self.epoch, start)
    }

    /// An ndwire subscriber that joined by itself keeps its stream when its address changes. A stock
    /// one may use one id on several sockets at once.
    fn follow_or_admit(
        &mut self,
        status: &Status,
        from: SocketAddr,
        log: &impl LogReader,
        now: Time,
    ) -> Option<usize> {
        let has_moved = |it: &Destination| {
            it.heard_at.is_some() && it.sender.peers.index_of(status.receiver_id).is_some()
        };
        if let Some(index) = status.extension.and(self.destinations.iter().position(has_moved)) {
            self.destinations[index].sender.destination = from;
            return Some(index);
        }
        if !self.config.takes_joins || self.is_ending {
            return None;
        }
        if self.destinations.len() >= self.config.max_subscribers {
            self.reports.counters.refused_subscribers += 1;
            return None;
        }
        let mut destination = self.new_destination(
            from,
            if status.is_latest() { Reach::Latest } else { Reach::One },
            log,
        );
        destination.heard_at = Some(now);
        self.destinations.push(destination);
        Some(self.destinations.len() - 1)
    }

    fn handle_join(&mut self, status: &Status, from: SocketAddr, log: &impl LogReader, now: Time) {
        let wanted = status.extension.map(|block| block.stream);
        if !self.config.takes_joins
            || status.is_goodbye
            || wanted.is_some_and(|it| it != self.config.session.stream)
        {
            return;
        }
        let Some(index) =
            self.index_for(from).or_else(|| self.follow_or_admit(status, from, log, now))
        else {
            return;
        };
        let destination = &mut self.destinations[index];
        destination.heard_at = destination.heard_at.map(|_| now);
        // A stock receiver may want another stream. If it wants this one, a heartbeat makes it ask.
        if wanted.is_some() && destination.sender.peers.index_of(status.receiver_id).is_none() {
            let request = Status { wants_setup: true, ..*status };
            self.suit(index, &request, log);
            self.destinations[index].handle_control(
                &Control::Status(request),
                from,
                log,
                &mut self.reports,
                now,
            );
        }
    }

    /// Starts anew if the receiver at a destination asks for the other kind of stream.
    fn suit(&mut self, index: usize, status: &Status, log: &impl LogReader) {
        let (former, wanted) = (
            &mut self.destinations[index],
            if status.is_latest() { Reach::Latest } else { Reach::One },
        );
        let is_asking = status.wants_setup || status.extension.is_none();
        if is_asking
            && ![wanted, Reach::Group].contains(&former.sender.reach)
            && !former.is_finishing()
        {
            let (address, heard_at) = (former.sender.destination, former.heard_at);
            let was_connected = former.sender.is_connected();
            former.replace(log, &mut self.reports);
            if was_connected && !self.is_running() {
                self.released = log.committed();
            }
            self.destinations[index] = self.new_destination(address, wanted, log);
            self.destinations[index].heard_at = heard_at;
        }
    }

    #[inline]
    fn read_tap(&mut self, log: &impl LogReader) {
        let is_fed = |it: &Destination| it.feed.is_some() && it.sender.is_connected();
        if !self.destinations.iter().any(is_fed) {
            self.tap = None;
            return;
        }
        let start = if self.sharing().next().is_some() { log.committed() } else { self.released };
        let tap =
            self.tap.get_or_insert_with(|| Tap::new(start, self.config.session.terms.term_len()));
        if let Some(first) = tap.read(log) {
            let feeds = self.destinations.iter_mut().filter(|it| is_fed(it) && !it.is_finishing());
            feeds.filter_map(|it| it.feed.as_mut()).for_each(|feed| feed.count_from(first));
        }
    }

    /// Works out how much of the log is still needed, and drops destinations that are done.
    #[inline]
    fn settle(&mut self, log: &impl LogReader, now: Time) {
        let lead = leading(self.sharing().flat_map(|it| &it.sender.peers.connected), |peer| {
            peer.acknowledged
        });
        let lead = lead.or(self.tap.as_ref().map(|_| log.committed()));
        let floor = Position(
            lead.map_or(0, |lead| lead.0.saturating_sub(self.config.session.log_len as u64 / 4)),
        );
        if lead.is_none() {
            self.forget_what_was_lost();
        }
        let shared = self.destinations.iter_mut().filter(|it| it.feed.is_none());
        let needs =
            shared.map(|it| it.sender.release(floor, lead.is_some(), log, &mut self.reports, now));

        let needed_from = needs.min().or(lead);
        self.released = self.released.max(needed_from.unwrap_or_default());
        let arrived = self.released.max(lead.unwrap_or_default());
        let peers = self.sharing().flat_map(|it| &it.sender.peers.connected);
        let taken = leading(peers, |peer| peer.taken);
        self.acknowledged = self.acknowledged.max(taken.unwrap_or(arrived));

        let timeout = self.config.peer_timeout;
        self.destinations.retain(|it| {
            let has_expired =
                it.heard_at.is_some_and(|at| now - at > timeout) && !it.sender.is_connected();
            !has_expired && !it.sender.is_closed()
        });
        self.audience = self.count_audience(now);
    }

    /// What the last subscriber was given up on goes to nobody: it might come back and have it.
    fn forget_what_was_lost(&mut self) {
        let shared = self.destinations.iter().filter(|it| it.feed.is_none());
        let end = shared.map(|it| it.sender.oldest()).fold(self.released, Position::max);
        self.destinations
            .iter_mut()
            .filter(|it| it.feed.is_none())
            .for_each(|it| it.sender.skip_to(end));
    }

    #[inline]
    fn count_audience(&self, now: Time) -> Audience {
        let (mut count, mut tracked, mut limits) = (0, 0, None::<PeerLimits>);
        for peers in
            self.destinations.iter().filter(|it| !it.is_finishing()).map(|it| &it.sender.peers)
        {
            count += peers.connected.len();
            tracked += peers.connected.iter().filter(|peer| peer.is_tracked).count();
            limits = peers.limits(now).chain(limits).reduce(PeerLimits::and);
        }
        Audience {
            count,
            limits: limits.filter(|_| count > 0 && tracked >= self.config.min_group_size),
        }
    }
}
