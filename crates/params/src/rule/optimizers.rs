//! The optimizers. Each is a formula for one element, which one loop turns into vector code.

use std::array;
use std::marker::PhantomData;

use multiversion::multiversion;
use ndwire_frame::DType;
use num_traits::Float;

use crate::number::{self, Lane, real_dtype};
use crate::tensor::cast_mut;
use crate::{
    Adadelta, Adagrad, Adam, AdamW, Ftrl, Holder, RmsProp, RuleSpec, Sgd, Step, Stretch, Values,
};

/// An optimizer's first learning rate, and how many numbers it keeps for each element.
pub(super) fn rate_and_state(spec: &RuleSpec) -> Option<(f64, usize)> {
    Some(match *spec {
        RuleSpec::Sgd(it) => (it.lr, usize::from(it.momentum > 0.0)),
        RuleSpec::Adagrad(it) => (it.lr, 1),
        RuleSpec::RmsProp(it) => {
            (it.lr, 1 + usize::from(it.momentum > 0.0) + usize::from(it.centered))
        }
        RuleSpec::Adadelta(Adadelta { lr, .. }) | RuleSpec::Ftrl(Ftrl { lr, .. }) => (lr, 2),
        RuleSpec::Adam(Adam { lr, amsgrad, .. }) | RuleSpec::AdamW(AdamW { lr, amsgrad, .. }) => {
            (lr, 2 + usize::from(amsgrad))
        }
        RuleSpec::Add | RuleSpec::Mean | RuleSpec::Set | RuleSpec::Custom(_) => return None,
    })
}

pub(super) fn step(spec: &RuleSpec, holder: &mut Holder, step: &Step<'_>) {
    match real_dtype(holder.spec().dtype) {
        DType::F64 => Stepper::<f64> { holder, step, lane: PhantomData }.run(spec),
        _ => Stepper::<f32> { holder, step, lane: PhantomData }.run(spec),
    }
}

struct Stepper<'a, F> {
    holder: &'a mut Holder,
    step: &'a Step<'a>,
    lane: PhantomData<F>,
}

impl<F: Lane + Float> Stepper<'_, F> {
    fn run(self, spec: &RuleSpec) {
        match *spec {
            RuleSpec::Sgd(settings) => self.sgd(settings),
            RuleSpec::Adagrad(settings) => self.adagrad(settings),
            RuleSpec::RmsProp(settings) => self.rms_prop(settings),
            RuleSpec::Adadelta(settings) => self.adadelta(settings),
            RuleSpec::Adam(settings) => self.adam(settings, 0.0),
            RuleSpec::AdamW(AdamW { lr, betas, eps, amsgrad, weight_decay }) => {
                self.adam(Adam { lr, betas, eps, amsgrad, weight_decay: 0.0 }, weight_decay);
            }
            RuleSpec::Ftrl(settings) => self.ftrl(settings),
            RuleSpec::Add | RuleSpec::Mean | RuleSpec::Set | RuleSpec::Custom(_) => {}
        }
    }

    fn sgd(self, it: Sgd) {
        let [rate, momentum] = narrow::<F, _>([self.step.learning_rate, it.momentum]);
        if it.momentum == 0.0 {
            return self.each(it.weight_decay, move |value, gradient, []| value - rate * gradient);
        }
        self.each(it.weight_decay, move |value, gradient, [velocity]| {
            *velocity = momentum * *velocity + gradient;
            value - rate * if it.nesterov { gradient + momentum * *velocity } else { *velocity }
        });
    }

    fn adagrad(self, it: Adagrad) {
        let rate = self.step.learning_rate / (1.0 + (self.step.number - 1) as f64 * it.lr_decay);
        let [rate, initial, eps] = narrow::<F, _>([rate, it.initial_accumulator_value, it.eps]);
        self.each(it.weight_decay, move |value, gradient, [squares]| {
            *squares = *squares + gradient * gradient;
            value - rate * gradient / ((*squares + initial).sqrt() + eps)
        });
    }

    fn rms_prop(self, it: RmsProp) {
        let [rate, fresh, eps, momentum] =
            narrow::<F, _>([self.step.learning_rate, 1.0 - it.alpha, it.eps, it.momentum]);
        let formula = move |value,
                            gradient: F,
                            square: &mut F,
                            mean: Option<&mut F>,
                            velocity: Option<&mut F>| {
            let square = blend(square, gradient * gradient, fresh);
            let mean = mean.map_or(F::zero(), |mean| blend(mean, gradient, fresh));
            // Rounding can take the variance of a steady gradient below zero.
            let step = gradient / ((square - mean * mean).max(F::zero()).sqrt() + eps);
            value
                - rate
                    * velocity.map_or(step, |velocity| {
                        *velocity = momentum * *velocity + step;
                        *velocity
                    })
        };
        let decay = it.weight_decay;
        match (it.centered, it.momentum > 0.0) {
            (false, false) => self.each(decay, move |w, g, [s]| formula(w, g, s, None, None)),
            (true, false) => self.each(decay, move |w, g, [s, m]| formula(w, g, s, Some(m), None)),
            (false, true) => self.each(decay, move |w, g, [s, v]| formula(w, g, s, None, Some(v))),
            (true, true) => {
                self.each(decay, move |w, g, [s, m, v]| formula(w, g, s, Some(m), Some(v)))
            }
        }
    }

    fn adadelta(self, it: Adadelta) {
        let [rate, fresh, eps] = narrow::<F, _>([self.step.learning_rate, 1.0 - it.rho, it.eps]);
        self.each(it.weight_decay, move |value, gradient, [square, step_square]| {
            let square = blend(square, gradient * gradient, fresh);
            let step = (*step_square + eps).sqrt() / (square + eps).sqrt() * gradient;
            blend(step_square, step * step, fresh);
            value - rate * step
        });
    }

    fn adam(self, it: Adam, decoupled_decay: f64) {
        let (rate, number) = (self.step.learning_rate, self.step.number as f64);
        let [mean_bias, square_bias] = it.betas.map(|beta| 1.0 - beta.powf(number));
        let [fresh_mean, fresh_square] = narrow::<F, _>(it.betas.map(|beta| 1.0 - beta));
        let [kept, rate, unbias, eps] = narrow::<F, _>([
            1.0 - rate * decoupled_decay,
            rate / mean_bias,
            square_bias.sqrt().recip(),
            it.eps,
        ]);
        let formula =
            move |value: F, gradient: F, mean: &mut F, square: &mut F, most: Option<&mut F>| {
                let square = blend(square, gradient * gradient, fresh_square);
                let square = most.map_or(square, |most| {
                    *most = most.greatest(square);
                    *most
                });
                value * kept
                    - rate * blend(mean, gradient, fresh_mean) / (square.sqrt() * unbias + eps)
            };
        match it.amsgrad {
            false => self.each(it.weight_decay, move |w, g, [m, s]| formula(w, g, m, s, None)),
            true => self
                .each(it.weight_decay, move |w, g, [m, s, most]| formula(w, g, m, s, Some(most))),
        }
    }

    fn ftrl(self, it: Ftrl) {
        let [per_rate, beta, l1, l2] =
            narrow::<F, _>([self.step.learning_rate.recip(), it.beta, it.l1, it.l2]);
        self.each(0.0, move |value, gradient, [z, n]| {
            let squares = *n + gradient * gradient;
            (*z, *n) = (*z + gradient - (squares.sqrt() - n.sqrt()) * per_rate * value, squares);
            let shrunk = (l1.copysign(*z) - *z) / ((beta + squares.sqrt()) * per_rate + l2);
            if z.abs() <= l1 { F::zero() } else { shrunk }
        });
    }

    /// Gives `formula` each value, its mean gradient with weight decay, and its state.
    fn each<const N: usize>(
        self,
        weight_decay: f64,
        formula: impl Fn(F, F, &mut [F; N]) -> F + Copy + Sync,
    ) {
        let [share, decay] = narrow::<F, _>([1.0 / self.step.update_count as f64, weight_decay]);
        let formula = move |value: F, sum: F, state: &mut [F; N]| {
            let decay = if weight_decay == 0.0 { F::zero() } else { decay * value };
            formula(value, sum * share + decay, state)
        };
        self.step.for_each(self.holder, |Stretch { dtype, bytes, state, .. }, sums| {
            let (sums, mut state) =
                (Values { dtype: real_dtype(sums.dtype), ..sums }, state.into_iter());
            let mut state: [&mut [F]; N] =
                array::from_fn(|_| cast_mut(state.next().unwrap_or_default()));
            number::edit(real_dtype(dtype), bytes, |chunk, values| {
                number::read(sums.slice(chunk.clone()), |at, sums| {
                    let state = state.each_mut().map(|state| &mut state[chunk.start + at.start..]);
                    step_slices(&mut values[at], sums, state, formula);
                });
            });
        });
    }
}

#[multiversion(targets = "simd")]
fn step_slices<F: Copy, const N: usize, G: Fn(F, F, &mut [F; N]) -> F>(
    values: &mut [F],
    sums: &[F],
    state: [&mut [F]; N],
    formula: G,
) {
    let mut rest = (values, sums, state);
    // A compiler's own vector loop is too wide for a short row, and leaves it to scalar code.
    step_chunks::<F, N, 16>(&mut rest, &formula);
    step_chunks::<F, N, 4>(&mut rest, &formula);
    step_chunks::<F, N, 1>(&mut rest, &formula);
}

/// Takes as many whole chunks as there are off the front.
#[inline(always)]
fn step_chunks<F: Copy, const N: usize, const WIDTH: usize>(
    (values, sums, state): &mut (&mut [F], &[F], [&mut [F]; N]),
    formula: &impl Fn(F, F, &mut [F; N]) -> F,
) {
    #[inline(always)]
    fn front<'a, F, const WIDTH: usize>(all: &mut &'a mut [F]) -> &'a mut [F; WIDTH] {
        let (front, rest) =
            std::mem::take(all).split_first_chunk_mut().expect("they are equally long");
        *all = rest;
        front
    }
    while let Some((&chunk, rest)) = sums.split_first_chunk::<WIDTH>() {
        let (values, places) = (front::<F, WIDTH>(values), state.each_mut().map(front::<F, WIDTH>));
        let (mut new, mut state): (_, [[F; WIDTH]; N]) =
            (*values, array::from_fn(|which| *places[which]));
        for at in 0..WIDTH {
            let mut own = array::from_fn(|which| state[which][at]);
            new[at] = formula(new[at], chunk[at], &mut own);
            // Without link-time optimisation a `zip` is not inlined, and this is no vector code.
            (0..N).for_each(|which| state[which][at] = own[which]);
        }
        (0..N).for_each(|which| *places[which] = state[which]);
        (*values, *sums) = (new, rest);
    }
}

fn narrow<F: Lane, const N: usize>(numbers: [f64; N]) -> [F; N] {
    numbers.map(|number| F::of(number.into()))
}

/// Moves a running mean towards `sample`, and returns it.
#[inline(always)]
fn blend<F: Float>(mean: &mut F, sample: F, weight: F) -> F {
    *mean = *mean + weight * (sample - *mean);
    *mean
}
