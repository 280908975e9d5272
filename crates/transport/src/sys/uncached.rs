//! Stores that go straight to memory.
#![allow(unsafe_code, reason = "such stores need aligned pointers and a fence")]

/// Gives `fill` a function that writes bytes to `place`, one lot after the other, without fetching
/// the lines that they replace. That is quicker for a message that is too long to stay in the cache.
///
/// # Panics
/// If more is written than `place` holds.
///
/// ```
/// let (bytes, mut place) = (Vec::from_iter(0..=255), [0; 259]);
/// ndwire_transport::write_uncached(&mut place[3..], |write| bytes.chunks(100).for_each(write));
/// assert_eq!(place[3..], bytes);
/// ```
pub fn write_uncached(mut place: &mut [u8], fill: impl FnOnce(&mut dyn FnMut(&[u8]))) {
    let _fence = Fence;
    fill(&mut |bytes| copy(bytes, place.split_off_mut(..bytes.len()).expect("they fit the place")));
}

/// Orders the stores before it as ordinary ones are, also after a panic.
struct Fence;

impl Drop for Fence {
    fn drop(&mut self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every such processor has SSE.
        unsafe {
            std::arch::x86_64::_mm_sfence();
        }
    }
}

#[cfg(target_arch = "x86_64")]
fn copy(mut from: &[u8], to: &mut [u8]) {
    use std::arch::x86_64::{__m128i, _mm_stream_si128};
    let (head, vectors, tail) = bytemuck::pod_align_to_mut::<u8, __m128i>(to);
    head.copy_from_slice(from.split_off(..head.len()).unwrap_or_default());
    let (chunks, rest) = from.as_chunks::<16>();
    for (vector, chunk) in vectors.iter_mut().zip(chunks) {
        // SAFETY: the vector is aligned, and `write_uncached` keeps it borrowed until its fence.
        unsafe { _mm_stream_si128(vector, bytemuck::cast(*chunk)) };
    }
    tail.copy_from_slice(rest);
}

#[cfg(not(target_arch = "x86_64"))]
fn copy(from: &[u8], to: &mut [u8]) {
    to.copy_from_slice(from);
}
