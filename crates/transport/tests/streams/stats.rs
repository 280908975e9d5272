//! The counters of a stream, from its handle and from another process.

use std::io::Write;
use std::net::UdpSocket;
use std::thread;

use ndwire_testkit::{Faults, fork};
use ndwire_transport::{Bytes, OfferError, ProcessStats, StreamEnd, StreamStats, Subscription};

use crate::conformance::fill;
use crate::faults::relayed;
use crate::support::*;

on_channels! {
    [udp, fanout, multicast, ipc, keyed_udp, keyed_ipc]
    every_message_counts_once_however_it_is_sent_and_taken,
    back_pressure_shows_who_is_behind_and_counts_each_message_once,
    skips_are_counted,
    a_peer_that_has_left_is_not_listed,
}

fn every_message_counts_once_however_it_is_sent_and_taken(place: Place) {
    let (mut publication, mut subscription) = place.connect();
    publication.offer(&[0; 1]).unwrap();
    publication.send(&[0; 20], PATIENCE).unwrap();
    drop(publication.claim(7).unwrap());
    publication.claim(300).unwrap().commit();
    publication.send_with(4000, PATIENCE, |out| out.write_all(&[0; 4000])).unwrap();
    publication.send_with(7, PATIENCE, |_| Ok(())).unwrap_err();
    publication.offer_owned(&[Bytes::from(vec![0; 50_000])]).unwrap();
    publication.flush(PATIENCE).unwrap();
    let mut loan = publication.loan(1_000_000, PATIENCE).unwrap();
    publication.send_loan(&mut loan, PATIENCE).unwrap();
    let publication = publication.into_shared().unwrap();
    publication.send(&[0; 600_000], PATIENCE).unwrap();

    subscription.recv(PATIENCE).unwrap();
    let mut taken = 1;
    while taken < 7 && subscription.wait(PATIENCE).is_ok() {
        taken += subscription.poll(|_| {}).unwrap();
    }
    let ends = [StreamEnd::Publication, StreamEnd::Subscription];
    for (stats, end) in [publication.stats(), subscription.stats()].into_iter().zip(ends) {
        assert_eq!((stats.end, stats.stream, stats.messages, stats.bytes), (end, 1, 7, 1_654_321));
        assert_eq!((stats.channel, stats.peers.len()), (place.channel.to_string(), 1));
        assert!(stats.peers[0].window_bytes > 0);
    }
    let position = |stats: StreamStats| (stats.peers[0].position, stats.peers[0].behind_bytes);
    eventually(|| {
        let sent = position(publication.stats());
        (sent.0 > 0 && sent.1 == 0 && sent == position(subscription.stats())).then_some(())
    });
}

fn back_pressure_shows_who_is_behind_and_counts_each_message_once(place: Place) {
    let (mut publication, mut subscription) = place.connect();
    let lens = fill(&mut publication);
    let held = publication.stats();
    assert!(held.back_pressured > 0 && held.peers[0].behind_bytes > 1 << 20, "{held:?}");
    assert_eq!(publication.offer(&[0; 16 << 10]), Err(OfferError::BackPressure));
    assert_eq!(publication.stats().back_pressured, held.back_pressured);
    expect_all(&mut subscription, &lens);
    eventually(|| (publication.stats().peers[0].behind_bytes == 0).then_some(()));
}

fn skips_are_counted(place: Place) {
    let (mut publication, mut subscription) = place.with(|it| it.latest = true).connect();
    (0..50).for_each(|number| publication.send(&[number], PATIENCE).unwrap());
    while subscription.recv(PATIENCE).unwrap()[0] < 49 {}
    let stats = subscription.stats();
    assert!(
        stats.skipped > 0 && stats.peers[0].is_latest && publication.stats().peers[0].is_latest
    );
    assert_eq!(stats.messages + stats.skipped, 50);
}

fn a_peer_that_has_left_is_not_listed(place: Place) {
    let (publication, subscription) = place.connect();
    drop(subscription);
    eventually(|| publication.stats().peers.is_empty().then_some(()));
}

#[test]
fn a_rate_falls_to_zero_when_the_stream_stands_still() {
    let (mut publication, _subscription) = Place::ipc().connect();
    eventually(|| {
        publication.send(&[0; 8], PATIENCE).unwrap();
        Some(publication.stats()).filter(|it| it.messages_per_s > 0.0)
    });
    let still = eventually(|| Some(publication.stats()).filter(|it| it.messages_per_s == 0.0));
    assert_eq!(still.bytes_per_s, 0.0);
}

#[test]
fn a_bad_path_shows_as_naks_repairs_and_duplicates() {
    let (near, far, _relay) = relayed(Faults::HOSTILE, 1);
    let (mut publication, mut subscription) = (near.publish(), far.subscribe());
    thread::scope(|scope| {
        scope.spawn(|| send_all(&mut publication, &[20_000; 100]));
        expect_all(&mut subscription, &[20_000; 100]);
    });
    let (sent, received) = (publication.stats(), subscription.stats());
    assert!(sent.naks > 0 && sent.repaired_bytes > 0 && sent.peers[0].round_trip_us.is_some());
    assert!(received.naks > 0 && received.drops.duplicate > 0);
}

#[test]
fn another_stream_id_shows_at_the_end_that_listens() {
    let (udp, fanout) = (Place::udp(), Place::fanout());
    let other = |place: &Place| Subscription::open_with(&place.channel, 2, &place.options).unwrap();
    let (subscription, _publication) = (other(&udp), udp.publish());
    let (publication, _subscription) = (fanout.publish(), other(&fanout));
    let seen = |stats: StreamStats| stats.other_stream.filter(|_| stats.drops.other_stream > 0);
    assert_eq!(eventually(|| seen(subscription.stats())), 1);
    assert_eq!(eventually(|| seen(publication.stats())), 2);
}

#[test]
fn noise_is_counted_as_foreign() {
    let subscription = Place::udp().subscribe();
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.send_to(b"hello", subscription.local_address().unwrap()).unwrap();
    eventually(|| (subscription.stats().drops.foreign > 0).then_some(()));
}

/// The channels that the process `pid` tells others of.
fn reported_by(pid: u32) -> Vec<String> {
    let streams = eventually(|| {
        let own = ProcessStats::of_host().unwrap().into_iter().find(|it| it.pid == pid);
        own.map_or(Some(Vec::new()), |it| it.streams)
    });
    streams.into_iter().map(|it| it.channel).collect()
}

#[test]
fn a_forked_child_reports_its_own_streams_until_it_closes_them() {
    let (place, parent) = (Place::ipc(), std::process::id());
    let channel = place.channel.to_string();
    let (subscription, child) = fork(place.subscribe(), |inherited, _| {
        assert_eq!((inherited.stats(), StreamStats::of_process()), Default::default());
        drop(inherited);
        let own = Place::udp().subscribe();
        assert_eq!(reported_by(std::process::id()), [own.channel().to_string()]);
        assert!(reported_by(parent).contains(&channel));
        drop(own);
        assert!(reported_by(std::process::id()).is_empty());
    });
    child.succeeds();
    drop(subscription);
    assert!(!reported_by(parent).contains(&channel));
}
