//! What every kind of channel promises.

use std::assert_matches;
use std::collections::HashMap;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::thread;
use std::time::{Duration, Instant};

use ndwire_testkit::pattern;
use ndwire_transport::{
    Bytes, Deadline, EventKind, Interrupt, LossCause, OfferError, Publication, RecvError,
    SendError, Stall, Subscription, TooLong,
};

use crate::support::*;

on_channels! {
    [udp, fanout, multicast, ipc, keyed_udp, keyed_fanout, keyed_ipc]
    many_publishers_share_a_subscriber,
    replies_find_their_way_back,
    a_latest_subscriber_gets_the_newest_and_knows_how_many_it_skipped,
    a_subscription_wakes_a_poller_that_waits_on_several,
    messages_of_every_size_arrive_in_order,
    every_way_to_send_gives_the_same_message,
    the_publisher_may_start_first,
    a_send_with_nobody_listening_times_out,
    an_interrupt_ends_a_wait_that_has_no_deadline,
    streams_of_one_channel_stay_apart,
    a_slow_subscriber_causes_back_pressure_and_loses_nothing,
    the_end_of_a_burst_is_sent_while_the_publisher_is_away,
    owned_messages_are_sent_while_the_publisher_is_away,
    a_claim_that_is_dropped_or_forgotten_sends_nothing,
    a_message_that_is_given_up_part_way_is_never_delivered,
    kept_messages_stay_intact_and_stall_nothing,
    holding_more_than_the_limit_is_an_error_that_loses_nothing,
    a_message_over_the_subscribers_limit_is_refused,
    both_ends_see_arrivals_and_goodbyes,
    a_dropped_publication_delivers_what_it_had,
    a_subscriber_that_leaves_early_fails_the_next_call_once,
    an_aborted_message_is_a_loss_to_the_subscriber,
    what_was_acknowledged_can_be_read_after_leaving,
    the_stream_outlives_callers_that_compute_past_the_timeout,
}

/// Offers 1,000-byte messages until the subscriber holds no more. Returns their lengths.
pub fn fill(publication: &mut Publication) -> Vec<usize> {
    let mut lens = Vec::new();
    loop {
        match publication.send(&pattern(lens.len() as u64, 1000), MOMENT * 3) {
            Ok(()) => lens.push(1000),
            Err(SendError::TimedOut(Stall::BackPressure)) => return lens,
            Err(other) => panic!("{other}"),
        }
        assert!(lens.len() < 100_000, "memory is not bounded");
    }
}

fn messages_of_every_size_arrive_in_order(place: Place) {
    let (mut publication, mut subscription) = place.connect();
    let mut lens = assorted_lens(1, 1500, 300_000);
    lens.extend([40 << 20, 0, (4 << 20) + 1]);
    thread::scope(|scope| {
        scope.spawn(|| send_all(&mut publication, &lens));
        expect_all(&mut subscription, &lens);
    });
    publication.close(PATIENCE).unwrap();
}

fn every_way_to_send_gives_the_same_message(place: Place) {
    let (mut publication, mut subscription) = place.connect();
    // A group's log is kept a little longer for its other members, so a flush would not free it.
    thread::sleep(MOMENT);
    for len in [0, 1, 1376, 1377, 100_000, publication.max_offer_len().min(30 << 20)] {
        let message = pattern(7, len);
        let (head, tail) = message.split_at(len / 3);
        let owned = [head, &[], tail].map(Bytes::copy_from_slice);
        let ways: [&dyn Fn(&mut Publication); 5] = [
            &|publication| publication.offer(&message).unwrap(),
            &|publication| publication.offer_vectored(&[head, &[], tail]).unwrap(),
            &|publication| publication.offer_owned(&owned).unwrap(),
            &|publication| {
                let mut claim = publication.claim(len).unwrap();
                claim.bytes().copy_from_slice(&message);
                claim.commit();
            },
            &|publication| {
                let sent = publication.send_with(len, PATIENCE, |writer| {
                    message.chunks(999).try_for_each(|piece| writer.write_all(piece))
                });
                sent.unwrap();
            },
        ];
        for (way, send) in ways.iter().enumerate() {
            send(&mut publication);
            let mut lent = Vec::new();
            while lent.is_empty() {
                subscription.wait(PATIENCE).unwrap();
                subscription
                    .poll(|it| lent.push((it.to_vec(), it.as_ptr() as usize % 64)))
                    .unwrap();
            }
            assert!(lent == [(message.clone(), 0)], "{len} bytes, way {way}");
            publication.flush(PATIENCE).unwrap();
        }
    }
    let (len, limit) = (publication.max_offer_len() + 1, publication.max_offer_len());
    assert_eq!(publication.claim(len).err(), Some(TooLong::ForOffer { len, limit }.into()));
}

fn the_publisher_may_start_first(place: Place) {
    let mut publication = place.publish();
    assert_eq!(publication.offer(b"early"), Err(OfferError::NotConnected));
    thread::scope(|scope| {
        scope.spawn(|| send_all(&mut publication, &[10, 100_000]));
        thread::sleep(MOMENT);
        expect_all(&mut place.subscribe(), &[10, 100_000]);
    });
}

fn a_send_with_nobody_listening_times_out(place: Place) {
    let error = place.publish().send(b"hello", MOMENT).unwrap_err();
    assert!(error.to_string().starts_with("timed out waiting for a subscriber"), "{error}");
    assert_eq!(place.subscribe().recv(MOMENT).unwrap_err(), RecvError::TimedOut);
}

fn an_interrupt_ends_a_wait_that_has_no_deadline(place: Place) {
    let start = Instant::now();
    let place =
        place.with(|it| it.interrupt = Some(Interrupt::new(move || start.elapsed() > MOMENT)));
    assert_eq!(place.subscribe().recv(Deadline::Never).unwrap_err(), RecvError::Interrupted);
    assert_matches!(place.publish().send(b"hello", Deadline::Never), Err(SendError::Interrupted));
}

fn streams_of_one_channel_stay_apart(place: Place) {
    let Place { channel, options } = &place;
    let mut subscriptions =
        [1, 2, -3].map(|id| Subscription::open_with(channel, id, options).unwrap());
    let mut publications =
        [1, 2, -3].map(|id| Publication::open_with(channel, id, options).unwrap());
    let lens = [0, 1, 2].map(|seed| assorted_lens(seed, 200, 100_000));
    thread::scope(|scope| {
        for ((publication, subscription), lens) in
            publications.iter_mut().zip(&mut subscriptions).zip(&lens)
        {
            scope.spawn(|| send_all(publication, lens));
            scope.spawn(|| expect_all(subscription, lens));
        }
    });
}

fn a_slow_subscriber_causes_back_pressure_and_loses_nothing(place: Place) {
    let (mut publication, mut subscription) = place.connect();
    let lens = fill(&mut publication);
    assert_eq!(publication.offer(&[0; 1000]), Err(OfferError::BackPressure));
    expect_all(&mut subscription, &lens);
    publication.flush(PATIENCE).unwrap();
    assert_eq!(subscription.poll(|_| ()), Ok(0));
}

fn the_end_of_a_burst_is_sent_while_the_publisher_is_away(place: Place) {
    let (mut publication, mut subscription) = place.connect();
    for burst_len in [1, 2, 3, 4, 50, 3000] {
        thread::scope(|scope| {
            scope.spawn(|| (0..burst_len).for_each(|_| publication.offer(&[9; 32]).unwrap()));
        });
        (0..burst_len).for_each(|_| assert_eq!(subscription.recv(PATIENCE).unwrap()[..], [9; 32]));
    }
}

fn owned_messages_are_sent_while_the_publisher_is_away(place: Place) {
    let (mut publication, lens) = (place.publish(), [30 << 20, 0, 5, 3 << 20]);
    thread::scope(|scope| {
        scope.spawn(|| {
            for (index, len) in lens.into_iter().enumerate() {
                publication.offer_owned(&[pattern(index as u64, len).into()]).unwrap();
            }
        });
    });
    let mut subscription = place.subscribe();
    expect_all(&mut subscription, &lens);
    publication.send(b"after", PATIENCE).unwrap();
    assert_eq!(&subscription.recv(PATIENCE).unwrap()[..], b"after");
}

fn a_claim_that_is_dropped_or_forgotten_sends_nothing(place: Place) {
    let (mut publication, mut subscription) = place.connect();
    for len in [8, 5000, 1 << 20] {
        publication.claim(len).unwrap().bytes().fill(1);
        let _forgotten = std::mem::ManuallyDrop::new(publication.claim(len).unwrap());
        publication.offer(b"real").unwrap();
        assert_eq!(&subscription.recv(PATIENCE).unwrap()[..], b"real");
    }
}

fn a_message_that_is_given_up_part_way_is_never_delivered(place: Place) {
    let (mut publication, mut subscription) = place.connect();
    let short = publication.send_with(100_000, PATIENCE, |writer| writer.write_all(&[1; 99_999]));
    assert_matches!(short, Err(SendError::WrongLength { announced: 100_000, given: 99_999 }));
    let long = publication.send_with(4, PATIENCE, |writer| writer.write_all(b"12345"));
    assert_matches!(long, Err(SendError::WrongLength { announced: 4, given: 5 }));

    // Large messages pile up until one of them times out in the middle.
    let large = pattern(0, 9 << 20);
    let sent = (0..100).take_while(|_| publication.send(&large, MOMENT * 5).is_ok()).count();
    assert!((1..100).contains(&sent));
    (0..sent).for_each(|_| assert!(subscription.recv(PATIENCE).unwrap()[..] == large));
    publication.send(b"next", PATIENCE).unwrap();
    assert_eq!(&subscription.recv(PATIENCE).unwrap()[..], b"next");
}

fn kept_messages_stay_intact_and_stall_nothing(place: Place) {
    let (mut publication, mut subscription) = place.connect();
    let lens = assorted_lens(3, 3000, 200_000);
    let kept: Vec<_> = thread::scope(|scope| {
        scope.spawn(|| send_all(&mut publication, &lens));
        lens.iter().map(|_| subscription.recv(PATIENCE).unwrap()).collect()
    });
    drop((publication, subscription));
    for (index, (message, &len)) in kept.iter().zip(&lens).enumerate() {
        assert!(message[..] == pattern(index as u64, len), "message {index}");
    }
}

fn holding_more_than_the_limit_is_an_error_that_loses_nothing(place: Place) {
    let (mut publication, mut subscription) = place.with(|it| it.max_held_len = 150_000).connect();
    (1..=3).for_each(|byte| publication.send(&[byte; 100_000], PATIENCE).unwrap());
    let kept = [(); 2].map(|()| subscription.recv(PATIENCE).unwrap());
    let too_much = RecvError::HoldingTooMuch { held: 200_000, limit: 150_000 };
    assert_eq!(subscription.recv(PATIENCE).unwrap_err(), too_much);
    drop(kept);
    assert_eq!(subscription.recv(PATIENCE).unwrap()[0], 3);
}

fn a_message_over_the_subscribers_limit_is_refused(place: Place) {
    let (mut publication, mut subscription) = place.with(|it| it.max_message_len = 1000).connect();
    let error = publication.send(&[0; 1001], PATIENCE).unwrap_err();
    assert_eq!(error.to_string(), "a message of 1001 bytes is over the subscriber's limit of 1000");
    send_all(&mut publication, &[1000]);
    expect_all(&mut subscription, &[1000]);
}

fn both_ends_see_arrivals_and_goodbyes(place: Place) {
    let (mut publication, mut subscription) = place.connect();
    assert_eq!(publication.next_event().unwrap().kind, EventKind::Arrived);
    assert_eq!(next_event(&mut subscription).kind, EventKind::Arrived);
    assert_eq!((publication.subscribers(), subscription.publishers()), (1, 1));
    drop(subscription);
    assert_eq!(eventually(|| publication.next_event()).kind, EventKind::Left);

    let mut subscription = place.subscribe();
    send_all(&mut publication, &[5]);
    publication.close(PATIENCE).unwrap();
    expect_all(&mut subscription, &[5]);
    assert_eq!(next_event(&mut subscription).kind, EventKind::Left);
    assert_eq!(subscription.publishers(), 0);
}

fn a_dropped_publication_delivers_what_it_had(place: Place) {
    let (mut publication, mut subscription) = place.connect();
    let lens = fill(&mut publication);
    thread::scope(|scope| {
        scope.spawn(|| drop(publication));
        expect_all(&mut subscription, &lens);
    });
    assert_eq!(next_event(&mut subscription).kind, EventKind::Left);
}

fn a_subscriber_that_leaves_early_fails_the_next_call_once(place: Place) {
    let (mut publication, subscription) = place.connect();
    fill(&mut publication);
    drop(subscription);
    let Err(SendError::Lost(loss)) = publication.flush(PATIENCE) else { panic!("no loss") };
    assert_matches!(loss.cause, LossCause::NotTaken { .. });

    let mut successor = place.subscribe();
    send_all(&mut publication, &[77]);
    expect_all(&mut successor, &[77]);
}

fn an_aborted_message_is_a_loss_to_the_subscriber(place: Place) {
    let (mut publication, mut subscription) = place.connect();
    fill(&mut publication);
    (0..3).for_each(|_| publication.offer_owned(&[vec![0; 20 << 20].into()]).unwrap());
    publication.abort();
    let error = std::iter::repeat_with(|| subscription.recv(PATIENCE)).find_map(Result::err);
    let Some(RecvError::Lost(loss)) = error else { panic!("{error:?}") };
    assert_eq!(loss.cause, LossCause::Aborted);
}

fn what_was_acknowledged_can_be_read_after_leaving(place: Place) {
    let (mut publication, mut subscription) = place.connect();
    send_all(&mut publication, &[1, 200_000, 3]);
    publication.flush(PATIENCE).unwrap();
    subscription.leave();
    expect_all(&mut subscription, &[1, 200_000, 3]);
    assert_eq!(subscription.recv(Duration::ZERO).unwrap_err(), RecvError::TimedOut);
    publication.close(Deadline::Stalled(PATIENCE)).unwrap();
}

fn the_stream_outlives_callers_that_compute_past_the_timeout(place: Place) {
    let timeout = Duration::from_secs(1);
    let (mut publication, mut subscription) = place.with(|it| it.peer_timeout = timeout).connect();
    let lens = fill(&mut publication);
    thread::sleep(timeout * 3);
    expect_all(&mut subscription, &lens);
    publication.close(PATIENCE).unwrap();
}

/// Publishers that share a subscriber, each with its own sequence.
pub fn many_publishers_each_keep_their_order(
    mut subscription: Subscription,
    open: impl Fn() -> Publication + Sync,
) {
    let (publishers, lens) = (6, assorted_lens(5, 150, 60_000));
    thread::scope(|scope| {
        for _ in 0..publishers {
            scope.spawn(|| {
                let mut publication = open();
                send_all(&mut publication, &lens);
                publication.close(PATIENCE).unwrap();
            });
        }
        let mut counts = HashMap::new();
        for _ in 0..publishers * lens.len() {
            let message = subscription.recv(PATIENCE).unwrap();
            let index: &mut usize = counts.entry(*message.source()).or_default();
            assert!(message[..] == pattern(*index as u64, lens[*index]), "message {index}");
            *index += 1;
        }
        assert_eq!(counts.len(), publishers);
    });
    assert_eq!(subscription.recv(MOMENT).unwrap_err(), RecvError::TimedOut);
}

fn many_publishers_share_a_subscriber(place: Place) {
    many_publishers_each_keep_their_order(place.subscribe(), || place.publish());
}

fn replies_find_their_way_back(place: Place) {
    let (mut publication, mut subscription) = place.connect();
    let mut replies = publication.subscribe_to_replies(2).unwrap();
    publication.send(b"ping", PATIENCE).unwrap();
    let request = subscription.recv(PATIENCE).unwrap();
    send_all(&mut subscription.publish_replies(request.source(), 2).unwrap(), &[4, 100_000]);
    expect_all(&mut replies, &[4, 100_000]);
}

fn a_latest_subscriber_gets_the_newest_and_knows_how_many_it_skipped(place: Place) {
    for (len, count) in [(8, 5000), (3000, 300), (6 << 20, 12)] {
        let (mut publication, mut subscription) =
            place.clone().with(|it| it.latest = true).connect();
        send_all(&mut publication, &vec![len; count]);
        publication.close(PATIENCE).unwrap();
        let newest = subscription.recv(PATIENCE).unwrap();
        assert!(
            newest[..] == pattern(count as u64 - 1, len) && newest.skipped() == count as u64 - 1,
            "{len}"
        );
        assert_eq!(subscription.recv(Duration::ZERO).unwrap_err(), RecvError::TimedOut);
    }
}

fn a_subscription_wakes_a_poller_that_waits_on_several(place: Place) {
    let Place { channel, options } = &place;
    let mut subscriptions = [0, 1].map(|id| Subscription::open_with(channel, id, options).unwrap());
    let (mut poll, mut events) = (mio::Poll::new().unwrap(), mio::Events::with_capacity(4));
    for (index, subscription) in subscriptions.iter_mut().enumerate() {
        let source = &mut mio::unix::SourceFd(&subscription.as_raw_fd());
        poll.registry().register(source, mio::Token(index), mio::Interest::READABLE).unwrap();
        subscription.arm();
    }
    thread::scope(|scope| {
        for stream in [0, 1] {
            scope.spawn(move || {
                let mut publication = Publication::open_with(channel, stream, options).unwrap();
                for number in 0..200u8 {
                    publication
                        .send(&vec![number; 1 + 200 * usize::from(number)], PATIENCE)
                        .unwrap();
                    thread::sleep(Duration::from_micros(u64::from(number % 5) * 300));
                }
            });
        }
        let (mut counts, mut wakes) = ([0, 0], 0);
        while counts != [200, 200] {
            poll.poll(&mut events, Some(PATIENCE)).unwrap();
            wakes += 1;
            assert!(!events.is_empty() && wakes < 2000, "{wakes} wake-ups for {counts:?}");
            for mio::Token(index) in events.iter().map(|event| event.token()) {
                let count = &mut counts[index];
                subscriptions[index]
                    .poll(|it| assert_eq!(std::mem::replace(count, it[0] + 1), it[0]))
                    .unwrap();
                subscriptions[index].arm();
            }
        }
    });
}
