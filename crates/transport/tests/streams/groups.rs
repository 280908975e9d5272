//! One publisher and several subscribers.

use std::assert_matches;
use std::io::Write;
use std::thread;

use ndwire_testkit::{free_address, pattern};
use ndwire_transport::{
    EventKind, FlowControl, HostPort, LossCause, OfferError, RecvError, SendError,
};

use crate::conformance::fill;
use crate::support::*;

on_channels! {
    [fanout, multicast, ipc]
    the_first_message_reaches_all_that_were_waited_for,
    the_slowest_subscriber_sets_the_pace,
    the_loss_of_one_subscriber_cuts_no_other_short,
    one_that_joins_in_a_large_message_starts_at_the_next,
    a_latest_subscriber_that_never_reads_holds_up_nobody,
    a_minimum_group_size_holds_the_first_message_back,
}

fn the_first_message_reaches_all_that_were_waited_for(place: Place) {
    let (mut publication, lens) = (place.publish(), assorted_lens(1, 300, 200_000));
    thread::scope(|scope| {
        (0..4).for_each(|_| drop(scope.spawn(|| expect_all(&mut place.subscribe(), &lens))));
        publication.wait_for(4, PATIENCE).unwrap();
        send_all(&mut publication, &lens);
        publication.close(PATIENCE).unwrap();
    });
}

fn the_slowest_subscriber_sets_the_pace(place: Place) {
    let (mut publication, mut quick, mut slow) =
        (place.publish(), place.subscribe(), place.subscribe());
    publication.wait_for(2, PATIENCE).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| while quick.recv(PATIENCE).unwrap().len() == 1000 {});
        let lens = fill(&mut publication);
        expect_all(&mut slow, &lens);
        publication.send(b"end", PATIENCE).unwrap();
    });
}

fn the_loss_of_one_subscriber_cuts_no_other_short(place: Place) {
    let (mut publication, mut staying, leaving) =
        (place.publish(), place.subscribe(), place.subscribe());
    publication.wait_for(2, PATIENCE).unwrap();
    (0..30).for_each(|index| publication.offer_owned(&[pattern(index, 2 << 20).into()]).unwrap());
    drop(leaving);
    thread::scope(|scope| {
        scope.spawn(|| drop(publication));
        expect_all(&mut staying, &[2 << 20; 30]);
    });
}

fn one_that_joins_in_a_large_message_starts_at_the_next(place: Place) {
    let (mut publication, mut early) = place.connect();
    let (large, mut late) = (pattern(0, 3 << 20), None);
    let sent = publication.send_with(large.len(), PATIENCE, |writer| {
        writer.write_all(&large[..1 << 20])?;
        let late = late.insert(place.subscribe());
        eventually(|| (late.publishers() == 1).then_some(()));
        writer.write_all(&large[1 << 20..])
    });
    sent.unwrap();
    publication.wait_for(2, PATIENCE).unwrap();
    publication.send(b"next", PATIENCE).unwrap();
    expect_all(&mut early, &[large.len()]);
    [early, late.unwrap()]
        .iter_mut()
        .for_each(|it| assert_eq!(&it.recv(PATIENCE).unwrap()[..], b"next"));
}

fn a_latest_subscriber_that_never_reads_holds_up_nobody(place: Place) {
    let (mut publication, mut recorder) = (place.publish(), place.subscribe());
    let (mut viewer, lens) =
        (place.with(|it| it.latest = true).subscribe(), assorted_lens(2, 1000, 500_000));
    publication.wait_for(2, PATIENCE).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| expect_all(&mut recorder, &lens));
        send_all(&mut publication, &lens);
    });
    let mut accounted = 0;
    while accounted < 1000 {
        let message = viewer.recv(PATIENCE).unwrap();
        accounted += message.skipped() + 1;
        assert!(message[..] == pattern(accounted - 1, lens[accounted as usize - 1]));
    }
    publication.close(PATIENCE).unwrap();
}

fn a_minimum_group_size_holds_the_first_message_back(place: Place) {
    let (mut publication, _first) = place.clone().with(|it| it.min_group_size = 2).connect();
    assert_eq!(publication.offer(b"early"), Err(OfferError::NotConnected));
    let mut second = place.subscribe();
    send_all(&mut publication, &[10]);
    expect_all(&mut second, &[10]);
}

#[test]
fn max_and_tagged_flow_control_leave_a_slow_subscriber_behind_and_say_so() {
    for flow_control in [FlowControl::Max, FlowControl::Tagged(7)] {
        let place = Place::fanout().with(|it| it.flow_control = flow_control);
        let (mut publication, mut slow) = (place.publish(), place.subscribe());
        let (mut quick, mut losses) =
            (place.with(|it| it.group_tag = Some(7)).subscribe(), Vec::new());
        publication.wait_for(2, PATIENCE).unwrap();
        for number in 0..600 {
            while let Err(error) = publication.send(&pattern(number, 100_000), PATIENCE) {
                let SendError::Lost(loss) = error else { panic!("{error}") };
                losses.push(loss.cause);
            }
            assert!(quick.recv(PATIENCE).unwrap()[..] == pattern(number, 100_000));
        }
        assert_eq!(losses[0], LossCause::FellBehind);
        let error = std::iter::repeat_with(|| slow.recv(PATIENCE)).find_map(Result::err);
        assert_matches!(error, Some(RecvError::Lost(_)));
    }
}

#[test]
fn destinations_are_added_and_removed_by_hand() {
    let places = [(); 3].map(|()| HostPort::from(free_address()));
    let mut subscriptions =
        [0, 1].map(|index| Place::new(&format!("udp://{}", places[index])).subscribe());
    let mut publication = Place::new("aeron:udp?control-mode=manual").publish();
    // Nobody listens at the third.
    assert!(places.iter().all(|place| publication.add_destination(place).unwrap()));
    assert!(!publication.add_destination(&places[0]).unwrap());
    for _ in 0..2 {
        publication.wait_for(2, PATIENCE).unwrap();
        send_all(&mut publication, &[10, 6 << 20]);
        assert!(publication.remove_destination(&places[1]).unwrap());
        publication.send(b"for the first alone", PATIENCE).unwrap();
        subscriptions.iter_mut().for_each(|subscription| expect_all(subscription, &[10, 6 << 20]));
        assert_eq!(subscriptions[0].recv(PATIENCE).unwrap().len(), 19);
        assert_eq!(next_event(&mut subscriptions[1]).kind, EventKind::Left);
        assert!(publication.add_destination(&places[1]).unwrap());
    }
    publication.close(PATIENCE).unwrap();
    assert!(Place::udp().publish().add_destination(&places[0]).is_err());
}
