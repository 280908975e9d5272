//! Tensors that a pass replaces and no rule updates, such as BatchNorm's running statistics.

use std::collections::BTreeMap;

use crate::{Holder, Selection, Tensor, Values, WorkerId};

/// The buffers that the open pass will publish, by tensor index.
#[derive(Default)]
pub(crate) struct PendingBuffers(BTreeMap<usize, (Option<WorkerId>, Tensor)>);

impl PendingBuffers {
    /// Keeps a copy of `values` unless a worker with a lower id has pushed that tensor in this
    /// pass, as DistributedDataParallel keeps those of rank 0. No id ranks after every id.
    pub fn offer(&mut self, tensor_index: usize, worker: Option<WorkerId>, values: Values<'_>) {
        let rank = |worker: Option<WorkerId>| (worker.is_none(), worker);
        if self.0.get(&tensor_index).is_none_or(|(kept, _)| rank(worker) <= rank(*kept)) {
            self.0.insert(tensor_index, (worker, Tensor::copy_of(values)));
        }
    }

    /// Writes them to `holders`, and starts the next pass.
    pub fn commit(&mut self, holders: &mut [Holder]) {
        while let Some((tensor_index, (_, values))) = self.0.pop_first() {
            let holder = &mut holders[tensor_index];
            let region = holder.make(Selection::Whole);
            holder.set(&region, values.values());
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, Option<WorkerId>, &Tensor)> {
        self.0.iter().map(|(&tensor_index, (worker, values))| (tensor_index, *worker, values))
    }
}
