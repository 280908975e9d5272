//! Lets a writer thread open files while the process is out of file descriptors.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use crate::Error;

/// An operation needs two at most. Another thread may take one that was just released.
const SPARE_COUNT: usize = 4;
const RETRY_PAUSE: Duration = Duration::from_millis(10);
/// How long a node that is stopping waits for a descriptor.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

/// Descriptors that are held only to be closed when none is left.
pub(super) struct SpareDescriptors {
    spares: Vec<File>,
    is_stopping: Arc<AtomicBool>,
}

impl SpareDescriptors {
    pub fn new(is_stopping: Arc<AtomicBool>) -> Self {
        let mut descriptors = Self { spares: Vec::new(), is_stopping };
        descriptors.refill();
        descriptors
    }

    /// Takes back those that were released, as far as it can.
    pub fn refill(&mut self) {
        let missing = self.spares.len()..SPARE_COUNT;
        self.spares.extend(missing.map_while(|_| File::open("/dev/null").ok()));
    }

    /// Repeats `operation`, which must be idempotent, for as long as it lacks a descriptor. That is
    /// no failure of the disk, and replies wait meanwhile.
    pub fn retry<T>(
        &mut self,
        mut operation: impl FnMut() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut waiting_since = None;
        loop {
            let error = match operation() {
                Err(error) if is_out_of_descriptors(&error) => error,
                outcome => return outcome,
            };
            if self.spares.pop().is_some() {
                continue;
            }
            let since = waiting_since.get_or_insert_with(|| {
                tracing::warn!("waiting for a file descriptor (ulimit -n): {error}");
                Instant::now()
            });
            if self.is_stopping.load(Ordering::Relaxed) && since.elapsed() > SHUTDOWN_TIMEOUT {
                return Err(error);
            }
            std::thread::sleep(RETRY_PAUSE);
        }
    }
}

pub(super) fn is_out_of_descriptors(error: &Error) -> bool {
    let Error::File { cause, .. } = error else { return false };
    matches!(Errno::from_io_error(cause), Some(Errno::MFILE | Errno::NFILE))
}
