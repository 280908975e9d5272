//! A simulated publisher: a user who sends in every way there is, and the engine under them.

use std::net::SocketAddr;

use fastrand::Rng;
use ndwire_protocol::wire::{Control, Packet};
use ndwire_protocol::{
    Appender, LocalLog, Position, PublisherConfig, Run, Session, SessionId, StreamId, TermId,
    Terms, Time, seal,
};

use crate::ledger::{Ledger, SHORTEST_MESSAGE, content};
use crate::network::{Network, group_address, publisher_address, subscriber_address};
use crate::{Scenario, Topology};

pub const STREAM: StreamId = StreamId(1);

/// A message that is being written piece by piece.
struct Streaming {
    bytes: Vec<u8>,
    written: usize,
    cancel_at: Option<usize>,
}

struct Socket<'a> {
    net: &'a mut Network,
    rng: &'a mut Rng,
    address: SocketAddr,
    mtu: usize,
    now: Time,
}

impl ndwire_protocol::Network for Socket<'_> {
    fn send_runs(&mut self, to: SocketAddr, runs: &[Run<'_>]) -> usize {
        // Now and then the socket is full.
        let count = runs.iter().take_while(|_| self.rng.u8(..50) > 0).count();
        for run in &runs[..count] {
            assert!(
                run.datagram_len <= self.mtu
                    && run.bytes.len() <= run.datagram_len * Run::MAX_DATAGRAMS
            );
            run.bytes
                .chunks(run.datagram_len)
                .for_each(|it| self.net.send(self.address, to, it, self.now));
        }
        count
    }

    fn send_control(&mut self, to: SocketAddr, frame: Control<'_>) {
        self.net.send_control(self.address, to, frame, self.now);
    }
}

pub struct Publisher {
    pub engine: ndwire_protocol::Publisher,
    pub paused_until: Time,
    /// When it had everything acknowledged.
    pub flushed_at: Option<Time>,
    pub address: SocketAddr,
    session: Session,
    appender: Appender<LocalLog>,
    rng: Rng,
    awaited: usize,
    messages_left: u64,
    next_message_at: Time,
    streaming: Option<Streaming>,
}

impl Publisher {
    /// `serial` is different for each publisher of a run.
    pub fn new(scenario: &Scenario, serial: usize, mut rng: Rng) -> Self {
        // Half of the streams wrap their term ids at once.
        let initial_id = TermId(if rng.bool() { i32::MAX } else { rng.i32(..) });
        let session = Session {
            stream: STREAM,
            id: SessionId(serial as i32 + 1),
            terms: Terms::new(initial_id, scenario.term_len).expect("a valid term length"),
            mtu: scenario.mtu,
            overhead: scenario.keying.map_or(0, |_| seal::OVERHEAD),
            log_len: scenario.log_len,
        };
        let Scenario { peer_timeout, flow_control, topology, .. } = *scenario;
        let takes_joins = topology == Topology::Fanout;
        let config = PublisherConfig {
            session,
            peer_timeout,
            flow_control,
            min_group_size: 0,
            takes_joins,
            max_subscribers: 64,
        };
        let (mut engine, log) =
            (ndwire_protocol::Publisher::new(config), LocalLog::new(scenario.log_len));
        let destinations = match topology {
            Topology::Unicast => (0..scenario.subscribers.len()).map(subscriber_address).collect(),
            Topology::Multicast => vec![group_address()],
            Topology::Fanout => Vec::new(),
        };
        destinations.into_iter().for_each(|to| assert!(engine.add_destination(to, &log)));
        Self {
            engine,
            paused_until: Time::ZERO,
            flushed_at: None,
            address: publisher_address(if takes_joins { 0 } else { serial }),
            session,
            appender: Appender::new(log, session),
            rng,
            awaited: scenario.awaited,
            messages_left: scenario.messages,
            next_message_at: Time::ZERO,
            streaming: None,
        }
    }

    pub fn step(&mut self, scenario: &Scenario, net: &mut Network, ledger: &mut Ledger, now: Time) {
        if now < self.paused_until || self.engine.is_closed() {
            return;
        }
        while let Some(datagram) = net.receive(self.address, now) {
            match Packet::parse(&datagram.bytes).expect("a well-formed datagram") {
                Packet::Control(frame) => {
                    self.engine.handle_control(&frame, datagram.from, self.appender.log(), now)
                }
                Packet::Data(_) => panic!("a receiver sent data"),
            }
        }
        loop {
            self.transmit(net, ledger, now);
            if std::iter::from_fn(|| self.use_once(scenario, ledger, now).then_some(())).count()
                == 0
            {
                break;
            }
        }
        if self.engine.is_closed() {
            ledger.publisher_closed(self.session.id);
        }
    }

    pub fn deadline(&self, now: Time) -> Time {
        let user = Some(self.next_message_at).filter(|&at| at > now).unwrap_or(Time::NEVER);
        match self.engine.is_closed() {
            true => Time::NEVER,
            false if now < self.paused_until => self.paused_until,
            false => self.engine.deadline(now).min(user),
        }
    }

    fn transmit(&mut self, net: &mut Network, ledger: &mut Ledger, now: Time) {
        let mut socket =
            Socket { net, rng: &mut self.rng, address: self.address, mtu: self.session.mtu, now };
        self.engine.transmit(self.appender.log(), &mut socket, now);
        self.appender.start_burst(self.rng.bool());
        self.appender.log().release(self.engine.released());
        while let Some(event) = self.engine.poll_event() {
            let has_lost_all = event.is_loss() && self.engine.audience().count == 0;
            ledger.publisher_event(event, self.streaming.is_some());
            // As in the transport, a message fails when its last subscriber is lost.
            if has_lost_all && self.streaming.take().is_some() {
                self.appender.cancel();
            }
        }
    }

    /// One call by the user. False when they have to wait.
    fn use_once(&mut self, scenario: &Scenario, ledger: &mut Ledger, now: Time) -> bool {
        if let Some(streaming) = self.streaming.take() {
            return self.stream_on(streaming, ledger);
        }
        if self.messages_left == 0 {
            let closes = self.flushed_at.is_none()
                && self.engine.acknowledged() >= self.appender.messages_end();
            if closes {
                self.flushed_at = Some(now);
                self.engine.finish(self.appender.log());
            }
            return closes;
        }
        let audience = self.engine.audience();
        let Some(peer) = audience
            .limits
            .filter(|_| now >= self.next_message_at && audience.count >= self.awaited)
        else {
            return false;
        };
        self.awaited = 1;
        self.appender.set_extended(peer.extended);
        let len =
            self.rng.usize(SHORTEST_MESSAGE..=scenario.longest_message.min(peer.max_message_len));
        let started = self.start(len, scenario.cancel_chance, ledger).is_some();
        if started {
            self.messages_left -= 1;
            self.next_message_at = now + scenario.longest_pause.mul_f64(self.rng.f64());
        }
        started
    }

    fn start(&mut self, len: usize, cancel_chance: f64, ledger: &mut Ledger) -> Option<()> {
        let (session, cancels) = (self.session.id, self.rng.f64() < cancel_chance);
        let bytes = || content(session, ledger.next_number(session), len);
        if len <= self.appender.max_payload() && self.rng.bool() {
            self.appender.claim(len).ok()?.copy_from_slice(&bytes());
            if cancels {
                return Some(());
            }
            self.appender.commit_claim(len);
        } else if len <= self.session.max_append_len() && !cancels && self.rng.bool() {
            self.appender.reserve(len).ok()?;
            let bytes = bytes();
            let (head, tail) = bytes.split_at(self.rng.usize(..=len));
            self.appender.append(&[head, tail], len).expect("the room was reserved");
        } else {
            self.appender.begin(len).ok()?;
            let cancel_at = cancels.then(|| self.rng.usize(..=len));
            self.streaming = Some(Streaming { bytes: bytes(), written: 0, cancel_at });
            return Some(());
        }
        ledger.sent(session, len);
        Some(())
    }

    fn stream_on(&mut self, mut streaming: Streaming, ledger: &mut Ledger) -> bool {
        let rest = &streaming.bytes[streaming.written..];
        if streaming.cancel_at.is_some_and(|at| streaming.written >= at) {
            self.appender.cancel();
        } else if rest.is_empty() {
            self.appender.finish();
            ledger.sent(self.session.id, streaming.bytes.len());
        } else {
            let piece = &rest[..self.rng.usize(1..=rest.len())];
            let written = self.appender.write(piece, Position(u64::MAX));
            streaming.written += written;
            self.streaming = Some(streaming);
            return written > 0;
        }
        true
    }
}
