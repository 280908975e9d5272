//! A follower's version, whose arrays are copied when they are first used.
//!
//! The follower makes later versions from this one's memory, and PyTorch can write to any array.

use std::sync::Arc;

use ndwire_params::{Tensor, Version};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::adapter::Adapter;
use crate::arrays::{Contents, Memory, helpers};
use crate::errors::OrRaise;

pub struct FollowedVersion {
    /// It is locked only with the GIL held, and never while Python code runs.
    version: Mutex<Version>,
    /// By name: None, or the array once it has been used.
    arrays: Py<PyDict>,
    /// That of the model handle that made the follower.
    pub adapter: Arc<Adapter>,
}

impl FollowedVersion {
    pub fn new(py: Python<'_>, version: Version, adapter: Arc<Adapter>) -> Self {
        Self { version: Mutex::new(version), arrays: PyDict::new(py).unbind(), adapter }
    }

    /// Its tensors without a copy, for code that only reads them.
    pub fn share(&self) -> Version {
        self.version.lock().clone()
    }

    pub fn inspect<R>(&self, read: impl FnOnce(&Version) -> R) -> R {
        read(&self.version.lock())
    }

    /// A dict with the names of its arrays as keys.
    pub fn get_names<'py>(&self, py: Python<'py>) -> PyResult<&Bound<'py, PyDict>> {
        let arrays = self.arrays.bind(py);
        if arrays.is_empty() {
            self.share().arrays().try_for_each(|array| arrays.set_item(array.name(), py.None()))?;
        }
        Ok(arrays)
    }

    pub fn get<'py>(&self, name: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (py, arrays) = (name.py(), self.get_names(name.py())?);
        match arrays.get_item(name)? {
            Some(unused) if unused.is_none() => {}
            known => return Ok(known),
        }
        let name: &str = name.extract()?;
        let detached =
            self.version.lock().detach(name).map(|(it, values, ids)| (it.clone(), values, ids));
        let (tensor, values, ids) = detached.or_raise()?;
        let view = |it: Tensor| Memory::single(&Bound::new(py, Memory(Contents::Tensor(it)))?);
        let array = match ids {
            Some(ids) => helpers(py)?.call_method1("Rows", (view(ids)?, view(values)?))?,
            None => view(values)?,
        };
        tensor.names().try_for_each(|name| arrays.set_item(name, &array))?;
        Ok(Some(array))
    }

    /// Its only tensor.
    pub fn get_single<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let name = self.share().single().or_raise()?.name().into_pyobject(py)?;
        self.get(&name).map(|array| array.expect("the name is one of its own"))
    }

    pub fn get_all<'py>(&self, py: Python<'py>) -> PyResult<&Bound<'py, PyDict>> {
        let arrays = self.get_names(py)?;
        arrays.keys().iter().try_for_each(|name| self.get(&name).map(drop))?;
        Ok(arrays)
    }
}
