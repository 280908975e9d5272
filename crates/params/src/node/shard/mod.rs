//! One node's partitions of a model. Every node takes the same steps, and decides nothing here.

mod check;
mod mirroring;
mod reads;
mod staged;

use std::collections::HashMap;
use std::sync::Arc;

use ndwire_transport::Source;
pub(super) use reads::StagedRead;
pub(super) use staged::{Pieces, Staged, StagedEdit};

use self::reads::Backlog;
use super::replies::{Asker, Replies};
use super::services::Services;
use super::storage::{Fact, Notes};
use crate::holder::Changed;
use crate::layout::Plan;
use crate::piece::Form;
use crate::protocol::{Answer, Edit, Standing, Step, Ticket};
use crate::updater::PendingBuffers;
use crate::{Change, Holder, Refusal, Tensor, Update, Updater};

/// What a tensor counts as beside its values, so that empty ones are bounded too.
const TENSOR_OVERHEAD_LEN: usize = 4 << 10;

pub(super) struct Shard {
    pub plan: Arc<Plan>,
    pub updater: Box<dyn Updater>,
    /// The published values, if the updater's own may be ahead of them.
    pub snapshot: Option<Vec<Holder>>,
    pub version: u64,
    pub passes_closed: u64,
    pub notes: Notes,
    pub steps_taken: u64,
    pub staged: Staged,
    pub buffers: PendingBuffers,
    /// Both are by client id.
    reads: HashMap<u64, StagedRead>,
    followers: HashMap<u64, Backlog>,
    /// The memory that it is counted with, and whether that can grow.
    pub footprint: usize,
    has_tables: bool,
    has_half_floats: bool,
    /// Whose reply the updater's mirror is.
    mirrored_for: Option<Source>,
}

impl Shard {
    pub fn new(plan: Arc<Plan>, updater: Box<dyn Updater>) -> Self {
        let has_tables = plan.spec.tensors.iter().any(|tensor| tensor.is_table());
        let has_half_floats = updater.holders().iter().any(Holder::lacks_masters);
        let (snapshot, staged, buffers, reads, followers) = Default::default();
        let footprint = footprint(updater.holders());
        Self {
            plan,
            updater,
            snapshot,
            version: 0,
            passes_closed: 0,
            notes: Notes::default(),
            steps_taken: 0,
            staged,
            buffers,
            reads,
            followers,
            footprint,
            has_tables,
            has_half_floats,
            mirrored_for: None,
        }
    }

    /// The values that readers see.
    pub fn published(&self) -> &[Holder] {
        self.snapshot.as_deref().unwrap_or(self.updater.holders())
    }

    /// Changes values, both those that the updater has and those that are published.
    pub fn overwrite(&mut self, change: impl Fn(&mut [Holder]), services: &mut Services) {
        change(self.updater.parameters_mut().holders_mut());
        self.snapshot.as_deref_mut().map(change);
        self.count_growth(services);
    }

    /// Makes the updater's values the published ones.
    pub fn take_snapshot(&mut self) {
        if !self.updater.changes_only_to_replicate() {
            let holders = self.updater.parameters_mut().holders_mut().iter_mut();
            let snapshots = holders.map(|holder| {
                let mut snapshot = holder.snapshot();
                *snapshot.changed() = std::mem::replace(holder.changed(), Changed::nothing());
                snapshot
            });
            self.snapshot = Some(snapshots.collect());
        }
    }

    /// Gives the published values a number, and notes for each follower what has changed.
    pub fn number_version(&mut self, number: u64) {
        self.version = number;
        if self.followers.is_empty() {
            return;
        }
        let holders =
            self.snapshot.as_deref_mut().unwrap_or(self.updater.parameters_mut().holders_mut());
        for (tensor, holder) in holders.iter_mut().enumerate() {
            let changed = std::mem::replace(holder.changed(), Changed::nothing());
            self.followers
                .values_mut()
                .for_each(|backlog| backlog.note(tensor, &changed, holder.len()));
        }
    }

    /// An edit that is staged again stays as it is.
    pub fn stage_edit(&mut self, ticket: Ticket, staged: StagedEdit, services: &mut Services) {
        if !self.staged.contains(ticket) {
            let StagedEdit { edit, worker, pieces, .. } = &staged;
            let headers =
                if self.notes.is_journalled { pieces.headers.clone() } else { Vec::new() };
            self.notes.add(&Fact::Staged(ticket, *worker, edit.clone(), headers), services);
            self.notes.attach(&pieces.message);
            self.staged.insert(ticket, staged);
        }
    }

    pub fn stage_read(&mut self, client: u64, read: StagedRead) {
        self.reads.insert(client, read);
    }

    /// A follower that is known stays as it is.
    pub fn add_follower(&mut self, client: u64, asker: Asker) {
        if self.followers.is_empty() {
            let holders =
                self.snapshot.as_deref_mut().unwrap_or(self.updater.parameters_mut().holders_mut());
            holders.iter_mut().for_each(|holder| *holder.changed() = Changed::nothing());
        }
        let tensors = self.plan.spec.tensors.len();
        self.followers.entry(client).or_insert_with(|| Backlog::new(asker, tensors));
    }

    pub fn follower_count(&self) -> usize {
        self.followers.len()
    }

    pub fn take(&mut self, step: Step, services: &mut Services) {
        self.steps_taken += 1;
        match step {
            Step::Apply(ticket) => {
                let edit =
                    self.staged.take(ticket).expect("an edit is staged before it is ordered");
                self.apply(edit, services);
            }
            Step::Keep(ticket) => self.staged.keep(ticket),
            Step::Discard(ticket) => drop(self.staged.take(ticket)),
            Step::Publish => {
                // It is about to be replaced, and the step would copy each block that it pins.
                self.snapshot = None;
                self.updater.close_pass();
                self.buffers.commit(self.updater.parameters_mut().holders_mut());
                self.take_snapshot();
                self.updater.reset();
                self.passes_closed += 1;
                self.count_growth(services);
                self.number_version(self.version + 1);
            }
            Step::LearningRate(rate) => self.updater.parameters_mut().set_learning_rate(rate),
            Step::Read(id) => {
                if self.reads.get(&id.client).is_some_and(|read| read.asker.serial == id.serial) {
                    let standing = Standing { version: self.version, next_pass: None };
                    let read = self.reads.remove(&id.client);
                    read.into_iter().for_each(|read| read.answer(self, standing, services));
                }
            }
            Step::Send(client) => {
                let holders = self.snapshot.as_deref().unwrap_or(self.updater.holders());
                let backlog = self.followers.get_mut(&client).into_iter();
                backlog
                    .for_each(|backlog| backlog.send(holders, self.version, &mut services.replies));
            }
        }
    }

    pub fn forget(&mut self, connection: &Source) {
        self.staged.watch(*connection, None);
        self.reads.retain(|_, read| read.asker.connection != *connection);
        self.followers.retain(|_, backlog| backlog.asker.connection != *connection);
    }

    /// Tells those who are owed an answer that none will come.
    pub fn dismiss(&mut self, cause: &Refusal, replies: &mut Replies) {
        let readers = self.reads.drain().map(|(_, read)| read.asker);
        let followers = self.followers.drain().map(|(_, backlog)| backlog.asker);
        readers
            .chain(followers)
            .for_each(|asker| replies.send(asker, Answer::Unread(cause.clone())));
    }

    fn apply(
        &mut self,
        StagedEdit { edit, worker, pieces, function }: StagedEdit,
        services: &mut Services,
    ) {
        let mut pieces = pieces.parse();
        if let Some(function) = function {
            let run = |holders: &mut [Holder]| {
                pieces
                    .iter()
                    .for_each(|piece| function.update(&mut holders[piece.header.tensor], piece));
            };
            self.overwrite(run, services);
            self.number_version(self.version + 1);
        } else if let Edit::Push { basis, .. } = edit {
            for buffer in pieces.extract_if(.., |it| matches!(it.header.form, Form::Buffer)) {
                self.buffers.offer(buffer.header.tensor, worker, buffer.data);
            }
            let decoded =
                Vec::from_iter(pieces.iter().map(|it| it.decoded(self.updater.holders())));
            let changes =
                Vec::from_iter(pieces.iter().zip(&decoded).map(|(piece, decoded)| Change {
                    tensor: piece.header.tensor,
                    selection: piece.selection,
                    values: decoded.as_ref().map_or(piece.data, Tensor::values),
                }));
            let staleness = self.version.saturating_sub(basis);
            self.updater.update(&Update { worker, staleness, changes: &changes });
            self.count_growth(services);
        }
    }

    pub fn count_growth(&mut self, services: &mut Services) {
        if self.has_tables || self.has_half_floats {
            let before = std::mem::replace(&mut self.footprint, footprint(self.updater.holders()));
            services.budget.models_len = services.budget.models_len - before + self.footprint;
        }
    }
}

fn footprint(holders: &[Holder]) -> usize {
    holders.iter().map(|it| it.footprint() + it.spec().name.len() + TENSOR_OVERHEAD_LEN).sum()
}
