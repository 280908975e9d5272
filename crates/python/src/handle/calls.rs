//! The calls that a thread has under way, and what ends them early: a signal, a `close`, or the
//! cancelling of an asyncio task.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ndwire_transport::Interrupt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

/// Is raised once, to end the calls that watch it.
#[derive(Clone, Default)]
pub struct Flag(Arc<AtomicBool>);

impl Flag {
    pub fn raise(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn is_raised(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// What a raised flag means for a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Watch {
    /// Nothing, since this call has raised it.
    Closing,
    /// It ends. Those that a signal handler makes meanwhile do not.
    Call,
    /// It ends, and runs no signal handlers: they run between the slices of a wait.
    Slice,
    /// The calls within it end.
    Cancellation,
}

struct Call {
    flag: Flag,
    watch: Watch,
    /// What a signal handler has raised during the call.
    exception: Option<PyErr>,
}

thread_local! {
    /// The innermost is last. They nest when a signal handler or a finalizer makes a call.
    static CALLS: RefCell<Vec<Call>> = const { RefCell::new(Vec::new()) };
}

/// Runs `work` as a call that `flag` ends, and also returns what a signal handler has raised.
pub fn watch<R>(flag: &Flag, watch: Watch, work: impl FnOnce() -> R) -> (R, Option<PyErr>) {
    struct Depth(usize);
    impl Drop for Depth {
        fn drop(&mut self) {
            CALLS.with_borrow_mut(|calls| calls.truncate(self.0));
        }
    }
    let _unwinding = CALLS.with_borrow_mut(|calls| {
        calls.push(Call { flag: flag.clone(), watch, exception: None });
        Depth(calls.len() - 1)
    });
    let result = work();
    (result, CALLS.with_borrow_mut(Vec::pop).and_then(|call| call.exception))
}

/// Whether this thread is inside an outer call with `flag`, which could never end if it waited.
pub fn is_nested(flag: &Flag) -> bool {
    let is_same = |call: &&Call| Arc::ptr_eq(&call.flag.0, &flag.0);
    CALLS.with_borrow(|calls| calls.iter().filter(is_same).count() > 1)
}

/// Whether an asyncio task has cancelled the calls of this thread.
pub fn is_cancelled() -> bool {
    let is_cancelled = |it: &Call| it.watch == Watch::Cancellation && it.flag.is_raised();
    CALLS.with_borrow(|calls| calls.iter().any(is_cancelled))
}

/// Whether the innermost call should give up. Python's signal handlers run here.
pub fn must_stop() -> bool {
    let inspect = |calls: &Vec<Call>| {
        let call = calls.last()?;
        let is_closed = matches!(call.watch, Watch::Call | Watch::Slice) && call.flag.is_raised();
        Some((call.watch, is_closed || call.exception.is_some() || is_cancelled()))
    };
    match CALLS.with_borrow(inspect) {
        Some((_, true)) => true,
        None | Some((Watch::Slice, false)) => false,
        Some((_, false)) => {
            let Some(Err(exception)) = Python::try_attach(|py| py.check_signals()) else {
                return false;
            };
            CALLS
                .with_borrow_mut(|calls| calls.last_mut().map(|it| it.exception = Some(exception)));
            true
        }
    }
}

pub fn interrupt() -> Interrupt {
    Interrupt::new(must_stop)
}

/// Lets one thread end the blocking calls of another.
#[pyclass(frozen, module = "ndwire._ndwire")]
#[derive(Default)]
pub struct Cancellation(Flag);

#[pymethods]
impl Cancellation {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn cancel(&self) {
        self.0.raise();
    }

    #[pyo3(signature = (call, /, *args, **kwargs))]
    fn run<'py>(
        &self,
        call: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        watch(&self.0, Watch::Cancellation, || call.call(args, kwargs)).0
    }
}
