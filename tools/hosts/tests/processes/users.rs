//! Loopback streams between the users of one host. Each end runs on a thread with its own uid.

use std::assert_matches;
use std::net::UdpSocket;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use ndwire_testkit::enter_private_network;
use ndwire_transport::{
    Channel, Key, LossCause, Mismatch, OpenError, Options, Publication, RecvError, SendError,
    Subscription,
};
use rustix::process::Uid;
use rustix::thread::set_thread_res_uid;

use crate::ticker::PATIENCE;

const ROOT: u32 = 0;
const FIRST_USER: u32 = 61_001;
const SECOND_USER: u32 = 61_002;
const CHANNELS: [&str; 4] =
    ["udp://127.0.0.1:7000", "udp://[::1]:7000", "fanout://127.0.0.1:7000", "fanout://[::1]:7000"];

fn run_as<T: Send>(uid: u32, work: impl FnOnce() -> T + Send) -> T {
    let uid = Uid::from_raw(uid);
    let switch_and_work = || {
        set_thread_res_uid(uid, uid, uid).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(switch_and_work).join().unwrap())
}

/// Runs `test` on each case and channel at once, each in a network of its own.
fn for_each_channel<T: Sync>(cases: &[T], test: impl Fn(&T, Channel) + Sync) {
    thread::scope(|scope| {
        for (case, channel) in cases.iter().flat_map(|case| CHANNELS.map(|it| (case, it))) {
            let test = &test;
            scope.spawn(move || {
                enter_private_network();
                test(case, channel.parse().unwrap());
            });
        }
    });
}

/// The uid and the options of the end that listens, and then those of the end that connects.
type Ends = [(u32, Options); 2];

fn open_ends([listening, connecting]: &Ends, channel: &Channel) -> (Publication, Subscription) {
    let publish = |(uid, options): &(u32, Options)| {
        run_as(*uid, || Publication::open_with(channel, 1, options).unwrap())
    };
    let subscribe = |(uid, options): &(u32, Options)| {
        run_as(*uid, || Subscription::open_with(channel, 1, options).unwrap())
    };
    if let Channel::Fanout(_) = channel {
        return (publish(listening), subscribe(connecting));
    }
    let subscription = subscribe(listening);
    (publish(connecting), subscription)
}

fn create_plaintext_options() -> Options {
    Options { plaintext: true, ..Options::default() }
}

#[test]
#[ignore = "needs root, to act as other users; tools/test --all runs it"]
fn the_same_user_root_and_ends_with_a_key_or_plaintext_connect() {
    let keyed = Options { key: Some(Key::from_bytes(&[1; 32])), ..Options::default() };
    let cases = [
        [(FIRST_USER, Options::default()), (FIRST_USER, Options::default())],
        [(FIRST_USER, Options::default()), (ROOT, Options::default())],
        [(FIRST_USER, keyed.clone()), (SECOND_USER, keyed)],
        [(FIRST_USER, create_plaintext_options()), (SECOND_USER, create_plaintext_options())],
        [(ROOT, create_plaintext_options()), (SECOND_USER, Options::default())],
    ];
    for_each_channel(&cases, |ends, channel| {
        let (mut publication, mut subscription) = open_ends(ends, &channel);
        let mut replies = publication.subscribe_to_replies(2).unwrap();
        publication.send(b"request", PATIENCE).unwrap();
        let request = subscription.recv(PATIENCE).unwrap();
        subscription
            .publish_replies(request.source(), 2)
            .unwrap()
            .send(b"reply", PATIENCE)
            .unwrap();
        assert_eq!(&replies.recv(PATIENCE).unwrap()[..], b"reply");
    });
}

#[test]
#[ignore = "needs root, to act as other users; tools/test --all runs it"]
fn another_user_is_refused_by_either_end_and_the_connecting_end_learns_why() {
    let cases = [
        [(FIRST_USER, Options::default()), (SECOND_USER, Options::default())],
        [(FIRST_USER, Options::default()), (SECOND_USER, create_plaintext_options())],
        [(FIRST_USER, create_plaintext_options()), (SECOND_USER, Options::default())],
        [(ROOT, Options::default()), (SECOND_USER, Options::default())],
    ];
    for_each_channel(&cases, |ends, channel| {
        let (mut publication, mut subscription) = open_ends(ends, &channel);
        publication.offer_owned(&["private".into()]).unwrap();
        let loss = if let Channel::Fanout(_) = channel {
            let Err(RecvError::Lost(loss)) = subscription.recv(PATIENCE) else { panic!("no loss") };
            loss
        } else {
            let Err(SendError::Lost(loss)) = publication.flush(PATIENCE) else { panic!("no loss") };
            loss
        };
        assert_eq!(loss.cause, LossCause::Key(Mismatch::OtherUser));
        assert_eq!((publication.subscribers(), subscription.publishers()), (0, 0));
        publication.abort();
    });
}

#[test]
#[ignore = "needs root, to act as other users; tools/test --all runs it"]
fn a_port_that_goes_to_another_user_is_no_longer_sent_to() {
    enter_private_network();
    let ends = [(FIRST_USER, Options::default()), (FIRST_USER, Options::default())];
    let (mut publication, mut subscription) = open_ends(&ends, &CHANNELS[0].parse().unwrap());
    publication.send(b"first", PATIENCE).unwrap();
    subscription.recv(PATIENCE).unwrap();
    drop(subscription);

    // A process that another test is starting has a copy of the socket until its `exec`.
    let (channel, deadline) = (CHANNELS[0].parse().unwrap(), Instant::now() + PATIENCE);
    let _successor = run_as(SECOND_USER, || {
        loop {
            match Subscription::open_with(&channel, 1, &create_plaintext_options()) {
                Err(OpenError::Bind { .. }) if Instant::now() < deadline => thread::yield_now(),
                outcome => break outcome.unwrap(),
            }
        }
    });
    let Err(SendError::Lost(loss)) = publication.send(b"second", PATIENCE) else {
        panic!("no loss")
    };
    assert_eq!(loss.cause, LossCause::Key(Mismatch::OtherUser));
}

#[test]
#[ignore = "needs root, to act as other users; tools/test --all runs it"]
fn a_publisher_sends_nothing_at_all_to_another_users_socket() {
    enter_private_network();
    let socket = run_as(SECOND_USER, || UdpSocket::bind("127.0.0.1:7000").unwrap());
    let mut publication = run_as(FIRST_USER, || Publication::open(CHANNELS[0], 1).unwrap());
    assert_matches!(publication.wait_for(1, PATIENCE), Err(SendError::Lost(_)));
    socket.set_read_timeout(Some(Duration::from_millis(1))).unwrap();
    assert!(socket.recv(&mut [0; 100]).is_err());
}

#[test]
fn streams_that_share_a_port_must_agree_on_plaintext() {
    let first = Subscription::open("udp://127.0.0.1:0", 1).unwrap();
    let second = Subscription::open_with(first.channel(), 2, &create_plaintext_options());
    assert_matches!(second, Err(OpenError::KeyOfPort(_)));
}

#[test]
#[ignore = "needs root, for a user namespace; tools/test --all runs it"]
fn an_unmapped_user_is_told_to_use_a_key() {
    let mut command = Command::new("unshare");
    command.args(["--user", env!("CARGO_BIN_EXE_ticker"), "udp://127.0.0.1:0"]);
    let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // The ticker ends when its input does.
    let _input = child.stdin.take();
    let error = String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap();
    assert!(error.contains("overflow uid; use a key, or ask for plaintext"), "{error}");
}
