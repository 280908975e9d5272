//! The state machine that sends one log to one destination.

mod input;
mod output;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use super::congestion::Congestion;
use super::peers::Peers;
use super::repairs::Repairs;
use super::{LogReader, PublisherConfig, SenderCounters};
use crate::wire::{Departure, FRAME_ALIGNMENT, Rttm, StreamEnd};
use crate::{Address, Event, EventKind, LossCause, PeerState, Position, Source, Time};

/// How long after the end of a burst a heartbeat shows the receiver whether it lacks the tail.
const FIRST_PROBE: Duration = Duration::from_micros(100);
const FIRST_SETUP_RETRY: Duration = Duration::from_millis(1);
/// SETUPs and probes back off to this, the pace of an idle stream.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(100);

/// What the senders of one publisher report together.
#[derive(Debug, Default)]
pub(super) struct Reports {
    pub events: VecDeque<Event>,
    pub counters: SenderCounters,
    /// The messages that wait for room in the log. A receiver that leaves has not taken those either.
    pub queued_message_count: u64,
}

/// Who is at a destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reach {
    /// One receiver, which gets every message.
    One,
    /// One `latest` receiver, which has a log of its own.
    Latest,
    /// A multicast group.
    Group,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Open,
    /// Nothing past this position is sent. The end is announced when it is acknowledged.
    Finishing(Position),
    /// One last heartbeat is owed.
    Ending(Position, StreamEnd),
    Closed,
}

/// Sends a log to one destination, and keeps each frame until it is acknowledged.
///
/// When its last receiver is lost, what that had not acknowledged is dropped and reported. It is
/// never sent to the next receiver, which might be the same one and have it already.
#[derive(Debug)]
pub(super) struct Sender {
    config: PublisherConfig,
    pub destination: SocketAddr,
    pub reach: Reach,
    epoch: u32,
    phase: Phase,
    pub peers: Peers,
    /// Whether the publisher has receivers, here or elsewhere, so that the log moves on.
    is_running: bool,
    /// A receiver repeats its refusal, which is reported once.
    refused_by: Option<u64>,
    /// The log is not needed below this.
    oldest: Position,
    sent: Position,
    sent_whole_messages: bool,
    /// The end of the last DATA frame that was sent. Padding after it needs no acknowledgement.
    data_end: Position,
    repairs: Repairs,
    /// `None` with a stock receiver, which reports too rarely to clock it.
    congestion: Option<Congestion>,
    /// A probe lets one datagram past the congestion window, so that a miscount cannot stall it.
    has_probe_credit: bool,
    /// Somebody waits for all of the log to be acknowledged, so probes get no respite.
    is_awaited: bool,
    /// When to go on with data that the pacer or the socket held back.
    resume_at: Time,
    /// When the next SETUP or heartbeat goes out, and the wait that led up to it.
    keepalive_at: Time,
    keepalive_interval: Duration,
    /// When the receivers' timeouts are next looked at.
    inspect_at: Time,
    setup_owed: bool,
    /// Owed SETUPs are spaced out, since each can make every receiver of a group answer.
    setup_allowed_at: Time,
    echo_owed: Option<Rttm>,
    /// The answer to the last goodbye, which SETUPs carry.
    departure: Option<Departure>,
    /// See [`SetupExtension::dropped_mtu`](crate::wire::SetupExtension::dropped_mtu).
    dropped_mtu: Option<u16>,
}

impl Sender {
    pub fn new(
        config: PublisherConfig,
        destination: SocketAddr,
        reach: Reach,
        epoch: u32,
        start: Position,
    ) -> Self {
        Self {
            config,
            destination,
            reach,
            epoch,
            phase: Phase::Open,
            peers: Peers::default(),
            is_running: false,
            refused_by: None,
            oldest: start,
            sent: start,
            sent_whole_messages: true,
            data_end: start,
            repairs: Repairs::default(),
            congestion: None,
            has_probe_credit: false,
            is_awaited: false,
            resume_at: Time::NEVER,
            keepalive_at: Time::ZERO,
            keepalive_interval: FIRST_SETUP_RETRY,
            inspect_at: Time::ZERO,
            setup_owed: false,
            setup_allowed_at: Time::ZERO,
            echo_owed: None,
            departure: None,
            dropped_mtu: None,
        }
    }

    /// When [`transmit`](Self::transmit) next has work, unless input comes first.
    #[inline]
    pub fn deadline(&self, now: Time) -> Time {
        match self.phase {
            Phase::Closed => Time::NEVER,
            Phase::Ending(..) => Time::ZERO,
            _ => {
                let setup_at = if self.setup_owed { self.setup_allowed_at } else { Time::NEVER };
                self.keepalive_at.min(self.resume_at).min(setup_at).min(self.peers.deadline(now))
            }
        }
    }

    /// Asks now for the acknowledgements that would otherwise come later.
    pub fn request_acknowledgement(&mut self) {
        if self.is_connected() {
            (self.keepalive_at, self.keepalive_interval) = (Time::ZERO, FIRST_PROBE);
            self.is_awaited = true;
        }
    }

    /// Ends the stream once the receivers have everything that the log holds now.
    pub fn finish(&mut self, log: &impl LogReader) {
        if self.phase == Phase::Open {
            self.phase = match self.is_connected() {
                true => Phase::Finishing(log.committed()),
                false => Phase::Ending(self.sent, StreamEnd::Finished),
            };
            self.request_acknowledgement();
        }
    }

    /// Ends the stream at once. A receiver that lacks part of it reports the loss.
    pub fn abort(&mut self, log: &impl LogReader) {
        if self.phase != Phase::Closed {
            let has_all =
                self.peers.connected.iter().all(|peer| peer.acknowledged >= self.data_end);
            let is_done = has_all && self.phase == Phase::Finishing(self.sent);
            self.phase = Phase::Ending(
                self.end(log),
                if is_done { StreamEnd::Finished } else { StreamEnd::Revoked },
            );
            self.peers.connected.clear();
        }
    }

    /// Makes an aborted stream end one frame past anything that a receiver can have.
    pub fn claim_more(&mut self) {
        if let Phase::Ending(position, _) = &mut self.phase {
            *position += FRAME_ALIGNMENT;
        }
    }

    /// Gives up on the receivers, for a sender that another takes the place of.
    pub fn replace(&mut self, log: &impl LogReader, reports: &mut Reports) {
        while self.is_connected() {
            self.disconnect(0, EventKind::Lost(LossCause::Rejoined), log, reports);
        }
    }

    /// Drops the untracked receivers that are below `floor`, and returns the oldest position that
    /// the others need.
    #[inline]
    pub fn release(
        &mut self,
        floor: Position,
        is_running: bool,
        log: &impl LogReader,
        reports: &mut Reports,
        now: Time,
    ) -> Position {
        self.is_running = is_running;
        while let Some(index) =
            self.peers.connected.iter().position(|peer| peer.acknowledged < floor)
        {
            self.disconnect(index, EventKind::Lost(LossCause::FellBehind), log, reports);
        }
        match self.peers.needed_from(floor, now) {
            Some(needed) => self.keep_from(needed),
            None if is_running => self.skip_to(log.committed()),
            None => {}
        }
        self.oldest
    }

    #[inline]
    pub fn is_connected(&self) -> bool {
        !self.peers.connected.is_empty()
    }

    pub fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.phase == Phase::Closed
    }

    /// The log is not needed below this.
    pub fn oldest(&self) -> Position {
        self.oldest
    }

    /// The end of what has been sent.
    #[inline]
    pub fn sent(&self) -> Position {
        self.sent
    }

    /// Whether anything that was sent is not yet acknowledged.
    pub fn is_in_flight(&self) -> bool {
        self.peers.connected.iter().any(|peer| peer.acknowledged < self.sent)
    }

    /// How far each receiver has got with a log that ends at `head`.
    pub fn peer_states(&self, head: Position) -> impl Iterator<Item = PeerState> {
        let congestion = self.congestion.as_ref();
        self.peers.connected.iter().map(move |peer| {
            let granted = peer.send_limit.0.saturating_sub(peer.acknowledged.0) as usize;
            PeerState {
                address: Address::Socket(peer.address),
                position: peer.acknowledged,
                head,
                window: congestion.map_or(granted, |it| it.window().min(granted)),
                round_trip: congestion.map(Congestion::round_trip).filter(|it| !it.is_zero()),
                is_latest: peer.is_latest,
            }
        })
    }

    /// The end of what is to be sent.
    #[inline]
    fn end(&self, log: &impl LogReader) -> Position {
        if let Phase::Finishing(end) = self.phase { end } else { log.committed() }
    }

    #[inline]
    fn keep_from(&mut self, position: Position) {
        if position > self.oldest {
            self.oldest = position;
            self.repairs.forget_below(position);
        }
    }

    /// Gives up the log below `position`. There is no receiver.
    pub fn skip_to(&mut self, position: Position) {
        self.keep_from(position);
        (self.sent, self.sent_whole_messages) = (self.oldest.max(self.sent), true);
    }

    fn disconnect(
        &mut self,
        index: usize,
        kind: EventKind,
        log: &impl LogReader,
        reports: &mut Reports,
    ) {
        let is_clean = kind == EventKind::Left;
        self.remove_peer(index, kind, reports);
        if !self.is_connected() {
            self.peers.forget_joiners();
            self.skip_to(self.end(log));
            if let Phase::Finishing(end) = self.phase {
                self.phase = Phase::Ending(
                    end,
                    if is_clean { StreamEnd::Finished } else { StreamEnd::Revoked },
                );
            }
            (self.keepalive_at, self.keepalive_interval) = (Time::ZERO, FIRST_SETUP_RETRY);
        }
    }

    /// A `latest` receiver was promised no message, so it cannot lose one.
    fn remove_peer(&mut self, index: usize, kind: EventKind, reports: &mut Reports) {
        let peer = self.peers.connected.remove(index);
        self.report(peer.address, if peer.is_latest { EventKind::Left } else { kind }, reports);
    }

    pub fn report(&self, address: SocketAddr, kind: EventKind, reports: &mut Reports) {
        let (stream, session) = (self.config.session.stream, self.config.session.id);
        reports.events.push_back(Event {
            peer: Source { address: Address::Socket(address), stream, session },
            kind,
        });
    }

    #[inline]
    fn probe_after(&mut self, wait: Duration, now: Time) {
        (self.keepalive_at, self.keepalive_interval) = (now + wait, wait);
    }

    /// How long an answer may take before a probe asks again.
    fn answer_wait(&self) -> Duration {
        let round_trip = self.congestion.as_ref().map(Congestion::round_trip).unwrap_or_default();
        (round_trip + FIRST_PROBE).min(HEARTBEAT_INTERVAL)
    }
}
