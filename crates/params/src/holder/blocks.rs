//! Elements in blocks that snapshots share.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use ndwire_frame::{AlignedBytes, DType};
use ndwire_transport::Bytes;

use super::memory::Memory;
use crate::Values;
use crate::number::{self, is_zeros};
use crate::tensor::share;

/// In elements: a huge page of `f32`. A change copies at most this many that a reader has pinned
/// and it does not touch.
pub(super) const BLOCK_LEN: usize = 1 << 19;
/// The last block doubles up to this many elements, and then grows by as many.
const GROWTH_LEN: usize = 1 << 16;

static ZEROS: LazyLock<AlignedBytes> = LazyLock::new(|| AlignedBytes::zeroed(BLOCK_LEN * 16));

/// A clone is cheap and never changes: clones share each block until one of them writes to it.
#[derive(Clone, Debug)]
pub(super) struct Blocks {
    /// `None` is zeros.
    blocks: Vec<Option<Arc<Memory>>>,
    len: usize,
    element_size: usize,
}

/// A block that is not copied until it is opened, which another thread may do.
#[derive(Default)]
pub(super) struct BlockMut<'a> {
    unopened: Option<(&'a mut Option<Arc<Memory>>, usize)>,
    bytes: &'a mut [u8],
}

impl<'a> BlockMut<'a> {
    #[inline]
    pub fn bytes(&mut self) -> &mut [u8] {
        if self.unopened.is_some() {
            self.bytes = std::mem::take(self).open();
        }
        self.bytes
    }

    /// Opens it, and takes up to `len` bytes off its front.
    pub fn split_off(&mut self, len: usize) -> Self {
        let len = len.min(self.bytes().len());
        Self { unopened: None, bytes: self.bytes.split_off_mut(..len).unwrap_or_default() }
    }

    pub fn open(self) -> &'a mut [u8] {
        let Some((block, byte_len)) = self.unopened else { return self.bytes };
        &mut Arc::make_mut(block.get_or_insert_with(|| Arc::new(Memory::zeroed(byte_len))))[..]
    }
}

impl Blocks {
    pub fn zeros(element_size: usize, len: usize) -> Self {
        Self { blocks: vec![None; len.div_ceil(BLOCK_LEN)], len, element_size }
    }

    /// These half floats of `dtype` as `f32`. Blocks of zeros still take no memory.
    pub fn widen(&self, dtype: DType) -> Self {
        let mut wide = Self::zeros(size_of::<f32>(), self.len);
        for (index, bytes) in self.iter().enumerate().filter(|it| self.blocks[it.0].is_some()) {
            let values = Values { dtype, bytes };
            let block = &mut wide.block_mut(index).open()[..values.count() * size_of::<f32>()];
            number::copy(DType::F32, block, values);
        }
        wide
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn element_size(&self) -> usize {
        self.element_size
    }

    /// Adds zeros until there are `len` elements.
    pub fn grow(&mut self, len: usize) {
        let last = self.blocks.len().saturating_sub(1);
        self.len = len;
        self.blocks.resize(len.div_ceil(BLOCK_LEN), None);
        let byte_len = capacity(len, last) * self.element_size;
        if let Some(Some(block)) = self.blocks.get_mut(last)
            && block.len() < byte_len
        {
            *block = Arc::new(Memory::copy_of(block, byte_len));
        }
    }

    /// Elements of one block.
    #[inline(always)]
    pub fn get(&self, elements: Range<usize>) -> &[u8] {
        let block = self.blocks[elements.start / BLOCK_LEN].as_deref();
        let block = block.map_or_else(|| &ZEROS[..], |it| &it[..]);
        &block[elements.start % BLOCK_LEN * self.element_size..]
            [..elements.len() * self.element_size]
    }

    /// The elements, a block at a time.
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.len).step_by(BLOCK_LEN).map(|at| self.get(at..self.len.min(at + BLOCK_LEN)))
    }

    pub fn block_mut(&mut self, number: usize) -> BlockMut<'_> {
        self.lender()(number)
    }

    /// Returns a function that lends blocks by number, which must ascend.
    pub fn lender<'a>(&'a mut self) -> impl FnMut(usize) -> BlockMut<'a> {
        let (len, size) = (self.len, self.element_size);
        let (mut rest, mut next) = (self.blocks.iter_mut(), 0);
        move |number| {
            let block = rest.nth(number - next).expect("the region was made for this holder");
            next = number + 1;
            BlockMut { unopened: Some((block, capacity(len, number) * size)), bytes: &mut [] }
        }
    }

    /// The elements as they are now, without a copy.
    pub fn shared(&self) -> impl Iterator<Item = Bytes> {
        self.blocks.iter().enumerate().map(|(number, block)| {
            let bytes = block.clone().map_or_else(|| Bytes::from_static(&ZEROS), share);
            bytes.slice(..BLOCK_LEN.min(self.len - number * BLOCK_LEN) * self.element_size)
        })
    }

    /// Reads all elements. Blocks of zeros still take no memory.
    pub fn read_from(&mut self, mut input: impl Read) -> io::Result<()> {
        let mut spare = None::<Memory>;
        for (number, block) in self.blocks.iter_mut().enumerate() {
            let byte_len = capacity(self.len, number) * self.element_size;
            spare.take_if(|bytes| bytes.len() != byte_len);
            let bytes = spare.get_or_insert_with(|| Memory::zeroed(byte_len));
            input.read_exact(
                &mut bytes[..BLOCK_LEN.min(self.len - number * BLOCK_LEN) * self.element_size],
            )?;
            *block = spare.take_if(|bytes| !is_zeros(bytes)).map(Arc::new);
        }
        Ok(())
    }
}

/// The elements that a block has room for, when there are `len` in all.
fn capacity(len: usize, block: usize) -> usize {
    let used = BLOCK_LEN.min(len - block * BLOCK_LEN);
    used.next_power_of_two().min(used.next_multiple_of(GROWTH_LEN))
}
