//! The files of a data folder. See `docs/formats.md`.

use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ndwire_transport::Uninherited;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::journal::Owner;
use super::permissions::{create_private_directory, create_private_file, restrict_to_owner};
use crate::Error;
use crate::error::At;
use crate::files::{folder_of, sync_directory};
use crate::format::{self, FORMAT};
use crate::layout::NodeId;
use crate::protocol::ModelId;

const IDENTITY: &str = "node.json";
const MANIFEST: &str = "manifest.json";
const MODEL_PREFIX: &str = "model-";
const DROPPED_SUFFIX: &str = "dropped";
const JOURNAL_PREFIX: &str = "journal-";
const CHECKPOINT_PREFIX: &str = "checkpoint-";
const STICKY_BIT: u32 = 0o1000;

#[derive(Serialize, Deserialize)]
struct Identity {
    node: NodeId,
}

/// Names the checkpoint that a model starts from. The journals from its generation on follow it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(in crate::node) struct Manifest {
    pub name: String,
    pub id: ModelId,
    /// That of the checkpoint.
    pub version: u64,
    pub generation: u64,
    pub checksum: u32,
    /// False while the model takes updates that are in no journal.
    pub is_complete: bool,
    /// That of the checkpoint and its journals. It is stored as the file's own.
    #[serde(skip)]
    pub format: u32,
}

/// A JSON file with its format and a checksum of the rest.
#[derive(Serialize, Deserialize)]
struct Sealed<T> {
    format: u32,
    #[serde(flatten)]
    contents: T,
    own_checksum: u32,
}

/// A data folder that no other node can open while this lives.
pub(super) struct Folder {
    path: PathBuf,
    pub node: NodeId,
    /// The directory and its identity file. A forked child would otherwise hold their locks for as
    /// long as it lives.
    _locks: [Uninherited<File>; 2],
}

impl Folder {
    /// NFS shares only a lock on a regular file that is open for writing, and the identity file is
    /// never replaced. Nodes of format 1 lock the directory alone.
    pub fn open(path: &Path) -> Result<Self, Error> {
        create_directory(path).at(path)?;
        let (directory, identity) =
            (Uninherited::new(|| File::open(path)).at(path)?, path.join(IDENTITY));
        if let Err(error @ TryLockError::WouldBlock) = directory.try_lock() {
            return Err(describe_lock_error(error)).at(path);
        }
        if !identity.exists() && list_models(path)?.is_empty() {
            sync_ancestors(path).at(path)?;
            create_identity(path).at(&identity)?;
        }
        let node = read_json::<Identity>(&identity)?.contents.node;
        let file =
            Uninherited::new(|| File::options().write(true).open(&identity)).at(&identity)?;
        file.try_lock().map_err(describe_lock_error).at(path)?;
        Ok(Self { path: path.to_owned(), node, _locks: [directory, file] })
    }

    /// Takes from other users the access that format 1, or a restored backup, has given them. A
    /// directory that also has other contents, or is meant to be shared, keeps its own mode.
    pub fn restrict_to_owner(&self) -> Result<(), Error> {
        let (models, all) = (self.entries()?, list(&self.path, "", |_| Some(()))?);
        let mut is_dedicated = fs::metadata(&self.path).at(&self.path)?.mode() & STICKY_BIT == 0;
        let own_paths = HashSet::<&Path>::from_iter(models.iter().map(ModelFolder::path));
        for ((), path) in &all {
            if own_paths.contains(&**path) {
                list(path, "", |_| Some(()))?.iter().for_each(|((), file)| restrict_to_owner(file));
                restrict_to_owner(path);
            } else if path.ends_with(IDENTITY) {
                restrict_to_owner(path);
            } else {
                is_dedicated &= path.ends_with("lost+found");
            }
        }
        if is_dedicated {
            restrict_to_owner(&self.path);
        }
        Ok(())
    }

    /// The folders of models, and those that a drop or a creation has left behind.
    pub fn models(&self) -> Result<(Vec<ModelFolder>, Vec<ModelFolder>), Error> {
        sync(&self.path)?;
        let (mut models, mut leftovers) = (Vec::new(), Vec::new());
        for folder in self.entries()? {
            let is_dropped = folder.path.extension().is_some();
            match !is_dropped && folder.has_had_manifest()? {
                true => models.push(folder),
                false => leftovers.push(folder),
            }
        }
        Ok((models, leftovers))
    }

    /// Its name comes from the id, so nothing that a client has chosen is ever part of a path.
    pub fn add_model(&self, id: ModelId) -> Result<ModelFolder, Error> {
        let path = self.path.join(format!("{MODEL_PREFIX}{:016x}", id.0));
        create_private_directory(&path).at(&path).map(|()| self.model_folder(id.0, path))
    }

    fn model_folder(&self, model: u64, path: PathBuf) -> ModelFolder {
        ModelFolder { path, owner: Owner { node: self.node.0, model } }
    }

    fn entries(&self) -> Result<Vec<ModelFolder>, Error> {
        Ok(list_models(&self.path)?
            .into_iter()
            .map(|(id, path)| self.model_folder(id, path))
            .collect())
    }
}

fn list_models(directory: &Path) -> Result<Vec<(u64, PathBuf)>, Error> {
    list(directory, MODEL_PREFIX, |rest| {
        let id =
            rest.strip_suffix(DROPPED_SUFFIX).and_then(|it| it.strip_suffix('.')).unwrap_or(rest);
        u64::from_str_radix(id, 16).ok().filter(|_| id.len() == 16)
    })
}

/// Missing parents get the usual mode, since they may come to hold other things.
fn create_directory(path: &Path) -> io::Result<()> {
    if !path.is_dir() {
        let parent = folder_of(path);
        if !parent.exists() {
            fs::create_dir_all(parent)?;
        }
        create_private_directory(path)
            .or_else(|it| if path.is_dir() { Ok(()) } else { Err(it) })?;
    }
    Ok(())
}

/// Makes the path to a new data directory durable, whoever has made its components.
fn sync_ancestors(path: &Path) -> io::Result<()> {
    let (path, device) = (fs::canonicalize(path)?, fs::metadata(path)?.dev());
    let is_same_device =
        |ancestor: &&Path| fs::metadata(ancestor).is_ok_and(|it| it.dev() == device);
    path.ancestors().skip(1).take_while(is_same_device).try_for_each(
        |ancestor| match sync_directory(ancestor) {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem
                ) =>
            {
                Ok(())
            }
            outcome => outcome,
        },
    )
}

/// Of two hosts that start on a new directory at once, one identity wins.
fn create_identity(directory: &Path) -> io::Result<()> {
    let mut draft = tempfile::Builder::new().prefix(".partial").tempfile_in(directory)?;
    draft.write_all(&seal(&Identity { node: NodeId(ndwire_transport::random_id()) }, FORMAT)?)?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(directory.join(IDENTITY)) {
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
        _ => sync_directory(directory),
    }
}

fn describe_lock_error(error: TryLockError) -> io::Error {
    match error {
        TryLockError::WouldBlock => io::Error::other("another node is using this folder"),
        TryLockError::Error(error) => error,
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(in crate::node) struct ModelFolder {
    path: PathBuf,
    pub owner: Owner,
}

impl ModelFolder {
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn journal(&self, generation: u64) -> PathBuf {
        self.path.join(format!("{JOURNAL_PREFIX}{generation}"))
    }

    pub fn checkpoint(&self, generation: u64) -> PathBuf {
        self.path.join(format!("{CHECKPOINT_PREFIX}{generation}.safetensors"))
    }

    /// The generations of its journals, from `first` on and in order.
    pub fn journals(&self, first: u64) -> Result<Vec<u64>, Error> {
        let all = list(&self.path, JOURNAL_PREFIX, |rest| rest.parse().ok())?;
        Ok(all.into_iter().map(|(generation, _)| generation).filter(|&it| it >= first).collect())
    }

    pub fn manifest(&self) -> Result<Manifest, Error> {
        read_json(&self.path.join(MANIFEST)).map(|it| Manifest { format: it.format, ..it.contents })
    }

    /// Until then it has only its first checkpoint and an empty journal.
    fn has_had_manifest(&self) -> Result<bool, Error> {
        let has_records = fs::metadata(self.journal(1)).is_ok_and(|it| it.len() > 0);
        Ok(self.path.join(MANIFEST).exists()
            || has_records
            || !self.journals(2)?.is_empty()
            || !self.other_checkpoints(1)?.is_empty())
    }

    fn other_checkpoints(&self, generation: u64) -> Result<Vec<(u64, PathBuf)>, Error> {
        list(&self.path, CHECKPOINT_PREFIX, |rest| {
            rest.strip_suffix(".safetensors")?.parse().ok().filter(|&it| it != generation)
        })
    }

    /// Replaces the manifest at once, and removes the files that it makes needless.
    pub fn install(&self, manifest: &Manifest) -> Result<(), Error> {
        write_json(&self.path.join(MANIFEST), manifest, manifest.format)?;
        self.sync_parent()?;
        self.tidy(manifest.generation)
    }

    /// Removes all but the checkpoint of `generation` and the journals that follow it.
    pub fn tidy(&self, generation: u64) -> Result<(), Error> {
        let journals = list(&self.path, JOURNAL_PREFIX, |rest| {
            rest.parse().ok().filter(|&it: &u64| it < generation)
        })?;
        let mut needless = journals.into_iter().chain(self.other_checkpoints(generation)?);
        needless.try_for_each(|(_, path)| fs::remove_file(&path).at(&path))
    }

    /// Makes it no model's folder, for good once its parent is [synced](Self::sync_parent).
    pub fn retire(&self) -> Result<Self, Error> {
        let dropped = self.path.with_extension(DROPPED_SUFFIX);
        fs::rename(&self.path, &dropped).at(&self.path)?;
        Ok(Self { path: dropped, owner: self.owner })
    }

    pub fn sync_parent(&self) -> Result<(), Error> {
        sync(folder_of(&self.path))
    }

    pub fn delete(&self) -> Result<(), Error> {
        fs::remove_dir_all(&self.path).at(&self.path)
    }
}

/// Makes the names in a folder durable.
pub(super) fn sync(folder: &Path) -> Result<(), Error> {
    sync_directory(folder).at(folder)
}

/// The entries whose names are `prefix` and then something that `parse` takes, in its order.
fn list<T: Ord>(
    folder: &Path,
    prefix: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Vec<(T, PathBuf)>, Error> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).at(folder)? {
        let entry = entry.at(folder)?;
        let key = entry.file_name().to_str().and_then(|name| parse(name.strip_prefix(prefix)?));
        found.extend(key.map(|key| (key, entry.path())));
    }
    found.sort();
    Ok(found)
}

fn read_json<T: Serialize + DeserializeOwned>(path: &Path) -> Result<Sealed<T>, Error> {
    let damaged = |cause: String| io::Error::other(format!("it is damaged: {cause}"));
    let read = || {
        let json: serde_json::Value =
            serde_json::from_slice(&fs::read(path)?).map_err(|it| damaged(it.to_string()))?;
        format::check(json["format"].as_u64())?;
        let sealed: Sealed<T> =
            serde_json::from_value(json).map_err(|it| damaged(it.to_string()))?;
        let is_sound =
            sealed.own_checksum == crc32fast::hash(&serde_json::to_vec(&sealed.contents)?);
        if is_sound { Ok(sealed) } else { Err(damaged("its checksum is wrong".to_owned())) }
    };
    read().at(path)
}

fn seal(contents: &impl Serialize, format: u32) -> io::Result<Vec<u8>> {
    let own_checksum = crc32fast::hash(&serde_json::to_vec(contents)?);
    Ok(serde_json::to_vec_pretty(&Sealed { format, contents, own_checksum })?)
}

fn write_json(path: &Path, contents: &impl Serialize, format: u32) -> Result<(), Error> {
    let draft = path.with_extension("new");
    let write = || {
        let mut file = create_private_file(&draft)?;
        file.write_all(&seal(contents, format)?)?;
        file.sync_all().and_then(|()| fs::rename(&draft, path))
    };
    write().at(path)?;
    sync(folder_of(path))
}
