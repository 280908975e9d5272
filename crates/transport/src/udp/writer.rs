//! The user's half of a publication over UDP: it writes the log, without a lock.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use ndwire_protocol::wire::DATA_HEADER_LEN;
use ndwire_protocol::{
    Appender, Audience, LogFull, LogWriter, Position, Publisher, PublisherConfig, Session,
    SessionId, Shortcut, StreamId, TermId, Terms,
};

use super::burst::Burst;
use super::companions;
use super::driver::Turn;
use super::engine::{Engine, OutletKey};
use super::names::{self, Named};
use super::outlet::{Notices, Outlet};
use super::port::Caller;
use super::probe;
use super::pump::Pump;
use crate::events::Events;
use crate::link::{Untaken, Writes};
use crate::publication::Lane;
use crate::stats::Probe;
use crate::wait::{Stop, Wait};
use crate::{Endpoint, HostPort, OpenError, Options, clock, random_id, ring};

type LogAppender = Appender<ring::Writer>;

pub(crate) struct Writer {
    /// `None` while the engine has it, to write owned messages.
    appender: Option<Box<LogAppender>>,
    /// Makes the headers in a [`Lane`].
    pub shortcut: Shortcut,
    caller: Caller,
    session: Session,
    audience: Audience,
    is_multicast: bool,
    /// Shorter messages take one frame, and there is a subscriber that takes them.
    short_below: usize,
    notices: Arc<Notices>,
    burst: Burst,
    /// The end of what the engine was last asked to send.
    handed_on: Position,
    /// Holds a claim that is longer than a frame.
    staging: Vec<u8>,
    endpoint: Box<Endpoint>,
}

impl Writer {
    pub fn open(
        endpoint @ Endpoint { port, options }: &Endpoint,
        stream: StreamId,
        takes_joins: bool,
    ) -> Result<Self, OpenError> {
        let Options { mtu, peer_timeout, flow_control, min_group_size, max_peers, .. } = *options;
        let overhead = options.overhead();
        // A stock subscriber may leave an eighth of a term unacknowledged.
        let log_len = options.log_len.max(options.term_len / 4);
        let terms = Terms::new(
            TermId(options.initial_term_id.unwrap_or(random_id() as i32)),
            options.term_len,
        );
        let terms = terms.expect("the options were checked");
        let (log_writer, log_reader) = ring::ring(log_len)?;
        let (caller, notices) = (Caller::new(port.clone(), options)?, Arc::<Notices>::default());
        let session = caller.driver().change(|engine| {
            let random = std::iter::repeat_with(|| SessionId(random_id() as i32 | 1));
            let mut ids = options
                .session_id
                .into_iter()
                .chain(random.take_while(|_| options.session_id.is_none()));
            let id = ids.find(|&id| engine.outlets.get((stream, id)).is_none())?;
            let session = Session { stream, id, terms, mtu: mtu - overhead, overhead, log_len };
            let config = PublisherConfig {
                session,
                peer_timeout,
                flow_control,
                min_group_size,
                takes_joins,
                max_subscribers: max_peers,
            };
            engine.outlets.insert(
                (stream, id),
                Outlet::new(Publisher::new(config), log_reader, notices.clone()),
            );
            Some(session)
        });
        let session = session
            .ok_or_else(|| OpenError::Taken(format!("this session id of stream {stream}")))?;
        let appender = Box::new(Appender::new(log_writer, session));
        Ok(Self {
            shortcut: appender.shortcut(),
            appender: Some(appender),
            caller,
            session,
            audience: Audience::default(),
            is_multicast: port.address().ip().is_multicast(),
            short_below: 0,
            notices,
            burst: Burst::default(),
            handed_on: Position(0),
            staging: Vec::new(),
            endpoint: endpoint.clone().into(),
        })
    }

    pub fn resolve(&self, place: &HostPort) -> Result<SocketAddr, OpenError> {
        place.resolve(&self.endpoint.options)
    }

    /// For an address that the program has named.
    pub fn add_destination(&self, to: SocketAddr) -> Result<bool, OpenError> {
        self.endpoint.options.check_peer(to)?;
        self.start_sending(self.caller.port.add_named_peer(to))
    }

    pub fn start_sending(&self, to: SocketAddr) -> Result<bool, OpenError> {
        self.endpoint.options.check_peer(to)?;
        let local = self.caller.port.address();
        if to.ip().is_multicast() != local.ip().is_multicast() || to.is_ipv4() != local.is_ipv4() {
            let reason = "it is of another kind (IPv4, IPv6, multicast) than the publication's own";
            return Err(OpenError::Address { text: to.to_string(), reason });
        }
        Ok(self.change(|outlet| outlet.publisher.add_destination(to, &outlet.log)))
    }

    pub fn remove_destination(&self, to: SocketAddr) -> bool {
        let to = self.caller.port.map_address(to);
        self.change(|outlet| outlet.publisher.remove_destination(to, &outlet.log))
    }

    pub fn follow_name(&self, place: &HostPort, current: Option<SocketAddr>) -> io::Result<()> {
        names::follow(
            Sending(self.key(), Arc::downgrade(&self.notices)),
            &self.caller.port,
            place,
            current,
            &self.endpoint.options,
        )
    }

    /// See [`Lane`]. There is one only for the part of a burst that is held back unclocked.
    pub fn lend_lane(&mut self) -> Option<Lane> {
        let appender = self.appender.as_mut()?;
        let (left, held_len) = self.burst.unclocked_room(appender.log().tail())?;
        let mut stretch = appender.log().stretch();
        stretch.len = appender.shortcut_len(stretch.len)?.min(held_len);
        self.shortcut = appender.shortcut();
        Some(Lane { stretch, len_limit: self.short_below, left })
    }

    pub fn catch_up(&mut self, lane: &Lane, count: u32) {
        let appender = self.appender.as_mut().expect("it lent the lane");
        appender.catch_up(&self.shortcut, lane.stretch.position);
        self.burst.held_unclocked(count);
    }

    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.notices.has_news.load(Ordering::Acquire)
    }

    /// Whether what this thread has committed will be sent without its help.
    #[inline(always)]
    pub fn is_turn_promised(&self) -> bool {
        self.caller.driver().is_promised()
    }

    /// Runs `write`. If the log is full, the padding that it may have written has to go out first.
    #[inline]
    fn try_write<T>(
        &mut self,
        write: impl FnOnce(&mut LogAppender) -> Result<T, LogFull>,
    ) -> Result<T, Untaken> {
        let outcome = write(self.appender()?);
        outcome.map_err(|LogFull| {
            self.hand_on();
            self.provoke_acknowledgement();
            Untaken::Full
        })
    }

    /// Commits the log, and has what is new in it sent at once.
    fn hand_on(&mut self) {
        let Some(log) = self.appender.as_mut().map(|appender| appender.log()) else { return };
        log.commit();
        if std::mem::replace(&mut self.handed_on, log.tail()) < log.tail() {
            self.caller.driver().send(self.key(), Turn::Send, clock::now());
        }
    }

    /// Gives a stock subscriber enough to consume that it acknowledges the messages so far.
    #[cold]
    fn provoke_acknowledgement(&mut self) {
        let step = self.audience.limits.map_or(0, |limits| limits.acknowledgement_step);
        let Some(appender) = self.appender.as_mut().filter(|_| step > 0) else { return };
        let acknowledged = Position(self.notices.acknowledged.load(Ordering::Acquire));
        // With more than a step outstanding, an acknowledgement comes by itself.
        if (1..=step).contains(&(appender.messages_end() - acknowledged))
            && appender.pad_past_messages(step)
        {
            appender.log().commit();
            self.caller.driver().send(self.key(), Turn::Send, clock::now());
        }
    }

    #[inline]
    fn appender(&mut self) -> Result<&mut LogAppender, LogFull> {
        if self.appender.is_none() {
            self.take_back_appender();
        }
        self.appender.as_deref_mut().ok_or(LogFull)
    }

    #[cold]
    fn take_back_appender(&mut self) {
        let pump = self.inspect(|outlet| outlet.pump.take_if(|pump| pump.is_idle()));
        self.appender = pump.map(Pump::into_appender);
        self.tell_appender();
    }

    #[cold]
    fn fetch_news(&mut self, events: &mut Events) {
        self.audience = self.inspect(|outlet| {
            self.notices.has_news.store(false, Ordering::Relaxed);
            outlet.events.move_to(events);
            outlet
                .pump
                .iter_mut()
                .filter_map(|pump| pump.refusal.take())
                .for_each(|it| events.refuse(it.into()));
            outlet.publisher.audience()
        });
        let longest =
            self.audience.limits.map(|it| it.max_message_len.min(self.max_in_place_len()));
        self.short_below = longest.map_or(0, |len| len + 1);
        self.tell_appender();
    }

    fn tell_appender(&mut self) {
        if let (Some(appender), Some(limits)) = (&mut self.appender, self.audience.limits) {
            appender.set_extended(limits.extended);
        }
    }

    /// Commits the log, and has it sent now or with the rest of its burst.
    #[inline]
    pub fn publish(&mut self) {
        let Some(appender) = &mut self.appender else { return };
        appender.log().commit();
        let tail = appender.log().tail();
        if !(self.burst.holds_unclocked(tail) && self.is_turn_promised()) {
            self.publish_by_the_clock(tail);
        }
    }

    #[inline(never)]
    fn publish_by_the_clock(&mut self, tail: Position) {
        let (driver, now) = (self.caller.driver(), clock::now());
        let copies = if self.is_multicast { 1 } else { self.audience.count };
        if self.burst.holds(tail, now, copies) && driver.is_promised() {
            return;
        }
        let is_burst = self.burst.is_on();
        driver.send(self.key(), if is_burst { Turn::Burst } else { Turn::Send }, now);
        companions::remember(driver);
        self.appender.iter_mut().for_each(|appender| appender.start_burst(is_burst));
        self.handed_on = tail;
        self.burst.sent(tail + (self.session.batch_len() - self.session.mtu), clock::now());
    }

    fn key(&self) -> OutletKey {
        (self.session.stream, self.session.id)
    }

    fn outlet<'a>(&self, engine: &'a mut Engine) -> &'a mut Outlet {
        let outlet = engine.outlets.wake(self.key()).expect("only its writer removes an outlet");
        outlet.log.refresh();
        outlet
    }

    fn inspect<T>(&self, look: impl FnOnce(&mut Outlet) -> T) -> T {
        self.caller.driver().inspect(|engine| look(self.outlet(engine)))
    }

    fn change<T>(&self, change: impl FnOnce(&mut Outlet) -> T) -> T {
        self.caller.driver().change(|engine| change(self.outlet(engine)))
    }
}

impl Writes for Writer {
    #[inline]
    fn max_offer_len(&self) -> usize {
        self.session.max_append_len()
    }

    #[inline]
    fn max_in_place_len(&self) -> usize {
        self.session.mtu - DATA_HEADER_LEN
    }

    #[inline]
    fn max_append_len(&self) -> usize {
        self.max_offer_len().min(ndwire_protocol::Run::MAX_LEN)
    }

    #[inline]
    fn update(&mut self, events: &mut Events) -> Audience {
        if self.has_news() {
            self.fetch_news(events);
        }
        self.audience
    }

    #[inline]
    fn append(&mut self, parts: &[&[u8]], len: usize) -> Result<(), Untaken> {
        self.try_write(|appender| appender.append(parts, len))?;
        self.publish();
        Ok(())
    }

    #[inline]
    fn claim(&mut self, len: usize) -> Result<(), Untaken> {
        if len <= self.max_in_place_len() {
            return self.try_write(|appender| appender.claim(len).map(|payload| payload.fill(0)));
        }
        self.try_write(|appender| appender.reserve(len))?;
        self.staging.clear();
        self.staging.resize(len, 0);
        Ok(())
    }

    #[inline]
    fn claimed(&mut self, len: usize) -> &mut [u8] {
        match self.appender.as_mut().filter(|appender| len <= appender.max_payload()) {
            Some(appender) => appender.claimed(len),
            None => &mut self.staging[..len],
        }
    }

    #[inline]
    fn commit_claim(&mut self, len: usize) {
        let Some(appender) = &mut self.appender else { return };
        if len <= appender.max_payload() {
            appender.commit_claim(len);
        } else {
            appender.append(&[&self.staging[..len]], len).expect("the claim reserved the room");
        }
        self.publish();
    }

    fn begin(&mut self, len: usize) -> Result<(), Untaken> {
        self.try_write(|appender| appender.begin(len))
    }

    /// Each batch is sent as it fills, while it is still in the cache.
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> usize {
        let Some(appender) = &mut self.appender else { return 0 };
        let stop = self.handed_on + (self.session.batch_len() - self.session.mtu + 1);
        let written = appender.write(bytes, stop);
        if written < bytes.len() {
            appender.log().commit();
            self.handed_on = appender.log().tail();
            self.caller.driver().send(self.key(), Turn::Send, clock::now());
        }
        written
    }

    fn is_log_full(&mut self) -> bool {
        let len = self.session.mtu * 2;
        self.appender.as_mut().is_none_or(|appender| !appender.log().has_room(len))
    }

    fn finish(&mut self) {
        self.appender.iter_mut().for_each(|appender| appender.finish());
        self.publish();
    }

    fn cancel(&mut self) {
        self.appender.iter_mut().for_each(|appender| appender.cancel());
        self.publish();
    }

    fn hand_over(&mut self, parts: &[Bytes], len: usize) -> Result<(), Untaken> {
        let (appender, batch_len) = (self.appender.take(), self.session.batch_len());
        companions::remember(self.caller.driver());
        self.change(|outlet| {
            if let Some(appender) = appender {
                outlet.pump = Some(Pump::new(appender, batch_len));
            }
            outlet
                .pump
                .as_mut()
                .filter(|pump| !pump.is_full())
                .map(|pump| pump.push(parts, len))
                .ok_or(Untaken::Full)
        })
    }

    fn is_pumping(&mut self) -> bool {
        self.appender().is_err()
    }

    fn is_flushed(&mut self) -> bool {
        self.provoke_acknowledgement();
        let end = self.appender().map(|appender| appender.messages_end());
        end.is_ok_and(|end| self.notices.acknowledged.load(Ordering::Acquire) >= end.0)
    }

    fn request_acknowledgement(&mut self) {
        self.change(|outlet| outlet.publisher.request_acknowledgement());
    }

    fn end(&mut self) {
        self.change(|outlet| outlet.publisher.finish(&outlet.log));
    }

    fn mark_cut_short(&mut self) {
        self.change(|outlet| outlet.publisher.cut_short(&outlet.log));
    }

    fn has_ended(&self) -> bool {
        self.inspect(|outlet| outlet.publisher.is_closed())
    }

    fn poll(&mut self) {
        self.caller.poll();
    }

    fn pause(&mut self, wait: &mut Wait) -> Result<(), Stop> {
        self.caller.pause(wait, self.progress())
    }

    fn check_interrupt(&mut self) -> Result<(), Stop> {
        self.caller.pacer.check_interrupt(clock::now())
    }

    fn socket_error(&self) -> Option<String> {
        self.caller.driver().inspect(|engine| probe::socket_error(engine, Some(self.key())))
    }

    fn progress(&self) -> u64 {
        self.notices.progress.load(Ordering::Relaxed)
    }

    fn probe(&self) -> Probe {
        probe::of_publication(self.caller.driver(), self.key())
    }

    fn endpoint(&self) -> Option<&Endpoint> {
        Some(&self.endpoint)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.change(|outlet| match outlet.pump.as_ref().is_some_and(|pump| !pump.is_idle()) {
            true => outlet.publisher.cut_short(&outlet.log),
            false => outlet.publisher.abort(&outlet.log),
        });
        drop(self.caller.driver().inspect(|engine| engine.outlets.remove(self.key())));
    }
}

/// The notices tell this publication from a later one with its session id.
struct Sending(OutletKey, Weak<Notices>);

impl Named for Sending {
    fn is_alone(&self, engine: &mut Engine) -> Option<bool> {
        self.1
            .upgrade()
            .and(engine.outlets.get(self.0))
            .map(|outlet| outlet.publisher.audience().count == 0)
    }

    fn point(&self, engine: &mut Engine, from: Option<SocketAddr>, to: SocketAddr) {
        if let Some(Outlet { publisher, log, .. }) =
            self.1.upgrade().and(engine.outlets.wake(self.0))
        {
            publisher.add_destination(to, log);
            if let Some(from) = from {
                publisher.remove_destination(from, log);
            }
        }
    }
}
