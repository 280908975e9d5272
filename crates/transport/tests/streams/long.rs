//! Tests that take much time or memory. `tools/test --all` runs them.

use std::io::Write;
use std::thread;
use std::time::Duration;

use ndwire_testkit::{Faults, pattern};
use ndwire_transport::Deadline;

use crate::faults::relayed;
use crate::support::*;

#[test]
#[ignore = "needs 5 GiB of memory; tools/test --all runs it"]
fn a_message_beyond_4_gib_arrives_whole_on_default_settings() {
    // The piece's length is odd, so bytes that land a power of two away do not match.
    let (piece, count) = (pattern(1, 1_000_003), 4400);
    let (mut publication, mut subscription) = Place::udp().connect();
    let deadline = Deadline::Stalled(PATIENCE);
    let message = thread::scope(|scope| {
        scope.spawn(|| {
            let sent = publication.send_with(piece.len() * count, deadline, |writer| {
                (0..count).try_for_each(|_| writer.write_all(&piece))
            });
            sent.unwrap();
        });
        subscription.recv(deadline).unwrap()
    });
    assert!(message.len() == piece.len() * count && message.len() > 1 << 32);
    assert!(message.chunks(piece.len()).all(|received| received == piece));
}

#[test]
#[ignore = "takes a minute; tools/test --all runs it"]
fn a_stream_repairs_itself_while_both_callers_compute_for_a_minute() {
    let (near, far, _relay) = relayed(Faults::HOSTILE, 5);
    let (mut publication, mut subscription) = (near.publish(), far.subscribe());
    let lens = [1 << 20, 10, 500_000];
    send_all(&mut publication, &lens);
    thread::sleep(Duration::from_secs(60));
    publication.flush(Duration::ZERO).unwrap();
    expect_all(&mut subscription, &lens);
    assert!(publication.stats().repaired_bytes > 0);
}
