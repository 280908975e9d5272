//! Arrays to bytes.

use std::io::{self, Write};
use std::time::{SystemTime, UNIX_EPOCH};

use bytemuck::{bytes_of, cast_slice};

use crate::layout::{self, Along, Entry, Header, WORD};
use crate::{
    ALIGNMENT, Address, AlignedBytes, Array, EncodeError, Limits, MAX_META_LEN, MAX_NAME_LEN,
    Source,
};

/// One array of a frame that is being encoded.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    /// Unique within the frame. A lone array may have an empty name.
    pub name: &'a str,
    /// The values.
    pub source: &'a dyn Source,
    /// The part of a tensor that the values stand for.
    pub address: Address<'a>,
}

impl<'a> Part<'a> {
    /// A whole tensor.
    pub fn new(name: &'a str, source: &'a dyn Source) -> Self {
        Self { name, source, address: Address::Whole }
    }

    /// The same values, standing for a part of a tensor.
    #[must_use]
    pub fn at(self, address: Address<'a>) -> Self {
        Self { address, ..self }
    }

    fn entry_len(&self) -> usize {
        let address_len = match self.address {
            Address::Whole => 0,
            Address::Along { .. } => size_of::<Along>(),
            Address::Rows(ids) => size_of_val(ids),
        };
        size_of::<Entry>()
            + size_of_val(self.source.shape())
            + address_len
            + self.name.len().next_multiple_of(WORD)
    }

    fn data_len(&self) -> usize {
        self.source.shape().iter().product::<usize>() * self.source.dtype().size()
    }

    fn write_entry(&self, out: &mut impl Write) -> io::Result<()> {
        let along;
        let (address, address_bytes): (u8, &[u8]) = match self.address {
            Address::Whole => (layout::ADDRESS_WHOLE, &[]),
            Address::Along { axes, index } => {
                along =
                    Along { axes_from_start: axes.from_start, axes_from_end: axes.from_end, index };
                (layout::ADDRESS_ALONG, bytes_of(&along))
            }
            Address::Rows(ids) => (layout::ADDRESS_ROWS, cast_slice(ids)),
        };
        let shape = self.source.shape();
        out.write_all(bytes_of(&Entry {
            dtype: self.source.dtype().code(),
            rank: shape.len() as u8,
            address,
            flags: 0,
            name_len: self.name.len() as u32,
        }))?;
        out.write_all(cast_slice(shape))?;
        out.write_all(address_bytes)?;
        out.write_all(self.name.as_bytes())?;
        pad(out, self.name.len(), WORD)
    }
}

impl<'a> From<&'a Array<'a>> for Part<'a> {
    fn from(array: &'a Array<'a>) -> Self {
        Self::new(array.name, array).at(array.address)
    }
}

/// A checked frame, ready to be written. Its length is known before any byte is.
#[derive(Clone, Copy)]
pub struct Encoder<'a> {
    parts: &'a [Part<'a>],
    meta: &'a [u8],
    sent_at: Option<SystemTime>,
    table_len: usize,
    data_len: usize,
}

impl<'a> Encoder<'a> {
    /// A frame of `parts`, in their order.
    pub fn new(parts: &'a [Part<'a>]) -> Result<Self, EncodeError> {
        Self::new_with(parts, Limits::DEFAULT)
    }

    /// Like [`new`](Self::new), with other limits. A receiver needs them too.
    pub fn new_with(parts: &'a [Part<'a>], limits: Limits) -> Result<Self, EncodeError> {
        if parts.len() > limits.max_arrays as usize {
            return Err(EncodeError::TooManyArrays {
                count: parts.len(),
                limit: limits.max_arrays,
            });
        }
        if let Some(name) = layout::repeated_name(parts.iter().map(|part| part.name)) {
            return Err(EncodeError::RepeatedName(name.to_owned()));
        }
        let (mut table_len, mut data_len) = (0, 0usize);
        for part in parts {
            if part.name.len() > MAX_NAME_LEN {
                return Err(EncodeError::NameTooLong(part.name.len()));
            }
            let len = limits.byte_len(part.source.dtype(), part.source.shape())?;
            part.address.check(part.source.shape())?;
            table_len += part.entry_len();
            data_len = data_len.next_multiple_of(ALIGNMENT).saturating_add(len);
            isize::try_from(data_len).map_err(|_| EncodeError::Overflow)?;
        }
        Ok(Self { parts, meta: &[], sent_at: None, table_len, data_len })
    }

    /// Adds metadata. The command line reads and writes it as a JSON object.
    pub fn with_meta(self, meta: &'a [u8]) -> Result<Self, EncodeError> {
        if meta.len() > MAX_META_LEN {
            return Err(EncodeError::MetaTooLong(meta.len()));
        }
        Ok(Self { meta, ..self })
    }

    /// Sets the send time, which is otherwise the time of writing.
    #[must_use]
    pub fn sent_at(self, time: SystemTime) -> Self {
        Self { sent_at: Some(time), ..self }
    }

    /// The number of bytes that [`write_to`](Self::write_to) writes.
    pub fn encoded_len(&self) -> usize {
        self.head_len().next_multiple_of(ALIGNMENT) + self.data_len
    }

    /// Writes the frame. Packed arrays go to `out` straight from their own memory.
    pub fn write_to(&self, mut out: impl Write) -> io::Result<()> {
        self.write_around(&mut out, |out, index| self.parts[index].source.write_elements(out))
    }

    /// Writes all but the elements, and calls `elements` with a part's index where they belong.
    /// This lets a sender pass on buffers that it owns instead of copying them.
    pub fn write_around<W: Write>(
        &self,
        out: &mut W,
        mut elements: impl FnMut(&mut W, usize) -> io::Result<()>,
    ) -> io::Result<()> {
        let sent_at = self.sent_at.unwrap_or_else(SystemTime::now);
        let sent_at_ns = sent_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        out.write_all(bytes_of(&Header {
            magic: layout::MAGIC,
            version: layout::VERSION,
            flags: 0,
            array_count: self.parts.len() as u32,
            meta_len: self.meta.len() as u32,
            sent_at_ns: sent_at_ns.try_into().unwrap_or(u64::MAX),
            table_len: self.table_len as u64,
        }))?;
        self.parts.iter().try_for_each(|part| part.write_entry(out))?;
        out.write_all(self.meta)?;
        pad(out, self.head_len(), ALIGNMENT)?;
        let mut previous_len = 0;
        for (index, part) in self.parts.iter().enumerate() {
            pad(out, previous_len, ALIGNMENT)?;
            elements(out, index)?;
            previous_len = part.data_len();
        }
        Ok(())
    }

    /// The frame in a buffer of its own.
    ///
    /// # Panics
    /// If a [`Source`] fails or writes more than its shape holds. Those of this crate never do.
    pub fn to_bytes(&self) -> AlignedBytes {
        let mut bytes = AlignedBytes::zeroed(self.encoded_len());
        self.write_to(&mut bytes[..]).expect("a source writes what its shape holds");
        bytes
    }

    fn head_len(&self) -> usize {
        size_of::<Header>() + self.table_len + self.meta.len()
    }
}

fn pad(out: &mut impl Write, len: usize, multiple: usize) -> io::Result<()> {
    out.write_all(&[0; ALIGNMENT][..len.next_multiple_of(multiple) - len])
}
