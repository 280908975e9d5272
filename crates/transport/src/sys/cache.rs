//! Hints to the processor's cache. Any address will do, and other processors ignore them.
#![allow(unsafe_code, reason = "the standard library has no stable prefetch")]

#[inline(always)]
pub(crate) fn prefetch(_byte: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it reads nothing and cannot fault.
    unsafe {
        std::arch::asm!("prefetcht0 [{}]", in(reg) _byte, options(nostack, readonly, preserves_flags));
    }
}

#[inline(always)]
pub(crate) fn prefetch_to_write(_byte: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it writes nothing and cannot fault.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _byte, options(nostack, readonly, preserves_flags));
    }
}

/// What to fetch of `rest` while its first `len` bytes are copied. Between the pieces of a long
/// message the processor loses track of the copy, and would wait for memory at the start of each.
#[inline(always)]
pub(crate) fn lines_ahead(rest: &[u8], len: usize) -> impl Iterator<Item = *const u8> {
    const DISTANCE: usize = 4096;
    let ahead = rest.get(DISTANCE..).unwrap_or_default();
    ahead[..ahead.len().min(len).min(DISTANCE)].chunks(64).map(<[u8]>::as_ptr)
}
