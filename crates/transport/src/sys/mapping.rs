//! Mappings of shared memory that can have huge pages.
#![allow(unsafe_code, reason = "no library places a mapping, or collapses its pages")]

use std::os::fd::BorrowedFd;
use std::{io, mem, ptr};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

pub(super) const HUGE_PAGE_LEN: usize = 2 << 20;
/// From Linux 6.1 on. Not every C library has the name.
const MADV_COLLAPSE: libc::c_int = 25;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    ReadOnly,
    ReadWrite,
    /// A write copies its page, for this mapping alone. Other pages still show the file's changes.
    CopyOnWrite,
}

/// A range of a file. A long one starts on a huge page, as the kernel needs to map it with those.
pub(crate) struct Mapping {
    start: *mut u8,
    len: usize,
    /// The addresses that it has taken, which may be more.
    taken: (*mut libc::c_void, usize),
}

// SAFETY: it never uses its pointers but to name the range to the kernel.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Its pages are mapped at once if it is to `populate` them, and otherwise as they are used.
    pub(super) fn new(
        file: BorrowedFd<'_>,
        (offset, len): (u64, usize),
        access: Access,
        populate: bool,
    ) -> io::Result<Self> {
        let read_write = ProtFlags::READ | ProtFlags::WRITE;
        let (rights, mut flags) = match access {
            Access::ReadOnly => (ProtFlags::READ, MapFlags::SHARED),
            Access::ReadWrite => (read_write, MapFlags::SHARED),
            Access::CopyOnWrite => (read_write, MapFlags::PRIVATE | MapFlags::NORESERVE),
        };
        flags.set(MapFlags::POPULATE, populate);
        if len < HUGE_PAGE_LEN {
            // SAFETY: the kernel picks addresses that are free.
            let start = unsafe { mmap(ptr::null_mut(), len, rights, flags, file, offset) }?;
            return Ok(Self { start: start.cast(), len, taken: (start, len) });
        }
        let room = len.saturating_add(HUGE_PAGE_LEN);
        // SAFETY: as above.
        let first = unsafe {
            mmap_anonymous(ptr::null_mut(), room, ProtFlags::empty(), MapFlags::PRIVATE)
        }?;
        let start = first.map_addr(|address| address.next_multiple_of(HUGE_PAGE_LEN));
        let mapping = Self { start: start.cast(), len, taken: (first, room) };
        // SAFETY: it replaces only addresses that were just taken, and that nothing refers to.
        unsafe { mmap(start, len, rights, flags | MapFlags::FIXED, file, offset) }?;
        Ok(mapping)
    }

    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.start
    }

    #[inline]
    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.start
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Makes a huge page of each whole one's range that has a page already, if the kernel can.
    pub(super) fn collapse(&self) {
        // SAFETY: the range is this mapping, and its bytes stay the same.
        unsafe { libc::madvise(self.start.cast(), self.len, MADV_COLLAPSE) };
    }

    /// Maps all pages now, so that no message waits for a fault. Kernels before 5.14 do not.
    pub(super) fn populate(&self) {
        // SAFETY: as above.
        let _ = unsafe { madvise(self.start.cast(), self.len, Advice::LinuxPopulateRead) };
    }

    /// Frees the pages that writes have copied, unless they are locked.
    ///
    /// # Safety
    /// None of its bytes may be borrowed, since they change back to the file's.
    pub unsafe fn discard_copied_pages(&self) {
        // SAFETY: the range is this mapping, and the caller guarantees the rest.
        let _ = unsafe { madvise(self.start.cast(), self.len, Advice::LinuxDontNeed) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the addresses are its own, and whoever uses its pointers keeps it alive.
        let _ = unsafe { munmap(self.taken.0, self.taken.1) };
    }
}

/// The page faults of all threads of this process so far, or 0 if that is unknown.
pub(super) fn count_page_faults() -> u64 {
    // SAFETY: `rusage` is all integers, and the kernel writes nothing else.
    let usage = unsafe {
        let mut usage = mem::zeroed::<libc::rusage>();
        libc::getrusage(libc::RUSAGE_SELF, &raw mut usage);
        usage
    };
    usage.ru_minflt as u64 + usage.ru_majflt as u64
}
