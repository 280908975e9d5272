//! The demo's model: a small neural network that learns to tell two spirals apart.

use anyhow::Result;
use ndwire_frame::Part;
use ndwire_frame::ndarray::{Array2, Axis};
use ndwire_params::Version;

const POINTS_PER_SHARD: usize = 96;
const HIDDEN: usize = 48;
const LEARNING_RATE: f32 = 0.1;
/// Updates are multiples of this and below 1, so their sum in `f32` is exact in any order.
const QUANTUM: f32 = 1.0 / (1 << 19) as f32;
/// The most updates whose sum is exact.
pub const MAX_WORKERS: u32 = 32;
const NAMES: [&str; 4] = ["hidden.weight", "hidden.bias", "output.weight", "output.bias"];

/// One worker's points and their classes.
pub struct Shard {
    points: Array2<f32>,
    classes: Array2<f32>,
}

impl Shard {
    pub fn new(worker: u32) -> Self {
        let mut rng = fastrand::Rng::with_seed(u64::from(worker) + 1);
        let classes = Array2::from_shape_fn((POINTS_PER_SHARD, 1), |(row, _)| (row % 2) as f32);
        let mut points = Array2::zeros((POINTS_PER_SHARD, 2));
        for (mut point, class) in points.outer_iter_mut().zip(&classes) {
            let radius = 0.2 + 1.8 * rng.f32();
            let (sin, cos) = (2.5 * radius + std::f32::consts::PI * class).sin_cos();
            (point[0], point[1]) = (radius * cos, radius * sin);
        }
        Self { points, classes }
    }
}

/// Weights, or an update to them.
#[derive(Clone, PartialEq)]
pub struct Weights([Array2<f32>; 4]);

impl Weights {
    pub fn initial() -> Self {
        let mut rng = fastrand::Rng::with_seed(0);
        let shapes = [((2, HIDDEN), 4.0), ((1, HIDDEN), 4.0), ((HIDDEN, 1), 0.1), ((1, 1), 0.0)];
        Self(shapes.map(|(shape, spread)| {
            Array2::from_shape_simple_fn(shape, || spread * (rng.f32() - 0.5))
        }))
    }

    pub fn of(version: &Version) -> Result<Self> {
        let read = |name| -> Result<_> {
            Ok(version.get(name)?.view()?.into_dimensionality()?.to_owned())
        };
        Ok(Self([read(NAMES[0])?, read(NAMES[1])?, read(NAMES[2])?, read(NAMES[3])?]))
    }

    pub fn parts(&self) -> [Part<'_>; 4] {
        std::array::from_fn(|index| Part::new(NAMES[index], &self.0[index]))
    }

    pub fn byte_len(&self) -> usize {
        self.0.iter().map(|tensor| tensor.len() * size_of::<f32>()).sum()
    }

    #[must_use]
    pub fn plus(mut self, other: &Self) -> Self {
        self.0.iter_mut().zip(&other.0).for_each(|(sum, term)| *sum += term);
        self
    }

    /// The mean cross-entropy.
    pub fn loss(&self, shard: &Shard) -> f32 {
        let misses = self.forward(shard).1 - &shard.classes;
        misses.mapv(|miss| -(1.0 - miss.abs()).max(f32::MIN_POSITIVE).ln()).sum()
            / POINTS_PER_SHARD as f32
    }

    /// One worker's share of a step of gradient descent.
    pub fn update(&self, shard: &Shard, workers: u32) -> Self {
        let (hidden, chances) = self.forward(shard);
        let output_error = (chances - &shard.classes) / POINTS_PER_SHARD as f32;
        let hidden_error =
            output_error.dot(&self.0[2].t()) * hidden.mapv(|value| 1.0 - value * value);
        let total = |error: &Array2<f32>| error.sum_axis(Axis(0)).insert_axis(Axis(0));
        let gradients = [
            shard.points.t().dot(&hidden_error),
            total(&hidden_error),
            hidden.t().dot(&output_error),
            total(&output_error),
        ];
        let step = |gradient: f32| (-LEARNING_RATE * gradient / workers as f32).clamp(-1.0, 1.0);
        Self(gradients.map(|tensor| tensor.mapv(|it| (step(it) / QUANTUM).round() * QUANTUM)))
    }

    /// The hidden layer, and the chance of class 1.
    fn forward(&self, shard: &Shard) -> (Array2<f32>, Array2<f32>) {
        let [hidden_weight, hidden_bias, output_weight, output_bias] = &self.0;
        let hidden = (shard.points.dot(hidden_weight) + hidden_bias).mapv(f32::tanh);
        let chances =
            (hidden.dot(output_weight) + output_bias).mapv(|it| 1.0 / (1.0 + (-it).exp()));
        (hidden, chances)
    }
}
