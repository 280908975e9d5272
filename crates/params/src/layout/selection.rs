//! The elements of a tensor that an update or a read is about.

use ndwire_frame::{Address, Axes};

use crate::number::largest;
use crate::{Refusal, RefusalKind, TensorSpec};

/// Some elements of a tensor, in an order. Lists may be in any order and have repeats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Selection<'a> {
    /// All of it. Of a table, the rows that exist.
    #[default]
    Whole,
    /// One of the sub-tensors that span `axes`.
    Along {
        /// The axes that the sub-tensor spans.
        axes: Axes,
        /// Walks the other axes, the last one fastest.
        index: u64,
    },
    /// Rows, by number or by id.
    Rows(&'a [u64]),
    /// Columns. Their values have the shape `[rows, columns listed]`.
    Columns(&'a [u64]),
    /// Elements, each as its row and its column.
    Elements(&'a [[u64; 2]]),
    /// Elements that follow each other in row-major order.
    Span {
        /// The number of the first.
        start: usize,
        /// How many.
        len: usize,
    },
}

impl<'a> From<Address<'a>> for Selection<'a> {
    fn from(address: Address<'a>) -> Self {
        match address {
            Address::Whole => Self::Whole,
            Address::Along { axes, index } => Self::Along { axes, index },
            Address::Rows(rows) => Self::Rows(rows),
        }
    }
}

impl Selection<'_> {
    /// The shape of its values in `tensor`, or why the tensor has no such elements.
    pub fn shape(&self, tensor: &TensorSpec) -> Result<Vec<usize>, Refusal> {
        let shape = self.checked_shape(tensor);
        let shape =
            shape.and_then(|it| tensor.dtype.byte_len(&it).map(|_| it).map_err(|e| e.to_string()));
        shape.map_err(|cause| {
            RefusalKind::Mismatch.because(format!("the tensor is {tensor}, but {cause}"))
        })
    }

    fn checked_shape(&self, tensor: &TensorSpec) -> Result<Vec<usize>, String> {
        let (rows, columns) = (tensor.rows(), tensor.columns());
        let within = |what: &str, count: usize, largest: Option<u64>| match largest {
            Some(number) if number >= count as u64 && !(what == "row" && tensor.is_table()) => {
                Err(format!("{what} {number} is beyond its {count} {what}s"))
            }
            _ => Ok(()),
        };
        match *self {
            Self::Whole => Ok(tensor.shape.clone()),
            Self::Rows(_) if tensor.shape.is_empty() => Err("a scalar has no rows".to_owned()),
            Self::Rows(list) => within("row", rows, largest(list))
                .map(|()| [&[list.len()], tensor.row_shape()].concat()),
            Self::Elements(list) => within("row", rows, list.iter().map(|it| it[0]).max())
                .and_then(|()| within("column", columns, list.iter().map(|it| it[1]).max()))
                .map(|()| vec![list.len()]),
            _ if tensor.is_table() => Err("a table is addressed by rows or elements".to_owned()),
            Self::Columns(list) => {
                within("column", columns, largest(list)).map(|()| vec![rows, list.len()])
            }
            Self::Span { start, len } => match start.checked_add(len) {
                Some(end) if end <= rows * columns => Ok(vec![len]),
                _ => Err(format!("{len} elements from {start} on go beyond its end")),
            },
            Self::Along { axes, index } => {
                let is_spanned = axes.resolve(tensor.shape.len()).map_err(|it| it.to_string())?;
                let lens = |spanned| {
                    let axes = tensor.shape.iter().zip(&is_spanned);
                    axes.filter(move |(_, it)| **it == spanned).map(|(&len, _)| len)
                };
                match lens(false).product::<usize>() {
                    count if index < count as u64 => Ok(lens(true).collect()),
                    count => Err(format!(
                        "index {index} is beyond its {count} sub-tensors along those axes"
                    )),
                }
            }
        }
    }

    /// Calls `run` with the row, column and length of each stretch of adjacent elements, in the
    /// order of the values. It must [fit](Self::shape) the tensor.
    #[inline]
    pub(crate) fn visit(&self, tensor: &TensorSpec, mut run: impl FnMut(u64, usize, usize)) {
        let (rows, columns) = (tensor.rows(), tensor.columns());
        let mut flat = |start: usize, len| {
            if len > 0 {
                run((start / columns) as u64, start % columns, len);
            }
        };
        match *self {
            _ if columns == 0 => {}
            Self::Whole => flat(0, rows * columns),
            Self::Span { start, len } => flat(start, len),
            Self::Along { axes, index } => visit_along(&tensor.shape, axes, index as usize, flat),
            Self::Rows(list) => list.iter().for_each(|&row| run(row, 0, columns)),
            Self::Elements(list) => list.iter().for_each(|&[row, at]| run(row, at as usize, 1)),
            Self::Columns([]) => {}
            Self::Columns(list) => (0..rows as u64)
                .for_each(|row| list.iter().for_each(|&column| run(row, column as usize, 1))),
        }
    }

    /// Two selections of one kind have stretches that are equal or apart. Those of kind 0 are
    /// single elements, and `None` is like no other.
    pub(crate) fn kind(&self, tensor: &TensorSpec) -> Option<u64> {
        match *self {
            Self::Columns(_) | Self::Elements(_) => Some(0),
            Self::Rows(_) => Some(u64::MAX),
            Self::Along { axes, .. } => {
                let is_spanned = axes.resolve(tensor.shape.len()).ok()?;
                Some(is_spanned.into_iter().fold(1, |mask, it| mask << 1 | u64::from(it)))
            }
            Self::Whole | Self::Span { .. } => None,
        }
    }

    /// Whether it can name an element twice.
    pub(crate) fn may_repeat(&self) -> bool {
        matches!(self, Self::Rows(_) | Self::Columns(_) | Self::Elements(_))
    }
}

fn visit_along(shape: &[usize], axes: Axes, mut index: usize, mut run: impl FnMut(usize, usize)) {
    let Ok(is_spanned) = axes.resolve(shape.len()) else { return };
    // The trailing spanned axes make one run. The other spanned ones are counted through.
    let (mut start, mut stride, mut run_len, mut dials) = (0, 1, 1, Vec::new());
    for (&len, is_spanned) in shape.iter().zip(is_spanned).rev() {
        match is_spanned {
            _ if len == 0 => return,
            true if stride == run_len => run_len *= len,
            true => dials.push((0, len, stride)),
            false => (start, index) = (start + index % len * stride, index / len),
        }
        stride *= len;
    }
    'runs: loop {
        run(start, run_len);
        for (at, len, stride) in &mut dials {
            (*at, start) = (*at + 1, start + *stride);
            if at < len {
                continue 'runs;
            }
            (*at, start) = (0, start - *len * *stride);
        }
        return;
    }
}
