//! `Key`.

use std::path::PathBuf;

use ndwire_transport as transport;
use pyo3::prelude::*;

use crate::errors::{OrRaise, invalid};

#[pyclass(frozen, eq, module = "ndwire")]
#[derive(PartialEq)]
pub struct Key(pub transport::Key);

#[pymethods]
impl Key {
    #[staticmethod]
    fn generate() -> PyResult<Self> {
        transport::Key::generate().map(Self).or_raise()
    }

    #[staticmethod]
    pub fn read(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        py.detach(|| transport::Key::read(path)).map(Self).or_raise()
    }

    #[staticmethod]
    fn from_bytes(data: &[u8]) -> PyResult<Self> {
        let wrong = |_| invalid(format!("a key is 32 random bytes, not {}", data.len()));
        Ok(Self(transport::Key::from_bytes(data.try_into().map_err(wrong)?)))
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.0.write_new(path)).or_raise()
    }
}
