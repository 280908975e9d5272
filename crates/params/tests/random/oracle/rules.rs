//! What a pass does to one tensor. The optimizers are written as `torch.optim` documents them.

use ndwire_params::frame::DType;
use ndwire_params::function::Operator;
use ndwire_params::{Adam, AdamW, RuleSpec};

use super::{Cell, Master, Sheet};
use crate::number::Number;
use crate::pick::Patch;

type State = [f64; 3];

/// What the rule remembers of one tensor.
#[derive(Default)]
pub struct Memory {
    /// How many passes have named it.
    steps: i32,
    states: Vec<State>,
}

/// The updates of a pass to one tensor.
pub struct Pass<'a> {
    pub rule: &'a RuleSpec,
    pub new_rate: Option<f64>,
    /// The number of pushes, with those that did not name the tensor.
    pub pushes: u64,
    /// Each with what it is divided by.
    pub patches: Vec<(&'a Patch, u64)>,
}

#[derive(Clone, Copy)]
struct Total {
    sum: Number,
    is_exact: bool,
}

/// Sums of such numbers are exact in `f32`, in any order.
fn is_coarse(value: f64) -> bool {
    (value * 1024.0).fract() == 0.0 && value.abs() < 4096.0
}

impl Pass<'_> {
    pub fn apply(&self, sheet: &mut Sheet, memory: &mut Memory) {
        let (totals, dtype) = (self.totals(sheet), sheet.dtype);
        memory.steps += 1;
        memory.states.resize(sheet.cells.len(), State::default());
        for ((cell, state), total) in sheet.cells.iter_mut().zip(&mut memory.states).zip(totals) {
            let Some(Total { sum, is_exact }) = total else { continue };
            let (before, slack) =
                cell.master.map_or((cell.value.real(), cell.slack), |it| (it.value, it.slack));
            let mean = sum.real() / self.pushes as f64;
            let is_exact_sum = is_exact && is_coarse(before) && slack == 0.0;
            let (after, is_exact) = match (self.rule, sum) {
                (RuleSpec::Set, _) => (sum, is_exact),
                (RuleSpec::Add, Number::Int(_)) => (cell.value.combined(Operator::Add, sum), true),
                (RuleSpec::Add, Number::Real(sum)) => (Number::Real(before + sum), is_exact_sum),
                (RuleSpec::Mean, _) => {
                    let is_exact_mean = self.pushes.is_power_of_two() && is_coarse(mean);
                    (Number::Real(before + mean), is_exact_sum && is_exact_mean)
                }
                _ => (Number::Real(self.optimize(before, mean, state, memory.steps)), false),
            };
            let largest = state.iter().fold(sum.real().abs(), |most, it| most.max(it.abs()));
            let store_as = |dtype| match is_exact {
                true => Cell::exact(after.stored_as(dtype)),
                false => {
                    let near = Cell::near(dtype, after.real(), before.abs() + largest);
                    Cell { slack: near.slack + slack, ..near }
                }
            };
            *cell = store_as(dtype);
            if matches!(dtype, DType::F16 | DType::BF16) && *self.rule != RuleSpec::Set {
                let (master, rounded) = (store_as(DType::F32), is_exact.then_some(cell.value));
                cell.master =
                    Some(Master { value: master.value.real(), slack: master.slack, rounded });
            }
        }
    }

    /// For each cell, what was pushed for it, if anything.
    fn totals(&self, sheet: &mut Sheet) -> Vec<Option<Total>> {
        let operator = if *self.rule == RuleSpec::Set { Operator::Set } else { Operator::Add };
        let mut totals: Vec<Option<Total>> = Vec::new();
        for &(patch, divisor) in &self.patches {
            let places = sheet.make(&patch.pick);
            totals.resize(sheet.cells.len(), None);
            for (&place, &value) in places.iter().zip(&patch.values) {
                let (term, is_exact) = match value {
                    Number::Int(_) => (value, true),
                    Number::Real(value) => {
                        let term = value / divisor as f64;
                        (Number::Real(term), divisor.is_power_of_two() && is_coarse(term))
                    }
                };
                totals[place] = Some(match totals[place] {
                    None => Total { sum: term, is_exact },
                    Some(total) => Total {
                        sum: total.sum.combined(operator, term),
                        is_exact: is_exact && total.is_exact,
                    },
                });
            }
        }
        totals
    }

    fn optimize(&self, value: f64, gradient: f64, state: &mut State, step: i32) -> f64 {
        let rate = |first| self.new_rate.unwrap_or(first);
        match *self.rule {
            RuleSpec::Sgd(it) => {
                let (gradient, [buffer, ..]) = (gradient + it.weight_decay * value, state);
                *buffer = it.momentum * *buffer + gradient;
                let ahead = gradient + it.momentum * *buffer;
                value - rate(it.lr) * if it.nesterov { ahead } else { *buffer }
            }
            RuleSpec::Adagrad(it) => {
                let (gradient, [squares, ..]) = (gradient + it.weight_decay * value, state);
                *squares += gradient * gradient;
                let rate = rate(it.lr) / (1.0 + f64::from(step - 1) * it.lr_decay);
                value
                    - rate * gradient / ((it.initial_accumulator_value + *squares).sqrt() + it.eps)
            }
            RuleSpec::RmsProp(it) => {
                let (gradient, [square, mean, buffer]) =
                    (gradient + it.weight_decay * value, state);
                *square = it.alpha * *square + (1.0 - it.alpha) * gradient * gradient;
                *mean = it.alpha * *mean + (1.0 - it.alpha) * gradient;
                let variance = if it.centered { *square - *mean * *mean } else { *square };
                *buffer = it.momentum * *buffer + gradient / (variance.sqrt() + it.eps);
                value - rate(it.lr) * *buffer
            }
            RuleSpec::Adadelta(it) => {
                let (gradient, [square, deltas, _]) = (gradient + it.weight_decay * value, state);
                *square = it.rho * *square + (1.0 - it.rho) * gradient * gradient;
                let delta = ((*deltas + it.eps) / (*square + it.eps)).sqrt() * gradient;
                *deltas = it.rho * *deltas + (1.0 - it.rho) * delta * delta;
                value - rate(it.lr) * delta
            }
            RuleSpec::Adam(it) => {
                value - rate(it.lr) * adam(it, gradient + it.weight_decay * value, state, step)
            }
            RuleSpec::AdamW(AdamW { lr, betas, eps, amsgrad, weight_decay }) => {
                let settings = Adam { lr, betas, eps, amsgrad, weight_decay };
                value - rate(lr) * (weight_decay * value + adam(settings, gradient, state, step))
            }
            RuleSpec::Ftrl(it) => {
                let [z, n, _] = state;
                let sigma = ((*n + gradient * gradient).sqrt() - n.sqrt()) / rate(it.lr);
                *z += gradient - sigma * value;
                *n += gradient * gradient;
                let excess = (z.abs() - it.l1).max(0.0) * z.signum();
                -excess / ((it.beta + n.sqrt()) / rate(it.lr) + it.l2)
            }
            _ => unreachable!("{} is no optimizer", self.rule),
        }
    }
}

/// The step that the learning rate is multiplied with.
fn adam(settings: Adam, gradient: f64, [mean, square, most]: &mut State, step: i32) -> f64 {
    let [first, second] = settings.betas;
    *mean = first * *mean + (1.0 - first) * gradient;
    *square = second * *square + (1.0 - second) * gradient * gradient;
    *most = most.max(*square);
    let square = if settings.amsgrad { *most } else { *square } / (1.0 - second.powi(step));
    *mean / (1.0 - first.powi(step)) / (square.sqrt() + settings.eps)
}
