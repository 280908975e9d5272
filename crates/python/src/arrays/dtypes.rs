//! NumPy's element types.

use ndwire_frame::DType;
use numpy::{PyArrayDescr, PyArrayDescrMethods};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

pub fn descr(py: Python<'_>, dtype: DType) -> PyResult<&Bound<'_, PyArrayDescr>> {
    static BY_CODE: [PyOnceLock<Py<PyArrayDescr>>; DType::ALL.len() + 1] =
        [const { PyOnceLock::new() }; _];
    let look_up = || {
        let descr = super::helpers(py)?.call_method1("as_dtype", (dtype.numpy_name(),))?;
        PyResult::Ok(descr.cast_into()?.unbind())
    };
    Ok(BY_CODE[usize::from(dtype.code())].get_or_try_init(py, look_up)?.bind(py))
}

/// The type, in either byte order.
pub fn of(descr: &Bound<'_, PyArrayDescr>) -> PyResult<DType> {
    use DType::*;
    Ok(match (descr.kind(), descr.itemsize()) {
        (b'b', 1) => Bool,
        (b'i', 1) => I8,
        (b'i', 2) => I16,
        (b'i', 4) => I32,
        (b'i', 8) => I64,
        (b'u', 1) => U8,
        (b'u', 2) => U16,
        (b'u', 4) => U32,
        (b'u', 8) => U64,
        (b'f', 2) => F16,
        (b'f', 4) => F32,
        (b'f', 8) => F64,
        (b'c', 8) => Complex64,
        (b'c', 16) => Complex128,
        (_, 2) if descr.typeobj().name()? == BF16.numpy_name() => BF16,
        _ => find_opaque(descr)?.ok_or_else(|| {
            let cause = "ndwire carries arrays of bool, integers, floats and complex numbers";
            PyTypeError::new_err(format!("{cause}, not of {descr}"))
        })?,
    })
}

fn find_opaque(given: &Bound<'_, PyArrayDescr>) -> PyResult<Option<DType>> {
    for &dtype in DType::ALL.iter().filter(|dtype| dtype.is_opaque() && given.itemsize() == 1) {
        if descr(given.py(), dtype)?.is_equiv_to(given) {
            return Ok(Some(dtype));
        }
    }
    Ok(None)
}

/// An argument that names a type: NumPy's or PyTorch's.
pub struct Dtype(pub DType);

impl FromPyObject<'_, '_> for Dtype {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let py = object.py();
        let descr = super::helpers(py)?.call_method1(intern!(py, "as_dtype"), (object,))?;
        of(descr.cast()?).map(Self)
    }
}
