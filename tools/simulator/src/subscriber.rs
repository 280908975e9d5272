//! A simulated subscriber: the engine, a bounded inbox, and a user who empties it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use ndwire_protocol::wire::Packet;
use ndwire_protocol::{Event, Receiver, ReceiverConfig, SessionId, Shares, Sink, Source, Time};

use crate::ledger::Ledger;
use crate::network::{Network, publisher_address, subscriber_address};
use crate::publisher::STREAM;
use crate::{Scenario, Topology, Want};

/// How long a leaving subscriber waits for its goodbye to be confirmed.
const LINGER: Duration = Duration::from_millis(500);

enum Item {
    Message(Source, Vec<u8>, u64),
    Event(Event),
}

pub struct Inbox {
    fresh: Vec<Item>,
    /// The number of unread messages of each session.
    unread: BTreeMap<SessionId, u64>,
    capacity: usize,
}

impl Sink for Inbox {
    type Partial = Vec<u8>;

    fn has_room(&mut self) -> bool {
        self.unread.values().sum::<u64>() < self.capacity as u64
    }

    fn whole(&mut self, source: &Source, bytes: &[u8], skipped: u64) {
        self.finish(source, bytes.to_vec(), skipped);
    }

    fn begin(&mut self, _len: Option<usize>) -> Result<Vec<u8>, String> {
        Ok(Vec::new())
    }

    fn extend(&mut self, partial: &mut Vec<u8>, bytes: &[u8]) -> Result<(), String> {
        partial.extend_from_slice(bytes);
        Ok(())
    }

    fn finish(&mut self, source: &Source, partial: Vec<u8>, skipped: u64) {
        assert!(self.has_room(), "a message was put in a full sink");
        *self.unread.entry(source.session).or_default() += 1;
        self.fresh.push(Item::Message(*source, partial, skipped));
    }

    fn admits_session(&self) -> bool {
        true
    }

    fn event(&mut self, event: Event) {
        self.fresh.push(Item::Event(event));
    }
}

pub struct Subscriber {
    pub receiver: Receiver<Inbox>,
    pub paused_until: Time,
    pub user_paused_until: Time,
    pub address: SocketAddr,
    acknowledges_manually: bool,
    index: usize,
    gone_at: Time,
    window: usize,
}

impl Subscriber {
    /// Its group tag is its index.
    pub fn new(scenario: &Scenario, index: usize, id: u64) -> Self {
        let config = ReceiverConfig {
            stream: STREAM,
            id,
            max_window: scenario.window,
            max_message_len: scenario.longest_message,
            max_sessions: 64,
            peer_timeout: scenario.peer_timeout,
            is_latest: scenario.subscribers[index] == Want::Latest,
            is_reliable: scenario.subscribers[index] != Want::Unreliable,
            group_tag: Some(index as i64),
            acknowledges_manually: scenario.acknowledges_manually
                && scenario.subscribers[index] != Want::Latest,
            challenge_seed: scenario.challenges.then_some(!id),
        };
        let capacity = if config.is_latest { usize::MAX } else { scenario.inbox_len };
        let mut receiver =
            Receiver::new(config, Inbox { fresh: Vec::new(), unread: BTreeMap::new(), capacity });
        if scenario.topology == Topology::Fanout {
            receiver.join(publisher_address(0));
        }
        Self {
            receiver,
            paused_until: Time::ZERO,
            user_paused_until: Time::ZERO,
            address: subscriber_address(index),
            acknowledges_manually: config.acknowledges_manually,
            index,
            gone_at: Time::NEVER,
            window: scenario.window,
        }
    }

    pub fn leave(&mut self, now: Time) {
        if !self.acknowledges_manually {
            for (session, message_count) in std::mem::take(&mut self.receiver.sink().unread) {
                self.receiver.mark_unread(session, message_count);
            }
        }
        self.receiver.leave();
        self.gone_at = self.gone_at.min(now + LINGER);
    }

    /// `None` unless it has said goodbye.
    pub fn count_untaken(&self) -> Option<u64> {
        (self.gone_at < Time::NEVER)
            .then(|| self.receiver.count_pending() + self.receiver.count_undelivered())
    }

    pub fn is_gone(&self, now: Time) -> bool {
        now >= self.gone_at || self.receiver.has_left()
    }

    pub fn step(&mut self, net: &mut Network, ledger: &mut Ledger, now: Time) {
        if now < self.paused_until {
            return;
        }
        let here = self.address;
        while let Some(datagram) = net.receive(here, now) {
            let packet = Packet::parse(&datagram.bytes).expect("a well-formed datagram");
            self.receiver.handle_packet(packet, datagram.from, now, &mut |to, frame| {
                net.send_control(here, to, frame, now)
            });
        }
        loop {
            if now >= self.user_paused_until {
                let taken = std::mem::take(&mut self.receiver.sink().unread);
                for (session, message_count) in
                    taken.into_iter().filter(|_| self.acknowledges_manually)
                {
                    self.receiver.acknowledge(session, message_count);
                }
            }
            if !self.receiver.drain()
                && (self.receiver.sink().unread.is_empty() || now < self.user_paused_until)
            {
                break;
            }
        }
        let shares = Shares::new(
            self.window,
            self.receiver.publishers(),
            self.receiver.active_publishers(now),
        );
        self.receiver
            .poll_control(now, shares, &mut |to, frame| net.send_control(here, to, frame, now));
        assert_eq!(self.receiver.counters().malformed, 0);
        for item in self.receiver.sink().fresh.drain(..) {
            match item {
                Item::Message(source, bytes, skipped) => {
                    ledger.received(self.index, source.session, &bytes, skipped)
                }
                Item::Event(event) => ledger.subscriber_event(self.index, event),
            }
        }
    }

    pub fn deadline(&self, now: Time) -> Time {
        if now < self.paused_until {
            return self.paused_until;
        }
        let user = Some(self.user_paused_until).filter(|&at| at > now).unwrap_or(Time::NEVER);
        self.receiver.deadline().min(user).min(self.gone_at)
    }
}
