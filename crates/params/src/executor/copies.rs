//! Copies into and out of long messages.

use std::sync::atomic::{AtomicBool, Ordering};

use ndwire_frame::DType;
use ndwire_transport::write_uncached;

use super::Executor;
use crate::{Values, number};

/// A thread copies or scans this many bytes at a time.
pub(crate) const COPY_LEN: usize = 256 << 10;
/// A message this long has left the cache by the time that it is read, so it is written past it.
pub(crate) const LEAST_UNCACHED_LEN: usize = 24 << 20;
/// This many bytes stay in the nearest cache between the work on them and their writing.
pub(crate) const SLIVER_LEN: usize = 16 << 10;
/// Writing less past the cache would not pay for its fence.
const PAGE_LEN: usize = 4 << 10;

/// Copies that are made together, so that threads share them however short each is.
#[derive(Default)]
pub(crate) struct Copies<'a> {
    chunks: Vec<Chunk<'a>>,
    len: usize,
}

struct Chunk<'a> {
    dtype: DType,
    /// It need not be aligned.
    bytes: &'a [u8],
    target_dtype: DType,
    place: &'a mut [u8],
}

impl<'a> Copies<'a> {
    /// Takes the place for `bytes` off the front of `room`.
    pub fn add(&mut self, bytes: &'a [u8], room: &mut &'a mut [u8]) {
        self.add_values(DType::U8, bytes, room);
    }

    /// Like [`add`](Self::add), for elements that [`make_and_scan`](Self::make_and_scan) looks at.
    pub fn add_values(&mut self, dtype: DType, bytes: &'a [u8], room: &mut &'a mut [u8]) {
        self.add_converted(Values { dtype, bytes }, dtype, room);
    }

    /// Like [`add`](Self::add), for [`make`](Self::make) to write `values` as `target_dtype`. If
    /// that is another type, it [is convertible](number::is_convertible) and both sides are aligned.
    pub fn add_converted(
        &mut self,
        Values { dtype, bytes }: Values<'a>,
        target_dtype: DType,
        room: &mut &'a mut [u8],
    ) {
        self.len += bytes.len();
        self.chunks.extend(bytes.chunks(COPY_LEN).map(|bytes| {
            let target_len = match dtype == target_dtype {
                true => bytes.len(),
                false => bytes.len() / dtype.size() * target_dtype.size(),
            };
            let place = room.split_off_mut(..target_len).expect("there is room for it");
            Chunk { dtype, bytes, target_dtype, place }
        }));
    }

    pub fn make(self, executor: &Executor) {
        let is_uncached = self.len >= LEAST_UNCACHED_LEN;
        self.for_each(executor, |Chunk { dtype, bytes, target_dtype, place }| {
            if dtype != target_dtype {
                number::copy(*target_dtype, place, Values { dtype: *dtype, bytes });
            } else if is_uncached && bytes.len() >= PAGE_LEN {
                write_uncached(place, |write| write(bytes));
            } else {
                place.copy_from_slice(bytes);
            }
        });
    }

    /// Makes them, and tells whether every element that it wrote is finite. Their places must be
    /// aligned.
    pub fn make_and_scan(self, executor: &Executor) -> bool {
        let (is_uncached, is_finite) = (self.len >= LEAST_UNCACHED_LEN, AtomicBool::new(true));
        // It looks at a copy, since another thread of the user's may be changing the original.
        let copy = |dtype, bytes: &[u8], place: &mut [u8]| {
            place.copy_from_slice(bytes);
            if !number::is_finite(Values { dtype, bytes: place }) {
                is_finite.store(false, Ordering::Relaxed);
            }
        };
        self.for_each(executor, |Chunk { dtype, bytes, place, .. }| {
            if !is_uncached || bytes.len() < PAGE_LEN {
                return copy(*dtype, bytes, place);
            }
            let mut words = [0u64; SLIVER_LEN / size_of::<u64>()];
            write_uncached(place, |write| {
                for bytes in bytes.chunks(SLIVER_LEN) {
                    let sliver = &mut bytemuck::cast_slice_mut(&mut words)[..bytes.len()];
                    copy(*dtype, bytes, sliver);
                    write(sliver);
                }
            });
        });
        is_finite.into_inner()
    }

    fn for_each(mut self, executor: &Executor, copy: impl Fn(&mut Chunk<'a>) + Sync) {
        let mut rest = &mut self.chunks[..];
        let batches = std::iter::from_fn(|| {
            let mut len = 0;
            let count = rest.iter().take_while(|chunk| {
                len += chunk.bytes.len();
                len <= COPY_LEN
            });
            rest.split_off_mut(..count.count().max(1))
        });
        let work = self.len / size_of::<f32>();
        executor.for_each(work, batches, |batch| batch.iter_mut().for_each(&copy));
    }
}
