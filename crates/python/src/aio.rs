//! The coroutines of `ndwire/_aio.py`, and iteration that ends at `close`.

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;

use crate::errors::{Class, Failure};
use crate::message::Message;

pub fn call<'py>(
    py: Python<'py>,
    coroutine: &str,
    args: impl PyCallArgs<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    py.import("ndwire._aio")?.call_method1(coroutine, args)
}

/// The result of `__next__`.
pub fn next_or_stop(received: Result<Message, Failure>) -> PyResult<Option<Message>> {
    match received {
        Err(failure) if failure.class == Class::Closed => Ok(None),
        received => Ok(Some(received?)),
    }
}
