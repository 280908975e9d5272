//! Lets many threads feed one writer without waiting for each other.
//!
//! A thread that finds the writer taken queues its message and knocks. The thread that has the
//! writer then empties the queue, or says that it needs help to.

use crate::handover::Handover;
use crate::sync::{AtomicU64, MutexGuard, Ordering};

/// A thread writes at most this many messages of others before it asks for help.
const MAX_WRITTEN_FOR_OTHERS: usize = if cfg!(all(test, ndwire_loom)) { 1 } else { 8192 };

pub(super) trait Queue {
    type Item;

    fn pop(&self) -> Option<Self::Item>;
    fn retire(&self, item: Self::Item);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Taken,
    Blocked,
}

struct Held<W, T> {
    writer: W,
    /// Has left the queue, and found no room.
    blocked: Option<T>,
}

/// Methods return, beside their result, whether someone must call [`visit`](Self::visit) later.
pub(super) struct Combiner<W, Q: Queue> {
    handover: Handover<Held<W, Q::Item>>,
    queue: Q,
    written: AtomicU64,
}

impl<W, Q: Queue> Combiner<W, Q> {
    pub fn new(writer: W, queue: Q) -> Self {
        Self {
            handover: Handover::new(Held { writer, blocked: None }),
            queue,
            written: AtomicU64::new(0),
        }
    }

    /// How many queued messages have been written.
    pub fn written(&self) -> u64 {
        self.written.load(Ordering::Relaxed)
    }

    /// Calls `direct` if the writer is free and nothing is queued, and `enqueue` if it is taken.
    /// Gives `None` if queued messages are in the way.
    #[inline]
    pub fn offer<E>(
        &self,
        mut write: impl FnMut(&mut W, &Q::Item) -> Outcome,
        direct: impl FnOnce(&mut W) -> Result<(), E>,
        enqueue: impl FnOnce(&Q) -> Result<(), E>,
    ) -> (Option<Result<(), E>>, bool) {
        if let Some(held) = self.handover.try_lock() {
            return self
                .turn(held, &mut write, |writer, is_drained| is_drained.then(|| direct(writer)));
        }
        let queued = enqueue(&self.queue);
        (Some(queued), self.visit(write, |_, _| ()).1)
    }

    /// Empties the queue as far as there is room, and calls `work` with whether it is empty.
    /// Gives `None` if another thread has the writer, and is now bound to do the former.
    pub fn visit<T>(
        &self,
        mut write: impl FnMut(&mut W, &Q::Item) -> Outcome,
        work: impl FnOnce(&mut W, bool) -> T,
    ) -> (Option<T>, bool) {
        let Some(held) = self.handover.lock_or_knock() else { return (None, false) };
        let (outcome, needs_help) = self.turn(held, &mut write, work);
        (Some(outcome), needs_help)
    }

    #[inline]
    fn turn<'a, T>(
        &'a self,
        mut held: MutexGuard<'a, Held<W, Q::Item>>,
        write: &mut impl FnMut(&mut W, &Q::Item) -> Outcome,
        work: impl FnOnce(&mut W, bool) -> T,
    ) -> (T, bool) {
        let mut budget = MAX_WRITTEN_FOR_OTHERS;
        let mut is_drained = self.drain(&mut held, write, &mut budget);
        let outcome = work(&mut held.writer, is_drained);
        while self.handover.unlock(held) && is_drained {
            // Whoever has taken it meanwhile answers the knock.
            let Some(again) = self.handover.try_lock() else { break };
            held = again;
            is_drained = self.drain(&mut held, write, &mut budget);
        }
        (outcome, !is_drained)
    }

    #[inline]
    fn drain(
        &self,
        held: &mut MutexGuard<'_, Held<W, Q::Item>>,
        write: &mut impl FnMut(&mut W, &Q::Item) -> Outcome,
        budget: &mut usize,
    ) -> bool {
        self.handover.begin_turn(held, false);
        while let Some(item) = held.blocked.take().or_else(|| self.queue.pop()) {
            if *budget == 0 || write(&mut held.writer, &item) == Outcome::Blocked {
                held.blocked = Some(item);
                return false;
            }
            *budget -= 1;
            self.queue.retire(item);
            self.written.store(self.written() + 1, Ordering::Relaxed);
        }
        true
    }
}

#[cfg(all(test, ndwire_loom))]
mod models {
    use std::sync::Arc;

    use loom::thread;

    use super::*;

    /// Stands in for crossbeam's queue, with no more ordering than that promises: each thread
    /// has a lane, which counts its messages.
    struct Lanes {
        pushed: [AtomicU64; 3],
        popped: [AtomicU64; 3],
    }

    impl Queue for Lanes {
        type Item = usize;

        fn pop(&self) -> Option<usize> {
            let waits = |&lane: &usize| {
                self.popped[lane].load(Ordering::Relaxed)
                    < self.pushed[lane].load(Ordering::Acquire)
            };
            let lane = (0..3).find(waits)?;
            self.popped[lane].fetch_add(1, Ordering::Relaxed);
            Some(lane)
        }

        fn retire(&self, _: usize) {}
    }

    /// What each lane has written, and whether any queued message has been tried.
    type Log = [u64; 4];

    /// The first queued message finds no room if it is lane 1's.
    fn write(log: &mut Log, lane: &usize) -> Outcome {
        if std::mem::replace(&mut log[3], 1) == 0 && *lane == 1 {
            return Outcome::Blocked;
        }
        log[*lane] += 1;
        Outcome::Taken
    }

    /// Returns how many offers were taken, and whether help was asked for.
    fn offer(combiner: &Combiner<Log, Lanes>, lane: usize, count: u64) -> (u64, bool) {
        (0..count).fold((0, false), |(taken, asked), _| {
            let direct = |log: &mut Log| {
                assert_eq!(log[lane], taken, "a message overtook one of its own thread");
                log[lane] += 1;
                Ok::<(), ()>(())
            };
            let enqueue = |lanes: &Lanes| {
                lanes.pushed[lane].fetch_add(1, Ordering::Release);
                Ok(())
            };
            let (outcome, needs_help) = combiner.offer(write, direct, enqueue);
            (taken + u64::from(outcome.is_some()), asked || needs_help)
        })
    }

    fn check(counts: [u64; 3], preemption_bound: usize) {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(preemption_bound);
        model.check(move || {
            let zeros = || std::array::from_fn(|_| AtomicU64::new(0));
            let combiner =
                Arc::new(Combiner::new([0; 4], Lanes { pushed: zeros(), popped: zeros() }));
            let others = [1, 2].map(|lane| {
                let combiner = combiner.clone();
                thread::spawn(move || offer(&combiner, lane, counts[lane]))
            });
            let own = offer(&combiner, 0, counts[0]);
            let [first, second] = others.map(|other| other.join().unwrap());
            let mut needs_help = own.1 || first.1 || second.1;
            while needs_help {
                needs_help = combiner.visit(write, |_, _| ()).1;
            }
            assert_eq!(combiner.handover.lock().writer[..3], [own.0, first.0, second.0]);
        });
    }

    #[test]
    fn three_threads_strand_nothing() {
        check([1, 1, 1], 3);
    }

    #[test]
    fn each_thread_keeps_its_order() {
        check([2, 2, 0], 3);
    }
}
