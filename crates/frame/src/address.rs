//! Which part of a tensor an array stands for.

use crate::ArrayError;

/// A sub-tensor can span this many axes from each end of a shape.
const REACH: usize = u32::BITS as usize;

/// The part of a tensor that an array stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Address<'a> {
    /// All of it.
    #[default]
    Whole,
    /// One of the sub-tensors that span `axes`.
    Along {
        /// The axes that the sub-tensor spans.
        axes: Axes,
        /// Walks the other axes, the last one fastest.
        index: u64,
    },
    /// Rows by id, in any order and with repeats: one id for each index of the first axis.
    Rows(&'a [u64]),
}

impl Address<'_> {
    /// Checks what can be checked without knowing the tensor.
    pub(crate) fn check(&self, shape: &[usize]) -> Result<(), ArrayError> {
        match self {
            Self::Rows(ids) if shape.first() != Some(&ids.len()) => {
                Err(ArrayError::WrongRowCount { rows: ids.len(), shape: shape.to_vec() })
            }
            _ => Ok(()),
        }
    }
}

/// A set of at least one axis. Negative axes count from the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axes {
    /// Bit `n` is axis `n`.
    pub(crate) from_start: u32,
    /// Bit `n` is axis `-1 - n`.
    pub(crate) from_end: u32,
}

impl Axes {
    /// The set of `axes`, whose order does not matter.
    pub fn new(axes: &[isize]) -> Result<Self, ArrayError> {
        let mut masks = [0u32; 2];
        for &axis in axes {
            let bit = if axis < 0 { !axis } else { axis }.unsigned_abs();
            if bit >= REACH {
                return Err(ArrayError::NoSuchAxis { axis, rank: REACH });
            }
            masks[usize::from(axis < 0)] |= 1 << bit;
        }
        Self::from_masks(masks[0], masks[1])
    }

    pub(crate) fn from_masks(from_start: u32, from_end: u32) -> Result<Self, ArrayError> {
        if from_start | from_end == 0 {
            return Err(ArrayError::NoAxes);
        }
        Ok(Self { from_start, from_end })
    }

    /// The axes as they were given: ascending from 0, then descending from -1.
    pub fn iter(self) -> impl Iterator<Item = isize> {
        let bits = |mask: u32| (0..REACH as isize).filter(move |bit| mask >> bit & 1 == 1);
        bits(self.from_start).chain(bits(self.from_end).map(|bit| !bit))
    }

    /// For each axis of a tensor with `rank` axes, whether it is in the set.
    pub fn resolve(self, rank: usize) -> Result<Vec<bool>, ArrayError> {
        let mut spanned = vec![false; rank];
        for axis in self.iter() {
            let index = if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis as usize) };
            let slot = index.and_then(|index| spanned.get_mut(index));
            *slot.ok_or(ArrayError::NoSuchAxis { axis, rank })? = true;
        }
        Ok(spanned)
    }
}
