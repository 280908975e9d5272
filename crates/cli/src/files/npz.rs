//! NumPy's `.npz`: a zip archive of `.npy` files. A message's metadata is one more member.

use std::io::{Read, Seek, Write};

use anyhow::{Context, Result, ensure};
use ndwire_frame::Array;
use ndwire_params::files::PICKLE_ERROR;
use ndwire_transport::Options;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::metadata::{TEXT_KEY, UNNAMED_KEY};
use super::{Contents, Tensor, is_one_unnamed, name_in_file, npy};

pub(super) fn read(file: impl Read + Seek) -> Result<Contents> {
    let mut archive = ZipArchive::new(file).context("it is a damaged or incomplete zip archive")?;
    ensure!(!archive.file_names().flatten().any(|path| path.ends_with(".pkl")), PICKLE_ERROR);
    // Members can overlap and compress a thousandfold, so the file's own size bounds nothing.
    let sizes =
        (0..archive.len()).map(|index| archive.by_index_raw(index).map(|it| u128::from(it.size())));
    let (total, limit) = (sizes.sum::<Result<u128, _>>()?, Options::default().max_held_len);
    ensure!(
        total <= limit as u128,
        "it unpacks to {total} bytes, and the limit is {limit}, half of this host's memory"
    );
    let (mut tensors, mut message_meta, mut is_unnamed) = (Vec::new(), Vec::new(), false);
    for index in 0..archive.len() {
        let mut member = archive.by_index(index)?;
        let (path, size) = (member.name()?.into_owned(), member.size());
        match &*path {
            TEXT_KEY => {
                // The checksum is checked at the member's end.
                member.take(size + 1).read_to_end(&mut message_meta)?;
                continue;
            }
            UNNAMED_KEY => {
                is_unnamed = true;
                continue;
            }
            _ => {}
        }
        let name = path
            .strip_suffix(".npy")
            .with_context(|| format!("its member {path:?} is not an array"))?;
        let tensor = npy::read(member.by_ref().take(size)).and_then(|tensor| {
            // The checksum is checked at the member's end.
            ensure!(member.read(&mut [0])? == 0, "bytes follow its array");
            Ok(Tensor { name: name.to_owned(), ..tensor })
        });
        tensors.push(tensor.with_context(|| format!("array {name:?}"))?);
    }
    if let ([only], true) = (&mut tensors[..], is_unnamed) {
        only.name.clear();
    }
    Ok(Contents { tensors, message_meta })
}

pub(super) fn write(
    out: &mut (impl Write + Seek),
    arrays: &[Array<'_>],
    meta: &[u8],
) -> Result<()> {
    let mut archive = ZipWriter::new(out);
    let options =
        SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for array in arrays {
        archive.start_file(format!("{}.npy", name_in_file(array, arrays)), options)?;
        npy::write(&mut archive, array)?;
    }
    if !meta.is_empty() {
        archive.start_file(TEXT_KEY, options)?;
        archive.write_all(meta)?;
        if is_one_unnamed(arrays) {
            archive.start_file(UNNAMED_KEY, options)?;
        }
    }
    archive.finish()?;
    Ok(())
}
