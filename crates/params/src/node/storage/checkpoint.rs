//! A checkpoint file: named arrays, of which blocks of zeros take no disk.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use ndwire_frame::{AlignedBytes, Part};
use safetensors::tensor::Metadata;

use super::permissions::create_private_file;
use crate::node::replies::Shared;
use crate::safetensors::WORD;

/// Zeros are skipped in stretches of this length or more.
const BUFFER_LEN: usize = 64 << 10;
/// The journal's syncs wait behind what is written and not yet on disk, so that is kept small.
const MOST_UNSYNCED: usize = 32 << 20;

/// Writes and syncs the file, and returns its checksum. It calls `progress` now and then.
pub(super) fn write(
    path: &Path,
    arrays: &[(String, Shared)],
    progress: &dyn Fn(),
) -> io::Result<u32> {
    let parts = Vec::from_iter(arrays.iter().map(|(name, array)| Part::new(name, array)));
    let sparse = Sparse {
        file: create_private_file(path)?,
        hasher: crc32fast::Hasher::new(),
        unsynced: 0,
        progress,
    };
    let mut out = BufWriter::with_capacity(BUFFER_LEN, sparse);
    crate::safetensors::write_with_header_limit(&mut out, &parts, None, usize::MAX)?;
    let Sparse { mut file, hasher, .. } =
        out.into_inner().map_err(io::IntoInnerError::into_error)?;
    file.stream_position().and_then(|len| file.set_len(len))?;
    file.sync_all().map(|()| hasher.finalize())
}

struct Sparse<'a> {
    progress: &'a dyn Fn(),
    file: File,
    hasher: crc32fast::Hasher,
    unsynced: usize,
}

impl Write for Sparse<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.hasher.update(bytes);
        if bytes.len() >= BUFFER_LEN && crate::number::is_zeros(bytes) {
            self.file.seek(SeekFrom::Current(bytes.len() as i64))?;
        } else {
            self.file.write_all(bytes)?;
        }
        self.unsynced += bytes.len();
        if self.unsynced >= MOST_UNSYNCED {
            self.unsynced = 0;
            self.file.sync_data()?;
            (self.progress)();
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A file whose checksum is right. Its arrays are read one at a time.
pub(in crate::node) struct Checkpoint {
    file: File,
    header: Metadata,
    data_offset: usize,
}

impl Checkpoint {
    pub(super) fn open(path: &Path, checksum: u32) -> io::Result<Self> {
        let (mut file, mut hasher, mut buffer) =
            (File::open(path)?, crc32fast::Hasher::new(), vec![0; 1 << 20]);
        while let len @ 1.. = file.read(&mut buffer)? {
            hasher.update(&buffer[..len]);
        }
        if hasher.finalize() != checksum {
            return Err(io::Error::other("it is damaged: its checksum is wrong"));
        }
        let mut header_len = [0; WORD];
        file.read_exact_at(&mut header_len, 0)?;
        let header_len = u64::from_le_bytes(header_len);
        file.seek(SeekFrom::Start(WORD as u64))?;
        let header = serde_json::from_reader(io::BufReader::new((&file).take(header_len)))?;
        Ok(Self { file, header, data_offset: WORD + header_len as usize })
    }

    /// The bytes of an array, and how many there are.
    pub fn array(&self, name: &str) -> io::Result<(impl Read + use<'_>, usize)> {
        let lacking = || io::Error::other(format!("it lacks the array {name:?}"));
        let (start, end) = self.header.info(name).ok_or_else(lacking)?.data_offsets;
        (&self.file).seek(SeekFrom::Start((self.data_offset + start) as u64))?;
        Ok(((&self.file).take((end - start) as u64), end - start))
    }

    pub fn bytes(&self, name: &str) -> io::Result<AlignedBytes> {
        let (mut input, len) = self.array(name)?;
        let mut bytes = AlignedBytes::try_zeroed(len).ok_or(io::ErrorKind::OutOfMemory)?;
        input.read_exact(&mut bytes).map(|()| bytes)
    }
}
