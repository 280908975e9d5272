//! The native part of the `ndwire` Python package. Its stubs, `ndwire/_ndwire.pyi`, document it.

mod adapter;
mod aio;
mod arrays;
mod errors;
mod handle;
mod json;
mod key;
mod message;
mod options;
mod params;
mod stream;
mod version;

use std::borrow::Cow;
use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `ndwire` command. `launcher` starts another copy of it.
#[pyfunction]
fn run_command(py: Python<'_>, args: Vec<OsString>, launcher: Vec<OsString>) -> u8 {
    py.detach(|| ndwire::run(args, launcher))
}

#[pyfunction]
fn stats(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    json::to_python(py, &py.detach(ndwire_transport::StreamStats::of_process))
}

#[pyfunction]
fn strip_compile_prefix(name: &str) -> Cow<'_, str> {
    ndwire_params::strip_compile_prefix(name)
}

#[pymodule(gil_used = true)]
fn _ndwire(module: &Bound<'_, PyModule>) -> PyResult<()> {
    ndwire::start_log().map_err(errors::invalid)?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<key::Key>()?;
    module.add_class::<message::Message>()?;
    module.add_class::<stream::Publisher>()?;
    module.add_class::<stream::Loan>()?;
    module.add_class::<stream::Subscriber>()?;
    module.add_class::<params::Node>()?;
    module.add_class::<params::Client>()?;
    module.add_class::<params::Model>()?;
    module.add_class::<params::Follower>()?;
    module.add_class::<handle::Cancellation>()?;
    module.add_function(wrap_pyfunction!(params::connect, module)?)?;
    module.add_function(wrap_pyfunction!(handle::close_all, module)?)?;
    module.add_function(wrap_pyfunction!(stats, module)?)?;
    module.add_function(wrap_pyfunction!(strip_compile_prefix, module)?)?;
    module.add_function(wrap_pyfunction!(run_command, module)?)
}
