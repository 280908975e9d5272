//! Orders of events at a receiver, and of a stock receiver, that the simulator does not bring about.

use std::net::SocketAddr;
use std::time::Duration;

use ndwire_protocol::wire::{Control, Heartbeat, Packet, Rttm, Setup, Status, StreamEnd};
use ndwire_protocol::*;

struct Discard;

impl Sink for Discard {
    type Partial = ();

    fn has_room(&mut self) -> bool {
        true
    }

    fn whole(&mut self, _: &Source, _: &[u8], _: u64) {}

    fn begin(&mut self, _: Option<usize>) -> Result<(), String> {
        Ok(())
    }

    fn extend(&mut self, (): &mut (), _: &[u8]) -> Result<(), String> {
        Ok(())
    }

    fn finish(&mut self, _: &Source, (): (), _: u64) {}

    fn admits_session(&self) -> bool {
        true
    }

    fn event(&mut self, _: Event) {}
}

const STREAM: StreamId = StreamId(1);
const SESSION: SessionId = SessionId(1);
const NOW: Time = Time(1 << 40);

fn setup() -> Control<'static> {
    Control::Setup(Setup {
        stream: STREAM,
        session: SESSION,
        terms: Terms::new(TermId(0), 1 << 16).unwrap(),
        term_id: TermId(0),
        term_offset: 0,
        mtu: 1408,
        is_group: false,
        extension: None,
    })
}

fn create_config() -> ReceiverConfig {
    ReceiverConfig {
        stream: STREAM,
        id: 1,
        max_window: 1 << 16,
        max_message_len: 1 << 16,
        max_sessions: 1,
        peer_timeout: Duration::from_secs(10),
        is_latest: false,
        is_reliable: true,
        group_tag: None,
        acknowledges_manually: false,
        challenge_seed: None,
    }
}

/// It has had one publisher, and has yet to send its goodbye.
fn leaving_receiver() -> Receiver<Discard> {
    let mut receiver = Receiver::new(create_config(), Discard);
    let from = ([127, 0, 0, 1], 1).into();
    receiver.handle_packet(Packet::Control(setup()), from, NOW, &mut |_, _| {});
    receiver.leave();
    receiver
}

/// Gives it a frame and a turn, and returns how many goodbyes it sends.
fn goodbyes_after(receiver: &mut Receiver<Discard>, frame: Control<'_>) -> u32 {
    let (from, mut goodbyes) = (([127, 0, 0, 1], 1).into(), 0);
    let mut count = |_, frame: Control<'_>| {
        goodbyes += u32::from(matches!(frame, Control::Status(status) if status.is_goodbye));
    };
    receiver.handle_packet(Packet::Control(frame), from, NOW, &mut count);
    receiver.poll_control(NOW, Shares::new(1 << 16, 1, 1), &mut count);
    goodbyes
}

#[test]
fn a_setup_that_was_already_waiting_does_not_take_the_place_of_a_goodbye() {
    let mut receiver = leaving_receiver();
    assert_eq!((goodbyes_after(&mut receiver, setup()), receiver.has_left()), (1, false));
    assert_eq!((goodbyes_after(&mut receiver, setup()), receiver.has_left()), (0, true));
}

#[test]
fn an_end_that_was_already_waiting_gets_the_goodbye() {
    let mut receiver = leaving_receiver();
    let end = Control::Heartbeat(Heartbeat {
        stream: STREAM,
        session: SESSION,
        term_id: TermId(0),
        term_offset: 0,
        end: Some(StreamEnd::Finished),
        stamp: NOW,
    });
    assert_eq!((goodbyes_after(&mut receiver, end), receiver.has_left()), (1, true));
}

#[test]
fn a_challenged_publisher_connects_only_with_the_nonce_and_from_its_address() {
    let config = ReceiverConfig { challenge_seed: Some(5), ..create_config() };
    let (mut receiver, mut request) = (Receiver::new(config, Discard), None);
    let [from, other] = [1, 2].map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
    receiver.handle_packet(Packet::Control(setup()), from, NOW, &mut |to, frame| {
        let Control::Rttm(rttm) = frame else { panic!("{frame:?}") };
        request = (to == from).then_some(rttm);
    });
    let echo = Rttm { is_request: false, ..request.unwrap() };
    let wrong_echo = Rttm { receiver_id: config.id, ..echo };
    for (echo, from, publisher_count) in [(wrong_echo, from, 0), (echo, other, 0), (echo, from, 1)]
    {
        receiver.handle_packet(Packet::Control(Control::Rttm(echo)), from, NOW, &mut |_, _| {});
        assert_eq!(receiver.publishers(), publisher_count);
    }
}

struct NullNetwork;

impl Network for NullNetwork {
    fn send_runs(&mut self, _: SocketAddr, runs: &[Run<'_>]) -> usize {
        runs.len()
    }

    fn send_control(&mut self, _: SocketAddr, _: Control<'_>) {}
}

/// Its receiver id stays the same, and its closed image repeats the goodbye beside the new one.
#[test]
fn a_stock_subscriber_rejoins_on_the_same_socket() {
    let address = SocketAddr::from(([127, 0, 0, 1], 1));
    let (log_len, terms) = (1 << 16, Terms::new(TermId(0), 1 << 16).unwrap());
    let status = Status {
        stream: STREAM,
        session: SESSION,
        term_id: TermId(0),
        term_offset: 0,
        window: 1 << 15,
        receiver_id: 7,
        group_tag: None,
        wants_setup: false,
        is_goodbye: false,
        extension: None,
    };
    let goodbye = Status { is_goodbye: true, ..status };
    for (destination, takes_joins) in
        [(Some(address), false), (Some(([239, 0, 0, 1], 1).into()), false), (None, true)]
    {
        let log = LocalLog::new(log_len);
        let mut publisher = Publisher::new(PublisherConfig {
            session: Session {
                stream: STREAM,
                id: SESSION,
                terms,
                mtu: 1408,
                overhead: 0,
                log_len,
            },
            peer_timeout: Duration::from_secs(10),
            flow_control: FlowControl::Min,
            min_group_size: 0,
            takes_joins,
            max_subscribers: 1,
        });
        destination.into_iter().for_each(|to| assert!(publisher.add_destination(to, &log)));
        for period in 0..20 {
            let now = NOW + Duration::from_millis(200) * period;
            for status in
                [Some(status), (1..=5).contains(&period).then_some(goodbye)].into_iter().flatten()
            {
                publisher.handle_control(&Control::Status(status), address, &log, now);
                publisher.transmit(&log, &mut NullNetwork, now);
            }
        }
        let kinds = Vec::from_iter(std::iter::from_fn(|| Some(publisher.poll_event()?.kind)));
        assert_eq!(kinds, [EventKind::Arrived, EventKind::Left, EventKind::Arrived]);
    }
}
