//! NumPy's `.npy`.

use std::io::{self, ErrorKind, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use ndwire_frame::ndarray::ArrayViewD;
use ndwire_frame::{Array, Complex64, DType, Element, Source};
use ndwire_params::files;
use ndwire_transport::Bytes;
use npyz::{Endianness, NpyHeader, Order, TypeStr, WriteOptions, WriterBuilder};

use super::Tensor;

/// NumPy's own limit. The header of an array of numbers is far shorter.
const MAX_HEADER_LEN: usize = 10_000;
/// The dictionary, the shape, and the unit of a type such as `<M8[s]`.
const MAX_BRACKET_COUNT: usize = 3;
const STRUCTURED_ERROR: &str =
    "it holds a structured array; save each field as an array of its own";

/// NumPy's letter for the kind of each type.
fn letter(dtype: DType) -> Option<&'static str> {
    use DType::*;
    match dtype {
        Bool => Some("b"),
        I8 | I16 | I32 | I64 => Some("i"),
        U8 | U16 | U32 | U64 => Some("u"),
        F16 | F32 | F64 => Some("f"),
        Complex64 | Complex128 => Some("c"),
        _ => None,
    }
}

pub(super) fn supports(dtype: DType) -> bool {
    letter(dtype).is_some()
}

/// Reads the header, and checks what its parser does not: that one allocates whatever length the
/// file claims, and takes time exponential in the depth of brackets.
fn read_header(mut reader: impl Read) -> Result<NpyHeader> {
    const DAMAGED: &str = "its header is damaged";
    let (mut magic_and_version, mut len_bytes) = ([0; 8], [0; 4]);
    reader.read_exact(&mut magic_and_version).context(DAMAGED)?;
    let len_size = if magic_and_version[6] == 1 { 2 } else { 4 };
    reader.read_exact(&mut len_bytes[..len_size]).context(DAMAGED)?;
    let len = u32::from_le_bytes(len_bytes) as usize;
    let mut text = vec![0; len.min(MAX_HEADER_LEN)];
    let outcome = reader.read_exact(&mut text);
    ensure!(!String::from_utf8_lossy(&text).contains("'descr': ["), STRUCTURED_ERROR);
    ensure!(
        len <= MAX_HEADER_LEN,
        "its header claims {len} bytes, and the limit is {MAX_HEADER_LEN}"
    );
    outcome.context(DAMAGED)?;
    let bracket_count = text.iter().filter(|byte| b"([{".contains(byte)).count();
    ensure!(
        bracket_count <= MAX_BRACKET_COUNT,
        "{DAMAGED}: it opens {bracket_count} brackets, and the limit is {MAX_BRACKET_COUNT}"
    );
    // Python 2 wrote the shape (3, 4) as (3L, 4L), and a Unicode string as u'<f4'.
    for index in 1..text.len() {
        match (text[index - 1], text[index]) {
            (b'0'..=b'9', b'L') => text[index] = b' ',
            (b'u', b'\'') => text[index - 1] = b' ',
            _ => {}
        }
    }
    let header = [&magic_and_version[..], &len_bytes[..len_size], &text].concat();
    NpyHeader::from_reader(&header[..]).context(DAMAGED)
}

struct Layout {
    dtype: DType,
    shape: Vec<usize>,
    len: usize,
    is_big_endian: bool,
    is_fortran: bool,
}

impl Layout {
    fn read(reader: impl Read) -> Result<Self> {
        let header = read_header(reader)?;
        ensure!(
            !header.uses_pickled_array(),
            "it holds a pickled object array, and loading a pickle could run any code"
        );
        let npyz::DType::Plain(kind) = header.dtype() else { bail!(STRUCTURED_ERROR) };
        let matches = |dtype: &&DType| {
            letter(**dtype) == Some(kind.type_char().to_str())
                && kind.num_bytes() == Some(dtype.size())
        };
        let &dtype = DType::ALL.iter().find(matches).with_context(|| {
            format!("its element type {kind} is not a number type that ndwire carries")
        })?;
        let shape = Vec::from_iter(header.shape().iter().map(|&len| len as usize));
        let is_big_endian = kind.endianness() == Endianness::Big;
        let is_fortran = header.order() == Order::Fortran && shape.len() > 1;
        Ok(Self { dtype, len: dtype.byte_len(&shape)?, shape, is_big_endian, is_fortran })
    }

    /// In the order of the file, and little-endian.
    fn read_elements(&self, reader: impl Read) -> Result<Bytes> {
        files::filled(self.len, |bytes| {
            let mut rest = reader.take(self.len as u64);
            match rest.read_exact(bytes) {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => bail!(
                    "it is cut short: its values take {} bytes, and {} are there",
                    self.len,
                    self.len - rest.limit() as usize
                ),
                outcome => outcome?,
            }
            let parts = if letter(self.dtype) == Some("c") { 2 } else { 1 };
            match self.dtype.size() / parts {
                2 if self.is_big_endian => swap_bytes::<2>(bytes),
                4 if self.is_big_endian => swap_bytes::<4>(bytes),
                8 if self.is_big_endian => swap_bytes::<8>(bytes),
                _ => {}
            }
            Ok(())
        })
    }
}

fn swap_bytes<const N: usize>(bytes: &mut [u8]) {
    bytes.as_chunks_mut::<N>().0.iter_mut().for_each(|number| number.reverse());
}

fn to_row_major<T: Element>(shape: &[usize], bytes: &[u8]) -> Result<Bytes> {
    let reversed = Vec::from_iter(shape.iter().rev().copied());
    let view: ArrayViewD<'_, T> = Array::new("", T::DTYPE, &reversed, bytes)?.view()?;
    files::filled(bytes.len(), |mut packed| Ok(view.t().write_elements(&mut packed)?))
}

/// Reads one array, which must be all that `reader` has.
pub(super) fn read(mut reader: impl Read) -> Result<Tensor> {
    let layout = Layout::read(&mut reader)?;
    let bytes = layout.read_elements(&mut reader)?;
    let spare = io::copy(&mut reader, &mut io::sink())?;
    ensure!(spare == 0, "{spare} bytes follow its array; was more than one saved to it?");
    let Layout { dtype, shape, is_fortran, .. } = layout;
    let bytes = match dtype.size() {
        _ if !is_fortran => bytes,
        1 => to_row_major::<u8>(&shape, &bytes)?,
        2 => to_row_major::<u16>(&shape, &bytes)?,
        4 => to_row_major::<u32>(&shape, &bytes)?,
        8 => to_row_major::<u64>(&shape, &bytes)?,
        _ => to_row_major::<Complex64>(&shape, &bytes)?,
    };
    Ok(Tensor { name: String::new(), dtype, shape, bytes })
}

pub(super) fn write(out: &mut impl Write, array: &Array<'_>) -> Result<()> {
    let (dtype, shape) =
        (array.dtype(), Vec::from_iter(array.shape().iter().map(|&len| len as u64)));
    let (order, letter) = (
        if dtype.size() == 1 { '|' } else { '<' },
        letter(dtype).with_context(|| format!("NumPy lacks {dtype}"))?,
    );
    let kind: TypeStr = format!("{order}{letter}{}", dtype.size()).parse()?;
    WriteOptions::new_header_only()
        .dtype(npyz::DType::Plain(kind))
        .shape(&shape)
        .writer(&mut *out)
        .write_header_only()?;
    Ok(out.write_all(array.bytes())?)
}
