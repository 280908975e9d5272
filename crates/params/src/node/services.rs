//! What all models of a node share.

use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Receiver, Sender};

use ndwire_transport::Waker;

use super::budget::Budget;
use super::replies::Replies;
use super::server::Server;
use super::storage::Storage;
use crate::{Executor, Extensions, Refusal, RefusalKind};

pub(super) struct Services {
    pub replies: Replies,
    pub budget: Budget,
    pub executor: Executor,
    pub extensions: Extensions,
    pub mailbox: Mailbox,
    pub storage: Option<Storage>,
}

pub(super) type Letter = Box<dyn FnOnce(&mut Server) + Send>;

/// Lets other threads have something done on the node's own.
#[derive(Clone)]
pub(super) struct Mailbox(Sender<Letter>, Waker);

impl Mailbox {
    pub fn new(waker: Waker) -> (Self, Receiver<Letter>) {
        let (sender, receiver) = mpsc::channel();
        (Self(sender, waker), receiver)
    }

    /// It is dropped if the node has stopped.
    pub fn post(&self, letter: impl FnOnce(&mut Server) + Send + 'static) {
        drop(self.0.send(Box::new(letter)));
        self.1.wake();
    }
}

/// Runs what may call the user's code, and turns a panic into a refusal.
pub(super) fn guarded<T>(work: impl FnOnce() -> T) -> Result<T, Refusal> {
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(|cause| {
        let text =
            cause.downcast_ref::<String>().map(String::as_str).or(cause.downcast_ref().copied());
        RefusalKind::Failed
            .because(format!("code on the node has panicked: {}", text.unwrap_or("?")))
    })
}
