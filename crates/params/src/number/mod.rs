//! Loops over elements of any type, compiled for each width of vector and chosen at run time.

mod lane;
mod scalar;
mod single;
mod summable;

use std::ops::{BitAnd, Range};

use bytemuck::Pod;
pub(crate) use lane::{Lane, with_lane};
use multiversion::multiversion;
use ndwire_frame::{DType, bf16, f16};
pub(crate) use scalar::Class;
pub use scalar::Scalar;
use single::Single;
pub(crate) use summable::{Ordered, Summable, Wide, reduce, with_summable};

use crate::Values;
use crate::tensor::{cast, cast_mut};

/// Narrow types are converted this many at a time, on the stack.
const CHUNK_LEN: usize = 128;
/// Fewer bytes would not enter the loop of the widest vectors.
const LEAST_WIDE_LEN: usize = 256;

/// The type in which updates of `dtype` are summed, and optimizers keep their state.
pub(crate) fn sum_dtype(dtype: DType) -> DType {
    if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype }
}

/// Whether [`copy`] converts between two types: they are equal, or among `f32` and the half floats.
pub(crate) fn is_convertible(from: DType, to: DType) -> bool {
    sum_dtype(from) == sum_dtype(to)
}

/// The type of the parts of a complex number, and any other type as it is.
pub(crate) fn real_dtype(dtype: DType) -> DType {
    match dtype {
        DType::Complex64 => DType::F32,
        DType::Complex128 => DType::F64,
        real => real,
    }
}

/// Lends `values` as lanes: in place if they are, and otherwise in converted chunks.
#[inline]
pub(crate) fn read<L: Lane>(values: Values<'_>, mut look: impl FnMut(Range<usize>, &[L])) {
    let count = values.count();
    if values.dtype == L::DTYPE {
        return look(0..count, cast(values.bytes));
    }
    let mut lanes = [L::zeroed(); CHUNK_LEN];
    for start in (0..count).step_by(CHUNK_LEN) {
        let chunk = start..count.min(start + CHUNK_LEN);
        L::load(values.slice(chunk.clone()), &mut lanes[..chunk.len()]);
        look(chunk.clone(), &lanes[..chunk.len()]);
    }
}

/// Like [`read`], and stores what `change` leaves.
#[inline]
pub(crate) fn edit<L: Lane>(
    dtype: DType,
    bytes: &mut [u8],
    mut change: impl FnMut(Range<usize>, &mut [L]),
) {
    if dtype == L::DTYPE {
        return change(0..bytes.len() / size_of::<L>(), cast_mut(bytes));
    }
    let mut lanes = [L::zeroed(); CHUNK_LEN];
    for (number, bytes) in bytes.chunks_mut(CHUNK_LEN * dtype.size()).enumerate() {
        let (start, lanes) = (number * CHUNK_LEN, &mut lanes[..bytes.len() / dtype.size()]);
        L::load(Values { dtype, bytes }, lanes);
        change(start..start + lanes.len(), lanes);
        L::store(lanes, dtype, bytes);
    }
}

/// Replaces each element with a function of it.
#[inline]
pub(crate) fn map<L: Lane>(dtype: DType, bytes: &mut [u8], function: impl Fn(L) -> L + Copy) {
    edit(dtype, bytes, |_, lanes| map_slice(lanes, function));
}

/// Replaces each element with a function of it and of its match among `others`.
#[inline]
pub(crate) fn zip<L: Lane>(
    dtype: DType,
    bytes: &mut [u8],
    others: Values<'_>,
    function: impl Fn(L, L) -> L + Copy,
) {
    edit(dtype, bytes, |chunk, lanes| {
        read(others.slice(chunk), |at, others| zip_slices(&mut lanes[at], others, function));
    });
}

#[multiversion(targets = "simd")]
fn map_slice<T: Copy, F: Fn(T) -> T>(elements: &mut [T], function: F) {
    elements.iter_mut().for_each(|element| *element = function(*element));
}

#[inline(always)]
fn zip_slices<T: Copy, U: Copy, F: Fn(T, U) -> T>(elements: &mut [T], others: &[U], function: F) {
    #[inline(always)]
    fn plain<T: Copy, U: Copy, F: Fn(T, U) -> T>(elements: &mut [T], others: &[U], function: F) {
        elements.iter_mut().zip(others).for_each(|(it, &other)| *it = function(*it, other));
    }
    #[multiversion(targets = "simd")]
    fn wide<T: Copy, U: Copy, F: Fn(T, U) -> T>(elements: &mut [T], others: &[U], function: F) {
        plain(elements, others, function);
    }
    match size_of_val(elements) < LEAST_WIDE_LEN {
        true => plain(elements, others, function),
        false => wide(elements, others, function),
    }
}

/// Adds `terms`. Their type is `dtype`, or one is the [`sum_dtype`] of the other.
#[inline(always)]
pub(crate) fn add(dtype: DType, sums: &mut [u8], terms: Values<'_>) {
    #[inline(always)]
    fn native<T: Pod>(sums: &mut [u8], terms: Values<'_>, plus: impl Fn(T, T) -> T) {
        zip_slices(cast_mut(sums), cast(terms.bytes), plus);
    }
    match real_dtype(dtype) {
        DType::F32 if dtype == terms.dtype => native(sums, terms, f32::plus),
        DType::F64 => native(sums, terms, <f64 as Lane>::plus),
        DType::Bool => native(sums, terms, |a: u8, b| u8::from(a | b != 0)),
        DType::I8 | DType::U8 => native(sums, terms, u8::wrapping_add),
        DType::I16 | DType::U16 => native(sums, terms, u16::wrapping_add),
        DType::I32 | DType::U32 => native(sums, terms, u32::wrapping_add),
        DType::I64 | DType::U64 => native(sums, terms, u64::wrapping_add),
        _ => add_halves(dtype, sums, terms),
    }
}

/// One type or both are a half float.
fn add_halves(dtype: DType, sums: &mut [u8], terms: Values<'_>) {
    fn of<S: Single, T: Single>(sums: &mut [u8], terms: Values<'_>) {
        let plus = |sum: S, term: T| S::from_single(sum.to_single() + term.to_single());
        zip_slices(cast_mut(sums), cast(terms.bytes), plus);
    }
    match (dtype, terms.dtype) {
        (DType::F16, DType::F16) => of::<f16, f16>(sums, terms),
        (DType::F16, _) => of::<f16, f32>(sums, terms),
        (_, DType::F16) => of::<f32, f16>(sums, terms),
        (DType::BF16, DType::BF16) => of::<bf16, bf16>(sums, terms),
        (DType::BF16, _) => of::<bf16, f32>(sums, terms),
        _ => of::<f32, bf16>(sums, terms),
    }
}

/// Adds `factor` times `terms`, which are floats or complex.
pub(crate) fn add_scaled(dtype: DType, sums: &mut [u8], terms: Values<'_>, factor: f64) {
    let (dtype, terms) = (real_dtype(dtype), Values { dtype: real_dtype(terms.dtype), ..terms });
    match dtype {
        DType::F64 => zip(dtype, sums, terms, |sum: f64, term| sum + factor * term),
        _ => zip(dtype, sums, terms, |sum: f32, term| sum + factor as f32 * term),
    }
}

/// Copies `values`, whose type [is convertible](is_convertible) to `dtype`.
#[inline]
pub(crate) fn copy(dtype: DType, bytes: &mut [u8], values: Values<'_>) {
    match dtype {
        DType::Bool => zip_slices(bytes, values.bytes, |_, value| u8::from(value != 0)),
        _ if dtype == values.dtype => bytes.copy_from_slice(values.bytes),
        DType::F32 => f32::load(values, cast_mut(bytes)),
        _ => read::<f32>(values, |at, lanes| {
            f32::store(lanes, dtype, &mut bytes[at.start * 2..at.end * 2])
        }),
    }
}

/// Gives each half float whose master no longer rounds to it that value as its master.
pub(crate) fn reconcile_masters(masters: &mut [u8], values: Values<'_>) {
    fn of<H: Single>(masters: &mut [u8], values: Values<'_>) {
        zip_slices(cast_mut(masters), cast(values.bytes), |master: f32, value: H| {
            let (rounded, value) = (H::from_single(master).to_single(), value.to_single());
            if rounded.to_bits() == value.to_bits() { master } else { value }
        });
    }
    match values.dtype {
        DType::F16 => of::<f16>(masters, values),
        _ => of::<bf16>(masters, values),
    }
}

/// The largest finite magnitude among `values`, or 0.
#[multiversion(targets = "simd")]
pub(crate) fn find_largest_finite(values: &[f32]) -> f32 {
    let magnitudes = values.iter().map(|value| value.abs().to_bits());
    let finite = magnitudes.map(|bits| if bits < f32::INFINITY.to_bits() { bits } else { 0 });
    f32::from_bits(finite.fold(0, u32::max))
}

pub(crate) fn fill(dtype: DType, bytes: &mut [u8], value: Scalar) {
    with_lane!(dtype, L => edit(dtype, bytes, |_, lanes| lanes.fill(L::of(value))));
}

/// Sets each element of a float type to a function of its number.
#[inline]
pub(crate) fn generate(dtype: DType, bytes: &mut [u8], value: impl Fn(usize) -> f64) {
    edit(dtype, bytes, |at, lanes| lanes.iter_mut().zip(at).for_each(|(it, at)| *it = value(at)));
}

/// Whether no element is NaN or infinite.
pub(crate) fn is_finite(values: Values<'_>) -> bool {
    match real_dtype(values.dtype) {
        DType::F16 => !any_has_all(cast::<u16>(values.bytes), 0x7C00),
        DType::BF16 => !any_has_all(cast::<u16>(values.bytes), 0x7F80),
        DType::F32 => !any_has_all(cast(values.bytes), f32::INFINITY.to_bits()),
        DType::F64 => !any_has_all(cast(values.bytes), f64::INFINITY.to_bits()),
        _ => true,
    }
}

/// It has no early exit, so that it is vector code.
#[multiversion(targets = "simd")]
fn any_has_all<T>(words: &[T], mask: T) -> bool
where
    T: Copy + Ord + Default + BitAnd<Output = T>,
{
    words.iter().fold(T::default(), |most, &word| most.max(word & mask)) == mask
}

pub(crate) fn largest(numbers: &[u64]) -> Option<u64> {
    #[multiversion(targets = "simd")]
    fn wide(numbers: &[u64]) -> u64 {
        numbers.iter().fold(0, |most, &number| most.max(number))
    }
    (!numbers.is_empty()).then(|| wide(numbers))
}

pub(crate) fn is_zeros(bytes: &[u8]) -> bool {
    bytes.chunks(4096).all(|chunk| chunk.iter().fold(0, |any, byte| any | byte) == 0)
}
