//! `.safetensors`.

use std::io::Write;

use anyhow::Result;
use ndwire_frame::{Array, Part};
use ndwire_params::safetensors;
use ndwire_transport::Bytes;

use super::{Contents, Tensor, is_one_unnamed, metadata, name_in_file};

pub(super) fn read(file: &Bytes) -> Result<Contents> {
    let safetensors::Contents { tensors, meta } = safetensors::read(file)?;
    let tensors = tensors.into_iter().map(|(name, it)| Tensor {
        name,
        dtype: it.dtype(),
        shape: it.shape().to_vec(),
        bytes: it.into_bytes(),
    });
    let mut tensors = Vec::from_iter(tensors);
    if let [only] = &mut tensors[..]
        && meta.as_ref().is_some_and(metadata::is_marked_unnamed)
    {
        only.name.clear();
    }
    let message_meta = meta.as_ref().map(metadata::decode).transpose()?.unwrap_or_default();
    Ok(Contents { tensors, message_meta })
}

pub(super) fn write(out: &mut impl Write, arrays: &[Array<'_>], meta: &[u8]) -> Result<()> {
    let parts =
        Vec::from_iter(arrays.iter().map(|array| Part::new(name_in_file(array, arrays), array)));
    Ok(safetensors::write(out, &parts, metadata::encode(meta, is_one_unnamed(arrays)))?)
}
