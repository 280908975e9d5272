//! A publisher and a receiver whose datagrams are dropped, repeated, altered and made up.
#![no_main]

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use arbitrary::Arbitrary;
use ndwire_protocol::wire::{Control, Packet};
use ndwire_protocol::{
    Appender, Event, FlowControl, LocalLog, Network, Publisher, PublisherConfig, Receiver,
    ReceiverConfig, Run, Session, SessionId, Shares, Sink, Source, StreamId, TermId, Terms, Time,
};

const LOG_LEN: usize = 64 << 10;
const LONGEST_MESSAGE: usize = 20_000;
const MAX_IN_FLIGHT: usize = 512;

#[derive(Arbitrary, Debug)]
enum Action<'a> {
    Send(u16),
    Deliver(u8),
    Drop,
    Repeat,
    Delay,
    /// Overwrites a part of the next datagram.
    Alter(u8, &'a [u8]),
    Forge(&'a [u8], u8),
    Wait(u8),
    SetRoom(bool),
    Acknowledge(u8),
    Finish,
    Leave,
}

#[derive(Default)]
struct Wire(VecDeque<(Vec<u8>, u8)>);

impl Wire {
    fn put(&mut self, bytes: Vec<u8>) {
        self.0.push_back((bytes, 0));
        self.0.truncate(MAX_IN_FLIGHT);
    }
}

impl Network for Wire {
    fn send_runs(&mut self, _: SocketAddr, runs: &[Run<'_>]) -> usize {
        runs.iter()
            .flat_map(|run| run.bytes.chunks(run.datagram_len))
            .for_each(|it| self.put(it.to_vec()));
        runs.len()
    }

    fn send_control(&mut self, _: SocketAddr, frame: Control<'_>) {
        let mut bytes = Vec::new();
        frame.write(&mut bytes);
        assert!(Packet::parse(&bytes).is_ok(), "{frame:?}");
        self.put(bytes);
    }
}

/// Counts a message's bytes.
struct Counter {
    has_room: bool,
}

impl Sink for Counter {
    type Partial = usize;

    fn has_room(&mut self) -> bool {
        self.has_room
    }

    fn whole(&mut self, _: &Source, bytes: &[u8], _: u64) {
        assert!(bytes.len() <= LONGEST_MESSAGE);
    }

    fn begin(&mut self, len: Option<usize>) -> Result<usize, String> {
        assert!(len <= Some(LONGEST_MESSAGE));
        Ok(0)
    }

    fn extend(&mut self, len: &mut usize, bytes: &[u8]) -> Result<(), String> {
        *len += bytes.len();
        assert!(*len <= LONGEST_MESSAGE);
        Ok(())
    }

    fn finish(&mut self, _: &Source, _: usize, _: u64) {}

    fn admits_session(&self) -> bool {
        true
    }

    fn event(&mut self, _: Event) {}
}

fn address(number: u8) -> SocketAddr {
    ([127, 0, 0, 1], 1000 + u16::from(number % 4)).into()
}

libfuzzer_sys::fuzz_target!(|input: ([bool; 6], Vec<Action<'_>>)| {
    let (
        [takes_joins, is_latest, is_reliable, waits_for_all, acknowledges_manually, challenges],
        actions,
    ) = input;
    let (stream, peer_timeout) = (StreamId(1), Duration::from_secs(1));
    let terms = Terms::new(TermId(i32::MAX), LOG_LEN).unwrap();
    let session =
        Session { stream, id: SessionId(1), terms, mtu: 1408, overhead: 0, log_len: LOG_LEN };
    let flow_control = if waits_for_all { FlowControl::Min } else { FlowControl::Max };
    let mut publisher = Publisher::new(PublisherConfig {
        session,
        peer_timeout,
        flow_control,
        min_group_size: 0,
        takes_joins,
        max_subscribers: 3,
    });
    let config = ReceiverConfig {
        stream,
        id: 1,
        max_window: 16 << 10,
        max_message_len: LONGEST_MESSAGE,
        max_sessions: 3,
        peer_timeout,
        is_latest,
        is_reliable,
        group_tag: None,
        acknowledges_manually,
        challenge_seed: challenges.then_some(1),
    };
    let (mut receiver, mut appender) = (
        Receiver::new(config, Counter { has_room: true }),
        Appender::new(LocalLog::new(LOG_LEN), session),
    );
    if takes_joins {
        receiver.join(address(0));
    } else {
        publisher.add_destination(address(0), appender.log());
    }

    let (mut wire, mut now, mut is_finished) = (Wire::default(), Time::ZERO, false);
    for action in actions {
        let mut deliveries = 0;
        match action {
            Action::Send(len) => {
                if let Some(limits) = publisher.audience().limits.filter(|_| !is_finished) {
                    let message = vec![7; usize::from(len) % 8000];
                    appender.set_extended(limits.extended);
                    let _ = appender.append(&[&message], message.len());
                }
            }
            Action::Deliver(count) => deliveries = count % 16 + 1,
            Action::Drop => drop(wire.0.pop_front()),
            Action::Repeat => wire.0.extend(wire.0.front().cloned()),
            Action::Delay => wire.0.rotate_left(wire.0.len().min(1)),
            Action::Alter(at, bytes) => {
                let place =
                    wire.0.front_mut().into_iter().flat_map(|it| it.0.iter_mut().skip(at.into()));
                place.zip(bytes).for_each(|(old, new)| *old = *new);
            }
            Action::Forge(bytes, from) => wire.0.push_front((bytes.to_vec(), from)),
            Action::Wait(scale) => now = now + Duration::from_micros(1 << (scale % 21)),
            Action::SetRoom(has_room) => receiver.sink().has_room = has_room,
            Action::Acknowledge(count) => _ = receiver.acknowledge(session.id, count.into()),
            Action::Finish if !std::mem::replace(&mut is_finished, true) => {
                publisher.finish(appender.log())
            }
            Action::Finish => {}
            Action::Leave => receiver.leave(),
        }
        for _ in 0..deliveries {
            let Some((bytes, from)) = wire.0.pop_front() else { break };
            match Packet::parse(&bytes) {
                Ok(packet @ Packet::Control(frame)) if packet.is_for_sender() => {
                    publisher.handle_control(&frame, address(from), appender.log(), now);
                }
                Ok(packet) if packet.ids().0 == stream => {
                    receiver.handle_packet(packet, address(from), now, &mut |to, it| {
                        wire.send_control(to, it)
                    });
                }
                _ => {}
            }
        }
        publisher.transmit(appender.log(), &mut wire, now);
        appender.log().release(publisher.released());
        while publisher.poll_event().is_some() {}
        receiver.drain();
        let shares = Shares::new(1 << 20, receiver.publishers(), receiver.active_publishers(now));
        receiver.poll_control(now, shares, &mut |to, it| wire.send_control(to, it));
        std::hint::black_box((publisher.deadline(now), receiver.deadline()));
    }
});
