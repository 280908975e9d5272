//! What is particular to UDP.

use std::assert_matches;
use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread;

use ndwire_transport::{
    Channel, EventKind, OpenError, Options, Publication, Resolver, SendError, Stall, Subscription,
    Waiting,
};

use crate::conformance::fill;
use crate::support::*;

fn carries_assorted_messages(place: &Place) {
    let mut subscription = place.subscribe();
    let place = Place { channel: subscription.channel().clone(), ..place.clone() };
    let lens = assorted_lens(2, 300, 300_000);
    thread::scope(|scope| {
        scope.spawn(|| send_all(&mut place.publish(), &lens));
        expect_all(&mut subscription, &lens);
    });
}

#[test]
fn ipv6_carries_messages() {
    carries_assorted_messages(&Place::new("udp://[::1]:0"));
}

#[test]
fn other_settings_carry_messages() {
    let changes: [fn(&mut Options); 5] = [
        |it| it.offload = false,
        |it| it.mtu = 65_504,
        |it| it.waiting = Waiting::Spin,
        |it| it.receive_buffer_len = 64 << 10,
        |it| (it.mtu, it.log_len, it.term_len, it.window_len) = (128, 1 << 16, 1 << 16, 1 << 16),
    ];
    changes.into_iter().for_each(|change| carries_assorted_messages(&Place::udp().with(change)));
}

#[test]
fn an_address_beyond_loopback_needs_plaintext() {
    for channel in
        ["udp://192.0.2.1:7000", "udp://0.0.0.0:7000", "udp://[::]:7000", "udp://239.0.0.1:7"]
    {
        assert_matches!(Publication::open(channel, 1), Err(OpenError::NeedsPlaintext(_)));
        assert_matches!(Subscription::open(channel, 1), Err(OpenError::NeedsPlaintext(_)));
    }
}

#[test]
fn a_bad_channel_or_option_is_named() {
    for (text, cause) in [
        ("127.0.0.1:7000", "udp://HOST:PORT"),
        ("udp://127.0.0.1", "HOST:PORT"),
        ("udp://127.0.0.1:70000", "the port"),
        ("udp://::1:7000", "in brackets"),
        ("udp://[fe80::1%]:7000", "in brackets"),
        ("ipc://", "1 to 64 bytes"),
    ] {
        let error = text.parse::<Channel>().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let Place { channel, options } = Place::udp().with(|it| it.mtu = 1500);
    let error = Publication::open_with(&channel, 1, &options).err().unwrap();
    assert_eq!(error.to_string(), "mtu is 1500; it must be a multiple of 32 from 128 to 65504");
}

#[test]
fn a_port_or_stream_that_is_taken_is_refused() {
    let taken = UdpSocket::bind("127.0.0.1:0").unwrap();
    let refusal = Subscription::open(&format!("udp://{}", taken.local_addr().unwrap()), 1);
    assert_matches!(refusal, Err(OpenError::Bind { .. }));

    let first = Subscription::open("udp://127.0.0.1:0", 1).unwrap();
    let refusal = Subscription::open(&first.channel().to_string(), 1);
    assert_matches!(refusal, Err(OpenError::AlreadySubscribed { .. }));
}

#[test]
fn stray_datagrams_do_not_disturb_a_stream() {
    let place = Place::udp();
    let (mut publication, mut subscription) = place.connect();
    let target = place.channel.to_string().replace("udp://", "");
    let (socket, mut rng) = (UdpSocket::bind("127.0.0.1:0").unwrap(), fastrand::Rng::with_seed(4));
    for seed in 0..2000 {
        let mut junk = ndwire_testkit::pattern(seed, rng.usize(..100));
        // A plausible start gets past the first checks.
        let start = [rng.u8(..64), 0, 0, 0, 0, rng.u8(..), rng.u8(..8), 0];
        junk.iter_mut().zip(start).for_each(|(byte, plausible)| *byte = plausible);
        socket.send_to(&junk, &target).unwrap();
    }
    send_all(&mut publication, &[10, 100_000]);
    expect_all(&mut subscription, &[10, 100_000]);
}

#[test]
fn a_setup_on_loopback_opens_no_stream_until_its_sender_echoes_the_challenge() {
    let mut subscription = Place::udp().subscribe();
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.connect(subscription.local_address().unwrap()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    // Length, type, term offset, session, stream, initial and active term, term length, MTU, TTL.
    let setup: [u32; 10] = [40, 5 << 16, 0, 9, 1, 0, 0, 1 << 16, 1408, 0];
    socket.send(bytemuck::bytes_of(&setup)).unwrap();
    let mut rttm = [0; 100];
    assert_eq!((socket.recv(&mut rttm).unwrap(), rttm[6]), (40, 6));
    assert_eq!(subscription.publishers(), 0);
    // An echo is the request without its flag.
    rttm[5] = 0;
    socket.send(&rttm[..40]).unwrap();
    assert_eq!(next_event(&mut subscription).kind, EventKind::Arrived);
}

#[test]
fn a_flush_waits_for_a_subscriber_that_is_full() {
    let (mut publication, _subscription) = Place::udp().connect();
    fill(&mut publication);
    assert_matches!(publication.flush(MOMENT), Err(SendError::TimedOut(Stall::BackPressure)));
}

#[test]
#[ignore = "needs root, for a network namespace; tools/test --all runs it"]
fn a_wildcard_listener_answers_from_the_address_that_it_was_reached_at() {
    ndwire_testkit::enter_private_network();
    for (listener, port) in [("0.0.0.0", 7000), ("[::]", 7001)] {
        let mut subscription = Place::new(&format!("udp://{listener}:{port}"))
            .with(|it| it.plaintext = true)
            .subscribe();
        send_all(&mut Place::new(&format!("udp://127.0.0.9:{port}")).publish(), &[10, 100_000]);
        expect_all(&mut subscription, &[10, 100_000]);
    }
}

#[test]
#[ignore = "needs root, for a network namespace; tools/test --all runs it"]
fn a_name_that_fails_to_resolve_and_later_moves_is_followed() {
    ndwire_testkit::enter_private_network();
    for scheme in ["udp", "fanout"] {
        let record = Arc::new(Mutex::new(None::<SocketAddr>));
        let resolver = Resolver::new({
            let record = record.clone();
            move |_| {
                record
                    .lock()
                    .unwrap()
                    .map(|address| vec![address])
                    .ok_or(ErrorKind::NotFound.into())
            }
        });
        let named = Place::new(&format!("{scheme}://peer.test:7000"))
            .with(|it| it.resolver = Some(resolver));
        assert_matches!(
            Publication::open_with(&named.channel, 1, &named.options),
            Err(OpenError::Resolve { .. })
        );
        let named = named.with(|it| it.plaintext = true);
        let mut ends = (scheme == "udp").then(|| named.publish()).ok_or_else(|| named.subscribe());
        if let Ok(publication) = &mut ends {
            let error = publication.wait_for(1, MOMENT * 3).unwrap_err().to_string();
            assert!(error.contains("cannot resolve peer.test:7000"), "{error}");
        }
        for address in ["127.0.0.2:7000", "127.0.0.3:7000"] {
            let listener = Place::new(&format!("{scheme}://{address}"));
            *record.lock().unwrap() = address.parse().ok();
            match &mut ends {
                Ok(publication) => {
                    let mut subscription = listener.subscribe();
                    send_all(publication, &[5000]);
                    expect_all(&mut subscription, &[5000]);
                    drop(subscription);
                    eventually(|| (publication.subscribers() == 0).then_some(()));
                }
                Err(subscription) => {
                    send_all(&mut listener.publish(), &[5000]);
                    expect_all(subscription, &[5000]);
                }
            }
        }
    }
}

#[test]
#[ignore = "needs root, for a network namespace; tools/test --all runs it"]
fn localhost_reaches_a_listener_of_either_family_that_starts_before_or_after() {
    ndwire_testkit::enter_private_network();
    let mut port = 7000;
    for (host, key) in
        [("[::1]", None), ("[::1]", Some(1)), ("127.0.0.1", None), ("127.0.0.1", Some(1))]
    {
        for listens_first in [true, false] {
            port += 2;
            let create_place = |scheme, host| {
                let port = port + u16::from(scheme == "fanout");
                Place::new(&format!("{scheme}://{host}:{port}")).keyed(key)
            };
            let early = listens_first.then(|| create_place("udp", host).subscribe());
            let mut publication = create_place("udp", "localhost").publish();
            let mut subscription = early.unwrap_or_else(|| create_place("udp", host).subscribe());
            send_all(&mut publication, &[10, 100_000]);
            expect_all(&mut subscription, &[10, 100_000]);
            drop((publication, subscription));

            let early = listens_first.then(|| create_place("fanout", host).publish());
            let mut subscription = create_place("fanout", "localhost").subscribe();
            let mut publication = early.unwrap_or_else(|| create_place("fanout", host).publish());
            send_all(&mut publication, &[10, 100_000]);
            expect_all(&mut subscription, &[10, 100_000]);
        }
    }
}

#[test]
fn each_of_many_streams_on_one_socket_is_served_when_the_others_are_idle() {
    let place = Place::udp().with(|it| it.log_len = 64 << 10);
    let mut hub = place.subscribe();
    let mut spokes = Vec::from_iter((0..20).map(|_| {
        let publication = place.publish();
        let replies = publication.subscribe_to_replies(2).unwrap();
        let arrival = next_event(&mut hub);
        let back = hub.publish_replies(&arrival.peer, 2).unwrap();
        (publication, replies, back)
    }));
    // A burst's end is left to whoever takes the next turn, and the long one outgrows the log.
    for lens in [&[10][..], &[32; 500], &[300_000], &[1]] {
        for (publication, replies, back) in &mut spokes {
            for (from, to) in [(publication, &mut hub), (back, replies)] {
                send_all(from, lens);
                expect_all(to, lens);
                from.flush(PATIENCE).unwrap();
            }
        }
    }
    spokes.drain(..).for_each(|(publication, ..)| publication.close(PATIENCE).unwrap());
    (0..20).for_each(|_| assert_eq!(next_event(&mut hub).kind, EventKind::Left));
}
