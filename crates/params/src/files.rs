//! Memory for what a file holds, and files that appear only when they are whole and durable.

use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ndwire_transport::{Bytes, Options};
use tempfile::NamedTempFile;

use crate::holder::{HUGE_PAGE_LEN, Memory};
use crate::tensor::share;

/// How many of a file's first bytes [`describe_foreign_format`] examines.
pub const FORMAT_HEAD_LEN: usize = 512;
/// Why a pickle is not loaded.
pub const PICKLE_ERROR: &str = "it is a pickle, as pickle.dump and torch.save write, and loading one \
    could run any code; load it in Python and save its arrays with safetensors or numpy.savez";

/// All of a file. It is copied, since a mapped one could change or shrink while it is in use.
pub fn to_end(mut file: impl Read, metadata: &Metadata) -> io::Result<Bytes> {
    let len = metadata.len() as usize;
    // Pipes and the files of /proc tell no length.
    if len < HUGE_PAGE_LEN {
        let mut bytes = Vec::with_capacity(len);
        file.read_to_end(&mut bytes)?;
        return Ok(bytes.into());
    }
    filled(len, |bytes| file.read_exact(bytes))
}

/// `len` aligned bytes that `fill` writes.
pub fn filled<E: From<io::Error>>(
    len: usize,
    fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
) -> Result<Bytes, E> {
    // The kernel would promise more than the host has, and a message cannot be longer.
    let fits = len < HUGE_PAGE_LEN || len <= Options::default().max_message_len;
    let mut memory = fits.then(|| Memory::try_zeroed(len)).flatten().ok_or_else(|| {
        io::Error::new(ErrorKind::OutOfMemory, format!("there is no memory for its {len} bytes"))
    })?;
    fill(&mut memory).map(|()| share(Arc::new(memory)))
}

/// The folder that has, or will have, the file at `path`.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."))
}

/// A hidden file in `folder` that is removed unless it is given its real name.
pub fn draft_in(folder: &Path) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".partial").permissions(Permissions::from_mode(0o666)).tempfile_in(folder)
}

/// Gives `draft` the name `path`, and the permissions of the file that it replaces. After a crash
/// `path` has either its old or its new contents, and the new ones once this has returned.
pub fn persist_durably(draft: NamedTempFile, path: &Path) -> io::Result<()> {
    if let Ok(replaced) = fs::metadata(path) {
        // A file system without permissions, such as FAT, refuses this.
        let _ = draft.as_file().set_permissions(Permissions::from_mode(replaced.mode() & 0o777));
    }
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    sync_directory(folder_of(path))
}

/// Like [`persist_durably`], under the first path from `next_path` that no file has. Returns it.
pub fn persist_new_durably(
    mut draft: NamedTempFile,
    mut next_path: impl FnMut() -> PathBuf,
) -> io::Result<PathBuf> {
    draft.as_file().sync_all()?;
    loop {
        let path = next_path();
        match draft.persist_noclobber(&path) {
            Ok(_) => return sync_directory(folder_of(&path)).map(|()| path),
            Err(failure) if failure.error.kind() == ErrorKind::AlreadyExists => {
                draft = failure.file;
            }
            Err(failure) => return Err(failure.error),
        }
    }
}

/// Creates `path` and its missing ancestors with `mode`, less the umask, and syncs their entries.
pub fn create_directories_durably(path: &Path, mode: u32) -> io::Result<()> {
    let is_missing = |it: &&Path| !it.as_os_str().is_empty() && !it.exists();
    let missing = Vec::from_iter(path.ancestors().take_while(is_missing));
    DirBuilder::new().recursive(true).mode(mode).create(path)?;
    missing.into_iter().try_for_each(|created| sync_directory(folder_of(created)))
}

/// Makes the entries of the directory `path` durable.
pub fn sync_directory(path: &Path) -> io::Result<()> {
    match File::open(path).and_then(|directory| directory.sync_all()) {
        // Some network file systems have no such call, and a write-only directory cannot be opened.
        Err(error)
            if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::PermissionDenied) =>
        {
            Ok(())
        }
        outcome => outcome,
    }
}

/// What a file that is not in the expected format really is, judged by its first bytes, and what
/// to do about it. `None` if they match no common format.
pub fn describe_foreign_format(head: &[u8]) -> Option<&'static str> {
    let head = &head[..head.len().min(FORMAT_HEAD_LEN)];
    let contains = |text: &[u8]| head.windows(text.len()).any(|window| window == text);
    let starts_with_any = |all: &[&str]| all.iter().any(|it| head.starts_with(it.as_bytes()));
    // Protocols 0 and 1, of which Python 2 used 0 by default, have no magic number.
    let old_pickles =
        ["(dp", "(lp", "}q", "]q", "(cnumpy", "cnumpy", "ccopy_reg\n", "ccollections\n"];
    Some(match head {
        [] => "it is empty",
        // A damaged safetensors file, whose first bytes are a length and can be anything.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => return None,
        [0x80, 2..=5, ..] => PICKLE_ERROR,
        _ if starts_with_any(&old_pickles) => PICKLE_ERROR,
        [b'P', b'K', 3, 4, ..] if contains(b".pkl") => PICKLE_ERROR,
        [b'P', b'K', 3, 4, ..] => "it is a zip archive, such as a .npz file",
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => "it is a .npy file",
        [0x1f, 0x8b, ..] => "it is compressed with gzip; run gunzip on it",
        [0x89, b'H', b'D', b'F', ..] => "it is an HDF5 file; save its arrays with safetensors",
        [b'G', b'G', b'U', b'F', ..] => "it is a GGUF file; use the model's safetensors weights",
        _ if contains(b"version https://git-lfs") => {
            "it is a Git LFS pointer, not the file that it points to; run git lfs pull"
        }
        _ if head.trim_ascii_start().starts_with(b"<")
            && (contains(b"html") || contains(b"HTML")) =>
        {
            "it is an HTML page, which a failed download leaves; download the file itself"
        }
        _ => return None,
    })
}
