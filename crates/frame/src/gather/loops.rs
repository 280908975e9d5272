//! The loops that copy one strided matrix. Their fixed lengths let the compiler use vectors.
#![allow(
    clippy::needless_range_loop,
    reason = "plain loops are quick without link-time inlining too"
)]

use std::array::from_fn;
use std::iter::zip;

use multiversion::multiversion;
use ndarray::{ArrayView1, ArrayView2, ArrayViewMut2, Axis};

use crate::Element;

/// A loop over no more elements than this costs more than they do.
pub(super) const SHORT_LEN: usize = 7;
/// Columns of narrow elements that are this long are worth transposing as vectors.
const RIFFLED_FROM: usize = 32;
const PACKED: &str = "its stride is 1";

/// The rows of `to` are packed. `memory` is what `from` lies in, if that has no gaps.
pub(super) fn matrix<T: Element>(
    mut to: ArrayViewMut2<'_, T>,
    mut from: ArrayView2<'_, T>,
    memory: Option<&[T]>,
) {
    let (rows, columns) = from.dim();
    if columns <= SHORT_LEN && rows > columns {
        return match columns {
            2 => short_rows::<T, 2>(to, from),
            3 => short_rows::<T, 3>(to, from),
            4 => short_rows::<T, 4>(to, from),
            _ => by_columns(to, from),
        };
    }
    let [down, across] = [0, 1].map(|axis| from.stride_of(Axis(axis)));
    if down.abs() != 1 || across.abs() <= 4 || rows <= SHORT_LEN {
        return by_rows(to, from, memory);
    }
    if down == -1 {
        to.invert_axis(Axis(0));
        from.invert_axis(Axis(0));
    }
    match const { size_of::<T>() } {
        1 if rows >= RIFFLED_FROM && columns >= 16 => transpose::<T, 16>(to, from),
        ..=4 => transpose::<T, 8>(to, from),
        _ => transpose::<T, 4>(to, from),
    }
}

fn by_columns<T: Element>(mut to: ArrayViewMut2<'_, T>, from: ArrayView2<'_, T>) {
    for (mut to, from) in zip(to.columns_mut(), from.columns()) {
        (0..from.len()).for_each(|at| to[at] = from[at]);
    }
}

fn by_rows<T: Element>(
    mut to: ArrayViewMut2<'_, T>,
    from: ArrayView2<'_, T>,
    memory: Option<&[T]>,
) {
    for (to, from) in zip(to.outer_iter_mut(), from.outer_iter()) {
        row(to.into_slice().expect(PACKED), from, memory);
    }
}

fn row<T: Element>(to: &mut [T], from: ArrayView1<'_, T>, memory: Option<&[T]>) {
    // A view lends no slice of what lies between its elements, so that comes from `memory`.
    let start = |all: &[T]| (from.as_ptr().addr() - all.as_ptr().addr()) / size_of::<T>();
    match (from.stride_of(Axis(0)), from.as_slice_memory_order(), memory) {
        (0, ..) => to.fill(from[0]),
        (1, Some(from), _) => to.copy_from_slice(from),
        (-1, Some(from), _) => zip(to, from.iter().rev()).for_each(|(to, from)| *to = *from),
        (2, _, Some(all)) => every::<T, 2>(to, &all[start(all)..]),
        (3, _, Some(all)) => every::<T, 3>(to, &all[start(all)..]),
        (4, _, Some(all)) => every::<T, 4>(to, &all[start(all)..]),
        _ => stepped(to, from),
    }
}

/// Apart from its caller, it gets a loop without checks.
#[inline(never)]
fn stepped<T: Element>(to: &mut [T], from: ArrayView1<'_, T>) {
    let to = &mut to[..from.len()];
    for at in 0..to.len() {
        to[at] = from[at];
    }
}

/// Takes every `N`th element.
#[multiversion(targets("x86_64+avx2"))]
fn every<T: Element, const N: usize>(to: &mut [T], from: &[T]) {
    // The last element may end the memory, with no whole group after it.
    let Some((last, to)) = to.split_last_mut() else { return };
    *last = from[to.len() * N];
    zip(to, from.as_chunks::<N>().0).for_each(|(to, group)| *to = group[0]);
}

fn short_rows<T: Element, const N: usize>(mut to: ArrayViewMut2<'_, T>, from: ArrayView2<'_, T>) {
    if let (1, Some(to)) = (from.stride_of(Axis(0)), to.as_slice_mut()) {
        return interleave(to, from_fn::<_, N, _>(|at| column(from, at)));
    }
    // This spares the loop its checks.
    assert!(from.ncols() == N && to.dim() == from.dim());
    for row in 0..from.nrows() {
        let mut values = [T::default(); N];
        for at in 0..N {
            values[at] = from[[row, at]];
        }
        for at in 0..N {
            to[[row, at]] = values[at];
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn interleave<T: Element, const N: usize>(to: &mut [T], columns: [&[T]; N]) {
    let to = to.as_chunks_mut::<N>().0;
    let columns: [&[T]; N] = from_fn(|at| &columns[at][..to.len()]);
    for row in 0..to.len() {
        (0..N).for_each(|at| to[row][at] = columns[at][row]);
    }
}

/// Copies packed columns to packed rows, in strips of `N` columns.
fn transpose<T: Element, const N: usize>(to: ArrayViewMut2<'_, T>, from: ArrayView2<'_, T>) {
    let (rows, columns) = (from.nrows(), from.ncols() / N * N);
    let (mut to, to_rest) = to.split_at(Axis(1), columns);
    let (from, rest) = from.split_at(Axis(1), columns);
    let mut lines = Vec::from_iter(to.outer_iter_mut().map(|it| it.into_slice().expect(PACKED)));
    let mut tiles = [const { Vec::new() }; 2];
    for left in (0..columns).step_by(N) {
        let strip: [&[T]; N] = from_fn(|at| &column(from, left + at)[..rows]);
        if const { size_of::<T>() <= 2 } && rows >= RIFFLED_FROM {
            for (line, values) in zip(&mut lines, riffled(strip, &mut tiles)) {
                line[left..][..N].copy_from_slice(values);
            }
            continue;
        }
        for (row, line) in lines[..rows].iter_mut().enumerate() {
            let line = &mut line[left..][..N];
            for at in 0..N {
                line[at] = strip[at][row];
            }
        }
    }
    by_columns(to_rest, rest);
}

/// The rows of a strip. Laid end to end, its columns need their halves interleaved `log2(N)` times.
fn riffled<'a, T: Element, const N: usize>(
    strip: [&[T]; N],
    [tile, spare]: &'a mut [Vec<T>; 2],
) -> &'a [[T; N]] {
    tile.clear();
    strip.into_iter().for_each(|column| tile.extend_from_slice(column));
    spare.resize(tile.len(), T::default());
    for _ in 0..N.ilog2() {
        interleave::<T, 2>(spare, tile.split_at(tile.len() / 2).into());
        std::mem::swap(tile, spare);
    }
    tile.as_chunks().0
}

#[inline(always)]
fn column<'a, T>(matrix: ArrayView2<'a, T>, at: usize) -> &'a [T] {
    matrix.index_axis_move(Axis(1), at).to_slice().expect(PACKED)
}
