//! The handlers that run around each `fork`, and the table that they go by.
#![allow(unsafe_code, reason = "no library wraps pthread_atfork")]

use std::cell::Cell;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::mem::{self, ManuallyDrop};
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

use super::DEPTH;
use crate::clock;
use crate::sync::lock;
use crate::sys::{Readiness, has_hung_up, wait_for_any};

/// A child that a debugger has stopped holds its parent up no longer than this.
const RELEASE_WAIT: Duration = Duration::from_secs(1);

/// It is locked across each fork, so a child finds it whole.
static TABLE: Mutex<Table> =
    Mutex::new(Table { descriptors: Vec::new(), stand_in: None, heirs: Vec::new() });
/// Goes up before and after each fork, and so is odd during one.
static EPOCH: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// It has no destructor, so a thread that is ending can still fork.
    static FORKING: Cell<Option<ManuallyDrop<Fork>>> = const { Cell::new(None) };
}

struct Table {
    descriptors: Vec<RawFd>,
    /// Takes the place of each in a child. It is always readable, so that an event loop which waits
    /// on one goes on to the call that fails.
    stand_in: Option<OwnedFd>,
    heirs: Vec<Heir>,
}

/// A child, with its own children.
struct Heir {
    forked_in: u64,
    /// Hangs up when all of them have ended or run another program. Without it, they never do.
    lifeline: Option<PipeReader>,
}

struct Fork {
    table: MutexGuard<'static, Table>,
    pipe: Option<(PipeReader, PipeWriter)>,
}

impl Table {
    fn forget_dead_heirs(&mut self) {
        self.heirs.retain(|heir| !heir.lifeline.as_ref().is_some_and(has_hung_up));
    }

    fn clear(&mut self) {
        self.descriptors.clear();
        self.heirs.clear();
        self.stand_in = None;
    }
}

/// A child could find a `Once` half run. So threads may race here, and a handler that is called
/// twice for one fork acts once.
pub(super) fn install() {
    static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
    if !IS_INSTALLED.load(Ordering::Acquire) {
        // SAFETY: the child's handler only makes system calls and lets go of this thread's own lock.
        let status = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        IS_INSTALLED.fetch_or(status == 0, Ordering::Release);
    }
}

extern "C" fn before() {
    let begin = || {
        let mut table = lock(&TABLE);
        table.forget_dead_heirs();
        EPOCH.fetch_add(1, Ordering::SeqCst);
        let pipe = table.stand_in.as_ref().and_then(|_| io::pipe().ok());
        ManuallyDrop::new(Fork { table, pipe })
    };
    FORKING.set(Some(FORKING.take().unwrap_or_else(begin)));
}

/// Waits until the child has let go, so that a port which is closed next can be bound at once.
extern "C" fn in_parent() {
    let Some(Fork { mut table, pipe }) = FORKING.take().map(ManuallyDrop::into_inner) else {
        return;
    };
    let (lifeline, until) = (pipe.map(|(reader, _)| reader), clock::now() + RELEASE_WAIT);
    while let Some(pipe) = lifeline.as_ref().filter(|_| clock::now() < until)
        && wait_for_any([(pipe.as_fd(), true)], until - clock::now())[0] == Readiness::Quiet
    {}
    let forked_in = EPOCH.fetch_add(1, Ordering::SeqCst);
    if table.stand_in.is_some() {
        table.heirs.push(Heir { forked_in, lifeline });
    }
}

extern "C" fn in_child() {
    let Some(Fork { mut table, pipe }) = FORKING.take().map(ManuallyDrop::into_inner) else {
        return;
    };
    DEPTH.fetch_add(1, Ordering::Relaxed);
    EPOCH.fetch_add(1, Ordering::SeqCst);
    if let Some(stand_in) = &table.stand_in {
        for &descriptor in &table.descriptors {
            // SAFETY: an `Uninherited` owns the number, which stays open, and expects this.
            unsafe { libc::dup3(stand_in.as_raw_fd(), descriptor, libc::O_CLOEXEC) };
        }
    }
    table.clear();
    if let Some((_reader, mut writer)) = pipe {
        // If it fails, the parent's wait runs out.
        let _ = writer.write(&[0]);
        mem::forget(writer);
    }
}

/// A descriptor that leads nowhere in a forked child, which so holds no port or lock of its parent.
///
/// ```
/// let listener = ndwire_transport::Uninherited::new(|| std::net::TcpListener::bind("127.0.0.1:0"))?;
/// assert!(listener.local_addr()?.port() > 0);
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct Uninherited<T: AsFd = OwnedFd>(ManuallyDrop<T>);

impl<T: AsFd> Uninherited<T> {
    /// No fork happens during `open`, which must not block, fork, or make or drop another.
    pub fn new(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        install();
        let mut table = lock(&TABLE);
        let opened = open()?;
        if table.stand_in.is_none() {
            table.stand_in = Some(eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        }
        table.descriptors.push(opened.as_fd().as_raw_fd());
        Ok(Self(ManuallyDrop::new(opened)))
    }
}

impl<T: AsFd> Deref for Uninherited<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> AsFd for Uninherited<T> {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<T: AsFd> Drop for Uninherited<T> {
    fn drop(&mut self) {
        let (mut table, own) = (lock(&TABLE), self.as_fd().as_raw_fd());
        table.descriptors.retain(|&descriptor| descriptor != own);
        if table.descriptors.is_empty() {
            table.clear();
        }
        // SAFETY: nothing uses it after this. The lock is still held, so no fork comes between.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

/// A moment in this process's history of forks. It counts while any [`Uninherited`] is open.
#[derive(Clone, Copy)]
pub(crate) struct Epoch(u64);

impl Epoch {
    /// For the start of something's life. A fork that is under way may yet copy it.
    #[inline]
    pub fn start() -> Self {
        Self(EPOCH.load(Ordering::SeqCst) & !1)
    }

    /// For the end of that life, if there has been a fork since its start.
    #[inline]
    pub fn end_if_forked(self) -> Option<Self> {
        Some(Self(EPOCH.load(Ordering::SeqCst))).filter(|end| end.0 != self.0)
    }

    /// Whether a process lives that was forked between this and `end`.
    pub fn has_heirs(self, end: Self) -> bool {
        lock(&TABLE).heirs.iter().any(|heir| (self.0..=end.0).contains(&heir.forked_in))
    }

    /// Brings [`has_heirs`](Self::has_heirs) up to date.
    pub fn look_for_deaths() {
        lock(&TABLE).forget_dead_heirs();
    }
}
