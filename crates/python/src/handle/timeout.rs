//! The `timeout` argument.

use std::time::Duration;

use ndwire_transport::Deadline;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyEllipsis;

use crate::errors::invalid;

/// Seconds, or `None` for no limit.
#[derive(Clone, Copy)]
pub enum Timeout {
    /// It was left out, so the handle's holds.
    Usual,
    Given(Duration),
}

impl Timeout {
    pub const ENDLESS: Duration = Duration::MAX;

    pub fn or(self, usual: Duration) -> Duration {
        if let Self::Given(span) = self { span } else { usual }
    }

    /// One that was given bounds the whole call. The handle's must suit messages of any size.
    pub fn deadline(self, usual: Duration) -> Deadline {
        if let Self::Given(span) = self { Deadline::After(span) } else { Deadline::Stalled(usual) }
    }
}

impl FromPyObject<'_, '_> for Timeout {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if object.is_instance_of::<PyEllipsis>() {
            return Ok(Self::Usual);
        }
        let seconds = object.extract::<Option<Seconds>>()?;
        Ok(Self::Given(seconds.map_or(Self::ENDLESS, |seconds| seconds.0)))
    }
}

impl<'py> IntoPyObject<'py> for Timeout {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self {
            Self::Usual => Ok(py.Ellipsis().into_bound(py)),
            Self::Given(span) => span.as_secs_f64().into_bound_py_any(py),
        }
    }
}

/// A span of time, as a number.
pub struct Seconds(pub Duration);

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match object.extract::<f64>()? {
            seconds if seconds >= 0.0 => {
                Ok(Self(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
            }
            other => Err(invalid(format!("a time must be 0 seconds or more, not {other}"))),
        }
    }
}
