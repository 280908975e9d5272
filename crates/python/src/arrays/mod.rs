//! Python's arrays as Rust's, and back, without a copy.

mod dtypes;
mod fillable;
mod given;
mod lent;
mod targets;
mod values;

pub use dtypes::{Dtype, descr};
pub use fillable::Fillable;
pub use given::Given;
pub use lent::{Contents, Memory};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
pub use targets::{Expected, Targets};
pub use values::{Ids, Shape, Values};

/// `ndwire/_arrays.py`, which knows the ways of NumPy and PyTorch.
pub fn helpers(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    Ok(MODULE.get_or_try_init(py, || py.import("ndwire._arrays").map(Bound::unbind))?.bind(py))
}

/// `ndwire/_modules.py`, which knows the state of PyTorch's modules.
pub fn module_helpers(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    Ok(MODULE.get_or_try_init(py, || py.import("ndwire._modules").map(Bound::unbind))?.bind(py))
}
