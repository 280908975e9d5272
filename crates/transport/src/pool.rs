//! Reusable storage for received messages.

use std::io;
use std::ops::Deref;
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};
use memmap2::MmapMut;

use crate::sync::lock;
use crate::sys::{self, Origin};

/// From this size on, storage is mapped, and takes memory only as bytes arrive.
const MAPPED_FROM: usize = 128 << 10;
/// The most storage that is kept for reuse, since a stream that falls silent keeps it for good.
const MAX_IDLE_LEN: usize = 512 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// 64-byte-aligned bytes whose number is a power of two.
enum Storage {
    Heap(Box<[CacheLine]>),
    Mapped(MmapMut),
}

impl Storage {
    fn new(capacity: usize) -> io::Result<Self> {
        if capacity >= MAPPED_FROM {
            return sys::map_lazily(capacity).map(Self::Mapped);
        }
        let lines = bytemuck::try_zeroed_slice_box(capacity / size_of::<CacheLine>());
        lines.map(Self::Heap).map_err(|()| io::ErrorKind::OutOfMemory.into())
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Heap(lines) => bytemuck::cast_slice(lines),
            Self::Mapped(map) => map,
        }
    }

    #[inline]
    fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(lines) => bytemuck::cast_slice_mut(lines),
            Self::Mapped(map) => map,
        }
    }
}

struct Idle {
    /// Indexed by the logarithm of the capacity. The last one in is the warmest.
    by_size: [Vec<Storage>; usize::BITS as usize],
    len: usize,
}

impl Idle {
    fn clear(&mut self) {
        self.by_size.iter_mut().for_each(Vec::clear);
        self.len = 0;
    }
}

pub(crate) struct Pool {
    idle: Mutex<Idle>,
    max_idle_len: usize,
    origin: Origin,
}

impl Pool {
    pub fn new() -> Arc<Self> {
        let idle = Idle { by_size: std::array::from_fn(|_| Vec::new()), len: 0 };
        let max_idle_len = sys::clamp_cache_len(MAX_IDLE_LEN);
        Arc::new(Self { idle: Mutex::new(idle), max_idle_len, origin: Origin::here() })
    }

    /// An empty buffer with room for `len` bytes.
    pub fn buffer(self: &Arc<Self>, len: usize) -> io::Result<Buffer> {
        let capacity = len.max(size_of::<CacheLine>()).checked_next_power_of_two();
        let capacity = capacity.ok_or(io::ErrorKind::OutOfMemory)?;
        let reused = {
            let mut idle = lock(&self.idle);
            idle.by_size[capacity.ilog2() as usize].pop().inspect(|_| idle.len -= capacity)
        };
        let storage = reused.map_or_else(|| self.allocate_storage(capacity), Ok)?;
        Ok(Buffer { storage, len: 0, pool: self.clone() })
    }

    /// A buffer of `len` zeros.
    pub fn take_zeroed_buffer(self: &Arc<Self>, len: usize) -> io::Result<Buffer> {
        let mut buffer = self.buffer(len)?;
        buffer.len = len;
        buffer.bytes_mut().fill(0);
        Ok(buffer)
    }

    pub fn copy_of(self: &Arc<Self>, bytes: &[u8]) -> io::Result<Buffer> {
        let mut copy = self.buffer(bytes.len())?;
        copy.extend(bytes).map(|()| copy)
    }

    /// The idle storage may be what has used up the address space.
    #[cold]
    fn allocate_storage(&self, capacity: usize) -> io::Result<Storage> {
        Storage::new(capacity).or_else(|_| {
            lock(&self.idle).clear();
            Storage::new(capacity)
        })
    }

    fn give_back(&self, storage: Storage) {
        // A forked child may have found the lock taken.
        if self.origin.is_inherited() {
            return;
        }
        let capacity = storage.bytes().len();
        let mut idle = lock(&self.idle);
        if idle.len + capacity > self.max_idle_len && capacity <= self.max_idle_len {
            // The sizes in use have changed.
            idle.clear();
        }
        if capacity <= self.max_idle_len {
            idle.len += capacity;
            idle.by_size[capacity.ilog2() as usize].push(storage);
        }
    }
}

/// 64-byte-aligned bytes whose storage returns to its pool.
pub(crate) struct Buffer {
    storage: Storage,
    len: usize,
    pool: Arc<Pool>,
}

impl Buffer {
    #[inline]
    pub fn extend(&mut self, bytes: &[u8]) -> io::Result<()> {
        let end = self.len + bytes.len();
        if self.len > 0 {
            let rest = &self.storage.bytes()[self.len..];
            sys::lines_ahead(rest, bytes.len()).for_each(sys::prefetch_to_write);
        }
        match self.storage.bytes_mut().get_mut(self.len..end) {
            Some(room) => room.copy_from_slice(bytes),
            None => return self.grow_and_extend(bytes),
        }
        self.len = end;
        Ok(())
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.storage.bytes_mut()[..self.len]
    }

    #[cold]
    fn grow_and_extend(&mut self, bytes: &[u8]) -> io::Result<()> {
        let mut larger = self.pool.buffer(self.len + bytes.len())?;
        larger.extend(self)?;
        *self = larger;
        self.extend(bytes)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.storage.bytes()[..self.len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.pool.give_back(std::mem::replace(&mut self.storage, Storage::Heap(Box::default())));
    }
}
