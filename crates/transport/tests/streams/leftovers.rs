//! Claims and loans that are not fully written.

use std::thread;

use ndwire_transport::{Publication, Subscription};

use crate::support::*;

const SECRET: u8 = 0xA5;
const LONG: usize = 1 << 20;
/// A lane, the ring, a UDP staging buffer, and a segment.
const LENS: [usize; 5] = [8, 32, 1000, 10_000, LONG];

on_channels! {
    [fanout, ipc]
    a_later_subscriber_gets_zeros,
    a_later_latest_subscriber_gets_zeros,
    bytes_that_were_never_sent_are_zeroed,
}

/// Sends until every buffer that a message of `len` bytes can get has been filled with [`SECRET`].
fn fill_buffers(publication: &mut Publication, subscription: &mut Subscription, len: usize) {
    // Short messages must wrap the ring.
    for len in std::iter::repeat_n(len.max(1000), if len == LONG { 8 } else { 140 }) {
        let mut loan = publication.loan(len, PATIENCE).unwrap();
        loan.bytes_mut().unwrap().fill(SECRET);
        publication.send_loan(&mut loan, PATIENCE).unwrap();
        subscription.recv(PATIENCE).unwrap();
    }
}

fn use_small_log(place: Place) -> Place {
    place.with(|it| (it.log_len, it.term_len) = (64 << 10, 64 << 10))
}

/// Sends an unwritten claim, if one can be that long, and an unwritten loan. Calls `receive` for each.
fn send_unwritten(publication: &mut Publication, len: usize, mut receive: impl FnMut()) {
    if len <= publication.max_offer_len() {
        eventually(|| publication.claim(len).ok().map(|claim| claim.commit()));
        receive();
    }
    let mut loan = publication.loan(len, PATIENCE).unwrap();
    publication.send_loan(&mut loan, PATIENCE).unwrap();
    receive();
}

#[track_caller]
fn expect_zeros(subscription: &mut Subscription, len: usize) {
    assert!(subscription.recv(PATIENCE).unwrap()[..] == vec![0; len], "a message of {len} bytes");
}

fn check_later_subscriber(place: Place, is_latest: bool) {
    let place = use_small_log(place);
    let (mut publication, mut first) = place.connect();
    for len in LENS {
        fill_buffers(&mut publication, &mut first, len);
        let mut second = place.clone().with(|it| it.latest = is_latest).subscribe();
        publication.wait_for(2, PATIENCE).unwrap();
        for _ in 0..4 {
            send_unwritten(&mut publication, len, || {
                expect_zeros(&mut second, len);
                first.recv(PATIENCE).unwrap();
            });
        }
        publication.flush(PATIENCE).unwrap();
        drop(second);
        eventually(|| (publication.subscribers() == 1).then_some(()));
    }
}

fn a_later_subscriber_gets_zeros(place: Place) {
    check_later_subscriber(place, false);
}

fn a_later_latest_subscriber_gets_zeros(place: Place) {
    check_later_subscriber(place, true);
}

fn bytes_that_were_never_sent_are_zeroed(place: Place) {
    let (mut publication, mut subscription) = place.connect();
    for len in LENS.into_iter().flat_map(|len| [len; 6]) {
        publication.loan(len, PATIENCE).unwrap().bytes_mut().unwrap().fill(SECRET);
        eventually(|| publication.claim(len).ok().map(|mut claim| claim.bytes().fill(SECRET)));
        send_unwritten(&mut publication, len, || expect_zeros(&mut subscription, len));
    }
}

#[test]
fn a_segment_is_not_zeroed_while_the_subscribers_stay_the_same() {
    let (mut publication, mut subscription) = Place::ipc().connect();
    fill_buffers(&mut publication, &mut subscription, LONG);
    assert!(publication.loan(LONG, PATIENCE).unwrap()[..] == [SECRET; LONG]);
}

#[test]
fn a_shorter_message_does_not_make_the_rest_of_its_segment_current() {
    let place = Place::ipc();
    let (mut publication, mut first) = place.connect();
    fill_buffers(&mut publication, &mut first, LONG);
    let mut second = place.subscribe();
    publication.wait_for(2, PATIENCE).unwrap();
    for len in [LONG - 50_000, LONG].into_iter().flat_map(|len| [len; 5]) {
        send_unwritten(&mut publication, len, || {
            expect_zeros(&mut second, len);
            first.recv(PATIENCE).unwrap();
        });
    }
}

#[test]
fn a_subscriber_that_connects_while_loans_are_filled_starts_after_them() {
    let place = Place::ipc();
    let (mut publication, mut first) = place.connect();
    fill_buffers(&mut publication, &mut first, LONG);
    let mut open_loan = publication.loan(LONG, PATIENCE).unwrap();
    assert_eq!(open_loan[0], SECRET);
    let mut second = place.subscribe();
    eventually(|| (publication.stats().peers.len() == 2).then_some(()));
    thread::sleep(MOMENT);
    for _ in 0..4 {
        let next_loan = publication.loan(LONG, PATIENCE).unwrap();
        publication.send_loan(&mut open_loan, PATIENCE).unwrap();
        first.recv(PATIENCE).unwrap();
        open_loan = next_loan;
    }
    expect_zeros(&mut second, LONG);
}
