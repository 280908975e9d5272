//! Random models, selections and values.

use std::num::NonZeroU32;
use std::time::Duration;

use fastrand::Rng;
use ndwire_params::frame::DType;
use ndwire_params::frame::ndarray::{ArrayD, ShapeBuilder};
use ndwire_params::function::{Mapping, Operator};
use ndwire_params::{
    Adadelta, Adagrad, Adam, AdamW, Ftrl, Init, ModelSpec, RmsProp, RuleSpec, Sgd, TensorSpec,
    Training, UpdaterSpec,
};

use crate::number::{Number, is_integer};
use crate::oracle::Sheet;
use crate::pick::{Patch, Pick};

/// A tensor of up to this many bytes stays on one node, unless it has blocks.
pub const KEPT_WHOLE_LEN: usize = 64 << 10;
/// A holder cuts its work into pieces of this many elements.
pub const BLOCK_LEN: usize = 1 << 16;

pub fn one_of<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

pub fn one_in(rng: &mut Rng, odds: u32) -> bool {
    rng.u32(..odds) == 0
}

/// Models take the updaters and the rules in turn, so that few of them are enough to meet all.
pub fn model(rng: &mut Rng, turn: u64) -> ModelSpec {
    let mut tensors = Vec::from_iter((0..rng.usize(1..=5)).map(|place| tensor(rng, place)));
    // Every rule takes pushes to this one, and every encoding applies to it.
    let always_pushed = rng.usize(..tensors.len());
    tensors[always_pushed].dtype = DType::F32;
    ModelSpec { tensors, training: Training::new(updater(rng, turn), rule(rng, turn)) }
}

fn updater(rng: &mut Rng, turn: u64) -> UpdaterSpec {
    let count = NonZeroU32::new(rng.u32(1..=3)).unwrap();
    match turn % 7 {
        0 => UpdaterSpec::Async,
        1 => UpdaterSpec::sync(count),
        2 => UpdaterSpec::SoftSync { updates: count.saturating_add(1), scales_by_staleness: false },
        3 => UpdaterSpec::Ssp { workers: count, staleness: rng.u32(0..=2) },
        4 => UpdaterSpec::sync(count.saturating_add(1)),
        5 => UpdaterSpec::SoftSync { updates: count, scales_by_staleness: true },
        _ => UpdaterSpec::Timed { every: Duration::from_millis(2) },
    }
}

fn rule(rng: &mut Rng, turn: u64) -> RuleSpec {
    // With a tiny `eps`, the rounding of a gradient near zero would decide a whole step.
    let (lr, eps, betas, flag) = (0.25, 0.125, [0.8, 0.9], rng.bool());
    let (weight_decay, momentum) = (one_of(rng, &[0.0, 0.05]), one_of(rng, &[0.0, 0.5, 0.8]));
    match turn % 15 {
        1 | 8 => RuleSpec::Mean,
        3 | 11 => RuleSpec::Set,
        2 => RuleSpec::Sgd(Sgd { lr, momentum, nesterov: flag && momentum > 0.0, weight_decay }),
        4 => RuleSpec::Adam(Adam { lr, betas, eps, amsgrad: flag, weight_decay }),
        6 => RuleSpec::AdamW(AdamW { lr, betas, eps, amsgrad: flag, weight_decay: 0.1 }),
        7 => {
            let (lr_decay, initial_accumulator_value) = (0.1, f64::from(flag));
            RuleSpec::Adagrad(Adagrad {
                lr,
                lr_decay,
                initial_accumulator_value,
                eps,
                weight_decay,
            })
        }
        9 => RuleSpec::RmsProp(RmsProp {
            lr,
            alpha: 0.9,
            eps,
            momentum,
            centered: flag,
            weight_decay,
        }),
        12 => RuleSpec::Adadelta(Adadelta { lr, rho: 0.9, eps, weight_decay }),
        13 => RuleSpec::Ftrl(Ftrl { lr, beta: 1.0, l1: momentum, l2: weight_decay }),
        _ => RuleSpec::Add,
    }
}

fn tensor(rng: &mut Rng, place: usize) -> TensorSpec {
    let dtypes =
        [DType::I64, DType::I64, DType::F64, DType::F64, DType::I8, DType::F16, DType::BF16];
    let (name, dtype) = (format!("t{place}"), one_of(rng, &dtypes));
    let spec = if one_in(rng, 5) {
        let row_shape = one_of::<&[usize]>(rng, &[&[], &[3], &[8], &[2, 3], &[700]]);
        TensorSpec::table(&name, dtype, row_shape)
    } else {
        let spec = TensorSpec::new(&name, dtype, &shape(rng, dtype));
        let [rows, columns] = [spec.rows(), spec.columns()].map(|len| rng.usize(len / 6..=len) / 2);
        if one_in(rng, 3) { spec.with_blocks(rows + 1, columns + 1) } else { spec }
    };
    let constant = Init::Constant(rng.i32(-3..=3).into());
    spec.with_init(one_of(rng, &[Init::Zeros, constant]))
}

fn shape(rng: &mut Rng, dtype: DType) -> Vec<usize> {
    let (kept_whole, few) = (KEPT_WHOLE_LEN / dtype.size().max(4), rng.usize(2..40));
    match rng.u32(..20) {
        0 => Vec::new(),
        1 => one_of::<&[usize]>(rng, &[&[0], &[0, 5], &[4, 0], &[2, 0, 3]]).to_vec(),
        2 | 3 => vec![few],
        4..=8 => vec![rng.usize(1..20), few],
        9..=12 => (0..rng.usize(3..=4)).map(|_| rng.usize(1..=6)).collect(),
        13 => vec![kept_whole + rng.usize(0..=2)],
        14 => vec![1, kept_whole + few],
        15 => vec![few, kept_whole / few + 1],
        16 => vec![few, 3, kept_whole / few / 15 + 1, 5],
        17 => vec![rng.usize(1..=2), BLOCK_LEN / 2 + few],
        18 => vec![1, BLOCK_LEN + few],
        _ => vec![few * 7, BLOCK_LEN / few / 6],
    }
}

/// `None` if the tensor has no rows to name.
pub fn row(rng: &mut Rng, sheet: &Sheet) -> Option<u64> {
    if sheet.rows_by_id.is_some() {
        let near = rng.u64(..24);
        return Some(one_of(rng, &[near, (1 << 40) + near, near << 56, u64::MAX - near]));
    }
    sheet.shape.first().filter(|&&rows| rows > 0).map(|&rows| rng.u64(..rows as u64))
}

/// A pick that a push can have.
pub fn address(rng: &mut Rng, sheet: &Sheet) -> Pick {
    match rng.u32(..3) {
        _ if sheet.rows_by_id.is_some() => rows(rng, sheet),
        _ if sheet.shape.is_empty() => Pick::Whole,
        0 => rows(rng, sheet),
        1 => along(rng, &sheet.shape),
        _ => Pick::Whole,
    }
}

/// Any pick but all of a table.
pub fn pick(rng: &mut Rng, sheet: &Sheet) -> Pick {
    let (columns, len) = (sheet.columns() as u64, sheet.cells.len());
    let is_table = sheet.rows_by_id.is_some();
    match rng.u32(..6) {
        0 if is_table || len > 0 => {
            Pick::Elements(list(rng, 12, |rng| [row(rng, sheet).unwrap_or(0), rng.u64(..columns)]))
        }
        1 if !is_table && columns > 0 => {
            Pick::Columns(list(rng, if len > 1000 { 2 } else { 5 }, |rng| rng.u64(..columns)))
        }
        2 if !is_table => {
            let start = rng.usize(..=len);
            Pick::Span { start, len: rng.usize(..=len - start) }
        }
        _ => address(rng, sheet),
    }
}

fn rows(rng: &mut Rng, sheet: &Sheet) -> Pick {
    let most = if sheet.columns() > 5000 { 2 } else { 10 };
    Pick::Rows(list(rng, most, |rng| row(rng, sheet)).into_iter().flatten().collect())
}

/// Up to `most` items, and often one of them again.
fn list<T: Clone>(rng: &mut Rng, most: usize, mut item: impl FnMut(&mut Rng) -> T) -> Vec<T> {
    let len = if one_in(rng, 20) { 0 } else { rng.usize(1..=most) };
    let mut items = Vec::from_iter((0..len).map(|_| item(rng)));
    if len > 0 && one_in(rng, 3) {
        items.push(one_of(rng, &items));
    }
    items
}

fn along(rng: &mut Rng, shape: &[usize]) -> Pick {
    let (rank, mask) = (shape.len(), rng.usize(1..1 << shape.len()));
    let (spanned, walked): (Vec<_>, Vec<_>) =
        (0..rank).partition(|&axis| mask >> axis & 1 == 1 || shape[axis] == 0);
    let index = rng.usize(..walked.iter().map(|&axis| shape[axis]).product::<usize>());
    let spell = |axis| axis as isize - if rng.bool() { rank as isize } else { 0 };
    let mut axes = Vec::from_iter(spanned.into_iter().map(spell));
    rng.shuffle(&mut axes);
    Pick::Along { axes, index }
}

pub fn patch(rng: &mut Rng, tensor: usize, sheet: &Sheet, pick: Pick) -> Patch {
    let values = values(rng, sheet.dtype, sheet.read(&pick).shape());
    Patch { tensor, dtype: sheet.dtype, pick, values }
}

/// Floats have few enough bits that sums are exact, and enough that half floats round them.
/// Some arrays are stored column-major.
pub fn values(rng: &mut Rng, dtype: DType, shape: &[usize]) -> ArrayD<Number> {
    let (is_column_major, wraps) = (one_in(rng, 4), one_in(rng, 8));
    ArrayD::from_shape_simple_fn(shape.set_f(is_column_major), || {
        let number = match is_integer(dtype) {
            true if wraps => Number::Int(rng.i64(..)),
            true => Number::Int(rng.i64(-9..=9)),
            false => Number::Real(f64::from(rng.i32(-4096..=4096)) / 1024.0),
        };
        number.stored_as(dtype)
    })
}

pub fn operator(rng: &mut Rng) -> Operator {
    use Operator::{Add, Div, Max, Min, Mul, Set, Sub};
    one_of(rng, &[Add, Sub, Mul, Div, Min, Max, Set])
}

/// A product with it is exact.
pub fn factor(rng: &mut Rng, dtype: DType) -> Number {
    let fraction = if is_integer(dtype) { 3.0 } else { 0.5 };
    Number::of(dtype, one_of(rng, &[-2.0, -1.0, 2.0, fraction]))
}

pub fn mapping(rng: &mut Rng, dtype: DType) -> Mapping {
    use Mapping::*;
    let (factor, power) = (factor(rng, dtype).scalar(), one_of(rng, &[2.0, 1.5, -1.0]));
    let clip = Clip((-1).into(), 2.into());
    let for_all = [Fill(factor), Scale(factor), Abs, Sign, clip, Round, Floor, Ceil];
    let for_floats = [Sqrt, Exp, Log, Pow(power), SoftThreshold(0.75)];
    if is_integer(dtype) || rng.bool() { one_of(rng, &for_all) } else { one_of(rng, &for_floats) }
}
