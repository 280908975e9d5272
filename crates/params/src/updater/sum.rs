//! The sum of several updates to one tensor.

use std::ops::Range;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use ndwire_frame::{AlignedBytes, DType};
use serde::{Deserialize, Serialize};

use crate::holder::Memory;
use crate::number::{self, sum_dtype};
use crate::{Change, Executor, Holder, Region, Repeats, Selection, Tensor, Values};

/// A whole tensor is summed by threads in pieces of this many elements.
const PIECE_LEN: usize = 1 << 16;

/// It takes memory only for the elements that were pushed, and keeps it for the next pass.
#[derive(Default)]
pub(super) struct Sum {
    form: Form,
    /// The offset, or a table's id, and the length of each stretch, in the order of the values.
    stretches: Vec<(u64, usize)>,
    /// Where the values of each stretch start, by its offset or id.
    places: HashMap<u64, usize, foldhash::fast::RandomState>,
    len: usize,
    values: Memory,
}

/// A sum without its values. It is stored.
#[derive(Serialize, Deserialize)]
pub(super) struct Outline(Form, Vec<(u64, usize)>, usize);

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
enum Form {
    #[default]
    Unnamed,
    /// Stretches of selections of one [kind](Selection::kind).
    Stretches(u64),
    Whole,
}

/// Stretches of different kinds may overlap, so they are taken apart into these.
const ELEMENTS: Form = Form::Stretches(0);

/// How values get into a sum.
#[derive(Clone, Copy)]
pub(super) struct Adding {
    pub weight: f64,
    pub repeats: Repeats,
}

impl Adding {
    #[inline]
    fn put(self, dtype: DType, sums: &mut [u8], values: Values<'_>, is_first: bool) {
        let replaces = is_first || self.repeats == Repeats::Last;
        if self.weight != 1.0 {
            if replaces {
                sums.fill(0);
            }
            number::add_scaled(dtype, sums, values, self.weight);
        } else if replaces {
            number::copy(dtype, sums, values);
        } else {
            number::add(dtype, sums, values);
        }
    }
}

impl Sum {
    /// Whether an update has named the tensor, if only for elements on other nodes.
    pub fn is_named(&self) -> bool {
        self.form != Form::Unnamed
    }

    pub fn add(&mut self, holder: &Holder, change: &Change<'_>, how: Adding, executor: &Executor) {
        let dtype = sum_dtype(holder.spec().dtype);
        let form = match (self.form, change.selection.kind(holder.spec())) {
            (Form::Whole, _) => Form::Whole,
            _ if change.selection == Selection::Whole => Form::Whole,
            (Form::Unnamed, Some(kind)) => Form::Stretches(kind),
            (Form::Stretches(known), Some(kind)) if known == kind => self.form,
            _ => ELEMENTS,
        };
        let is_first = !self.is_named();
        self.reform(form, holder, dtype);
        if change.selection == Selection::Whole {
            let pieces =
                self.values[..self.len * dtype.size()].chunks_mut(PIECE_LEN * dtype.size());
            executor.for_each(self.len, pieces.enumerate(), |(number, sums)| {
                let elements = number * PIECE_LEN..number * PIECE_LEN + sums.len() / dtype.size();
                how.put(dtype, sums, change.values.slice(elements), is_first);
            });
            return;
        }
        let (is_table, mut done) = (holder.spec().is_table(), 0);
        holder.visit(change.selection, |id, offset, len| {
            let values = change.values.slice(done..done + len);
            self.put(if is_table { id } else { offset as u64 }, values, dtype, how);
            done += len;
        });
    }

    /// The elements that were named, which a table makes if it lacks them, and their sums.
    pub fn total(&self, holder: &mut Holder) -> (Region, Values<'_>) {
        let region = if self.form == Form::Whole {
            holder.make(Selection::Whole)
        } else if holder.spec().is_table() {
            holder.make(Selection::Rows(&Vec::from_iter(self.stretches.iter().map(|it| it.0))))
        } else {
            Region::of(
                self.stretches.iter().map(|&(offset, len)| offset as usize..offset as usize + len),
            )
        };
        let dtype = sum_dtype(holder.spec().dtype);
        (region, Values { dtype, bytes: &self.values }.slice(0..self.len))
    }

    /// A copy, for a tensor of `dtype`.
    pub fn save(&self, dtype: DType) -> (Outline, Tensor) {
        let (dtype, outline) =
            (sum_dtype(dtype), Outline(self.form, self.stretches.clone(), self.len));
        (outline, Tensor::copy_of(Values { dtype, bytes: &self.values }.slice(0..self.len)))
    }

    pub fn restore(Outline(form, stretches, len): Outline, values: AlignedBytes) -> Self {
        let starts = stretches
            .iter()
            .scan(0, |end, &(key, len)| Some((key, std::mem::replace(end, *end + len))));
        Self { form, places: starts.collect(), stretches, len, values: values.into() }
    }

    /// Memory that this pass has used less than a quarter of is given back.
    pub fn clear(&mut self, dtype: DType) {
        if self.len * sum_dtype(dtype).size() < self.values.len() / 4
            || self.stretches.len() < self.places.capacity() / 8
        {
            *self = Self::default();
        }
        (self.form, self.len) = (Form::Unnamed, 0);
        self.stretches.clear();
        self.places.clear();
    }

    fn reform(&mut self, form: Form, holder: &Holder, dtype: DType) {
        let earlier = (self.form != form && self.is_named()).then(|| std::mem::take(self));
        self.form = form;
        if form == Form::Whole {
            self.len = holder.len();
            if self.values.len() < self.len * dtype.size() {
                self.values = Memory::zeroed(self.len * dtype.size());
            }
        }
        let Some(Self { stretches, values, .. }) = earlier else { return };
        let (how, mut done) = (Adding { weight: 1.0, repeats: Repeats::Last }, 0);
        for (offset, len) in stretches {
            self.put(offset, Values { dtype, bytes: &values }.slice(done..done + len), dtype, how);
            done += len;
        }
    }

    #[inline]
    fn put(&mut self, key: u64, values: Values<'_>, dtype: DType, how: Adding) {
        let count = values.count();
        let len = if self.form == ELEMENTS { 1 } else { count };
        for start in (0..count).step_by(len) {
            let (place, is_first) = self.place(key + start as u64, len, dtype.size());
            how.put(dtype, &mut self.values[place], values.slice(start..start + len), is_first);
        }
    }

    /// The bytes for a stretch, and whether they have yet to be written.
    #[inline]
    fn place(&mut self, key: u64, len: usize, size: usize) -> (Range<usize>, bool) {
        let (start, is_new) = match self.form {
            Form::Whole => (key as usize, false),
            _ => match self.places.entry(key) {
                Entry::Occupied(known) => (*known.get(), false),
                Entry::Vacant(new) => (*new.insert(self.len), true),
            },
        };
        if is_new {
            self.stretches.push((key, len));
            self.len += len;
            if self.values.len() < self.len * size {
                self.values.grow(self.len * size + self.values.len() / 2);
            }
        }
        (start * size..(start + len) * size, is_new)
    }
}
