//! What a gate promises, with datagrams carried by hand.

use std::net::SocketAddr;
use std::time::Duration;

use ndwire_protocol::Time;
use ndwire_protocol::seal::{Doubt, Gate, GateConfig, Mismatch, Opened, Path, Secret, Unkeyed};

type Datagram = Vec<u8>;

const START: Time = Time(1 << 40);

struct End {
    gate: Gate,
    address: SocketAddr,
    now: Time,
    received: Vec<Datagram>,
}

impl End {
    fn new(port: u16, key: u8, seed: u8, config: GateConfig) -> Self {
        let gate = Gate::new(&Secret::new(&[key; 32]), Secret::new(&[seed; 32]), config, START);
        Self { gate, address: ([127, 0, 0, 1], port).into(), now: START, received: Vec::new() }
    }

    fn path(&self, remote: SocketAddr) -> Path {
        Path { remote, local: self.address }
    }

    fn send(&mut self, to: &Self, bytes: &[u8]) -> Vec<Datagram> {
        let mut out = Vec::new();
        self.gate.send(self.path(to.address), bytes, self.now, &mut |it| out.push(it.to_vec()));
        out
    }

    fn seal(&mut self, to: &Self, bytes: &[u8]) -> Datagram {
        self.send(to, bytes).pop().unwrap()
    }

    fn take(&mut self, from: SocketAddr, datagram: &[u8]) -> Vec<Datagram> {
        self.take_on(self.path(from), datagram)
    }

    fn take_on(&mut self, path: Path, datagram: &[u8]) -> Vec<Datagram> {
        let (mut out, mut room) = (Vec::new(), [0; 256]);
        let answer = &mut |it: &[u8]| out.push(it.to_vec());
        if let Opened::Datagram(plain) = self.gate.open(datagram, path, &mut room, self.now, answer)
        {
            self.received.push(plain.to_vec());
        }
        out
    }

    /// Sends `bytes`, and carries datagrams both ways until none is left. Returns them all.
    fn tell(&mut self, other: &mut Self, bytes: &[u8]) -> Vec<Datagram> {
        let (mut all, mut flight) = (Vec::new(), self.send(other, bytes));
        let (mut from, mut to) = (self, other);
        while !flight.is_empty() {
            all.extend(flight.iter().cloned());
            flight = flight.iter().flat_map(|it| to.take(from.address, it)).collect();
            (from, to) = (to, from);
        }
        all
    }

    fn wait(&mut self, other: &mut Self, span: Duration) {
        (self.now, other.now) = (self.now + span, other.now + span);
    }
}

fn pair_with(config: GateConfig) -> (End, End) {
    (End::new(1, 7, 1, config), End::new(2, 7, 2, config))
}

fn pair() -> (End, End) {
    pair_with(GateConfig::default())
}

fn generation(datagram: &[u8]) -> u16 {
    u16::from_le_bytes([datagram[6], datagram[7]])
}

#[test]
fn the_first_datagram_waits_for_a_handshake_that_never_amplifies() {
    let (mut a, mut b) = pair();
    let all = a.tell(&mut b, b"a plain secret");
    assert_eq!(Vec::from_iter(all.iter().map(Vec::len)), [48, 48, 96, 96, 46]);
    assert_eq!(b.received, [b"a plain secret"]);
    assert!(!all.concat().windows(5).any(|it| it == b"plain"));
}

#[test]
fn every_altered_bit_and_every_cut_is_dropped_and_counted() {
    let (mut a, mut b) = pair();
    a.tell(&mut b, b"first");
    let sealed = a.seal(&b, b"second");
    for bit in 0..sealed.len() * 8 {
        let mut altered = sealed.clone();
        altered[bit / 8] ^= 1 << (bit % 8);
        b.take(a.address, &altered);
        b.take(a.address, &sealed[..bit / 8]);
    }
    let counters = b.gate.counters();
    assert_eq!(counters.forged + counters.replayed + counters.unsealed, sealed.len() as u64 * 16);
    b.take(a.address, &sealed);
    assert_eq!(b.received, [&b"first"[..], b"second"]);
}

#[test]
fn a_datagram_opens_once_and_only_where_it_was_sent_from() {
    let (mut a, mut b) = pair();
    a.tell(&mut b, b"0");
    let [one, two] = [b"1", b"2"].map(|it| a.seal(&b, it));
    a.take(b.address, &two);
    b.take(([127, 0, 0, 1], 3).into(), &two);
    assert_eq!((a.gate.counters().forged, b.gate.counters().forged), (1, 1));
    [&two, &one, &two, &one].iter().for_each(|it| drop(b.take(a.address, it)));
    assert_eq!(b.received, [b"0", b"2", b"1"]);
    assert_eq!(b.gate.counters().replayed, 2);
}

#[test]
fn a_datagram_that_was_held_back_for_long_does_not_open() {
    // The peer falls silent, goes on, or goes on after a restart.
    for (goes_on, restarts) in [(false, false), (true, false), (true, true)] {
        let (mut a, mut b) = pair();
        a.tell(&mut b, b"first");
        let held = a.seal(&b, b"held");
        if restarts {
            a = End::new(1, 7, 3, GateConfig::default());
            // Two cookies of one instant count as one.
            a.wait(&mut b, Duration::from_millis(1));
        }
        a.tell(&mut b, b"repeated");
        for _ in 0..9 {
            a.wait(&mut b, Duration::from_secs(5));
            if goes_on {
                a.tell(&mut b, b"ping");
                b.tell(&mut a, b"pong");
            }
        }
        b.take(a.address, &held);
        assert_eq!(b.received.len(), if goes_on { 11 } else { 2 });
        assert!(!b.received.contains(&b"held".to_vec()));
    }
}

#[test]
fn a_handshake_that_never_finishes_does_not_retire_the_connection_in_use() {
    let (mut a, mut b) = pair();
    a.tell(&mut b, b"unanswered");
    a.wait(&mut b, Duration::from_secs(1));
    let knock = a.send(&b, b"lost").remove(0);
    let challenge = b.take(a.address, &knock).remove(0);
    let hello = a.take(b.address, &challenge).remove(0);
    assert_eq!(b.take(a.address, &hello).len(), 1, "a WELCOME, which is lost");
    for _ in 0..20 {
        b.tell(&mut a, b"pong");
        a.tell(&mut b, b"ping");
        b.tell(&mut a, b"pong");
        a.tell(&mut b, b"ping");
        a.wait(&mut b, Duration::from_secs(5));
    }
    assert_eq!((a.received.len(), b.received.len()), (40, 41));
    assert_eq!(b.gate.counters().handshakes, 2);
}

/// Both ends send at the same moment, and their datagrams cross. Each must get the other's.
fn cross(a: &mut End, b: &mut End) {
    let before = (a.received.len(), b.received.len());
    let mut flights = (a.send(b, b"ping"), b.send(a, b"pong"));
    while !(flights.0.is_empty() && flights.1.is_empty()) {
        flights = (
            flights.1.iter().flat_map(|it| a.take(b.address, it)).collect(),
            flights.0.iter().flat_map(|it| b.take(a.address, it)).collect(),
        );
    }
    assert_eq!((a.received.len(), b.received.len()), (before.0 + 1, before.1 + 1));
}

fn knock_at_once(a: &mut End, b: &mut End) {
    cross(a, b);
    assert_eq!([a, b].map(|it| it.gate.counters().handshakes), [2, 2]);
}

fn chat(a: &mut End, b: &mut End, span: Duration) {
    for _ in 0..span.as_millis() / 100 {
        cross(a, b);
        a.wait(b, Duration::from_millis(100));
    }
}

#[test]
fn ends_that_knock_at_once_settle_on_one_connection_and_lose_nothing() {
    for seed in 3..11 {
        let (mut a, mut b) = (pair().0, End::new(2, 7, seed, GateConfig::default()));
        knock_at_once(&mut a, &mut b);
        let held = (a.seal(&b, b"held"), b.seal(&a, b"held"));
        // The ends take turns, so one of the two connections falls idle.
        for _ in 0..450 {
            a.tell(&mut b, b"ping");
            b.tell(&mut a, b"pong");
            a.wait(&mut b, Duration::from_millis(100));
        }
        b.take(a.address, &held.0);
        a.take(b.address, &held.1);
        assert_eq!((a.received.len(), b.received.len()), (451, 451));
        chat(&mut a, &mut b, Duration::from_secs(45));
        assert!(a.gate.counters().handshakes <= 3);
    }
}

#[test]
fn ends_whose_datagrams_always_cross_settle_too() {
    let (mut a, mut b) = pair();
    knock_at_once(&mut a, &mut b);
    chat(&mut a, &mut b, Duration::from_secs(90));
    assert_eq!(a.seal(&b, b".")[..4], b.seal(&a, b".")[..4], "the connection's id");
    assert!(a.gate.counters().handshakes <= 3);
}

#[test]
fn a_late_datagram_does_not_bring_back_the_connection_of_a_peer_that_has_restarted() {
    let (mut a, mut b) = pair();
    let mut datagram = a.seal(&b, b"held");
    for _ in 0..2 {
        let answer = b.take(a.address, &datagram).remove(0);
        datagram = a.take(b.address, &answer).remove(0);
    }
    let held = [datagram, a.seal(&b, b"held longer")];
    let mut a = End::new(1, 7, 3, GateConfig::default());
    a.wait(&mut b, Duration::from_millis(1));
    a.tell(&mut b, b"restarted");

    b.take(a.address, &held[0]);
    chat(&mut a, &mut b, Duration::from_secs(45));
    b.take(a.address, &held[1]);
    assert!(!b.received.contains(&b"held longer".to_vec()));
}

/// Sends from `a`. An observer gets a copy of each datagram to `b` first, on each of `paths`, and
/// passes the answers to `a` ahead of the real ones.
fn tell_in_a_race(a: &mut End, b: &mut End, paths: &[Path], bytes: &[u8]) {
    let (mut flight, real) = (a.send(b, bytes), b.path(a.address));
    while let Some(datagram) = flight.pop() {
        for &path in paths.iter().chain([&real]) {
            flight.extend(b.take_on(path, &datagram).iter().flat_map(|it| a.take(b.address, it)));
        }
    }
}

#[test]
fn copies_that_win_the_race_from_elsewhere_stall_nothing_and_get_no_state() {
    let (mut a, mut b) = pair();
    let mut paths = Vec::from_iter((100..200).map(|port| b.path(([127, 0, 0, 1], port).into())));
    paths.push(Path { remote: a.address, local: ([127, 0, 0, 2], 2).into() });
    tell_in_a_race(&mut a, &mut b, &paths, b"at once");
    let counters = b.gate.counters();
    assert_eq!((b.received.len(), b.gate.peers(), counters.handshakes), (1, 1, 1));
    assert_eq!((counters.replayed, counters.forged), (101, 101), "each HELLO and each SEALED");
}

#[test]
fn ends_with_a_translator_between_them_connect_after_a_wait() {
    let (mut a, mut b) = pair();
    let outside = ([127, 0, 0, 9], 9).into();
    for expected in [0, 0, 1] {
        let mut flight = a.send(&b, b"through");
        while let Some(datagram) = flight.pop() {
            flight.extend(b.take(outside, &datagram).iter().flat_map(|it| a.take(b.address, it)));
        }
        assert_eq!((b.received.len(), b.gate.peers()), (expected, expected));
        a.wait(&mut b, Duration::from_millis(50));
    }
}

#[test]
fn a_replayed_handshake_gets_no_state_and_no_longer_reply() {
    let (mut a, mut b) = pair();
    let recorded = a.tell(&mut b, b"once");
    let replay = |to: &mut End, from: SocketAddr| {
        let before = (to.gate.peers(), to.gate.counters().handshakes, to.received.len());
        for datagram in &recorded {
            assert!(to.take(from, datagram).concat().len() <= datagram.len());
        }
        assert_eq!((to.gate.peers(), to.gate.counters().handshakes, to.received.len()), before);
    };
    (1..100).for_each(|port| replay(&mut b, ([127, 0, 0, 1], port).into()));
    replay(&mut End::new(2, 7, 3, GateConfig::default()), a.address);
    a.tell(&mut b, b"still");
    assert_eq!(b.received.len(), 2);

    a.wait(&mut b, Duration::from_secs(60));
    b.send(&End::new(9, 7, 9, GateConfig::default()), b"anything");
    assert_eq!(b.gate.peers(), 1, "the first peer is forgotten");
    replay(&mut b, a.address);
}

#[test]
fn random_datagrams_get_no_state_and_no_longer_reply() {
    let ((a, mut b), mut rng) = (pair(), fastrand::Rng::with_seed(1));
    for _ in 0..20_000 {
        let mut junk = vec![0; [6, 16, 32, 48, 96, rng.usize(6..400)][rng.usize(..6)]];
        rng.fill(&mut junk);
        (junk[4], junk[5]) = ([0, 0xE1][rng.usize(..2)], rng.u8(..9));
        assert!(b.take(a.address, &junk).concat().len() <= junk.len());
    }
    let counters = b.gate.counters();
    assert_eq!((b.gate.peers(), counters.forged + counters.unsealed), (0, 20_000));
}

#[test]
fn an_end_that_hears_its_own_datagrams_does_not_connect_to_itself() {
    let (mut a, b) = pair();
    let mut flight = a.send(&b, b"echo");
    while let Some(datagram) = flight.pop() {
        flight.extend(a.take(b.address, &datagram));
    }
    assert_eq!((a.gate.counters().handshakes, a.received.len()), (0, 0));
}

#[test]
fn keys_change_with_use_and_an_overtaken_datagram_still_opens() {
    let (mut a, mut b) = pair_with(GateConfig { datagrams_per_key: 2, ..GateConfig::default() });
    a.tell(&mut b, b"first");
    for round in 0..70_000u32 {
        let [last, first] = [0, 1].map(|_| a.seal(&b, b"."));
        assert_eq!([generation(&last), generation(&first)], [round, round + 1].map(|it| it as u16));
        [first, last].iter().for_each(|it| drop(b.take(a.address, it)));
    }
    assert_eq!(b.received.len(), 140_001);
}

#[test]
fn keys_change_with_time() {
    let (mut a, mut b) = pair();
    for _ in 0..=13 {
        a.tell(&mut b, b"ping");
        b.tell(&mut a, b"pong");
        a.wait(&mut b, Duration::from_secs(10));
    }
    assert_eq!((a.received.len(), a.gate.counters().handshakes), (14, 1));
    assert_eq!(generation(&a.seal(&b, b"ping")), 1);
}

#[test]
fn a_peer_that_restarts_is_found_again() {
    let (mut a, mut b) = pair();
    a.tell(&mut b, b"before");
    let mut b = End::new(2, 7, 3, GateConfig::default());
    for message in [b"lost", b"gone", b"back"] {
        a.tell(&mut b, message);
        a.wait(&mut b, Duration::from_millis(300));
    }
    assert_eq!(b.received, [b"back"]);
}

#[test]
fn peers_beyond_the_limit_are_refused() {
    let config = GateConfig { max_peers: 1, ..GateConfig::default() };
    let (mut a, mut b) = pair_with(config);
    a.tell(&mut b, b"in");
    End::new(3, 7, 3, config).tell(&mut b, b"out");
    assert_eq!((b.received.len(), b.gate.counters().refused_peers), (1, 1));
}

#[test]
fn a_hint_counts_only_for_a_handshake_that_is_under_way() {
    let ((mut a, mut b), mut other) = (pair(), End::new(2, 8, 3, GateConfig::default()));
    let knock = a.seal(&b, b"hello");
    let Some(Unkeyed::Asked(no_key)) = Unkeyed::read(&knock) else { panic!() };
    let other_key = other.take(a.address, &knock).concat();
    let from = a.path(b.address);
    let hear = |a: &mut End, hint: &[u8]| match a.gate.open(hint, from, &mut [], a.now, &mut |_| {})
    {
        Opened::Refused(mismatch) => Some(mismatch),
        _ => None,
    };
    assert_eq!(hear(&mut a, &no_key), Some(Mismatch::NoKey));
    assert_eq!(hear(&mut a, &other_key), Some(Mismatch::OtherKey));
    a.wait(&mut b, Duration::from_millis(1));
    a.tell(&mut b, b"hello");
    assert_eq!((hear(&mut a, &other_key), b.received.len(), other.gate.peers()), (None, 1, 0));
}

#[test]
fn only_a_lasting_run_of_hints_is_believed_and_only_once() {
    let believed = |step_ms: u64| {
        let mut doubt = Doubt::default();
        let times = (0..30).map(|step| START + Duration::from_millis(step * step_ms));
        times.filter(|&now| doubt.is_settled_by_hint(now)).count()
    };
    assert_eq!([believed(10), believed(100), believed(2000)], [0, 1, 0]);
}
