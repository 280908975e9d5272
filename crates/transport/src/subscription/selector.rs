//! One thread's wait for several subscriptions.

use std::fmt;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Subscription;
use crate::link::Reads;
use crate::sys::{Bell, Origin};
use crate::wait::{Marks, Pacer, Pause, Wait};
use crate::{Deadline, OpenError, Options, RecvError};

/// Waits for any of several subscriptions, or for another thread, as a subscription waits for
/// itself: it spins and then sleeps, and does their I/O meanwhile.
///
/// ```
/// # use ndwire_transport::{Options, Publication, Selector, Subscription};
/// # let timeout = std::time::Duration::from_secs(5);
/// let mut both = [Subscription::open("udp://127.0.0.1:0", 1)?, Subscription::open("ipc://selected", 1)?];
/// let mut selector = Selector::new(&Options::default())?;
/// selector.waker().wake();
/// assert_eq!(selector.wait(&mut both, timeout)?, None);
///
/// let _publication = Publication::open("ipc://selected", 1)?;
/// assert_eq!(selector.wait(&mut both, timeout)?, Some(1));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Selector {
    pacer: Pacer,
    waker: Waker,
    /// Who is asked first next time, so that a busy one starves no other.
    turn: usize,
    origin: Origin,
}

/// Ends a [`Selector`]'s wait, or its next one, from any thread.
#[derive(Clone)]
pub struct Waker(Arc<(AtomicBool, Bell)>);

impl Waker {
    /// Ends the wait. A forked child cannot end its parent's.
    pub fn wake(&self) {
        let (is_set, bell) = &*self.0;
        is_set.store(true, Ordering::Release);
        bell.ring();
    }
}

impl Selector {
    /// A selector that waits as `options` say.
    pub fn new(options: &Options) -> Result<Self, OpenError> {
        let waker = Waker(Arc::new((AtomicBool::new(false), Bell::new()?)));
        Ok(Self { pacer: Pacer::new(options), waker, turn: 0, origin: Origin::here() })
    }

    /// A handle for other threads.
    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }

    /// The index of a subscription that has a message or an event, or `None` if it was woken.
    /// A sleeping thread hears the first subscription soonest.
    pub fn wait(
        &mut self,
        subscriptions: &mut [Subscription],
        deadline: impl Into<Deadline>,
    ) -> Result<Option<usize>, RecvError> {
        self.origin.check()?;
        subscriptions.iter().try_for_each(|it| it.link.check())?;
        let (mut wait, count) = (Wait::new(deadline), subscriptions.len());
        let (is_woken, bell) = &*self.waker.0;
        loop {
            if is_woken.load(Ordering::Relaxed) && is_woken.swap(false, Ordering::Acquire) {
                return Ok(None);
            }
            let mut in_turn = (0..count).map(|step| (self.turn + step) % count);
            if let Some(index) = in_turn.find(|&index| subscriptions[index].link.refresh()) {
                self.turn = index + 1;
                return Ok(Some(index));
            }
            let activity = subscriptions.iter().map(|it| it.link.activity()).sum();
            match self.pacer.pause(&mut wait, Marks { progress: activity, activity })? {
                Pause::Spin => {}
                Pause::Yield => self.pacer.yield_core(),
                Pause::SleepUntil(until) => {
                    if let [first, others @ ..] = subscriptions {
                        others.iter_mut().for_each(Subscription::arm);
                        let bells = others.iter().map(AsFd::as_fd).chain([bell.as_fd()]);
                        first.link.sleep(&Vec::from_iter(bells), until);
                        bell.silence();
                    } else {
                        bell.sleep(&[], until - crate::clock::now());
                    }
                    self.pacer.woke(&wait);
                    continue;
                }
            }
            subscriptions.iter_mut().for_each(|it| it.link.poll());
        }
    }
}

impl fmt::Debug for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Selector")
    }
}

impl fmt::Debug for Waker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Waker")
    }
}
