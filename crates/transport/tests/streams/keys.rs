//! Key files, and streams whose ends have keys. `conformance` runs with a key too.

use std::assert_matches;
use std::fs;
use std::net::{SocketAddr, UdpSocket};
use std::os::unix::fs::{PermissionsExt, symlink};

use ndwire_testkit::{Faults, Relay, free_address};
use ndwire_transport::{
    Key, KeyError, LossCause, Mismatch, OpenError, Options, Publication, RecvError, SendError,
    Subscription,
};

use crate::support::*;

const DIGITS: &str = "00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff";

/// This end's key, the peer's, and what this end makes of that.
const MISMATCHES: [(Option<u8>, Option<u8>, Mismatch); 3] = [
    (Some(1), Some(2), Mismatch::OtherKey),
    (Some(1), None, Mismatch::NoKey),
    (None, Some(2), Mismatch::NeedsKey),
];

fn read(text: impl AsRef<[u8]>) -> Result<Key, KeyError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    Key::read(&file)
}

#[test]
fn a_key_file_is_private_and_never_replaces_anything() {
    let folder = tempfile::tempdir().unwrap();
    let [path, link, target] = ["key", "link", "target"].map(|name| folder.path().join(name));
    let (key, other) = (Key::generate().unwrap(), Key::generate().unwrap());
    key.write_new(&path).unwrap();
    symlink(&target, &link).unwrap();
    for taken in [&path, &link] {
        assert_matches!(other.write_new(taken), Err(KeyError::Exists(_)));
    }
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(Key::read(&path).unwrap() == key && key != other && !target.exists());
}

/// It runs itself again in each environment, since a test must not change its own.
#[test]
fn the_environment_may_name_a_key_file() {
    const NAME: &str = "keys::the_environment_may_name_a_key_file";
    if std::env::var_os("NDWIRE_TEST_IS_INNER").is_some() {
        let found = Key::from_env().map(|key| key.map(|key| key == read(DIGITS).unwrap()));
        return println!("found {:?}", found.map_err(|error| error.to_string()));
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, DIGITS).unwrap();
    let cases = [
        (None, "Ok(None)"),
        (file.path().to_str(), "Ok(Some(true))"),
        (Some(""), "Err(\"cannot read"),
    ];
    for (value, expected) in cases {
        let mut inner = std::process::Command::new(std::env::current_exe().unwrap());
        inner.args([NAME, "--exact", "--nocapture"]).env("NDWIRE_TEST_IS_INNER", "1");
        inner.env_remove("NDWIRE_KEY_FILE").envs(value.map(|it| ("NDWIRE_KEY_FILE", it)));
        let output = String::from_utf8(inner.output().unwrap().stdout).unwrap();
        assert!(output.contains(&format!("found {expected}")), "{output}");
    }
}

#[test]
fn a_key_file_may_have_any_white_space_and_case() {
    let key = Key::from_bytes(&std::array::from_fn(|index| index as u8 % 16 * 0x11));
    let (head, tail) = DIGITS.split_at(31);
    let texts = [
        DIGITS.to_uppercase(),
        format!("\u{feff}{DIGITS}\r\n"),
        format!("\n \t{head}\r\n{tail}  \n\n"),
    ];
    texts.iter().for_each(|text| assert_eq!(read(text).unwrap(), key));
}

#[test]
fn anything_else_is_refused_without_quoting_the_key() {
    let refusals = [
        (read(""), "it is empty"),
        (read(&DIGITS[1..]), "it has 63 digits"),
        (read(DIGITS.repeat(2)), "it has 128 digits"),
        (read(format!("key={DIGITS}")), "it has other characters"),
        (Key::read("/dev/zero"), "far too long"),
        (Key::read("/"), "cannot read the key file"),
        (Key::read(DIGITS), "in place of the name"),
    ];
    for (outcome, reason) in refusals {
        let error = outcome.unwrap_err();
        assert!(error.to_string().contains(reason), "{error}");
        assert!(!format!("{error} {error:?}").contains("2233"));
    }
    assert_eq!(format!("{:?}", read(DIGITS).unwrap()), "Key(<secret>)");
}

#[test]
fn a_publisher_is_told_how_the_keys_differ_and_goes_on_when_they_agree() {
    std::thread::scope(|scope| {
        for (ours, theirs, mismatch) in MISMATCHES {
            for place in [Place::udp(), Place::ipc()] {
                scope.spawn(move || {
                    let mut wrong = place.clone().keyed(theirs).subscribe();
                    let place = place.keyed(ours);
                    let mut publication = place.publish();
                    publication.offer_owned(&["waited".into()]).unwrap();
                    let Err(SendError::Lost(loss)) = publication.flush(PATIENCE) else { panic!() };
                    assert_eq!((loss.cause, wrong.publishers()), (LossCause::Key(mismatch), 0));
                    drop(wrong);
                    assert_eq!(&place.subscribe().recv(PATIENCE).unwrap()[..], b"waited");
                });
            }
        }
    });
}

#[test]
fn a_subscriber_is_told_how_the_keys_differ() {
    std::thread::scope(|scope| {
        for (ours, theirs, mismatch) in MISMATCHES {
            for place in [Place::fanout(), Place::ipc()] {
                scope.spawn(move || {
                    let mut wrong = place.clone().keyed(theirs).publish();
                    let outcome = place.keyed(ours).subscribe().recv(PATIENCE);
                    let Err(RecvError::Lost(loss)) = outcome else { panic!() };
                    assert_eq!((loss.cause, wrong.subscribers()), (LossCause::Key(mismatch), 0));
                });
            }
        }
    });
}

#[test]
fn a_refusal_that_nobody_has_seen_does_not_fail_a_stream_that_works() {
    let (udp, fanout) = (Place::keyed_udp(), Place::keyed_fanout());
    let wrong = (udp.clone().keyed(Some(2)).subscribe(), fanout.clone().keyed(Some(2)).publish());
    let (mut publication, mut subscription) = (udp.publish(), fanout.subscribe());
    subscription.wait(PATIENCE).unwrap();
    // It is refused later than the first, which has then been refused too.
    udp.publish().wait_for(1, PATIENCE).unwrap_err();
    drop(wrong);

    let (_subscription, mut right) = (udp.subscribe(), fanout.publish());
    eventually(|| (publication.subscribers() == 1).then_some(()));
    send_all(&mut publication, &[10]);
    send_all(&mut right, &[10]);
    expect_all(&mut subscription, &[10]);
}

#[test]
fn nor_one_whose_publisher_has_since_come_and_gone() {
    for place in [Place::keyed_fanout(), Place::keyed_ipc()] {
        let wrong = place.clone().keyed(Some(2)).publish();
        let mut subscription = place.subscribe();
        subscription.wait(PATIENCE).unwrap();
        drop(wrong);
        let mut right = place.publish();
        send_all(&mut right, &[10]);
        right.close(PATIENCE).unwrap();
        eventually(|| (subscription.publishers() == 0).then_some(()));
        expect_all(&mut subscription, &[10]);
    }
}

#[test]
fn strangers_break_neither_a_listener_nor_a_working_stream() {
    std::thread::scope(|scope| {
        for place in [Place::udp(), Place::ipc()] {
            scope.spawn(move || {
                let (mut publication, mut subscription) = place.clone().keyed(Some(1)).connect();
                for mut stranger in [Some(2), None].map(|it| place.clone().keyed(it).publish()) {
                    assert_matches!(stranger.send(b"no", PATIENCE), Err(SendError::Lost(_)));
                }
                send_all(&mut publication, &[10, 5000]);
                expect_all(&mut subscription, &[10, 5000]);
            });
        }
    });
}

#[test]
fn sealed_datagrams_fit_the_mtu_and_replays_and_forgeries_are_counted() {
    let place = Place::keyed_udp();
    let mut subscription = place.subscribe();
    let address = subscription.local_address().unwrap();
    let faults = Faults { longest: Some(1408), duplication: 0.2, loss: 0.02, ..Faults::default() };
    let relay = Relay::start(address, faults, 1);
    let channel = format!("udp://{}", relay.address()).parse().unwrap();
    let mut publication = Place { channel, ..place }.publish();
    let forger = UdpSocket::bind("127.0.0.1:0").unwrap();
    let mut forged = [0; 100];
    forger.send_to(&forged, address).unwrap();
    forged[4] = 0xE1;
    forger.send_to(&forged, address).unwrap();

    let lens = assorted_lens(1, 30, 70_000);
    send_all(&mut publication, &lens);
    expect_all(&mut subscription, &lens);
    let counters = subscription.stats().drops;
    assert!(
        counters.replayed > 10 && counters.forged > 0 && counters.unsealed == 1,
        "{counters:?}"
    );
}

#[test]
fn the_smallest_and_the_largest_mtu_work() {
    for mtu in [160, 1024, 32_768, 65_504] {
        let (mut publication, mut subscription) =
            Place::keyed_udp().with(|it| it.mtu = mtu).connect();
        send_all(&mut publication, &[0, 300_000, 100]);
        expect_all(&mut subscription, &[0, 300_000, 100]);
    }
    let options = Place::keyed_udp().with(|it| it.mtu = 128).options;
    assert_matches!(options.check(), Err(OpenError::Option { name: "mtu", .. }));
}

#[test]
fn either_end_may_restart() {
    for place in [Place::keyed_udp(), Place::keyed_fanout()] {
        let (mut publication, mut subscription) = place.connect();
        for restarts_publisher in [true, false, true, false] {
            if restarts_publisher {
                publication.close(PATIENCE).unwrap();
                publication = place.publish();
            } else {
                drop(subscription);
                eventually(|| (publication.subscribers() == 0).then_some(()));
                subscription = place.subscribe();
            }
            send_all(&mut publication, &[3000]);
            expect_all(&mut subscription, &[3000]);
            publication.flush(PATIENCE).unwrap();
        }
    }
}

#[test]
fn streams_that_share_a_port_must_agree_on_the_key() {
    for (first, second, _) in MISMATCHES {
        let place = Place::new(&format!("udp://{}", free_address())).keyed(first);
        let _first = place.subscribe();
        let open =
            |key| Subscription::open_with(&place.channel, 2, &place.clone().keyed(key).options);
        assert_matches!(open(second), Err(OpenError::KeyOfPort(_)));
        open(first).unwrap();
    }
}

#[test]
#[ignore = "needs root, for a network namespace; tools/test --all runs it"]
fn a_key_allows_any_address_but_a_multicast_group() {
    let Place { channel, options } = Place::multicast().keyed(Some(1));
    let refusals = [
        Publication::open_with(&channel, 1, &options).err(),
        Subscription::open_with(&channel, 1, &options).err(),
    ];
    for refusal in refusals {
        assert!(refusal.unwrap().to_string().contains("use fanout://"));
    }
    let options = Options { plaintext: false, interface: None, ..options };
    let on = |channel: &str| Place { channel: channel.parse().unwrap(), options: options.clone() };
    let mut subscription = on("udp://0.0.0.0:7000").subscribe();
    for channel in ["udp://127.0.0.5:7000", "udp://0.0.0.0:7000"] {
        let mut publication = on(channel).publish();
        send_all(&mut publication, &[9000]);
        expect_all(&mut subscription, &[9000]);
    }
}

#[test]
#[ignore = "needs root, for a network namespace; tools/test --all runs it"]
fn a_copy_to_another_address_of_a_wildcard_socket_does_not_move_its_answers() {
    ndwire_testkit::enter_private_network();
    let mut subscription = Place::new("udp://0.0.0.0:7000").keyed(Some(1)).subscribe();
    // It stands for the path, and sends each datagram to a second address just before the first.
    let (front, back) =
        (UdpSocket::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    [&front, &back].iter().for_each(|it| it.set_nonblocking(true).unwrap());
    let place = Place::new(&format!("udp://{}", front.local_addr().unwrap())).keyed(Some(1));
    let [real, other]: [SocketAddr; 2] = [5, 6].map(|last| ([127, 0, 0, last], 7000).into());
    let mut publication = place.publish();
    (0..20).for_each(|_| publication.offer_owned(&["hello".into()]).unwrap());

    let (mut room, mut publisher, mut received) = ([0; 2048], None, 0);
    eventually(|| {
        while let Ok((len, from)) = front.recv_from(&mut room) {
            publisher = Some(from);
            [other, real].iter().for_each(|to| drop(back.send_to(&room[..len], to)));
        }
        while let Ok((len, from)) = back.recv_from(&mut room) {
            if from == real {
                front.send_to(&room[..len], publisher.unwrap()).unwrap();
            } else {
                assert_eq!(room[5], 2, "only a KNOCK is answered there, with a CHALLENGE");
            }
        }
        received += subscription.poll(|_| {}).unwrap();
        (received == 20).then_some(())
    });
    assert!(subscription.stats().drops.forged > 0);
    publication.abort();
}

#[test]
#[ignore = "needs root, for a network namespace; tools/test --all runs it"]
fn a_wildcard_socket_knocks_from_the_address_of_its_route() {
    ndwire_testkit::enter_private_network();
    for (own, peer) in [("0.0.0.0", "127.0.0.5"), ("[::]", "[::1]")] {
        let mut subscription = Place::new(&format!("udp://{peer}:7001")).keyed(Some(1)).subscribe();
        let mut publication = Place::new(&format!("fanout://{own}:7000")).keyed(Some(1)).publish();
        publication.add_destination(&format!("{peer}:7001").parse().unwrap()).unwrap();
        send_all(&mut publication, &[9000]);
        expect_all(&mut subscription, &[9000]);
        assert_eq!(publication.stats().handshakes, 1);
    }
}
