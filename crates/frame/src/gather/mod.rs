//! Strided elements in row-major order: cut into bands, each of which is packed in the cache.

mod loops;

use std::io::{self, Write};
use std::iter::zip;

use bytemuck::cast_slice;
use ndarray::{ArrayViewD, ArrayViewMutD, Axis, Dimension, Ix3, ShapeBuilder};

use crate::Element;

const CACHE_LINE_LEN: usize = 64;
/// The bytes of a band that is read in the order in which it is written.
const BAND_LEN: usize = 32 << 10;
/// A transposed band reads this many adjacent bytes at a time, and so is far longer.
const RUN_LEN: usize = 4 * CACHE_LINE_LEN;
/// It is kept to this many bytes, or to an eighth of a larger array.
const LONGEST_BAND_LEN: usize = 8 << 20;

pub(crate) fn write<T: Element>(view: ArrayViewD<'_, T>, out: &mut dyn Write) -> io::Result<()> {
    if view.is_empty() {
        return Ok(());
    }
    let memory = view.to_slice_memory_order();
    let longest_band = (LONGEST_BAND_LEN / size_of::<T>()).max(view.len() / 8);
    Gather { memory, longest_band, scratch: Vec::new(), out }.bands(merged(view))
}

/// Joins neighbouring axes that one stride can walk, so that inner loops are long.
fn merged<T>(mut view: ArrayViewD<'_, T>) -> ArrayViewD<'_, T> {
    for outer in (0..view.ndim().saturating_sub(1)).rev() {
        if view.merge_axes(Axis(outer), Axis(outer + 1)) {
            view = view.remove_axis(Axis(outer));
        }
    }
    view
}

struct Gather<'a, T> {
    /// All the elements, if no gaps lie between them.
    memory: Option<&'a [T]>,
    /// In elements.
    longest_band: usize,
    scratch: Vec<T>,
    out: &'a mut dyn Write,
}

impl<T: Element> Gather<'_, T> {
    /// Writes `view` a few rows at a time. A row is all that lies at one index of the first axis.
    fn bands(&mut self, view: ArrayViewD<'_, T>) -> io::Result<()> {
        if let Some(packed) = view.as_slice() {
            return self.out.write_all(cast_slice(packed));
        }
        let row_len = view.len() / view.len_of(Axis(0));
        let usual_rows = BAND_LEN / size_of::<T>() / row_len;
        let (rows, gap) = match self.rows_that_share_lines(&view, row_len) {
            // Without a gap, rows of 2^n bytes would all compete for one set of the cache.
            rows if rows > usual_rows.max(1) => (rows, CACHE_LINE_LEN / size_of::<T>()),
            _ if usual_rows > 0 => (usual_rows, 0),
            _ => return view.outer_iter().try_for_each(|row| self.bands(row)),
        };
        view.axis_chunks_iter(Axis(0), rows).try_for_each(|band| self.band(band, row_len, gap))
    }

    /// How many rows to take together, so that no cache line is loaded once for each of them.
    fn rows_that_share_lines(&self, view: &ArrayViewD<'_, T>, row_len: usize) -> usize {
        let mut steps = view.strides().iter().map(|it| it.unsigned_abs() * size_of::<T>());
        let (down, across) = (steps.next().unwrap_or(0), steps.clone().next_back().unwrap_or(0));
        // A few channels are read faster one after the other than through a band of their size.
        let has_few_channels = view.len_of(Axis(0)) <= 4 && across <= 4 * size_of::<T>();
        if down == 0 || down >= CACHE_LINE_LEN || has_few_channels || steps.all(|it| it <= down) {
            return 1;
        }
        (RUN_LEN / down).min(self.longest_band / row_len)
    }

    fn band(&mut self, band: ArrayViewD<'_, T>, row_len: usize, gap: usize) -> io::Result<()> {
        const FITS: &str = "the scratch has the band's length";
        let (rows, pitch) = (band.len_of(Axis(0)), row_len + gap);
        if self.scratch.len() < rows * pitch {
            self.scratch = vec![T::default(); rows * pitch];
        }
        let scratch = &mut self.scratch[..rows * pitch];
        let mut strides = band.raw_dim().default_strides();
        strides[0] = pitch;
        let packed = ArrayViewMutD::from_shape(band.raw_dim().strides(strides), scratch);
        pack(packed.expect(FITS), band, self.memory);
        match gap {
            0 => self.out.write_all(cast_slice(scratch)),
            _ => scratch
                .chunks(pitch)
                .try_for_each(|it| self.out.write_all(cast_slice(&it[..row_len]))),
        }
    }
}

/// Copies matrix by matrix. Each has the last axis, and the other one that makes the best loop.
fn pack<T: Element>(
    mut to: ArrayViewMutD<'_, T>,
    mut from: ArrayViewD<'_, T>,
    memory: Option<&[T]>,
) {
    if from.ndim() == 1 {
        return pack(to.insert_axis(Axis(0)), from.insert_axis(Axis(0)), memory);
    }
    let last = from.ndim() - 1;
    let is_short = |len| len <= loops::SHORT_LEN;
    let best = from.axes().take(last).min_by_key(|it| {
        let is_too_short = it.len == 1 || is_short(it.len) && is_short(from.len_of(Axis(last)));
        (is_too_short, it.stride == 0, it.stride.unsigned_abs())
    });
    let best = best.map_or(0, |it| it.axis.index());
    to.swap_axes(best, last - 1);
    from.swap_axes(best, last - 1);
    matrices(to, from, memory);
}

fn matrices<T: Element>(
    mut to: ArrayViewMutD<'_, T>,
    from: ArrayViewD<'_, T>,
    memory: Option<&[T]>,
) {
    const RANK: &str = "both have the same axes";
    match from.ndim() {
        2 => loops::matrix(
            to.into_dimensionality().expect(RANK),
            from.into_dimensionality().expect(RANK),
            memory,
        ),
        // Views of a fixed rank are much cheaper to walk.
        3 => {
            let mut to = to.into_dimensionality::<Ix3>().expect(RANK);
            let from = from.into_dimensionality::<Ix3>().expect(RANK);
            zip(to.outer_iter_mut(), from.outer_iter())
                .for_each(|(to, from)| loops::matrix(to, from, memory));
        }
        _ => zip(to.outer_iter_mut(), from.outer_iter())
            .for_each(|(to, from)| matrices(to, from, memory)),
    }
}
