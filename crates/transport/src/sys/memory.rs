//! Private and shared memory.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use memmap2::{Advice, MmapMut, MmapOptions};
use rustix::fs::{
    FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, fcntl_get_seals, fstat,
    memfd_create,
};
use rustix::io::retry_on_intr;
use rustix::process::{Resource, getrlimit};

use super::limits::read_available_physical_memory;
use super::mapping::{Access, HUGE_PAGE_LEN, Mapping};
use crate::NoMemory;

const PAGE_LEN: usize = 4096;

/// Zeros that take memory only as they are written.
pub(crate) fn map_lazily(len: usize) -> io::Result<MmapMut> {
    let map = MmapOptions::new().len(len).no_reserve_swap().map_anon()?;
    // Huge pages save most of the page faults, and a kernel without them works all the same.
    let _ = map.advise(Advice::HugePage);
    Ok(map)
}

/// Zeros whose pages are all there, so that no message waits for a page fault.
pub(crate) fn map_touched(len: usize) -> io::Result<MmapMut> {
    let mut map = map_lazily(len)?;
    map.iter_mut().step_by(PAGE_LEN).for_each(|byte| *byte = std::hint::black_box(0));
    Ok(map)
}

/// Memory that processes share. It has no name, and is freed when the last of them lets go.
pub(crate) struct SharedFile(OwnedFd);

impl SharedFile {
    /// A shorter range is taken without asking how much is available.
    const CHECKED_FROM: usize = 1 << 20;

    /// An empty file that can never shrink, so no mapping of it ever faults.
    pub fn new() -> io::Result<Self> {
        let file = memfd_create("ndwire", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok(Self(file))
    }

    /// Takes the file of another process, if it cannot shrink.
    pub fn adopt(file: OwnedFd) -> io::Result<Self> {
        let is_sealed = fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        is_sealed.then_some(Self(file)).ok_or_else(|| io::Error::other("its memory is not sealed"))
    }

    /// The first offset from `end` on where a range of `len` bytes may start.
    pub fn start_for(len: usize, end: u64) -> u64 {
        let page_len = if len < HUGE_PAGE_LEN { rustix::param::page_size() } else { HUGE_PAGE_LEN };
        end.next_multiple_of(page_len as u64)
    }

    /// The address space that a mapping of `len` bytes takes, with the room to align it.
    pub fn get_mapping_len(len: usize) -> usize {
        if len < HUGE_PAGE_LEN { len } else { len.saturating_add(HUGE_PAGE_LEN) }
    }

    /// Makes sure that a range has memory behind it, and maps it for writing.
    pub fn allocate(&self, offset: u64, len: usize) -> Result<Mapping, NoMemory> {
        let refused = NoMemory { needed: len, available: None };
        let of_host = (len >= Self::CHECKED_FROM).then(read_available_physical_memory).flatten();
        // Going past this limit would raise a signal.
        let of_files =
            getrlimit(Resource::Fsize).current.map(|limit| limit.saturating_sub(offset) as usize);
        if let Some(available) =
            of_host.into_iter().chain(of_files).min().filter(|&available| available < len)
        {
            return Err(NoMemory { available: Some(available), ..refused });
        }
        self.back_and_map(offset, len)
            .map_err(|_| refused)
            .inspect_err(|_| drop(self.free(offset, len)))
    }

    /// Huge pages are made, mapped and freed about twenty times as fast as small ones. Few hosts
    /// give them to shared memory by themselves, but they make one of a small page when asked.
    fn back_and_map(&self, offset: u64, len: usize) -> io::Result<Mapping> {
        let back = |start: usize, len: usize| {
            let start = offset + start as u64;
            retry_on_intr(|| fallocate(&self.0, FallocateFlags::empty(), start, len as u64))
        };
        if len < HUGE_PAGE_LEN {
            back(0, len)?;
            return self.map(offset, len, Access::ReadWrite);
        }
        (HUGE_PAGE_LEN..=len).step_by(HUGE_PAGE_LEN).try_for_each(|end| back(end - 1, 1))?;
        let mapping = Mapping::new(self.as_fd(), (offset, len), Access::ReadWrite, false)?;
        mapping.collapse();
        back(0, len)?;
        mapping.populate();
        Ok(mapping)
    }

    /// Gives a range's memory back. It reads as zeros from then on. gVisor refuses this.
    pub fn free(&self, offset: u64, len: usize) -> io::Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(retry_on_intr(|| fallocate(&self.0, flags, offset, len as u64))?)
    }

    /// Maps a range that lies within the file, with all its pages.
    pub fn map(&self, offset: u64, len: usize, access: Access) -> io::Result<Mapping> {
        if offset.saturating_add(len as u64) > fstat(&self.0)?.st_size as u64 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if access != Access::CopyOnWrite {
            return Mapping::new(self.as_fd(), (offset, len), access, true);
        }
        // `MAP_POPULATE` would copy every page.
        Mapping::new(self.as_fd(), (offset, len), access, false).inspect(Mapping::populate)
    }

    pub fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let is_whole = rustix::io::pread(&self.0, &mut *bytes, offset)? == bytes.len();
        is_whole.then_some(()).ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }
}

impl AsFd for SharedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
