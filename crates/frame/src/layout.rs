//! The byte layout of a frame, shared by the encoder and the decoder. See `docs/formats.md`.

use std::collections::HashSet;

use bytemuck::{Pod, Zeroable};

/// Every array starts at a multiple of this many bytes from the start of its frame.
pub const ALIGNMENT: usize = 64;
/// The longest array name, in bytes.
pub const MAX_NAME_LEN: usize = u16::MAX as usize;
/// The most metadata in one frame, in bytes.
pub const MAX_META_LEN: usize = u32::MAX as usize;

pub(crate) const MAGIC: [u8; 4] = *b"\x89NDW";
pub(crate) const VERSION: u16 = 1;

/// Everything in front of the array data is padded to this, so that shapes can be cast in place.
pub(crate) const WORD: usize = 8;

pub(crate) const ADDRESS_WHOLE: u8 = 0;
pub(crate) const ADDRESS_ALONG: u8 = 1;
pub(crate) const ADDRESS_ROWS: u8 = 2;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    pub magic: [u8; 4],
    pub version: u16,
    pub flags: u16,
    pub array_count: u32,
    pub meta_len: u32,
    pub sent_at_ns: u64,
    pub table_len: u64,
}

/// Opens an array's entry in the table. The shape, the address and the name follow.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Entry {
    pub dtype: u8,
    pub rank: u8,
    pub address: u8,
    pub flags: u8,
    pub name_len: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Along {
    pub axes_from_start: u32,
    pub axes_from_end: u32,
    pub index: u64,
}

/// Finds a name that occurs twice. Short lists, the usual ones, are checked without allocating.
pub(crate) fn repeated_name<'a>(
    mut names: impl ExactSizeIterator<Item = &'a str>,
) -> Option<&'a str> {
    const SHORT: usize = 16;
    if names.len() > SHORT {
        let mut seen = HashSet::with_capacity(names.len());
        return names.find(|name| !seen.insert(*name));
    }
    let mut seen = [""; SHORT];
    for (index, name) in names.enumerate() {
        if seen[..index].contains(&name) {
            return Some(name);
        }
        seen[index] = name;
    }
    None
}
