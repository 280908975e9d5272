//! What a function sees on a node.

use std::ops::Range;

use crate::{Holder, Region, Stretch, Tensor, TensorSpec, Values};

/// The selected elements that one node holds, in the order of the selection.
pub struct Partition<'a> {
    pub(super) holder: Access<'a>,
    pub(super) region: &'a Region,
    pub(super) data: Values<'a>,
    /// For each listed row, the number of the element after its last.
    pub(super) row_ends: &'a [usize],
}

pub(super) enum Access<'a> {
    Read(&'a Holder),
    Update(&'a mut Holder),
}

/// The arguments that were sent for each row.
#[derive(Clone, Copy)]
pub struct RowArguments<'a> {
    data: Values<'a>,
    row_ends: &'a [usize],
}

impl<'a> RowArguments<'a> {
    /// Those of the row that has the element with this number. None if none were sent.
    pub fn of(self, element: usize) -> Values<'a> {
        let row = self.row_ends.partition_point(|&end| end <= element);
        let count = self.data.count().checked_div(self.row_ends.len()).unwrap_or(0);
        self.data.slice(row * count..(row + 1) * count)
    }
}

impl<'a> Partition<'a> {
    /// The whole tensor's name, type and shape.
    pub fn spec(&self) -> &TensorSpec {
        self.holder().spec()
    }

    /// An operand, with a value for each element.
    ///
    /// # Panics
    /// If the call has no such operand.
    pub fn operand(&self, number: usize) -> Values<'a> {
        self.data.slice(number * self.region.len()..(number + 1) * self.region.len())
    }

    /// The arguments for each row.
    pub fn row_arguments(&self) -> RowArguments<'a> {
        RowArguments { data: self.data, row_ends: self.row_ends }
    }

    /// A copy of the elements, as a vector.
    pub fn read(&self) -> Tensor {
        self.holder().read(self.region)
    }

    /// See [`Holder::fold`].
    pub fn fold<R: Send>(
        &self,
        start: impl Fn() -> R + Sync,
        fold: impl Fn(R, Range<usize>, Values<'_>) -> R + Sync,
    ) -> Vec<R> {
        self.holder().fold(self.region, start, fold)
    }

    /// See [`Holder::for_each_row`].
    pub fn for_each_row(&self, look: impl FnMut(u64, usize, Range<usize>, Values<'_>)) {
        self.holder().for_each_row(self.region, look);
    }

    /// See [`Holder::modify`].
    ///
    /// # Panics
    /// If the function has not said that it [updates](super::Function::UPDATES).
    pub fn modify(&mut self, change: impl Fn(Stretch<'_>) + Sync) {
        let region = self.region;
        self.holder_mut().modify(region, change);
    }

    /// See [`Holder::modify_rows`]. It panics like [`modify`](Self::modify).
    pub fn modify_rows(&mut self, change: impl Fn(u64, usize, Stretch<'_>) + Sync) {
        let region = self.region;
        self.holder_mut().modify_rows(region, change);
    }

    /// Follows a change that replaces the elements, so that no trace of their past remains.
    pub(super) fn reset_masters(&mut self) {
        let region = self.region;
        self.holder_mut().reset_masters(region);
    }

    fn holder(&self) -> &Holder {
        match &self.holder {
            Access::Read(holder) => holder,
            Access::Update(holder) => holder,
        }
    }

    fn holder_mut(&mut self) -> &mut Holder {
        match &mut self.holder {
            Access::Read(_) => panic!("a function that changes the tensor must set UPDATES"),
            Access::Update(holder) => holder,
        }
    }
}
