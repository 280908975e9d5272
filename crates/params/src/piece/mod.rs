//! The part of a request that is about one tensor, as it travels to one node.
//!
//! Its [`Header`] is in the request's metadata. Its list of rows, columns or elements, and then
//! its data, are the next arrays of the frame, if it has them.

mod packing;
mod split;

use ndwire_frame::{Array, Axes, DType, Frame};
pub(crate) use packing::{VERDICT, pack, write_head};
use serde::{Deserialize, Serialize};
pub(crate) use split::{Cargo, Outgoing, Shipment};

use crate::number::sum_dtype;
use crate::{Encoding, Holder, Refusal, RefusalKind, Selection, Tensor, Values};

/// The most operands of a function.
pub(crate) const MAX_OPERANDS: usize = 1024;
/// What naming an element of a column takes, in bytes.
const RUN_LEN: usize = 24;

/// This and all types in it are also stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Header {
    pub tensor: usize,
    pick: Pick,
    pub form: Form,
    /// A function's arguments.
    pub args: Vec<u8>,
}

/// A selection without its list.
#[derive(Clone, Debug, Serialize, Deserialize)]
enum Pick {
    Whole,
    Along { axes: Vec<isize>, index: u64 },
    Rows,
    Columns,
    Elements,
    Span { start: usize, len: usize },
}

/// What the data is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Form {
    None,
    /// This many arrays, one after the other, each with a value for each element.
    Operands(usize),
    /// One such array, made smaller.
    Encoded(Encoding),
    /// Equally many values for each listed row.
    PerRow,
    /// None travels. The operands are these rows, which lie beside the selected one.
    Rows(Vec<u64>),
    /// This array of the rule's state, with a value for each element.
    State(usize),
    /// The `f32` master value of each element.
    Masters,
    /// In a push: new values for a whole tensor that the rule does not update.
    Buffer,
    /// Like `Operands`, but one that is marked `true` is the selected row itself. The node reads
    /// that again, so that an update which came in between is not overwritten.
    FetchedRows(Vec<bool>),
}

impl Form {
    pub fn has_data(&self) -> bool {
        !matches!(self, Self::None | Self::Rows(_))
    }

    /// The number of operands that travel as its data.
    pub fn count_sent_operands(&self) -> usize {
        match self {
            Self::Operands(count) => *count,
            Self::FetchedRows(is_selected) => is_selected.len(),
            _ => 0,
        }
    }
}

/// One node's share of a selection and its data.
pub(crate) struct Piece<'a> {
    pub header: &'a Header,
    pub selection: Selection<'a>,
    pub data: Values<'a>,
}

impl<'a> Piece<'a> {
    pub fn parse(headers: &'a [Header], message: &'a [u8]) -> Result<Vec<Self>, Refusal> {
        Self::parse_with_verdict(headers, message).map(|(pieces, _)| pieces)
    }

    /// Also tells whether the sender has [found](VERDICT) every value finite.
    pub fn parse_with_verdict(
        headers: &'a [Header],
        message: &'a [u8],
    ) -> Result<(Vec<Self>, bool), Refusal> {
        let frame = Frame::decode(message).map_err(|error| RefusalKind::Invalid.because(error))?;
        let mut arrays = frame.arrays();
        let pieces = headers.iter().map(|header| Self::next(header, &mut arrays));
        let pieces = pieces.collect::<Option<_>>().ok_or_else(malformed)?;
        Ok((pieces, arrays.next().is_some_and(|verdict| verdict.bytes() == [1])))
    }

    fn next(header: &'a Header, arrays: &mut impl Iterator<Item = Array<'a>>) -> Option<Self> {
        let mut list = || Values::from(&arrays.next()?).as_slice::<u64>();
        let selection = match header.pick {
            Pick::Whole => Selection::Whole,
            Pick::Along { ref axes, index } => {
                Selection::Along { axes: Axes::new(axes).ok()?, index }
            }
            Pick::Rows => Selection::Rows(list()?),
            Pick::Columns => Selection::Columns(list()?),
            Pick::Elements => Selection::Elements(list()?.as_chunks().0),
            Pick::Span { start, len } => Selection::Span { start, len },
        };
        let data = match header.form.has_data() {
            true => Values::from(&arrays.next()?),
            false => Values::of::<u8>(&[]),
        };
        Some(Self { header, selection, data })
    }

    /// About how much memory and work it takes beyond its own bytes, found without that work.
    pub fn unsent_len(&self, holders: &[Holder]) -> Result<usize, Refusal> {
        let holder = holders.get(self.header.tensor).ok_or_else(malformed)?;
        let count: usize = self.selection.shape(holder.spec())?.iter().product();
        let size = holder.spec().dtype.size();
        Ok(match (&self.header.form, self.selection) {
            (_, Selection::Columns(_)) => count.saturating_mul(size + RUN_LEN),
            (Form::Operands(1..) | Form::State(_) | Form::Masters | Form::Buffer, _) => 0,
            (Form::Rows(operands), _) => count.saturating_mul(size * (1 + operands.len())),
            (Form::Encoded(_), Selection::Whole) => holder.len() * size,
            (Form::Encoded(_), _) | (_, Selection::Rows(_)) => count * size,
            _ => 0,
        })
    }

    /// Checks that it fits its holder. Returns that, and how many of its elements are selected.
    pub fn check<'h>(&self, holders: &'h [Holder]) -> Result<(&'h Holder, usize), Refusal> {
        let holder = holders.get(self.header.tensor).ok_or_else(malformed)?;
        let (spec, selection) = (holder.spec(), self.selection);
        let count = holder.count(selection, &selection.shape(spec)?);
        let fits = match (&self.header.form, selection) {
            (Form::None, _) => true,
            // Its rows may be more by the time that the data is used.
            (_, Selection::Whole) if spec.is_table() => false,
            (Form::Operands(_) | Form::FetchedRows(_), _) => {
                let arrays = self.header.form.count_sent_operands();
                arrays <= MAX_OPERANDS
                    && self.data.dtype == spec.dtype
                    && Some(self.data.count()) == count.checked_mul(arrays)
            }
            (Form::State(number), _) => {
                *number < holder.state_count()
                    && (self.data.dtype, self.data.count()) == (sum_dtype(spec.dtype), count)
            }
            (Form::Masters, _) => {
                (holder.has_masters() || holder.lacks_masters())
                    && (self.data.dtype, self.data.count()) == (DType::F32, count)
            }
            (Form::Buffer, Selection::Whole) => {
                (self.data.dtype, self.data.count()) == (spec.dtype, count)
            }
            (Form::Encoded(how), _) => spec.dtype == DType::F32 && how.fits(self.data, count),
            (Form::PerRow, Selection::Rows(rows)) => self.data.count().is_multiple_of(rows.len()),
            (Form::Rows(operands), Selection::Rows(own)) => {
                Selection::Rows(operands).shape(spec)?;
                let is_beside = |row: &u64| holder.placement().has_together(own[0], *row);
                own.is_empty()
                    || (own.len() == 1
                        && operands.len() <= MAX_OPERANDS
                        && operands.iter().all(is_beside))
            }
            (Form::PerRow | Form::Rows(_) | Form::Buffer, _) => false,
        };
        if fits { Ok((holder, count)) } else { Err(malformed()) }
    }

    /// The values of a checked piece that is encoded.
    pub fn decoded(&self, holders: &[Holder]) -> Option<Tensor> {
        let Form::Encoded(how) = self.header.form else { return None };
        let holder = &holders[self.header.tensor];
        Some(how.decode(
            self.data,
            holder.count(self.selection, &self.selection.shape(holder.spec()).ok()?),
        ))
    }
}

pub(crate) fn malformed() -> Refusal {
    RefusalKind::Invalid.because("the arrays of the request do not fit its header")
}

/// The ids or numbers that a selection lists.
fn list_of<'a>(selection: Selection<'a>) -> Option<&'a [u64]> {
    match selection {
        Selection::Rows(list) | Selection::Columns(list) => Some(list),
        Selection::Elements(list) => Some(list.as_flattened()),
        Selection::Whole | Selection::Along { .. } | Selection::Span { .. } => None,
    }
}
