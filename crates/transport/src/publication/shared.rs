//! A publication that several threads offer to.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use crossbeam_queue::ArrayQueue;
use crossbeam_utils::sync::{Parker, Unparker};
use ndwire_protocol::Event;

use super::Publication;
use super::combiner::{Combiner, Outcome, Queue};
use crate::link::Writes;
use crate::stats::Meter;
use crate::sys::{Homebound, Thread};
use crate::{Deadline, Interrupt, OfferError, OpenError, SendError, Stall, StreamStats, TooLong};

const MAX_QUEUED: usize = 4096;
const MAX_QUEUED_LEN: usize = 16 << 20;
const MAX_FAILURES: usize = 256;
/// A longer buffer is not kept for another message.
const MAX_SPARE_LEN: usize = 16 << 10;
/// A thread that waits lets go of the publication this often.
const TURN: Duration = Duration::from_millis(5);
const RETRY: Duration = Duration::from_micros(50);

/// Finished messages that wait for the thread which has the publication.
struct Messages {
    queue: ArrayQueue<Vec<u8>>,
    spare: ArrayQueue<Vec<u8>>,
    len: AtomicUsize,
}

impl Queue for Messages {
    type Item = Vec<u8>;

    fn pop(&self) -> Option<Vec<u8>> {
        self.queue.pop()
    }

    fn retire(&self, message: Vec<u8>) {
        self.len.fetch_sub(message.len(), Ordering::Relaxed);
        if message.capacity() <= MAX_SPARE_LEN {
            drop(self.spare.push(message));
        }
    }
}

impl Messages {
    fn push(&self, bytes: &[u8]) -> Result<(), OfferError> {
        if self.len.load(Ordering::Relaxed) >= MAX_QUEUED_LEN || self.queue.is_full() {
            return Err(OfferError::BackPressure);
        }
        let mut copy = self.spare.pop().unwrap_or_default();
        copy.clear();
        copy.extend_from_slice(bytes);
        self.len.fetch_add(bytes.len(), Ordering::Relaxed);
        self.queue.push(copy).map_err(|refused| {
            self.retire(refused);
            OfferError::BackPressure
        })
    }
}

struct Shared {
    combiner: Combiner<Publication, Messages>,
    max_offer_len: usize,
    /// What queued messages have met. Each fails one later call.
    failures: ArrayQueue<OfferError>,
    stop: AtomicBool,
}

impl Shared {
    /// A message that meets a loss stays queued, as the loss is about earlier ones.
    fn write(&self, publication: &mut Publication, message: &[u8]) -> Outcome {
        let Err(error) = publication.offer(message) else { return Outcome::Taken };
        let outcome = if matches!(error, OfferError::TooLong(_) | OfferError::NoMemory(_)) {
            Outcome::Taken
        } else {
            Outcome::Blocked
        };
        if !error.is_transient() {
            drop(self.failures.push(error));
        }
        outcome
    }

    fn check(&self) -> Result<(), OfferError> {
        self.failures.pop().map_or(Ok(()), Err)
    }

    /// Sends the queue whenever a full log has stopped the thread that had the publication.
    fn help(&self, parker: &Parker) {
        while !self.stop.load(Ordering::Acquire) {
            let wait = |publication: &mut Publication, is_drained: bool| {
                if !is_drained {
                    publication.wait_for_room(TURN)
                }
            };
            if self.combiner.visit(|it, message| self.write(it, message), wait).1 {
                thread::sleep(RETRY);
            } else {
                parker.park();
            }
        }
    }
}

struct Owner {
    shared: Arc<Shared>,
    meter: Arc<Meter>,
    helper: Option<Thread>,
    unparker: Unparker,
    linger: Duration,
    interrupt: Option<Interrupt>,
}

/// A [`Publication`] that any number of threads use at once. Clone it for each.
///
/// An offer takes no lock that it would wait for: it writes the log if nobody else is doing so, and
/// otherwise leaves its message in a lock-free queue. Each thread's messages keep their order.
#[derive(Clone)]
pub struct SharedPublication(Arc<Homebound<Owner>>);

impl Publication {
    /// Lets several threads use the publication.
    pub fn into_shared(self) -> Result<SharedPublication, OpenError> {
        self.link.check()?;
        let (max_offer_len, linger) =
            (self.max_offer_len().min(MAX_QUEUED_LEN), self.linger.unwrap_or_default());
        let messages = Messages {
            queue: ArrayQueue::new(MAX_QUEUED),
            spare: ArrayQueue::new(MAX_QUEUED),
            len: AtomicUsize::new(0),
        };
        let (failures, stop, interrupt) =
            (ArrayQueue::new(MAX_FAILURES), AtomicBool::new(false), self.interrupt.clone());
        let meter = self.meter.share();
        let shared = Arc::new(Shared {
            combiner: Combiner::new(self, messages),
            max_offer_len,
            failures,
            stop,
        });
        let parker = Parker::new();
        let unparker = parker.unparker().clone();
        let helper = Thread::spawn(c"ndwire-shared", {
            let shared = shared.clone();
            move || shared.help(&parker)
        })?;
        let owner = Owner { shared, meter, helper: Some(helper), unparker, linger, interrupt };
        Ok(SharedPublication(Arc::new(Homebound::new(owner))))
    }
}

impl SharedPublication {
    /// Sends `message`, or queues it, if that needs no waiting. A queued message waits for a
    /// subscriber if there is none; one that is then refused fails the next call.
    pub fn offer(&self, message: &[u8]) -> Result<(), OfferError> {
        let (shared, len) = (&*self.0.get()?.shared, message.len());
        shared.check()?;
        if len > shared.max_offer_len {
            return Err(TooLong::ForOffer { len, limit: shared.max_offer_len }.into());
        }
        let direct = |publication: &mut Publication| publication.offer(message);
        let (outcome, needs_help) = shared.combiner.offer(
            |it, queued| shared.write(it, queued),
            direct,
            |queue| queue.push(message),
        );
        self.0.call_helper_if(needs_help);
        outcome.unwrap_or(Err(OfferError::BackPressure))
    }

    /// Like [`Publication::send`]. While a long message is being written, offers are queued.
    pub fn send(&self, message: &[u8], deadline: impl Into<Deadline>) -> Result<(), SendError> {
        if message.len() <= self.0.shared.max_offer_len {
            match self.offer(message) {
                Err(error) if error.is_transient() => {}
                outcome => return outcome.map_err(SendError::from_offer),
            }
        }
        self.0
            .get()?
            .alone(deadline.into(), |publication, deadline| publication.send(message, deadline))
    }

    /// Like [`Publication::wait_for`].
    pub fn wait_for(&self, count: usize, deadline: impl Into<Deadline>) -> Result<(), SendError> {
        // It lets go in between, so that other threads' messages go out meanwhile.
        let mut slices = deadline.into().slices();
        loop {
            let slice = slices.next_slice().min(TURN);
            match self
                .0
                .get()?
                .alone(slice.into(), |publication, _| publication.wait_for(count, slice))
            {
                Err(SendError::TimedOut(_)) if slices.goes_on(0) => {}
                outcome => return outcome,
            }
        }
    }

    /// Waits until every message that was taken before this call has reached every subscriber.
    /// Offers are queued meanwhile.
    pub fn flush(&self, deadline: impl Into<Deadline>) -> Result<(), SendError> {
        self.0.get()?.alone(deadline.into(), |publication, deadline| publication.flush(deadline))
    }

    /// Like [`Publication::stats`]. Messages count once they have left the queue.
    pub fn stats(&self) -> StreamStats {
        self.0.get().map(|owner| owner.meter.read()).unwrap_or_default()
    }

    /// Like [`Publication::next_event`]. It gives nothing while another thread is writing.
    pub fn next_event(&self) -> Option<Event> {
        let shared = &*self.0.get().ok()?.shared;
        let (event, needs_help) =
            shared.combiner.visit(|it, queued| shared.write(it, queued), |it, _| it.next_event());
        self.0.call_helper_if(needs_help);
        event.flatten()
    }
}

impl Owner {
    fn call_helper_if(&self, needs_help: bool) {
        if needs_help {
            self.unparker.unpark();
        }
    }

    /// Runs `work` with the publication, once all that is queued has gone into the log.
    fn alone(
        &self,
        deadline: Deadline,
        work: impl FnOnce(&mut Publication, Deadline) -> Result<(), SendError>,
    ) -> Result<(), SendError> {
        let (shared, deadline, mut work) = (&*self.shared, deadline.fixed(), Some(work));
        let mut slices = deadline.slices();
        loop {
            let attempt = |publication: &mut Publication, is_drained: bool| {
                shared.check().map_err(SendError::from_offer)?;
                match work.take_if(|_| is_drained) {
                    Some(work) => work(publication, deadline).map(|()| true),
                    None => {
                        publication.wait_for_room(TURN);
                        Ok(false)
                    }
                }
            };
            let (outcome, needs_help) =
                shared.combiner.visit(|it, queued| shared.write(it, queued), attempt);
            self.call_helper_if(needs_help);
            match outcome.transpose()? {
                Some(true) => return Ok(()),
                Some(false) => {}
                None => thread::sleep(RETRY),
            }
            if self.interrupt.as_ref().is_some_and(Interrupt::is_set) {
                return Err(SendError::Interrupted);
            }
            if !slices.goes_on(shared.combiner.written()) {
                return Err(SendError::TimedOut(Stall::BackPressure));
            }
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Release);
        self.call_helper_if(true);
        self.helper.take().into_iter().for_each(Thread::join);
        while let Err(error) = self.alone(Deadline::Stalled(self.linger), |_, _| Ok(())) {
            tracing::warn!(
                "a shared publication was dropped before its messages had arrived: {error}"
            );
            if matches!(error, SendError::TimedOut(_) | SendError::Interrupted) {
                let cut_short = |publication: &mut Publication, _| {
                    publication.link.mark_cut_short();
                    publication.linger = None;
                };
                self.shared.combiner.visit(|_, _| Outcome::Blocked, cut_short);
                break;
            }
        }
    }
}

impl fmt::Debug for SharedPublication {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SharedPublication")
    }
}
