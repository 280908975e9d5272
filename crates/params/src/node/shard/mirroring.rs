//! Writing the reply to a long push and pull while the push is applied, which saves a pass over
//! the values.

use super::Shard;
use super::reads::Patches;
use crate::holder::Mirror;
use crate::node::replies::Asker;
use crate::node::services::Services;
use crate::protocol::Standing;

/// After a shorter push, the values are still in the cache when the reply is written.
const LEAST_MIRRORED_LEN: usize = 2 << 20;

impl Shard {
    /// Has steps write to a reply for `asker`, who has pushed `len` bytes and pulls everything.
    pub fn begin_mirror(&mut self, asker: Asker, len: usize, services: &mut Services) {
        let lens = self.updater.holders().iter().map(|it| it.len() * it.spec().dtype.size());
        // With storage a reply waits for the journal, and a sparse push touches little of it.
        if len < LEAST_MIRRORED_LEN
            || asker.connection.address.socket().is_some()
            || services.storage.is_some()
            || self.has_tables
            || len < lens.clone().sum::<usize>() / 2
        {
            return;
        }
        let longest = Standing { version: u64::MAX, next_pass: Some(u64::MAX) };
        let (answer, arrays) = Patches::of(self.published(), None).into_reply(longest);
        let Some((message, starts)) = services.replies.lend(asker, answer, &arrays) else { return };
        // An empty holder has no array.
        let (mut starts, mut end) = (starts.into_iter(), 0);
        let places = lens.map(|len| {
            let start = (len > 0).then(|| starts.next()).flatten().unwrap_or(end);
            end = start + len;
            start..end
        });
        self.updater.parameters_mut().mirror = Some(Mirror::new(message, places));
        self.mirrored_for = Some(asker.connection);
    }

    /// The mirror, if it is for `asker`. Steps no longer write to it.
    pub fn take_mirror(&mut self, asker: Asker) -> Option<Mirror> {
        self.mirrored_for.take_if(|connection| *connection == asker.connection)?;
        self.updater.parameters_mut().mirror.take()
    }
}
