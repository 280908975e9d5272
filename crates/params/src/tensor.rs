//! Values whose type is known at run time, owned and borrowed.

use std::fmt;
use std::io::{self, Write};
use std::ops::{Deref, Range};
use std::sync::Arc;

use bytemuck::Pod;
use ndwire_frame::ndarray::ArrayViewD;
use ndwire_frame::{AlignedBytes, Array, ArrayError, DType, Element, Source};
use ndwire_transport::Bytes;

use crate::executor::Copies;
use crate::holder::Memory;
use crate::{Executor, Refusal, RefusalKind, number};

/// An array that is owned: the result of a read. A clone shares the elements.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    storage: Storage,
}

#[derive(Clone)]
enum Storage {
    /// In place in a message.
    Received(Bytes),
    Own(Arc<Memory>),
}

impl Tensor {
    /// A copy of any array.
    ///
    /// # Panics
    /// If the source fails, or writes more than its shape holds.
    pub fn of(source: &dyn Source) -> Self {
        let mut tensor = Self::zeros(source.dtype(), source.shape().to_vec());
        source
            .write_elements(&mut tensor.bytes_mut())
            .expect("a source writes what its shape holds");
        tensor
    }

    /// A vector of these elements.
    pub fn from_slice<T: Element>(elements: &[T]) -> Self {
        Self::own(T::DTYPE, vec![elements.len()], bytemuck::cast_slice(elements).into())
    }

    /// A vector of these values.
    pub(crate) fn copy_of(values: Values<'_>) -> Self {
        let storage = Storage::Own(Arc::new(Memory::copy_of(values.bytes, values.bytes.len())));
        Self { dtype: values.dtype, shape: vec![values.count()], storage }
    }

    pub(crate) fn zeros(dtype: DType, shape: Vec<usize>) -> Self {
        let len = shape.iter().product::<usize>() * dtype.size();
        Self { dtype, shape, storage: Storage::Own(Arc::new(Memory::zeroed(len))) }
    }

    /// Like [`zeros`](Self::zeros), for a client, whose memory no budget has reserved.
    pub(crate) fn try_zeros(dtype: DType, shape: Vec<usize>) -> Result<Self, Refusal> {
        let memory = allocate(shape.iter().product::<usize>() * dtype.size())?;
        Ok(Self { dtype, shape, storage: Storage::Own(Arc::new(memory)) })
    }

    pub(crate) fn own(dtype: DType, shape: Vec<usize>, bytes: AlignedBytes) -> Self {
        Self { dtype, shape, storage: Storage::Own(Arc::new(bytes.into())) }
    }

    /// `array`, which lies in `message`, without a copy.
    pub(crate) fn within(message: &Bytes, array: &Array<'_>) -> Self {
        let storage = Storage::Received(message.slice_ref(array.bytes()));
        Self { dtype: array.dtype(), shape: array.shape().to_vec(), storage }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements as bytes, in row-major order.
    pub fn bytes(&self) -> &[u8] {
        match &self.storage {
            Storage::Received(bytes) => bytes,
            Storage::Own(bytes) => bytes,
        }
    }

    /// It, under `name`.
    pub fn array<'a>(&'a self, name: &'a str) -> Array<'a> {
        Array::new(name, self.dtype, &self.shape, self.bytes()).expect("its bytes fill its shape")
    }

    /// The elements, in place.
    pub fn as_slice<T: Element>(&self) -> Result<&[T], ArrayError> {
        self.array("").as_slice()
    }

    /// An `ndarray` view of the elements, in place.
    pub fn view<T: Element>(&self) -> Result<ArrayViewD<'_, T>, ArrayError> {
        self.array("").view()
    }

    /// The elements, for a holder.
    pub fn values(&self) -> Values<'_> {
        Values { dtype: self.dtype, bytes: self.bytes() }
    }

    /// The same elements in another shape that holds as many.
    pub(crate) fn shaped(self, shape: Vec<usize>) -> Self {
        Self { shape, ..self }
    }

    /// The same bytes as another type, in a shape that holds as many.
    pub(crate) fn retyped(self, dtype: DType, shape: Vec<usize>) -> Self {
        Self { dtype, shape, ..self }
    }

    /// Whether changing it would need a copy.
    pub(crate) fn is_shared(&self) -> bool {
        !matches!(&self.storage, Storage::Own(bytes) if Arc::strong_count(bytes) == 1)
    }

    /// Copies the elements first if they are shared.
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        self.owned()
    }

    /// Copies the elements if they are shared, so that changing them needs no memory.
    pub(crate) fn unshare(&mut self) -> Result<(), Refusal> {
        if self.is_shared() {
            let mut copy = allocate(self.bytes().len())?;
            copy.copy_from_slice(self.bytes());
            self.storage = Storage::Own(Arc::new(copy));
        }
        Ok(())
    }

    /// Adds rows of zeros until there are `row_count`.
    pub(crate) fn grow(&mut self, row_count: usize) -> Result<(), Refusal> {
        self.unshare()?;
        let len = row_count * self.shape[1..].iter().product::<usize>() * self.dtype.size();
        self.owned().try_grow(len).ok_or_else(|| describe_shortage(len))?;
        self.shape[0] = row_count;
        Ok(())
    }

    /// The elements, without a copy.
    pub fn into_bytes(self) -> Bytes {
        match self.storage {
            Storage::Received(bytes) => bytes,
            Storage::Own(bytes) => share(bytes),
        }
    }

    fn owned(&mut self) -> &mut Memory {
        if let Storage::Received(bytes) = &self.storage {
            self.storage = Storage::Own(Arc::new(Memory::copy_of(bytes, bytes.len())));
        }
        let Storage::Own(bytes) = &mut self.storage else { unreachable!("it was just copied") };
        Arc::make_mut(bytes)
    }
}

fn allocate(len: usize) -> Result<Memory, Refusal> {
    Memory::try_zeroed(len).ok_or_else(|| describe_shortage(len))
}

fn describe_shortage(len: usize) -> Refusal {
    RefusalKind::Limit.because(format!("this process has no memory for a tensor of {len} bytes"))
}

impl Source for Tensor {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn write_elements(&self, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(self.bytes())
    }

    fn packed(&self) -> Option<&[u8]> {
        Some(self.bytes())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} {:?})", self.dtype, self.shape)
    }
}

/// Packed elements, aligned for their type.
#[derive(Clone, Copy, Debug)]
pub struct Values<'a> {
    pub(crate) dtype: DType,
    pub(crate) bytes: &'a [u8],
}

impl<'a> Values<'a> {
    /// These elements.
    pub fn of<T: Element>(elements: &'a [T]) -> Self {
        Self { dtype: T::DTYPE, bytes: bytemuck::cast_slice(elements) }
    }

    /// The element type.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The elements as bytes.
    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    /// The elements, if they are of this type.
    pub fn as_slice<T: Element + Pod>(self) -> Option<&'a [T]> {
        (T::DTYPE == self.dtype).then(|| cast(self.bytes))
    }

    /// Whether [`convert_into`](Self::convert_into) takes `from` to `to`: they are equal, or among
    /// `f32`, `f16` and `bf16`.
    pub fn is_convertible(from: DType, to: DType) -> bool {
        number::is_convertible(from, to)
    }

    /// Writes each of `copies`' values as its type to its target, on several threads if they are
    /// large.
    ///
    /// # Panics
    /// If a type is not [convertible](Self::is_convertible), or a target is misaligned for a
    /// conversion or has another number of elements.
    pub fn convert_into(copies: impl IntoIterator<Item = (Self, DType, &'a mut [u8])>) {
        let mut all = Copies::default();
        for (values, dtype, mut target) in copies {
            assert!(Self::is_convertible(values.dtype, dtype));
            assert_eq!(values.count() * dtype.size(), target.len());
            all.add_converted(values, dtype, &mut target);
        }
        all.make(Executor::copier());
    }

    /// Some of the elements.
    #[inline]
    #[must_use]
    pub fn slice(self, elements: Range<usize>) -> Self {
        let size = self.dtype.size();
        Self { bytes: &self.bytes[elements.start * size..elements.end * size], ..self }
    }

    pub(crate) fn count(self) -> usize {
        self.bytes.len() / self.dtype.size()
    }
}

impl<'a> From<&Array<'a>> for Values<'a> {
    fn from(array: &Array<'a>) -> Self {
        Self { dtype: array.dtype(), bytes: array.bytes() }
    }
}

pub(crate) fn share<T: Deref<Target = [u8]> + Send + Sync + 'static>(bytes: Arc<T>) -> Bytes {
    struct Shared<T>(Arc<T>);
    impl<T: Deref<Target = [u8]>> AsRef<[u8]> for Shared<T> {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    Bytes::from_owner(Shared(bytes))
}

/// Aligned bytes as elements. No bytes may lie anywhere.
#[inline]
pub(crate) fn cast<T: Pod>(bytes: &[u8]) -> &[T] {
    if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) }
}

#[inline]
pub(crate) fn cast_mut<T: Pod>(bytes: &mut [u8]) -> &mut [T] {
    if bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(bytes) }
}
