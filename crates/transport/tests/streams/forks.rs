//! A process that forks while its streams are at work.

use std::collections::HashSet;
use std::fmt::Display;
use std::io::Write;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use ndwire_testkit::{fork, fork_within, pattern};
use ndwire_transport::{
    EventKind, LossCause, Options, Origin, Publication, RecvError, Selector, Subscription,
};

use crate::support::*;

const LONG: usize = 100_000;

on_channels!(
    [udp, fanout, ipc, keyed_udp, keyed_fanout, keyed_ipc]
    inherited_handles_refuse_every_call_and_leave_the_stream_alone,
    a_fork_within_a_call_sends_and_takes_nothing_twice,
    a_fork_in_a_handler_ends_the_childs_poll,
    new_handles_work_in_the_children_of_a_busy_parent,
    an_inherited_message_stays_while_the_stream_goes_on,
);

#[track_caller]
fn refused<T>(outcome: Result<T, impl Display>) {
    let error = outcome.map(drop).err().map(|error| error.to_string());
    assert!(error.as_ref().is_some_and(|it| it.contains("opened before a fork")), "{error:?}");
}

fn exchange(publication: &mut Publication, subscription: &mut Subscription, rounds: usize) {
    for _ in 0..rounds {
        send_all(publication, &[10, LONG]);
        expect_all(subscription, &[10, LONG]);
    }
}

/// Another channel of the same kind.
fn beside(place: &Place) -> Place {
    let other = match place.channel.to_string().split_once(':').unwrap().0 {
        "udp" => Place::udp(),
        "fanout" => Place::fanout(),
        _ => Place::ipc(),
    };
    Place { options: place.options.clone(), ..other }
}

fn inherited_handles_refuse_every_call_and_leave_the_stream_alone(place: Place) {
    let (mut publication, mut subscription) = place.connect();
    let (shared, mut other) = beside(&place).connect();
    let (shared, spare) = (shared.into_shared().unwrap(), beside(&place).publish());
    send_all(&mut publication, &[10]);
    let source = *subscription.recv(PATIENCE).unwrap().source();
    send_all(&mut publication, &[20, LONG]);
    let (selector, origin) = (Selector::new(&Options::default()).unwrap(), Origin::here());

    let all = (publication, subscription, shared, spare, selector);
    let (all, child) =
        fork(all, |(mut publication, mut subscription, shared, spare, mut selector), _| {
            assert!(origin.is_inherited() && !Origin::here().is_inherited());
            refused(publication.offer(b"child"));
            refused(publication.offer_owned(&["child".into()]));
            refused(publication.claim(5));
            refused(publication.send(b"child", PATIENCE));
            refused(publication.send(&[0; LONG], PATIENCE));
            refused(publication.send_with(5, PATIENCE, |out| out.write_all(b"child")));
            refused(publication.wait_for(1, PATIENCE));
            refused(publication.flush(PATIENCE));
            refused(publication.add_destination(&"127.0.0.1:0".parse().unwrap()));
            refused(publication.remove_destination(&"127.0.0.1:0".parse().unwrap()));
            refused(publication.subscribe_to_replies(2));
            assert_eq!((publication.subscribers(), publication.next_event()), (0, None));
            assert_eq!((publication.progress(), publication.stats()), Default::default());
            assert!(!publication.has_owned_messages());
            refused(publication.close(PATIENCE));
            refused(spare.into_shared());

            refused(shared.offer(b"child"));
            refused(shared.send(b"child", PATIENCE));
            refused(shared.wait_for(1, PATIENCE));
            refused(shared.flush(PATIENCE));
            assert_eq!(shared.next_event(), None);

            refused(subscription.poll(|_| panic!()));
            refused(subscription.poll_incoming(|_| panic!()));
            refused(subscription.wait(PATIENCE));
            refused(subscription.recv(PATIENCE));
            refused(subscription.recv_incoming(PATIENCE));
            refused(subscription.publish_replies(&source, 2));
            assert_eq!((subscription.publishers(), subscription.arriving()), (0, Vec::new()));
            assert_eq!(subscription.stats(), Default::default());
            subscription.arm();
            subscription.leave();

            selector.waker().wake();
            refused(selector.wait(&mut [], PATIENCE));
            refused(
                Selector::new(&Options::default()).unwrap().wait(&mut [subscription], PATIENCE),
            );
        });
    child.succeeds();

    let (mut publication, mut subscription, shared, _, mut selector) = all;
    assert_eq!(selector.wait(&mut [], MOMENT), Err(RecvError::TimedOut));
    expect_all(&mut subscription, &[20, LONG]);
    exchange(&mut publication, &mut subscription, 3);
    assert_eq!((subscription.publishers(), subscription.stats().drops.forged), (1, 0));
    shared.send(b"parent", PATIENCE).unwrap();
    assert_eq!(&other.recv(PATIENCE).unwrap()[..], b"parent");
    publication.close(PATIENCE).unwrap();
}

fn a_fork_within_a_call_sends_and_takes_nothing_twice(place: Place) {
    let (mut publication, mut subscription) = place.connect();
    for len in [100, LONG] {
        let mut claim = publication.claim(len).unwrap();
        claim.bytes().copy_from_slice(&pattern(0, len));
        let (claim, child) = fork(claim, |mut claim, _| {
            claim.bytes().copy_from_slice(&pattern(1, len));
            claim.commit();
        });
        child.succeeds();
        assert_eq!(subscription.poll(|_| {}), Ok(0));
        claim.commit();
        expect_all(&mut subscription, &[len]);

        let sent = publication.send_with(len, PATIENCE, |out| {
            let (out, child) = fork(out, |out, _| refused(out.write_all(&pattern(1, len))));
            child.succeeds();
            out.write_all(&pattern(0, len))
        });
        sent.unwrap();
        expect_all(&mut subscription, &[len]);
    }
}

fn a_fork_in_a_handler_ends_the_childs_poll(place: Place) {
    let (mut publication, mut subscription) = place.connect();
    send_all(&mut publication, &[32; 10]);
    publication.flush(PATIENCE).unwrap();
    let child = fork_within(|fork| {
        let (mut count, mut is_child) = (0, false);
        while count < 10 {
            let polled = subscription.poll(|_| {
                count += 1;
                is_child |= count == 5 && fork();
            });
            if is_child {
                assert_eq!(count, 5);
                return refused(polled);
            }
            polled.unwrap();
        }
    });
    child.succeeds();
    exchange(&mut publication, &mut subscription, 1);
}

fn new_handles_work_in_the_children_of_a_busy_parent(place: Place) {
    /// Ends the other threads even after a panic.
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let (mut publication, mut subscription) = place.connect();
    let is_done = AtomicBool::new(false);
    let goes_on = || !is_done.load(Ordering::Relaxed);
    thread::scope(|scope| {
        let _stop = Stop(&is_done);
        // These keep the parent's locks busy: of its engines, pools, ports and threads.
        scope.spawn(|| {
            let place = place.clone().with(|it| it.log_len = 1 << 20);
            while goes_on() {
                drop(Subscription::open_with(&place.channel, 2, &place.options).unwrap());
                thread::spawn(|| {}).join().unwrap();
            }
        });
        let (mut own, mut peer) = beside(&place).connect();
        scope.spawn(move || {
            while goes_on() {
                exchange(&mut own, &mut peer, 1);
            }
        });
        for _ in 0..10 {
            // This thread still owes the burst a turn, which its copy must not take.
            send_all(&mut publication, &[LONG, 10, 10, 10]);
            let kept = (subscription.recv(PATIENCE).unwrap(), publication, subscription);
            let (kept, child) = fork(kept, |kept, _| {
                drop(kept);
                let (mut publication, mut subscription) = beside(&place).connect();
                exchange(&mut publication, &mut subscription, 2);
                publication.into_shared().unwrap().flush(PATIENCE).unwrap();
            });
            (_, publication, subscription) = kept;
            (1..4).for_each(|it| {
                assert!(subscription.recv(PATIENCE).unwrap()[..] == pattern(it, 10))
            });
            child.succeeds();
        }
    });
}

fn an_inherited_message_stays_while_the_stream_goes_on(place: Place) {
    let (mut publication, mut subscription) = place.connect();
    let mut receive = |seed| {
        publication.send(&pattern(seed, LONG), PATIENCE).unwrap();
        subscription.recv(PATIENCE).unwrap()
    };
    let (message, child) = fork(receive(7), |message, parent| {
        parent.hear();
        assert!(message[..] == pattern(7, LONG));
    });
    drop(message);
    for seed in 0..6 {
        receive(seed);
        thread::sleep(MOMENT / 2);
    }
    drop((subscription, publication));
    child.line.say();
    child.succeeds();
}

#[test]
fn a_segment_is_used_again_once_the_children_have_ended() {
    let (mut publication, mut subscription) = Place::ipc().connect();
    let mut receive = || {
        publication.send(&[1; LONG], PATIENCE).unwrap();
        subscription.recv(PATIENCE).unwrap()
    };
    let (message, child) = fork(receive(), |_, parent| parent.hear());
    let address = message.as_ptr();
    drop(message);
    child.line.say();
    child.succeeds();
    eventually(|| {
        HashSet::from([receive(), receive(), receive()].map(|it| it.as_ptr())).take(&address)
    });
}

#[test]
fn a_child_hides_no_death_and_keeps_its_message_beyond_it() {
    let (place, back) = (Place::ipc(), Place::ipc());
    let (mut publication, mut subscription) = (place.publish(), back.subscribe());
    let ((), mut parent) = fork((), |(), test| {
        let (mut subscription, mut publication) = (place.subscribe(), back.publish());
        publication.wait_for(1, PATIENCE).unwrap();
        let _child = fork(subscription.recv(PATIENCE).unwrap(), |message, _| {
            test.say();
            test.hear();
            assert!(message[..] == pattern(7, LONG));
            test.say();
        });
        thread::sleep(PATIENCE);
    });
    publication.send(&pattern(7, LONG), PATIENCE).unwrap();
    parent.line.hear();
    parent.kill();

    let died = EventKind::Lost(LossCause::Died);
    assert_eq!(
        [0, 1].map(|_| next_event(&mut subscription).kind),
        [EventKind::Arrived, died.clone()]
    );
    eventually(|| publication.next_event().filter(|event| event.kind == died));
    let mut next = place.subscribe();
    for _ in 0..4 {
        exchange(&mut publication, &mut next, 2);
        thread::sleep(MOMENT / 2);
    }
    drop(publication);
    parent.line.say();
    parent.line.hear();
}

#[test]
fn a_child_holds_no_port_and_no_name_and_hides_no_goodbye() {
    let (place, listener) = (Place::ipc(), Place::udp().subscribe());
    let ndwire_transport::Channel::Ipc(name) = &place.channel else { panic!() };
    let ((publication, subscription), address) =
        (place.connect(), listener.local_address().unwrap());
    let (kept, child) = fork((publication, subscription, listener), |kept, parent| {
        // The numbers are still taken, so no new file can be mistaken for one of them.
        assert!(std::fs::read_link(format!("/proc/self/fd/{}", kept.2.as_raw_fd())).is_ok());
        parent.hear();
        // The parent's port is no longer one that the child's streams could share.
        let mut own = Subscription::open(&format!("udp://{address}"), 1).unwrap();
        parent.say();
        expect_all(&mut own, &[10]);
    });
    let (publication, mut subscription, listener) = kept;
    drop(listener);
    drop(UdpSocket::bind(address).unwrap());

    drop(publication);
    assert_eq!(
        [0, 1].map(|_| next_event(&mut subscription).kind),
        [EventKind::Arrived, EventKind::Left]
    );
    assert!(name.has_sole_subscriber(1));
    drop(subscription);
    assert!(!name.has_sole_subscriber(1));

    child.line.say();
    child.line.hear();
    let mut publication = Place::new(&format!("udp://{address}")).publish();
    send_all(&mut publication, &[10]);
    child.succeeds();
}
