//! The receivers at one destination: one, or the members of a multicast group.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use super::{FlowControl, PeerLimits, PublisherConfig};
use crate::liveness::Liveness;
use crate::wire::{Departure, Status};
use crate::{Position, Time};

/// How long the log waits for a receiver that has been told where to start.
const JOIN_WAIT: Duration = Duration::from_millis(500);
/// When the first member of a group answers a SETUP, the others are this close behind.
const GROUP_JOIN_WAIT: Duration = Duration::from_millis(20);
const MAX_JOINERS: usize = 256;
const MAX_DEPARTED: usize = 256;
/// Stands for whoever hears a SETUP that nobody asked for. No receiver has this id.
const ANYONE: u64 = 0;
/// No path that carries full datagrams at all loses one this often in a row.
const HOPELESS_REPAIRS: u32 = 20;
const FRESH_ECHO: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Peer {
    pub id: u64,
    pub address: SocketAddr,
    pub limits: PeerLimits,
    /// Whether the log waits for it.
    pub is_tracked: bool,
    pub is_latest: bool,
    /// Where it opened its image. A stock receiver does not tell.
    pub joined_at: Option<Position>,
    pub acknowledged: Position,
    /// How many messages below `acknowledged` its program has not taken.
    pub pending_count: u64,
    /// The last `acknowledged` with none pending.
    pub taken: Position,
    /// `acknowledged`, plus the bytes that it holds beyond that.
    pub arrived: Position,
    /// Frames may end here at the latest.
    pub send_limit: Position,
    pub liveness: Liveness,
    pub echoed_at: Time,
    /// How often, and since when, it has asked in vain for its next frame.
    pub stuck: Option<(u32, Time)>,
}

impl Peer {
    pub fn new(
        status: &Status,
        address: SocketAddr,
        position: Position,
        config: &PublisherConfig,
        now: Time,
    ) -> Self {
        let joined_at = status.extension.map(|block| block.joined_at);
        Self {
            id: status.receiver_id,
            address,
            limits: limits_of(status, config),
            is_tracked: is_tracked(status, config),
            is_latest: status.is_latest(),
            joined_at,
            acknowledged: position,
            pending_count: status.pending_count(),
            taken: joined_at.map_or(position, |joined_at| joined_at.min(position)),
            arrived: position,
            send_limit: position,
            liveness: Liveness::heard_at(now),
            echoed_at: now,
            stuck: None,
        }
    }

    /// Whether short datagrams have reached it for `span`, and a long one never has.
    pub fn is_behind_narrow_path(&self, span: Duration, now: Time) -> bool {
        let hears_heartbeats =
            !self.limits.extended || now - self.echoed_at < FRESH_ECHO.min(span / 2);
        self.stuck.is_some_and(|(count, since)| count >= HOPELESS_REPAIRS && now - since >= span)
            && hears_heartbeats
    }
}

pub(super) fn limits_of(status: &Status, config: &PublisherConfig) -> PeerLimits {
    let stock_limit = config.session.terms.stock_max_message_len();
    let max_message_len =
        status.extension.map_or(stock_limit, |block| block.max_message_len as usize);
    let acknowledgement_step = status.extension.map_or(status.window as usize / 4, |_| 0);
    PeerLimits { extended: status.extension.is_some(), max_message_len, acknowledgement_step }
}

fn is_tracked(status: &Status, config: &PublisherConfig) -> bool {
    match config.flow_control {
        _ if status.is_latest() => false,
        FlowControl::Min => true,
        FlowControl::Max => false,
        FlowControl::Tagged(tag) => status.group_tag == Some(tag),
    }
}

/// A receiver that has been told where to start, and has not answered yet.
#[derive(Debug)]
struct Joiner {
    id: u64,
    /// `None` once the log has gone on without it.
    position: Option<Position>,
    limits: Option<PeerLimits>,
    awaited_until: Time,
    forget_at: Time,
}

#[derive(Debug, Default)]
pub(super) struct Peers {
    pub connected: Vec<Peer>,
    joiners: Vec<Joiner>,
    /// Receivers that are gone, and until when their late frames must not bring them back.
    departed: VecDeque<(Departure, Time)>,
}

impl Peers {
    /// The least `measure` among the tracked receivers, or else the greatest among the others.
    #[inline]
    pub fn leading(&self, measure: impl Fn(&Peer) -> Position) -> Option<Position> {
        leading(self.connected.iter(), measure)
    }

    pub fn index_of(&self, id: u64) -> Option<usize> {
        self.connected.iter().position(|peer| peer.id == id)
    }

    pub fn bar(&mut self, departure: Departure, until: Time) {
        self.departed.retain(|(known, _)| known.receiver_id != departure.receiver_id);
        self.departed.truncate(MAX_DEPARTED - 1);
        self.departed.push_front((departure, until));
    }

    /// The departure of the receiver `id`, if that still bars it.
    pub fn find_departure(&self, id: u64, now: Time) -> Option<Departure> {
        let mut in_force = self.departed.iter().filter(|(_, until)| now < *until);
        in_force.find(|(departure, _)| departure.receiver_id == id).map(|(departure, _)| *departure)
    }

    /// Keeps the log from `position` for the receiver that sent `status`, or for anyone. A receiver
    /// that asks again and again without ever joining is waited for only once.
    pub fn expect(
        &mut self,
        status: Option<&Status>,
        position: Position,
        config: &PublisherConfig,
        now: Time,
    ) {
        let id = status.map_or(ANYONE, |status| status.receiver_id);
        self.joiners.retain(|joiner| now < joiner.forget_at && !(id == ANYONE && joiner.id == id));
        if let Some(joiner) = self.joiners.iter_mut().find(|joiner| joiner.id == id) {
            joiner.position.get_or_insert(position);
        } else if self.joiners.len() < MAX_JOINERS {
            let is_awaited = status.is_none_or(|status| is_tracked(status, config));
            self.joiners.push(Joiner {
                id,
                position: Some(position),
                limits: status
                    .map(|status| limits_of(status, config))
                    .filter(|limits| !limits.extended),
                awaited_until: if is_awaited { now + JOIN_WAIT } else { Time::ZERO },
                forget_at: now + config.peer_timeout,
            });
        }
    }

    pub fn add(&mut self, peer: Peer, is_group: bool, now: Time) {
        self.joiners.retain(|joiner| is_group && joiner.id != peer.id);
        for joiner in self.joiners.iter_mut().filter(|joiner| joiner.id == ANYONE) {
            joiner.awaited_until = joiner.awaited_until.min(now + GROUP_JOIN_WAIT);
        }
        self.connected.push(peer);
    }

    pub fn forget_joiners(&mut self) {
        self.joiners.clear();
    }

    /// The oldest position that anyone here needs. Joiners that are overdue keep it only from
    /// `floor` on.
    #[inline]
    pub fn needed_from(&mut self, floor: Position, now: Time) -> Option<Position> {
        let joiners = self.joiners.iter_mut().filter_map(|joiner| {
            joiner.position.take_if(|position| *position < floor && now >= joiner.awaited_until);
            joiner.position
        });
        joiners.chain(self.connected.iter().map(|peer| peer.acknowledged)).min()
    }

    /// When the log next stops waiting for a joiner.
    #[inline]
    pub fn deadline(&self, now: Time) -> Time {
        let waits = self.joiners.iter().map(|joiner| joiner.awaited_until);
        waits.filter(|&until| until > now).min().unwrap_or(Time::NEVER)
    }

    /// What each takes. A stock receiver counts as soon as it has been told where to start.
    pub fn limits(&self, now: Time) -> impl Iterator<Item = PeerLimits> {
        let joiners = self.joiners.iter().filter(move |joiner| now < joiner.awaited_until);
        self.connected
            .iter()
            .map(|peer| peer.limits)
            .chain(joiners.filter_map(|joiner| joiner.limits))
    }
}

/// See [`Peers::leading`].
#[inline]
pub(super) fn leading<'a>(
    peers: impl Iterator<Item = &'a Peer>,
    measure: impl Fn(&Peer) -> Position,
) -> Option<Position> {
    let (mut slowest, mut fastest) = (None::<Position>, None);
    for peer in peers {
        let value = measure(peer);
        fastest = fastest.max(Some(value));
        if peer.is_tracked {
            slowest = Some(slowest.map_or(value, |slowest| slowest.min(value)));
        }
    }
    slowest.or(fastest)
}
