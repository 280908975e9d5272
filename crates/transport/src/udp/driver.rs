//! Lets callers and the background thread take turns at one engine.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ndwire_protocol::Time;
use smallvec::SmallVec;

use super::engine::{Engine, OutletKey};
use super::watch::{HandOver, TOKEN, Watch};
use super::wire::{Sealing, Wire};
use crate::clock;
use crate::handover::Handover;
use crate::sync::MutexGuard;
use crate::sys::{Bell, Origin, Socket};

/// How often a thread that waits on another port looks for the answer to a probe.
const TEND_INTERVAL: Duration = Duration::from_micros(20);
/// A holder takes this many turns for others before it calls in the background thread.
const MAX_KNOCKS_ANSWERED: usize = 4;

/// Why a thread runs the engine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    /// It has committed frames.
    Send,
    /// It has committed frames and expects to commit more: another turn is promised.
    Burst,
    /// It is waiting for a message or for room.
    Poll,
    /// The same, in a loop.
    Spin,
    /// It has sent here, and is now waiting on another port.
    Tend,
}

struct State {
    engine: Engine,
    watch: Watch,
    /// Callers that are asleep on the socket.
    sleepers: Vec<Arc<Bell>>,
    /// The engine's changes when the sleepers were last woken.
    announced: u64,
}

type Held<'a> = MutexGuard<'a, State>;

pub(super) struct Driver {
    state: Handover<State>,
    socket: Arc<Socket>,
    background: mio::Waker,
    /// When a thread that has sent here should take a [`Turn::Tend`].
    tend_at: AtomicU64,
    origin: Origin,
}

impl Driver {
    pub fn new(
        socket: Socket,
        sealing: Option<Box<Sealing>>,
        registry: &mio::Registry,
    ) -> io::Result<Self> {
        let socket = Arc::new(socket);
        let state = Handover::new(State {
            engine: Engine::new(Wire::new(socket.clone(), sealing), socket.granted_receive_len()?),
            watch: Watch::new(registry.try_clone()?, socket.clone())?,
            sleepers: Vec::new(),
            announced: 0,
        });
        let background = mio::Waker::new(registry, TOKEN)?;
        let (tend_at, origin) = (AtomicU64::new(u64::MAX), Origin::here());
        Ok(Self { state, socket, background, tend_at, origin })
    }

    /// Has what was just committed to an outlet's log sent, by this thread or by the one that holds the engine.
    #[inline]
    pub fn send(&self, outlet: OutletKey, turn: Turn, now: Time) {
        if let Some(mut state) = self.state.lock_or_knock() {
            state.engine.outlets.wake(outlet);
            self.run(&mut state, turn, now);
            self.unlock(state);
        }
    }

    /// Takes a turn unless another thread is taking one, and returns the engine's changes.
    #[inline]
    pub fn try_turn(&self, turn: Turn, now: Time) -> Option<u64> {
        let mut state = self.state.try_lock()?;
        self.run(&mut state, turn, now);
        Some(self.unlock(state))
    }

    /// Looks at the engine.
    pub fn inspect<T>(&self, look: impl FnOnce(&mut Engine) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = look(&mut state.engine);
        self.unlock(state);
        outcome
    }

    /// Looks at the engine from a thread that must take no turn, since a turn drops users' buffers.
    pub fn peek(&self, look: impl FnOnce(&mut Engine)) {
        let mut state = self.state.lock();
        look(&mut state.engine);
        if let Some(state) = self.state.unlock(state).then(|| self.state.try_lock()).flatten() {
            self.call_in_background(state);
        }
    }

    /// Changes the engine, and takes a turn.
    pub fn change<T>(&self, change: impl FnOnce(&mut Engine) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = change(&mut state.engine);
        self.run(&mut state, Turn::Tend, clock::now());
        self.unlock(state);
        outcome
    }

    /// See [`Handover::is_promised`].
    #[inline(always)]
    pub fn is_promised(&self) -> bool {
        self.state.is_promised()
    }

    /// A thread that has forked still remembers its parent's ports.
    #[inline]
    pub fn needs_tending(&self, now: Time) -> bool {
        now.0 >= self.tend_at.load(Ordering::Relaxed) && !self.origin.is_inherited()
    }

    /// Sleeps until `until`, a packet, a timer or input on one of `others`, unless the engine's
    /// changes are past `seen`. Returns its changes.
    pub fn sleep(
        &self,
        bell: &Arc<Bell>,
        others: &[BorrowedFd<'_>],
        seen: u64,
        until: Time,
    ) -> u64 {
        let (mut state, now) = (self.state.lock(), clock::now());
        self.run(&mut state, Turn::Poll, now);
        let wake_at = until.min(state.engine.deadline(now));
        if state.engine.changes == seen && wake_at > now {
            state.sleepers.push(bell.clone());
            state.watch.leave_until(now, wake_at + HandOver::USUAL.span, false);
            self.unlock(state);
            let watched = others.iter().copied().chain([self.socket.as_fd()]);
            bell.sleep(&SmallVec::<_, 3>::from_iter(watched), wake_at - now);
            state = self.state.lock();
            state.sleepers.retain(|sleeper| !Arc::ptr_eq(sleeper, bell));
            self.run(&mut state, Turn::Poll, clock::now());
        }
        self.unlock(state)
    }

    /// Changes the engine, and leaves it to the background thread at once.
    pub fn leave(&self, change: impl FnOnce(&mut Engine)) {
        let (mut state, now) = (self.state.lock(), clock::now());
        self.run(&mut state, Turn::Poll, now);
        change(&mut state.engine);
        let (deadline, listens) = (state.engine.deadline(now), state.sleepers.is_empty());
        state.watch.leave_until(now, deadline, listens);
        self.unlock(state);
    }

    pub fn wake_background(&self) {
        self.background.wake().expect("an event descriptor can be written");
    }

    /// A turn of the background thread. Returns whether it should take another at once.
    pub fn background_turn(&self) -> bool {
        let (mut state, now) = (self.state.lock(), clock::now());
        let mut goes_on = false;
        if state.watch.is_due(now) {
            self.begin_turn(&mut state, false);
            let listens = state.sleepers.is_empty();
            let has_packets = state.engine.drain_socket(now);
            let deadline = state.engine.deadline(now);
            goes_on = listens && (has_packets || deadline <= now);
            state.watch.leave_until(
                now,
                if goes_on { now + HandOver::USUAL.span } else { deadline },
                listens,
            );
            self.tend_at.store(u64::MAX, Ordering::Relaxed);
        }
        self.unlock(state);
        goes_on
    }

    /// See [`Handover::begin_turn`].
    #[inline]
    fn begin_turn(&self, state: &mut Held<'_>, promise: bool) -> bool {
        let must_send = self.state.begin_turn(state, promise);
        if must_send {
            state.engine.look_at_logs();
        }
        must_send
    }

    #[inline]
    fn run(&self, state: &mut Held<'_>, turn: Turn, now: Time) {
        let must_send = self.begin_turn(state, turn == Turn::Burst);
        let State { engine, watch, .. } = &mut **state;
        let has_packets = match turn {
            Turn::Send | Turn::Burst | Turn::Tend => engine.send(now, turn == Turn::Tend),
            Turn::Spin if !must_send => engine.spin(now),
            Turn::Poll | Turn::Spin => engine.poll(now),
        };
        let deadline = engine.deadline(now);
        let is_unfinished = turn == Turn::Burst || has_packets || deadline <= now;
        watch.expect_caller(now, if is_unfinished { HandOver::QUICK } else { HandOver::USUAL });
        let tend_at = match turn {
            Turn::Burst => Time::ZERO,
            Turn::Tend if engine.may_be_in_flight() => now + TEND_INTERVAL,
            Turn::Send | Turn::Poll | Turn::Spin | Turn::Tend => deadline,
        };
        self.tend_at.store(tend_at.min(deadline).0, Ordering::Relaxed);
    }

    /// Wakes sleepers, answers knocks, and returns the engine's changes.
    #[inline]
    fn unlock<'a>(&'a self, mut state: Held<'a>) -> u64 {
        let mut answered = 0;
        loop {
            let changes = state.engine.changes;
            if std::mem::replace(&mut state.announced, changes) != changes {
                state.sleepers.iter().for_each(|sleeper| sleeper.ring());
            }
            let spent =
                (!state.engine.spent.is_empty()).then(|| std::mem::take(&mut state.engine.spent));
            let next = self.state.unlock(state).then(|| self.state.try_lock()).flatten();
            let Some(again) = next else { return changes };
            state = again;
            state.engine.spent.extend(spent.into_iter().flatten());
            if answered == MAX_KNOCKS_ANSWERED {
                return self.call_in_background(state);
            }
            self.run(&mut state, Turn::Send, clock::now());
            answered += 1;
        }
    }

    /// The turn that follows answers every knock so far, and any that comes before it.
    #[cold]
    fn call_in_background(&self, mut state: Held<'_>) -> u64 {
        state.watch.leave_until(clock::now(), Time::ZERO, false);
        state.engine.changes
    }
}
