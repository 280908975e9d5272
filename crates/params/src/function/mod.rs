//! Functions that run on the nodes: the trait, and those that are built in.
//!
//! [`Model::call`](crate::Model::call) runs one.

mod aggregate;
mod combine;
mod map;
mod partition;
mod read;
mod registered;
mod results;

pub use aggregate::{Aggregate, Dot, Equal, Statistic};
pub use combine::{Axpy, Combine, CombineRows, CopyRow, Operator};
pub use map::{Diag, Eye, Initialise, Map, Mapping};
use ndwire_frame::{DType, Source};
pub use partition::{Partition, RowArguments};
pub use read::Read;
pub(crate) use registered::{Registered, built_in};
pub use results::Results;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Refusal, RefusalKind, Scalar, Selection, Tensor, TensorSpec, Values};

/// An operation on one tensor that a client splits, each node runs on its partitions, and the
/// client merges. A call is atomic over all nodes.
///
/// The nodes need it among their [`Extensions`](crate::Extensions). `examples/own_function.rs`
/// has one that reads and one that updates.
pub trait Function {
    /// What the nodes know it by.
    const NAME: &'static str;
    /// Whether it changes the tensor. If so, a call makes a version, and has no results.
    const UPDATES: bool = false;
    /// What every node is told.
    type Args: Serialize + DeserializeOwned;
    /// What a call returns.
    type Output;

    /// On the client: says which elements it is about, and what goes with them. Each node
    /// receives only its own share of both.
    fn split(&self, tensor: &TensorSpec) -> Result<Split<'_, Self::Args>, Refusal>;

    /// On each node, before any runs it: refuses whatever [`run`](Self::run) could not do.
    fn check(_args: &Self::Args, _call: &Call<'_>) -> Result<(), Refusal> {
        Ok(())
    }

    /// On each node that has some of the elements. An update that panics makes the model fail.
    fn run(args: &Self::Args, partition: &mut Partition<'_>) -> Option<Tensor>;

    /// On the client: makes one result of those of the nodes.
    fn merge(&self, results: Results<'_>) -> Result<Self::Output, Refusal>;
}

/// A call, as the client describes it.
#[non_exhaustive]
pub struct Split<'a, A> {
    /// What every node is told.
    pub args: A,
    /// The elements that it reads or changes.
    pub selection: Selection<'a>,
    /// What goes with those.
    pub data: Data<'a>,
}

impl<'a, A> Split<'a, A> {
    /// A call without data.
    pub fn new(args: A, selection: Selection<'a>) -> Self {
        Self { args, selection, data: Data::None }
    }

    /// The same call, with `data`.
    #[must_use]
    pub fn with(self, data: Data<'a>) -> Self {
        Self { data, ..self }
    }
}

/// Values that are split along with a selection.
#[non_exhaustive]
pub enum Data<'a> {
    /// There are none.
    None,
    /// An [operand](Partition::operand) of the tensor's type and the selection's shape.
    PerElement(&'a dyn Source),
    /// [Arguments](Partition::row_arguments) of any type for each selected row, along the first axis.
    PerRow(&'a dyn Source),
    /// Other rows of the tensor, as operands for a selection of one row. If one lies on other
    /// nodes, an update gets all but the selected row as they were just before it.
    Rows(Vec<u64>),
}

/// A call, as a node has received it.
pub struct Call<'a> {
    /// The tensor.
    pub tensor: &'a TensorSpec,
    /// How many operands it has.
    pub operands: usize,
    /// This node's share of the data that was sent.
    pub data: Values<'a>,
    /// The number of rows in that share, if it has arguments for each.
    rows_with_arguments: Option<usize>,
    /// Whether the model takes NaN and infinity.
    pub allows_non_finite: bool,
}

impl Call<'_> {
    /// Refuses a call with another number of operands.
    pub fn need_operands(&self, count: usize) -> Result<(), Refusal> {
        self.need(self.operands == count, format_args!("{count} operands, not {}", self.operands))
    }

    /// Refuses a call that lacks `count` arguments of `dtype` for each row.
    pub fn need_row_arguments(&self, dtype: DType, count: usize) -> Result<(), Refusal> {
        let total = self.rows_with_arguments.and_then(|rows| rows.checked_mul(count));
        let fits = self.data.dtype == dtype && total == Some(self.data.count());
        self.need(fits, format_args!("{count} arguments of {dtype} for each row"))
    }

    /// Unless it `holds`, refuses the call for lack of `what`.
    pub fn need(&self, holds: bool, what: impl std::fmt::Display) -> Result<(), Refusal> {
        let cause = || format!("the tensor is {}, but the function needs {what}", self.tensor);
        if holds { Ok(()) } else { Err(RefusalKind::Mismatch.because(cause())) }
    }

    fn need_arithmetic(&self) -> Result<(), Refusal> {
        self.need(
            !self.tensor.dtype.is_opaque(),
            "arithmetic, and that type can only be read and set",
        )
    }

    fn holds(&self, value: Scalar) -> Result<(), Refusal> {
        value.check(self.tensor.dtype).map_err(|cause| RefusalKind::Mismatch.because(cause))
    }
}

/// The `merge` of an update.
macro_rules! without_results {
    () => {
        const UPDATES: bool = true;
        type Output = ();

        fn merge(&self, _: super::Results<'_>) -> Result<(), Refusal> {
            Ok(())
        }
    };
}
use without_results;
