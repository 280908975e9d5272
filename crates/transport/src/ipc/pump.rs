//! A thread that writes owned messages as room appears, and ends when none is left.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use ndwire_protocol::Audience;

use super::WAKE_CHECK_INTERVAL;
use super::memory::Ending;
use super::publisher::Publisher;
use crate::events::Events;
use crate::link::Untaken;
use crate::sync::lock;
use crate::sys::{Bell, Thread};
use crate::{OfferError, TooLong};

/// What the thread and the publication's user tell each other.
#[derive(Default)]
pub(super) struct Board {
    pub messages: VecDeque<(Vec<Bytes>, usize)>,
    pub events: Events,
    pub audience: Audience,
    pub progress: u64,
    pub must_stop: bool,
    pub is_cut_short: bool,
    /// The publisher, while the thread is not running.
    pub publisher: Option<Box<Publisher>>,
}

impl Board {
    pub fn ending(&self) -> Ending {
        if self.messages.is_empty() && !self.is_cut_short {
            Ending::Finished
        } else {
            Ending::Aborted
        }
    }
}

pub(super) struct Pump {
    pub board: Mutex<Board>,
    /// Rings when the board has changed.
    pub bell: Bell,
}

impl Pump {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { board: Mutex::default(), bell: Bell::new()? }))
    }

    /// Starts the thread, which puts the publisher on the board at its end.
    pub fn start(self: &Arc<Self>, publisher: Box<Publisher>) -> Result<Thread, Box<Publisher>> {
        let (pump, parcel) = (self.clone(), Arc::new(Mutex::new(Some(publisher))));
        let theirs = parcel.clone();
        let run = move || {
            let publisher = lock(&theirs).take();
            publisher.into_iter().for_each(|publisher| pump.run(publisher));
        };
        let thread = Thread::spawn(c"ndwire-owned", run);
        thread.map_err(|error| {
            tracing::warn!("cannot start the thread that sends owned messages: {error}");
            lock(&parcel).take().expect("only the thread takes it")
        })
    }

    fn run(&self, mut publisher: Box<Publisher>) {
        let mut events = Events::default();
        loop {
            publisher.queued_count = lock(&self.board).messages.len() as u64;
            let (audience, progress) = (publisher.update(&mut events), publisher.progress());
            let mut board = lock(&self.board);
            let has_lost_all = events.has_lost_messages() && audience.count == 0;
            let dropped = has_lost_all.then(|| std::mem::take(&mut board.messages));
            events.move_to(&mut board.events);
            (board.audience, board.progress) = (audience, progress);
            self.bell.ring();
            let Some((parts, len)) = board.messages.front().filter(|_| !board.must_stop).cloned()
            else {
                if board.must_stop {
                    publisher.end(board.ending());
                }
                publisher.queued_count = 0;
                board.publisher = Some(publisher);
                drop((board, dropped));
                return;
            };
            drop(board);
            let outcome = audience.limits.ok_or(OfferError::NotConnected).and_then(|limits| {
                TooLong::check_peer(len, limits)?;
                publisher.append(&parts, len).map_err(|cause: Untaken| cause.into())
            });
            match outcome {
                Err(error) if error.is_transient() => {
                    publisher.sleep(progress, WAKE_CHECK_INTERVAL)
                }
                outcome => {
                    outcome.err().into_iter().for_each(|error| events.refuse(error));
                    lock(&self.board).messages.pop_front();
                }
            }
        }
    }
}
