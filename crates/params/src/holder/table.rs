//! The ids of a table's rows.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::quality::RandomState;
use ndwire_transport::Bytes;

use super::blocks::{BLOCK_LEN, Blocks};
use crate::tensor::{cast, cast_mut};

/// Half of what a slot can number, which leaves room for the rows of staged updates.
pub(crate) const MAX_TABLE_ROWS: usize = 1 << 31;
/// The index grows, and is copied for a snapshot, one shard at a time.
const SHARDS: usize = 256;
/// This many lookups wait for memory at the same time.
pub(super) const BATCH_LEN: usize = 128;

/// Numbers rows in the order of their first use. With its id, a row costs 18 to 23 bytes.
#[derive(Clone, Debug)]
pub(super) struct Table {
    ids: Blocks,
    shards: Vec<Shard>,
    hasher: RandomState,
}

/// Open addressing. An entry is the high half of a hash and then a slot plus one, or 0.
///
/// A general hash map cannot look many keys up in stages, and so waits for memory three times in
/// turn for each.
#[derive(Clone, Debug)]
struct Shard {
    entries: Arc<[u64]>,
    len: usize,
}

impl Shard {
    /// The first slot with this hash that `is_it`. One entry is always empty.
    #[inline]
    fn find(&self, hash: u64, is_it: impl Fn(usize) -> bool) -> Option<usize> {
        let mut at = home(hash, &self.entries);
        loop {
            let entry = self.entries[at];
            let slot = (entry as u32).checked_sub(1)? as usize;
            if (entry ^ hash) >> 32 == 0 && is_it(slot) {
                return Some(slot);
            }
            at = if at + 1 == self.entries.len() { 0 } else { at + 1 };
        }
    }

    fn insert(&mut self, entry: u64) {
        self.len += 1;
        if self.len * 5 > self.entries.len() * 4 {
            let larger = std::iter::repeat_n(0, self.entries.len() * 3 / 2 + 4).collect();
            let earlier = std::mem::replace(&mut self.entries, larger);
            self.place(earlier.iter().copied().filter(|&entry| entry != 0));
        }
        self.place(std::iter::once(entry));
    }

    fn place(&mut self, new: impl Iterator<Item = u64>) {
        let entries = Arc::make_mut(&mut self.entries);
        for entry in new {
            let (before, after) = entries.split_at_mut(home(entry, entries));
            *after.iter_mut().chain(before).find(|it| **it == 0).expect("it is never full") = entry;
        }
    }
}

impl Table {
    pub fn new() -> Self {
        let shards = vec![Shard { entries: Arc::new([0]), len: 0 }; SHARDS];
        Self { ids: Blocks::zeros(size_of::<u64>(), 0), shards, hasher: RandomState::default() }
    }

    pub fn len(&self) -> usize {
        self.ids.len()
    }

    #[inline]
    pub fn id(&self, slot: usize) -> u64 {
        cast(self.ids.get(slot..slot + 1))[0]
    }

    #[inline]
    pub fn slot(&self, id: u64) -> Option<usize> {
        let hash = self.hasher.hash_one(id);
        self.shard(hash).find(hash, |slot| self.id(slot) == id)
    }

    /// The slots of up to [`BATCH_LEN`] ids. No load of one stage depends on another.
    pub fn slots(&self, ids: &[u64], slots: &mut [Option<u32>]) {
        let mut hashes = [0; BATCH_LEN];
        hashes.iter_mut().zip(ids).for_each(|(hash, &id)| *hash = self.hasher.hash_one(id));
        let homes = hashes[..ids.len()].iter().map(|&hash| {
            let entries = &self.shard(hash).entries;
            entries[home(hash, entries)]
        });
        std::hint::black_box(homes.fold(0, |any, entry| any | entry));
        for (slot, &hash) in slots.iter_mut().zip(&hashes) {
            *slot = self.shard(hash).find(hash, |_| true).map(|it| it as u32);
        }
        let mut found = [0; BATCH_LEN];
        found
            .iter_mut()
            .zip(&*slots)
            .for_each(|(id, slot)| *id = slot.map_or(0, |it| self.id(it as usize)));
        for ((slot, &id), found) in slots.iter_mut().zip(ids).zip(found) {
            if slot.is_some() && found != id {
                *slot = self.slot(id).map(|it| it as u32);
            }
        }
    }

    /// Adds an id that it lacks, and returns its slot.
    pub fn insert(&mut self, id: u64) -> usize {
        let (slot, hash) = (self.len(), self.hasher.hash_one(id));
        let short = u32::try_from(slot + 1).expect("a node refuses rows past the limit");
        self.ids.grow(slot + 1);
        cast_mut(self.ids.block_mut(slot / BLOCK_LEN).open())[slot % BLOCK_LEN] = id;
        self.shards[hash as usize % SHARDS].insert(hash >> 32 << 32 | u64::from(short));
        slot
    }

    pub fn shared_ids(&self) -> impl Iterator<Item = Bytes> {
        self.ids.shared()
    }

    #[inline]
    fn shard(&self, hash: u64) -> &Shard {
        &self.shards[hash as usize % SHARDS]
    }
}

#[inline]
fn home(hash: u64, entries: &[u64]) -> usize {
    (((hash >> 32) * entries.len() as u64) >> 32) as usize
}
