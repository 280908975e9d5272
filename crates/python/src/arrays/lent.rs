//! NumPy arrays that view ndwire's memory, and keep it for as long as they live.
#![allow(unsafe_code, reason = "NumPy takes foreign memory as a pointer")]

use std::ffi::c_int;
use std::ptr;

use ndwire_frame::{Address, Array, DType, Frame};
use ndwire_params::{Tensor, Version};
use ndwire_transport::Message;
use numpy::npyffi::{self, NpyTypes};
use numpy::{PY_ARRAY_API, PyArrayDescrMethods};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use smallvec::SmallVec;

use crate::errors::{OrRaise, invalid};

/// Bytes that never move. Code that ignores NumPy's read-only flag may write to them, so they must
/// be writable, and private to this owner.
pub enum Contents {
    Message(Message),
    Version(Version),
    Tensor(Tensor),
}

impl Contents {
    pub fn arrays(&self) -> PyResult<SmallVec<Array<'_>, 1>> {
        Ok(match self {
            Self::Message(message) => Frame::decode(message).or_raise()?.arrays().collect(),
            Self::Version(version) => version.arrays().collect(),
            Self::Tensor(tensor) => [tensor.array("")].into(),
        })
    }
}

/// The `base` of read-only arrays.
#[pyclass(frozen, module = "ndwire._ndwire")]
pub struct Memory(pub Contents);

impl Memory {
    /// Its only array.
    pub fn single<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        match &this.get().0.arrays()?[..] {
            [only] => Self::addressed(this, only),
            all => Err(invalid(format!("it has {} arrays, not one; pick by name", all.len()))),
        }
    }

    pub fn by_name<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyDict>> {
        let arrays = PyDict::new(this.py());
        for array in this.get().0.arrays()? {
            arrays.set_item(array.name(), Self::addressed(this, &array)?)?;
        }
        Ok(arrays)
    }

    /// The bytes that `pick` finds in it, as an array.
    pub fn bytes<'py>(
        this: &Bound<'py, Self>,
        pick: fn(&Contents) -> PyResult<&[u8]>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let bytes = pick(&this.get().0)?;
        // SAFETY: they are in `this` or static, as `pick` has nothing else to borrow from.
        unsafe { view(this.as_any(), DType::U8, &[bytes.len()], bytes.as_ptr(), 0) }
    }

    /// `array` must be one of its own.
    fn addressed<'py>(this: &Bound<'py, Self>, array: &Array<'_>) -> PyResult<Bound<'py, PyAny>> {
        let (py, owner) = (this.py(), this.as_any());
        // The shape lies in the frame, which another thread can write through `Message.buffer`.
        let shape = SmallVec::<usize, 8>::from(array.shape());
        if array.dtype().byte_len(&shape) != Ok(array.bytes().len()) {
            return Err(invalid("the message's header was overwritten while it was being read"));
        }
        // SAFETY: the callers above take `array` from `this`, and the shape fits its bytes.
        let values = unsafe { view(owner, array.dtype(), &shape, array.bytes().as_ptr(), 0) }?;
        match array.address() {
            Address::Whole => Ok(values),
            Address::Rows(ids) => {
                // SAFETY: the ids lie beside the values.
                let ids = unsafe { view(owner, DType::U64, &[ids.len()], ids.as_ptr().cast(), 0) }?;
                super::helpers(py)?.call_method1("Rows", (ids, values))
            }
            Address::Along { axes, index } => {
                let axes = pyo3::types::PyTuple::new(py, Vec::from_iter(axes.iter()))?;
                super::helpers(py)?.call_method1("Along", (axes, index, values))
            }
        }
    }
}

/// A packed array with NumPy's `flags`.
///
/// # Safety
/// `data` must have room for the shape, and stay valid for as long as `owner` lives.
pub(super) unsafe fn view<'py>(
    owner: &Bound<'py, PyAny>,
    dtype: DType,
    shape: &[usize],
    data: *const u8,
    flags: c_int,
) -> PyResult<Bound<'py, PyAny>> {
    let py = owner.py();
    let descr = super::descr(py, dtype)?.clone().into_dtype_ptr();
    // SAFETY: NumPy copies the shape, whose axes are below `isize::MAX`, and takes over the
    // references to `descr` and the owner even when it fails.
    unsafe {
        let class = npyffi::get_type_object(py, NpyTypes::PyArray_Type);
        let (rank, axes) = (shape.len() as c_int, shape.as_ptr().cast_mut().cast());
        let (data, none) = (data.cast_mut().cast(), ptr::null_mut());
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            class,
            descr,
            rank,
            axes,
            none,
            data,
            flags,
            ptr::null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        match PY_ARRAY_API.PyArray_SetBaseObject(
            py,
            array.as_ptr().cast(),
            owner.clone().into_ptr(),
        ) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}
