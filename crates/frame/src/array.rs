//! A packed array of a type known at run time.

use std::fmt;
use std::io::{self, Write};

use bytemuck::checked::{CheckedCastError, try_cast_slice};
use ndarray::ArrayViewD;

use crate::{Address, ArrayError, DType, Element, Limits, Source};

/// A named array whose elements lie packed in row-major order in borrowed bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Array<'a> {
    pub(crate) name: &'a str,
    pub(crate) dtype: DType,
    pub(crate) shape: &'a [usize],
    pub(crate) address: Address<'a>,
    pub(crate) bytes: &'a [u8],
}

impl<'a> Array<'a> {
    /// Describes little-endian `bytes` as an array.
    pub fn new(
        name: &'a str,
        dtype: DType,
        shape: &'a [usize],
        bytes: &'a [u8],
    ) -> Result<Self, ArrayError> {
        Self::new_with(name, dtype, shape, bytes, Limits::DEFAULT)
    }

    /// Like [`new`](Self::new), with other limits.
    pub fn new_with(
        name: &'a str,
        dtype: DType,
        shape: &'a [usize],
        bytes: &'a [u8],
        limits: Limits,
    ) -> Result<Self, ArrayError> {
        let (expected, actual) = (limits.byte_len(dtype, shape)?, bytes.len());
        if expected != actual {
            return Err(ArrayError::WrongLength { dtype, shape: shape.to_vec(), expected, actual });
        }
        Ok(Self { name, dtype, shape, address: Address::Whole, bytes })
    }

    /// The same array, standing for a part of a tensor.
    pub fn at(self, address: Address<'a>) -> Result<Self, ArrayError> {
        address.check(self.shape)?;
        Ok(Self { address, ..self })
    }

    /// The name, which is empty for an array that was sent without one.
    pub fn name(&self) -> &'a str {
        self.name
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// The part of a tensor that the array stands for.
    pub fn address(&self) -> Address<'a> {
        self.address
    }

    /// The elements as bytes.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The elements, in place.
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T], ArrayError> {
        if T::DTYPE != self.dtype {
            return Err(ArrayError::WrongType { held: self.dtype, asked: T::DTYPE });
        }
        if self.bytes.is_empty() {
            return Ok(&[]);
        }
        try_cast_slice(self.bytes).map_err(|error| match error {
            CheckedCastError::InvalidBitPattern => ArrayError::InvalidBool,
            CheckedCastError::PodCastError(_) => ArrayError::Misaligned(self.dtype),
        })
    }

    /// An `ndarray` view of the elements, in place.
    pub fn view<T: Element>(&self) -> Result<ArrayViewD<'a, T>, ArrayError> {
        ArrayViewD::from_shape(self.shape, self.as_slice()?)
            .map_err(|_| ArrayError::Overflow { dtype: self.dtype, shape: self.shape.to_vec() })
    }
}

impl Source for Array<'_> {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        self.shape
    }

    fn write_elements(&self, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(self.bytes)
    }

    fn packed(&self) -> Option<&[u8]> {
        Some(self.bytes)
    }
}

impl fmt::Debug for Array<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Array({:?}: {} {:?} at {:?})", self.name, self.dtype, self.shape, self.address)
    }
}
