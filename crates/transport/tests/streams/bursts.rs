//! Long runs of short messages, which take the quickest paths.

use std::collections::HashMap;
use std::thread;

use ndwire_testkit::pattern;
use ndwire_transport::Publication;

use crate::support::*;

on_channels! {
    [udp, ipc, keyed_udp]
    runs_of_one_length_arrive_whole_from_two_publishers,
    mixed_lengths_and_dropped_claims_keep_their_order_and_their_numbers,
}

const COUNT: u64 = 200_000;

/// Runs of many lengths, around each size that the paths tell apart.
fn message(number: u64) -> Vec<u8> {
    const LENS: [usize; 11] = [32, 0, 15, 16, 17, 31, 33, 48, 49, 64, 288];
    pattern(number, LENS[(number.isqrt() % LENS.len() as u64) as usize])
}

fn publish(mut publication: Publication, claims: bool) {
    // Made beforehand, so that they follow each other closely enough to be a burst.
    for bytes in Vec::from_iter((0..COUNT).map(message)) {
        match publication.claim(bytes.len()) {
            Ok(mut claim) if claims => {
                claim.bytes().copy_from_slice(&bytes);
                claim.commit();
            }
            _ => publication.send(&bytes, PATIENCE).unwrap(),
        }
    }
    publication.close(PATIENCE).unwrap();
}

fn runs_of_one_length_arrive_whole_from_two_publishers(place: Place) {
    let (first, mut subscription) = place.connect();
    let second = Publication::open_with(subscription.channel(), 1, &place.options).unwrap();
    let mut counts = HashMap::new();
    thread::scope(|scope| {
        scope.spawn(|| publish(first, true));
        scope.spawn(|| publish(second, false));
        while counts.values().sum::<u64>() < 2 * COUNT {
            subscription.wait(PATIENCE).unwrap();
            let polled = subscription.poll(|received| {
                let count = counts.entry(received.source().session).or_insert(0);
                assert!(received[..] == message(*count), "message {count}");
                assert_eq!((received.as_ptr().addr() % 64, received.skipped()), (0, 0));
                *count += 1;
            });
            polled.unwrap();
        }
    });
    assert_eq!(Vec::from_iter(counts.into_values()), [COUNT; 2]);
    assert_eq!(subscription.stats().messages, 2 * COUNT);
}

fn mixed_lengths_and_dropped_claims_keep_their_order_and_their_numbers(place: Place) {
    let (mut publication, mut subscription) = place.with(|it| it.log_len = 256 << 10).connect();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut len = |number| if number % 1000 == 0 { 20_000 } else { rng.usize(..200) };
    let messages = Vec::from_iter((0..COUNT / 2).map(|number| pattern(number, len(number))));
    thread::scope(|scope| {
        scope.spawn(|| {
            for (number, bytes) in messages.iter().enumerate() {
                if let (0, Ok(mut claim)) = (number % 7, publication.claim(number % 300)) {
                    claim.bytes().fill(0xFF);
                }
                publication.send(bytes, PATIENCE).unwrap();
            }
            publication.flush(PATIENCE).unwrap();
        });
        for (number, bytes) in messages.iter().enumerate() {
            let received = subscription.recv(PATIENCE).unwrap();
            assert!(received[..] == *bytes && received.skipped() == 0, "message {number}");
        }
    });
    let stats = publication.stats();
    assert_eq!((stats.messages, stats.peers[0].behind_bytes), (COUNT / 2, 0));
}

#[test]
fn a_subscriber_that_comes_between_short_messages_gets_the_rest() {
    [Place::fanout(), Place::ipc()].into_iter().for_each(join_between_short_messages);
}

fn join_between_short_messages(place: Place) {
    let (mut publication, _first) = place.connect();
    let mut offer = |numbers: std::ops::Range<u64>| {
        numbers.for_each(|number| publication.offer(&number.to_ne_bytes()).unwrap());
    };
    offer(0..1000);
    let mut second = place.subscribe();
    eventually(|| (second.publishers() == 1).then_some(()));
    // The publisher hears of it a moment later, and no call but an offer may tell it.
    let mut next = 1000..1001;
    let first_seen = eventually(|| {
        offer(next.clone());
        next = next.end..next.end + 1;
        second.recv(MOMENT).ok()
    });
    offer(next.start..next.start + 1000);
    let first_seen = u64::from_ne_bytes(first_seen[..].try_into().unwrap());
    assert!(first_seen >= 1000);
    for number in first_seen + 1..next.start + 1000 {
        assert_eq!(second.recv(PATIENCE).unwrap()[..], number.to_ne_bytes());
    }
}
