//! The memory of a user's array, for use without the GIL.
//!
//! As with NumPy's own functions, a thread that changes an array while another's call reads it
//! gets a mixture of values. They are only copied, so no mixture can do harm.
#![allow(unsafe_code, reason = "NumPy gives its arrays as pointers and strides")]

use std::io::{self, Write};
use std::slice;

use ndwire_frame::ndarray::{ArrayViewD, Axis, ShapeBuilder};
use ndwire_frame::{Complex32, Complex64, DType, Element, Source};
use numpy::npyffi::NPY_ARRAY_WRITEABLE;
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::intern;
use pyo3::prelude::*;
use smallvec::SmallVec;

use super::dtypes;

/// An array in this machine's byte order, with any strides.
pub struct Given {
    /// NumPy neither frees nor resizes an array that has another reference.
    _array: Py<PyUntypedArray>,
    data: *mut u8,
    dtype: DType,
    shape: SmallVec<usize, 4>,
    /// In bytes. `None` if the elements are packed in row-major order.
    strides: Option<SmallVec<isize, 4>>,
    len: usize,
    is_writable: bool,
}

// SAFETY: the memory belongs to `_array`, and to no thread.
unsafe impl Send for Given {}
// SAFETY: as above.
unsafe impl Sync for Given {}

impl Given {
    /// `object`, or a NumPy array of its values.
    pub fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = object.py();
        let convert = |helper, object| super::helpers(py)?.call_method1(helper, (object,));
        let array = match object.cast_exact::<PyUntypedArray>() {
            Ok(array) => array.clone(),
            Err(_) => convert(intern!(py, "as_numpy"), object)?.cast_into()?,
        };
        if let Some(given) = Self::in_place(&array)? {
            return Ok(given);
        }
        let copy = convert(intern!(py, "packed_copy"), array.as_any())?;
        Self::in_place(copy.cast()?)?.ok_or_else(|| crate::errors::invalid("it cannot be packed"))
    }

    /// `None` if its elements are misaligned or in the other byte order.
    pub fn in_place(array: &Bound<'_, PyUntypedArray>) -> PyResult<Option<Self>> {
        let descr = array.dtype();
        let dtype = dtypes::of(&descr)?;
        // SAFETY: it is a live array, and the GIL is held.
        let fields = unsafe { &(*array.as_array_ptr()).fields };
        let strides = (!array.is_c_contiguous()).then(|| SmallVec::from(array.strides()));
        let is_walkable = strides.iter().flatten().all(|it| it % dtype.size() as isize == 0);
        let is_usable =
            is_walkable && array.is_aligned() && descr.is_native_byteorder() != Some(false);
        Ok(is_usable.then(|| Self {
            _array: array.clone().unbind(),
            data: fields.data.cast(),
            dtype,
            shape: SmallVec::from(array.shape()),
            strides,
            len: array.len() * dtype.size(),
            is_writable: fields.flags & NPY_ARRAY_WRITEABLE != 0,
        }))
    }

    pub fn takes_writes(&self) -> bool {
        self.is_writable && self.strides.is_none()
    }

    /// Whether it shares memory with one of `others`, which ascend. It must be packed.
    pub(super) fn overlaps(&self, others: &[&[u8]]) -> bool {
        let start = self.data.addr();
        let next = others.partition_point(|it| it.as_ptr_range().end.addr() <= start);
        self.len > 0 && others.get(next).is_some_and(|it| it.as_ptr().addr() < start + self.len)
    }

    /// Takes at least one of `targets`, and as many as do not overlap, and lends their memory.
    /// They must [take writes](Self::takes_writes).
    pub(super) fn take_apart<'a, T>(
        targets: &mut Vec<(T, &'a mut Self)>,
    ) -> Vec<(T, &'a mut [u8])> {
        targets.sort_by_key(|(_, target)| target.data);
        let mut end = 0;
        let apart = targets.extract_if(.., |(_, target)| {
            let is_apart = target.data.addr() >= end;
            end = if is_apart { target.data.addr() + target.len } else { end };
            is_apart
        });
        let memory = |target: &'a mut Self| match target.len {
            0 => &mut [][..],
            len => {
                assert!(target.takes_writes());
                // SAFETY: a packed array has `len` bytes there, and no other of these has any.
                unsafe { slice::from_raw_parts_mut(target.data, len) }
            }
        };
        apart.map(|(tag, target)| (tag, memory(target))).collect()
    }

    /// `T` has the size of the array's elements, and any bits are a `T`.
    fn strided<T: Element>(&self, strides: &[isize]) -> ArrayViewD<'_, T> {
        let axes = || self.shape.iter().zip(strides);
        let lowest: isize = axes().map(|(&len, &stride)| (len as isize - 1) * stride.min(0)).sum();
        let steps = Vec::from_iter(strides.iter().map(|it| it.unsigned_abs() / size_of::<T>()));
        let shape = self.shape.to_vec().strides(steps);
        // SAFETY: these are the array's own elements, from the lowest address up. They are aligned,
        // and there are some, since NumPy counts an empty array as packed.
        let mut view =
            unsafe { ArrayViewD::from_shape_ptr(shape, self.data.offset(lowest).cast()) };
        let reversed = strides.iter().enumerate().filter(|(_, stride)| **stride < 0);
        reversed.for_each(|(axis, _)| view.invert_axis(Axis(axis)));
        view
    }
}

impl Source for Given {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn write_elements(&self, out: &mut dyn Write) -> io::Result<()> {
        match (&self.strides, self.dtype) {
            (None, _) => out.write_all(self.packed().unwrap_or_default()),
            // Only the size and the alignment matter, and NumPy's bool may hold any byte.
            (Some(strides), dtype) => match dtype.size() {
                1 => self.strided::<u8>(strides).write_elements(out),
                2 => self.strided::<u16>(strides).write_elements(out),
                4 => self.strided::<u32>(strides).write_elements(out),
                8 if dtype == DType::Complex64 => {
                    self.strided::<Complex32>(strides).write_elements(out)
                }
                8 => self.strided::<u64>(strides).write_elements(out),
                _ => self.strided::<Complex64>(strides).write_elements(out),
            },
        }
    }

    fn packed(&self) -> Option<&[u8]> {
        match self.len {
            0 => Some(&[]),
            // SAFETY: a packed array has `len` bytes there.
            len => self.strides.is_none().then(|| unsafe { slice::from_raw_parts(self.data, len) }),
        }
    }
}
