//! Arrays in `.npy`, `.npz` and `.safetensors` files.

mod folder;
mod ids;
mod metadata;
mod npy;
mod npz;
mod safetensors;

use std::fs::File;
use std::io::{BufReader, BufWriter, Cursor, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
pub use folder::Folder;
use ndwire_frame::{Address, Array, DType, Part};
use ndwire_params::files::{self, FORMAT_HEAD_LEN};
use ndwire_params::safetensors::{RESERVED_NAME, UNNAMED};
use ndwire_transport::Bytes;
use tempfile::NamedTempFile;

pub const UNKNOWN_FORMAT: &str = "it is not a .npy, .npz or .safetensors file";

/// Escaped and written twice, this much metadata still fits in the header of a `.safetensors` file.
const MAX_SAFETENSORS_META_LEN: usize = 4 << 20;

/// Little-endian elements in row-major order.
struct Tensor {
    name: String,
    dtype: DType,
    shape: Vec<usize>,
    bytes: Bytes,
}

/// What a file holds.
pub struct Contents {
    tensors: Vec<Tensor>,
    /// The metadata of a message with these arrays. It is empty if there is none.
    pub message_meta: Vec<u8>,
}

impl Contents {
    /// Reads a file of any of the formats, whatever its name.
    pub fn read(path: &Path) -> Result<Self> {
        let contents = File::open(path).map_err(Into::into).and_then(Self::read_from);
        contents.with_context(|| format!("cannot read {}", path.display()))
    }

    fn read_from(file: File) -> Result<Self> {
        // A pipe cannot go back, so what has told the format is put in front again.
        let (mut head, metadata) = (Vec::new(), file.metadata()?);
        (&file).take(FORMAT_HEAD_LEN as u64).read_to_end(&mut head)?;
        let whole = head.chain(&file);
        match head[..] {
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => {
                Ok(Self { tensors: vec![npy::read(whole)?], message_meta: Vec::new() })
            }
            [b'P', b'K', 3 | 5, 4 | 6, ..] if metadata.is_file() => {
                npz::read(BufReader::new(&file))
            }
            [b'P', b'K', 3 | 5, 4 | 6, ..] => {
                npz::read(Cursor::new(files::to_end(whole, &metadata)?))
            }
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
                safetensors::read(&files::to_end(whole, &metadata)?)
            }
            _ => match files::describe_foreign_format(&head) {
                Some(cause) => Err(anyhow!(cause.to_owned()).context(UNKNOWN_FORMAT)),
                None => bail!(UNKNOWN_FORMAT),
            },
        }
    }

    /// Keeps the tensor called `name`, if one is asked for, or gives that name to the only one.
    /// The ids of its rows go with it.
    pub fn pick(mut self, name: Option<&str>) -> Result<Self> {
        let Some(name) = name else { return Ok(self) };
        let has_it = self.tensors.iter().any(|tensor| tensor.name == name);
        match &mut self.tensors[..] {
            [only] => name.clone_into(&mut only.name),
            [one, other] if !has_it => {
                let (rows, ids) = if one.name < other.name { (one, other) } else { (other, one) };
                if ids.name == ids::name_for(&rows.name) {
                    (rows.name, ids.name) = (name.to_owned(), ids::name_for(name));
                }
            }
            _ => {}
        }
        self.tensors.retain(|tensor| tensor.name == name || tensor.name == ids::name_for(name));
        ensure!(!self.tensors.is_empty(), "the file has no tensor named {name:?}");
        Ok(self)
    }

    pub fn arrays(&self) -> Result<Vec<Array<'_>>> {
        let arrays =
            self.tensors.iter().map(|it| Array::new(&it.name, it.dtype, &it.shape, &it.bytes));
        Ok(arrays.collect::<Result<_, _>>()?)
    }

    pub fn byte_len(&self) -> usize {
        self.tensors.iter().map(|tensor| tensor.bytes.len()).sum()
    }
}

pub fn read_bytes(path: &Path) -> Result<Bytes> {
    let bytes = File::open(path).and_then(|file| files::to_end(&file, &file.metadata()?));
    bytes.with_context(|| format!("cannot read {}", path.display()))
}

pub fn parts<'a>(arrays: &'a [Array<'a>]) -> Vec<Part<'a>> {
    arrays.iter().map(Part::from).collect()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Npy,
    Safetensors,
    Npz,
}

impl Kind {
    const ALL: [Self; 3] = [Self::Npy, Self::Safetensors, Self::Npz];

    fn extension(self) -> &'static str {
        match self {
            Self::Npy => "npy",
            Self::Safetensors => "safetensors",
            Self::Npz => "npz",
        }
    }

    pub fn of_path(path: &Path) -> Result<Self> {
        let matches = |kind: &Self| {
            path.extension().is_some_and(|it| it.eq_ignore_ascii_case(kind.extension()))
        };
        Self::ALL
            .into_iter()
            .find(matches)
            .with_context(|| format!("{} must end in .npy, .npz or .safetensors", path.display()))
    }

    /// The simplest format that keeps the arrays' types, names and addresses, and the metadata.
    pub fn best_for_message(arrays: &[Array<'_>], meta: &[u8]) -> Result<Self> {
        let is_bare = meta.is_empty() && arrays.iter().all(|array| array.name().is_empty());
        let candidates: &[Self] = match meta.len() {
            _ if is_bare => &Self::ALL,
            ..=MAX_SAFETENSORS_META_LEN => &[Self::Safetensors, Self::Npz],
            _ => &[Self::Npz, Self::Safetensors],
        };
        let kind = candidates.iter().find(|kind| kind.check(arrays).is_ok());
        kind.copied().context("no file format holds all of its arrays")
    }

    fn check(self, arrays: &[Array<'_>]) -> Result<()> {
        ensure!(
            self != Self::Npy || arrays.len() == 1,
            "a .npy file holds one array, not {}; use .safetensors or .npz, or --tensor",
            arrays.len()
        );
        for array in arrays {
            match (self, array.address()) {
                (_, Address::Along { .. }) => bail!("no file has room for a sub-tensor's place"),
                (Self::Npy, Address::Rows(_)) => bail!(
                    "a .npy file has no room for a table's ids; use .safetensors or .npz, or --rows"
                ),
                _ => {}
            }
            match (self, array.dtype()) {
                (Self::Npy | Self::Npz, dtype) if !npy::supports(dtype) => {
                    bail!("NumPy's formats lack {dtype}; use .safetensors")
                }
                (Self::Safetensors, DType::Complex128) => {
                    bail!(".safetensors lacks complex128; use .npz")
                }
                (Self::Safetensors, _) if array.name() == RESERVED_NAME => {
                    bail!(".safetensors reserves the name {:?}; use .npz", array.name())
                }
                _ => {}
            }
        }
        ids::check_names(arrays)
    }

    fn write(self, file: &mut File, arrays: &[Array<'_>], meta: &[u8]) -> Result<()> {
        self.check(arrays)?;
        let mut out = BufWriter::new(file);
        ids::with_ids(arrays, |all| match self {
            Self::Npy => npy::write(&mut out, &all[0]),
            Self::Safetensors => safetensors::write(&mut out, all, meta),
            Self::Npz => npz::write(&mut out, all, meta),
        })?;
        Ok(out.flush()?)
    }
}

fn is_one_unnamed(arrays: &[Array<'_>]) -> bool {
    matches!(arrays, [only] if only.name().is_empty())
}

fn name_in_file<'a>(array: &Array<'a>, all: &[Array<'_>]) -> &'a str {
    if is_one_unnamed(all) { UNNAMED } else { array.name() }
}

/// A file that appears under its name only when it is whole and durable.
pub struct Output<'a> {
    path: &'a Path,
    kind: Kind,
    draft: NamedTempFile,
}

impl<'a> Output<'a> {
    /// Fails now if the file could not be written later.
    pub fn prepare(path: &'a Path) -> Result<Self> {
        Ok(Self { path, kind: Kind::of_path(path)?, draft: draft_in(files::folder_of(path))? })
    }

    pub fn holds_several(&self) -> bool {
        self.kind != Kind::Npy
    }

    pub fn write(mut self, arrays: &[Array<'_>]) -> Result<()> {
        let written = self
            .kind
            .write(self.draft.as_file_mut(), arrays, &[])
            .and_then(|()| Ok(files::persist_durably(self.draft, self.path)?));
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

fn draft_in(folder: &Path) -> Result<NamedTempFile> {
    files::draft_in(folder).with_context(|| format!("cannot write in {}", folder.display()))
}
