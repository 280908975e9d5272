//! Streams through a relay that drops, duplicates and reorders.

use std::assert_matches;
use std::thread;
use std::time::Duration;

use ndwire_testkit::{Faults, Relay, free_address};
use ndwire_transport::{LossCause, RecvError, SendError};

use crate::conformance::many_publishers_each_keep_their_order;
use crate::support::*;

/// The places of the publisher and of the subscriber, and the relay between them.
pub fn relayed(faults: Faults, seed: u64) -> (Place, Place, Relay) {
    let target = free_address();
    let relay = Relay::start(target, faults, seed);
    let [near, far] =
        [relay.address(), target].map(|address| Place::new(&format!("udp://{address}")));
    (near, far, relay)
}

#[test]
fn a_hostile_network_delivers_everything_once_and_in_order() {
    let (near, far, relay) = relayed(Faults::HOSTILE, 1);
    let (mut publication, mut subscription) = (near.publish(), far.subscribe());
    let mut lens = assorted_lens(9, 600, 50_000);
    lens.push(6 << 20);
    thread::scope(|scope| {
        scope.spawn(|| send_all(&mut publication, &lens));
        expect_all(&mut subscription, &lens);
    });
    assert!(publication.stats().repaired_bytes > 0 && subscription.stats().drops.duplicate > 0);
    publication.close(PATIENCE).unwrap();
    assert_eq!(subscription.recv(MOMENT).unwrap_err(), RecvError::TimedOut);
    let link = relay.counters();
    assert!(
        link.dropped * 12 > link.offered && link.duplicated > 0 && link.reordered > 0,
        "{link:?}"
    );
}

#[test]
fn many_publishers_keep_their_order_on_a_hostile_network() {
    let (near, far, _relay) = relayed(Faults::HOSTILE, 2);
    many_publishers_each_keep_their_order(far.subscribe(), || near.publish());
}

#[test]
fn a_lost_tail_is_repaired_while_the_publisher_is_away() {
    let (near, far, relay) = relayed(Faults::default(), 3);
    let (mut publication, mut subscription) = (near.publish(), far.subscribe());
    publication.wait_for(1, PATIENCE).unwrap();
    relay.set_faults(Faults::partition());
    thread::scope(|scope| drop(scope.spawn(|| send_all(&mut publication, &[100]))));
    assert_eq!(subscription.recv(MOMENT).unwrap_err(), RecvError::TimedOut);
    relay.set_faults(Faults::default());
    expect_all(&mut subscription, &[100]);
}

#[test]
fn a_long_partition_is_an_error_on_both_sides_and_the_stream_resumes() {
    let (near, far, relay) = relayed(Faults::default(), 4);
    let timeout = Duration::from_secs(1);
    let [near, far] = [near, far].map(|place| place.with(|it| it.peer_timeout = timeout));
    let (mut publication, mut subscription) = (near.publish(), far.subscribe());
    publication.wait_for(1, PATIENCE).unwrap();
    relay.set_faults(Faults::partition());
    publication.send(b"lost", PATIENCE).unwrap();

    let Err(SendError::Lost(loss)) = publication.flush(PATIENCE) else { panic!("no loss") };
    assert_eq!(loss.cause, LossCause::Silent(timeout));
    let Err(RecvError::Lost(loss)) = subscription.recv(PATIENCE) else { panic!("no loss") };
    assert_eq!(loss.cause, LossCause::Silent(timeout));

    relay.set_faults(Faults::default());
    send_all(&mut publication, &[50]);
    expect_all(&mut subscription, &[50]);
}

#[test]
fn a_path_that_drops_long_datagrams_fails_with_the_cause_and_works_with_short_ones() {
    let (near, far, _relay) = relayed(Faults { longest: Some(1200), ..Faults::default() }, 6);
    let (near, mut subscription) =
        (near.with(|it| it.peer_timeout = Duration::from_secs(3)), far.subscribe());
    let mut publication = near.publish();
    publication.send(&[1; 100_000], PATIENCE).unwrap();
    let error = publication.flush(PATIENCE).unwrap_err().to_string();
    assert!(error.contains("1408 bytes do not; set a smaller mtu"), "{error}");
    assert_matches!(subscription.recv(PATIENCE), Err(RecvError::Lost(_)));
    send_all(&mut near.with(|it| it.mtu = 1184).publish(), &[100_000]);
    expect_all(&mut subscription, &[100_000]);
}

#[test]
fn an_unreliable_subscriber_asks_for_no_repair_and_counts_what_it_missed() {
    let (near, far, relay) = relayed(Faults::default(), 7);
    let (mut publication, mut subscription) =
        (near.publish(), far.with(|it| it.reliable = false).subscribe());
    for (faults, count) in [
        (Faults::default(), 1),
        (Faults { loss: 0.2, ..Faults::default() }, 300),
        (Faults::default(), 1),
    ] {
        relay.set_faults(faults);
        send_all(&mut publication, &vec![2000; count]);
        publication.flush(PATIENCE).unwrap();
    }
    let (mut received, mut skipped) = (0, 0);
    while received + skipped < 302 {
        (received, skipped) =
            (received + 1, skipped + subscription.recv(PATIENCE).unwrap().skipped());
    }
    assert_eq!((received + skipped, subscription.stats().naks), (302, 0));
    assert!(skipped > 30);
}
