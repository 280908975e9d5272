//! Two ends that do not agree on the key.

use std::time::Duration;

use thiserror::Error;

use crate::Time;

/// How a peer's key differs from this end's, or why the two need one.
#[derive(Clone, Copy, Debug, Error, PartialEq, Eq)]
pub enum Mismatch {
    /// Both have keys.
    #[error("it has a different key; give both ends the same key file")]
    OtherKey,
    /// Only this end has one.
    #[error("it has no key, and this end has one; give both ends the same key file")]
    NoKey,
    /// Only the peer has one.
    #[error("it needs a key, and this end has none; give both ends the same key file")]
    NeedsKey,
    /// Neither has one, and their sockets on loopback belong to different users.
    #[error(
        "it belongs to another user of this host; give both ends the same key file, or ask for \
         plaintext on both"
    )]
    OtherUser,
}

/// Weighs the hints of a mismatch that reach a stream with no peer. Anyone can forge them, so they
/// count only when they keep coming for longer than a real peer takes to answer.
#[derive(Debug, Default)]
pub struct Doubt {
    /// When the present run of hints is believed, and when it is over unless another comes.
    run: Option<(Time, Time)>,
}

impl Doubt {
    /// How long a stream stays without a peer before it blames the key.
    pub const PATIENCE: Duration = Duration::from_secs(1);

    /// Notes a hint. True once in each run of them.
    pub fn is_settled_by_hint(&mut self, now: Time) -> bool {
        let later = now + Self::PATIENCE;
        let believed_at = self.run.filter(|run| now <= run.1).map_or(later, |run| run.0);
        let is_settled = now >= believed_at;
        self.run = Some((if is_settled { Time::NEVER } else { believed_at }, later));
        is_settled
    }
}
