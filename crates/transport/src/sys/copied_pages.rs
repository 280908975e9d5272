//! Detects writes to a copy-on-write mapping, without a signal handler.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::mapping::{Mapping, count_page_faults};
use super::{PerProcess, WeakCache};

static PAGEMAP: PerProcess<WeakCache<File>> = PerProcess::new();

/// Bits of an entry of `/proc/self/pagemap`.
const IS_PRESENT: u64 = 1 << 63;
const IS_SWAPPED: u64 = 1 << 62;
const IS_FILE_PAGE: u64 = 1 << 61;
/// The entries of one read, which are those of one page table.
const ENTRIES_PER_READ: usize = 512;
/// For a shorter mapping, reading the entries costs no more than counting the faults.
const MIN_COUNTED_LEN: usize = 128 << 10;

/// Watches one mapping.
pub(crate) struct WriteDetector {
    pagemap: Option<Arc<File>>,
    /// This process's page faults before the last check that found no copied page, or 0.
    clean_fault_count: AtomicU64,
}

impl WriteDetector {
    pub fn new() -> Self {
        let pagemap = PAGEMAP.get().get_or_create(|| File::open("/proc/self/pagemap")).ok();
        Self { pagemap, clean_fault_count: AtomicU64::new(0) }
    }

    /// False only if `mapping` certainly has no copied page. Nothing may be writing to it.
    pub fn may_be_written(&self, mapping: &Mapping) -> bool {
        // Copying a page takes a fault. A kernel that does not count them, as gVisor, reports 0.
        let fault_count = if mapping.len() < MIN_COUNTED_LEN { 0 } else { count_page_faults() };
        if fault_count > 0 && fault_count == self.clean_fault_count.load(Ordering::Relaxed) {
            return false;
        }
        let is_clean = self.pagemap.as_ref().is_some_and(|it| has_only_file_pages(it, mapping));
        self.clean_fault_count.store(if is_clean { fault_count } else { 0 }, Ordering::Relaxed);
        !is_clean
    }
}

fn has_only_file_pages(pagemap: &File, mapping: &Mapping) -> bool {
    let page_len = rustix::param::page_size();
    let first_page = mapping.as_ptr().addr() / page_len;
    let end_page = first_page + mapping.len().div_ceil(page_len);
    let is_copied =
        |entry: &u64| entry & (IS_PRESENT | IS_SWAPPED) != 0 && entry & IS_FILE_PAGE == 0;
    let mut entries = [0u64; ENTRIES_PER_READ];
    (first_page..end_page).step_by(ENTRIES_PER_READ).all(|page| {
        let entries = &mut entries[..ENTRIES_PER_READ.min(end_page - page)];
        let offset = (page * size_of::<u64>()) as u64;
        pagemap.read_exact_at(bytemuck::cast_slice_mut(entries), offset).is_ok()
            && !entries.iter().any(is_copied)
    })
}
