//! Bytes to arrays.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytemuck::Pod;

use crate::layout::{self, Along, Entry, Header, WORD};
use crate::{
    ALIGNMENT, Address, Array, ArrayError, Axes, DType, DecodeError, Limits, MAX_NAME_LEN,
};

/// A checked frame. It borrows the received bytes, and so do its arrays.
#[derive(Clone, Debug)]
pub struct Frame<'a> {
    arrays: Arrays<'a>,
    meta: &'a [u8],
    sent_at_ns: u64,
}

impl<'a> Frame<'a> {
    /// Checks that `bytes` are exactly one frame. The time taken does not depend on array sizes.
    pub fn decode(bytes: &'a [u8]) -> Result<Self, DecodeError> {
        Self::decode_with(bytes, Limits::DEFAULT)
    }

    /// Like [`decode`](Self::decode), with other limits.
    pub fn decode_with(bytes: &'a [u8], limits: Limits) -> Result<Self, DecodeError> {
        if !layout::MAGIC.starts_with(&bytes[..bytes.len().min(layout::MAGIC.len())]) {
            return Err(DecodeError::NotAFrame);
        }
        let mut reader = Reader { bytes, offset: 0 };
        let header: &Header = reader.value("the header")?;
        if header.version != layout::VERSION {
            return Err(DecodeError::UnknownVersion(header.version));
        }
        if header.flags != 0 {
            return Err(DecodeError::UnknownFlags(header.flags));
        }
        let (count, left) = (header.array_count, header.array_count as usize);
        if count > limits.max_arrays {
            return Err(DecodeError::TooManyArrays { count, limit: limits.max_arrays });
        }
        let table = reader.bytes("the array table", header.table_len as usize)?;
        let meta = reader.bytes("the metadata", header.meta_len as usize)?;
        reader.align(ALIGNMENT)?;
        let arrays = Arrays { table: Reader { bytes: table, offset: 0 }, data: reader, left };
        arrays.clone().check(limits)?;
        Ok(Self { arrays, meta, sent_at_ns: header.sent_at_ns })
    }

    /// The arrays, in the order in which they were encoded.
    pub fn arrays(&self) -> Arrays<'a> {
        self.arrays.clone()
    }

    /// The array called `name`.
    pub fn get(&self, name: &str) -> Result<Array<'a>, ArrayError> {
        const NAMES_SHOWN: usize = 20;
        self.arrays().find(|array| array.name == name).ok_or_else(|| ArrayError::NoSuchArray {
            name: name.to_owned(),
            present: self.arrays().take(NAMES_SHOWN).map(|array| array.name.to_owned()).collect(),
        })
    }

    /// The frame's only array.
    pub fn single(&self) -> Result<Array<'a>, ArrayError> {
        let count = self.arrays.left;
        self.arrays().next().filter(|_| count == 1).ok_or(ArrayError::NotSingle(count))
    }

    /// The metadata, which is empty if there was none.
    pub fn meta(&self) -> &'a [u8] {
        self.meta
    }

    /// When the frame was sent, by the sender's wall clock.
    pub fn sent_at(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_nanos(self.sent_at_ns)
    }
}

/// The arrays of a [`Frame`].
#[derive(Clone)]
pub struct Arrays<'a> {
    table: Reader<'a>,
    data: Reader<'a>,
    left: usize,
}

impl<'a> Arrays<'a> {
    fn check(mut self, limits: Limits) -> Result<(), DecodeError> {
        let all = self.clone();
        for _ in 0..self.left {
            self.read(limits)?;
        }
        let spare = self.table.left() + self.data.left();
        if spare > 0 {
            return Err(DecodeError::SpareBytes(spare));
        }
        match (all.left > 1).then(|| layout::repeated_name(all.map(|array| array.name))).flatten() {
            Some(name) => Err(DecodeError::RepeatedName(name.to_owned())),
            None => Ok(()),
        }
    }

    fn read(&mut self, limits: Limits) -> Result<Array<'a>, DecodeError> {
        let entry: &Entry = self.table.value("an array's entry")?;
        if entry.flags != 0 {
            return Err(DecodeError::UnknownFlags(entry.flags.into()));
        }
        let dtype = DType::from_code(entry.dtype).ok_or(DecodeError::UnknownDType(entry.dtype))?;
        let shape: &[usize] = self.table.slice("a shape", entry.rank.into())?;
        let len = limits.byte_len(dtype, shape)?;
        let address = self.read_address(entry.address, shape)?;
        let name = str::from_utf8(self.table.bytes("a name", entry.name_len as usize)?);
        let name = name.ok().filter(|name| name.len() <= MAX_NAME_LEN);
        let name = name.ok_or(DecodeError::InvalidName)?;
        self.table.align(WORD)?;
        self.data.align(ALIGNMENT)?;
        Ok(Array { name, dtype, shape, address, bytes: self.data.bytes("an array", len)? })
    }

    fn read_address(&mut self, kind: u8, shape: &[usize]) -> Result<Address<'a>, DecodeError> {
        let address = match kind {
            layout::ADDRESS_WHOLE => Address::Whole,
            layout::ADDRESS_ALONG => {
                let along: &Along = self.table.value("a sub-tensor address")?;
                let axes = Axes::from_masks(along.axes_from_start, along.axes_from_end)?;
                Address::Along { axes, index: along.index }
            }
            layout::ADDRESS_ROWS => {
                Address::Rows(self.table.slice("row ids", shape.first().copied().unwrap_or(0))?)
            }
            _ => return Err(DecodeError::UnknownAddress(kind)),
        };
        address.check(shape)?;
        Ok(address)
    }
}

impl<'a> Iterator for Arrays<'a> {
    type Item = Array<'a>;

    fn next(&mut self) -> Option<Array<'a>> {
        self.left = self.left.checked_sub(1)?;
        // `check` has read these same bytes without an error.
        self.read(Limits::WIDEST).ok()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl ExactSizeIterator for Arrays<'_> {}

impl std::fmt::Debug for Arrays<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.clone()).finish()
    }
}

#[derive(Clone)]
struct Reader<'a> {
    bytes: &'a [u8],
    offset: usize,
}

impl<'a> Reader<'a> {
    fn left(&self) -> usize {
        self.bytes.len() - self.offset
    }

    fn bytes(&mut self, what: &'static str, needed: usize) -> Result<&'a [u8], DecodeError> {
        let Some(taken) = self.bytes[self.offset..].get(..needed) else {
            return Err(DecodeError::Truncated { what, needed, left: self.left() });
        };
        self.offset += needed;
        Ok(taken)
    }

    fn slice<T: Pod>(&mut self, what: &'static str, count: usize) -> Result<&'a [T], DecodeError> {
        let bytes = self.bytes(what, count.saturating_mul(size_of::<T>()))?;
        bytemuck::try_cast_slice(bytes).map_err(|_| DecodeError::Misaligned)
    }

    fn value<T: Pod>(&mut self, what: &'static str) -> Result<&'a T, DecodeError> {
        Ok(&self.slice(what, 1)?[0])
    }

    fn align(&mut self, multiple: usize) -> Result<(), DecodeError> {
        self.bytes("padding", self.offset.next_multiple_of(multiple) - self.offset).map(drop)
    }
}
