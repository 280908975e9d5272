//! Keeping models on disk.
//!
//! Whatever a request changes is a list of [`Fact`]s, which goes into the model's journal as one
//! record. No reply leaves until all records before it are on disk. From time to time a snapshot
//! becomes a checkpoint, and the journals before it are removed.

mod checkpoint;
mod descriptors;
mod facts;
mod folder;
pub(super) mod journal;
mod ledger;
mod permissions;
mod recovery;
mod upkeep;
mod writers;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

pub(super) use facts::{Fact, Notes};
pub use recovery::Recovered;
pub(super) use upkeep::{Stored, not_stored};

use self::descriptors::SpareDescriptors;
use self::folder::{Folder, ModelFolder};
use self::writers::{Chore, Job};
use super::replies::Replies;
use super::services::Mailbox;
use crate::Error;
use crate::error::At;
use crate::layout::NodeId;

/// Where and how a node keeps its models.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DataOptions {
    /// The folder, which is made if it is missing, for its owner alone. One node at a time can use it.
    pub folder: PathBuf,
    /// Does without a journal, and writes a checkpoint this long after a change instead. A restart
    /// then goes back to the last one. A model on several nodes keeps its journal, because its
    /// parts must not go back to different versions.
    pub checkpoints_only: Option<Duration>,
    /// A journal is folded into a checkpoint when it is longer than this and than its model. 64 MiB.
    pub journal_len: usize,
}

impl DataOptions {
    /// Every update that is acknowledged is on disk, in `folder`.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), checkpoints_only: None, journal_len: 64 << 20 }
    }
}

pub(super) struct Storage {
    options: DataOptions,
    folder: Folder,
    /// `None` once it has been finished.
    queues: Option<(Sender<Job>, Sender<Chore>)>,
    job_count: u64,
    is_stopping: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Storage {
    pub fn open(options: &DataOptions, mailbox: &Mailbox) -> Result<Self, Error> {
        let folder = Folder::open(&options.folder)?;
        let ((jobs, job_queue), (chores, chore_queue)) = (mpsc::channel(), mpsc::channel());
        let (deletions, [first, second]) = (chores.clone(), [mailbox.clone(), mailbox.clone()]);
        let is_stopping = Arc::<AtomicBool>::default();
        let [for_jobs, for_chores] = [(); 2].map(|()| SpareDescriptors::new(is_stopping.clone()));
        let named = |name: &str| thread::Builder::new().name(name.to_owned());
        let threads = vec![
            named("ndwire-journal")
                .spawn(move || writers::commit_groups(&job_queue, &deletions, for_jobs, &first))
                .at(&options.folder)?,
            named("ndwire-checkpoint")
                .spawn(move || writers::do_chores(chore_queue, for_chores, &second))
                .at(&options.folder)?,
        ];
        Ok(Self {
            options: options.clone(),
            folder,
            queues: Some((jobs, chores)),
            job_count: 0,
            is_stopping,
            threads,
        })
    }

    pub fn node(&self) -> NodeId {
        self.folder.node
    }

    /// Holds replies back until the next job is done.
    pub fn hold(&self, replies: &mut Replies) {
        replies.hold_until(self.job_count + 1);
    }

    /// Waits for all that it was given. The letters that say so are then in the mailbox.
    pub fn finish(&mut self) {
        self.queues = None;
        self.is_stopping.store(true, Ordering::Relaxed);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }

    fn give(&mut self, job: Job, replies: &mut Replies) {
        self.hold(replies);
        self.job_count += 1;
        // If the thread has ended, it has told the node why.
        if let Some((jobs, _)) = &self.queues {
            drop(jobs.send(job));
        }
    }

    fn assign(&self, chore: Chore) {
        if let Some((_, chores)) = &self.queues {
            drop(chores.send(chore));
        }
    }

    pub fn remove(&mut self, stored: Stored, replies: &mut Replies) {
        self.give(Job::Remove(stored.folder), replies);
    }

    fn append(
        &mut self,
        (folder, generation): (&ModelFolder, u64),
        notes: &mut Notes,
        replies: &mut Replies,
    ) -> usize {
        let Some((facts, message)) = notes.take_record() else { return 0 };
        let len = facts.len() + message.len();
        self.give(Job::Append { folder: folder.clone(), generation, facts, message }, replies);
        len
    }
}

impl Drop for Storage {
    /// The folder stays locked until nothing writes to it.
    fn drop(&mut self) {
        self.finish();
    }
}
