//! Holders, regions, the rule and the updaters, without a network.

use std::num::NonZeroU32;

use ndwire_params::frame::ndarray::{ArrayD, ArrayViewMutD, Axis, IxDyn, array};
use ndwire_params::frame::{Address, Axes, Complex32, Complex64, DType, Element, Part, bf16, f16};
use ndwire_params::{
    AsyncUpdater, Executor, Holder, Parameters, RuleSpec, Scalar, Selection, SyncUpdater, Tensor,
    TensorSpec, Update, Updater, Values, WorkerId,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn holding<T: Element>(values: &ArrayD<T>) -> Parameters {
    let mut holder = Holder::new(TensorSpec::new("", T::DTYPE, values.shape())).unwrap();
    let whole = holder.region(Selection::Whole).unwrap();
    holder.set(&whole, Values::of(values.as_slice().unwrap()));
    Parameters::new(vec![holder], RuleSpec::Add.build().unwrap(), Executor::default()).unwrap()
}

fn read<T: Element>(holders: &[Holder], address: Address<'_>) -> Vec<T> {
    holders[0].get(address.into()).unwrap().as_slice().unwrap().to_vec()
}

/// Does what a node does with a push, but for the reset.
fn push(updater: &mut dyn Updater, worker: u64, part: Part<'_>) {
    let (tensor, worker) = (Tensor::of(part.source), Some(WorkerId(worker)));
    let change = updater.parameters().change(0, part.address.into(), tensor.values()).unwrap();
    updater.admit(worker).unwrap();
    updater.update(&Update::new(worker, &[change]));
    if updater.should_replicate() {
        updater.close_pass();
    }
}

fn sync(parameters: Parameters, workers: u32) -> SyncUpdater {
    SyncUpdater::new(parameters, NonZeroU32::new(workers).unwrap(), None)
}

fn along(axes: &[isize], index: u64) -> Address<'static> {
    Address::Along { axes: Axes::new(axes).unwrap(), index }
}

#[test]
fn sub_tensors_span_their_axes_and_the_index_walks_the_others() {
    let cube = holding(&ArrayD::from_shape_fn(IxDyn(&[2, 3, 4]), |at| {
        (100 * at[0] + 10 * at[1] + at[2]) as i32
    }));
    for axes in [[0, 1], [1, 0], [-3, -2]] {
        assert_eq!(read::<i32>(cube.holders(), along(&axes, 1)), [1, 11, 21, 101, 111, 121]);
    }
    assert_eq!(
        read::<i32>(cube.holders(), along(&[0, 2], 1)),
        [10, 11, 12, 13, 110, 111, 112, 113]
    );
    let counted = holding(&ArrayD::from_shape_vec(IxDyn(&[3, 2, 2]), (1..=12).collect()).unwrap());
    let columns =
        Vec::from_iter((0..6).map(|index| read::<i32>(counted.holders(), along(&[1], index))));
    assert_eq!(columns, [[1, 3], [2, 4], [5, 7], [6, 8], [9, 11], [10, 12]]);
    let refusal =
        |address: Address<'_>| counted.holders()[0].get(address.into()).unwrap_err().message;
    assert!(refusal(along(&[1], 6)).contains("index 6 is beyond its 6"));
    assert!(refusal(along(&[3], 0)).contains("axis 3"));
}

#[test]
fn sync_is_ready_after_the_last_worker_and_keeps_its_values_on_reset() {
    let mut updater = sync(holding(&ArrayD::<f32>::zeros(IxDyn(&[2, 2]))), 3);
    let ones = ArrayD::<f32>::ones(IxDyn(&[2, 2]));
    for worker in [7, 7, 8] {
        push(&mut updater, worker, Part::new("", &ones));
        assert!(!updater.is_ready() && !updater.should_replicate());
        assert_eq!(read::<f32>(updater.holders(), Address::Whole), [0.0; 4]);
    }
    let status: serde_json::Value = serde_json::from_str(&updater.to_json()).unwrap();
    assert_eq!((&status["workers"], &status["accumulated_updates"]), (&3.into(), &2.into()));
    push(&mut updater, 9, Part::new("", &ones));
    assert!(updater.is_ready() && updater.should_replicate() && !updater.is_async());
    updater.reset();
    assert_eq!((updater.update_count(), updater.required_updates()), (0, 3));
    assert_eq!(read::<f32>(updater.holders(), Address::Whole), [3.0; 4]);
}

#[test]
fn an_update_along_an_axis_changes_only_that_sub_tensor() {
    let mut updater = AsyncUpdater::new(holding(&ArrayD::<f32>::zeros(IxDyn(&[2, 2]))));
    push(&mut updater, 0, Part::new("", &array![1.0f32, 1.0]).at(along(&[0], 0)));
    assert!(updater.should_replicate() && updater.is_async());
    assert_eq!(read::<f32>(updater.holders(), Address::Whole), [1.0, 0.0, 1.0, 0.0]);
}

fn sums<T: Element>(start: T, term: T, workers: u32, expected: T) {
    // More than a block, and no multiple of any vector.
    let [start, term] = [start, term].map(|value| ArrayD::from_elem(IxDyn(&[300_001]), value));
    let mut updater = sync(holding(&start), workers);
    (0..workers).for_each(|worker| push(&mut updater, worker.into(), Part::new("", &term)));
    assert!(
        read::<T>(updater.holders(), Address::Whole).iter().all(|sum| *sum == expected),
        "{}",
        T::DTYPE
    );
}

#[test]
fn every_type_is_added() {
    sums(false, true, 2, true);
    sums(127i8, 1, 2, -127);
    sums(-5i16, 300, 2, 595);
    sums(-5i32, 1 << 20, 2, (1 << 21) - 5);
    sums(-5i64, 1 << 40, 2, (1 << 41) - 5);
    sums(255u8, 1, 2, 1);
    sums(255u16, 1, 2, 257);
    sums(65_535u32, 1, 2, 65_537);
    sums(u64::MAX, 1, 2, 1);
    sums(0.5f32, 0.25, 3, 1.25);
    sums(0.5f64, 0.25, 3, 1.25);
    sums(Complex32::new(1.0, 2.0), Complex32::new(0.5, -1.0), 2, Complex32::new(2.0, 0.0));
    sums(Complex64::new(1.0, 2.0), Complex64::new(0.5, -1.0), 2, Complex64::new(2.0, 0.0));
}

#[test]
fn half_floats_are_summed_in_f32() {
    // Added one by one, each term would be rounded away.
    sums(f16::from_f32(2048.0), f16::from_f32(0.5), 8, f16::from_f32(2052.0));
    sums(bf16::from_f32(256.0), bf16::from_f32(0.5), 8, bf16::from_f32(260.0));
    let mut updater = AsyncUpdater::new(holding(&array![f16::ONE].into_dyn()));
    push(&mut updater, 0, Part::new("", &array![f16::ONE]));
    assert_eq!(read::<f16>(updater.holders(), Address::Whole), [f16::from_f32(2.0)]);
}

#[test]
fn a_snapshot_keeps_its_values() {
    let mut updater = AsyncUpdater::new(holding(&ArrayD::<u8>::zeros(IxDyn(&[3, 400_000]))));
    let snapshot = updater.holders().to_vec();
    push(
        &mut updater,
        0,
        Part::new("", &ArrayD::<u8>::ones(IxDyn(&[1, 400_000]))).at(Address::Rows(&[1])),
    );
    let total = |holders: &[Holder]| {
        read::<u8>(holders, Address::Whole).into_iter().map(usize::from).sum::<usize>()
    };
    assert_eq!((total(&snapshot), total(updater.holders())), (0, 400_000));
    assert_eq!(snapshot[0].spec().dtype, DType::U8);
}

/// The sub-tensor that spans the axes in `mask`, by `ndarray` alone.
fn sub_tensor(
    mut view: ArrayViewMutD<'_, i64>,
    mask: u8,
    mut index: usize,
) -> ArrayViewMutD<'_, i64> {
    for axis in (0..view.ndim()).rev().filter(|axis| mask >> axis & 1 == 0) {
        let len = view.len_of(Axis(axis));
        view = view.index_axis_move(Axis(axis), index % len);
        index /= len;
    }
    view
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn both_updaters_agree_with_ndarray(
        shape in prop::collection::vec(prop_oneof![4 => 1usize..5, 1 => 15usize..22], 1..5),
        pushes in prop::collection::vec((0u8..16, prop::collection::vec(0usize..10_000, 0..4)), 1..6),
    ) {
        let mut expected = ArrayD::<i64>::zeros(IxDyn(&shape));
        let mut updaters: [Box<dyn Updater>; 2] = [
            Box::new(AsyncUpdater::new(holding(&expected))),
            Box::new(sync(holding(&expected), pushes.len() as u32)),
        ];
        let mut counter = 0;
        let mut fresh = |shape: &[usize]| ArrayD::from_shape_simple_fn(shape, || { counter += 1; counter });
        for (worker, (mask, picks)) in pushes.into_iter().enumerate() {
            let axes = Vec::from_iter((0..shape.len() as isize).filter(|axis| mask >> axis & 1 == 1));
            let rows = Vec::from_iter(picks.iter().map(|pick| (pick % shape[0]) as u64));
            let (values, address) = if axes.is_empty() {
                let values = fresh(&[&[rows.len()], &shape[1..]].concat());
                for (&row, values) in rows.iter().zip(values.outer_iter()) {
                    expected.index_axis_mut(Axis(0), row as usize).zip_mut_with(&values, |sum, term| *sum += term);
                }
                (values, Address::Rows(&rows))
            } else {
                let count = expected.len() / sub_tensor(expected.view_mut(), mask, 0).len();
                let index = picks.first().unwrap_or(&0) % count;
                let mut target = sub_tensor(expected.view_mut(), mask, index);
                let values = fresh(target.shape());
                target += &values;
                (values, along(&axes, index as u64))
            };
            updaters.iter_mut().for_each(|updater| push(&mut **updater, worker as u64, Part::new("", &values).at(address)));
        }
        for updater in updaters {
            prop_assert!(read::<i64>(updater.holders(), Address::Whole) == expected.as_slice().unwrap());
        }
    }
}

#[test]
fn a_scalar_reads_back_from_its_own_text() {
    for text in ["-0.0+0.0j", "1e-7-0.0j", "inf-1e-300j", "NaN+NaNj", "-0.0", "-inf", "-5"] {
        assert_eq!(text.parse::<Scalar>().unwrap().to_string(), text);
    }
}
