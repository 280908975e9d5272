//! The parallel executor.

use std::collections::HashSet;
use std::sync::Mutex;
use std::thread;

use ndwire_params::frame::ndarray::{ArrayD, Axis, IxDyn, array};
use ndwire_params::{Executor, RefusalKind};

fn counting(shape: &[usize]) -> ArrayD<i64> {
    ArrayD::from_shape_vec(shape, (1..=shape.iter().product::<usize>() as i64).collect()).unwrap()
}

fn both() -> [Executor; 2] {
    [Executor::off(), Executor::new(3)]
}

#[test]
fn sub_tensors_are_numbered_with_the_last_axis_fastest_whatever_the_storage() {
    let rows = counting(&[3, 2, 2]);
    let columns = rows.t().as_standard_layout().into_owned().reversed_axes();
    for (executor, mut array) in both().into_iter().zip([rows, columns]) {
        let seen = Mutex::new(vec![Vec::new(); 6]);
        let note = |index: usize, values| seen.lock().unwrap()[index] = values;
        executor
            .for_each_along(array.view_mut(), &[-2], |at, it| {
                note(at, it.iter().copied().collect())
            })
            .unwrap();
        assert_eq!(seen.into_inner().unwrap(), [[1, 3], [2, 4], [5, 7], [6, 8], [9, 11], [10, 12]]);
    }
}

#[test]
fn large_work_gives_the_same_on_and_off() {
    let start = counting(&[7, 301, 523]);
    for executor in both() {
        for axis in 0..3 {
            let sums =
                executor.reduce_along(start.view(), &[axis as isize], |it| it.sum()).unwrap();
            assert_eq!(sums, start.sum_axis(Axis(axis)));
        }
        let sums = executor.reduce_along(start.view(), &[2, 0], |it| it.sum()).unwrap();
        assert_eq!(sums, start.sum_axis(Axis(2)).sum_axis(Axis(0)));

        let mut array = start.clone();
        executor
            .for_each_along(array.view_mut(), &[1], |index, mut it| it.fill(index as i64))
            .unwrap();
        assert_eq!(
            array,
            ArrayD::from_shape_fn(start.raw_dim(), |at| (at[0] * 523 + at[2]) as i64)
        );
        executor.for_each_slice(array.view_mut(), |index, mut it| it.fill(index as i64)).unwrap();
        assert_eq!(array, ArrayD::from_shape_fn(start.raw_dim(), |at| at[0] as i64));

        let others = [start.view(), array.view()];
        let mut difference = ArrayD::zeros(start.raw_dim());
        executor
            .zip_along(difference.view_mut(), &others, &[0, 2], |_, mut it, others| {
                it.assign(&(&others[0] - &others[1]))
            })
            .unwrap();
        assert_eq!(difference, &start - &array);
        let dots = executor.reduce_zipped(&others, &[2], |it| (&it[0] * &it[1]).sum()).unwrap();
        assert_eq!(dots, (&start * &array).sum_axis(Axis(2)));
    }
}

#[test]
fn only_large_work_leaves_the_calling_thread_and_only_when_it_is_on() {
    let stays = |executor: &Executor, rows| {
        let array = ArrayD::<u8>::zeros(IxDyn(&[rows, 1000]));
        let threads =
            executor.reduce_along(array.view(), &[1], |_| thread::current().id()).unwrap();
        HashSet::from_iter(threads) == HashSet::from([thread::current().id()])
    };
    let [off, on] = both();
    assert_eq!([stays(&off, 4000), stays(&on, 40), stays(&on, 4000)], [true, true, false]);
    let here = |executor: Executor| {
        executor.spawn(|| thread::current().id()).wait() == thread::current().id()
    };
    assert_eq!(both().map(here), [true, false]);
}

#[test]
fn a_task_may_wait_for_another_and_its_panic_reaches_the_waiter() {
    let executor = Executor::new(1);
    let inner = executor.clone();
    assert_eq!(executor.spawn(move || inner.spawn(|| 1).wait() + 1).wait(), 2);
    let task = executor.spawn(|| panic!("on purpose"));
    assert!(thread::spawn(|| task.wait()).join().is_err());
    assert_eq!(executor.spawn(|| 3).wait(), 3);
}

#[test]
fn axes_and_arrays_that_do_not_fit_are_refused_and_empty_ones_are_not() {
    let (executor, matrix) = (Executor::default(), counting(&[2, 3]));
    for axes in [&[][..], &[2], &[-3]] {
        let refusal = executor.reduce_along(matrix.view(), axes, |it| it.sum()).unwrap_err();
        assert_eq!(refusal.kind, RefusalKind::Mismatch);
    }
    let refusal = executor.reduce_zipped(&[matrix.view(), matrix.t()], &[1], |_| ()).unwrap_err();
    assert!(refusal.message.contains("[2] sub-tensors and another has [3]"), "{refusal}");
    let empty = counting(&[2, 0]);
    assert_eq!(
        executor.reduce_along(empty.view(), &[1], |it| it.len()).unwrap(),
        array![0, 0].into_dyn()
    );
    assert!(executor.reduce_along(empty.view(), &[0], |it| it.len()).unwrap().is_empty());
}
