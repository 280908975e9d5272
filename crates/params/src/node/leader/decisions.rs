//! What the first node has decided. It changes only by facts, so a journal can replay it.

use serde::{Deserialize, Serialize};

use super::Leading;
use super::log::Log;
use super::passes::{Early, Passes};
use super::tickets::Tickets;
use crate::node::storage::Fact;
use crate::protocol::Step;

/// This and all types in it are stored.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::node) struct Decisions {
    pub(super) log: Log,
    pub(super) tickets: Tickets,
    pub(super) passes: Passes,
}

impl Leading<'_> {
    pub(super) fn record(&mut self, fact: Fact) {
        self.shard.notes.add(&fact, self.services);
        self.enact(fact);
    }

    /// A step that changes nothing is only for the other nodes.
    pub(super) fn announce(&mut self, step: Step) {
        if self.shard.plan.layout.spread > 1 {
            self.shard.notes.add(&Fact::Step(step), self.services);
            self.leader.decisions.log.push(step);
        }
    }

    pub fn replay(&mut self, fact: Fact) {
        // The updater may keep track of those whom it has admitted.
        match fact {
            Fact::Pushed(worker, _) => drop(self.shard.updater.admit(worker)),
            Fact::Leaving(worker) => drop(self.shard.updater.admit(Some(worker))),
            _ => {}
        }
        self.enact(fact);
    }

    fn enact(&mut self, fact: Fact) {
        let (Decisions { log, tickets, passes }, updater) =
            (&mut self.leader.decisions, &mut self.shard.updater);
        match fact {
            Fact::Step(step) => {
                log.push(step);
                passes.open += u64::from(passes.in_step && matches!(step, Step::Publish));
                self.shard.take(step, self.services);
            }
            Fact::Decided(ticket, fate) => tickets.decide(ticket, fate),
            Fact::Pushed(Some(worker), early) => {
                if let Some((ticket, len)) = early {
                    passes.defer(worker, Early::Push(ticket, len));
                    self.services.budget.early_len += len;
                }
                passes.count_push(worker);
            }
            Fact::Due => match passes.take_due() {
                Some((_, Early::Push(_, len))) => self.services.budget.early_len -= len,
                Some((worker, Early::Leave)) => updater.leave(worker),
                None => {}
            },
            // A worker leaves after its pushes have had their passes.
            Fact::Leaving(worker) => {
                passes.leave(worker);
                if passes.is_ahead(worker) {
                    passes.defer(worker, Early::Leave)
                } else {
                    updater.leave(worker)
                }
            }
            Fact::Joined(worker) => {
                passes.join(worker);
                updater.join(worker);
            }
            Fact::Expired => updater.expire(),
            Fact::Pushed(None, _) | Fact::Confirmed | Fact::Staged(..) => {}
        }
    }
}
