//! A subscriber's mappings of one publisher's segments, which it keeps for their next message.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use super::memory::{SegmentHeader, SegmentMapping, SegmentReference};
use crate::sys::{self, SharedFile};

const MAX_MAPPING_COUNT: usize = 4096;
/// The most bytes that are kept mapped, unless four times the latest segment is more.
const MAX_MAPPED_LEN: usize = 1 << 30;

pub(super) struct MappingCache {
    file: SharedFile,
    is_copy_on_write: bool,
    by_offset: HashMap<u64, Arc<SegmentMapping>>,
    mapped_len: usize,
    max_mapped_len: usize,
}

impl MappingCache {
    pub fn new(file: SharedFile, is_copy_on_write: bool) -> Self {
        let max_mapped_len = sys::clamp_cache_len(MAX_MAPPED_LEN);
        Self { file, is_copy_on_write, by_offset: HashMap::new(), mapped_len: 0, max_mapped_len }
    }

    /// A mapping that shows the message of `reference`, which this subscriber has not released.
    pub fn get_mapping(&mut self, reference: SegmentReference) -> io::Result<Arc<SegmentMapping>> {
        let offset = reference.get_offset();
        if let Some(cached) = self.by_offset.get(&offset).filter(|it| it.is_current(reference)) {
            return Ok(cached.clone());
        }
        self.mapped_len -= self.by_offset.remove(&offset).map_or(0, |stale| stale.len());
        let capacity = SegmentHeader::read(&self.file, offset)?.capacity;
        if self.by_offset.len() >= MAX_MAPPING_COUNT
            || self.mapped_len > self.max_mapped_len.max(capacity.saturating_mul(4))
        {
            self.clear();
        }
        // The cached mappings may be what has used up the address space.
        let mapping = self.map_segment(offset, capacity).or_else(|_| {
            self.clear();
            self.map_segment(offset, capacity)
        })?;
        self.mapped_len += capacity;
        self.by_offset.insert(offset, mapping.clone());
        Ok(mapping)
    }

    pub fn read_message_len(&self, reference: SegmentReference) -> usize {
        SegmentHeader::read(&self.file, reference.get_offset()).map_or(0, |header| header.len)
    }

    fn map_segment(&self, offset: u64, capacity: usize) -> io::Result<Arc<SegmentMapping>> {
        SegmentMapping::new(&self.file, offset, capacity, self.is_copy_on_write).map(Arc::new)
    }

    fn clear(&mut self) {
        self.by_offset.clear();
        self.mapped_len = 0;
    }
}
