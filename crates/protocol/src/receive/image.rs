//! A receiver's copy of one publisher's stream.

use std::net::SocketAddr;
use std::time::Duration;

use super::assembler::{Assembler, Untaken};
use super::ended::Ended;
use super::gaps::Gaps;
use super::reorder::ReorderBuffer;
use super::rtt::RoundTrip;
use super::{ReceiverConfig, ReceiverCounters, Shares, Sink};
use crate::liveness::Liveness;
use crate::wire::{
    Control, Data, DataFrame, FRAME_ALIGNMENT, Heartbeat, Nak, Rttm, Setup, Status,
    StatusExtension, StreamEnd,
};
use crate::{Address, EventKind, LossCause, PeerState, Position, Source, TermId, Terms, Time};

const STATUS_INTERVAL: Duration = Duration::from_millis(200);
/// A publisher that has sent no data for this long gives up most of its window.
const IDLE_AFTER: Duration = Duration::from_millis(100);

pub(super) struct Image<P> {
    pub source: Source,
    /// Where status messages and NAKs go.
    pub reply_to: SocketAddr,
    /// The stamp of the newest heartbeat.
    newest_stamp: Time,
    /// `None` for a stock publisher.
    epoch: Option<u32>,
    config: ReceiverConfig,
    terms: Terms,
    mtu: usize,
    joined_at: Position,
    /// Everything below this is in the sink. Status messages acknowledge it.
    delivered: Position,
    /// How many of its messages the program has taken. `None` while arrival counts as that.
    taken_count: Option<u64>,
    gaps: Gaps,
    reorder: ReorderBuffer,
    assembler: Assembler<P>,
    round_trip: RoundTrip,
    liveness: Liveness,
    active_until: Time,
    /// Whether its receiver counts it as active.
    pub is_counted: bool,
    echo_owed: Time,
    max_window: usize,
    window: usize,
    /// A status message goes out at this time, or when delivery reaches this position.
    status_at: Time,
    status_position: Position,
    end: Option<Position>,
    /// Reported once all that can still be delivered has been.
    loss: Option<LossCause>,
}

impl<P> Image<P> {
    pub fn new(
        config: ReceiverConfig,
        setup: &Setup,
        address: SocketAddr,
        start: Position,
        next_number: Option<u64>,
        now: Time,
    ) -> Self {
        let mut assembler = Assembler::new(setup.extension.is_some(), config.max_message_len);
        assembler.next_number = next_number;
        let log_len = setup.extension.map_or(usize::MAX, |block| block.log_len as usize);
        let max_window = config.max_window.min(setup.terms.term_len() / 2).min(log_len);
        Self {
            reply_to: address,
            newest_stamp: Time::ZERO,
            epoch: setup.extension.map(|block| block.epoch),
            source: Source {
                address: Address::Socket(address),
                stream: setup.stream,
                session: setup.session,
            },
            config,
            terms: setup.terms,
            mtu: setup.mtu,
            joined_at: start,
            delivered: start,
            taken_count: config.acknowledges_manually.then_some(0),
            gaps: Gaps::new(start, setup.terms.term_len()),
            reorder: ReorderBuffer::new(config.max_window),
            assembler,
            round_trip: RoundTrip::default(),
            liveness: Liveness::heard_at(now),
            active_until: Time::ZERO,
            is_counted: false,
            echo_owed: Time::ZERO,
            max_window,
            window: 0,
            status_at: Time::ZERO,
            status_position: start,
            end: None,
            loss: None,
        }
    }

    pub fn state(&self) -> PeerState {
        PeerState {
            address: self.source.address,
            position: self.delivered,
            head: self.gaps.high_water(),
            window: self.window,
            round_trip: self.round_trip.smoothed(),
            is_latest: self.config.is_latest,
        }
    }

    #[inline]
    pub fn handle_data(
        &mut self,
        mut data: Data<'_>,
        now: Time,
        sink: &mut impl Sink<Partial = P>,
        counters: &mut ReceiverCounters,
    ) {
        let (term_id, term_offset) = (TermId(data.first.term_id), data.first.term_offset);
        let Some(mut start) = self.terms.position(term_id, term_offset, self.delivered) else {
            counters.malformed += 1;
            return;
        };
        let term_end = start + start.left_in(self.terms.term_len());
        let mut takes_runs = true;
        while let Some(frame) = data.next() {
            let Some(frame) = frame.ok().filter(|frame| start + frame.header.span() <= term_end)
            else {
                counters.malformed += 1;
                break;
            };
            if !self.reorder.fits(&frame, start, self.delivered) {
                counters.overruns += 1;
                return self.note_overrun(start, now);
            }
            let mut end = start + frame.header.span();
            if !self.gaps.fill(start..end, now) {
                counters.duplicates += 1;
            } else if start == self.delivered
                && Self::take(&mut self.assembler, &mut self.loss, &self.source, &frame, sink)
            {
                if takes_runs && frame.header.is_whole() && self.gaps.high_water() == end {
                    let alike = data.alike(&frame, term_end - end);
                    let len = self.assembler.take_alike(alike, &self.source, sink) * (end - start);
                    // Looking again after each frame of a run that is refused would be quadratic.
                    takes_runs = len > 0 || alike.messages().len() == 0;
                    data.pass(len);
                    self.gaps.fill(end..end + len, now);
                    end += len;
                }
                self.delivered = end;
            } else {
                self.reorder.store(&frame, start);
            }
            start = end;
        }
        (self.liveness, self.active_until) = (Liveness::heard_at(now), now + IDLE_AFTER);
    }

    /// Flow control did not wait for this receiver. An ndwire publisher says when data is gone
    /// for good; a stock one keeps half a term and a message.
    fn note_overrun(&mut self, position: Position, now: Time) {
        let kept_len = self.terms.term_len() / 2 + self.terms.stock_max_message_len();
        if position - self.gaps.contiguous() <= kept_len {
            self.gaps.raise_high_water(position);
            self.liveness = Liveness::heard_at(now);
        } else if self.epoch.is_none() {
            self.lose(LossCause::Evicted);
        }
    }

    pub fn handle_heartbeat(&mut self, heartbeat: &Heartbeat, now: Time) {
        let position =
            self.terms.position(heartbeat.term_id, heartbeat.term_offset, self.delivered);
        let Some(position) = position else { return };
        if heartbeat.end == Some(StreamEnd::Revoked) {
            self.end = Some(position);
            if self.gaps.contiguous() < position {
                self.lose(LossCause::Aborted);
            }
        } else if position <= self.delivered + self.terms.term_len() {
            self.end = heartbeat.end.map(|_| position).or(self.end);
            self.gaps.raise_high_water(position);
            self.liveness = Liveness::heard_at(now);
            // The sender may be waiting: answer now, and again when all it has sent is delivered.
            self.status_at = Time::ZERO;
            (self.status_position, self.echo_owed) = (position, heartbeat.stamp);
        } else {
            self.note_overrun(position, now);
        }
    }

    /// Takes a SETUP for this session, which the sender repeats until it has a status message.
    pub fn handle_setup(&mut self, setup: &Setup, now: Time) {
        let epoch = setup.extension.map(|block| block.epoch);
        if setup.terms != self.terms {
            if self.epoch.is_some() && epoch > self.epoch {
                self.lose(LossCause::Evicted);
            }
            return;
        }
        self.epoch = self.epoch.and(self.epoch.max(epoch));
        if let Some(block) = setup.extension {
            self.liveness = Liveness::heard_at(now);
            if block.oldest > self.gaps.contiguous() {
                let narrow_path =
                    block.dropped_mtu.map(|mtu| LossCause::NarrowPath { mtu: mtu.into() });
                return self.lose(narrow_path.unwrap_or(LossCause::Evicted));
            }
        }
        self.status_at = Time::ZERO;
    }

    /// Replies to `from` from now on, if `frame` shows that an ndwire publisher has moved there.
    /// Returns the address before.
    pub fn follow_publisher(
        &mut self,
        frame: &Control<'_>,
        from: SocketAddr,
    ) -> Option<SocketAddr> {
        let is_current = match frame {
            Control::Setup(setup) => setup.terms == self.terms,
            Control::Heartbeat(heartbeat) if heartbeat.stamp > self.newest_stamp => {
                self.newest_stamp = heartbeat.stamp;
                true
            }
            _ => false,
        };
        (is_current && self.is_extended() && from != self.reply_to)
            .then(|| std::mem::replace(&mut self.reply_to, from))
    }

    /// Whether the publisher is ndwire.
    pub fn is_extended(&self) -> bool {
        self.epoch.is_some()
    }

    /// See [`StatusExtension::pending_count`].
    pub fn pending_count(&self) -> u64 {
        self.taken_count.map_or(0, |taken_count| self.assembler.message_count - taken_count)
    }

    /// Returns whether a status message is now due, because nothing is pending.
    pub fn acknowledge(&mut self, message_count: u64) -> bool {
        let pending_count = self.pending_count().saturating_sub(message_count);
        self.set_pending_count(pending_count);
        if pending_count == 0 {
            self.status_at = Time::ZERO;
        }
        pending_count == 0
    }

    pub fn set_pending_count(&mut self, pending_count: u64) {
        self.taken_count = Some(self.assembler.message_count.saturating_sub(pending_count));
    }

    pub fn handle_echo(&mut self, echo: &Rttm, now: Time) {
        if echo.receiver_id == self.config.id && echo.asked_at <= now {
            self.round_trip.sample(now - echo.asked_at);
        }
    }

    /// Delivers stored frames, about `quantum` bytes at most. Returns whether it delivered any.
    pub fn drain(&mut self, sink: &mut impl Sink<Partial = P>, quantum: usize) -> bool {
        let start = self.delivered;
        while self.has_backlog() && self.delivered - start < quantum {
            let Ok(frame) = self.reorder.frame(self.delivered, self.terms.term_len()) else {
                break;
            };
            if !Self::take(&mut self.assembler, &mut self.loss, &self.source, &frame, sink) {
                break;
            }
            self.delivered += frame.header.span();
        }
        self.delivered > start
    }

    /// Goes past gaps instead of asking for them, if this receiver is not reliable.
    #[inline]
    pub fn skip_gaps(&mut self, counters: &mut ReceiverCounters) {
        while !self.config.is_reliable
            && let Some(end) = self.gaps.abandon(self.delivered)
        {
            counters.unrepaired_bytes += (end - self.delivered) as u64;
            self.assembler.cancel();
            self.delivered = end;
        }
    }

    #[inline]
    pub fn is_active(&self, now: Time) -> bool {
        now < self.active_until
    }

    /// Whether frames that are in order wait for room in the sink.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.delivered < self.gaps.contiguous() && !matches!(self.loss, Some(LossCause::Refused(_)))
    }

    /// How the image has ended, once nothing more can be delivered.
    pub fn outcome(&mut self) -> Option<EventKind> {
        if self.has_backlog() {
            return None;
        }
        match self.end {
            Some(end) if self.delivered >= end && self.loss.is_none() => {
                let cut_short = self.assembler.progress().is_some();
                Some(if cut_short { EventKind::Lost(LossCause::Aborted) } else { EventKind::Left })
            }
            _ => self.loss.take().map(EventKind::Lost),
        }
    }

    /// Runs the timers.
    pub fn poll_control(
        &mut self,
        now: Time,
        shares: Shares,
        counters: &mut ReceiverCounters,
        send: &mut impl FnMut(SocketAddr, Control<'_>),
    ) {
        if self.loss.is_some() {
            return;
        }
        if now >= self.nak_deadline() {
            self.send_naks(now, counters, send);
        }
        if now < self.status_at && self.delivered < self.status_position {
            return;
        }
        let share = if self.is_active(now) { shares.active } else { shares.idle };
        let window = share.min(self.max_window).max(self.mtu) / FRAME_ALIGNMENT * FRAME_ALIGNMENT;
        // A publisher that has ended its stream need not stay while the sink is full.
        let has_all = self.end.is_some_and(|end| self.gaps.contiguous() >= end);
        if self.liveness.silence(now) >= self.config.peer_timeout && !has_all {
            return self.lose(LossCause::Silent(self.config.peer_timeout));
        }
        let is_first = std::mem::replace(&mut self.window, window) == 0;
        send(self.reply_to, Control::Status(self.status(false)));
        self.echo_owed = Time::ZERO;
        self.status_at = now + STATUS_INTERVAL;
        let quarter = self.delivered + window / 4;
        let awaited = Some(self.status_position).filter(|&awaited| awaited > self.delivered);
        self.status_position = awaited.map_or(quarter, |awaited| awaited.min(quarter));
        if is_first {
            self.measure_round_trip(now, send);
        }
    }

    pub fn deadline(&self) -> Time {
        if self.loss.is_some() { Time::NEVER } else { self.status_at.min(self.nak_deadline()) }
    }

    /// Until when it needs no turn, unless a packet comes.
    pub fn idle_until(&self) -> Time {
        let has_gap_to_skip = !self.config.is_reliable && self.delivered < self.gaps.high_water();
        if self.has_backlog() || has_gap_to_skip {
            return Time::ZERO;
        }
        self.deadline().min(if self.is_counted { self.active_until } else { Time::NEVER })
    }

    /// What is kept of the image when it is over.
    pub fn remains(&self, outcome: EventKind, now: Time) -> Ended {
        let Self { terms, epoch, delivered, .. } = *self;
        Ended {
            terms,
            epoch,
            delivered,
            next_number: self.assembler.next_number,
            goodbye: self.status(true),
            outcome,
            ended_at: now,
        }
    }

    pub fn progress(&self) -> Option<(usize, Option<usize>)> {
        self.assembler.progress()
    }

    pub fn status(&self, is_goodbye: bool) -> Status {
        let (term_id, term_offset) = self.terms.locate(self.delivered);
        let base = self.config.setup_request(self.source.stream, self.source.session);
        let (joined_at, echo, held_len) =
            (self.joined_at, self.echo_owed, self.gaps.held_beyond(self.delivered) as u32);
        let pending_count = self.pending_count();
        let extension = base.extension.map(|block| StatusExtension {
            joined_at,
            echo,
            held_len,
            pending_count,
            ..block
        });
        Status {
            term_id,
            term_offset,
            window: self.window as u32,
            wants_setup: false,
            is_goodbye,
            extension,
            ..base
        }
    }

    #[inline]
    fn nak_deadline(&self) -> Time {
        if self.config.is_reliable { self.gaps.deadline() } else { Time::NEVER }
    }

    fn lose(&mut self, cause: LossCause) {
        self.loss.get_or_insert(cause);
    }

    /// Borrows its fields one by one, so that `frame` may lie in the reorder buffer.
    #[inline(always)]
    fn take(
        assembler: &mut Assembler<P>,
        loss: &mut Option<LossCause>,
        source: &Source,
        frame: &DataFrame<'_>,
        sink: &mut impl Sink<Partial = P>,
    ) -> bool {
        match assembler.take(frame, source, sink) {
            Ok(()) => return true,
            Err(Untaken::NoRoom) => {}
            Err(Untaken::Refused(reason)) => *loss = Some(LossCause::Refused(reason)),
        }
        false
    }

    fn send_naks(
        &mut self,
        now: Time,
        counters: &mut ReceiverCounters,
        send: &mut impl FnMut(SocketAddr, Control<'_>),
    ) {
        let (Source { stream, session, .. }, address) = (self.source, self.reply_to);
        let (naks_before, limit) = (counters.naks, self.delivered + self.reorder.capacity());
        self.gaps.poll_naks(now, self.round_trip.retry(), |gap| {
            let (term_id, term_offset) = self.terms.locate(gap.start);
            let len = (gap.end.min(limit) - gap.start) as u32;
            if len > 0 {
                send(address, Control::Nak(Nak { stream, session, term_id, term_offset, len }));
                counters.naks += 1;
            }
        });
        if counters.naks > naks_before {
            self.measure_round_trip(now, send);
        }
    }

    fn measure_round_trip(&mut self, now: Time, send: &mut impl FnMut(SocketAddr, Control<'_>)) {
        if self.round_trip.poll_request(now) {
            let (Source { stream, session, .. }, address) = (self.source, self.reply_to);
            let receiver_id = self.config.id;
            let request = Rttm { stream, session, asked_at: now, receiver_id, is_request: true };
            send(address, Control::Rttm(request));
        }
    }
}
