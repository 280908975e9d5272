//! A data directory and its files are their owner's alone.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

const DIRECTORY_MODE: u32 = 0o700;
const FILE_MODE: u32 = 0o600;
const GROUP_AND_OTHERS: u32 = 0o077;

pub(super) fn create_private_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().mode(DIRECTORY_MODE).create(path)
}

/// Creates the file, or truncates it.
pub(super) fn create_private_file(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(true).mode(FILE_MODE).open(path)
}

/// Creates the file, or keeps its contents.
pub(super) fn append_to_private_file(path: &Path) -> io::Result<File> {
    OpenOptions::new().append(true).create(true).mode(FILE_MODE).open(path)
}

/// Removes the permissions of the group and of others. A failure is only logged, because the node
/// may have been given a directory of another owner, or on a file system without modes.
pub(super) fn restrict_to_owner(path: &Path) {
    let restrict = || match fs::metadata(path)?.permissions().mode() {
        mode if mode & GROUP_AND_OTHERS == 0 => Ok(()),
        mode => fs::set_permissions(path, Permissions::from_mode(mode & !GROUP_AND_OTHERS)),
    };
    if let Err(error) = restrict() {
        tracing::warn!("cannot make {} private to its owner: {error}", path.display());
    }
}
