//! Admission under `ulimit -v` and `ulimit -d`, where an allocation that fails cannot be undone.
//!
//! Holders allocate a block when it is first written, and again when a reader has pinned it. So a
//! request is admitted only if the most that it can allocate is still available.

use std::time::{Duration, Instant};

use ndwire_frame::{DType, Frame};

use crate::{Refusal, RefusalKind};

/// What is left for small allocations beside a request's own: this, plus as much as the request
/// needs up to the maximum, which is the address space of one of the allocator's arenas.
const MIN_MARGIN_LEN: usize = 2 << 20;
const MAX_MARGIN_LEN: usize = 64 << 20;
/// Reading the usage costs more than a short request. While this much is available beyond what the
/// models can allocate, one reading serves for a while.
const AMPLE_LEN: usize = 1 << 30;
const MAX_READING_AGE: Duration = Duration::from_millis(10);
/// Looking up, locating and summing the element that a list names, per byte of the list.
const LIST_EXPANSION: usize = 10;

#[derive(Default)]
pub(super) struct AddressSpace {
    /// The available bytes and when they were read. `None` without a limit.
    reading: Option<(usize, Instant)>,
}

impl AddressSpace {
    /// Reads the limits and the usage.
    pub fn measure() -> Self {
        let available_len = ndwire_transport::read_available_address_space();
        Self { reading: available_len.map(|len| (len, Instant::now())) }
    }

    /// Reads them again if there is a limit and the last reading may be too far off.
    pub fn refresh(&mut self, models_len: usize) {
        if self.reading.is_some_and(|(len, read_at)| {
            len < models_len.saturating_mul(2).saturating_add(AMPLE_LEN)
                || read_at.elapsed() > MAX_READING_AGE
        }) {
            *self = Self::measure();
        }
    }

    /// Refuses to allocate `len` bytes that may not be available.
    pub fn check(&self, len: usize) -> Result<(), Refusal> {
        let Some((available_len, _)) = self.reading else { return Ok(()) };
        let needed_len = len.saturating_add(MIN_MARGIN_LEN + len.min(MAX_MARGIN_LEN));
        if needed_len > available_len {
            return Err(RefusalKind::Limit.because(format!(
                "it needs up to {needed_len} bytes of memory with working copies, and the node has \
                 {available_len} left under its limit (ulimit -v or ulimit -d)"
            )));
        }
        Ok(())
    }

    /// Refuses the edit in `message` unless it can be summed, and applied to copies of all
    /// `model_len` bytes of its model.
    pub fn check_edit(&self, message: &[u8], model_len: usize) -> Result<(), Refusal> {
        if self.reading.is_none() {
            return Ok(());
        }
        let arrays = Frame::decode(message).into_iter().flat_map(|frame| frame.arrays());
        let work_lens = arrays.map(|array| match array.dtype() {
            DType::U64 => array.bytes().len() * LIST_EXPANSION,
            // Half floats are summed as `f32`.
            dtype if dtype.size() <= 2 => array.bytes().len() * 2,
            _ => array.bytes().len(),
        });
        self.check(work_lens.fold(model_len, usize::saturating_add))
    }
}
