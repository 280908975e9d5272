//! What a sender puts on the wire.

use std::time::Duration;

use super::{FIRST_PROBE, FIRST_SETUP_RETRY, HEARTBEAT_INTERVAL, Phase, Reach, Reports, Sender};
use crate::send::scanner::{Batch, scan};
use crate::send::{LogReader, Network, Run, Session};
use crate::wire::{Control, Heartbeat, Setup, SetupExtension, StreamEnd};
use crate::{EventKind, LossCause, Position, Time};

const BATCHES_PER_CALL: usize = 16;
const FULL_SOCKET_RETRY: Duration = Duration::from_micros(50);

impl Sender {
    /// Sends all that is due: repairs, new frames, and then control frames. Returns whether it sent
    /// any data. `batches` is scratch space.
    #[inline]
    pub fn transmit(
        &mut self,
        log: &impl LogReader,
        network: &mut impl Network,
        batches: &mut Vec<Batch>,
        reports: &mut Reports,
        now: Time,
    ) -> bool {
        self.resume_at = Time::NEVER;
        self.is_awaited = self.is_awaited && (self.sent < self.end(log) || self.is_in_flight());
        if self.setup_owed && now >= self.setup_allowed_at {
            (self.setup_owed, self.setup_allowed_at) = (false, now + FIRST_SETUP_RETRY);
            network.send_control(self.destination, self.setup());
        }
        let mut sent_any = false;
        while self.send_some(log, network, batches, reports, now) {
            sent_any = true;
            if self.wants_report() {
                network.send_control(self.destination, self.heartbeat(self.sent, None, now));
                self.probe_after(self.answer_wait(), now);
            }
            if self.resume_at != Time::NEVER {
                break;
            }
        }
        if now >= self.inspect_at {
            self.inspect_peers(log, reports, now);
        }
        while let Some(frame) = self.next_control(now) {
            network.send_control(self.destination, frame);
        }
        sent_any
    }

    /// Makes one call's worth of batches, and returns whether the network took any.
    #[inline]
    fn send_some(
        &mut self,
        log: &impl LogReader,
        network: &mut impl Network,
        batches: &mut Vec<Batch>,
        reports: &mut Reports,
        now: Time,
    ) -> bool {
        batches.clear();
        while let Some(batch) = self.next_batch(log, now) {
            batches.push(batch);
            if batches.len() == BATCHES_PER_CALL || self.wants_report() {
                break;
            }
        }
        if batches.is_empty() {
            return false;
        }
        let mut runs = [Run::default(); BATCHES_PER_CALL];
        runs.iter_mut().zip(&*batches).for_each(|(run, batch)| *run = batch.run(log));
        let (taken, refused) =
            batches.split_at(network.send_runs(self.destination, &runs[..batches.len()]));
        for batch in taken {
            let counters = &mut reports.counters;
            *(if batch.is_repair {
                &mut counters.repaired_bytes
            } else {
                &mut counters.sent_bytes
            }) += batch.len as u64;
        }
        for batch in refused.iter().rev() {
            self.resume_at = now + FULL_SOCKET_RETRY;
            match batch.is_repair {
                true => self.repairs.request(batch.start..batch.end),
                false => (self.sent, self.sent_whole_messages) = (batch.start, false),
            }
        }
        if !taken.is_empty() {
            let respite =
                self.congestion.as_ref().filter(|_| !self.is_awaited).map(|it| it.respite(now));
            self.probe_after(FIRST_PROBE + respite.unwrap_or_default(), now);
        }
        !taken.is_empty()
    }

    #[inline]
    fn next_batch(&mut self, log: &impl LogReader, now: Time) -> Option<Batch> {
        let send_limit = self.peers.leading(|peer| peer.send_limit)?.min(self.end(log));
        if self.repairs.len() == 0 && self.sent >= send_limit {
            return None;
        }
        let (session, in_flight) = (&self.config.session, self.in_flight());
        let mut allowance =
            self.congestion.as_ref().map_or(Run::MAX_LEN, |it| it.allowance(in_flight, now));
        if std::mem::take(&mut self.has_probe_credit) {
            allowance = allowance.max(session.mtu);
        }
        if allowance == 0 {
            let paced_at = self.congestion.as_ref().map(|it| it.paced_at()).filter(|&at| at > now);
            self.resume_at = paced_at.unwrap_or(Time::NEVER);
            return None;
        }
        // Cutting a datagram short would shift all that follow, and break up their run.
        let allowance = allowance / session.mtu * session.mtu;
        let batch = loop {
            let Some(range) = self.repairs.pop() else {
                let batch =
                    scan(log, session, self.sent..send_limit.min(self.sent + allowance), false)?;
                (self.sent, self.sent_whole_messages) = (batch.end, batch.ends_message);
                self.data_end = batch.data_end.unwrap_or(self.data_end);
                break batch;
            };
            if let Some(batch) =
                scan(log, session, range.start..range.end.min(range.start + allowance), true)
            {
                self.repairs.request(batch.end..range.end);
                break batch;
            }
        };
        if let Some(congestion) = &mut self.congestion {
            congestion.on_sent(batch.len, in_flight + batch.len, now);
        }
        Some(batch)
    }

    /// The bytes that are on their way: sent, and neither arrived nor known to be lost.
    #[inline]
    fn in_flight(&self) -> usize {
        let arrived = self.peers.leading(|peer| peer.arrived).unwrap_or(self.sent);
        (self.sent - arrived).saturating_sub(self.repairs.len())
    }

    #[inline]
    fn wants_report(&self) -> bool {
        self.congestion.as_ref().is_some_and(|congestion| congestion.wants_report(self.in_flight()))
    }

    fn inspect_peers(&mut self, log: &impl LogReader, reports: &mut Reports, now: Time) {
        self.inspect_at = now + HEARTBEAT_INTERVAL / 2;
        let Session { mtu, overhead, .. } = self.config.session;
        let (timeout, mtu) = (self.config.peer_timeout, mtu + overhead);
        for index in (0..self.peers.connected.len()).rev() {
            let peer = &mut self.peers.connected[index];
            let silence = peer.liveness.silence(now);
            if silence >= timeout {
                self.disconnect(index, EventKind::Lost(LossCause::Silent(timeout)), log, reports);
            } else if silence < timeout / 2 && peer.is_behind_narrow_path(timeout, now) {
                // A group's SETUP would tell its other members too.
                self.dropped_mtu = (self.reach != Reach::Group).then_some(mtu as u16);
                self.setup_owed |= self.dropped_mtu.is_some();
                self.disconnect(
                    index,
                    EventKind::Lost(LossCause::NarrowPath { mtu }),
                    log,
                    reports,
                );
            }
        }
    }

    #[inline]
    fn next_control(&mut self, now: Time) -> Option<Control<'static>> {
        match self.phase {
            Phase::Closed => None,
            Phase::Ending(position, end) => {
                self.phase = Phase::Closed;
                Some(self.heartbeat(position, Some(end), now))
            }
            _ if self.echo_owed.is_some() => self.echo_owed.take().map(Control::Rttm),
            _ => (now >= self.keepalive_at).then(|| self.keepalive(now)),
        }
    }

    fn keepalive(&mut self, now: Time) -> Control<'static> {
        let is_idle = self.is_connected() && !self.is_in_flight() && self.is_open();
        let backed_off =
            (self.keepalive_interval * 2).clamp(self.answer_wait(), HEARTBEAT_INTERVAL);
        self.has_probe_credit = self.keepalive_interval >= HEARTBEAT_INTERVAL / 2;
        self.probe_after(if is_idle { HEARTBEAT_INTERVAL } else { backed_off }, now);
        // While the log moves, a SETUP would hold it up. A heartbeat makes a receiver ask for one.
        if !self.is_connected() && !self.is_running {
            self.peers.expect(None, self.sent, &self.config, now);
            return self.setup();
        }
        let taken = self.peers.leading(|peer| peer.taken);
        let has_ended = taken.is_some_and(|position| {
            self.phase == Phase::Finishing(self.sent) && position >= self.data_end
        });
        self.heartbeat(self.sent, has_ended.then_some(StreamEnd::Finished), now)
    }

    fn heartbeat(
        &mut self,
        position: Position,
        end: Option<StreamEnd>,
        now: Time,
    ) -> Control<'static> {
        self.congestion.iter_mut().for_each(|congestion| congestion.on_report_asked());
        let Session { stream, id: session, terms, .. } = self.config.session;
        let (term_id, term_offset) = terms.locate(position);
        Control::Heartbeat(Heartbeat { stream, session, term_id, term_offset, end, stamp: now })
    }

    fn setup(&self) -> Control<'static> {
        let Session { stream, id: session, terms, mtu, log_len, .. } = self.config.session;
        let ((term_id, term_offset), is_group) =
            (terms.locate(self.sent), self.reach == Reach::Group);
        let (log_len, is_latest) = (log_len as u32, self.reach == Reach::Latest);
        let Self { oldest, epoch, departure, dropped_mtu, .. } = *self;
        let extension =
            Some(SetupExtension { log_len, oldest, epoch, is_latest, dropped_mtu, departure });
        Control::Setup(Setup {
            stream,
            session,
            terms,
            term_id,
            term_offset,
            mtu,
            is_group,
            extension,
        })
    }
}
