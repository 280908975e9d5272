//! Shared memory in a process that is short of descriptors or address space.

use std::assert_matches;
use std::fs::File;

use ndwire_testkit::fork;
use ndwire_transport::{
    EventKind, LossCause, Options, RecvError, SendError, read_available_address_space,
    read_available_memory,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::*;

fn set_soft_limit(resource: Resource, limit: usize) {
    setrlimit(resource, Rlimit { current: Some(limit as u64), ..getrlimit(resource) }).unwrap();
}

/// Lets this process map only `available_len` more bytes.
fn limit_address_space(available_len: usize) {
    let high_limit = 1 << 44;
    set_soft_limit(Resource::As, high_limit);
    let used_len = high_limit - read_available_address_space().unwrap();
    set_soft_limit(Resource::As, used_len + available_len);
}

/// Opens all the descriptors that this process can have but `free_count`.
fn exhaust_descriptors(free_count: usize) -> Vec<File> {
    let mut files = Vec::from_iter((0..free_count + 8).map(|_| File::open("/dev/null").unwrap()));
    let limit = files.iter().map(std::os::fd::AsRawFd::as_raw_fd).max().unwrap() + 1;
    set_soft_limit(Resource::Nofile, limit as usize);
    // Until the background threads have ended their first search, they open descriptors too.
    std::thread::sleep(MOMENT);
    files.extend(std::iter::from_fn(|| File::open("/dev/null").ok()));
    files.truncate(files.len() - free_count);
    files
}

#[track_caller]
fn assert_names_descriptor_limit(cause: &LossCause, role: &str) {
    let expected = format!("the {role} cannot set up shared memory");
    assert_matches!(cause, LossCause::Handshake(it) if it.contains(&expected) && it.contains("ulimit -n"));
}

#[test]
fn default_limits_follow_the_address_space_limit() {
    let ((), child) = fork((), |(), _| {
        limit_address_space(64 << 20);
        assert!(read_available_memory().unwrap() <= 65 << 20);
        set_soft_limit(Resource::As, 64 << 20);
        let options = Options::default();
        assert_eq!((options.max_message_len, options.max_held_len), (64 << 20, 32 << 20));
    });
    child.succeeds();
}

#[test]
fn both_ends_learn_that_a_subscriber_cannot_map_a_message() {
    let place = Place::ipc();
    let is_refusal = |cause: &LossCause| matches!(cause, LossCause::Refused(it) if it.contains("cannot map a message of 67108864 bytes"));
    let ((), child) = fork((), |(), line| {
        let mut subscription = place.subscribe();
        eventually(|| (subscription.publishers() == 1).then_some(()));
        limit_address_space(32 << 20);
        line.say();
        line.hear();
        assert_eq!(&subscription.recv(PATIENCE).unwrap()[..], b"short");
        assert_matches!(subscription.recv(PATIENCE), Err(RecvError::Lost(it)) if is_refusal(&it.cause));
        assert_eq!(subscription.close(), 2);
    });
    let mut publication = place.publish();
    child.line.hear();
    for message in [&b"short"[..], &vec![1; 64 << 20], b"after"] {
        publication.send(message, PATIENCE).unwrap();
    }
    // The subscriber reports its address space periodically.
    eventually(|| publication.flush(MOMENT).err());
    child.line.say();
    assert_matches!(publication.close(PATIENCE), Err(SendError::Lost(it)) if is_refusal(&it.cause));
    child.succeeds();
}

#[test]
fn mappings_of_earlier_messages_make_way_for_the_next() {
    let place = Place::ipc();
    let lens = [10 << 20, 22 << 20, 46 << 20];
    let ((), child) = fork((), |(), line| {
        let mut subscription = place.subscribe();
        eventually(|| (subscription.publishers() == 1).then_some(()));
        limit_address_space(64 << 20);
        line.say();
        lens.iter().for_each(|&len| assert_eq!(subscription.recv(PATIENCE).unwrap().len(), len));
    });
    let mut publication = place.publish();
    child.line.hear();
    lens.iter().for_each(|&len| publication.send(&vec![1; len], PATIENCE).unwrap());
    child.succeeds();
}

/// Each count fails at another step of the handshake.
#[test]
fn a_publisher_learns_that_the_subscriber_has_no_descriptors() {
    for free_count in 0..5 {
        let place = Place::ipc();
        let ((), child) = fork((), |(), line| {
            let mut subscription = place.subscribe();
            let files = exhaust_descriptors(free_count);
            line.say();
            let Err(RecvError::Lost(loss)) = subscription.recv(PATIENCE) else { panic!("no loss") };
            assert_names_descriptor_limit(&loss.cause, "subscriber");
            line.hear();
            drop(files);
            if free_count == 0 {
                eventually(|| subscription.recv(PATIENCE).ok());
            }
        });
        child.line.hear();
        let mut publication = place.publish();
        let Err(SendError::Lost(loss)) = publication.wait_for(1, PATIENCE) else {
            panic!("no loss with {free_count} descriptors")
        };
        assert_names_descriptor_limit(&loss.cause, "subscriber");
        child.line.say();
        if free_count == 0 {
            eventually(|| publication.send(b"retried", PATIENCE).ok());
        }
        child.succeeds();
    }
}

#[test]
fn a_subscriber_learns_that_the_publisher_has_no_descriptors() {
    for free_count in 0..4 {
        let place = Place::ipc();
        let ((), child) = fork((), |(), line| {
            let mut publication = place.publish();
            let _files = exhaust_descriptors(free_count);
            line.say();
            let Err(SendError::Lost(loss)) = publication.wait_for(1, PATIENCE) else {
                panic!("no loss with {free_count} descriptors")
            };
            assert_names_descriptor_limit(&loss.cause, "publisher");
            line.hear();
        });
        child.line.hear();
        let Err(RecvError::Lost(loss)) = place.subscribe().recv(PATIENCE) else {
            panic!("no loss with {free_count} descriptors")
        };
        assert_names_descriptor_limit(&loss.cause, "publisher");
        child.line.say();
        child.succeeds();
    }
}

#[test]
fn a_subscriber_can_disconnect_one_publisher() {
    let place = Place::ipc();
    let ((mut rejected, mut subscription), mut other) = (place.connect(), place.publish());
    (0..2).for_each(|_| rejected.send(b"rejected", PATIENCE).unwrap());
    let source = *subscription.recv(PATIENCE).unwrap().source();
    subscription.disconnect_publisher(&source, "no reply stream");

    let cause = LossCause::Refused("no reply stream".into());
    assert_matches!(rejected.flush(PATIENCE), Err(SendError::Lost(loss)) if loss.cause == cause);
    eventually(|| {
        (next_event(&mut subscription).kind == EventKind::Lost(cause.clone())).then_some(())
    });
    other.send(b"other", PATIENCE).unwrap();
    assert_eq!(&subscription.recv(PATIENCE).unwrap()[..], b"other");
}

#[test]
fn an_idle_publisher_learns_why_a_closed_subscriber_disconnected_it() {
    let place = Place::ipc();
    let (mut subscription, mut publication) = (place.subscribe(), place.publish());
    let source = next_event(&mut subscription).peer;
    subscription.disconnect_publisher(&source, "no reply stream");
    drop(subscription);
    // The publisher's background thread sees the hang-up before any call admits the subscriber.
    std::thread::sleep(MOMENT);

    let expected = LossCause::Refused("no reply stream".into());
    let outcome = publication.send(b"rejected", MOMENT * 100);
    assert_matches!(outcome, Err(SendError::Lost(loss)) if loss.cause == expected);
}
