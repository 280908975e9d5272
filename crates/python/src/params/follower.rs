//! `Follower`.

use std::sync::Arc;

use ndwire_params::{self as params, Version};
use ndwire_transport::Deadline;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::adapter::Adapter;
use crate::aio;
use crate::errors::{Class, Failure};
use crate::handle::{Handle, Kind, Timeout};
use crate::message::Message;
use crate::version::FollowedVersion;

#[pyclass(frozen, weakref, module = "ndwire")]
pub struct Follower {
    handle: Arc<Handle<Following>>,
    adapter: Arc<Adapter>,
}

struct Following {
    follower: params::Follower,
    /// Has been waited for, and not yet received.
    ready: Option<Version>,
}

impl Following {
    fn next(&mut self, deadline: Deadline) -> Result<Version, Failure> {
        let next = match self.ready.take() {
            None => self.follower.next_version(deadline)?,
            ready => ready,
        };
        next.ok_or_else(|| Class::Timeout.because("timed out waiting for the next version"))
    }
}

#[pymethods]
impl Follower {
    #[pyo3(signature = (timeout = Timeout::Usual))]
    fn recv(&self, py: Python<'_>, timeout: Timeout) -> PyResult<Message> {
        Ok(self.receive(py, timeout)??)
    }

    #[pyo3(signature = (timeout = Timeout::Usual))]
    fn recv_async<'py>(this: &Bound<'py, Self>, timeout: Timeout) -> PyResult<Bound<'py, PyAny>> {
        aio::call(this.py(), "follow", (this, timeout))
    }

    fn _wait(&self, py: Python<'_>, timeout: Timeout) -> PyResult<()> {
        let deadline = timeout.deadline(self.handle.timeout);
        self.handle
            .call(py, timeout, |it| it.next(deadline).map(|version| it.ready = Some(version)))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.handle.discard(py)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(_exception.py())
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Message>> {
        aio::next_or_stop(self.receive(py, Timeout::Usual)?)
    }

    fn __aiter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __anext__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        aio::call(this.py(), "next_or_stop", (Self::recv_async(this, Timeout::Usual)?,))
    }
}

impl Follower {
    pub fn new(
        py: Python<'_>,
        follower: params::Follower,
        adapter: Arc<Adapter>,
        timeout: Timeout,
    ) -> PyResult<Self> {
        let open = || Ok::<_, Failure>(Following { follower, ready: None });
        Handle::open(py, Kind::Follower, timeout.or(Timeout::ENDLESS), open)
            .map(|handle| Self { handle, adapter })
    }

    fn receive(&self, py: Python<'_>, timeout: Timeout) -> PyResult<Result<Message, Failure>> {
        let deadline = timeout.deadline(self.handle.timeout);
        let received = self.handle.attempt(py, timeout, |it| it.next(deadline))?;
        Ok(received
            .map(|it| Message::of_version(FollowedVersion::new(py, it, self.adapter.clone()))))
    }
}
