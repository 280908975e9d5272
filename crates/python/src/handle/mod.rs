//! A Rust value that Python threads call without the GIL, and that `close`, exit and `fork` end.

mod calls;
mod exit;
mod long_waits;
mod timeout;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use calls::{Cancellation, interrupt};
pub use exit::{Kind, close_all};
use ndwire_transport::{INTERRUPT_INTERVAL, Origin};
use parking_lot::{Mutex, MutexGuard};
use pyo3::exceptions::{PyKeyboardInterrupt, PySystemExit};
use pyo3::prelude::*;
pub use timeout::{Seconds, Timeout};

use self::calls::{Flag, Watch};
use crate::errors::{Class, Failure};

pub struct Handle<T: Send + 'static> {
    kind: Kind,
    /// `None` once it is closed.
    value: Mutex<Option<T>>,
    closing: Flag,
    /// A signal handler has left the closing to the call that it interrupted.
    must_close: Flag,
    origin: Origin,
    /// For calls that are given none.
    pub timeout: Duration,
}

impl<T: Send + 'static> Handle<T> {
    pub fn open<E: Into<Failure>>(
        py: Python<'_>,
        kind: Kind,
        timeout: Duration,
        open: impl FnOnce() -> Result<T, E> + Send,
    ) -> PyResult<Arc<Self>> {
        let value = Mutex::new(Some(py.detach(|| open().map_err(Into::into))?));
        let (closing, origin) = (Flag::default(), Origin::here());
        let handle =
            Arc::new(Self { kind, value, closing, must_close: Flag::default(), origin, timeout });
        exit::register(py, kind, Arc::downgrade(&handle) as _)?;
        Ok(handle)
    }

    /// Runs `work` without the GIL, when no other thread is in a call.
    pub fn call<R: Send, E: Into<Failure>>(
        &self,
        py: Python<'_>,
        timeout: Timeout,
        work: impl FnOnce(&mut T) -> Result<R, E> + Send,
    ) -> PyResult<R> {
        self.attempt(py, timeout, work)?.map_err(Into::into)
    }

    /// Like [`call`](Self::call). The outer error is one that must be raised.
    pub fn attempt<R: Send, E: Into<Failure>>(
        &self,
        py: Python<'_>,
        timeout: Timeout,
        work: impl FnOnce(&mut T) -> Result<R, E> + Send,
    ) -> PyResult<Result<R, Failure>> {
        self.attempt_as(py, Watch::Call, timeout, work)
    }

    fn attempt_as<R: Send, E: Into<Failure>>(
        &self,
        py: Python<'_>,
        watch: Watch,
        timeout: Timeout,
        work: impl FnOnce(&mut T) -> Result<R, E> + Send,
    ) -> PyResult<Result<R, Failure>> {
        if self.origin.is_inherited() {
            return Err(self
                .failure(Class::Fork, "was opened before a fork; open a new one")
                .into());
        }
        let outcome = self.detached(py, watch, || {
            let mut guard = self.lock(timeout.or(self.timeout))?;
            let value = guard.as_mut().filter(|_| !self.closing.is_raised());
            let outcome = work(value.ok_or_else(|| self.closed())?).map_err(Into::into);
            if watch == Watch::Slice {
                // The next slice must not take the lock back from a thread that waits for it.
                MutexGuard::unlock_fair(guard);
            }
            outcome
        });
        if self.must_close.is_raised() {
            self.discard(py)?;
        }
        match outcome? {
            Err(failure) if self.closing.is_raised() => match exit::is_exiting() {
                // It ends without a traceback.
                true if is_daemon_thread(py)? => Err(PySystemExit::new_err(())),
                _ => Ok(Err(failure.overruled_by(self.closed()))),
            },
            outcome => Ok(outcome),
        }
    }

    /// Looks at the value, which takes no time of its own.
    pub fn get<R: Send>(
        &self,
        py: Python<'_>,
        get: impl FnOnce(&mut T) -> R + Send,
    ) -> PyResult<R> {
        self.call(py, Timeout::Usual, |value| Ok::<_, Failure>(get(value)))
    }

    /// Ends the calls of other threads, and gives the value to `end`. Later closes do nothing.
    pub fn close<E: Into<Failure>>(
        &self,
        py: Python<'_>,
        end: impl FnOnce(T) -> Result<(), E> + Send,
    ) -> PyResult<()> {
        if self.origin.is_inherited() {
            return Ok(());
        }
        self.closing.raise();
        let outcome = self.detached(py, Watch::Closing, || {
            if calls::is_nested(&self.closing) {
                self.must_close.raise();
                return Ok(());
            }
            let value = self.lock(Timeout::ENDLESS)?.take();
            value.map_or(Ok(()), end).map_err(Into::into)
        });
        Ok(outcome??)
    }

    /// Closes it as Rust drops it.
    pub fn discard(&self, py: Python<'_>) -> PyResult<()> {
        self.close(py, |_| Ok::<_, Failure>(()))
    }

    fn detached<R: Send>(
        &self,
        py: Python<'_>,
        watch: Watch,
        work: impl FnOnce() -> R + Send,
    ) -> PyResult<R> {
        let (result, exception) = py.detach(|| calls::watch(&self.closing, watch, work));
        exception.map_or(Ok(result), Err)
    }

    fn lock(&self, timeout: Duration) -> Result<MutexGuard<'_, Option<T>>, Failure> {
        if let Some(guard) = self.value.try_lock() {
            return Ok(guard);
        }
        if calls::is_nested(&self.closing) {
            let state = "is in the call that this signal handler has interrupted; \
                make this call after that one ends, which an exception from the handler forces";
            return Err(self.failure(Class::Invalid, state));
        }
        let began_at = Instant::now();
        loop {
            let left = timeout.saturating_sub(began_at.elapsed());
            if let Some(guard) = self.value.try_lock_for(left.min(INTERRUPT_INTERVAL)) {
                return Ok(guard);
            }
            if left <= INTERRUPT_INTERVAL || calls::must_stop() {
                return Err(self.failure(Class::Timeout, "is still in a call of another thread"));
            }
        }
    }

    fn closed(&self) -> Failure {
        self.failure(Class::Closed, "is closed")
    }

    fn failure(&self, class: Class, state: &str) -> Failure {
        class.because(format!("the {:?} {state}", self.kind))
    }
}

impl<T: Send + 'static> exit::Closes for Handle<T> {
    fn close_at_exit(&self, py: Python<'_>) -> PyResult<()> {
        self.discard(py)
    }
}

impl<T: Send + 'static> Drop for Handle<T> {
    /// Dropping may wait for a peer that is another Python thread, so it gives up the GIL.
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            std::mem::forget(self.value.get_mut().take());
        } else if self.value.get_mut().is_some() {
            Python::try_attach(|py| {
                // An exception may be on its way up, and signal handlers must not find it set.
                let rising = PyErr::take(py);
                self.discard(py).unwrap_or_else(|error| pass_on(py, error));
                rising.map(|error| error.restore(py))
            });
        }
    }
}

/// A drop cannot raise, but Ctrl-C can be made to happen again after it.
fn pass_on(py: Python<'_>, error: PyErr) {
    let again = || py.import("_thread")?.call_method0("interrupt_main");
    if !error.is_instance_of::<PyKeyboardInterrupt>(py) || again().is_err() {
        error.write_unraisable(py, None);
    }
}

fn is_daemon_thread(py: Python<'_>) -> PyResult<bool> {
    py.import("threading")?.call_method0("current_thread")?.getattr("daemon")?.extract()
}
