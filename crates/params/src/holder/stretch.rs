//! Reading and changing a region, a stretch at a time, on the executor.

use std::ops::Range;

use bytemuck::Pod;
use ndwire_frame::{DType, Element};
use ndwire_transport::write_uncached;
use prefetch_index::prefetch_index;

use super::blocks::{BLOCK_LEN, BlockMut, Blocks};
use super::memory::CACHE_LINE_LEN;
use super::region::{GRAIN_LEN, Run};
use super::{Holder, MAX_STATE, RUN_COST, Region};
use crate::executor::SLIVER_LEN;
use crate::number::{self, sum_dtype};
use crate::tensor::cast_mut;
use crate::{Tensor, Values};

/// A scattered run is fetched this many runs before its turn, so that they wait for memory at the
/// same time.
const FETCHED_AHEAD: usize = 32;
/// This many of its bytes are. The processor sees by itself that a longer one goes on.
const MOST_FETCHED_LEN: usize = 256;
/// A thread picks its own runs out of this many at a time.
const PICKED_AMONG: usize = 1024;
/// With more threads than this, picking runs out would cost more than changing them.
const MOST_PICKERS: usize = 8;

/// Adjacent elements of a holder that are being changed.
pub struct Stretch<'a> {
    pub(crate) dtype: DType,
    pub(crate) bytes: &'a mut [u8],
    /// Empty unless the holder has master values.
    pub(crate) masters: &'a mut [u8],
    pub(crate) state: [&'a mut [u8]; MAX_STATE],
    pub(crate) offset: usize,
    /// Their numbers among the values of the region.
    pub elements: Range<usize>,
}

impl Stretch<'_> {
    /// The elements, if they are of this type.
    pub fn values<T: Element + Pod>(&mut self) -> Option<&mut [T]> {
        (T::DTYPE == self.dtype).then(|| cast_mut(self.bytes))
    }

    /// The elements and the rule's state for them, if they are of these types. The state of
    /// half floats is `f32`.
    pub fn with_state<T: Element + Pod, S: Element + Pod>(
        &mut self,
    ) -> Option<(&mut [T], [&mut [S]; MAX_STATE])> {
        (T::DTYPE == self.dtype && S::DTYPE == sum_dtype(self.dtype))
            .then(|| (cast_mut(self.bytes), self.state.each_mut().map(|state| cast_mut(state))))
    }

    /// The elements as bytes.
    pub fn bytes(&mut self) -> &mut [u8] {
        self.bytes
    }
}

/// The values, the masters and the state of one block, or of a part of it.
struct Planes<'a> {
    values: BlockMut<'a>,
    masters: BlockMut<'a>,
    state: [BlockMut<'a>; MAX_STATE],
}

/// How the elements lie in the planes.
#[derive(Clone, Copy)]
struct Sizes {
    dtype: DType,
    value: usize,
    state: usize,
    state_count: usize,
    has_masters: bool,
}

impl Sizes {
    /// Fetches the `len` elements from `start` on.
    #[inline(always)]
    fn fetch(self, planes: &mut Planes<'_>, start: usize, len: usize) {
        fetch(planes.values.bytes(), start * self.value, len * self.value);
        if self.has_masters {
            fetch(planes.masters.bytes(), start * self.state, len * self.state);
        }
        for state in &mut planes.state[..self.state_count] {
            fetch(state.bytes(), start * self.state, len * self.state);
        }
    }

    /// The stretch of `run`, which starts at element `start` of `planes`.
    #[inline(always)]
    fn stretch<'a>(self, planes: &'a mut Planes<'_>, start: usize, run: Run) -> Stretch<'a> {
        let Run { offset, len, first } = run;
        let mut state: [&mut [u8]; MAX_STATE] = Default::default();
        for (state, plane) in state.iter_mut().zip(&mut planes.state).take(self.state_count) {
            *state = &mut plane.bytes()[start * self.state..][..len * self.state];
        }
        let bytes = &mut planes.values.bytes()[start * self.value..][..len * self.value];
        let masters = match self.has_masters {
            true => &mut planes.masters.bytes()[start * self.state..][..len * self.state],
            false => &mut [],
        };
        Stretch { dtype: self.dtype, bytes, masters, state, offset, elements: first..first + len }
    }
}

/// Has the cache fetch the first lines of `len` bytes from `start` on. They need not be in `bytes`.
#[inline(always)]
fn fetch(bytes: &[u8], start: usize, len: usize) {
    let (mut at, last) = (start, start + len.clamp(1, MOST_FETCHED_LEN) - 1);
    while at < last {
        prefetch_index(bytes, at);
        at += CACHE_LINE_LEN;
    }
    prefetch_index(bytes, last);
}

/// Returns a function that lends the planes of blocks by number, which must ascend.
fn lender<'a>(
    values: &'a mut Blocks,
    masters: &'a mut Option<Blocks>,
    state: &'a mut [Blocks],
) -> impl FnMut(usize) -> Planes<'a> {
    let mut masters = masters.as_mut().map(Blocks::lender);
    let (mut values, mut state) = (values.lender(), state.iter_mut().map(Blocks::lender));
    let mut state: [_; MAX_STATE] = std::array::from_fn(|_| state.next());
    move |block| Planes {
        values: values(block),
        masters: masters.as_mut().map(|lend| lend(block)).unwrap_or_default(),
        state: state.each_mut().map(|it| it.as_mut().map(|lend| lend(block)).unwrap_or_default()),
    }
}

/// The runs of each grain, which must ascend, with planes that hold them and where those start.
fn by_grain<'a, 'r>(
    runs: &'r [Run],
    sizes: Sizes,
    mut lend: impl FnMut(usize) -> Planes<'a> + Send,
) -> impl Iterator<Item = (Planes<'a>, usize, &'r [Run])> + Send {
    runs.chunk_by(|a, b| a.block() == b.block()).flat_map(move |runs| {
        let (mut rest, mut done) = (lend(runs[0].block()), runs[0].block() * BLOCK_LEN);
        runs.chunk_by(|a, b| a.grain() == b.grain()).map(move |runs| {
            let (start, end) = (done, (runs[0].grain() + 1) * GRAIN_LEN);
            done = end;
            let values = rest.values.split_off((end - start) * sizes.value);
            let state = rest.state.each_mut().map(|it| it.split_off((end - start) * sizes.state));
            let masters = rest.masters.split_off((end - start) * sizes.state);
            (Planes { values, masters, state }, start, runs)
        })
    })
}

/// Changes those of `runs` that lie in `blocks`, which are numbered from `first` on.
fn modify_scattered(
    blocks: &mut [Planes<'_>],
    first: usize,
    runs: &[Run],
    sizes: Sizes,
    operand: Values<'_>,
    change: &impl Fn(Stretch<'_>),
) {
    let (mut picked, operand_size) = ([0; PICKED_AMONG], operand.dtype.size());
    for runs in runs.chunks(PICKED_AMONG) {
        let mut count = 0;
        // A branch on whose run it is could not be predicted.
        for (at, run) in runs.iter().enumerate() {
            picked[count] = at as u16;
            count += usize::from(run.block().wrapping_sub(first) < blocks.len());
        }
        for turn in 0..count + FETCHED_AHEAD {
            if let Some(&at) = picked[..count].get(turn) {
                let run = &runs[usize::from(at)];
                let (planes, start) = (&mut blocks[run.block() - first], run.offset % BLOCK_LEN);
                sizes.fetch(planes, start, run.len);
                fetch(operand.bytes, run.first * operand_size, run.len * operand_size);
            }
            if let Some(due) = turn.checked_sub(FETCHED_AHEAD) {
                let run = runs[usize::from(picked[due])];
                change(sizes.stretch(
                    &mut blocks[run.block() - first],
                    run.offset % BLOCK_LEN,
                    run,
                ));
            }
        }
    }
}

impl Holder {
    /// Calls `change` for each stretch of `region`, on several threads if it is large. Repeated
    /// elements are changed in their order.
    ///
    /// # Panics
    /// If the region was made by another holder.
    pub fn modify(&mut self, region: &Region, change: impl Fn(Stretch<'_>) + Sync) {
        self.modify_by(region, Values::of::<u8>(&[]), |stretch| stretch.change_values(&change));
    }

    /// Like [`modify`](Self::modify), for a `change` that reads `operand` at its elements and
    /// keeps the masters and the values consistent itself.
    pub(crate) fn modify_by(
        &mut self,
        region: &Region,
        operand: Values<'_>,
        change: impl Fn(Stretch<'_>) + Sync,
    ) {
        self.note_change(region);
        let (sizes, work, runs) = (self.sizes(), self.work_on(region), &region.runs[..]);
        let Self { values, masters, state, executor, .. } = self;
        let (blocks, lend) = (values.len().div_ceil(BLOCK_LEN), lender(values, masters, state));
        let (mut sorted, is_sorted) = (None, runs.is_sorted_by_key(Run::grain));
        if !is_sorted && blocks <= runs.len() {
            // Each thread picks the runs in its own blocks out of all, which beats sorting them.
            let mut all = Vec::from_iter((0..blocks).map(lend));
            let each = blocks.div_ceil(executor.threads_for(work).min(MOST_PICKERS));
            return executor.for_each(work, all.chunks_mut(each).enumerate(), |(number, own)| {
                modify_scattered(own, number * each, runs, sizes, operand, &change);
            });
        } else if !is_sorted {
            // It is stable, so the last of repeated elements is still the last.
            sorted.insert(runs.to_vec()).sort_by_key(Run::grain);
        }
        let grains = by_grain(sorted.as_deref().unwrap_or(runs), sizes, lend);
        executor.for_each(work, grains, |(mut planes, start, runs)| {
            let fetch = |planes: &mut Planes<'_>, run: &Run| {
                sizes.fetch(planes, run.offset - start, run.len)
            };
            let mut ahead = runs[1..].iter();
            ahead.by_ref().take(FETCHED_AHEAD).for_each(|run| fetch(&mut planes, run));
            for &run in runs {
                ahead.next().into_iter().for_each(|run| fetch(&mut planes, run));
                change(sizes.stretch(&mut planes, run.offset - start, run));
            }
        });
    }

    /// Changes every element, and fills `copy` with the outcome if that is its length.
    pub(super) fn modify_and_copy(
        &mut self,
        copy: &mut [u8],
        is_uncached: bool,
        change: &(dyn Fn(Stretch<'_>) + Sync),
    ) -> bool {
        let (region, sizes) = (Region::of(Some(0..self.len())), self.sizes());
        if copy.len() != region.len() * sizes.value {
            self.modify_by(&region, Values::of::<u8>(&[]), change);
            return false;
        }
        self.note_change(&region);
        let (work, Self { values, masters, state, executor, .. }) = (self.work_on(&region), self);
        let grains = by_grain(&region.runs, sizes, lender(values, masters, state));
        let places = copy.chunks_mut(GRAIN_LEN * sizes.value);
        executor.for_each(work, grains.zip(places), |((mut planes, start, _), place)| {
            let (count, sliver) = (place.len() / sizes.value, SLIVER_LEN / sizes.value);
            let mut step = |at: usize, len: usize, write: &mut dyn FnMut(&[u8])| {
                let run = Run { offset: start + at, len, first: start + at };
                change(sizes.stretch(&mut planes, at, run));
                write(sizes.stretch(&mut planes, at, run).bytes);
            };
            if is_uncached {
                write_uncached(place, |write| {
                    (0..count)
                        .step_by(sliver)
                        .for_each(|at| step(at, sliver.min(count - at), write));
                });
            } else {
                step(0, count, &mut |bytes| place.copy_from_slice(bytes));
            }
        });
        true
    }

    /// What changing `region` costs, in adjacent elements.
    pub(crate) fn work_on(&self, region: &Region) -> usize {
        let plane_count = 1 + self.state.len() + usize::from(self.has_masters());
        region.len() * plane_count + region.runs.len() * RUN_COST
    }

    fn sizes(&self) -> Sizes {
        let (dtype, state_count) = (self.spec().dtype, self.state.len());
        let (state, has_masters) = (sum_dtype(dtype).size(), self.has_masters());
        Sizes { dtype, value: dtype.size(), state, state_count, has_masters }
    }

    /// Like [`modify`](Self::modify), for stretches that lie within one row. It also tells the
    /// row and the column at which each starts. The state is left out.
    pub fn modify_rows(
        &mut self,
        region: &Region,
        change: impl Fn(u64, usize, Stretch<'_>) + Sync,
    ) {
        let locator = self.locator();
        self.modify(region, |Stretch { dtype, mut bytes, offset, elements, .. }| {
            locator.for_each_row(offset..offset + elements.len(), |row, column, piece| {
                let first = elements.start + piece.start - offset;
                let bytes = bytes.split_off_mut(..piece.len() * dtype.size()).unwrap_or_default();
                let (state, elements) = (Default::default(), first..first + piece.len());
                let (masters, offset) = (&mut [][..], piece.start);
                change(row, column, Stretch { dtype, bytes, masters, state, offset, elements });
            });
        });
    }

    /// Like [`modify`](Self::modify), in the order of the region and on this thread, for a holder
    /// without masters.
    pub(crate) fn modify_in_order(
        &mut self,
        region: &Region,
        mut change: impl FnMut(Range<usize>, &mut [u8]),
    ) {
        self.note_change(region);
        let size = self.values.element_size();
        for run in &region.runs {
            let block = self.values.block_mut(run.block()).open();
            change(
                run.first..run.first + run.len,
                &mut block[run.offset % BLOCK_LEN * size..][..run.len * size],
            );
        }
    }

    /// Overwrites `region` with `values`, one for each of its elements.
    pub fn set(&mut self, region: &Region, values: Values<'_>) {
        self.modify_by(region, values, |it| {
            number::copy(it.dtype, it.bytes, values.slice(it.elements))
        });
        self.reset_masters(region);
    }

    /// A copy of the values in `region`, as a vector.
    pub fn read(&self, region: &Region) -> Tensor {
        let mut tensor = Tensor::zeros(self.spec().dtype, vec![region.len()]);
        self.read_into(region, tensor.bytes_mut());
        tensor
    }

    /// Fills `out` with the values in `region`.
    pub(crate) fn read_into(&self, region: &Region, mut out: &mut [u8]) {
        let size = self.values.element_size();
        let tasks = region.batches().map(|runs| {
            let len = runs.last().map_or(0, |last| last.first + last.len - runs[0].first);
            (runs, out.split_off_mut(..len * size).unwrap_or_default())
        });
        let work = region.len() + region.runs.len() * RUN_COST;
        self.executor.for_each(work, tasks, |(runs, mut out)| {
            let (found, mut slot) =
                (&mut [&[][..]; FETCHED_AHEAD][..runs.len().min(FETCHED_AHEAD)], 0);
            for turn in 0..runs.len() + found.len() {
                let next = runs.get(turn).map_or(&[][..], |run| self.values.get(run.offsets()));
                fetch(next, 0, next.len());
                let due = std::mem::replace(&mut found[slot], next);
                slot = if slot + 1 == found.len() { 0 } else { slot + 1 };
                out.split_off_mut(..due.len()).unwrap_or_default().copy_from_slice(due);
            }
        });
    }

    /// Calls `look` for each stretch of `region` that lies within one row, in order: with the row and
    /// the column at which it starts, the numbers of its elements, and their values.
    pub fn for_each_row(
        &self,
        region: &Region,
        mut look: impl FnMut(u64, usize, Range<usize>, Values<'_>),
    ) {
        let (locator, dtype) = (self.locator(), self.spec().dtype);
        for run in &region.runs {
            locator.for_each_row(run.offsets(), |row, column, piece| {
                let first = run.first + piece.start - run.offset;
                look(
                    row,
                    column,
                    first..first + piece.len(),
                    Values { dtype, bytes: self.values.get(piece) },
                );
            });
        }
    }

    /// Folds batches of the stretches of `region`, each from `start()`, and returns the results
    /// in their order. `fold` gets the numbers of a stretch's elements too. The batches do not
    /// depend on the executor.
    pub fn fold<R: Send>(
        &self,
        region: &Region,
        start: impl Fn() -> R + Sync,
        fold: impl Fn(R, Range<usize>, Values<'_>) -> R + Sync,
    ) -> Vec<R> {
        let dtype = self.spec().dtype;
        self.executor.map(region.len(), region.batches().collect(), |runs| {
            runs.iter().fold(start(), |so_far, run| {
                let values = Values { dtype, bytes: self.values.get(run.offsets()) };
                fold(so_far, run.first..run.first + run.len, values)
            })
        })
    }
}
