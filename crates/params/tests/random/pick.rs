//! Selections and updates that own their lists, so that both sides can be given the same.

use std::fmt;

use ndwire_params::frame::ndarray::ArrayD;
use ndwire_params::frame::{Address, Axes, DType, Part};
use ndwire_params::{Selection, TensorSpec};

use crate::number::{self, Number};

#[derive(Clone, Debug, PartialEq)]
pub enum Pick {
    Whole,
    Along { axes: Vec<isize>, index: usize },
    Rows(Vec<u64>),
    Columns(Vec<u64>),
    Elements(Vec<[u64; 2]>),
    Span { start: usize, len: usize },
}

impl Pick {
    pub fn selection(&self) -> Selection<'_> {
        match *self {
            Self::Columns(ref columns) => Selection::Columns(columns),
            Self::Elements(ref elements) => Selection::Elements(elements),
            Self::Span { start, len } => Selection::Span { start, len },
            _ => self.address().into(),
        }
    }

    pub fn has_repeated_rows(&self) -> bool {
        matches!(self, Self::Rows(rows) if (1..rows.len()).any(|at| rows[..at].contains(&rows[at])))
    }

    fn address(&self) -> Address<'_> {
        match self {
            Self::Whole => Address::Whole,
            Self::Along { axes, index } => {
                Address::Along { axes: Axes::new(axes).unwrap(), index: *index as u64 }
            }
            Self::Rows(rows) => Address::Rows(rows),
            _ => unreachable!("only functions take {self:?}"),
        }
    }
}

/// Values for some elements of one tensor.
#[derive(Clone)]
pub struct Patch {
    pub tensor: usize,
    pub dtype: DType,
    pub pick: Pick,
    pub values: ArrayD<Number>,
}

impl fmt::Debug for Patch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "t{} {:?}: {} {:?}", self.tensor, self.pick, self.dtype, self.values.shape())
    }
}

/// Lends the patches to `call` as the client takes them.
pub fn with_parts<R>(
    tensors: &[TensorSpec],
    patches: &[Patch],
    call: impl FnOnce(&[Part<'_>]) -> R,
) -> R {
    let sources = Vec::from_iter(patches.iter().map(|it| number::source(it.dtype, &it.values)));
    let parts = patches.iter().zip(&sources).map(|(patch, source)| {
        Part::new(&tensors[patch.tensor].name, &**source).at(patch.pick.address())
    });
    call(&Vec::from_iter(parts))
}
