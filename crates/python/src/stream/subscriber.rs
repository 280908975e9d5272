//! `Subscriber`.

use std::os::fd::{AsFd, IntoRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use ndwire_transport::{
    self as transport, Channel, Deadline, EventKind, Incoming, Options, RecvError, Subscription,
};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::aio;
use crate::arrays::Contents;
use crate::errors::{Class, Failure, OrRaise};
use crate::handle::{Handle, Kind, Timeout, interrupt};
use crate::message::Message;
use crate::options::Keywords;

#[pyclass(frozen, weakref, module = "ndwire")]
pub struct Subscriber {
    handle: Arc<Handle<Receiving>>,
    #[pyo3(get)]
    channel: String,
    #[pyo3(get)]
    stream: i32,
}

struct Receiving {
    subscription: Subscription,
    has_left: bool,
    /// Whether it ends when its last publisher does.
    until_end: bool,
    /// As of the last message that was received.
    publishers: usize,
    has_ended: bool,
}

impl Receiving {
    fn next(&mut self, deadline: Deadline) -> Result<transport::Message, Failure> {
        let deadline = if self.has_left { Duration::ZERO.into() } else { deadline.fixed() };
        while !self.has_ended {
            let event = match self.subscription.recv_incoming(deadline) {
                Ok(Incoming::Message(message)) => return Ok(message),
                Ok(Incoming::Event(event)) => event,
                Err(RecvError::TimedOut) if self.has_left => break,
                Err(error) => return Err(error.into()),
            };
            if event.kind == EventKind::Arrived {
                self.publishers += 1;
            } else if !event.is_connection_failure() {
                self.publishers = self.publishers.saturating_sub(1);
                self.has_ended = self.until_end && self.publishers == 0;
            }
            event.into_result().map_err(|loss| RecvError::Lost(loss.into()))?;
        }
        Err(Class::Closed.because("the stream has ended, and the Subscriber has no more messages"))
    }
}

#[pymethods]
impl Subscriber {
    #[new]
    #[pyo3(signature = (channel, stream = 1, *, latest = false, until_end = false, timeout = Timeout::Usual, **options))]
    fn new(
        py: Python<'_>,
        channel: &str,
        stream: i32,
        latest: bool,
        until_end: bool,
        timeout: Timeout,
        options: Option<Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let keywords = Keywords::new(options);
        let mut options = Options {
            latest,
            copy_on_write: true,
            group_tag: keywords.take("group_tag")?,
            interrupt: Some(interrupt()),
            ..keywords.transport(Options::default())?
        };
        keywords.set("reliable", &mut options.reliable)?;
        keywords.set("tether", &mut options.tether)?;
        keywords.finish()?;
        let channel: Channel = channel.parse().or_raise()?;
        let open = || {
            let subscription = Subscription::open_with(&channel, stream, &options);
            subscription.map(|subscription| Receiving {
                subscription,
                has_left: false,
                until_end,
                publishers: 0,
                has_ended: false,
            })
        };
        let handle = Handle::open(py, Kind::Subscriber, timeout.or(Timeout::ENDLESS), open)?;
        let channel = handle.get(py, |it| it.subscription.channel().to_string())?;
        Ok(Self { handle, channel, stream })
    }

    #[getter]
    fn publishers(&self, py: Python<'_>) -> PyResult<usize> {
        self.handle.get(py, |it| it.subscription.publishers())
    }

    #[pyo3(signature = (timeout = Timeout::Usual))]
    fn recv(&self, py: Python<'_>, timeout: Timeout) -> PyResult<Message> {
        Ok(self.receive(py, timeout)??)
    }

    #[pyo3(signature = (timeout = Timeout::Usual))]
    fn recv_async<'py>(this: &Bound<'py, Self>, timeout: Timeout) -> PyResult<Bound<'py, PyAny>> {
        let seconds = timeout.or(this.get().handle.timeout).as_secs_f64();
        aio::call(this.py(), "receive", (this, seconds))
    }

    fn _poll(&self, py: Python<'_>) -> PyResult<Option<Message>> {
        match self.receive(py, Timeout::Given(Duration::ZERO))? {
            Err(failure) if failure.class == Class::Timeout => Ok(None),
            received => Ok(Some(received?)),
        }
    }

    /// A new descriptor that is readable when there is something to poll, unless another thread is
    /// in a call.
    fn _arm(&self, py: Python<'_>) -> PyResult<Option<RawFd>> {
        let bell = self.handle.attempt(py, Timeout::Given(Duration::ZERO), |it| {
            it.subscription.arm();
            it.subscription.as_fd().try_clone_to_owned()
        })?;
        match bell {
            Err(failure) if failure.class == Class::Timeout => Ok(None),
            bell => Ok(Some(bell?.into_raw_fd())),
        }
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        crate::json::to_python(py, &self.handle.get(py, |it| it.subscription.stats())?)
    }

    fn leave(&self, py: Python<'_>) -> PyResult<()> {
        self.handle.get(py, |it| {
            it.subscription.leave();
            it.has_left = true;
        })
    }

    fn close(&self, py: Python<'_>) -> PyResult<u64> {
        let mut untaken_count = 0;
        self.handle.close(py, |it| {
            untaken_count = it.subscription.close();
            Ok::<_, Failure>(())
        })?;
        Ok(untaken_count)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.handle.discard(_exception.py())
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

    fn __repr__(&self) -> String {
        format!("<ndwire.Subscriber {} stream {}>", self.channel, self.stream)
    }
}

impl Subscriber {
    fn receive(&self, py: Python<'_>, timeout: Timeout) -> PyResult<Result<Message, Failure>> {
        let count_arriving_bytes = |it: &Receiving| {
            it.subscription.arriving().iter().map(|message| message.received as u64).sum()
        };
        let received =
            self.handle.attempt_in_slices(py, timeout, Receiving::next, count_arriving_bytes)?;
        Message::of(py, received.map(Contents::Message))
    }
}
