//! `Node`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use ndwire_params::{self as params, DataOptions, Executor, NodeOptions};
use ndwire_transport::{DEFAULT_TIMEOUT, HostPort, INTERRUPT_INTERVAL};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::client::Servers;
use crate::errors::{Class, Failure, OrRaise, invalid};
use crate::handle::{Handle, Kind, Seconds, Timeout};
use crate::options::Keywords;

#[pyclass(frozen, weakref, module = "ndwire")]
pub struct Node {
    handle: Arc<Handle<params::Node>>,
    #[pyo3(get)]
    address: String,
    #[pyo3(get)]
    http_address: Option<String>,
}

#[pymethods]
impl Node {
    #[new]
    #[pyo3(signature = (address = "127.0.0.1:0", **options))]
    fn new(py: Python<'_>, address: &str, options: Option<Bound<'_, PyDict>>) -> PyResult<Self> {
        let (keywords, mut options) = (Keywords::new(options), NodeOptions::default());
        options.transport = keywords.transport(options.transport)?;
        options.data = data(&keywords)?;
        options.relay_of = keywords.take("relay")?.map(|Servers(list)| list);
        keywords.set("max_models", &mut options.max_models)?;
        keywords.set("max_models_len", &mut options.max_models_len)?;
        keywords.set("max_pending_len", &mut options.max_pending_len)?;
        if let Some(threads) = keywords.take::<u16>("threads")? {
            options.executor = Executor::new(threads.into());
        }
        let http = keywords.take::<String>("http")?.map(|it| it.parse::<HostPort>()).transpose();
        let http = http.or_raise()?.map(|it| py.detach(|| it.resolve(&options.transport)));
        options.http = http.transpose().or_raise()?;
        keywords.finish()?;
        let place: HostPort = address.parse().or_raise()?;
        let start = || params::Node::start(place.resolve(&options.transport)?, &options);
        let handle = Handle::open(py, Kind::Node, DEFAULT_TIMEOUT, start)?;
        let (address, http) = handle.get(py, |node| (node.address(), node.http_address()))?;
        Ok(Self {
            handle,
            address: address.to_string(),
            http_address: http.map(|it| it.to_string()),
        })
    }

    #[getter]
    fn recovered<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        crate::json::to_python(py, &self.handle.get(py, |node| node.recovered().to_vec())?)
    }

    #[pyo3(signature = (timeout = Timeout::Usual))]
    fn wait(&self, py: Python<'_>, timeout: Timeout) -> PyResult<()> {
        let (began_at, span) = (Instant::now(), timeout.or(Timeout::ENDLESS));
        // Other threads get their turn between the looks.
        let look = |node: &mut params::Node| Ok::<_, Failure>(node.is_running());
        while let Ok(true) = self.handle.attempt(py, Timeout::Usual, look)? {
            let left = span.checked_sub(began_at.elapsed());
            let left = left.ok_or_else(|| Class::Timeout.because("the node is still running"))?;
            py.detach(|| std::thread::sleep(left.min(INTERRUPT_INTERVAL)));
            py.check_signals()?;
        }
        self.close(py)
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.handle.close(py, params::Node::stop)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(_exception.py())
    }

    fn __repr__(&self) -> String {
        format!("<ndwire.Node {}>", self.address)
    }
}

fn data(keywords: &Keywords<'_>) -> PyResult<Option<DataOptions>> {
    let checkpoints_only = keywords.take("checkpoints_only")?.map(|Seconds(span)| span);
    let journal_len = keywords.take("journal_len")?;
    let Some(folder) = keywords.take::<PathBuf>("data")? else {
        return match (checkpoints_only, journal_len) {
            (None, None) => Ok(None),
            _ => Err(invalid("checkpoints_only and journal_len need a data folder")),
        };
    };
    let mut data = DataOptions::new(folder);
    data.checkpoints_only = checkpoints_only;
    data.journal_len = journal_len.unwrap_or(data.journal_len);
    Ok(Some(data))
}
