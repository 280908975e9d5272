//! The streams of one socket, and one turn of their work.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use ndwire_protocol::seal::{Mismatch, Opened};
use ndwire_protocol::wire::{MAX_MTU, Packet};
use ndwire_protocol::{Agenda, Fate, Receiver, SessionId, Shares, StreamId, Time};

use super::inbox::{Arrival, InboxWriter};
use super::outlet::Outlet;
use super::probe::Unclaimed;
use super::pump::Pump;
use super::wire::Wire;
use crate::sys::ReceiveSlots;

/// A caller that only sends still looks this often for status messages and NAKs.
const RECEIVE_INTERVAL: Duration = Duration::from_micros(50);
/// A caller that has been away this long takes all that has arrived, not just the first message.
const AWAY: Duration = Duration::from_micros(20);
/// Bounds the receiving of one turn, so that timers and other threads get theirs.
const MAX_RECEIVED_LEN: usize = 256 << 10;
const MAX_RECEIVE_CALLS: usize = 16;
const LOOKS_PER_SPIN: usize = 6;

pub(super) type OutletKey = (StreamId, SessionId);
/// A stream, and the one session that is taken of it, if not all are.
pub(super) type InletKey = (StreamId, Option<SessionId>);
type Inlets = BTreeMap<InletKey, Receiver<InboxWriter>>;

const JOIN: OutletKey = (StreamId(0), SessionId(0));

pub(super) struct Engine {
    /// A writer that has committed frames must wake its own, or leave that to [`Self::look_at_logs`].
    pub outlets: Agenda<OutletKey, Outlet>,
    pub inlets: Inlets,
    /// Goes up whenever something happens that a caller might wait for.
    pub changes: u64,
    /// Parts of owned messages, to be dropped once the engine is let go.
    pub spent: Vec<Bytes>,
    pub wire: Wire,
    pub unclaimed: Unclaimed,
    slots: ReceiveSlots,
    /// Holds the datagram that was last opened.
    opened: Vec<u8>,
    /// What the windows of all publishers may add up to.
    pub receive_len: usize,
    received_at: Time,
    /// Whether the last spin has left its sending to the next turn.
    owes_answer: bool,
}

impl Engine {
    pub fn new(wire: Wire, receive_len: usize) -> Self {
        Self {
            outlets: Agenda::default(),
            inlets: BTreeMap::new(),
            changes: 0,
            spent: Vec::new(),
            opened: vec![0; if wire.is_keyed() { MAX_MTU } else { 0 }],
            wire,
            unclaimed: Unclaimed::default(),
            slots: ReceiveSlots::new(),
            receive_len,
            received_at: Time::ZERO,
            owes_answer: false,
        }
    }

    /// Sends first, and reads the socket only if it must. Returns whether packets may be left.
    #[inline]
    pub fn send(&mut self, now: Time, always_receive: bool) -> bool {
        self.transmit(now);
        let must_receive = always_receive
            || now - self.received_at >= RECEIVE_INTERVAL
            || self.outlets.awake().any(|(_, outlet)| outlet.is_held_up());
        must_receive && self.poll(now)
    }

    /// Receives, then sends what is due. Returns whether it stopped with packets left to read.
    #[inline]
    pub fn poll(&mut self, now: Time) -> bool {
        let is_cut_short = self.receive(now, 1);
        self.answer(now);
        is_cut_short
    }

    /// Like [`poll`](Self::poll), for a thread that will be back at once. It tries an empty socket
    /// several times, and lets a message reach the user before it does anything else.
    #[inline]
    pub fn spin(&mut self, now: Time) -> bool {
        let changes = self.changes;
        let is_cut_short = self.receive(now, LOOKS_PER_SPIN);
        self.owes_answer = self.changes != changes && !is_cut_short && !self.owes_answer;
        if !self.owes_answer {
            self.answer(now);
        }
        is_cut_short
    }

    #[inline]
    fn answer(&mut self, now: Time) {
        self.transmit(now);
        let publishers = self.inlets.values().map(Receiver::publishers).sum();
        let active = self.inlets.values_mut().map(|inlet| inlet.active_publishers(now)).sum();
        let shares = Shares::new(self.receive_len, publishers, active);
        for inlet in self.inlets.values_mut() {
            inlet.poll_control(now, shares, &mut self.wire.replies(now));
        }
        if let Some(peer) = self.wire.refused_peer.take() {
            pass_hint(&mut self.outlets, &mut self.inlets, Mismatch::OtherUser, peer, now);
        }
        self.deliver();
    }

    /// Like [`poll`](Self::poll), but false only if the socket is empty.
    pub fn drain_socket(&mut self, now: Time) -> bool {
        self.received_at = Time::ZERO;
        self.poll(now)
    }

    /// When a turn is next due, unless a packet comes first.
    #[inline]
    pub fn deadline(&self, now: Time) -> Time {
        let outlets = self.outlets.awake().map(|(_, outlet)| outlet.deadline(now));
        let all = outlets.chain(self.inlets.values().map(Receiver::deadline));
        all.fold(self.outlets.next_alarm(), Time::min)
    }

    /// Whether a NAK may be on its way. The outlets that rest are not asked.
    #[inline]
    pub fn may_be_in_flight(&self) -> bool {
        self.outlets.has_resting()
            || self.outlets.awake().any(|(_, it)| it.publisher.is_in_flight())
    }

    /// Wakes the outlets whose writers have committed frames, and rely on this turn to send them.
    #[inline]
    pub fn look_at_logs(&mut self) {
        self.outlets.wake_if(|_, outlet| outlet.finds_frames());
    }

    #[inline]
    fn transmit(&mut self, now: Time) {
        self.outlets.take_turns(now, |_, outlet, may_rest| {
            self.changes += u64::from(outlet.transmit(&mut self.wire, now, &mut self.spent));
            match may_rest && outlet.pump.as_ref().is_none_or(Pump::is_idle) && !outlet.is_held_up()
            {
                true => Fate::IdleUntil(outlet.deadline(now)),
                false => Fate::BUSY,
            }
        });
    }

    #[inline]
    fn deliver(&mut self) -> Arrival {
        let arrivals = self.inlets.values_mut().map(|inlet| {
            inlet.drain();
            inlet.sink().commit()
        });
        let arrival = arrivals.max().unwrap_or(Arrival::Nothing);
        self.changes += u64::from(arrival > Arrival::Nothing);
        arrival
    }

    #[inline]
    fn receive(&mut self, now: Time, mut looks: usize) -> bool {
        let was_away = now - std::mem::replace(&mut self.received_at, now) >= AWAY;
        let mut received_len = 0;
        for _ in 0..MAX_RECEIVE_CALLS {
            match self.wire.socket.receive(&mut self.slots) {
                Ok(()) => (self.wire.error, self.wire.active_at) = (None, now),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    looks -= 1;
                    if looks == 0 || received_len > 0 {
                        return false;
                    }
                    continue;
                }
                Err(error) => self.wire.error = Some(error),
            }
            received_len += self.dispatch(now);
            if self.deliver() == Arrival::Items && !was_away {
                return false;
            }
            if received_len >= MAX_RECEIVED_LEN {
                break;
            }
        }
        true
    }

    /// Hands each received datagram to its stream, and returns their total length.
    fn dispatch(&mut self, now: Time) -> usize {
        let Self { outlets, inlets, changes, wire, unclaimed, slots, opened, .. } = self;
        let (mut total_len, is_keyed) = (0, wire.is_keyed());
        for received in slots.packets() {
            let from = if is_keyed { wire.sender_of(&received) } else { received.from() };
            let mut hint = None;
            for mut datagram in received.datagrams() {
                total_len += datagram.len();
                if is_keyed {
                    datagram = match wire.open(datagram, &received, opened, now) {
                        Opened::Datagram(plain) => plain,
                        Opened::Refused(mismatch) => {
                            hint = Some(mismatch);
                            continue;
                        }
                        Opened::Stranger(_) | Opened::Nothing => continue,
                    };
                }
                let Ok(packet) = Packet::parse(datagram) else {
                    unclaimed.foreign += 1;
                    if !is_keyed {
                        hint = wire.handle_foreign(datagram, &received, now).or(hint);
                    }
                    continue;
                };
                if !wire.admits(&packet, &received, now) {
                    unclaimed.refused += 1;
                    continue;
                }
                if let Packet::Control(_) = packet
                    && let Some(local) = received.to()
                {
                    wire.note_local_address(from, local);
                }
                let key = packet.ids();
                if let (true, Packet::Control(frame)) = (packet.is_for_sender(), &packet) {
                    if let Some(outlet) = outlets.wake(key) {
                        outlet.handle_control(frame, from, now);
                    } else {
                        // A subscriber that joins a fan-out names no stream, or a former session.
                        outlets.wake_if(|(stream, _), outlet| {
                            let is_asked = stream == key.0 || key == JOIN;
                            is_asked.then(|| outlet.handle_control(frame, from, now)).is_some()
                        });
                        unclaimed.count_unless_published(frame, outlets);
                    }
                } else if let Some(inlet) = find_inlet(inlets, key.0, key.1) {
                    let had_left = inlet.has_left();
                    inlet.handle_packet(packet, from, now, &mut wire.replies(now));
                    *changes += u64::from(inlet.has_left() != had_left);
                    if let Some((former, current)) = inlet.poll_migration() {
                        outlets.wake_if(|_, it| it.publisher.move_destination(former, current));
                    }
                } else if inlets.keys().any(|&(stream, _)| stream == key.0) {
                    unclaimed.other_sessions += 1;
                } else {
                    unclaimed.count(key.0);
                }
            }
            if let Some(mismatch) = hint {
                pass_hint(outlets, inlets, mismatch, wire.sender_of(&received), now);
            }
        }
        total_len
    }
}

#[inline]
pub(super) fn find_inlet(
    inlets: &mut Inlets,
    stream: StreamId,
    session: SessionId,
) -> Option<&mut Receiver<InboxWriter>> {
    let takes = |key: &InletKey| key.0 == stream && key.1.is_none_or(|only| only == session);
    // A stream has one inlet for all sessions or else one for each, so it is the last up to here.
    let (key, inlet) = inlets.range_mut(..=(stream, Some(session))).next_back()?;
    takes(key).then_some(inlet)
}

#[cold]
fn pass_hint(
    outlets: &mut Agenda<OutletKey, Outlet>,
    inlets: &mut Inlets,
    mismatch: Mismatch,
    from: SocketAddr,
    now: Time,
) {
    outlets.wake_if(|_, outlet| {
        outlet.publisher.handle_hint(mismatch, from, now);
        true
    });
    inlets.values_mut().for_each(|inlet| inlet.handle_hint(mismatch, from, now));
}
