//! Asks the node for its status, in portions and with rests, so that no amount of asking slows it.

use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use crate::NodeStatus;
use crate::node::services::Mailbox;

const PATIENCE: Duration = Duration::from_secs(2);
/// The node serves its clients between two portions.
const MODELS_PER_PORTION: usize = 64;
/// After each status the node rests this many times as long as it worked, within these bounds.
const REST_FACTOR: u32 = 100;
const SHORTEST_REST: Duration = Duration::from_millis(10);
const LONGEST_REST: Duration = Duration::from_secs(1);

/// A status with some of the models, the name to go on after, and the time that it took.
type Portion = (NodeStatus, Option<String>, Duration);

pub(super) struct Observer {
    mailbox: Mailbox,
    rested_at: Instant,
    /// A question that the node has yet to get to. No other is put meanwhile.
    overdue: Option<Receiver<Portion>>,
}

impl Observer {
    pub fn new(mailbox: Mailbox) -> Self {
        Self { mailbox, rested_at: Instant::now(), overdue: None }
    }

    /// `None` if the node does not answer in time.
    pub fn status(&mut self) -> Option<NodeStatus> {
        if self.overdue.as_ref().is_some_and(|it| matches!(it.try_recv(), Err(TryRecvError::Empty)))
        {
            return None;
        }
        thread::sleep(self.rested_at.saturating_duration_since(Instant::now()));
        let (mut status, mut last, mut work) = self.ask(String::new())?;
        while let Some(after) = last {
            let (more, next, more_work) = self.ask(after)?;
            status.models.extend(more.models);
            (last, work) = (next, work + more_work);
        }
        self.rested_at = Instant::now() + (work * REST_FACTOR).clamp(SHORTEST_REST, LONGEST_REST);
        Some(status)
    }

    fn ask(&mut self, after: String) -> Option<Portion> {
        let (sender, receiver) = mpsc::channel();
        self.mailbox.post(move |server| {
            let began_at = Instant::now();
            let models = Vec::from_iter(server.catalog.after(&after).take(MODELS_PER_PORTION));
            let last = models.get(MODELS_PER_PORTION - 1).map(|model| model.name.clone());
            drop(sender.send((server.status(models), last, began_at.elapsed())));
        });
        let portion = receiver.recv_timeout(PATIENCE).ok();
        self.overdue = portion.is_none().then_some(receiver);
        portion
    }
}
