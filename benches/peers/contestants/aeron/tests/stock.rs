//! ndwire with a stock Aeron driver, on its default settings, at the other end.
//! Each test has a network namespace of its own, so they need root.

use std::assert_matches;
use std::rc::Rc;
use std::thread;
use std::time::{Duration, Instant};

use ndwire_testkit::{enter_private_network, pattern, shell};
use ndwire_transport::{
    EventKind, Incoming, Options, Publication, SendError, Subscription, TooLong,
};
use peer_aeron::{self as aeron, Aeron};

const PATIENCE: Duration = Duration::from_secs(60);
const TERM_LEN: usize = 256 << 10;
const LARGEST: usize = TERM_LEN / 8;

/// The channel as each end spells it. Both programs are given the same text.
#[derive(Clone, Copy)]
struct Mode {
    publisher: &'static str,
    subscriber: &'static str,
}

const UNICAST: Mode =
    Mode { publisher: "endpoint=localhost:7000", subscriber: "endpoint=localhost:7000" };
const DYNAMIC: Mode = Mode {
    publisher: "control=127.0.0.1:7000|control-mode=dynamic|fc=min",
    subscriber: "endpoint=127.0.0.1:0|control=127.0.0.1:7000|control-mode=dynamic",
};
const MULTICAST: Mode = Mode {
    publisher: "endpoint=239.1.2.3:7000|interface=127.0.0.1|ttl=1|fc=tagged,g:5/1",
    subscriber: "endpoint=239.1.2.3:7000|interface=127.0.0.1|gtag=5",
};

impl Mode {
    fn publish(self, options: &Options) -> Publication {
        let uri = format!("aeron:udp?{}|term-length={TERM_LEN}", self.publisher);
        Publication::open_with(&uri.parse().unwrap(), 1, options).unwrap()
    }

    fn subscribe(self, options: &Options) -> Subscription {
        Subscription::open_with(
            &format!("aeron:udp?{}", self.subscriber).parse().unwrap(),
            1,
            options,
        )
        .unwrap()
    }

    /// Its term ids wrap in the third term.
    fn stock_publication(self, aeron: &Rc<Aeron>) -> aeron::Publication {
        let id = i32::MAX - 1;
        let position = format!("init-term-id={id}|term-id={id}|term-offset=0");
        aeron
            .publish(&format!("aeron:udp?{}|term-length={TERM_LEN}|{position}", self.publisher), 1)
            .unwrap()
    }

    fn stock_subscription(self, aeron: &Rc<Aeron>) -> aeron::Subscription {
        aeron.subscribe(&format!("aeron:udp?{}", self.subscriber), 1).unwrap()
    }
}

/// Loopback drops an offloaded batch whole, so under loss ndwire sends single datagrams.
fn setting(is_lossy: bool) -> (Rc<Aeron>, Options) {
    enter_private_network();
    if is_lossy {
        shell(
            "nft 'table inet faults { chain in { type filter hook input priority 0; numgen random mod 10 0 drop; }; }'",
        );
    }
    let options = Options {
        plaintext: true,
        offload: !is_lossy,
        initial_term_id: Some(i32::MAX - 1),
        ..Options::default()
    };
    (Aeron::start().unwrap(), options)
}

/// Empty, short, fragmented and largest messages that fill eight terms and leave odd gaps to pad.
fn messages() -> Vec<Vec<u8>> {
    let lens = [0, 1, 32, 1376, 1377, 3000, LARGEST, 20_001, 100, 9999].into_iter().cycle();
    lens.zip(0..320).map(|(len, seed)| pattern(seed, len)).collect()
}

fn work_until(aeron: &Aeron, mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        aeron.work();
        thread::yield_now();
    }
}

/// Polls up to the end of the stream.
fn stock_receives(aeron: &Aeron, subscription: &mut aeron::Subscription, expected: &[Vec<u8>]) {
    let mut received = Vec::new();
    work_until(aeron, || {
        subscription.poll(&mut |bytes| received.push(bytes.to_vec())).unwrap();
        !received.is_empty() && subscription.images() == 0
    });
    assert!(received == expected);
}

fn stock_sends(aeron: &Aeron, publication: &mut aeron::Publication, messages: &[Vec<u8>]) {
    messages.iter().for_each(|message| work_until(aeron, || publication.offer(message).unwrap()));
}

fn send(publication: &mut Publication, messages: &[Vec<u8>]) {
    messages.iter().for_each(|message| publication.send(message, PATIENCE).unwrap());
}

fn receive(subscription: &mut Subscription, expected: &[Vec<u8>]) {
    expected
        .iter()
        .for_each(|message| assert!(subscription.recv(PATIENCE).unwrap()[..] == **message));
}

/// Runs `work` on another thread, and `stock` and then the driver on this one.
fn beside(aeron: &Aeron, work: impl FnOnce() + Send, stock: impl FnOnce()) {
    thread::scope(|scope| {
        let ours = scope.spawn(work);
        stock();
        work_until(aeron, || ours.is_finished());
    });
    assert_eq!(aeron.complaints(), [0; 3], "invalid packets, errors, rejected status messages");
}

fn to_aeron(mode: Mode, is_lossy: bool) {
    let ((aeron, options), messages) = (setting(is_lossy), messages());
    let (mut theirs, mut ours) = (mode.stock_subscription(&aeron), mode.publish(&options));
    let work = || {
        send(&mut ours, &messages);
        let refusal = ours.send(&[0; LARGEST + 1], PATIENCE);
        assert_matches!(
            refusal,
            Err(SendError::TooLong(TooLong::ForStockAeron { limit: LARGEST, .. }))
        );
        assert_eq!(
            (ours.stats().repaired_bytes > 0 || is_lossy, ours.stats().drops.malformed),
            (is_lossy, 0)
        );
        ours.close(PATIENCE).unwrap();
    };
    beside(&aeron, work, || stock_receives(&aeron, &mut theirs, &messages));
}

fn from_aeron(mode: Mode, is_lossy: bool) {
    let ((aeron, options), messages) = (setting(is_lossy), messages());
    let (mut theirs, mut ours) = (mode.stock_publication(&aeron), mode.subscribe(&options));
    let work = || {
        receive(&mut ours, &messages);
        let end = ours.recv_incoming(PATIENCE).unwrap();
        assert_matches!(&end, Incoming::Event(event) if event.kind == EventKind::Left);
        assert_eq!((ours.stats().naks > 0, ours.stats().drops.malformed), (is_lossy, 0));
    };
    beside(&aeron, work, || {
        stock_sends(&aeron, &mut theirs, &messages);
        drop(theirs);
    });
}

fn aeron_joins_late(mode: Mode) {
    let ((aeron, options), messages) = (setting(false), messages());
    let (mut ours, mut first) = (mode.publish(&options), mode.subscribe(&options));
    send(&mut ours, &messages[..100]);
    receive(&mut first, &messages[..100]);
    drop(first);
    let mut theirs = mode.stock_subscription(&aeron);
    let work = || {
        while ours.next_event().is_none_or(|event| event.kind != EventKind::Left) {}
        send(&mut ours, &messages[100..]);
        ours.close(PATIENCE).unwrap();
    };
    beside(&aeron, work, || stock_receives(&aeron, &mut theirs, &messages[100..]));
}

fn ndwire_joins_late(mode: Mode) {
    let ((aeron, options), messages) = (setting(false), messages());
    let (mut theirs, mut first) = (mode.stock_publication(&aeron), mode.subscribe(&options));
    beside(
        &aeron,
        || receive(&mut first, &messages[..100]),
        || stock_sends(&aeron, &mut theirs, &messages[..100]),
    );
    beside(&aeron, || drop(first), || ());
    let mut late = mode.subscribe(&options);
    work_until(&aeron, || late.publishers() == 1 && theirs.is_connected());
    beside(
        &aeron,
        || receive(&mut late, &messages[100..]),
        || stock_sends(&aeron, &mut theirs, &messages[100..]),
    );
}

/// A second stream keeps the driver's socket open, and with it the receiver id.
fn aeron_rejoins(mode: Mode) {
    let ((aeron, options), messages) = (setting(false), messages());
    let _other_stream = aeron.subscribe(&format!("aeron:udp?{}", mode.subscriber), 2).unwrap();
    let (mut ours, first) = (mode.publish(&options), mode.stock_subscription(&aeron));
    work_until(&aeron, || ours.subscribers() == 1);
    drop(first);
    work_until(&aeron, || ours.next_event().is_some_and(|event| event.kind == EventKind::Left));
    let mut second = mode.stock_subscription(&aeron);
    let work = || {
        send(&mut ours, &messages);
        ours.close(PATIENCE).unwrap();
    };
    beside(&aeron, work, || stock_receives(&aeron, &mut second, &messages));
}

macro_rules! modes {
    ($($name:ident: $mode:ident),*) => {$(
        mod $name {
            #[test] fn to_aeron() { super::to_aeron(super::$mode, false) }
            #[test] fn from_aeron() { super::from_aeron(super::$mode, false) }
            #[test] fn to_aeron_with_a_tenth_lost() { super::to_aeron(super::$mode, true) }
            #[test] fn from_aeron_with_a_tenth_lost() { super::from_aeron(super::$mode, true) }
            #[test] fn aeron_joins_late() { super::aeron_joins_late(super::$mode) }
            #[test] fn aeron_rejoins() { super::aeron_rejoins(super::$mode) }
            #[test] fn ndwire_joins_late() { super::ndwire_joins_late(super::$mode) }
        }
    )*};
}

modes!(unicast: UNICAST, dynamic: DYNAMIC, multicast: MULTICAST);

/// Without `plaintext`, ndwire looks up the owner of the driver's socket and challenges its publishers.
#[test]
fn the_same_users_driver_connects_on_loopback_without_plaintext() {
    for mode in [UNICAST, DYNAMIC] {
        let ((aeron, _), messages) = (setting(false), messages());
        let (mut theirs, mut ours) =
            (mode.stock_publication(&aeron), mode.subscribe(&Options::default()));
        beside(
            &aeron,
            || receive(&mut ours, &messages),
            || stock_sends(&aeron, &mut theirs, &messages),
        );
        drop((ours, theirs, aeron));

        let (aeron, _) = setting(false);
        let (mut theirs, mut ours) =
            (mode.stock_subscription(&aeron), mode.publish(&Options::default()));
        let work = || {
            send(&mut ours, &messages);
            ours.close(PATIENCE).unwrap();
        };
        beside(&aeron, work, || stock_receives(&aeron, &mut theirs, &messages));
    }
}

#[test]
fn a_fan_out_feeds_aeron_and_ndwire_together() {
    let ((aeron, options), messages) = (setting(false), messages());
    let (mut publication, mut theirs) =
        (DYNAMIC.publish(&options), DYNAMIC.stock_subscription(&aeron));
    let mut ours = DYNAMIC.subscribe(&options);
    let work = || {
        publication.wait_for(2, PATIENCE).unwrap();
        send(&mut publication, &messages);
        receive(&mut ours, &messages);
        publication.close(PATIENCE).unwrap();
    };
    beside(&aeron, work, || stock_receives(&aeron, &mut theirs, &messages));
}

#[test]
fn the_count_of_invalid_packets_is_the_one_that_is_checked() {
    let (aeron, _) = setting(false);
    let _theirs = UNICAST.stock_subscription(&aeron);
    std::net::UdpSocket::bind("127.0.0.1:0")
        .unwrap()
        .send_to(&[0xFF; 40], "127.0.0.1:7000")
        .unwrap();
    work_until(&aeron, || aeron.complaints() == [1, 0, 0]);
}
