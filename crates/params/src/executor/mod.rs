//! Work on several cores.

mod along;
mod copies;

use std::fmt;
use std::num::NonZeroUsize;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, mpsc};
use std::thread;

pub(crate) use copies::{COPY_LEN, Copies, LEAST_UNCACHED_LEN, SLIVER_LEN};
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

/// Fewer elements are done before other threads would have woken.
const LEAST_SHARED_WORK: usize = 1 << 20;
/// A thread takes about this many at a time.
const GRAIN: usize = 1 << 16;
/// Fewer bytes are copied before new threads would have paid for their start.
pub(crate) const LEAST_SHARED_COPY: usize = 4 << 20;
/// This many threads copy as fast as memory goes.
const MOST_COPIERS: usize = 4;
const THREAD_NAME: &str = "ndwire-work";

/// Runs an operation over the sub-tensors of arrays, on several threads if the work is large.
/// The results are the same on any number of threads. Clones share the threads.
///
/// ```
/// use ndwire_params::Executor;
/// use ndwire_params::frame::ndarray::array;
///
/// let (executor, mut matrix) = (Executor::default(), array![[1, 2], [3, 4]].into_dyn());
/// executor.for_each_slice(matrix.view_mut(), |index, mut row| row += 10 * index as i32)?;
/// let sums = executor.reduce_along(matrix.view(), &[0], |column| column.sum())?;
/// assert_eq!(sums, array![14, 16].into_dyn());
/// assert_eq!(executor.spawn(|| 6 * 7).wait(), 42);
/// # Ok::<(), ndwire_params::Refusal>(())
/// ```
#[derive(Clone)]
pub struct Executor {
    threads: usize,
    least_shared_work: usize,
    /// Made when it is first needed. `None` if it keeps no threads, or the system has none to give.
    pool: Arc<OnceLock<Option<ThreadPool>>>,
}

/// The handle of a task that an [`Executor`] runs.
#[derive(Debug)]
pub struct Task<T>(mpsc::Receiver<thread::Result<T>>);

impl<T> Task<T> {
    /// Waits for its result. If the task has panicked, so does this.
    pub fn wait(self) -> T {
        let outcome = loop {
            match self.0.try_recv() {
                Ok(outcome) => break outcome,
                // A task that waits for another must not keep it from its thread.
                Err(_) if rayon::yield_now() == Some(rayon::Yield::Executed) => {}
                Err(_) => break self.0.recv().expect("a task is always run"),
            }
        };
        outcome.unwrap_or_else(|cause| panic::resume_unwind(cause))
    }
}

impl Default for Executor {
    /// One thread for each core.
    fn default() -> Self {
        Self::new(thread::available_parallelism().map_or(1, NonZeroUsize::get))
    }
}

impl Executor {
    /// An executor with this many threads. With 0 it is [off](Self::off).
    pub fn new(threads: usize) -> Self {
        Self { threads, least_shared_work: LEAST_SHARED_WORK, pool: Arc::default() }
    }

    /// An executor that does everything on the calling thread.
    pub fn off() -> Self {
        Self::new(0)
    }

    /// For a client's large copies. Its threads end with each, so a process may fork between calls.
    pub(crate) fn copier() -> &'static Self {
        static COPIER: LazyLock<Executor> = LazyLock::new(|| Executor {
            threads: Executor::default().threads.min(MOST_COPIERS),
            least_shared_work: LEAST_SHARED_COPY / size_of::<f32>(),
            pool: Arc::new(None.into()),
        });
        &COPIER
    }

    /// Runs `task` in the background, or at once if the executor is off.
    pub fn spawn<T: Send + 'static>(&self, task: impl FnOnce() -> T + Send + 'static) -> Task<T> {
        let (sender, receiver) = mpsc::channel();
        let run = move || drop(sender.send(panic::catch_unwind(AssertUnwindSafe(task))));
        match self.pool() {
            Some(pool) => pool.spawn(run),
            None => run(),
        }
        Task(receiver)
    }

    /// The results for `items`, in their order. Together they touch `work` elements.
    pub(crate) fn map<T: Send, R: Send>(
        &self,
        work: usize,
        items: Vec<T>,
        operation: impl Fn(T) -> R + Sync,
    ) -> Vec<R> {
        match self.pool_for(work).filter(|_| items.len() > 1) {
            Some(pool) => pool.install(|| items.into_par_iter().map(&operation).collect()),
            None => items.into_iter().map(operation).collect(),
        }
    }

    /// Like [`map`](Self::map), for items that each take a while. The caller takes its share, so
    /// the work starts before another thread has woken.
    pub(crate) fn for_each<T>(
        &self,
        work: usize,
        items: impl Iterator<Item = T> + Send,
        operation: impl Fn(T) + Sync,
    ) {
        let helpers = self.threads_for(work) - 1;
        if helpers == 0 {
            return items.for_each(operation);
        }
        let items = Mutex::new(items.fuse());
        let take_turns = || std::iter::from_fn(|| items.lock().ok()?.next()).for_each(&operation);
        match self.pool() {
            Some(pool) => pool.in_place_scope(|scope| {
                (0..helpers).for_each(|_| scope.spawn(|_| take_turns()));
                take_turns();
            }),
            // A thread that cannot be had leaves its share to the others.
            None => thread::scope(|scope| {
                let (unstarted, all_started) = mpsc::channel::<()>();
                for unstarted in std::iter::repeat_n(unstarted, helpers) {
                    let builder = thread::Builder::new().name(THREAD_NAME.to_owned());
                    drop(builder.spawn_scoped(scope, move || (drop(unstarted), take_turns())));
                }
                // Linux may queue a new thread behind this one, but wakes this one on an idle core.
                let _ = all_started.recv();
                take_turns();
            }),
        }
    }

    /// Like [`for_each`](Self::for_each), for items that come with their work and share it out
    /// themselves if it is large. The others are shared here, so many small tensors use every thread.
    pub(crate) fn for_each_sized<T: Send>(
        &self,
        items: impl ExactSizeIterator<Item = (usize, T)>,
        operation: impl Fn(T) + Sync,
    ) {
        let (is_alone, mut small, mut small_work) = (items.len() == 1, Vec::new(), 0);
        for (work, item) in items {
            if is_alone || work >= self.least_shared_work {
                operation(item);
            } else {
                small.push(item);
                small_work += work;
            }
        }
        self.for_each(small_work, small.into_iter(), operation);
    }

    /// How many threads share `work` elements.
    pub(crate) fn threads_for(&self, work: usize) -> usize {
        if work < self.least_shared_work { 1 } else { self.threads.clamp(1, work / GRAIN) }
    }

    fn pool_for(&self, work: usize) -> Option<&ThreadPool> {
        (self.threads_for(work) > 1).then(|| self.pool()).flatten()
    }

    fn pool(&self) -> Option<&ThreadPool> {
        let builder = ThreadPoolBuilder::new().thread_name(|_| THREAD_NAME.to_owned());
        let build =
            || (self.threads > 0).then(|| builder.num_threads(self.threads).build().ok())?;
        self.pool.get_or_init(build).as_ref()
    }
}

impl fmt::Debug for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Executor({} threads)", self.threads)
    }
}
