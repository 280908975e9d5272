//! How much a frame may hold.

use crate::{ArrayError, DType};

/// The most axes that an array may have, unless [`Limits`] say otherwise.
pub const MAX_RANK: usize = 32;
/// The most arrays in one frame, unless [`Limits`] say otherwise.
pub const MAX_ARRAYS: usize = 1 << 20;

/// What the `_with` functions accept. The type of each field is the format's own limit.
///
/// ```
/// use ndwire_frame::ndarray::ArrayD;
/// use ndwire_frame::{Encoder, Frame, Limits, Part};
///
/// let (deep, limits) = (ArrayD::<u8>::ones(vec![1; 40]), Limits { max_rank: 64, ..Limits::DEFAULT });
/// let bytes = Encoder::new_with(&[Part::new("", &deep)], limits)?.to_bytes();
/// assert!(Frame::decode(&bytes).is_err());
/// assert_eq!(Frame::decode_with(&bytes, limits)?.single()?.shape().len(), 40);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The most axes that an array may have.
    pub max_rank: u8,
    /// The most arrays in one frame.
    pub max_arrays: u32,
}

impl Limits {
    /// Those of the functions that take none.
    pub const DEFAULT: Self = Self { max_rank: MAX_RANK as u8, max_arrays: MAX_ARRAYS as u32 };
    /// All that the format can hold.
    pub const WIDEST: Self = Self { max_rank: u8::MAX, max_arrays: u32::MAX };

    /// The number of bytes in a packed array of this type and shape.
    pub fn byte_len(self, dtype: DType, shape: &[usize]) -> Result<usize, ArrayError> {
        if shape.len() > self.max_rank.into() {
            return Err(ArrayError::TooManyAxes { rank: shape.len(), limit: self.max_rank });
        }
        // An empty array needs strides too, so its other axes must not overflow either.
        let span = shape
            .iter()
            .try_fold(dtype.size(), |bytes, &axis| bytes.checked_mul(axis.max(1)))
            .filter(|&bytes| isize::try_from(bytes).is_ok())
            .ok_or_else(|| ArrayError::Overflow { dtype, shape: shape.to_vec() })?;
        Ok(if shape.contains(&0) { 0 } else { span })
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self::DEFAULT
    }
}
