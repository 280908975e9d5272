//! Sums and extremes, each in the narrowest type that loses nothing.

use bytemuck::Pod;
use multiversion::multiversion;
use ndwire_frame::{Complex32, Complex64, bf16, f16};

use super::{Lane, Scalar, Single};

/// Evaluates an expression with a type name bound to the [`Summable`] of a `DType`.
macro_rules! with_summable {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::number::with_lane!(@arms $dtype, $T, $body, i8: I8, i16: I16, i32: I32, i64: I64,
            u8: Bool | U8, u16: U16, u32: U32, u64: U64, f32: F32, f64: F64,
            ndwire_frame::f16: F16, ndwire_frame::bf16: BF16,
            ndwire_frame::Complex32: Complex64, ndwire_frame::Complex64: Complex128)
    };
}
pub(crate) use with_summable;

const NOT_EMPTY: &str = "there is an element";

/// Joins the terms of at least one pair of elements. Several are kept apart, so that it is vector
/// code, and in the same order on any processor.
#[inline]
pub(crate) fn reduce<L: Copy, R: Total>(
    a: &[L],
    b: &[L],
    term: impl Fn(L, L) -> R,
    join: impl Fn(R, R) -> R,
) -> R {
    // More would not fit in the registers.
    if const { size_of::<R>() > size_of::<f64>() } {
        reduce_apart::<_, _, _, _, 16>(a, b, term, join)
    } else {
        reduce_apart::<_, _, _, _, 32>(a, b, term, join)
    }
}

#[multiversion(targets = "simd")]
fn reduce_apart<L: Copy, R: Total, T: Fn(L, L) -> R, J: Fn(R, R) -> R, const WIDTH: usize>(
    a: &[L],
    b: &[L],
    term: T,
    join: J,
) -> R {
    if R::IS_WORD {
        return a.iter().zip(b).map(|(&a, &b)| term(a, b)).reduce(join).expect(NOT_EMPTY);
    }
    let ((a_chunks, a_rest), (b_chunks, b_rest)) = (a.as_chunks::<WIDTH>(), b.as_chunks::<WIDTH>());
    let mut chunks = a_chunks.iter().zip(b_chunks);
    let mut apart = None;
    if let Some((a, b)) = chunks.next() {
        let mut totals: [R; WIDTH] = std::array::from_fn(|at| term(a[at], b[at]));
        for (a, b) in chunks {
            for at in 0..WIDTH {
                totals[at] = join(totals[at], term(a[at], b[at]));
            }
        }
        apart = Some(totals);
    }
    let rest = a_rest.iter().zip(b_rest).map(|(&a, &b)| term(a, b));
    apart.into_iter().flatten().chain(rest).reduce(join).expect(NOT_EMPTY)
}

/// An element type. Its wider types hold the sum of any one stretch of a holder.
pub(crate) trait Summable: Pod {
    type Wide: Wide;
    type Size: Wide + Ordered;
    type Rank: Ordered;
    fn to_wide(self) -> Self::Wide;
    fn size(self) -> Self::Size;
    /// Complex numbers have no order, and their callers refuse them.
    fn rank(self) -> Self::Rank;
    fn square(self) -> f64;
    fn is_zero(self) -> bool;

    fn sum(all: &[Self]) -> Self::Wide {
        reduce(all, all, |it, _| it.to_wide(), Wide::plus)
    }

    fn sum_of_sizes(all: &[Self]) -> Self::Size {
        reduce(all, all, |it, _| it.size(), Wide::plus)
    }
}

/// Vectors have no 128-bit type, so the upper halves are summed apart, and tell what has wrapped.
#[multiversion(targets = "simd")]
fn sum_by_halves<T: Copy, F: Fn(T) -> u64>(all: &[T], term: F) -> i128 {
    let (mut wrapped, mut high) = (0_u64, 0);
    for &element in all {
        wrapped = wrapped.wrapping_add(term(element));
        high += term(element) >> u32::BITS;
    }
    (i128::from(high) << u32::BITS) + i128::from(wrapped.wrapping_sub(high << u32::BITS))
}

/// What [`reduce`] gives.
pub(crate) trait Total: Copy + Into<Scalar> {
    /// Whether it is an integer that vectors hold. The compiler keeps those apart better by itself.
    const IS_WORD: bool;
}

macro_rules! totals {
    ($($($type:ty),+ => $is_word:expr;)*) => {$($(
        impl Total for $type { const IS_WORD: bool = $is_word; }
    )+)*};
}

totals! {
    i32, i64, u64 => true;
    i128, f32, f64, Complex64 => false;
}

pub(crate) trait Wide: Total {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

pub(crate) trait Ordered: Total {
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
}

macro_rules! methods {
    ($trait:ident for $($type:ty),+: $first:ident = $a:path, $second:ident = $b:path) => {$(
        impl $trait for $type {
            #[inline(always)] fn $first(self, other: Self) -> Self { $a(self, other) }
            #[inline(always)] fn $second(self, other: Self) -> Self { $b(self, other) }
        }
    )+};
}

methods!(Wide for f64, Complex64: plus = Lane::plus, times = Lane::times);
methods!(Wide for i32, i64, i128: plus = Self::wrapping_add, times = Self::wrapping_mul);
methods!(Ordered for f32, f64: least = Lane::least, greatest = Lane::greatest);
methods!(Ordered for i32, i64, u64, i128: least = Ord::min, greatest = Ord::max);

macro_rules! summable_reals {
    ($($($type:ty),+ => $to_rank:path, $rank:ty, $wide:ty;)*) => {$($(
        summable_reals!(@one $type, $to_rank, $rank, $wide,);
    )+)*};
    (@one $type:ty, $to_rank:path, $rank:ty, $wide:ty, $($sums:item)*) => {
        impl Summable for $type {
            type Wide = $wide;
            type Size = $wide;
            type Rank = $rank;
            #[inline(always)] fn to_wide(self) -> $wide { self.rank().into() }
            #[inline(always)] fn size(self) -> $wide { self.to_wide().abs() }
            #[inline(always)] fn rank(self) -> $rank { $to_rank(self) }
            #[inline(always)] fn square(self) -> f64 { self.rank() as f64 * self.rank() as f64 }
            #[inline(always)] fn is_zero(self) -> bool { self.rank() == <$rank>::default() }
            $($sums)*
        }
    };
}

summable_reals! {
    i8, u8 => Into::into, i32, i32;
    i16, u16, i32 => Into::into, i32, i64;
    u32 => Into::into, i64, i64;
    f16, bf16, f32 => Single::to_single, f32, f64;
    f64 => Into::into, f64, f64;
}

summable_reals! { @one u64, Into::into, u64, i128,
    fn sum(all: &[Self]) -> i128 { sum_by_halves(all, |it| it) }
    fn sum_of_sizes(all: &[Self]) -> i128 { Summable::sum(all) }
}

summable_reals! { @one i64, Into::into, i64, i128,
    fn sum(all: &[Self]) -> i128 {
        sum_by_halves(all, |it| it.abs_diff(Self::MIN)) + all.len() as i128 * i128::from(Self::MIN)
    }
    fn sum_of_sizes(all: &[Self]) -> i128 { sum_by_halves(all, Self::unsigned_abs) }
}

macro_rules! summable_complexes {
    ($($type:ty => $size:expr;)*) => {$(
        impl Summable for $type {
            type Wide = Complex64;
            type Size = f64;
            type Rank = f64;
            #[inline(always)] fn to_wide(self) -> Complex64 { Complex64::new(self.re.into(), self.im.into()) }
            #[inline(always)] fn size(self) -> f64 { $size(self.to_wide()) }
            #[inline(always)] fn rank(self) -> f64 { self.re.into() }
            #[inline(always)] fn square(self) -> f64 { self.to_wide().norm_sqr() }
            #[inline(always)] fn is_zero(self) -> bool { self == Self::default() }
        }
    )*};
}

summable_complexes! {
    // Its squares cannot overflow an `f64`, so it needs no call that guards against that.
    Complex32 => |it: Complex64| it.norm_sqr().sqrt();
    Complex64 => Complex64::norm;
}
