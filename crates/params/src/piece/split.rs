//! Cutting an operation into each node's share.

use std::io::{self, BufWriter, Write};
use std::ops::Range;

use ndwire_frame::{DType, Source};

use super::{Form, Header, Pick, list_of};
use crate::layout::Plan;
use crate::{Selection, Tensor, Values, number};

/// Short stretches are gathered in a buffer of this size on their way out.
const GATHER_LEN: usize = 32 << 10;

/// What an operation does to one tensor. It has been checked to fit.
#[derive(Clone)]
pub(crate) struct Outgoing<'a> {
    pub tensor: usize,
    pub selection: Selection<'a>,
    pub form: Form,
    /// If the form is encoded: still `f32`, or already the half floats of that encoding.
    pub data: Option<Cargo<'a>>,
    pub args: Vec<u8>,
}

impl<'a> Outgoing<'a> {
    /// A value for each selected element.
    pub fn values(tensor: usize, selection: Selection<'a>, values: impl Into<Cargo<'a>>) -> Self {
        Self {
            tensor,
            selection,
            form: Form::Operands(1),
            data: Some(values.into()),
            args: Vec::new(),
        }
    }

    pub fn header(&self) -> Header {
        let pick = match self.selection {
            Selection::Whole => Pick::Whole,
            Selection::Along { axes, index } => Pick::Along { axes: axes.iter().collect(), index },
            Selection::Rows(_) => Pick::Rows,
            Selection::Columns(_) => Pick::Columns,
            Selection::Elements(_) => Pick::Elements,
            Selection::Span { start, len } => Pick::Span { start, len },
        };
        Header { tensor: self.tensor, pick, form: self.form.clone(), args: self.args.clone() }
    }
}

/// An array that is to be sent.
#[derive(Clone)]
pub(crate) enum Cargo<'a> {
    Source(&'a dyn Source),
    Values(Values<'a>, [usize; 1]),
    Owned(Tensor),
    /// These elements of a packed one.
    Some(Box<Self>, Vec<Range<usize>>, [usize; 1]),
}

/// What one node is sent.
#[derive(Default)]
pub(crate) struct Shipment<'a> {
    pub headers: Vec<Header>,
    pub arrays: Vec<Cargo<'a>>,
    /// For the last piece, the numbers of this node's elements among those of the selection.
    pub places: Vec<Range<usize>>,
}

impl<'a> Shipment<'a> {
    /// One for each node that holds partitions. Each has every piece, if only an empty one.
    pub fn split(plan: &Plan, pieces: Vec<Outgoing<'a>>) -> Vec<Self> {
        let mut shipments = Vec::from_iter((0..plan.layout.spread).map(|_| Self::default()));
        for mut piece in pieces {
            if let [only] = &mut shipments[..] {
                let (list, data) = (list_of(piece.selection).map(Values::of), piece.data.take());
                only.add(&piece, list.map(Cargo::from), data);
                continue;
            }
            let (shares, len) = shares(plan, &piece);
            let data = piece.data.take().map(Cargo::into_packed);
            for (shipment, Share { places, items }) in shipments.iter_mut().zip(shares) {
                let list = list_of(piece.selection).map(|list| match piece.selection {
                    Selection::Columns(_) => Values::of(list).into(),
                    Selection::Elements(_) => Cargo::from(Values::of(list)).pick(scaled(&items, 2)),
                    _ => Cargo::from(Values::of(list)).pick(items.clone()),
                });
                let data = data.clone().map(|data| {
                    let ranges = match piece.form {
                        Form::PerRow => {
                            let rows = list_of(piece.selection).map_or(0, <[u64]>::len);
                            scaled(&items, data.values().count().checked_div(rows).unwrap_or(0))
                        }
                        Form::Operands(_) | Form::FetchedRows(_) => Vec::from_iter(
                            (0..piece.form.count_sent_operands()).flat_map(|number| {
                                places
                                    .iter()
                                    .map(move |it| it.start + number * len..it.end + number * len)
                            }),
                        ),
                        _ => places.clone(),
                    };
                    data.pick(ranges)
                });
                shipment.add(&piece, list, data);
                shipment.places = places;
            }
        }
        shipments
    }

    /// The bytes of its arrays.
    pub fn len(&self) -> usize {
        self.arrays.iter().map(Cargo::len).sum()
    }

    fn add(&mut self, piece: &Outgoing<'_>, list: Option<Cargo<'a>>, data: Option<Cargo<'a>>) {
        let data = data.map(|data| match piece.form {
            Form::Encoded(how) if data.dtype() == DType::F32 => {
                how.encode(data.into_packed().values()).into()
            }
            _ => data,
        });
        self.headers.push(piece.header());
        self.arrays.extend(list.into_iter().chain(data));
    }
}

/// One node's elements among those of a selection, and its entries of the selection's list.
#[derive(Clone, Default)]
struct Share {
    places: Vec<Range<usize>>,
    items: Vec<Range<usize>>,
}

/// The share of each node, and the number of selected elements.
fn shares(plan: &Plan, piece: &Outgoing<'_>) -> (Vec<Share>, usize) {
    fn extend(ranges: &mut Vec<Range<usize>>, next: Range<usize>) {
        match ranges.last_mut() {
            Some(last) if last.end >= next.start => last.end = next.end,
            _ => ranges.push(next),
        }
    }
    let (mut shares, mut done, mut item) = (vec![Share::default(); plan.layout.spread], 0, 0);
    let is_listed = matches!(piece.selection, Selection::Rows(_) | Selection::Elements(_));
    piece.selection.visit(&plan.spec.tensors[piece.tensor], |row, column, len| {
        plan.placements[piece.tensor].cut(row, column, len, |node, _, len| {
            extend(&mut shares[node].places, done..done + len);
            if is_listed {
                extend(&mut shares[node].items, item..item + 1);
            }
            done += len;
        });
        item += 1;
    });
    (shares, done)
}

fn scaled(ranges: &[Range<usize>], factor: usize) -> Vec<Range<usize>> {
    ranges.iter().map(|range| range.start * factor..range.end * factor).collect()
}

impl<'a> Cargo<'a> {
    /// In bytes.
    pub fn len(&self) -> usize {
        self.shape().iter().product::<usize>() * self.dtype().size()
    }

    /// The same elements, adjacent and aligned in memory.
    pub fn into_packed(self) -> Self {
        let is_aligned =
            |bytes: &[u8]| bytes.as_ptr().addr().is_multiple_of(self.dtype().size().min(4));
        if self.packed().is_some_and(is_aligned) { self } else { Tensor::of(&self).into() }
    }

    /// The same values as `dtype`, to which theirs [is convertible](crate::number::is_convertible).
    pub fn convert(self, dtype: DType) -> Self {
        if self.dtype() == dtype {
            return self;
        }
        let mut converted = Tensor::zeros(dtype, self.shape().to_vec());
        number::copy(dtype, converted.bytes_mut(), self.into_packed().values());
        converted.into()
    }

    /// The elements of one that is packed.
    pub fn values(&self) -> Values<'_> {
        Values { dtype: self.dtype(), bytes: self.packed().expect("it was packed") }
    }

    /// Some elements of one that is packed.
    pub fn pick(self, ranges: Vec<Range<usize>>) -> Self {
        let len = ranges.iter().map(Range::len).sum();
        Self::Some(self.into(), ranges, [len])
    }
}

impl Source for Cargo<'_> {
    fn dtype(&self) -> DType {
        match self {
            Self::Source(source) => source.dtype(),
            Self::Values(values, _) => values.dtype,
            Self::Owned(tensor) => tensor.dtype(),
            Self::Some(whole, ..) => whole.dtype(),
        }
    }

    fn shape(&self) -> &[usize] {
        match self {
            Self::Source(source) => source.shape(),
            Self::Owned(tensor) => tensor.shape(),
            Self::Values(_, shape) | Self::Some(_, _, shape) => shape,
        }
    }

    fn write_elements(&self, out: &mut dyn Write) -> io::Result<()> {
        match self {
            Self::Source(source) => source.write_elements(out),
            Self::Some(whole, ranges, _) if ranges.len() != 1 => {
                let (whole, mut out) = (whole.values(), BufWriter::with_capacity(GATHER_LEN, out));
                let written =
                    ranges.iter().try_for_each(|it| out.write_all(whole.slice(it.clone()).bytes));
                let written = written.and_then(|()| out.flush());
                // Dropping it would try a failed write again.
                drop(out.into_parts());
                written
            }
            _ => out.write_all(self.values().bytes),
        }
    }

    fn packed(&self) -> Option<&[u8]> {
        match self {
            Self::Source(source) => source.packed(),
            Self::Values(values, _) => Some(values.bytes),
            Self::Owned(tensor) => Some(tensor.bytes()),
            Self::Some(whole, ranges, _) => match &ranges[..] {
                [only] => Some(whole.values().slice(only.clone()).bytes),
                _ => None,
            },
        }
    }
}

impl<'a> From<&'a dyn Source> for Cargo<'a> {
    fn from(source: &'a dyn Source) -> Self {
        Self::Source(source)
    }
}

impl<'a> From<Values<'a>> for Cargo<'a> {
    fn from(values: Values<'a>) -> Self {
        Self::Values(values, [values.count()])
    }
}

impl From<Tensor> for Cargo<'_> {
    fn from(tensor: Tensor) -> Self {
        Self::Owned(tensor)
    }
}
