//! What became of each client's latest edit, so that a retry counts once.

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

use crate::protocol::Ticket;

/// A client retries within its timeout. It is forgotten only after this many others have edited.
const CLIENTS_PER_GENERATION: usize = 1 << 17;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::node) enum Fate {
    Accepted,
    Abandoned,
}

type Latest = HashMap<u64, (u64, Fate), foldhash::fast::RandomState>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Tickets {
    recent: Latest,
    older: Latest,
}

impl Tickets {
    /// Nobody waits for an edit before a client's latest, and it may no longer be accepted.
    pub fn fate(&self, ticket: Ticket) -> Option<Fate> {
        let &(serial, fate) =
            self.recent.get(&ticket.client).or_else(|| self.older.get(&ticket.client))?;
        (ticket.serial <= serial).then_some(if ticket.serial == serial {
            fate
        } else {
            Fate::Abandoned
        })
    }

    /// A fate that is known stays.
    pub fn decide(&mut self, ticket: Ticket, fate: Fate) {
        if self.fate(ticket).is_none() {
            if self.recent.len() >= CLIENTS_PER_GENERATION {
                self.older = std::mem::take(&mut self.recent);
            }
            self.recent.insert(ticket.client, (ticket.serial, fate));
        }
    }
}
