//! The steady state allocates nothing, on any thread. This test has its process to itself.

use std::alloc::System;
use std::time::Duration;

use ndwire_transport::{Publication, Subscription};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const PATIENCE: Duration = Duration::from_secs(60);

fn exchange(
    publication: &mut Publication,
    subscription: &mut Subscription,
    bytes: &[u8],
    rounds: usize,
) {
    for _ in 0..rounds {
        for len in [0, 32, 1376, 5000, 100_000, 1 << 20] {
            publication.send(&bytes[..len], PATIENCE).unwrap();
            assert_eq!(subscription.recv(PATIENCE).unwrap().len(), len);
        }
        for _ in 0..100 {
            let mut claim = publication.claim(32).unwrap();
            claim.bytes().fill(1);
            claim.commit();
        }
        let mut count = 0;
        while count < 100 && subscription.wait(PATIENCE).is_ok() {
            count += subscription.poll(|message| assert_eq!(message.len(), 32)).unwrap();
        }
        assert_eq!(count, 100);
    }
}

#[test]
fn messages_allocate_nothing_once_the_stream_is_warm() {
    let mut subscription = Subscription::open("udp://127.0.0.1:0", 1).unwrap();
    let mut publication = Publication::open(&subscription.channel().to_string(), 1).unwrap();
    let bytes = vec![7; 1 << 20];
    let warm_up = Region::new(ALLOCATOR);
    exchange(&mut publication, &mut subscription, &bytes, 20);
    assert!(subscription.recv(Duration::from_millis(300)).is_err());
    assert!(warm_up.change().allocations > 0, "the allocator is not counting");

    let steady = Region::new(ALLOCATOR);
    exchange(&mut publication, &mut subscription, &bytes, 200);
    // A burst may cut any short message in two, so the first that comes in fragments may come late.
    for len in [1377, 4096] {
        publication.send(&bytes[..len], PATIENCE).unwrap();
        subscription.wait(PATIENCE).unwrap();
        assert_eq!(subscription.poll(|message| assert_eq!(message.len(), len)).unwrap(), 1);
    }
    assert!(subscription.recv(Duration::from_millis(300)).is_err());
    let change = steady.change();
    assert_eq!((change.allocations, change.reallocations), (0, 0));
}
