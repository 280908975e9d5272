//! One number from many elements.

use std::slice;

use serde::{Deserialize, Serialize};

use super::{Call, Data, Function, Partition, Results, Split};
use crate::number::{self, Class, Lane, Ordered, Summable, Wide, reduce, with_lane, with_summable};
use crate::tensor::cast;
use crate::{Refusal, RefusalKind, Scalar, Selection, Tensor, TensorSpec, Values};

/// What an [`Aggregate`] computes. Floats are summed in `f64` and integers exactly. NaN spreads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Statistic {
    /// The sum.
    Sum,
    /// The sum of the magnitudes.
    Asum,
    /// The least.
    Min,
    /// The greatest.
    Max,
    /// The least magnitude.
    Amin,
    /// The greatest magnitude.
    Amax,
    /// How many are not zero.
    Nnz,
    /// The Euclidean norm.
    Nrm2,
}

/// A statistic of the selected elements.
#[derive(Clone, Copy, Debug)]
pub struct Aggregate<'a>(pub Statistic, pub Selection<'a>);

impl Function for Aggregate<'_> {
    const NAME: &'static str = "aggregate";
    type Args = Statistic;
    type Output = Scalar;

    fn split(&self, _: &TensorSpec) -> Result<Split<'_, Statistic>, Refusal> {
        Ok(Split::new(self.0, self.1))
    }

    fn check(statistic: &Statistic, call: &Call<'_>) -> Result<(), Refusal> {
        let is_complex = Class::of(call.tensor.dtype) == Class::Complex;
        call.need(
            !is_complex || !matches!(statistic, Statistic::Min | Statistic::Max),
            "real numbers",
        )
    }

    fn run(&statistic: &Statistic, partition: &mut Partition<'_>) -> Option<Tensor> {
        let batches = partition.fold(
            || None,
            |so_far, _, values| {
                let part = with_summable!(values.dtype, T => statistic.of::<T>(cast(values.bytes)));
                Some(so_far.map_or(part, |so_far| statistic.join(so_far, part)))
            },
        );
        let total = batches.into_iter().flatten().reduce(|a, b| statistic.join(a, b))?;
        Some(Tensor::serialize(&total))
    }

    fn merge(&self, results: Results<'_>) -> Result<Scalar, Refusal> {
        let (statistic, dtype) = (self.0, results.spec().dtype);
        let total = results.deserialize()?.into_iter().reduce(|a, b| statistic.join(a, b));
        match (statistic, total) {
            (Statistic::Nrm2, _) => Ok(total.map_or(0.0, Scalar::to_f64).sqrt().into()),
            (_, Some(total)) => Ok(total),
            (Statistic::Sum | Statistic::Asum | Statistic::Nnz, None) => {
                Ok(with_lane!(dtype, L => statistic.of(&[L::default()])))
            }
            (_, None) => {
                Err(RefusalKind::Mismatch.because("no elements have a least or a greatest"))
            }
        }
    }
}

impl Statistic {
    /// Of one stretch, which is never empty. A norm is still squared.
    fn of<T: Summable>(self, all: &[T]) -> Scalar {
        match self {
            Self::Sum => T::sum(all).into(),
            Self::Asum => T::sum_of_sizes(all).into(),
            Self::Min => reduce(all, all, |it, _| it.rank(), Ordered::least).into(),
            Self::Max => reduce(all, all, |it, _| it.rank(), Ordered::greatest).into(),
            Self::Amin => reduce(all, all, |it, _| it.size(), Ordered::least).into(),
            Self::Amax => reduce(all, all, |it, _| it.size(), Ordered::greatest).into(),
            Self::Nnz => reduce(all, all, |it, _| i32::from(!it.is_zero()), Wide::plus).into(),
            Self::Nrm2 => reduce(all, all, |it, _| it.square(), Wide::plus).into(),
        }
    }

    fn join(self, a: Scalar, b: Scalar) -> Scalar {
        match (self, a, b) {
            (Self::Min | Self::Amin, Scalar::Int(a), Scalar::Int(b)) => a.min(b).into(),
            (Self::Max | Self::Amax, Scalar::Int(a), Scalar::Int(b)) => a.max(b).into(),
            (Self::Min | Self::Amin, ..) => Lane::least(a.to_f64(), b.to_f64()).into(),
            (Self::Max | Self::Amax, ..) => Lane::greatest(a.to_f64(), b.to_f64()).into(),
            _ => a.plus(b),
        }
    }
}

/// The sum of the products of two rows. Neither is conjugated.
#[derive(Clone, Copy, Debug)]
pub struct Dot(pub u64, pub u64);

impl Function for Dot {
    const NAME: &'static str = "dot";
    type Args = ();
    type Output = Scalar;

    fn split(&self, _: &TensorSpec) -> Result<Split<'_, ()>, Refusal> {
        Ok(two_rows(&self.0, self.1))
    }

    fn check((): &(), call: &Call<'_>) -> Result<(), Refusal> {
        call.need_operands(1)
    }

    fn run((): &(), partition: &mut Partition<'_>) -> Option<Tensor> {
        let parts = with_lane!(partition.spec().dtype, L => pairwise::<L, Scalar>(partition, |a, b| {
            reduce(a, b, |a, b| Wide::times(a.to_wide(), b.to_wide()), Wide::plus).into()
        }));
        Some(Tensor::serialize(&parts.into_iter().reduce(Scalar::plus)?))
    }

    fn merge(&self, results: Results<'_>) -> Result<Scalar, Refusal> {
        Aggregate(Statistic::Sum, Selection::Whole).merge(results)
    }
}

/// Whether two rows are equal. NaN equals nothing.
#[derive(Clone, Copy, Debug)]
pub struct Equal(pub u64, pub u64);

impl Function for Equal {
    const NAME: &'static str = "equal";
    type Args = ();
    type Output = bool;

    fn split(&self, _: &TensorSpec) -> Result<Split<'_, ()>, Refusal> {
        Ok(two_rows(&self.0, self.1))
    }

    fn check((): &(), call: &Call<'_>) -> Result<(), Refusal> {
        call.need_operands(1)
    }

    fn run((): &(), partition: &mut Partition<'_>) -> Option<Tensor> {
        let parts =
            with_lane!(partition.spec().dtype, L => pairwise::<L, _>(partition, |a, b| a == b));
        Some(Tensor::serialize(&!parts.contains(&false)))
    }

    fn merge(&self, results: Results<'_>) -> Result<bool, Refusal> {
        Ok(!results.deserialize()?.contains(&false))
    }
}

fn two_rows(first: &u64, second: u64) -> Split<'_, ()> {
    Split::new((), Selection::Rows(slice::from_ref(first))).with(Data::Rows(vec![second]))
}

/// The results of `compare` for pieces of the elements and of the operand.
fn pairwise<L: Lane, R: Send>(
    partition: &Partition<'_>,
    compare: impl Fn(&[L], &[L]) -> R + Sync,
) -> Vec<R> {
    let operand = partition.operand(0);
    let batches = partition.fold(Vec::new, |mut results, elements, values: Values<'_>| {
        number::read(values, |chunk, own| {
            let others = operand.slice(elements.start + chunk.start..elements.start + chunk.end);
            number::read(others, |at, others| results.push(compare(&own[at], others)));
        });
        results
    });
    batches.into_iter().flatten().collect()
}
