//! Initial values.

use std::f32::consts::TAU;

use ndwire_frame::DType;
use serde::{Deserialize, Serialize};

use crate::layout::mix;
use crate::number::{self, Class};
use crate::{Scalar, TensorSpec};

/// No normal value is more deviations than this from its mean.
const FURTHEST: f64 = 7.0;

/// The values that a tensor, or a new row of a table, starts with.
///
/// A random value depends on the seed, the tensor's name and the element's place, and on nothing
/// else. The fans are PyTorch's: the columns in, and the rows times all axes after the second
/// out. A table has its columns for both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "each variant explains its fields")]
#[non_exhaustive]
pub enum Init {
    /// Zeros, which take no memory until they are written.
    #[default]
    Zeros,
    /// The same value everywhere.
    Constant(Scalar),
    /// Uniform between `low` and `high`.
    Uniform { low: f64, high: f64, seed: u64 },
    /// Normal, with standard deviation `std`.
    Normal { mean: f64, std: f64, seed: u64 },
    /// Uniform with variance 2 / (fan in + fan out).
    XavierUniform { seed: u64 },
    /// Normal with that variance.
    XavierNormal { seed: u64 },
    /// Uniform with variance 2 / fan in.
    KaimingUniform { seed: u64 },
    /// Normal with that variance.
    KaimingNormal { seed: u64 },
}

impl Init {
    /// The seed for a model whose creator gives none, so that two models differ.
    pub fn derive_seed(model_name: &str) -> u64 {
        // JSON readers that have only doubles keep 53 bits.
        super::hash_of_name(model_name) >> (u64::BITS - f64::MANTISSA_DIGITS)
    }

    pub(crate) fn check(&self, dtype: DType) -> Result<(), String> {
        match *self {
            Self::Zeros => Ok(()),
            Self::Constant(value) => value.check(dtype),
            _ if Class::of(dtype) != Class::Float => {
                Err(format!("random initial values need real floats, not {dtype}"))
            }
            Self::Uniform { low, high, .. } if !(low <= high && (high - low).is_finite()) => {
                Err(format!("uniform values cannot lie between {low} and {high}"))
            }
            Self::Normal { mean, std, .. } if !(std >= 0.0 && (mean + std).is_finite()) => {
                Err(format!("normal values cannot have mean {mean} and deviation {std}"))
            }
            Self::Uniform { low, high, .. } => Scalar::from(low.abs().max(high.abs())).check(dtype),
            Self::Normal { mean, std, .. } => {
                Scalar::from(mean.abs() + FURTHEST * std).check(dtype)
            }
            _ => Ok(()),
        }
    }

    /// Returns a function that writes the values of a row from a column on.
    pub(crate) fn writer(
        self,
        tensor: &TensorSpec,
    ) -> impl Fn(u64, usize, &mut [u8]) + Sync + use<> {
        let name = super::hash_of_name(&tensor.name);
        let (init, dtype) = (self.without_fans(tensor), tensor.dtype);
        move |row, first_column, bytes| {
            let key = |seed| mix(mix(mix(seed) ^ name) ^ row);
            let bits = |key: u64, column| mix(key ^ mix((first_column + column) as u64));
            match init {
                Self::Constant(value) => number::fill(dtype, bytes, value),
                Self::Uniform { low, high, seed } => {
                    let key = key(seed);
                    number::generate(dtype, bytes, |column| {
                        low + (high - low)
                            * ((bits(key, column) >> 11) as f64 / (1u64 << 53) as f64)
                    });
                }
                Self::Normal { mean, std, seed } => {
                    let key = key(seed);
                    number::generate(dtype, bytes, |column| mean + std * normal(bits(key, column)));
                }
                _ => bytes.fill(0),
            }
        }
    }

    fn without_fans(self, tensor: &TensorSpec) -> Self {
        let fan_in = tensor.columns().max(1);
        let kernel: usize = tensor.shape.iter().skip(2).product();
        let fan_out = if tensor.is_table() { fan_in } else { tensor.rows() * kernel };
        let [xavier, kaiming] = [fan_in + fan_out, fan_in].map(|fan| (2.0 / fan as f64).sqrt());
        let uniform = |std: f64, seed| {
            let high = std * 3f64.sqrt();
            Self::Uniform { low: -high, high, seed }
        };
        match self {
            Self::XavierUniform { seed } => uniform(xavier, seed),
            Self::KaimingUniform { seed } => uniform(kaiming, seed),
            Self::XavierNormal { seed } => Self::Normal { mean: 0.0, std: xavier, seed },
            Self::KaimingNormal { seed } => Self::Normal { mean: 0.0, std: kaiming, seed },
            other => other,
        }
    }
}

/// Box and Muller's transform of the two halves of `bits`.
fn normal(bits: u64) -> f64 {
    let [radius, angle] = [bits >> 32, bits].map(|half| (half as u32 as f32 + 0.5) / 2f32.powi(32));
    f64::from((-2.0 * radius.ln()).sqrt() * (TAU * angle).cos())
}
