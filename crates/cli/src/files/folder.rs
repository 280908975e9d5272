//! A folder of numbered files, each of which appears only when it is whole and durable.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ndwire_frame::Array;
use ndwire_params::files;

use super::{Kind, draft_in};

pub struct Folder {
    path: PathBuf,
    next: u64,
}

impl Folder {
    /// Makes the folder if need be, and goes on after the files that are there.
    pub fn open(path: &Path) -> Result<Self> {
        files::create_directories_durably(path, 0o777)
            .with_context(|| format!("cannot make the folder {}", path.display()))?;
        draft_in(path)?;
        let number = |entry: fs::DirEntry| entry.path().file_stem()?.to_str()?.parse::<u32>().ok();
        let last = fs::read_dir(path)?.flatten().filter_map(number).max();
        Ok(Self { path: path.to_owned(), next: last.map_or(0, |last| u64::from(last) + 1) })
    }

    pub fn save_bytes(&mut self, bytes: &[u8]) -> Result<PathBuf> {
        self.save("bin", |file| Ok(file.write_all(bytes)?))
    }

    /// Saves `arrays` with the metadata of their message, in a format of [`Kind::best_for_message`].
    pub fn save_message(
        &mut self,
        kind: Kind,
        arrays: &[Array<'_>],
        meta: &[u8],
    ) -> Result<PathBuf> {
        self.save(kind.extension(), |file| kind.write(file, arrays, meta))
    }

    fn save(
        &mut self,
        extension: &str,
        write: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<PathBuf> {
        let mut draft = draft_in(&self.path)?;
        let failure = || format!("cannot write in {}", self.path.display());
        write(draft.as_file_mut()).with_context(failure)?;
        // Another process may write here too.
        let next_path = || {
            self.next += 1;
            self.path.join(format!("{:06}.{extension}", self.next - 1))
        };
        files::persist_new_durably(draft, next_path).with_context(failure)
    }
}
