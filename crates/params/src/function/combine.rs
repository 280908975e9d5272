//! Updates that combine elements with data or with other rows.

use std::slice;

use ndwire_frame::Source;
use serde::{Deserialize, Serialize};

use super::{Call, Data, Function, Partition, Split};
use crate::number::{self, Class, Lane, with_lane};
use crate::{Refusal, Scalar, Selection, Stretch, Tensor, TensorSpec, Values};

/// What is made of two numbers. Integers wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Operator {
    /// Their sum.
    Add,
    /// The first less the second.
    Sub,
    /// Their product.
    Mul,
    /// The first over the second. Integers round towards zero, and give 0 for a divisor of 0.
    Div,
    /// The lesser.
    Min,
    /// The greater.
    Max,
    /// The second.
    Set,
}

impl Operator {
    fn check(self, call: &Call<'_>) -> Result<(), Refusal> {
        if self != Self::Set {
            call.need_arithmetic()?;
        }
        let is_complex = Class::of(call.tensor.dtype) == Class::Complex;
        call.need(!is_complex || !matches!(self, Self::Min | Self::Max), "real numbers")
    }

    fn apply(self, Stretch { dtype, bytes, elements, .. }: &mut Stretch<'_>, operand: Values<'_>) {
        let (dtype, others) = (*dtype, operand.slice(elements.clone()));
        match self {
            Self::Add => number::add(dtype, bytes, others),
            Self::Set => number::copy(dtype, bytes, others),
            Self::Sub => with_lane!(dtype, L => number::zip(dtype, bytes, others, L::minus)),
            Self::Mul => with_lane!(dtype, L => number::zip(dtype, bytes, others, L::times)),
            Self::Div => with_lane!(dtype, L => number::zip(dtype, bytes, others, L::over)),
            Self::Min => with_lane!(dtype, L => number::zip(dtype, bytes, others, L::least)),
            Self::Max => with_lane!(dtype, L => number::zip(dtype, bytes, others, L::greatest)),
        }
    }
}

/// Combines each selected element with its value, whatever the model's rule. An element that is
/// selected twice is combined twice.
#[derive(Clone, Copy)]
pub struct Combine<'a>(pub Operator, pub Selection<'a>, pub &'a dyn Source);

impl Function for Combine<'_> {
    const NAME: &'static str = "combine";
    type Args = Operator;
    super::without_results!();

    fn split(&self, _: &TensorSpec) -> Result<Split<'_, Operator>, Refusal> {
        Ok(Split::new(self.0, self.1).with(Data::PerElement(self.2)))
    }

    fn check(operator: &Operator, call: &Call<'_>) -> Result<(), Refusal> {
        let takes_any = matches!(operator, Operator::Set | Operator::Min | Operator::Max);
        if !takes_any && !call.allows_non_finite && !number::is_finite(call.data) {
            return Err(Refusal::not_finite(call.tensor));
        }
        call.need_operands(1).and(operator.check(call))
    }

    fn run(operator: &Operator, partition: &mut Partition<'_>) -> Option<Tensor> {
        let operand = partition.operand(0);
        partition.modify(|mut stretch| operator.apply(&mut stretch, operand));
        if *operator == Operator::Set {
            partition.reset_masters();
        }
        None
    }
}

/// Combines two rows into a third, which may be one of them.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "row `into` becomes row `left`, `operator`, row `right`")]
pub struct CombineRows {
    pub operator: Operator,
    pub left: u64,
    pub right: u64,
    pub into: u64,
}

impl Function for CombineRows {
    const NAME: &'static str = "combine rows";
    type Args = Operator;
    super::without_results!();

    fn split(&self, _: &TensorSpec) -> Result<Split<'_, Operator>, Refusal> {
        Ok(onto(self.operator, &self.into, vec![self.left, self.right]))
    }

    fn check(operator: &Operator, call: &Call<'_>) -> Result<(), Refusal> {
        call.need_operands(2).and(operator.check(call))
    }

    fn run(operator: &Operator, partition: &mut Partition<'_>) -> Option<Tensor> {
        let [left, right] = [0, 1].map(|number| partition.operand(number));
        partition.modify(|mut stretch| {
            Operator::Set.apply(&mut stretch, left);
            operator.apply(&mut stretch, right);
        });
        partition.reset_masters();
        None
    }
}

/// Copies one row over another.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names say which row")]
pub struct CopyRow {
    pub from: u64,
    pub into: u64,
}

impl Function for CopyRow {
    const NAME: &'static str = Combine::NAME;
    type Args = Operator;
    super::without_results!();

    fn split(&self, _: &TensorSpec) -> Result<Split<'_, Operator>, Refusal> {
        Ok(onto(Operator::Set, &self.into, vec![self.from]))
    }

    fn run(operator: &Operator, partition: &mut Partition<'_>) -> Option<Tensor> {
        Combine::run(operator, partition)
    }
}

/// Adds `alpha` times row `x` to row `y`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names are those of BLAS")]
pub struct Axpy {
    pub alpha: Scalar,
    pub x: u64,
    pub y: u64,
}

impl Function for Axpy {
    const NAME: &'static str = "axpy";
    type Args = Scalar;
    super::without_results!();

    fn split(&self, _: &TensorSpec) -> Result<Split<'_, Scalar>, Refusal> {
        Ok(onto(self.alpha, &self.y, vec![self.x]))
    }

    fn check(alpha: &Scalar, call: &Call<'_>) -> Result<(), Refusal> {
        call.need_operands(1).and(call.holds(*alpha))
    }

    fn run(&alpha: &Scalar, partition: &mut Partition<'_>) -> Option<Tensor> {
        let x = partition.operand(0);
        partition.modify(|it| {
            with_lane!(it.dtype, L => {
                let alpha = L::of(alpha);
                number::zip(it.dtype, it.bytes, x.slice(it.elements), |y: L, x| y.plus(alpha.times(x)));
            });
        });
        None
    }
}

fn onto<A>(args: A, row: &u64, operands: Vec<u64>) -> Split<'_, A> {
    Split::new(args, Selection::Rows(slice::from_ref(row))).with(Data::Rows(operands))
}
