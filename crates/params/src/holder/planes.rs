//! A holder's arrays as they travel and are stored.

use std::io::{self, Read};
use std::sync::Arc;

use ndwire_frame::DType;
use ndwire_transport::Bytes;

use super::Holder;
use super::blocks::Blocks;
use crate::number::sum_dtype;

/// One of the arrays that have a number for each element of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Plane {
    Values,
    /// The rule's state with this index.
    State(usize),
    Masters,
}

impl Plane {
    /// The planes beside the values, in the order in which they travel.
    pub fn list_optimizer_planes(
        state_count: usize,
        has_masters: bool,
    ) -> impl Iterator<Item = Self> {
        (0..state_count).map(Self::State).chain(has_masters.then_some(Self::Masters))
    }

    /// Its element type for a tensor of `dtype`.
    pub fn get_dtype(self, dtype: DType) -> DType {
        if self == Self::Values { dtype } else { sum_dtype(dtype) }
    }
}

impl Holder {
    pub(crate) fn state_count(&self) -> usize {
        self.state.len()
    }

    pub(crate) fn list_optimizer_planes(&self) -> impl Iterator<Item = Plane> + use<> {
        Plane::list_optimizer_planes(self.state_count(), self.has_masters())
    }

    /// A plane as it is now, without a copy.
    pub(crate) fn shared_plane(&self, plane: Plane) -> impl Iterator<Item = Bytes> {
        let blocks = match plane {
            Plane::Values => Some(&self.values),
            Plane::State(index) => self.state.get(index),
            Plane::Masters => self.masters.as_ref(),
        };
        blocks.into_iter().flat_map(Blocks::shared)
    }

    /// Likewise the ids of a table's rows.
    pub(crate) fn shared_ids(&self) -> impl Iterator<Item = Bytes> {
        self.table.iter().flat_map(|table| table.shared_ids())
    }

    /// Gives an empty table these rows, of zeros.
    pub(crate) fn restore_ids(&mut self, ids: &[u64]) {
        let Some(table) = self.table.as_mut().map(Arc::make_mut) else { return };
        ids.iter().for_each(|&id| _ = table.insert(id));
        let len = table.len() * self.site.columns;
        self.grow_planes(len);
    }

    pub(crate) fn restore_plane(&mut self, plane: Plane, input: impl Read) -> io::Result<()> {
        let blocks = match plane {
            Plane::Values => &mut self.values,
            Plane::State(index) => &mut self.state[index],
            Plane::Masters => {
                self.masters.insert(Blocks::zeros(size_of::<f32>(), self.values.len()))
            }
        };
        blocks.read_from(input)
    }

    /// Adds zeros to every plane until it has `len` elements.
    pub(super) fn grow_planes(&mut self, len: usize) {
        let planes = self.state.iter_mut().chain(&mut self.masters).chain([&mut self.values]);
        planes.for_each(|blocks| blocks.grow(len));
    }
}
