//! What a publisher learns of the messages that a subscriber's program has taken.

use std::assert_matches;
use std::thread;
use std::time::Duration;

use ndwire_transport::{Deadline, EventKind, LossCause, Publication, RecvError, SendError, Stall};

use crate::conformance::fill;
use crate::support::*;

on_channels! {
    [udp, fanout, multicast, keyed_udp, keyed_fanout, ipc, keyed_ipc]
    closing_with_unread_messages_reports_their_count_to_both_ends,
    dropping_with_unread_messages_reports_their_count_to_the_publisher,
    the_count_includes_messages_that_are_still_in_the_log,
    closing_with_everything_read_reports_nothing,
    a_latest_subscriber_closes_with_nothing_to_report,
    each_publisher_learns_its_own_count,
    a_flush_waits_for_manual_acknowledgements,
    manual_acknowledgements_follow_the_order_of_receipt,
    manual_acknowledgements_postpone_a_stall_timeout,
    unacknowledged_messages_do_not_hold_the_stream_back,
    leaving_reports_unacknowledged_messages_and_discards_unread_ones,
}

#[track_caller]
fn assert_not_taken(outcome: Result<(), SendError>, message_count: u64) {
    let Err(SendError::Lost(loss)) = outcome else { panic!("{outcome:?}") };
    assert_eq!(loss.cause, LossCause::NotTaken { message_count });
}

#[track_caller]
fn assert_unacknowledged(publication: &mut Publication) {
    assert_matches!(publication.flush(MOMENT), Err(SendError::TimedOut(Stall::BackPressure)));
}

fn disable_auto_acknowledge(place: Place) -> Place {
    place.with(|it| it.auto_acknowledge = false)
}

fn closing_with_unread_messages_reports_their_count_to_both_ends(place: Place) {
    let (mut publication, mut subscription) = place.connect();
    let lens = assorted_lens(1, 100, 20_000);
    send_all(&mut publication, &lens);
    publication.flush(PATIENCE).unwrap();
    expect_all(&mut subscription, &lens[..1]);
    assert_eq!(subscription.close(), 99);
    assert_not_taken(publication.close(PATIENCE), 99);
}

fn dropping_with_unread_messages_reports_their_count_to_the_publisher(place: Place) {
    let (mut publication, subscription) = place.connect();
    send_all(&mut publication, &[10, 0, 100_000]);
    publication.flush(PATIENCE).unwrap();
    drop(subscription);
    assert_not_taken(publication.send(b"next", PATIENCE), 3);
}

fn the_count_includes_messages_that_are_still_in_the_log(place: Place) {
    let (mut publication, subscription) = place.connect();
    let message_count = fill(&mut publication).len() as u64;
    assert_eq!(subscription.close(), message_count);
    assert_not_taken(publication.flush(PATIENCE), message_count);
}

fn closing_with_everything_read_reports_nothing(place: Place) {
    let (mut publication, mut subscription) = place.connect();
    send_all(&mut publication, &[10, 100_000]);
    expect_all(&mut subscription, &[10, 100_000]);
    assert_eq!(subscription.close(), 0);
    publication.close(PATIENCE).unwrap();
}

fn a_latest_subscriber_closes_with_nothing_to_report(place: Place) {
    let (mut publication, mut subscription) =
        disable_auto_acknowledge(place).with(|it| it.latest = true).connect();
    send_all(&mut publication, &[10]);
    expect_all(&mut subscription, &[10]);
    send_all(&mut publication, &[10; 5]);
    publication.flush(PATIENCE).unwrap();
    assert_eq!(subscription.close(), 0);
    publication.close(PATIENCE).unwrap();
}

/// A fan-out has one publisher, so there the first has closed before the second opens.
fn each_publisher_learns_its_own_count(place: Place) {
    let (mut first, subscription) = place.connect();
    send_all(&mut first, &[10; 2]);
    first.close(PATIENCE).unwrap();
    let mut second = place.publish();
    send_all(&mut second, &[10; 5]);
    second.flush(PATIENCE).unwrap();
    assert_eq!(subscription.close(), 7);
    assert_not_taken(second.close(PATIENCE), 5);
}

fn a_flush_waits_for_manual_acknowledgements(place: Place) {
    let (mut publication, mut subscription) = disable_auto_acknowledge(place).connect();
    let lens = [10, 10, 100_000];
    send_all(&mut publication, &lens);
    // Only what has been received can be acknowledged.
    subscription.acknowledge(3);
    assert_unacknowledged(&mut publication);
    let mut received_count = 0;
    while received_count < lens.len() {
        subscription.wait(PATIENCE).unwrap();
        received_count += subscription.poll(|_| ()).unwrap();
    }
    subscription.acknowledge(2);
    assert_unacknowledged(&mut publication);
    subscription.acknowledge(u64::MAX);
    publication.close(PATIENCE).unwrap();
    assert_eq!(subscription.close(), 0);
}

fn manual_acknowledgements_follow_the_order_of_receipt(place: Place) {
    let place = disable_auto_acknowledge(place);
    let (mut first, mut subscription) = place.connect();
    send_all(&mut first, &[10; 2]);
    expect_all(&mut subscription, &[10; 2]);
    first.abort();
    assert_eq!(next_event(&mut subscription).kind, EventKind::Left);
    let mut second = place.publish();
    send_all(&mut second, &[10; 3]);
    expect_all(&mut subscription, &[10; 3]);
    subscription.acknowledge(3);
    assert_eq!(subscription.close(), 2);
    assert_not_taken(second.close(PATIENCE), 2);
}

fn manual_acknowledgements_postpone_a_stall_timeout(place: Place) {
    let (mut publication, mut subscription) = disable_auto_acknowledge(place).connect();
    send_all(&mut publication, &[10; 30]);
    expect_all(&mut subscription, &[10; 30]);
    thread::scope(|scope| {
        scope.spawn(|| publication.flush(Deadline::Stalled(MOMENT * 20)).unwrap());
        for _ in 0..30 {
            thread::sleep(MOMENT);
            subscription.acknowledge(1);
        }
    });
}

fn unacknowledged_messages_do_not_hold_the_stream_back(place: Place) {
    let (mut publication, mut subscription) = disable_auto_acknowledge(place).connect();
    let lens = [10_000; 1000];
    thread::scope(|scope| {
        scope.spawn(|| send_all(&mut publication, &lens));
        expect_all(&mut subscription, &lens);
    });
    subscription.acknowledge(400);
    assert_eq!(subscription.close(), 600);
    assert_not_taken(publication.close(PATIENCE), 600);
}

fn leaving_reports_unacknowledged_messages_and_discards_unread_ones(place: Place) {
    let (mut publication, mut subscription) = disable_auto_acknowledge(place).connect();
    let lens = [10, 10, 10, 100_000, 10];
    send_all(&mut publication, &lens);
    expect_all(&mut subscription, &lens[..2]);
    subscription.acknowledge(1);
    assert_unacknowledged(&mut publication);
    subscription.leave();
    assert_eq!(subscription.recv(Duration::ZERO).unwrap_err(), RecvError::TimedOut);
    assert_not_taken(publication.close(PATIENCE), 4);
    assert_eq!(subscription.close(), 4);
}

#[test]
fn owned_messages_count_only_for_the_subscriber_that_left_them_queued() {
    let place = Place::ipc();
    let (mut publication, mut first) = place.connect();
    // More than the log takes, also after the subscriber has discarded its unread messages.
    let message = [vec![0; 1 << 20].into()];
    (0..200).for_each(|_| publication.offer_owned(&message).unwrap());
    first.recv(PATIENCE).unwrap();
    drop(first);
    assert_matches!(publication.flush(PATIENCE), Err(SendError::Lost(_)));

    let second = place.subscribe();
    send_all(&mut publication, &[10; 2]);
    assert_eq!(second.close(), 2);
    assert_not_taken(publication.close(PATIENCE), 2);
}
