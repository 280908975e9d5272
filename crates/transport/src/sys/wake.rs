//! Ways to wake a thread.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use smallvec::SmallVec;

use super::Uninherited;

/// The kernel refuses spans that overflow, and no sleeper minds waking once a day.
fn timespec(span: Duration) -> Timespec {
    let span = span.min(Duration::from_secs(86_400));
    Timespec { tv_sec: span.as_secs() as i64, tv_nsec: span.subsec_nanos().into() }
}

/// Waits up to `span` for an event on any of `watched`. After a signal, none is ready.
pub(super) fn poll_descriptors(watched: &mut [PollFd<'_>], span: Duration) {
    const RETRY_INTERVAL: Duration = Duration::from_millis(5);
    // It fails at once without kernel memory, or with more descriptors than `RLIMIT_NOFILE`.
    if poll(watched, Some(&timespec(span))).is_err_and(|error| error != rustix::io::Errno::INTR) {
        std::thread::sleep(span.min(RETRY_INTERVAL));
        for descriptor in watched.chunks_mut(1) {
            let _ = poll(descriptor, Some(&timespec(Duration::ZERO)));
        }
    }
}

/// A descriptor that one thread can make readable at a time of its choice, without waking another.
pub(crate) struct Alarm(OwnedFd);

impl Alarm {
    pub fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Ok(Self(timerfd_create(TimerfdClockId::Monotonic, flags)?))
    }

    /// Replaces the earlier setting.
    pub fn ring_after(&self, span: Duration) {
        // Zero would switch it off.
        let it_value = timespec(span.max(Duration::from_nanos(1)));
        let setting = Itimerspec { it_interval: timespec(Duration::ZERO), it_value };
        timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &setting)
            .expect("the descriptor is a timer and the span is valid");
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A descriptor that is readable from when it is rung until it is silenced.
pub(crate) struct Bell(Uninherited);

impl Bell {
    pub fn new() -> io::Result<Self> {
        Self::adopt(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)
    }

    /// Takes the bell of another process.
    pub fn adopt(descriptor: OwnedFd) -> io::Result<Self> {
        Uninherited::new(|| Ok(descriptor)).map(Self)
    }

    pub fn ring(&self) {
        // It fails only when it is ringing already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        // It fails only when it is silent already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    /// Sleeps until the bell rings, one of `others` is readable, a signal arrives or `span` has
    /// passed.
    pub fn sleep(&self, others: &[BorrowedFd<'_>], span: Duration) {
        let all = std::iter::once(self.as_fd()).chain(others.iter().copied());
        let mut watched =
            SmallVec::<_, 4>::from_iter(all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        poll_descriptors(&mut watched, span);
        if !watched[0].revents().is_empty() {
            self.silence();
        }
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
