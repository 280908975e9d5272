//! Arrays on their way into a frame, whatever their strides.

use std::io::{self, Write};

use bytemuck::cast_slice;
use ndarray::{ArrayBase, Data, Dimension};

use crate::{DType, Element, gather};

/// Anything that can be encoded as an array. Every `ndarray` array and view is one.
pub trait Source {
    /// The element type.
    fn dtype(&self) -> DType;

    /// The length of each axis.
    fn shape(&self) -> &[usize];

    /// Writes every element, little-endian and in row-major order.
    fn write_elements(&self, out: &mut dyn Write) -> io::Result<()>;

    /// Those bytes, if they already lie that way in memory.
    fn packed(&self) -> Option<&[u8]> {
        None
    }
}

impl<T: Element, S: Data<Elem = T>, D: Dimension> Source for ArrayBase<S, D> {
    fn dtype(&self) -> DType {
        T::DTYPE
    }

    fn shape(&self) -> &[usize] {
        ArrayBase::shape(self)
    }

    fn write_elements(&self, out: &mut dyn Write) -> io::Result<()> {
        match self.packed() {
            Some(packed) => out.write_all(packed),
            None => gather::write(self.view().into_dyn(), out),
        }
    }

    fn packed(&self) -> Option<&[u8]> {
        self.as_slice().map(cast_slice)
    }
}
