//! What is particular to shared memory. The command line's tests kill processes and change users.

use std::assert_matches;
use std::time::Duration;

use ndwire_testkit::pattern;
use ndwire_transport::{EventKind, OfferError, RecvError};

use crate::support::*;

#[test]
fn a_large_message_is_read_in_the_memory_that_it_was_written_in() {
    let (mut publication, mut subscription) = Place::ipc().connect();
    let mut claim = publication.claim(50 << 20).unwrap();
    let written_at = claim.bytes().as_ptr().addr();
    claim.commit();
    let message = subscription.recv(PATIENCE).unwrap();

    // The file and the offset in it that an address of this process is mapped to.
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let place = |address: usize| {
        maps.lines().find_map(|line| {
            let fields = Vec::from_iter(line.split([' ', '-']).filter(|field| field.len() > 3));
            let [start, end] =
                [0, 1].map(|index| usize::from_str_radix(fields[index], 16).unwrap());
            let fields = Vec::from_iter(line.split_whitespace());
            (start..end).contains(&address).then(|| {
                (fields[4], usize::from_str_radix(fields[2], 16).unwrap() + address - start)
            })
        })
    };
    assert_eq!(place(message.as_ptr().addr()).unwrap(), place(written_at).unwrap());
    assert_ne!(place(written_at).unwrap().0, "0");
}

#[test]
fn a_message_that_is_held_never_changes_even_after_its_subscription_has_gone() {
    let place = Place::ipc();
    let (mut publication, mut first) = place.connect();
    send_all(&mut publication, &[1 << 20]);
    let held = first.recv(PATIENCE).unwrap();
    drop(first);
    eventually(|| (publication.subscribers() == 0).then_some(()));
    let mut second = place.subscribe();
    for _ in 0..50 {
        publication.send(&[9; 1 << 20], PATIENCE).unwrap();
        second.recv(PATIENCE).unwrap();
    }
    drop(publication);
    assert!(held[..] == pattern(0, 1 << 20));
}

#[test]
fn more_kept_messages_than_there_are_segments_stall_nothing() {
    let (mut publication, mut subscription) = Place::ipc().connect();
    let exchange = |number: u32| {
        publication.send(&[number as u8; 16_400], PATIENCE).unwrap();
        subscription.recv(PATIENCE).unwrap()
    };
    let kept = Vec::from_iter((0..70_000).map(exchange));
    assert!(kept.iter().zip(0u32..).all(|(message, number)| message[..] == [number as u8; 16_400]));
}

#[test]
fn too_little_memory_is_an_error_that_names_the_amount() {
    let (mut publication, mut subscription) =
        Place::ipc().with(|it| it.max_message_len = usize::MAX).connect();
    for len in [1 << 45, isize::MAX as usize] {
        let Err(OfferError::NoMemory(error)) = publication.claim(len) else {
            panic!("it was not refused")
        };
        assert!(
            error.needed >= len && error.to_string().contains(&error.needed.to_string()),
            "{error}"
        );
    }
    send_all(&mut publication, &[1 << 20]);
    expect_all(&mut subscription, &[1 << 20]);
}

#[test]
fn a_loss_is_still_reported_after_leaving() {
    let (mut publication, mut subscription) = Place::ipc().connect();
    (0..3).for_each(|_| publication.offer_owned(&[vec![0; 20 << 20].into()]).unwrap());
    publication.abort();
    subscription.leave();
    let error = std::iter::repeat_with(|| subscription.recv(MOMENT)).find_map(Result::err);
    assert_matches!(error, Some(RecvError::Lost(_)));
}

#[test]
fn an_idle_publisher_keeps_nothing_of_subscribers_that_came_and_went() {
    let place = Place::ipc();
    let mut publication = place.publish();
    for _ in 0..20 {
        let mut subscription = place.subscribe();
        eventually(|| (subscription.publishers() == 1).then_some(()));
    }
    std::thread::sleep(MOMENT * 5);
    assert!(std::iter::from_fn(|| publication.next_event()).count() < 10);
}

#[test]
fn a_loan_is_nobody_elses_until_it_is_dropped() {
    let (mut publication, mut subscription) = Place::ipc().connect();
    let (mut other, mut others_subscription) = Place::ipc().connect();
    let mut churn = |publication: &mut ndwire_transport::Publication, expected: &[&[u8]]| {
        expected.iter().for_each(|it| assert!(subscription.recv(PATIENCE).unwrap()[..] == **it));
        for _ in 0..20 {
            publication.send(&[9; 1 << 20], PATIENCE).unwrap();
            subscription.recv(PATIENCE).unwrap();
        }
    };
    let (mut loan, bytes) = (publication.loan(1 << 20, PATIENCE).unwrap(), pattern(0, 1 << 20));
    loan.bytes_mut().unwrap().copy_from_slice(&bytes);
    churn(&mut publication, &[]);
    publication.send_loan(&mut loan, PATIENCE).unwrap();
    assert!(loan.bytes_mut().is_none());
    churn(&mut publication, &[&bytes]);

    publication.send_loan(&mut loan, PATIENCE).unwrap();
    churn(&mut publication, &[&bytes]);
    drop(publication);
    other.send_loan(&mut loan, PATIENCE).unwrap();
    assert!(others_subscription.recv(PATIENCE).unwrap()[..] == bytes);
}

#[test]
fn loans_are_used_again_whether_or_not_they_were_sent() {
    let (mut publication, mut subscription) = Place::ipc().connect();
    let places = std::collections::HashSet::<usize>::from_iter((0..100).map(|number| {
        let mut loan = publication.loan(1 << 20, PATIENCE).unwrap();
        if number % 2 == 0 {
            publication.send_loan(&mut loan, PATIENCE).unwrap();
            subscription.recv(PATIENCE).unwrap();
        }
        loan.as_ptr().addr()
    }));
    // Three more wait for their turn, until they have left the reader's cache.
    assert!(places.len() <= 5, "{} segments", places.len());
}

#[test]
fn a_wait_that_ends_has_a_message_to_poll_at_the_end_of_the_ring_too() {
    let (mut publication, mut subscription) =
        Place::ipc().with(|it| it.log_len = 64 << 10).connect();
    assert_eq!(next_event(&mut subscription).kind, EventKind::Arrived);
    for _ in 0..20 {
        // It skips the end of the ring when it would not fit there.
        drop(publication.claim(10_000).unwrap());
        assert_eq!(subscription.wait(Duration::ZERO), Err(RecvError::TimedOut));
        publication.send(&[1; 10_000], PATIENCE).unwrap();
        subscription.wait(PATIENCE).unwrap();
        assert_eq!(subscription.poll(|_| ()), Ok(1));
    }
}

#[test]
fn ends_that_came_late_are_found_when_the_earlier_ones_have_gone() {
    let place = Place::ipc();
    let mut subscription = Vec::from_iter((0..70).map(|_| place.subscribe())).pop().unwrap();
    let mut publication = place.publish();
    send_all(&mut publication, &[100]);
    assert_eq!(subscription.recv(PATIENCE).unwrap().len(), 100);

    let place = Place::ipc().with(|it| it.log_len = 64 << 10);
    let mut publication = Vec::from_iter((0..70).map(|_| place.publish())).pop().unwrap();
    let mut subscription = place.subscribe();
    send_all(&mut publication, &[100]);
    assert_eq!(subscription.recv(PATIENCE).unwrap().len(), 100);
}
