//! `Publisher`.

use std::sync::Arc;
use std::time::Duration;

use ndwire_transport::{
    Channel, DEFAULT_TIMEOUT, Deadline, HostPort, Options, Publication, StreamStats,
};
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::Loan;
use super::outgoing::Outgoing;
use crate::aio;
use crate::arrays::Dtype;
use crate::errors::{Class, Failure, OrRaise};
use crate::handle::{Handle, Kind, Timeout, interrupt};
use crate::options::Keywords;

/// An event loop hands a longer message to a thread.
const LONGEST_OFFER: usize = 1 << 20;

#[pyclass(frozen, weakref, module = "ndwire")]
pub struct Publisher {
    pub(super) handle: Arc<Handle<Publication>>,
    /// It needs no turn at the handle, which a blocked `send` cannot give up.
    read_stats: Box<dyn Fn() -> Option<StreamStats> + Send + Sync>,
    #[pyo3(get)]
    channel: String,
    #[pyo3(get)]
    stream: i32,
}

#[pymethods]
impl Publisher {
    #[new]
    #[pyo3(signature = (channel, stream = 1, *, timeout = Timeout::Usual, **options))]
    fn new(
        py: Python<'_>,
        channel: &str,
        stream: i32,
        timeout: Timeout,
        options: Option<Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let (keywords, timeout) = (Keywords::new(options), timeout.or(DEFAULT_TIMEOUT));
        let options = Options {
            flow_control: keywords.flow_control()?,
            min_group_size: keywords.take("min_group_size")?.unwrap_or_default(),
            interrupt: Some(interrupt()),
            // A short timeout for sending must not cost what was sent.
            linger: DEFAULT_TIMEOUT,
            ..keywords.transport(Options::default())?
        };
        keywords.finish()?;
        let channel: Channel = channel.parse().or_raise()?;
        let open = || Publication::open_with(&channel, stream, &options);
        let handle = Handle::open(py, Kind::Publisher, timeout, open)?;
        let channel = handle.get(py, |publication| publication.channel().to_string())?;
        let read_stats = Box::new(handle.get(py, |publication| publication.stats_reader())?);
        Ok(Self { handle, read_stats, channel, stream })
    }

    #[getter]
    fn subscribers(&self, py: Python<'_>) -> PyResult<usize> {
        self.handle.get(py, Publication::subscribers)
    }

    #[pyo3(signature = (subscribers = 1, timeout = Timeout::Usual))]
    fn wait_for(&self, py: Python<'_>, subscribers: usize, timeout: Timeout) -> PyResult<()> {
        let deadline = Deadline::After(timeout.or(self.handle.timeout));
        self.handle.call(py, timeout, |publication| publication.wait_for(subscribers, deadline))
    }

    #[pyo3(signature = (data, meta = None, *, timeout = Timeout::Usual))]
    fn send(
        &self,
        data: &Bound<'_, PyAny>,
        meta: Option<&Bound<'_, PyAny>>,
        timeout: Timeout,
    ) -> PyResult<()> {
        let (message, deadline) = (Outgoing::new(data, meta)?, self.deadline(timeout));
        let send = |publication: &mut _| message.send(publication, deadline, usize::MAX).map(drop);
        self.handle.call(data.py(), timeout, send)
    }

    #[pyo3(signature = (data, meta = None, *, timeout = Timeout::Usual))]
    fn send_async<'py>(
        this: &Bound<'py, Self>,
        data: &Bound<'py, PyAny>,
        meta: Option<&Bound<'py, PyAny>>,
        timeout: Timeout,
    ) -> PyResult<Bound<'py, PyAny>> {
        aio::call(this.py(), "send", (this, data, meta, timeout))
    }

    #[pyo3(signature = (shape, dtype = None, meta = None, *, timeout = Timeout::Usual))]
    fn borrow(
        this: Py<Self>,
        shape: &Bound<'_, PyAny>,
        dtype: Option<Dtype>,
        meta: Option<&Bound<'_, PyAny>>,
        timeout: Timeout,
    ) -> PyResult<Loan> {
        Loan::new(this, shape, dtype, meta, timeout)
    }

    /// Sends a short message if that needs no waiting.
    fn _offer(&self, data: &Bound<'_, PyAny>, meta: Option<&Bound<'_, PyAny>>) -> PyResult<bool> {
        let (message, now) = (Outgoing::new(data, meta)?, Timeout::Given(Duration::ZERO));
        let send =
            |publication: &mut _| message.send(publication, self.deadline(now), LONGEST_OFFER);
        match self.handle.attempt(data.py(), now, send)? {
            Err(failure) if failure.class == Class::Timeout => Ok(false),
            outcome => Ok(outcome?),
        }
    }

    #[pyo3(signature = (timeout = Timeout::Usual))]
    fn flush(&self, py: Python<'_>, timeout: Timeout) -> PyResult<()> {
        self.handle.call(py, timeout, |publication| publication.flush(self.deadline(timeout)))
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let stats = match py.detach(&self.read_stats) {
            Some(stats) => stats,
            // It raises the error of a closed or inherited handle.
            None => self.handle.get(py, |publication| publication.stats())?,
        };
        crate::json::to_python(py, &stats)
    }

    fn add_destination(&self, py: Python<'_>, address: &str) -> PyResult<bool> {
        let place: HostPort = address.parse().or_raise()?;
        self.handle.call(py, Timeout::Usual, |publication| publication.add_destination(&place))
    }

    fn remove_destination(&self, py: Python<'_>, address: &str) -> PyResult<bool> {
        let place: HostPort = address.parse().or_raise()?;
        self.handle.call(py, Timeout::Usual, |publication| publication.remove_destination(&place))
    }

    #[pyo3(signature = (timeout = Timeout::Usual))]
    fn close(&self, py: Python<'_>, timeout: Timeout) -> PyResult<()> {
        let deadline = timeout.deadline(self.handle.timeout.max(DEFAULT_TIMEOUT));
        self.handle.close(py, |publication| publication.close(deadline))
    }

    fn abort(&self, py: Python<'_>) -> PyResult<()> {
        self.handle.close(py, |publication| {
            publication.abort();
            Ok::<_, Failure>(())
        })
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// The exception that is on its way up is not replaced by one about the stream.
    fn __exit__(
        &self,
        _class: &Bound<'_, PyAny>,
        exception: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let py = exception.py();
        match exception {
            none if none.is_none() => self.close(py, Timeout::Usual),
            stop if stop.is_instance_of::<PyKeyboardInterrupt>() => self.abort(py),
            _ => self.handle.discard(py),
        }
    }

    fn __repr__(&self) -> String {
        format!("<ndwire.Publisher {} stream {}>", self.channel, self.stream)
    }
}

impl Publisher {
    pub(super) fn deadline(&self, timeout: Timeout) -> Deadline {
        timeout.deadline(self.handle.timeout)
    }
}
