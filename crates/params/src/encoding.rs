//! Smaller updates.

use ndwire_frame::{DType, bf16, f16};
use serde::{Deserialize, Serialize};

use crate::tensor::{cast, cast_mut};
use crate::{Refusal, RefusalKind, Tensor, TensorSpec, Values, number};

/// A bitmap has two bits for each element: whether it is sent, and whether it is negative.
const PER_BYTE: usize = 4;

/// How a client sends its pushes to `f32` tensors. Other types always travel as they are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Encoding {
    /// As they are.
    #[default]
    Exact,
    /// Rounded to `bf16`.
    Bf16,
    /// Rounded to `f16`.
    F16,
    /// An element whose magnitude has reached this threshold sends plus or minus the threshold.
    /// The remainder stays with the handle, and is added to its next push.
    Threshold(f32),
}

impl Encoding {
    pub(crate) fn check(self) -> Result<(), String> {
        match self {
            Self::Threshold(it) if !(it > 0.0 && it.is_finite()) => {
                Err(format!("a threshold must be finite and above 0, not {it}"))
            }
            _ => Ok(()),
        }
    }

    /// The encoding in which half floats of `dtype` travel unchanged to an `f32` tensor.
    pub(crate) fn for_half_floats(dtype: DType) -> Option<Self> {
        match dtype {
            DType::BF16 => Some(Self::Bf16),
            DType::F16 => Some(Self::F16),
            _ => None,
        }
    }

    /// Refuses finite `f32` values that it would round to infinity.
    pub(crate) fn check_range(
        self,
        values: Values<'_>,
        tensor: &TensorSpec,
    ) -> Result<(), Refusal> {
        let largest = number::find_largest_finite(cast(values.bytes));
        let (name, limit) = match self {
            Self::F16 if f16::from_f32(largest).is_infinite() => ("f16", f16::MAX.to_f32()),
            Self::Bf16 if bf16::from_f32(largest).is_infinite() => ("bf16", bf16::MAX.to_f32()),
            _ => return Ok(()),
        };
        Err(RefusalKind::NotFinite.because(format!(
            "a magnitude of {largest:?} for the tensor {tensor}, which overflows the {name} \
             encoding, whose limit is {limit:?}, to infinity; use a wider encoding or scale the update down"
        )))
    }

    /// Of a threshold's `values`, only the signs travel: as positions or as a bitmap, whichever
    /// is shorter.
    pub(crate) fn encode(self, values: Values<'_>) -> Tensor {
        let count = values.count();
        let dtype = match self {
            Self::Exact => DType::F32,
            Self::Bf16 => DType::BF16,
            Self::F16 => DType::F16,
            Self::Threshold(_) => return encode_signs(cast(values.bytes)),
        };
        let mut encoded = Tensor::zeros(dtype, vec![count]);
        number::copy(dtype, encoded.bytes_mut(), values);
        encoded
    }

    /// Whether `encoded` stands for `count` elements.
    pub(crate) fn fits(self, encoded: Values<'_>, count: usize) -> bool {
        match (self, encoded.dtype) {
            _ if self.check().is_err() => false,
            (Self::Bf16, DType::BF16) | (Self::F16, DType::F16) => encoded.count() == count,
            (Self::Threshold(_), DType::U8) => encoded.count() == count.div_ceil(PER_BYTE),
            (Self::Threshold(_), DType::U32) => {
                cast::<u32>(encoded.bytes).iter().all(|&entry| ((entry >> 1) as usize) < count)
            }
            _ => false,
        }
    }

    /// The `count` elements of what [fits](Self::fits).
    pub(crate) fn decode(self, encoded: Values<'_>, count: usize) -> Tensor {
        let mut decoded = Tensor::zeros(DType::F32, vec![count]);
        let (bytes, Self::Threshold(threshold)) = (decoded.bytes_mut(), self) else {
            number::copy(DType::F32, decoded.bytes_mut(), encoded);
            return decoded;
        };
        let (values, signed) = (cast_mut::<f32>(bytes), [threshold, -threshold]);
        if encoded.dtype == DType::U32 {
            for &entry in cast::<u32>(encoded.bytes) {
                values[(entry >> 1) as usize] = signed[entry as usize & 1];
            }
        } else {
            let by_code = [0.0, signed[0], 0.0, signed[1]];
            for (values, &byte) in values.chunks_mut(PER_BYTE).zip(encoded.bytes) {
                let codes = (0..PER_BYTE).map(|at| usize::from(byte) >> (2 * at) & 3);
                values.iter_mut().zip(codes).for_each(|(value, code)| *value = by_code[code]);
            }
        }
        decoded
    }
}

fn encode_signs(values: &[f32]) -> Tensor {
    let sent = values.iter().filter(|&&value| value != 0.0).count();
    if sent * size_of::<u32>() < values.len().div_ceil(PER_BYTE) && values.len() <= 1 << 31 {
        let sent = values.iter().enumerate().filter(|(_, value)| **value != 0.0);
        let entries = sent.map(|(at, &value)| (at as u32) << 1 | u32::from(value < 0.0));
        return Tensor::from_slice(&Vec::from_iter(entries));
    }
    let code = |value: f32| u8::from(value != 0.0) | u8::from(value < 0.0) << 1;
    let byte = |values: &[f32]| values.iter().rfold(0, |byte, &value| byte << 2 | code(value));
    Tensor::from_slice(&Vec::from_iter(values.chunks(PER_BYTE).map(byte)))
}
