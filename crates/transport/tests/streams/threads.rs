//! A publication that threads share.

use std::assert_matches;
use std::thread;

use ndwire_testkit::pattern;
use ndwire_transport::{OfferError, RecvError};

use crate::support::*;

on_channels! {
    [udp, ipc]
    each_thread_keeps_its_order,
    a_shared_publication_that_gives_up_on_its_queue_is_a_loss_to_the_subscriber,
    waiting_for_another_subscriber_holds_back_no_message,
    every_offer_that_was_taken_arrives_without_another_call,
}

fn each_thread_keeps_its_order(place: Place) {
    let (publication, mut subscription) = place.connect();
    let (shared, mut lens) = (publication.into_shared().unwrap(), assorted_lens(1, 2000, 5000));
    lens[1000] = 20 << 20;
    let message =
        |thread: u8, index: usize| [&[thread], &pattern(index as u64, lens[index])[..]].concat();
    thread::scope(|scope| {
        for thread in 0..4 {
            let (shared, count) = (shared.clone(), lens.len());
            scope.spawn(move || {
                (0..count).for_each(|index| shared.send(&message(thread, index), PATIENCE).unwrap())
            });
        }
        let mut counts = [0; 4];
        while counts != [lens.len(); 4] {
            let received = subscription.recv(PATIENCE).unwrap();
            let count = &mut counts[usize::from(received[0])];
            assert!(received[..] == message(received[0], *count));
            *count += 1;
        }
    });
    shared.flush(PATIENCE).unwrap();
}

fn every_offer_that_was_taken_arrives_without_another_call(place: Place) {
    let (publication, mut subscription) = place.connect();
    let shared = publication.into_shared().unwrap();
    let offer_until_full = || {
        let outcomes = (0..50_000).map(|_| shared.offer(&[7; 500]));
        outcomes
            .filter(|outcome| outcome != &Err(OfferError::BackPressure))
            .map(Result::unwrap)
            .count()
    };
    let taken: usize = thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(offer_until_full)).map(|it| it.join().unwrap()).iter().sum()
    });
    assert!((1000..200_000).contains(&taken), "{taken}");
    (0..taken).for_each(|_| assert_eq!(subscription.recv(PATIENCE).unwrap()[..], [7; 500]));
    assert_eq!(subscription.recv(MOMENT).unwrap_err(), RecvError::TimedOut);
}

fn a_shared_publication_that_gives_up_on_its_queue_is_a_loss_to_the_subscriber(place: Place) {
    let (mut publication, mut subscription) = place.with(|it| it.linger = MOMENT).connect();
    crate::conformance::fill(&mut publication);
    let shared = publication.into_shared().unwrap();
    thread::scope(|scope| {
        // While this send holds the publication, offers are queued. So is a send that meets one.
        let is_refused = |_| shared.send(&[0; 1000], MOMENT * 10).is_err();
        scope.spawn(move || assert!((0..100_000).any(is_refused)));
        eventually(|| shared.offer(&[0; 1000]).ok());
    });
    drop(shared);
    let error = std::iter::repeat_with(|| subscription.recv(PATIENCE)).find_map(Result::err);
    assert_matches!(error, Some(RecvError::Lost(_)));
}

fn waiting_for_another_subscriber_holds_back_no_message(place: Place) {
    let (publication, mut subscription) = place.connect();
    let shared = publication.into_shared().unwrap();
    thread::scope(|scope| {
        let waiting = scope.spawn(|| assert!(shared.wait_for(2, MOMENT * 30).is_err()));
        thread::sleep(MOMENT);
        shared.offer(b"meanwhile").unwrap();
        subscription.recv(PATIENCE).unwrap();
        assert!(!waiting.is_finished());
    });
}
