//! When a model's facts go to its journal, and when it gets a checkpoint.

use std::time::{Duration, Instant};

use super::folder::{Manifest, ModelFolder};
use super::writers::Chore;
use super::{Fact, ledger};
use crate::format::FORMAT;
use crate::node::address_space::AddressSpace;
use crate::node::model::Model;
use crate::node::replies::Asker;
use crate::node::server::Server;
use crate::node::services::Services;
use crate::protocol::{Answer, ModelId, Standing};
use crate::{Error, Refusal, RefusalKind};

/// Short records can stand for much work, so this bounds the time that a restart takes.
const LONGEST_JOURNAL_SPAN: Duration = Duration::from_secs(600);
/// After a checkpoint has failed, the next waits this long.
const RETRY_PAUSE: Duration = Duration::from_secs(10);
/// What a record takes on disk beside its contents, with the one that follows its sync.
const RECORD_OVERHEAD_LEN: usize = 128;

/// A model's place on disk.
pub(in crate::node) struct Stored {
    pub(super) folder: ModelFolder,
    /// That of the journal that is being written.
    generation: u64,
    journal_len: usize,
    /// The number of facts as of the latest checkpoint that was begun.
    saved_count: u64,
    due_at: Option<Instant>,
    is_writing: bool,
    has_failed: bool,
    /// Who waits for its first checkpoint.
    pub sealer: Option<Asker>,
    /// False from a restart until its state is known to fit the first node's log.
    pub is_verified: bool,
}

impl Stored {
    pub(super) fn new(folder: ModelFolder, generation: u64, journal_len: usize) -> Self {
        Self {
            folder,
            generation,
            journal_len,
            saved_count: 0,
            due_at: None,
            is_writing: false,
            has_failed: false,
            sealer: None,
            is_verified: true,
        }
    }

    /// Of a draft, which has no other checkpoint than its first.
    pub fn has_checkpoint(&self) -> bool {
        self.generation > 0 && !self.is_writing && !self.has_failed
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.due_at.filter(|_| !self.is_writing)
    }
}

impl Model {
    pub(super) fn store(&mut self, stored: Stored, services: &Services) {
        let has_journals =
            services.storage.as_ref().is_some_and(|it| it.options.checkpoints_only.is_none());
        self.shard.notes.is_journalled = has_journals || self.shard.plan.layout.members.len() > 1;
        let saved_count = if stored.journal_len == 0 { self.shard.notes.count } else { 0 };
        self.stored = Some(Stored { saved_count, ..stored });
    }

    /// Answers `asker` when the model is on disk, if the node has one.
    pub(in crate::node) fn seal(
        &mut self,
        asker: Asker,
        services: &mut Services,
    ) -> Result<(), Refusal> {
        if let (None, Some(storage)) = (&self.stored, &services.storage) {
            self.store(
                Stored::new(storage.folder.add_model(self.id).map_err(not_stored)?, 0, 0),
                services,
            );
            self.begin_checkpoint(false, services)?;
        }
        match self.stored.as_mut().filter(|it| !it.has_checkpoint()) {
            Some(stored) if stored.is_writing => stored.sealer = Some(asker),
            Some(_) => return Err(not_stored("its first checkpoint")),
            None => services.replies.send(asker, Answer::Done(Standing::default())),
        }
        Ok(())
    }

    /// Journals what has been noted, and begins a checkpoint if one is due.
    pub(in crate::node) fn commit(&mut self, services: &mut Services) {
        let (Some(stored), Some(storage)) = (&mut self.stored, &mut services.storage) else {
            return;
        };
        let len = storage.append(
            (&stored.folder, stored.generation),
            &mut self.shard.notes,
            &mut services.replies,
        );
        stored.journal_len += if len > 0 { len + RECORD_OVERHEAD_LEN } else { 0 };
        if stored.saved_count == self.shard.notes.count || self.failure.is_some() {
            return;
        }
        let now = Instant::now();
        let span = storage.options.checkpoints_only.filter(|_| !self.shard.notes.is_journalled);
        stored.due_at =
            stored.due_at.or_else(|| now.checked_add(span.unwrap_or(LONGEST_JOURNAL_SPAN)));
        let is_long = stored.journal_len > storage.options.journal_len.max(self.shard.footprint)
            && !stored.has_failed;
        if !stored.is_writing && (is_long || stored.due_at.is_some_and(|at| at <= now)) {
            self.begin_checkpoint(false, services)
                .unwrap_or_else(|refusal| self.note_failed_checkpoint(&refusal));
        }
    }

    /// Writes a last checkpoint. A journal is then empty, so that a later release, whose arithmetic
    /// may round otherwise, has nothing to replay.
    pub(in crate::node) fn close(&mut self, services: &mut Services) -> Result<(), Refusal> {
        let has_changed =
            self.stored.as_ref().is_some_and(|it| it.saved_count != self.shard.notes.count);
        let is_needed = (has_changed || !self.shard.notes.is_journalled) && self.failure.is_none();
        if is_needed { self.begin_checkpoint(true, services) } else { Ok(()) }
    }

    /// This one fact goes to a journal even with checkpoints only, as the model would be lost without.
    pub(in crate::node) fn record_confirmation(&mut self, services: &mut Services) {
        let is_journalled =
            std::mem::replace(&mut self.shard.notes.is_journalled, self.stored.is_some());
        self.shard.notes.add(&Fact::Confirmed, services);
        self.shard.notes.is_journalled = is_journalled;
    }

    fn begin_checkpoint(&mut self, is_last: bool, services: &Services) -> Result<(), Refusal> {
        let Some(storage) = services.storage.as_ref().filter(|_| self.stored.is_some()) else {
            return Ok(());
        };
        // The sum of the open pass is copied, and the blocks are as training goes on.
        if self.is_confirmed && !is_last {
            AddressSpace::measure().check(self.shard.footprint)?;
        }
        let arrays = ledger::save(self)?;
        let Some(stored) = &mut self.stored else { return Ok(()) };
        (stored.generation, stored.journal_len, stored.saved_count) =
            (stored.generation + 1, 0, self.shard.notes.count);
        (stored.due_at, stored.is_writing, stored.has_failed) = (None, true, false);
        let manifest = Manifest {
            name: self.name.clone(),
            id: self.id,
            version: self.shard.version,
            generation: stored.generation,
            checksum: 0,
            format: FORMAT,
            is_complete: is_last || self.shard.notes.is_journalled,
        };
        storage.assign(Chore::Checkpoint(stored.folder.clone(), manifest, arrays));
        Ok(())
    }

    fn note_failed_checkpoint(&mut self, cause: &Refusal) {
        tracing::warn!("model {:?} has no new checkpoint: {cause}", self.name);
        if let Some(stored) = &mut self.stored {
            (stored.has_failed, stored.saved_count, stored.due_at) =
                (true, 0, Some(Instant::now() + RETRY_PAUSE));
        }
    }
}

impl Server {
    /// A checkpoint has got further, so those who wait for theirs should not give up.
    pub(super) fn reassure_sealers(&mut self) {
        self.catalog
            .sealers()
            .for_each(|asker| self.services.replies.send(asker, Answer::StillWaiting));
    }

    /// A checkpoint has been written, or could not be.
    pub(super) fn checkpointed(&mut self, id: ModelId, outcome: Result<(), Error>) {
        let Some(model) = self.catalog.any_mut(id) else { return };
        let sealer = model.stored.as_mut().and_then(|stored| {
            stored.is_writing = false;
            stored.sealer.take()
        });
        match (outcome, sealer) {
            (Ok(()), None) => {}
            (Ok(()), Some(asker)) => {
                self.services.replies.send(asker, Answer::Done(Standing::default()))
            }
            (Err(error), Some(asker)) => {
                let refusal = not_stored(error).about(&model.name, None);
                self.services.replies.send(asker, Answer::Refused(refusal.clone()));
                return self.catalog.remove(id, refusal, &mut self.services);
            }
            // With no journal, going on would risk more than the user has agreed to.
            (Err(error), None) if !model.shard.notes.is_journalled => return self.halt(error),
            (Err(error), None) => model.note_failed_checkpoint(&not_stored(error)),
        }
        self.look_after(id);
    }
}

pub(in crate::node) fn not_stored(error: impl std::fmt::Display) -> Refusal {
    RefusalKind::Storage.because(format!("the node cannot write {error}"))
}
