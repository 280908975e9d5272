//! What is kept of a session that is over, so that its late frames deliver nothing twice.

use std::net::SocketAddr;

use crate::wire::{Control, Reject, Setup, Status};
use crate::{EventKind, LossCause, Position, Terms, Time};

pub(super) struct Ended {
    pub terms: Terms,
    pub epoch: Option<u32>,
    pub delivered: Position,
    pub next_number: Option<u64>,
    pub goodbye: Status,
    pub outcome: EventKind,
    pub ended_at: Time,
}

impl Ended {
    /// Whether the session is kept out. One that was cut off may come back, and so may one whose
    /// `setup` shows that it has started anew or has dropped the message that was refused.
    pub fn bars(&self, setup: Option<&Setup>) -> bool {
        let block = setup.and_then(|setup| setup.extension);
        if let (Some(block), Some(epoch)) = (block, self.epoch)
            && block.epoch > epoch
        {
            return false;
        }
        if setup.is_some_and(|setup| setup.terms != self.terms) {
            // It is an earlier feed, or else a new publisher that uses an old session id.
            return block.is_some_and(|block| block.is_latest && Some(block.epoch) < self.epoch);
        }
        match self.outcome {
            EventKind::Lost(
                LossCause::Silent(_) | LossCause::Evicted | LossCause::NarrowPath { .. },
            ) => false,
            EventKind::Lost(LossCause::Refused(_)) => {
                block.is_none_or(|it| it.oldest <= self.delivered)
            }
            _ => true,
        }
    }

    pub fn answer(&self, to: SocketAddr, send: &mut impl FnMut(SocketAddr, Control<'_>)) {
        let Status { stream, session, receiver_id, .. } = self.goodbye;
        match &self.outcome {
            EventKind::Left => send(to, Control::Status(self.goodbye)),
            EventKind::Lost(LossCause::Refused(reason)) => {
                let reason = reason.as_bytes();
                send(to, Control::Reject(Reject { stream, session, receiver_id, reason }));
            }
            EventKind::Lost(_) | EventKind::Arrived => {}
        }
    }
}
