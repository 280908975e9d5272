//! What has changed in a holder, for followers that need no more than that.

use std::ops::Range;

/// Beyond this share of a tensor, all of it is sent.
const LARGEST_SHARE: usize = 4;
/// Naming a stretch takes the bytes of about this many elements.
const NAMING_COST: usize = 4;

/// Stretches of offsets, or of a table's ids with nothing in `len`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Changed {
    /// `None` is everything.
    stretches: Option<Vec<(u64, usize)>>,
    cost: usize,
}

impl Changed {
    pub fn everything() -> Self {
        Self::default()
    }

    pub fn nothing() -> Self {
        Self { stretches: Some(Vec::new()), cost: 0 }
    }

    pub fn is_everything(&self) -> bool {
        self.stretches.is_none()
    }

    pub fn is_nothing(&self) -> bool {
        self.stretches.as_ref().is_some_and(Vec::is_empty)
    }

    /// Adds `count` stretches with `len` elements in all, of a tensor that has `whole_len`.
    pub fn add(
        &mut self,
        stretches: impl Iterator<Item = (u64, usize)>,
        (count, len): (usize, usize),
        whole_len: usize,
    ) {
        self.cost = self.cost.saturating_add(len + count * NAMING_COST);
        match &mut self.stretches {
            Some(known) if self.cost <= whole_len / LARGEST_SHARE => known.extend(stretches),
            _ => self.stretches = None,
        }
    }

    pub fn merge(&mut self, later: &Self, whole_len: usize) {
        match &later.stretches {
            Some(stretches) => self.add(stretches.iter().copied(), (0, later.cost), whole_len),
            None => self.stretches = None,
        }
    }

    /// The offsets, ascending and without repeats.
    pub fn into_offsets(self) -> Vec<Range<usize>> {
        let stretches = self.stretches.into_iter().flatten();
        let mut ranges =
            Vec::from_iter(stretches.map(|(start, len)| start as usize..start as usize + len));
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, last| {
            let touches = next.start <= last.end;
            last.end = if touches { last.end.max(next.end) } else { last.end };
            touches
        });
        ranges
    }

    /// The ids, ascending and without repeats.
    pub fn into_ids(self) -> Vec<u64> {
        let mut ids = Vec::from_iter(self.stretches.into_iter().flatten().map(|(id, _)| id));
        ids.sort_unstable();
        ids.dedup();
        ids
    }
}
