//! What has happened to a publication, until its user looks.

use std::collections::VecDeque;

use ndwire_protocol::{Event, EventKind};

use crate::OfferError;

const CAPACITY: usize = 4096;

/// A peer that could not connect never had a message, so those that wait may go to the next.
pub(crate) fn costs_messages(event: &Event) -> bool {
    event.is_loss() && !event.is_connection_failure()
}

/// A bounded queue that gives up arrivals and goodbyes before it gives up a loss.
#[derive(Default)]
pub(crate) struct Events {
    queue: VecDeque<Event>,
    losses: usize,
    /// Why a message that was being written in the background was dropped.
    refusal: Option<OfferError>,
}

impl Events {
    pub fn push(&mut self, event: Event) {
        // Nothing that a peer without the key has said may fail a stream that works.
        if event.kind == EventKind::Arrived && self.losses > 0 {
            self.losses -= self.queue.iter().filter(|it| it.is_connection_failure()).count();
            self.queue.retain(|event| !event.is_connection_failure());
        }
        if self.queue.len() == CAPACITY {
            let Some(index) = self.queue.iter().position(|event| !event.is_loss()) else { return };
            self.queue.remove(index);
        }
        self.losses += usize::from(event.is_loss());
        self.queue.push_back(event);
    }

    pub fn refuse(&mut self, cause: OfferError) {
        self.refusal.get_or_insert(cause);
    }

    pub fn pop(&mut self) -> Option<Event> {
        self.queue.pop_front().inspect(|event| self.losses -= usize::from(event.is_loss()))
    }

    pub fn has_lost_messages(&self) -> bool {
        self.queue.iter().any(costs_messages)
    }

    pub fn move_to(&mut self, other: &mut Self) {
        std::iter::from_fn(|| self.pop()).for_each(|event| other.push(event));
        self.refusal.take().into_iter().for_each(|cause| other.refuse(cause));
    }

    /// Fails with the first loss or refusal, and forgets it and what came before it.
    #[inline]
    pub fn check(&mut self) -> Result<(), OfferError> {
        if self.is_clear() { Ok(()) } else { self.fail() }
    }

    #[inline]
    fn is_clear(&self) -> bool {
        self.losses == 0 && self.refusal.is_none()
    }

    #[cold]
    fn fail(&mut self) -> Result<(), OfferError> {
        while self.losses > 0 {
            self.pop().map_or(Ok(()), Event::into_result).map_err(Box::new)?;
        }
        self.refusal.take().map_or(Ok(()), Err)
    }
}
