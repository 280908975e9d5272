//! The memory of a block, a sum, or a tensor that is owned.

use std::ops::{Deref, DerefMut, Range};

use memmap2::{Advice, MmapMut};
use ndwire_frame::AlignedBytes;

pub(super) const CACHE_LINE_LEN: usize = 64;
pub(crate) const HUGE_PAGE_LEN: usize = 2 << 20;

/// Bytes that start on a cache line, so that rows and vectors straddle as few as they can.
#[derive(Debug)]
pub(crate) enum Memory {
    Heap(AlignedBytes, Range<usize>),
    /// Huge pages spare new memory most of its faults, and a random row its walk through the
    /// page tables. With the length in use.
    Mapped(MmapMut, usize),
}

impl Memory {
    /// # Panics
    /// If the memory is refused. Unlike the abort of a failed allocation, that fails one call or one
    /// model, and not the process.
    pub fn zeroed(len: usize) -> Self {
        Self::try_zeroed(len).unwrap_or_else(|| panic!("there is no memory for {len} bytes"))
    }

    pub fn try_zeroed(len: usize) -> Option<Self> {
        if len >= HUGE_PAGE_LEN
            && let Ok(map) = MmapMut::map_anon(len)
        {
            // A kernel without them works all the same.
            let _ = map.advise(Advice::HugePage);
            return Some(Self::Mapped(map, len));
        }
        let bytes = AlignedBytes::try_zeroed(len.checked_add(CACHE_LINE_LEN)?)?;
        let start = bytes.as_ptr().addr().wrapping_neg() % CACHE_LINE_LEN;
        Some(Self::Heap(bytes, start..start + len))
    }

    /// Adds zeros until there are `len` bytes.
    pub fn grow(&mut self, len: usize) {
        self.try_grow(len).unwrap_or_else(|| panic!("there is no memory for {len} bytes"));
    }

    /// It keeps spare capacity, so that growing in small steps takes linear time.
    pub fn try_grow(&mut self, len: usize) -> Option<()> {
        let capacity = match self {
            Self::Heap(bytes, range) => bytes.len() - range.start,
            Self::Mapped(map, _) => map.len(),
        };
        let len = len.max(self.len());
        if len > capacity {
            let mut larger = Self::try_zeroed(len.max(capacity + capacity / 4))?;
            larger[..self.len()].copy_from_slice(self);
            *self = larger;
        }
        match self {
            Self::Heap(_, range) => range.end = range.start + len,
            Self::Mapped(_, used_len) => *used_len = len,
        }
        Some(())
    }

    /// `bytes`, with zeros after them until there are `len`.
    pub fn copy_of(bytes: &[u8], len: usize) -> Self {
        let mut copy = Self::zeroed(len);
        copy[..bytes.len()].copy_from_slice(bytes);
        copy
    }
}

impl Default for Memory {
    fn default() -> Self {
        AlignedBytes::default().into()
    }
}

impl From<AlignedBytes> for Memory {
    fn from(bytes: AlignedBytes) -> Self {
        let all = 0..bytes.len();
        Self::Heap(bytes, all)
    }
}

impl Clone for Memory {
    fn clone(&self) -> Self {
        Self::copy_of(self, self.len())
    }
}

impl Deref for Memory {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Heap(bytes, range) => &bytes[range.clone()],
            Self::Mapped(map, len) => &map[..*len],
        }
    }
}

impl DerefMut for Memory {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(bytes, range) => &mut bytes[range.clone()],
            Self::Mapped(map, len) => &mut map[..*len],
        }
    }
}
