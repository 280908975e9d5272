//! Operations over the sub-tensors of arrays.

use ndwire_frame::Axes;
use ndwire_frame::ndarray::{ArrayD, ArrayViewD, ArrayViewMutD, Axis};

use super::{Executor, GRAIN};
use crate::{Refusal, RefusalKind};

impl Executor {
    /// Calls `operation` with the index and the view of each sub-tensor that spans `axes`.
    pub fn for_each_along<A: Send + Sync>(
        &self,
        array: ArrayViewMutD<'_, A>,
        axes: &[isize],
        operation: impl Fn(usize, ArrayViewMutD<'_, A>) + Sync,
    ) -> Result<(), Refusal> {
        self.zip_along::<A, A>(array, &[], axes, |index, view, _| operation(index, view))
    }

    /// Calls `operation` with the index and the view of each slice of the first axis.
    pub fn for_each_slice<A: Send + Sync>(
        &self,
        array: ArrayViewMutD<'_, A>,
        operation: impl Fn(usize, ArrayViewMutD<'_, A>) + Sync,
    ) -> Result<(), Refusal> {
        if array.ndim() == 0 {
            return Err(RefusalKind::Mismatch.because("a scalar has no slices"));
        }
        self.walk(array.len(), array, 1, &operation);
        Ok(())
    }

    /// Like [`for_each_along`](Self::for_each_along), with the matching sub-tensor of each of
    /// `others`. The axes that are not spanned must be equally long in all the arrays.
    pub fn zip_along<A: Send + Sync, B: Sync>(
        &self,
        array: ArrayViewMutD<'_, A>,
        others: &[ArrayViewD<'_, B>],
        axes: &[isize],
        operation: impl Fn(usize, ArrayViewMutD<'_, A>, &[ArrayViewD<'_, B>]) + Sync,
    ) -> Result<(), Refusal> {
        let (order, outer) = outer_axes_first(array.shape(), axes)?;
        let others = SubTensors::new(others, axes, &outer)?;
        let (work, array) = (array.len() + others.len(), array.permuted_axes(order));
        self.walk(work, array, outer.len(), &|index, view| {
            operation(index, view, &others.at(index))
        });
        Ok(())
    }

    /// Reduces each sub-tensor that spans `axes` to one value. The result lacks those axes.
    pub fn reduce_along<A: Sync, R: Send>(
        &self,
        array: ArrayViewD<'_, A>,
        axes: &[isize],
        reduce: impl Fn(ArrayViewD<'_, A>) -> R + Sync,
    ) -> Result<ArrayD<R>, Refusal> {
        self.reduce_zipped(&[array], axes, |views| reduce(views[0].view()))
    }

    /// Like [`reduce_along`](Self::reduce_along), over the matching sub-tensors of several arrays.
    pub fn reduce_zipped<A: Sync, R: Send>(
        &self,
        arrays: &[ArrayViewD<'_, A>],
        axes: &[isize],
        reduce: impl Fn(&[ArrayViewD<'_, A>]) -> R + Sync,
    ) -> Result<ArrayD<R>, Refusal> {
        let first =
            arrays.first().ok_or_else(|| RefusalKind::Invalid.because("no array is given"))?;
        let (_, outer) = outer_axes_first(first.shape(), axes)?;
        let all = SubTensors::new(arrays, axes, &outer)?;
        let indices = Vec::from_iter(0..outer.iter().product());
        let results = self.map(all.len(), indices, |index| reduce(&all.at(index)));
        Ok(ArrayD::from_shape_vec(outer, results).expect("there is one for each sub-tensor"))
    }

    fn walk<A: Send + Sync>(
        &self,
        work: usize,
        array: ArrayViewMutD<'_, A>,
        outer_rank: usize,
        operation: &(impl Fn(usize, ArrayViewMutD<'_, A>) + Sync),
    ) {
        let count: usize = array.shape()[..outer_rank].iter().product();
        match self.pool_for(work) {
            Some(pool) => {
                let grain = (GRAIN / (work / count.max(1)).max(1)).max(1);
                pool.install(|| walk(array, outer_rank, 0, grain, operation));
            }
            None => walk(array, outer_rank, 0, usize::MAX, operation),
        }
    }
}

/// Visits the sub-tensors behind the first `outer_rank` axes, which are numbered from `first` on.
/// More than `grain` of them are halved between two threads.
fn walk<A: Send + Sync>(
    mut view: ArrayViewMutD<'_, A>,
    outer_rank: usize,
    first: usize,
    grain: usize,
    operation: &(impl Fn(usize, ArrayViewMutD<'_, A>) + Sync),
) {
    let [len, inner @ ..] = &view.shape()[..outer_rank] else { return operation(first, view) };
    let (len, each) = (*len, inner.iter().product::<usize>());
    if len > 1 && len * each > grain {
        let (front, back) = view.split_at(Axis(0), len / 2);
        rayon::join(
            || walk(front, outer_rank, first, grain, operation),
            || walk(back, outer_rank, first + len / 2 * each, grain, operation),
        );
    } else {
        for (index, inner) in view.outer_iter_mut().enumerate() {
            walk(inner, outer_rank - 1, first + index * each, grain, operation);
        }
    }
}

/// The order that puts the axes which are not spanned first, and the lengths of those.
fn outer_axes_first(shape: &[usize], axes: &[isize]) -> Result<(Vec<usize>, Vec<usize>), Refusal> {
    let is_spanned = Axes::new(axes).and_then(|axes| axes.resolve(shape.len()));
    let is_spanned = is_spanned.map_err(|error| RefusalKind::Mismatch.because(error))?;
    let mut order = Vec::from_iter(0..shape.len());
    order.sort_by_key(|&axis| is_spanned[axis]);
    let outer = order.iter().filter(|&&axis| !is_spanned[axis]).map(|&axis| shape[axis]).collect();
    Ok((order, outer))
}

/// The matching sub-tensors of several arrays.
struct SubTensors<'a, A> {
    arrays: Vec<ArrayViewD<'a, A>>,
    outer: Vec<usize>,
}

impl<'a, A> SubTensors<'a, A> {
    fn new(arrays: &[ArrayViewD<'a, A>], axes: &[isize], outer: &[usize]) -> Result<Self, Refusal> {
        let arrays = arrays.iter().map(|array| match outer_axes_first(array.shape(), axes)? {
            (order, own) if own == outer => Ok(array.clone().permuted_axes(order)),
            (_, own) => Err(RefusalKind::Mismatch.because(format!(
                "along {axes:?}, one array has {outer:?} sub-tensors and another has {own:?}"
            ))),
        });
        Ok(Self { arrays: arrays.collect::<Result<_, _>>()?, outer: outer.to_vec() })
    }

    fn len(&self) -> usize {
        self.arrays.iter().map(|array| array.len()).sum()
    }

    fn at(&self, index: usize) -> Vec<ArrayViewD<'a, A>> {
        let pick = |array: &ArrayViewD<'a, A>| {
            let axes = self.outer.iter().enumerate().rev();
            axes.fold((array.clone(), index), |(view, index), (axis, len)| {
                (view.index_axis_move(Axis(axis), index % len), index / len)
            })
        };
        self.arrays.iter().map(|array| pick(array).0).collect()
    }
}
