//! Edits that have been checked, and wait for the step that names them.

use std::collections::BTreeSet;

use hashbrown::HashMap;
use ndwire_transport::{Bytes, Source};

use crate::function::Registered;
use crate::node::services::Services;
use crate::piece::{Header, Piece};
use crate::protocol::{Edit, Ticket};
use crate::{Refusal, WorkerId};

/// A client is told of this many at a time.
const MAX_DOUBTS_TOLD: usize = 256;

type Map<K, V> = HashMap<K, V, foldhash::fast::RandomState>;

/// The pieces of a request that has been checked.
pub(in crate::node) struct Pieces {
    pub headers: Vec<Header>,
    pub message: Bytes,
}

impl Pieces {
    pub fn parse(&self) -> Vec<Piece<'_>> {
        Piece::parse(&self.headers, &self.message).expect("they were parsed when they came")
    }
}

/// A push, or the call of a function.
pub(in crate::node) struct StagedEdit {
    pub edit: Edit,
    pub worker: Option<WorkerId>,
    pub pieces: Pieces,
    pub function: Option<Registered>,
}

impl StagedEdit {
    pub fn new(
        edit: Edit,
        worker: Option<WorkerId>,
        pieces: Pieces,
        services: &Services,
    ) -> Result<Self, Refusal> {
        let function = match &edit {
            Edit::Call(name) => Some(services.extensions.find_function(name)?),
            _ => None,
        };
        Ok(Self { edit, worker, pieces, function })
    }
}

/// A node cannot know whether the first node has accepted an edit. So it keeps one whose client
/// has gone or moved on, and has the next client ask.
#[derive(Default)]
pub(in crate::node) struct Staged {
    edits: Map<Ticket, (StagedEdit, bool)>,
    latest: Map<Source, Ticket>,
    doubtful: BTreeSet<Ticket>,
}

impl Staged {
    pub fn len(&self) -> usize {
        self.edits.len()
    }

    pub fn contains(&self, ticket: Ticket) -> bool {
        self.edits.contains_key(&ticket)
    }

    pub fn insert(&mut self, ticket: Ticket, edit: StagedEdit) {
        self.edits.insert(ticket, (edit, false));
    }

    /// Notes the edit that a connection is busy with, if any.
    pub fn watch(&mut self, connection: Source, ticket: Option<Ticket>) {
        let before = match ticket {
            Some(ticket) => self.latest.insert(connection, ticket),
            None => self.latest.remove(&connection),
        };
        self.doubtful
            .extend(before.filter(|it| self.edits.get(it).is_some_and(|(_, is_kept)| !is_kept)));
        ticket.map(|ticket| self.doubtful.remove(&ticket));
    }

    /// After a restart, no client is known to be busy with any.
    pub fn doubt_all(&mut self) {
        self.doubtful =
            self.iter().filter(|(.., is_kept)| !is_kept).map(|(ticket, ..)| ticket).collect();
    }

    /// Each with whether it is kept for a later pass.
    pub fn iter(&self) -> impl Iterator<Item = (Ticket, &StagedEdit, bool)> {
        self.edits.iter().map(|(&ticket, (edit, is_kept))| (ticket, edit, *is_kept))
    }

    pub fn doubtful(&self) -> Vec<Ticket> {
        self.doubtful.iter().take(MAX_DOUBTS_TOLD).copied().collect()
    }

    pub fn keep(&mut self, ticket: Ticket) {
        self.doubtful.remove(&ticket);
        self.edits.entry(ticket).and_modify(|(_, is_kept)| *is_kept = true);
    }

    pub fn take(&mut self, ticket: Ticket) -> Option<StagedEdit> {
        self.doubtful.remove(&ticket);
        self.edits.remove(&ticket).map(|(edit, _)| edit)
    }
}
