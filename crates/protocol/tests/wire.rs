//! The bytes on the wire, against layouts written out by hand from Aeron's format.

use std::net::SocketAddr;
use std::time::Duration;

use ndwire_protocol::wire::*;
use ndwire_protocol::*;

const STREAM: StreamId = StreamId(7);
const SESSION: SessionId = SessionId(-2);

fn words(words: &[i32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// The second word of every frame: version 0, flags and type.
const fn kind(flags: i32, kind: i32) -> i32 {
    flags << 8 | kind << 16
}

fn session(term_len: usize) -> Session {
    let terms = Terms::new(TermId(i32::MAX), term_len).unwrap();
    Session { stream: STREAM, id: SESSION, terms, mtu: 1408, overhead: 0, log_len: 1 << 20 }
}

fn assert_layout(frame: Control<'_>, expected: &[u8]) {
    let mut bytes = Vec::new();
    frame.write(&mut bytes);
    assert_eq!(bytes, expected);
    assert_eq!(Packet::parse(expected), Ok(Packet::Control(frame)));
}

fn status(window: u32) -> Status {
    Status {
        group_tag: None,
        stream: STREAM,
        session: SESSION,
        term_id: TermId(i32::MAX),
        term_offset: 0,
        window,
        receiver_id: 9,
        wants_setup: false,
        is_goodbye: false,
        extension: None,
    }
}

/// A log that never wraps.
#[derive(Default)]
struct Tape {
    bytes: Vec<u8>,
    tail: Position,
}

impl LogWriter for Tape {
    fn tail(&self) -> Position {
        self.tail
    }

    fn has_room(&mut self, _: usize) -> bool {
        true
    }

    fn vacant(&mut self, len: usize) -> &mut [u8] {
        self.bytes.resize(self.tail.0 as usize + len, 0xEE);
        &mut self.bytes[self.tail.0 as usize..]
    }

    fn advance(&mut self, len: usize) {
        self.vacant(len);
        self.tail += len;
    }
}

impl LogReader for Tape {
    fn committed(&self) -> Position {
        self.tail
    }

    fn bytes_from(&self, start: Position) -> &[u8] {
        &self.bytes[start.0 as usize..self.tail.0 as usize]
    }
}

struct RunCounter(usize);

impl Network for RunCounter {
    fn send_runs(&mut self, _: SocketAddr, runs: &[Run<'_>]) -> usize {
        self.0 += runs.len();
        runs.len()
    }

    fn send_control(&mut self, _: SocketAddr, _: Control<'_>) {}
}

/// How many runs a publisher sends after each of `frames` from its receiver.
fn runs_after<const N: usize>(
    session: Session,
    log: &Tape,
    frames: [Control<'_>; N],
) -> [usize; N] {
    let (peer_timeout, flow_control) = (Duration::from_secs(1), FlowControl::Min);
    let config = PublisherConfig {
        session,
        peer_timeout,
        flow_control,
        min_group_size: 0,
        takes_joins: false,
        max_subscribers: 1,
    };
    let (mut publisher, peer) = (Publisher::new(config), "127.0.0.1:1".parse().unwrap());
    publisher.add_destination(peer, log);
    frames.map(|frame| {
        let mut counter = RunCounter(0);
        publisher.handle_control(&frame, peer, log, Time::ZERO);
        publisher.transmit(log, &mut counter, Time::ZERO);
        counter.0
    })
}

#[test]
fn control_frames_have_aerons_layouts() {
    let (stream, session, term_id, term_offset) = (STREAM, SESSION, TermId(6), 64);
    let terms = Terms::new(TermId(5), 1 << 16).unwrap();
    assert_layout(
        Control::Setup(Setup {
            is_group: false,
            stream,
            session,
            terms,
            term_id,
            term_offset,
            mtu: 1408,
            extension: None,
        }),
        &words(&[40, kind(0, 5), 64, -2, 7, 5, 6, 1 << 16, 1408, 0]),
    );
    assert_layout(
        Control::Status(Status { term_id, term_offset, is_goodbye: true, ..status(4096) }),
        &words(&[36, kind(0x40, 3), -2, 7, 6, 64, 4096, 9, 0]),
    );
    assert_layout(
        Control::Status(Status { term_id, term_offset, group_tag: Some(-3), ..status(4096) }),
        &words(&[44, kind(0, 3), -2, 7, 6, 64, 4096, 9, 0, -3, -1]),
    );
    assert_layout(
        Control::Nak(Nak { stream, session, term_id, term_offset, len: 96 }),
        &words(&[28, kind(0, 2), -2, 7, 6, 64, 96]),
    );
    let end = Some(StreamEnd::Finished);
    assert_layout(
        Control::Heartbeat(Heartbeat {
            stream,
            session,
            term_id,
            term_offset,
            end,
            stamp: Time::ZERO,
        }),
        &words(&[0, kind(0xE0, 1), 64, -2, 7, 6, 0, 0]),
    );
    assert_layout(
        Control::Rttm(Rttm {
            stream,
            session,
            asked_at: Time(3),
            receiver_id: 9,
            is_request: true,
        }),
        &words(&[40, kind(0x80, 6), -2, 7, 3, 0, 0, 0, 9, 0]),
    );
    assert_layout(
        Control::Reject(Reject { stream, session, receiver_id: 9, reason: b"no" }),
        &[&words(&[42, kind(0, 4), -2, 7, 9, 0, 0, 0, 13, 2])[..], b"no"].concat(),
    );
}

#[test]
fn an_extension_lies_beyond_the_frame_length() {
    let extension = Some(StatusExtension {
        joined_at: Position(32),
        max_message_len: 1000,
        echo: Time(5),
        held_len: 96,
        stream: STREAM,
        is_latest: true,
        pending_count: 7,
    });
    let mut bytes = Vec::new();
    Control::Status(Status { extension, ..status(64) }).write(&mut bytes);
    assert_eq!(&bytes[36..40], b"NDW1");
    assert_eq!(
        Packet::parse(&bytes),
        Ok(Packet::Control(Control::Status(Status { extension, ..status(64) })))
    );
    assert_eq!(Packet::parse(&bytes[..36]), Ok(Packet::Control(Control::Status(status(64)))));
}

#[test]
fn three_thousand_bytes_make_three_fragments() {
    let mut appender = Appender::new(Tape::default(), session(1 << 16));
    appender.append(&[&[1; 3000]], 3000).unwrap();
    let log = appender.log();
    assert_eq!(log.tail, Position(3104));
    // The reserved value has the message's length, and then its number.
    for (offset, len, flags, reserved) in
        [(0, 1408, 0x80, 3000), (1408, 1408, 0, 0), (2816, 280, 0x40, 1)]
    {
        let header = words(&[len, kind(flags, 1), offset, -2, 7, i32::MAX, reserved, 0]);
        assert_eq!(log.bytes[offset as usize..][..32], header);
    }
    assert_eq!(log.bytes[3096..], [0; 8], "alignment bytes are cleared");
}

#[test]
fn a_stock_peer_gets_a_pad_header_and_the_message_in_the_next_term() {
    let session = session(1 << 16);
    let mut appender = Appender::new(Tape::default(), session);
    for _ in 0..8 {
        appender.append(&[&[1; 8192]], 8192).unwrap();
    }
    let pad_at = 7 * 8384;
    let log = &appender.log().bytes;
    assert_eq!(log[pad_at..][..12], words(&[(1 << 16) - pad_at as i32, kind(0xC0, 0), 58688]));
    assert_eq!(log[1 << 16..][..24], words(&[1408, kind(0x80, 1), 0, -2, 7, i32::MIN]));
}

#[test]
fn a_burst_of_any_sizes_leaves_in_full_batches() {
    let (session, mut rng) = (session(1 << 24), fastrand::Rng::with_seed(1));
    for sizes in [32..33, 2000..2001, 0..3000] {
        let mut appender = Appender::new(Tape::default(), session);
        appender.set_extended(true);
        appender.start_burst(true);
        while appender.log().tail.0 < 3 * 46 * 1408 {
            let len = rng.usize(sizes.clone());
            appender.append(&[&vec![0; len]], len).unwrap();
        }
        let [runs] = runs_after(session, appender.log(), [Control::Status(status(1 << 20))]);
        assert!((3..=4).contains(&runs), "{sizes:?}: {runs} runs");
    }
}

#[test]
fn positions_survive_term_ids_that_wrap_twice() {
    let terms = session(1 << 16).terms;
    let position = Position((3 << 32 | 5) << 16 | 96);
    let (id, offset) = terms.locate(position);
    assert_eq!(terms.position(id, offset, Position(position.0 - 500_000)), Some(position));
    assert_eq!(terms.position(TermId(i32::MAX - 1), 0, Position(0)), None);
    assert_eq!(terms.position(id, 97, position), None);
}

#[test]
fn a_nak_that_points_into_a_payload_repairs_nothing() {
    let session = session(1 << 16);
    let mut appender = Appender::new(Tape::default(), session);
    let false_pad = words(&[1 << 30, kind(0xC0, 0), 32, -2, 7, i32::MAX, 0, 0]);
    appender.append(&[&false_pad], 32).unwrap();
    let term_id = TermId(i32::MAX);
    let nak = Nak { stream: STREAM, session: SESSION, term_id, term_offset: 32, len: u32::MAX };
    let frames = [
        Control::Status(status(1 << 20)),
        Control::Nak(nak),
        Control::Nak(Nak { term_offset: 0, ..nak }),
    ];
    assert_eq!(runs_after(session, appender.log(), frames), [1, 0, 1]);
}

#[test]
fn bad_datagrams_name_their_fault() {
    let setup = |term_len, mtu| words(&[40, kind(0, 5), 0, 1, 1, 0, 0, term_len, mtu, 0]);
    assert_eq!(Packet::parse(&[0; 7]), Err(Malformed::Truncated));
    assert_eq!(Packet::parse(&setup(1 << 16, 1408)[..39]), Err(Malformed::Truncated));
    assert_eq!(Packet::parse(&words(&[8, 1])), Err(Malformed::Version(1)));
    assert_eq!(Packet::parse(&words(&[8, kind(0, 12)])), Err(Malformed::Kind(12)));
    assert_eq!(Packet::parse(&setup(70_000, 1408)), Err(Malformed::Field("term length")));
    assert_eq!(Packet::parse(&setup(1 << 16, 1400)), Err(Malformed::Field("MTU")));
}
