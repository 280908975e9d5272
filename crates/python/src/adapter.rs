//! The way to `ndwire/_training.py`, for programs that have imported PyTorch.

use std::sync::Arc;

use ndwire_params::ModelSpec;
use numpy::PyUntypedArray;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use crate::arrays::Values;
use crate::json;

/// A model handle's `PushAdapter`, which its followers' versions share.
pub struct Adapter {
    spec: Arc<ModelSpec>,
    /// Whether the handle comes from a `create` or a `load` that named no rule.
    is_rule_implicit: bool,
    /// It is made when it is first needed.
    object: PyOnceLock<Py<PyAny>>,
}

/// The arguments of a push.
pub struct Push<'a, 'py> {
    pub update: &'a Bound<'py, PyAny>,
    pub tensor: Option<PyBackedStr>,
    pub buffers: Option<Bound<'py, PyAny>>,
    pub out: Option<&'a Bound<'py, PyAny>>,
}

impl Adapter {
    pub fn new(spec: Arc<ModelSpec>, is_rule_implicit: bool) -> Self {
        Self { spec, is_rule_implicit, object: PyOnceLock::new() }
    }

    /// Notes a module that the model was made from or written into.
    pub fn track_module(&self, value: &Bound<'_, PyAny>) -> PyResult<()> {
        match self.get_for(value)? {
            Some(adapter) => {
                adapter.call_method1(intern!(value.py(), "track_module"), (value,)).map(drop)
            }
            None => Ok(()),
        }
    }

    /// Returns the update and the buffers.
    pub fn prepare_push(&self, push: Push<'_, '_>) -> PyResult<(Values, Values)> {
        let Push { update, tensor, buffers, out } = push;
        let (update, buffers) = match self.get_for(buffers.as_ref().unwrap_or(update))? {
            Some(adapter) => {
                let arguments = (update, tensor.as_deref(), buffers, out);
                adapter.call_method1(intern!(update.py(), "prepare_push"), arguments)?.extract()?
            }
            None => (update.clone(), buffers),
        };
        let buffers = buffers.map(|buffers| Values::new(&buffers, None)).transpose()?;
        Ok((Values::new_update(&update, tensor)?, buffers.unwrap_or_default()))
    }

    /// `None` if `value` can have nothing to do with PyTorch.
    fn get_for<'py>(&self, value: &Bound<'py, PyAny>) -> PyResult<Option<&Bound<'py, PyAny>>> {
        static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
        let py = value.py();
        if value.is_exact_instance_of::<PyUntypedArray>()
            || !MODULES.import(py, "sys", "modules")?.contains(intern!(py, "torch"))?
        {
            return Ok(None);
        }
        let make = || {
            let class = py.import("ndwire._training")?.getattr("PushAdapter")?;
            class
                .call1((json::to_python(py, &*self.spec)?, self.is_rule_implicit))
                .map(Bound::unbind)
        };
        Ok(Some(self.object.get_or_try_init(py, make)?.bind(py)))
    }
}
