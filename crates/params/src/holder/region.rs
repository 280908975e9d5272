//! The places in a holder that a selection names.

use std::ops::Range;

use super::blocks::BLOCK_LEN;
use crate::Selection;

/// No run crosses a multiple of this many elements, and a thread takes about as many at a time.
/// The rounding of sums depends on it.
pub(super) const GRAIN_LEN: usize = 1 << 16;

/// Elements of one [`Holder`](super::Holder), in the order of their values.
#[derive(Clone, Debug, Default)]
pub struct Region {
    pub(super) runs: Vec<Run>,
    len: usize,
}

/// Adjacent elements of one grain, and so of one block.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Run {
    pub offset: usize,
    pub len: usize,
    /// The number of its first element among the region's values.
    pub first: usize,
}

impl Run {
    #[inline]
    pub fn block(&self) -> usize {
        self.offset / BLOCK_LEN
    }

    #[inline]
    pub fn grain(&self) -> usize {
        self.offset / GRAIN_LEN
    }

    #[inline]
    pub fn offsets(&self) -> Range<usize> {
        self.offset..self.offset + self.len
    }
}

impl Region {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether it is all of a holder of `len` elements, in their order.
    pub(crate) fn is_all_of(&self, len: usize) -> bool {
        self.len == len && self.runs.iter().all(|run| run.first == run.offset)
    }

    /// An empty one, with room for a run for each listed row.
    pub(super) fn for_selection(selection: Selection<'_>) -> Self {
        let listed = if let Selection::Rows(rows) = selection { rows.len() } else { 0 };
        Self { runs: Vec::with_capacity(listed), len: 0 }
    }

    pub(crate) fn of(ranges: impl IntoIterator<Item = Range<usize>>) -> Self {
        let mut region = Self::default();
        ranges.into_iter().for_each(|range| region.push(range.start, range.len()));
        region
    }

    /// Pushes `len` elements from each of `offsets`.
    pub(super) fn push_each(&mut self, offsets: impl Iterator<Item = usize>, len: usize) {
        let mut end = self.runs.last().map(|last| last.offsets().end);
        for offset in offsets.filter(|_| len > 0) {
            if end != Some(offset) && offset % GRAIN_LEN + len <= GRAIN_LEN {
                self.runs.push(Run { offset, len, first: self.len });
                self.len += len;
            } else {
                self.push(offset, len);
            }
            end = Some(offset + len);
        }
    }

    #[inline]
    pub(crate) fn push(&mut self, mut offset: usize, mut len: usize) {
        while len > 0 {
            let taken = len.min(GRAIN_LEN - offset % GRAIN_LEN);
            match self.runs.last_mut() {
                Some(last)
                    if last.offset + last.len == offset && !offset.is_multiple_of(GRAIN_LEN) =>
                {
                    last.len += taken;
                }
                _ => self.runs.push(Run { offset, len: taken, first: self.len }),
            }
            (offset, len, self.len) = (offset + taken, len - taken, self.len + taken);
        }
    }

    /// The runs in groups of about a grain's elements.
    pub(super) fn batches(&self) -> impl Iterator<Item = &[Run]> + Send {
        let mut rest = &self.runs[..];
        std::iter::from_fn(move || {
            let end = (rest.first()?.first / GRAIN_LEN + 1) * GRAIN_LEN;
            rest.split_off(..rest.partition_point(|run| run.first < end))
        })
    }
}
