//! Passes an engine between threads so that no committed message is left unsent.
//!
//! A publisher commits a message, and then one of three things holds:
//!
//! - It gets the engine and sends the message itself.
//! - Another thread has the engine. The publisher knocks, and that thread takes one more turn.
//! - A turn is promised soon. The turn that ends the promise sends the message.

use std::sync::{PoisonError, TryLockError};

use crate::sync::{AtomicBool, AtomicU64, Mutex, MutexGuard, Ordering, barrier, fence};

const NOBODY: u64 = 0;

pub(crate) struct Handover<E> {
    engine: Mutex<E>,
    knocked: AtomicBool,
    /// The thread that has promised a turn. It alone can rely on that without a fence.
    promised_by: AtomicU64,
}

impl<E> Handover<E> {
    pub fn new(engine: E) -> Self {
        let (knocked, promised_by) = (AtomicBool::new(false), AtomicU64::new(NOBODY));
        Self { engine: Mutex::new(engine), knocked, promised_by }
    }

    pub fn lock(&self) -> MutexGuard<'_, E> {
        self.engine.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, E>> {
        match self.engine.try_lock() {
            Ok(engine) => Some(engine),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// The engine, or `None` if its holder is now bound to take another turn.
    #[inline]
    pub fn lock_or_knock(&self) -> Option<MutexGuard<'_, E>> {
        self.try_lock().or_else(|| {
            self.knocked.swap(true, Ordering::Release);
            // Pairs with the fence in `unlock`: the holder sees the knock, or this sees it gone.
            fence(Ordering::SeqCst);
            self.try_lock()
        })
    }

    /// Starts a turn, before it reads any log. With `promise`, the holder undertakes to have
    /// another turn taken soon. Returns whether a publisher relies on this turn to send.
    #[inline]
    pub fn begin_turn(&self, _held: &MutexGuard<'_, E>, promise: bool) -> bool {
        let was_knocked =
            self.knocked.load(Ordering::Relaxed) && self.knocked.swap(false, Ordering::Acquire);
        let promised_by = self.promised_by.load(Ordering::Relaxed);
        if (promised_by != NOBODY) != promise {
            let own = barrier::thread_token();
            self.promised_by.store(if promise { own } else { NOBODY }, Ordering::Relaxed);
            // Pairs with the fences in `is_promised`: this turn sees the commit, or the publisher
            // sees that the promise has ended.
            if promise || promised_by == own { fence(Ordering::SeqCst) } else { barrier::heavy() }
        }
        was_knocked || promised_by != NOBODY
    }

    /// Whether a turn is still to come that will see what this thread has committed.
    #[inline(always)]
    pub fn is_promised(&self) -> bool {
        barrier::light();
        self.promised_by.load(Ordering::Relaxed) == barrier::thread_token() || {
            fence(Ordering::SeqCst);
            self.promised_by.load(Ordering::Relaxed) != NOBODY
        }
    }

    /// Lets go of the engine. If this returns true, the caller must have another turn taken.
    #[inline]
    #[must_use]
    pub fn unlock(&self, engine: MutexGuard<'_, E>) -> bool {
        drop(engine);
        fence(Ordering::SeqCst);
        self.knocked.load(Ordering::Relaxed)
    }
}

#[cfg(all(test, ndwire_loom))]
mod models {
    use std::sync::Arc;

    use loom::thread;

    use super::*;
    use crate::sync::AtomicU64;

    #[derive(Default)]
    struct Engine {
        sent: [u64; 2],
        alarm_is_set: bool,
    }

    struct World {
        handover: Handover<Engine>,
        committed: [AtomicU64; 2],
    }

    impl World {
        fn new() -> Arc<Self> {
            let committed = [AtomicU64::new(0), AtomicU64::new(0)];
            Arc::new(Self { handover: Handover::new(Engine::default()), committed })
        }

        /// It reads the logs of others only if it is told to, since their outlets may rest.
        fn turn(&self, mut engine: MutexGuard<'_, Engine>, own: Option<usize>, promise: bool) {
            let reads_all = self.handover.begin_turn(&engine, promise);
            for log in (0..2).filter(|&log| reads_all || own == Some(log)) {
                engine.sent[log] = self.committed[log].load(Ordering::Acquire);
            }
            engine.alarm_is_set = promise;
            self.unlock(engine);
        }

        fn unlock(&self, engine: MutexGuard<'_, Engine>) {
            if self.handover.unlock(engine)
                && let Some(engine) = self.handover.try_lock()
            {
                self.turn(engine, None, false);
            }
        }

        fn offer(&self, log: usize, position: u64, in_burst: bool) {
            self.committed[log].store(position, Ordering::Release);
            if !(in_burst && self.handover.is_promised())
                && let Some(engine) = self.handover.lock_or_knock()
            {
                self.turn(engine, Some(log), in_burst);
            }
        }

        fn spawn(self: &Arc<Self>, work: fn(&Self)) -> thread::JoinHandle<()> {
            let world = self.clone();
            thread::spawn(move || work(&world))
        }

        fn assert_nothing_is_stranded(&self, expected: [u64; 2]) {
            let engine = self.handover.lock();
            assert!(engine.sent == expected || engine.alarm_is_set, "{:?}", engine.sent);
        }
    }

    #[test]
    fn two_publishers_and_a_background_turn_strand_nothing() {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(4);
        model.check(|| {
            let world = World::new();
            let others = [
                world.spawn(|world| world.offer(1, 1, false)),
                world.spawn(|world| world.turn(world.handover.lock(), None, false)),
            ];
            world.offer(0, 1, false);
            others.into_iter().for_each(|other| other.join().unwrap());
            world.assert_nothing_is_stranded([1, 1]);
        });
    }

    #[test]
    fn a_holder_that_takes_no_turn_still_answers_a_knock() {
        loom::model(|| {
            let world = World::new();
            let holder = world.spawn(|world| world.unlock(world.handover.lock()));
            world.offer(0, 1, false);
            holder.join().unwrap();
            world.assert_nothing_is_stranded([1, 0]);
        });
    }

    #[test]
    fn a_burst_that_races_with_the_end_of_its_promise_strands_nothing() {
        loom::model(|| {
            let world = World::new();
            let background = world.spawn(|world| world.turn(world.handover.lock(), None, false));
            (1..=3).for_each(|position| world.offer(0, position, true));
            background.join().unwrap();
            world.assert_nothing_is_stranded([3, 0]);
        });
    }
}
