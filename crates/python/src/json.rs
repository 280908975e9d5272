//! JSON, by Python's own module.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyDict};
use serde::Serialize;

use crate::errors::invalid;

pub fn loads<'py>(py: Python<'py>, json: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    static LOADS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    LOADS.import(py, "json", "loads")?.call1((PyBytes::new(py, json),))
}

/// NumPy's and PyTorch's numbers count as numbers.
pub fn dumps(object: &Bound<'_, PyAny>) -> PyResult<PyBackedStr> {
    static ENCODE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = object.py();
    let encode = ENCODE.get_or_try_init(py, || {
        let settings = PyDict::new(py);
        settings.set_item("separators", (",", ":"))?;
        settings.set_item("default", py.import("ndwire._arrays")?.getattr("as_json")?)?;
        let encoder = py.import("json")?.call_method("JSONEncoder", (), Some(&settings))?;
        encoder.getattr("encode").map(Bound::unbind)
    })?;
    encode.bind(py).call1((object,))?.extract()
}

/// `value`, as dicts and lists.
pub fn to_python<'py>(py: Python<'py>, value: &impl Serialize) -> PyResult<Bound<'py, PyAny>> {
    loads(py, &serde_json::to_vec(value).map_err(invalid)?)
}
