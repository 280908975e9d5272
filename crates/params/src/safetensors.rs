//! `.safetensors` files, as checkpoints, saved models and the command line use them.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::{self, Write};

use ndwire_frame::{AlignedBytes, Array, DType, Limits, Part};
use ndwire_transport::Bytes;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};

use crate::{Tensor, files};

/// The text metadata of a file.
pub type Meta = HashMap<String, String>;

/// The name that no tensor may have.
pub const RESERVED_NAME: &str = "__metadata__";
/// What a lone array without a name is called in a file.
pub const UNNAMED: &str = "array";
/// The ids of the rows `NAME` are the array `NAME.ids`.
pub const IDS_SUFFIX: &str = ".ids";
/// The header's length comes first, and the header is padded to a multiple of the same size.
pub(crate) const WORD: usize = size_of::<u64>();

/// The longest header that readers of the format accept.
const MAX_HEADER_LEN: usize = 100_000_000;

const TYPES: [(DType, Dtype); 22] = [
    (DType::Bool, Dtype::BOOL),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::Complex64, Dtype::C64),
    (DType::F8E4M3, Dtype::F8_E4M3),
    (DType::F8E5M2, Dtype::F8_E5M2),
    (DType::F8E8M0, Dtype::F8_E8M0),
    (DType::F8E4M3Fnuz, Dtype::F8_E4M3FNUZ),
    (DType::F8E5M2Fnuz, Dtype::F8_E5M2FNUZ),
    (DType::F4E2M1x2, Dtype::F4),
    (DType::F6E2M3Packed, Dtype::F6_E2M3),
    (DType::F6E3M2Packed, Dtype::F6_E3M2),
];

/// What a file holds.
pub struct Contents {
    /// Its tensors, by name, in the order of their bytes.
    pub tensors: Vec<(String, Tensor)>,
    /// Its metadata.
    pub meta: Option<Meta>,
}

/// Reads the bytes of a file. The tensors share them.
pub fn read(file: &Bytes) -> io::Result<Contents> {
    let (header_len, header) = SafeTensors::read_metadata(file).map_err(|error| {
        match files::describe_foreign_format(file) {
            Some(cause) => io::Error::other(format!("it is not a .safetensors file: {cause}")),
            None => io::Error::other(error),
        }
    })?;
    let (data, mut tensors) = (file.slice(WORD + header_len..), Vec::new());
    for name in header.offset_keys() {
        let Some(TensorInfo { dtype, shape, data_offsets: (start, end) }) = header.info(&name)
        else {
            continue;
        };
        let lacking =
            || io::Error::other(format!("tensor {name:?} is {dtype}, which ndwire does not carry"));
        let &(dtype, stored) = TYPES.iter().find(|(_, it)| it == dtype).ok_or_else(lacking)?;
        let shape = rescale_last_axis(&name, shape, stored.bitsize(), dtype.size() * 8)?;
        let array = Array::new("", dtype, &shape, &data[*start..*end]).map_err(io::Error::other)?;
        // The format does not promise alignment.
        let tensor = match array.bytes().as_ptr().addr().is_multiple_of(dtype.size().min(WORD)) {
            true => Tensor::within(&data, &array),
            false => Tensor::own(dtype, shape.clone(), AlignedBytes::from(array.bytes())),
        };
        tensors.push((name, tensor));
    }
    Ok(Contents { tensors, meta: header.metadata().clone() })
}

/// A file counts the values of a packed type along the last axis, and an array counts its bytes.
fn rescale_last_axis(
    name: &str,
    shape: &[usize],
    from_bits: usize,
    to_bits: usize,
) -> io::Result<Vec<usize>> {
    let mut rescaled = shape.to_vec();
    if from_bits != to_bits {
        let bits = shape.last().and_then(|len| len.checked_mul(from_bits));
        let len = bits.filter(|bits| bits.is_multiple_of(to_bits)).ok_or_else(|| {
            io::Error::other(format!(
                "tensor {name:?} has the shape {shape:?} in units of {from_bits} bits, and its \
                 last axis must be a whole number of units of {to_bits} bits"
            ))
        })?;
        rescaled[shape.len() - 1] = len / to_bits;
    }
    Ok(rescaled)
}

/// Writes a file. The format lacks `complex128`, which gets a last axis of two `f64` instead.
pub fn write(out: &mut impl Write, parts: &[Part<'_>], meta: Option<Meta>) -> io::Result<()> {
    write_with_header_limit(out, parts, meta, MAX_HEADER_LEN)
}

/// Like [`write`], for a file whose reader accepts a header of up to `max_header_len` bytes.
pub(crate) fn write_with_header_limit(
    out: &mut impl Write,
    parts: &[Part<'_>],
    meta: Option<Meta>,
    max_header_len: usize,
) -> io::Result<()> {
    // With the widest types first, every tensor is aligned for readers that map the file.
    let mut ordered = parts.to_vec();
    ordered.sort_by_key(|part| Reverse(part.source.dtype().size()));
    let (mut entries, mut end) = (HashMap::new(), 0);
    for Part { name, source, .. } in &ordered {
        let (dtype, shape) = match TYPES.iter().find(|(ours, _)| *ours == source.dtype()) {
            Some(&(ours, stored)) => (
                stored,
                rescale_last_axis(name, source.shape(), ours.size() * 8, stored.bitsize())?,
            ),
            None => (Dtype::F64, [source.shape(), &[2]].concat()),
        };
        let data_offsets = (
            end,
            end + Limits::WIDEST
                .byte_len(source.dtype(), source.shape())
                .map_err(io::Error::other)?,
        );
        if *name == RESERVED_NAME
            || entries.insert(*name, TensorInfo { dtype, shape, data_offsets }).is_some()
        {
            return Err(io::Error::other(format!("the name {name:?} is taken in the file")));
        }
        end = data_offsets.1;
    }
    let entries =
        ordered.iter().filter_map(|it| Some((it.name.to_owned(), entries.remove(it.name)?)));
    let mut header =
        serde_json::to_vec(&Metadata::new(meta, entries.collect()).map_err(io::Error::other)?)?;
    header.resize(header.len().next_multiple_of(WORD), b' ');
    if header.len() > max_header_len {
        return Err(io::Error::other(format!(
            "the names and metadata of its {} tensors need a header of {} bytes, and safetensors \
             allows {max_header_len}; use fewer tensors or shorter names",
            parts.len(),
            header.len()
        )));
    }
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    ordered.iter().try_for_each(|part| part.source.write_elements(out))
}
