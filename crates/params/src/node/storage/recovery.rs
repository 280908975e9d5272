//! Reading a data folder at start-up. Nothing in it is changed until all of it has been read.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;

use serde::Serialize;

use super::checkpoint::Checkpoint;
use super::descriptors::SpareDescriptors;
use super::folder::{self, Manifest, ModelFolder};
use super::journal::{self, Record};
use super::{Stored, facts, ledger, writers};
use crate::error::At;
use crate::format::FORMAT;
use crate::node::address_space::AddressSpace;
use crate::node::model::Model;
use crate::node::server::Server;
use crate::node::services::{Services, guarded};
use crate::protocol::ModelId;
use crate::tensor::share;
use crate::{Error, RefusalKind};

/// A model as a node has found it in its folder.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Recovered {
    /// Its name.
    pub name: String,
    /// The version that it goes on from.
    pub version: u64,
    /// Whether it had checkpoints only, and may have had later versions. Its old handles then fail.
    pub went_back: bool,
}

struct Read {
    model: Model,
    folder: ModelFolder,
    manifest: Manifest,
    /// The generation of each journal, and its unsynced records, which end where a torn tail starts.
    journals: Vec<(u64, Range<u64>)>,
}

impl Server {
    pub(in crate::node) fn recover(&mut self) -> Result<Vec<Recovered>, Error> {
        let Some(storage) = &self.services.storage else { return Ok(Vec::new()) };
        let (folders, leftovers) = storage.folder.models()?;
        let read_guarded = |folder: ModelFolder| {
            let path = folder.path().to_owned();
            guarded(|| read(folder, &mut self.services)).map_err(io::Error::other).at(&path)?
        };
        let all = folders.into_iter().map(read_guarded).collect::<Result<Vec<_>, _>>()?;
        leftovers.iter().for_each(delete_leftover);
        self.services.storage.iter().try_for_each(|it| it.folder.restrict_to_owner())?;
        let mut recovered = Vec::new();
        for it in all {
            recovered.extend(self.resume(it)?);
        }
        recovered.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(recovered)
    }

    fn resume(
        &mut self,
        Read { mut model, folder, manifest, journals }: Read,
    ) -> Result<Option<Recovered>, Error> {
        if !model.is_confirmed && model.member == 0 {
            model.dismiss(
                RefusalKind::UnknownModel.because("it was never made"),
                &mut self.services,
            );
            let retired = folder.retire()?;
            retired.sync_parent()?;
            delete_leftover(&retired);
            return Ok(None);
        }
        if model.is_confirmed && self.catalog.named(&model.name).is_some() {
            return Err(io::Error::other(format!(
                "another folder has the model {:?} too",
                model.name
            )))
            .at(folder.path());
        }
        for (generation, unsynced) in &journals {
            let path = folder.journal(*generation);
            let file = File::options().read(true).write(true).open(&path);
            file.and_then(|file| journal::repair_tail(&file, unsynced.clone())).at(&path)?;
        }
        let (name, version, went_back) =
            (model.name.clone(), model.shard.version, !manifest.is_complete);
        if went_back {
            let cause = format!(
                "its node has restarted from a checkpoint, and went back to version {version}; open it again"
            );
            self.catalog
                .explain_loss(model.id, RefusalKind::WentBack.because(cause).about(&name, None));
            model.id = ModelId(ndwire_transport::random_id());
        }
        let generation = journals.last().map_or(manifest.generation, |it| it.0);
        let journal_len: u64 = journals.iter().map(|it| it.1.end).sum();
        model.store(Stored::new(folder.clone(), generation, journal_len as usize), &self.services);
        let current = Manifest {
            id: model.id,
            is_complete: model.shard.notes.is_journalled,
            ..manifest.clone()
        };
        folder::sync(folder.path()).and_then(|()| folder.tidy(current.generation))?;
        // A model that has failed takes no request, so its files may stay as they are.
        if manifest.format < FORMAT && model.failure.is_none() {
            let upgraded =
                Manifest { generation: generation + 1, version, format: FORMAT, ..current };
            upgrade_format(&mut model, &folder, upgraded)?;
            model.store(Stored::new(folder.clone(), generation + 1, 0), &self.services);
        } else if current != manifest {
            folder.install(&current)?;
        }
        model.stored.iter_mut().for_each(|stored| stored.is_verified = model.member == 0);

        let (id, recovered) =
            (model.id, model.is_confirmed.then_some(Recovered { name, version, went_back }));
        model.shard.staged.doubt_all();
        self.catalog.adopt(model);
        self.look_after(id);
        Ok(recovered)
    }
}

/// Replaces the files of an older format, so that no journal has records of two. Until `manifest` is
/// installed, the old files are complete and a restart begins again from them.
fn upgrade_format(
    model: &mut Model,
    folder: &ModelFolder,
    manifest: Manifest,
) -> Result<(), Error> {
    model.upgrade_format();
    let arrays = ledger::save(model).map_err(io::Error::other).at(folder.path())?;
    // No client is being served, so waiting would free no descriptor.
    let mut descriptors = SpareDescriptors::new(std::sync::Arc::new(true.into()));
    writers::write_checkpoint(folder, manifest, arrays, &mut descriptors, &|| ())
}

/// The next start tries again if it fails.
fn delete_leftover(folder: &ModelFolder) {
    folder.delete().unwrap_or_else(|error| tracing::warn!("{error}"));
}

/// The arrays of a checkpoint take no more memory than its length.
fn check_address_space(checkpoint: &Path) -> io::Result<()> {
    AddressSpace::measure().check(checkpoint.metadata()?.len() as usize).map_err(io::Error::other)
}

fn read(folder: ModelFolder, services: &mut Services) -> Result<Read, Error> {
    let manifest = folder.manifest()?;
    let path = folder.checkpoint(manifest.generation);
    let mut model = check_address_space(&path)
        .and_then(|()| Checkpoint::open(&path, manifest.checksum))
        .and_then(|it| ledger::restore(&it, &manifest, services))
        .at(&path)?;
    let mut journals = Vec::new();
    for generation in
        [manifest.generation].into_iter().chain(folder.journals(manifest.generation + 1)?)
    {
        let path = folder.journal(generation);
        let unsynced = File::open(&path).and_then(|file| {
            journal::read(&file, folder.owner, |it| replay(&mut model, it, services))
        });
        journals.push((generation, unsynced.at(&path)?));
    }
    Ok(Read { model, folder, manifest, journals })
}

fn replay(
    model: &mut Model,
    Record { facts, message }: Record,
    services: &mut Services,
) -> io::Result<()> {
    let (before, facts) = facts::decode(&facts).map_err(io::Error::other)?;
    if before != model.shard.notes.count {
        return Err(io::Error::other(
            "it does not follow on from the files before it, of which one is missing or cut short",
        ));
    }
    AddressSpace::measure().check_edit(&message, 0).map_err(io::Error::other)?;
    let (count, message) = (facts.len() as u64, share(message.into()));
    facts
        .into_iter()
        .try_for_each(|fact| model.replay(fact, &message, services))
        .map_err(io::Error::other)?;
    model.shard.notes.count = before + count;
    Ok(())
}
