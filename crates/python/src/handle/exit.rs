//! Closing what is still open when the interpreter ends.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError, Weak};

use ndwire_transport::Origin;
use pyo3::prelude::*;

/// In the order of closing: a subscriber or a node of this process must outlast its senders.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Publisher,
    Follower,
    Client,
    Subscriber,
    Node,
}

pub trait Closes: Send + Sync {
    fn close_at_exit(&self, py: Python<'_>) -> PyResult<()>;
}

struct Open {
    origin: Origin,
    handles: Vec<(Kind, Weak<dyn Closes>)>,
}

/// It is only locked under the GIL, so a fork never finds it locked.
static OPEN: Mutex<Option<Open>> = Mutex::new(None);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

pub fn register(py: Python<'_>, kind: Kind, handle: Weak<dyn Closes>) -> PyResult<()> {
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    open.take_if(|open| open.origin.is_inherited());
    let is_first = open.is_none();
    let new = || Open { origin: Origin::here(), handles: Vec::new() };
    let handles = &mut open.get_or_insert_with(new).handles;
    if handles.len() == handles.capacity() {
        handles.retain(|(_, handle)| handle.strong_count() > 0);
    }
    handles.push((kind, handle));
    drop(open);
    if is_first {
        py.import("ndwire._exit")?.call_method0("watch_this_process")?;
    }
    Ok(())
}

pub fn is_exiting() -> bool {
    IS_EXITING.load(Ordering::Relaxed)
}

#[pyfunction]
pub fn close_all(py: Python<'_>) {
    IS_EXITING.store(true, Ordering::Relaxed);
    let open = OPEN.lock().unwrap_or_else(PoisonError::into_inner).take();
    let mut handles = open.map(|open| open.handles).unwrap_or_default();
    handles.sort_by_key(|(kind, _)| *kind);
    for handle in handles.iter().filter_map(|(_, handle)| handle.upgrade()) {
        handle.close_at_exit(py).unwrap_or_else(|error| error.write_unraisable(py, None));
    }
}
