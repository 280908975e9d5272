//! The node's memory: for models, and for updates that are not yet applied.
//!
//! A long update asks before it is sent. Only a model's first node is asked, for the bytes on all
//! its nodes, so no update holds memory on one node while it waits for another.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use ndwire_transport::Source;

use super::NodeOptions;
use super::address_space::AddressSpace;
use super::replies::{Asker, Replies};
use crate::protocol::{self, Answer, ModelId};
use crate::{Refusal, RefusalKind, WorkerId};

/// Asking costs little beside the sending of this much.
const LONGEST_UNRESERVED: usize = 4 << 20;
/// This many updates that have not asked fit in the budget.
const UNRESERVED_COUNT: usize = 64;
/// A client whose upload has not moved for this long, or for the peer timeout if that is shorter,
/// no longer holds up the others.
const GRANT_SPAN: Duration = Duration::from_secs(10);
/// The address space that an update takes, per byte: its buffer is a power of two, and so may its
/// sum be.
const UPDATE_EXPANSION: usize = 4;
/// Less work than this is within the margin that every admitted request leaves.
const MIN_CHECKED_WORK_LEN: usize = 1 << 20;
/// A selection is located, copied, and copied again into its result.
const WORK_EXPANSION: usize = 3;

/// An update that waits for memory.
pub(super) struct Wish {
    pub asker: Asker,
    pub model: ModelId,
    /// Who pushes, if it is a push.
    pub pusher: Option<WorkerId>,
    pub len: usize,
}

struct Grant {
    id: u64,
    len: usize,
    is_early: bool,
    /// `None` once it has expired.
    lapses_at: Option<Instant>,
}

impl Grant {
    fn counted_len(&self) -> usize {
        self.lapses_at.map_or(0, |_| self.len)
    }
}

pub(super) struct Budget {
    max_models_len: usize,
    pub models_len: usize,
    max_pending_len: usize,
    max_work_len: usize,
    /// The bytes of pushes that wait for a later pass.
    pub early_len: usize,
    pub address_space: AddressSpace,
    pub grant_lifetime: Duration,
    last_grant_id: u64,
    grants: HashMap<Source, Grant>,
    wishes: VecDeque<Wish>,
}

impl Budget {
    pub fn new(options: &NodeOptions) -> Self {
        let NodeOptions { max_models_len, max_pending_len, .. } = *options;
        let max_work_len = options.transport.max_message_len / 4;
        let (grants, wishes) = Default::default();
        Self {
            max_models_len,
            models_len: 0,
            max_pending_len,
            max_work_len,
            early_len: 0,
            address_space: AddressSpace::default(),
            grant_lifetime: GRANT_SPAN.min(options.transport.peer_timeout),
            last_grant_id: ndwire_transport::random_id(),
            grants,
            wishes,
        }
    }

    /// Refuses to let the models grow by `len` bytes past their limit.
    pub fn check_growth(&self, len: usize) -> Result<(), Refusal> {
        let (held, limit) = (self.models_len, self.max_models_len);
        if held.saturating_add(len) > limit {
            let cause =
                format!("it needs {len} bytes, and the node holds {held} of at most {limit}");
            return Err(RefusalKind::Limit.because(cause));
        }
        if len == 0 {
            return Ok(());
        }
        // Any block that the models have may be unallocated or pinned, and the new ones pinned too.
        self.address_space.check(held.saturating_add(len.saturating_mul(2)))
    }

    /// Refuses a short request that would take `len` bytes to carry out.
    pub fn check_work(&self, len: usize) -> Result<(), Refusal> {
        let limit = self.max_work_len;
        if len > limit {
            let cause =
                format!("the selection takes {len} bytes on a node, and the limit is {limit}");
            return Err(RefusalKind::Limit.because(cause));
        }
        if len < MIN_CHECKED_WORK_LEN {
            return Ok(());
        }
        self.address_space.check(len.saturating_mul(WORK_EXPANSION))
    }

    pub fn unreserved_len(&self) -> usize {
        LONGEST_UNRESERVED.min(self.max_pending_len / UNRESERVED_COUNT)
    }

    pub fn pending_len(&self) -> usize {
        self.grants
            .values()
            .fold(self.early_len, |len, grant| len.saturating_add(grant.counted_len()))
    }

    pub fn held_back(&self) -> usize {
        self.wishes.len()
    }

    /// Pushes for later passes may take half of the budget. The rest is kept for the open pass.
    pub fn has_room_for_early(&self, len: usize) -> bool {
        let pending_len = self.pending_len().saturating_add(len);
        pending_len <= self.max_pending_len / 2 && self.has_address_space_for(pending_len)
    }

    fn has_address_space_for(&self, pending_len: usize) -> bool {
        let len = pending_len.saturating_mul(UPDATE_EXPANSION).saturating_add(self.models_len);
        self.address_space.check(len).is_ok()
    }

    pub fn wish(&mut self, wish: Wish) {
        self.release(&wish.asker.connection);
        self.wishes.push_back(wish);
    }

    /// Ends a client's wish or grant. Returns whether it had a grant.
    pub fn release(&mut self, connection: &Source) -> bool {
        self.wishes.retain(|wish| wish.asker.connection != *connection);
        self.release_grant(connection)
    }

    pub fn release_grant(&mut self, connection: &Source) -> bool {
        !self.grants.is_empty() && self.grants.remove(connection).is_some()
    }

    /// The upload for a grant is still moving. One that had expired counts again.
    pub fn renew(&mut self, grant_id: u64, replies: &mut Replies) {
        if let Some(grant) = self.grants.values_mut().find(|grant| grant.id == grant_id) {
            grant.lapses_at = Some(Instant::now() + self.grant_lifetime);
            self.wishes.iter().for_each(|wish| replies.send(wish.asker, Answer::StillWaiting));
        }
    }

    /// Like [`renew`](Self::renew), for an update that a relay is forwarding.
    pub fn renew_for(&mut self, connection: &Source, replies: &mut Replies) {
        if let Some(grant_id) = self.grants.get(connection).map(|grant| grant.id) {
            self.renew(grant_id, replies);
        }
    }

    pub fn wish_of(&self, connection: &Source) -> Option<&Wish> {
        self.wishes.iter().find(|wish| wish.asker.connection == *connection)
    }

    /// When [`grant`](Self::grant) is due although nothing has happened.
    pub fn deadline(&self) -> Option<Instant> {
        let lapses = self.grants.values().filter_map(|grant| grant.lapses_at);
        self.wishes.front().and_then(|_| lapses.min())
    }

    /// Answers the wishes that there is room for. One update for an open pass always has room.
    pub fn grant(&mut self, is_early: impl Fn(&Wish) -> bool, replies: &mut Replies) {
        if self.wishes.is_empty() {
            return;
        }
        let (now, count, mut is_overtaking) = (Instant::now(), self.wishes.len(), false);
        for grant in self.grants.values_mut() {
            grant.lapses_at.take_if(|at| *at <= now);
        }
        for wish in std::mem::take(&mut self.wishes) {
            let is_early = is_early(&wish);
            let has_room = match is_early {
                _ if is_overtaking => false,
                true => self.has_room_for_early(wish.len),
                false => {
                    let len = self.pending_len().saturating_add(wish.len);
                    (len <= self.max_pending_len && self.has_address_space_for(len))
                        || self.grants.values().all(|it| it.is_early || it.counted_len() == 0)
                }
            };
            if has_room {
                self.last_grant_id = self.last_grant_id.wrapping_add(1);
                let (id, lifetime) = (self.last_grant_id, self.grant_lifetime);
                let grant = Grant { id, len: wish.len, is_early, lapses_at: Some(now + lifetime) };
                self.grants.insert(wish.asker.connection, grant);
                replies.send(wish.asker, Answer::Granted(protocol::Grant { id, lifetime }));
            } else {
                is_overtaking |= !is_early;
                self.wishes.push_back(wish);
            }
        }
        if self.wishes.len() < count {
            self.wishes.iter().for_each(|wish| replies.send(wish.asker, Answer::StillWaiting));
        }
    }
}
