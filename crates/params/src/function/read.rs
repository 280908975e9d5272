//! Reading some elements.

use super::{Function, Partition, Results, Split};
use crate::{Refusal, RefusalKind, Selection, Tensor, TensorSpec};

/// Reads the selected elements, in the selection's shape.
#[derive(Clone, Copy, Debug)]
pub struct Read<'a>(pub Selection<'a>);

impl Function for Read<'_> {
    const NAME: &'static str = "read";
    type Args = ();
    type Output = Tensor;

    fn split(&self, tensor: &TensorSpec) -> Result<Split<'_, ()>, Refusal> {
        if tensor.is_table() && self.0 == Selection::Whole {
            return Err(
                RefusalKind::Mismatch.because("all of a table is read by a pull, with its ids")
            );
        }
        Ok(Split::new((), self.0))
    }

    fn run((): &(), partition: &mut Partition<'_>) -> Option<Tensor> {
        Some(partition.read())
    }

    fn merge(&self, results: Results<'_>) -> Result<Tensor, Refusal> {
        results.stitch()
    }
}
