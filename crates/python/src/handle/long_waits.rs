//! Calls on a handle that is in a long wait, from a signal handler or from another thread.

use std::time::{Duration, Instant};

use ndwire_transport::{Deadline, INTERRUPT_INTERVAL};
use pyo3::prelude::*;

use super::calls::{self, Watch};
use super::{Handle, Timeout};
use crate::errors::{Class, Failure};

/// A call of another thread that holds the handle for longer than this is taken to be waiting.
const MAX_TURN_WAIT: Duration = Duration::from_millis(200);

impl<T: Send + 'static> Handle<T> {
    /// Like [`attempt`](Self::attempt), for a `wait` that has no effect when it times out. It is
    /// repeated with short deadlines, and signal handlers and other threads have the handle in
    /// between. `get_progress` gives a number that changes as bytes move.
    pub fn attempt_in_slices<R: Send>(
        &self,
        py: Python<'_>,
        timeout: Timeout,
        mut wait: impl FnMut(&mut T, Deadline) -> Result<R, Failure> + Send,
        get_progress: impl Fn(&T) -> u64 + Sync,
    ) -> PyResult<Result<R, Failure>> {
        let span = timeout.or(self.timeout);
        let ends_when_stalled = matches!(timeout.deadline(self.timeout), Deadline::Stalled(_));
        // A wait that succeeds in its first slice reads no clock here.
        let (mut remaining, mut began_at, mut progress) = (span, None, 0);
        loop {
            let (slice, earlier_progress) = (remaining.min(INTERRUPT_INTERVAL), progress);
            let outcome = self.attempt_as(py, Watch::Slice, Timeout::Given(slice), |value| {
                wait(value, slice.into()).inspect_err(|_| {
                    if ends_when_stalled {
                        progress = get_progress(value);
                    }
                })
            })?;
            if !matches!(&outcome, Err(failure) if failure.class == Class::Timeout) {
                return Ok(outcome);
            }
            let now = Instant::now();
            if progress != earlier_progress {
                began_at = Some(now);
            }
            remaining = span.saturating_sub(now - *began_at.get_or_insert(now - slice));
            if remaining.is_zero() || calls::is_cancelled() {
                return Ok(outcome);
            }
            py.check_signals()?;
        }
    }

    /// Like [`call`](Self::call), but gives `None` without running `work` if the handle is in a
    /// wait: one that this signal handler has interrupted, or one of another thread.
    pub fn call_unless_waiting<R: Send, E: Into<Failure>>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut T) -> Result<R, E> + Send,
    ) -> PyResult<Option<R>> {
        let mut has_started = false;
        let outcome = self.attempt(py, Timeout::Given(MAX_TURN_WAIT), |value| {
            has_started = true;
            work(value)
        })?;
        match outcome {
            Err(_) if !has_started && !self.closing.is_raised() && !calls::is_cancelled() => {
                Ok(None)
            }
            outcome => Ok(Some(outcome?)),
        }
    }
}
