//! Real forks.
#![allow(unsafe_code, reason = "fork is what is tested")]

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

/// A child that hangs is ended after this long.
const LIFETIME_SECONDS: u32 = 100;

/// Lets a parent and its child take turns.
pub struct Line(UnixStream);

impl Line {
    /// Lets the other side's [`hear`](Self::hear) return.
    pub fn say(&self) {
        (&self.0).write_all(&[0]).expect("the other side is there");
    }

    /// Waits for the other side's [`say`](Self::say).
    pub fn hear(&self) {
        (&self.0).read_exact(&mut [0]).expect("the other side gets this far");
    }
}

/// A forked process. Dropping it kills it.
pub struct Child {
    id: libc::pid_t,
    /// Leads to the child.
    pub line: Line,
}

/// Runs `work` in a forked child, on its copy of `value`. The parent gets its own back.
pub fn fork<T>(value: T, work: impl FnOnce(T, &Line)) -> (T, Child) {
    match split() {
        Ok(child) => (value, child),
        Err(line) => end_child(catch_unwind(AssertUnwindSafe(|| work(value, &line)))),
    }
}

/// Gives `work` a function that forks, and returns true in the child. Both finish `work`.
pub fn fork_within(work: impl FnOnce(&mut dyn FnMut() -> bool)) -> Child {
    let mut side = None;
    let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut || side.insert(split()).is_err())));
    match side.expect("the work forks") {
        Ok(child) => outcome.map_or_else(|panic| resume_unwind(panic), |()| child),
        Err(_) => end_child(outcome),
    }
}

/// In the child, the error is the line to its parent.
fn split() -> Result<Child, Line> {
    let [ours, theirs] = <[_; 2]>::from(UnixStream::pair().expect("a pair of sockets")).map(|it| {
        it.set_read_timeout(Some(Duration::from_secs(LIFETIME_SECONDS.into()))).expect("a socket");
        Line(it)
    });
    // SAFETY: the C library's allocator works in a child, which never returns to the harness.
    let id = unsafe { libc::fork() };
    assert!(id >= 0, "cannot fork");
    if id > 0 {
        return Ok(Child { id, line: ours });
    }
    drop(ours);
    // SAFETY: it only sets a timer.
    unsafe { libc::alarm(LIFETIME_SECONDS) };
    Err(theirs)
}

fn end_child(outcome: std::thread::Result<()>) -> ! {
    if let Some(message) = outcome.as_ref().err().and_then(|it| it.downcast_ref::<String>()) {
        // The harness has caught the panic's own report, in this copy of its memory.
        let _ = writeln!(std::io::stderr(), "in the child: {message}");
    }
    // SAFETY: it ends the process, and runs none of the harness's exit handlers.
    unsafe { libc::_exit(outcome.is_err().into()) }
}

impl Child {
    /// Waits for its end, and panics unless its work was done without a panic.
    pub fn succeeds(mut self) {
        assert_eq!(self.end(0), 0, "the child's status");
    }

    /// Kills it, and waits until it is gone.
    pub fn kill(&mut self) {
        self.end(libc::SIGKILL);
    }

    fn end(&mut self, signal: i32) -> i32 {
        let (id, mut status) = (std::mem::take(&mut self.id), -1);
        if id > 0 {
            // SAFETY: the id is still this child's, since nothing has waited for it.
            unsafe {
                libc::kill(id, signal);
                libc::waitpid(id, &raw mut status, 0);
            }
        }
        status
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}
