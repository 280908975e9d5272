//! What a sender does with the frames of its receivers.

use std::net::SocketAddr;
use std::time::Duration;

use super::{HEARTBEAT_INTERVAL, Phase, Reach, Reports, Sender};
use crate::liveness::Liveness;
use crate::send::LogReader;
use crate::send::congestion::Congestion;
use crate::send::peers::{Peer, limits_of};
use crate::send::scanner::count_messages;
use crate::wire::{Control, Departure, Nak, Reject, Rttm, Status};
use crate::{EventKind, LossCause, Position, Time};

/// A late frame can make a dead receiver replace the live one, which must then get back in.
const REPLACED_IGNORED_FOR: Duration = Duration::from_secs(1);
/// A stock receiver's id is its socket's, so it comes back when the stream is opened there again.
/// The closed image repeats its goodbye every 200 ms under that id, and must have stopped by then.
const STOCK_REJOIN_DELAY: Duration = Duration::from_secs(1);

impl Sender {
    pub fn handle_control(
        &mut self,
        frame: &Control<'_>,
        from: SocketAddr,
        log: &impl LogReader,
        reports: &mut Reports,
        now: Time,
    ) {
        match frame {
            _ if matches!(self.phase, Phase::Ending(..) | Phase::Closed) => {}
            Control::Status(status)
                if let Some(departure) = self.peers.find_departure(status.receiver_id, now) =>
            {
                if status.is_goodbye {
                    self.confirm_goodbye(status, departure, now);
                }
            }
            Control::Status(status) if status.wants_setup => self.invite(status, now),
            Control::Status(status) => self.handle_status(status, from, log, reports, now),
            Control::Nak(nak) => self.handle_nak(nak, reports, now),
            Control::Rttm(rttm) => self.echo_owed = Some(Rttm { is_request: false, ..*rttm }),
            Control::Reject(reject) => self.handle_reject(reject, from, log, reports),
            Control::Setup(_) | Control::Heartbeat(_) => {}
        }
    }

    /// The SETUP tells a receiver where to start, and that what lies before is gone.
    fn invite(&mut self, status: &Status, now: Time) {
        self.setup_owed = true;
        // The log is kept anyway for a receiver that this one is, or will take the place of.
        let is_kept = self
            .peers
            .connected
            .iter()
            .any(|it| it.id == status.receiver_id || self.reach != Reach::Group);
        if !is_kept {
            self.peers.expect(Some(status), self.sent, &self.config, now);
        }
    }

    fn handle_status(
        &mut self,
        status: &Status,
        from: SocketAddr,
        log: &impl LogReader,
        reports: &mut Reports,
        now: Time,
    ) {
        let position =
            self.config.session.terms.position(status.term_id, status.term_offset, self.sent);
        let Some(position) = position.filter(|&position| position <= self.sent) else {
            reports.counters.invalid_frames += 1;
            // It may have the stream of an earlier epoch, which a SETUP ends.
            self.setup_owed |= !self.is_connected() && status.extension.is_some();
            return;
        };
        // A receiver that joined again has skipped data, or dropped the start of a message.
        let joined_at = status.extension.map(|block| block.joined_at);
        let has_not_skipped = |&index: &usize| joined_at <= self.peers.connected[index].joined_at;
        let index = match self.peers.index_of(status.receiver_id).filter(has_not_skipped) {
            Some(index) => index,
            None if status.is_goodbye && (position < self.oldest || joined_at.is_none()) => {
                return self.setup_owed |= status.extension.is_some();
            }
            None if position < self.oldest => return self.invite(status, now),
            None if self.peers.connected.len() >= self.config.max_subscribers
                && self.reach == Reach::Group =>
            {
                return reports.counters.refused_subscribers += 1;
            }
            None => {
                self.connect(Peer::new(status, from, position, &self.config, now), reports, now)
            }
        };
        self.acknowledge(index, status, position, reports, now);
        if status.is_goodbye {
            self.handle_goodbye(index, status, log, reports, now);
        }
    }

    fn handle_goodbye(
        &mut self,
        index: usize,
        status: &Status,
        log: &impl LogReader,
        reports: &mut Reports,
        now: Time,
    ) {
        let (peer, end) = (&self.peers.connected[index], self.end(log));
        let has_all = self.sent == end
            && peer.acknowledged >= self.data_end
            && self.sent_whole_messages
            && status.pending_count() == 0;
        // A stock receiver may have consumed more than it has reported.
        let undelivered_count = match !has_all && peer.limits.extended && !peer.is_latest {
            true => {
                count_messages(log, &self.config.session, peer.acknowledged..end)
                    + if self.is_open() { reports.queued_message_count } else { 0 }
            }
            false => 0,
        };
        let kind = match undelivered_count.saturating_add(status.pending_count()) {
            _ if has_all => EventKind::Left,
            0 => EventKind::Lost(LossCause::LeftEarly),
            message_count => EventKind::Lost(LossCause::NotTaken { message_count }),
        };
        self.confirm_goodbye(status, Departure { receiver_id: peer.id, undelivered_count }, now);
        // The end of the stream confirms it as well.
        self.setup_owed &= self.is_open();
        self.disconnect(index, kind, log, reports);
    }

    /// Any SETUP tells an ndwire receiver that its goodbye arrived. A stock one needs none, and
    /// would open its next image at a position that the log does not keep.
    fn confirm_goodbye(&mut self, status: &Status, departure: Departure, now: Time) {
        if status.extension.is_some() {
            self.peers.bar(departure, Time::NEVER);
            (self.setup_owed, self.departure) = (true, Some(departure));
        } else {
            self.peers.bar(departure, now + STOCK_REJOIN_DELAY);
        }
    }

    fn connect(&mut self, peer: Peer, reports: &mut Reports, now: Time) -> usize {
        let is_group = self.reach == Reach::Group;
        if let Some(index) =
            self.peers.connected.iter().position(|it| it.id == peer.id || !is_group)
        {
            let former_id = self.peers.connected[index].id;
            if former_id != peer.id {
                let departure = Departure { receiver_id: former_id, undelivered_count: 0 };
                self.peers.bar(departure, now + REPLACED_IGNORED_FOR);
            }
            self.remove_peer(index, EventKind::Lost(LossCause::Rejoined), reports);
        }
        if !self.is_connected() || !peer.limits.extended {
            self.congestion =
                peer.limits.extended.then(|| Congestion::new(self.config.session.mtu));
        }
        (self.refused_by, self.dropped_mtu) = (None, None);
        self.report(peer.address, EventKind::Arrived, reports);
        self.peers.add(peer, is_group, now);
        self.probe_after(self.answer_wait(), now);
        self.peers.connected.len() - 1
    }

    fn acknowledge(
        &mut self,
        index: usize,
        status: &Status,
        position: Position,
        reports: &mut Reports,
        now: Time,
    ) {
        let arrived_before = self.peers.leading(|peer| peer.arrived);
        let peer = &mut self.peers.connected[index];
        peer.liveness = Liveness::heard_at(now);
        if position < peer.acknowledged {
            return;
        }
        let newly_acknowledged = position - std::mem::replace(&mut peer.acknowledged, position);
        let mut pending_count = status.pending_count();
        if newly_acknowledged == 0 {
            pending_count = pending_count.min(peer.pending_count);
            let counted = &mut reports.counters.late_acknowledgements;
            *counted = counted.wrapping_add(peer.pending_count - pending_count);
        }
        peer.pending_count = pending_count;
        if pending_count == 0 {
            peer.taken = position;
        }
        let held_len = status.extension.map_or(0, |block| block.held_len as usize);
        peer.arrived = peer.arrived.max(position + held_len).min(self.sent);
        peer.send_limit =
            position + (status.window as usize).min(self.config.session.terms.term_len() / 2);
        let echo = status
            .extension
            .map(|block| block.echo)
            .filter(|&echo| echo > Time::ZERO && echo <= now);
        peer.echoed_at = echo.map_or(peer.echoed_at, |_| now);
        peer.limits = limits_of(status, &self.config);
        peer.stuck.take_if(|_| newly_acknowledged > 0);
        reports.counters.acknowledged_bytes += newly_acknowledged as u64;

        let arrived = self.peers.leading(|peer| peer.arrived);
        if let (Some(congestion), Some(before), Some(arrived)) =
            (&mut self.congestion, arrived_before, arrived)
        {
            echo.into_iter().for_each(|echo| congestion.on_round_trip(now - echo, now));
            congestion.on_arrival(arrived - before, arrived, self.sent);
        }
        if newly_acknowledged == 0 {
            return;
        }
        if self.is_in_flight() {
            let due = self.keepalive_at;
            self.probe_after(self.answer_wait(), now);
            self.keepalive_at = self.keepalive_at.min(due);
        } else if self.is_open() {
            self.keepalive_at = now + HEARTBEAT_INTERVAL;
        } else {
            self.request_acknowledgement();
        }
    }

    fn handle_nak(&mut self, nak: &Nak, reports: &mut Reports, now: Time) {
        reports.counters.naks += 1;
        let start = self.config.session.terms.position(nak.term_id, nak.term_offset, self.sent);
        let Some(start) = start.filter(|&start| start < self.sent) else {
            return reports.counters.invalid_frames += 1;
        };
        let range = start.max(self.oldest)..self.sent.min(start + nak.len as usize);
        let is_paced = self.reach != Reach::Group && self.congestion.is_some();
        if range.is_empty()
            || !self.is_connected()
            || (!is_paced && self.repairs.is_repeat(&range, now))
        {
            return;
        }
        for peer in self.peers.connected.iter_mut().filter(|peer| peer.acknowledged == start) {
            peer.stuck.get_or_insert((0, now)).0 += 1;
        }
        let is_cut = self.congestion.as_mut().is_some_and(|it| it.on_loss(&range, self.sent, now));
        reports.counters.slowdowns += u64::from(is_cut);
        self.repairs.request(range);
    }

    fn handle_reject(
        &mut self,
        reject: &Reject<'_>,
        from: SocketAddr,
        log: &impl LogReader,
        reports: &mut Reports,
    ) {
        let kind = EventKind::Lost(LossCause::Refused(reject.reason.escape_ascii().to_string()));
        let is_news = self.refused_by.replace(reject.receiver_id) != Some(reject.receiver_id);
        match self.peers.index_of(reject.receiver_id) {
            Some(index) => self.disconnect(index, kind, log, reports),
            None if is_news && !self.is_connected() => self.report(from, kind, reports),
            None => {}
        }
    }
}
