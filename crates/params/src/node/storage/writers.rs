//! The two threads that write to a data folder, so that the node's own never waits for the disk.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::mpsc::{Receiver, Sender};

use ndwire_transport::Bytes;

use super::descriptors::{SpareDescriptors, is_out_of_descriptors};
use super::folder::{self, Manifest, ModelFolder};
use super::permissions::append_to_private_file;
use super::{checkpoint, journal};
use crate::Error;
use crate::error::At;
use crate::node::replies::Shared;
use crate::node::server::Server;
use crate::node::services::Mailbox;

/// A group is synced when it has this many journals open, even if more jobs wait.
const MOST_OPEN: usize = 64;

/// What replies wait for. Jobs are numbered from 1, and done in order.
pub(super) enum Job {
    Append { folder: ModelFolder, generation: u64, facts: Vec<u8>, message: Bytes },
    Remove(ModelFolder),
}

pub(super) enum Chore {
    /// The manifest lacks only its checksum.
    Checkpoint(ModelFolder, Manifest, Vec<(String, Shared)>),
    Delete(ModelFolder),
}

struct Open {
    generation: u64,
    out: BufWriter<File>,
    is_new: bool,
    len: u64,
}

struct Journals {
    descriptors: SpareDescriptors,
    open: HashMap<ModelFolder, Open>,
    /// The generation of each model's latest journal, and how much of it is known to be on disk.
    synced: HashMap<ModelFolder, (u64, u64)>,
}

/// All the jobs that have come during one sync share the next. It ends at the first error.
pub(super) fn commit_groups(
    jobs: &Receiver<Job>,
    chores: &Sender<Chore>,
    descriptors: SpareDescriptors,
    mailbox: &Mailbox,
) {
    let (mut journals, mut done) =
        (Journals { descriptors, open: HashMap::new(), synced: HashMap::new() }, 0);
    for first in jobs {
        let (mut group, mut outcome) = (vec![first], Ok(()));
        group.extend(jobs.try_iter());
        done += group.len() as u64;
        for job in group {
            outcome = outcome.and_then(|()| journals.take(job, chores));
        }
        match outcome.and_then(|()| journals.sync_all()) {
            Ok(()) => mailbox.post(move |server| server.services.replies.release(done)),
            Err(error) => return mailbox.post(|server| server.halt(error)),
        }
    }
}

impl Journals {
    fn take(&mut self, job: Job, chores: &Sender<Chore>) -> Result<(), Error> {
        match job {
            Job::Remove(folder) => {
                self.open.remove(&folder);
                self.synced.remove(&folder);
                // Their descriptors may be needed for the directory.
                self.sync_all()?;
                let retired = folder.retire()?;
                self.descriptors.retry(|| retired.sync_parent())?;
                drop(chores.send(Chore::Delete(retired)));
                Ok(())
            }
            Job::Append { folder, generation, facts, message } => {
                if self.open.len() >= MOST_OPEN
                    || self.open.get(&folder).is_some_and(|it| it.generation != generation)
                {
                    self.sync_all()?;
                }
                let synced =
                    self.synced.get(&folder).filter(|it| it.0 == generation).map_or(0, |it| it.1);
                let (path, owner) = (folder.journal(generation), folder.owner);
                if !self.open.contains_key(&folder) {
                    let file = self.open_file(&path)?;
                    let (len, is_new) = (file.metadata().at(&path)?.len(), synced == 0);
                    let out = BufWriter::with_capacity(64 << 10, file);
                    self.open.insert(folder.clone(), Open { generation, out, is_new, len });
                }
                let open = self.open.get_mut(&folder).expect("it was just opened");
                open.len =
                    journal::write(&mut open.out, owner, (open.len, synced), &facts, &message)
                        .at(&path)?;
                Ok(())
            }
        }
    }

    /// If it lacks a descriptor, the journals that are open give theirs back first.
    fn open_file(&mut self, path: &Path) -> Result<File, Error> {
        let open = || append_to_private_file(path).at(path);
        match open() {
            Err(error) if is_out_of_descriptors(&error) => {
                self.sync_all()?;
                self.descriptors.retry(open)
            }
            outcome => outcome,
        }
    }

    fn sync_all(&mut self) -> Result<(), Error> {
        let mut with_new_journal = Vec::new();
        for (folder, Open { generation, mut out, is_new, len }) in self.open.drain() {
            let path = folder.journal(generation);
            out.flush().and_then(|()| out.get_ref().sync_data()).at(&path)?;
            journal::write(&mut out, folder.owner, (len, len), &[], &[])
                .and_then(|_| out.flush())
                .at(&path)?;
            with_new_journal.extend(is_new.then(|| folder.clone()));
            self.synced.insert(folder, (generation, len));
        }
        for folder in with_new_journal {
            self.descriptors.retry(|| folder::sync(folder.path()))?;
        }
        self.descriptors.refill();
        Ok(())
    }
}

pub(super) fn do_chores(
    chores: Receiver<Chore>,
    mut descriptors: SpareDescriptors,
    mailbox: &Mailbox,
) {
    for chore in chores {
        match chore {
            // The next start tries again if it fails.
            Chore::Delete(folder) => descriptors
                .retry(|| folder.delete())
                .unwrap_or_else(|error| tracing::warn!("{error}")),
            Chore::Checkpoint(folder, manifest, arrays) => {
                let (id, progress) = (manifest.id, || mailbox.post(Server::reassure_sealers));
                let outcome =
                    write_checkpoint(&folder, manifest, arrays, &mut descriptors, &progress);
                mailbox.post(move |server| server.checkpointed(id, outcome));
            }
        }
        descriptors.refill();
    }
}

/// The manifest lacks only its checksum.
pub(super) fn write_checkpoint(
    folder: &ModelFolder,
    manifest: Manifest,
    arrays: Vec<(String, Shared)>,
    descriptors: &mut SpareDescriptors,
    progress: &dyn Fn(),
) -> Result<(), Error> {
    let generation = manifest.generation;
    let (path, journal) = (folder.checkpoint(generation), folder.journal(generation));
    let written = descriptors.retry(|| checkpoint::write(&path, &arrays, progress).at(&path));
    drop(arrays);
    let outcome = written.and_then(|checksum| {
        let manifest = Manifest { checksum, ..manifest };
        descriptors.retry(|| {
            // A manifest always has its journal, so that one which is missing shows.
            append_to_private_file(&journal).at(&journal)?;
            folder::sync(folder.path())?;
            folder.install(&manifest)
        })
    });
    // What is left of a failed one would only take room from the journal.
    if outcome.is_err() && folder.manifest().is_ok_and(|it| it.generation != generation) {
        drop(fs::remove_file(&path));
    }
    outcome
}
