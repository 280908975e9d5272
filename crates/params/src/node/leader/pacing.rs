//! Decides which versions each follower is sent.
//!
//! A follower that is waiting gets the next version. For a moment after that, it also gets small
//! ones unasked, so that one which keeps up sees them all. Otherwise nothing is sent until it asks
//! again, and then it gets the newest.

use std::collections::HashMap;
use std::time::Instant;

use ndwire_transport::Source;

use crate::node::replies::{Asker, Replies};
use crate::protocol::FOLLOWER_GRACE;

/// The bytes that are sent unasked, and what the smallest version counts as.
const SPARE_LEN: usize = 4 << 20;
const LEAST_LEN: usize = 16 << 10;

struct Follower {
    asker: Asker,
    client: u64,
    sent: Option<u64>,
    is_waiting: bool,
    spare_len: usize,
    spare_from: Instant,
}

#[derive(Default)]
pub(super) struct Pacing(HashMap<Source, Follower>);

impl Pacing {
    pub fn remove(&mut self, connection: &Source) {
        self.0.remove(connection);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes the request of a follower whose newest version is `has`. Returns whether it is due
    /// the `current` one.
    pub fn ask(&mut self, asker: Asker, client: u64, has: Option<u64>, current: u64) -> bool {
        let sent = self.0.get(&asker.connection).and_then(|known| known.sent).max(has);
        let is_due = sent == has && sent < Some(current);
        let (is_waiting, sent) =
            (sent == has && !is_due, if is_due { Some(current) } else { sent });
        let follower = Follower {
            asker,
            client,
            sent,
            is_waiting,
            spare_len: SPARE_LEN,
            spare_from: Instant::now(),
        };
        self.0.insert(asker.connection, follower);
        is_due
    }

    /// Those who are due a new version of `len` bytes, with their client ids.
    pub fn due(&mut self, version: u64, len: usize, replies: &mut Replies) -> Vec<(Asker, u64)> {
        let (len, now, mut due) = (len.max(LEAST_LEN), Instant::now(), Vec::new());
        for (connection, follower) in self.0.iter_mut().filter(|(_, it)| it.sent < Some(version)) {
            if follower.is_waiting {
                follower.spare_from = now;
            } else if len <= follower.spare_len
                && now - follower.spare_from < FOLLOWER_GRACE
                && !replies.is_busy(connection)
            {
                follower.spare_len -= len;
            } else {
                continue;
            }
            (follower.sent, follower.is_waiting) = (Some(version), false);
            due.push((follower.asker, follower.client));
        }
        due
    }
}
