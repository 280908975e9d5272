//! The arrays of replies.

use std::borrow::Cow;
use std::io::{self, Write};

use ndwire_frame::{DType, Source};
use ndwire_transport::Bytes;

use crate::executor::Copies;
use crate::{Holder, Region, Tensor};

/// An array that can be written into a message now, or sent in the background.
pub(super) trait Sendable: Source {
    /// Fills `place`, or leaves that to `copies`.
    fn copy_to<'a>(&'a self, place: &'a mut [u8], copies: &mut Copies<'a>);
    fn pieces(&self) -> Cow<'_, [Bytes]>;
}

/// An array of a reply, in pieces that it shares with their owner.
pub(super) struct Shared {
    dtype: DType,
    shape: Vec<usize>,
    pieces: Vec<Bytes>,
}

impl Shared {
    pub fn vector(dtype: DType, pieces: impl Iterator<Item = Bytes>) -> Self {
        let pieces = Vec::from_iter(pieces);
        Self {
            dtype,
            shape: vec![pieces.iter().map(Bytes::len).sum::<usize>() / dtype.size()],
            pieces,
        }
    }

    pub fn shaped(self, shape: Vec<usize>) -> Self {
        Self { shape, ..self }
    }
}

impl From<Tensor> for Shared {
    fn from(tensor: Tensor) -> Self {
        Self {
            dtype: tensor.dtype(),
            shape: tensor.shape().to_vec(),
            pieces: vec![tensor.into_bytes()],
        }
    }
}

impl Source for Shared {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn write_elements(&self, out: &mut dyn Write) -> io::Result<()> {
        self.pieces.iter().try_for_each(|piece| out.write_all(piece))
    }
}

impl Sendable for Shared {
    fn copy_to<'a>(&'a self, mut place: &'a mut [u8], copies: &mut Copies<'a>) {
        self.pieces.iter().for_each(|piece| copies.add(piece, &mut place));
    }

    fn pieces(&self) -> Cow<'_, [Bytes]> {
        Cow::Borrowed(&self.pieces)
    }
}

/// Values that are still in their holder, as a vector.
pub(super) struct Excerpt<'a> {
    holder: &'a Holder,
    region: &'a Region,
    shape: [usize; 1],
}

impl<'a> Excerpt<'a> {
    pub fn new(holder: &'a Holder, region: &'a Region) -> Self {
        Self { holder, region, shape: [region.len()] }
    }
}

impl Source for Excerpt<'_> {
    fn dtype(&self) -> DType {
        self.holder.spec().dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn write_elements(&self, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(self.holder.read(self.region).bytes())
    }
}

impl Sendable for Excerpt<'_> {
    fn copy_to(&self, place: &mut [u8], _: &mut Copies<'_>) {
        self.holder.read_into(self.region, place);
    }

    fn pieces(&self) -> Cow<'_, [Bytes]> {
        vec![self.holder.read(self.region).into_bytes()].into()
    }
}
