//! How an update changes the values.

mod optimizers;

use std::convert::identity;
use std::ops::Range;

use ndwire_frame::DType;

use crate::holder::Reflect;
use crate::number::{self, Class};
use crate::{Holder, Refusal, RefusalKind, Region, RuleSpec, Stretch, TensorSpec, Values};

/// Applies updates to a model's tensors. On a node it sees that node's partitions.
///
/// `examples/own_updater.rs` has one.
pub trait Rule: Send + Sync {
    /// Changes `holder` by the updates of a pass. Several tensors may have their turns at once.
    fn apply(&self, holder: &mut Holder, step: &Step<'_>);

    /// Refuses pushes to a tensor that it cannot update. The model may still have that tensor.
    fn check(&self, _tensor: &TensorSpec) -> Result<(), Refusal> {
        Ok(())
    }

    /// How many numbers it keeps for each element, up to [`MAX_STATE`](crate::MAX_STATE). They
    /// start as zeros.
    fn state_count(&self) -> usize {
        0
    }

    /// The learning rate that it starts with, if it has one.
    fn learning_rate(&self) -> Option<f64> {
        None
    }

    /// What becomes of several values for one element.
    fn repeats(&self) -> Repeats {
        Repeats::Summed
    }

    /// Whether the node keeps `f32` master values for tensors of half floats, so that small steps
    /// are not rounded away. [`Step::for_each`] then lends those, and the values are rounded from them.
    fn uses_master_values(&self) -> bool {
        false
    }
}

/// What becomes of several values for one element, in one update or in one pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Repeats {
    /// The rule gets their sum.
    Summed,
    /// It gets their sum or, where that is quicker, each in turn.
    Additive,
    /// The last one counts.
    Last,
}

/// The updates of a pass to one tensor.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Step<'a> {
    /// The elements that they name: the whole tensor, sub-tensors or rows.
    pub region: &'a Region,
    /// Their sum, with one value for each of those. A sum of half floats may be `f32`.
    pub values: Values<'a>,
    /// How many updates the pass has.
    pub update_count: usize,
    /// How many passes have named this tensor, with this one.
    pub number: u64,
    /// The learning rate as it is now, or 0 if the rule has none.
    pub learning_rate: f64,
    pub(crate) reflection: Option<&'a dyn Reflect>,
}

impl Step<'_> {
    /// Calls `change` with each stretch of the region and its values, on several threads if it
    /// is large.
    pub fn for_each(&self, holder: &mut Holder, change: impl Fn(Stretch<'_>, Values<'_>) + Sync) {
        let Values { dtype, bytes } = self.values;
        let size = dtype.size();
        let change = identity(
            #[inline(always)]
            move |stretch: Stretch<'_>| {
                let Range { start, end } = stretch.elements;
                let values = Values { dtype, bytes: &bytes[start * size..end * size] };
                stretch.change_masters(
                    #[inline(always)]
                    |stretch| change(stretch, values),
                );
            },
        );
        match self.reflection.filter(|_| self.region.is_all_of(holder.len())) {
            Some(reflection) => reflection.modify(holder, &change),
            None => holder.modify_by(self.region, self.values, change),
        }
    }
}

struct BuiltIn(RuleSpec);

impl RuleSpec {
    /// The rule, unless it is the user's own.
    pub fn build(&self) -> Option<Box<dyn Rule>> {
        (!matches!(self, Self::Custom(_))).then(|| Box::new(BuiltIn(self.clone())) as _)
    }
}

impl Rule for BuiltIn {
    fn apply(&self, holder: &mut Holder, step: &Step<'_>) {
        let share = 1.0 / step.update_count as f64;
        match &self.0 {
            RuleSpec::Add => {
                match step.values.dtype {
                    // The usual type has a loop of its own, in which short rows need no dispatch.
                    DType::F32 if holder.spec().dtype == DType::F32 => step.for_each(
                        holder,
                        #[inline(always)]
                        |it, terms| {
                            number::add(DType::F32, it.bytes, Values { dtype: DType::F32, ..terms })
                        },
                    ),
                    _ => step.for_each(holder, |it, terms| number::add(it.dtype, it.bytes, terms)),
                }
            }
            RuleSpec::Mean => {
                step.for_each(holder, |it, terms| {
                    number::add_scaled(it.dtype, it.bytes, terms, share)
                });
            }
            RuleSpec::Set => {
                step.for_each(holder, |it, values| number::copy(it.dtype, it.bytes, values));
            }
            optimizer => optimizers::step(optimizer, holder, step),
        }
    }

    fn check(&self, tensor: &TensorSpec) -> Result<(), Refusal> {
        let expected = match (Class::of(tensor.dtype), &self.0) {
            (Class::Float | Class::Complex, _) | (_, RuleSpec::Set) => return Ok(()),
            (Class::Integer, RuleSpec::Add) => return Ok(()),
            (Class::Integer, _) => "floats",
            (Class::Opaque, _) => "arithmetic, and that type can only be read and set",
        };
        let cause = format!("the tensor is {tensor}, but the rule {} needs {expected}", self.0);
        Err(RefusalKind::Mismatch.because(cause))
    }

    fn state_count(&self) -> usize {
        optimizers::rate_and_state(&self.0).map_or(0, |(_, count)| count)
    }

    fn learning_rate(&self) -> Option<f64> {
        optimizers::rate_and_state(&self.0).map(|(rate, _)| rate)
    }

    fn repeats(&self) -> Repeats {
        match self.0 {
            RuleSpec::Add | RuleSpec::Mean => Repeats::Additive,
            RuleSpec::Set => Repeats::Last,
            _ => Repeats::Summed,
        }
    }

    fn uses_master_values(&self) -> bool {
        self.0 != RuleSpec::Set
    }
}
