//! The five types that all arithmetic is done in.

use bytemuck::Pod;
use multiversion::multiversion;
use ndwire_frame::{Complex32, Complex64, DType, Element, bf16, f16};

use super::{Scalar, Single};
use crate::Values;
use crate::tensor::{cast, cast_mut};

/// Evaluates an expression with a type name bound to the [`Lane`] of a `DType`.
macro_rules! with_lane {
    ($dtype:expr, $L:ident => $body:expr) => {
        with_lane!(@arms $dtype, $L, $body, f32: F16 | BF16 | F32, f64: F64, u64: U64,
            i64: Bool | I8 | I16 | I32 | I64 | U8 | U16 | U32,
            ndwire_frame::Complex64: Complex64 | Complex128)
    };
    (@arms $dtype:expr, $L:ident, $body:expr, $($lane:ty: $($variant:ident)|+),*) => {
        match $dtype {
            $($(ndwire_frame::DType::$variant)|+ => {
                type $L = $lane;
                $body
            })*
            opaque => unreachable!("arithmetic on {opaque} is refused before it is applied"),
        }
    };
}
pub(crate) use with_lane;

/// The arithmetic of a family of element types. Integers wrap, and NaN spreads, as in NumPy.
pub(crate) trait Lane: Element + Pod {
    /// Converts from any type of the family, and back.
    fn load(values: Values<'_>, lanes: &mut [Self]);
    fn store(lanes: &[Self], dtype: DType, bytes: &mut [u8]);
    fn of(scalar: Scalar) -> Self;

    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// Integers round towards zero, and give 0 for a divisor of 0.
    fn over(self, other: Self) -> Self;
    /// Complex numbers have no order, and their callers refuse them.
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    fn magnitude(self) -> Self;
    fn sign(self) -> Self;
}

#[multiversion(targets = "simd")]
fn convert<A: Copy, B, F: Fn(A) -> B>(from: &[A], to: &mut [B], convert: F) {
    to.iter_mut().zip(from).for_each(|(to, &from)| *to = convert(from));
}

macro_rules! float_lanes {
    ($($lane:ty { $($narrow:ident: $load:expr, $store:expr;)* })*) => {$(
        impl Lane for $lane {
            fn load(values: Values<'_>, lanes: &mut [Self]) {
                match values.dtype {
                    $(DType::$narrow => convert(cast(values.bytes), lanes, $load),)*
                    _ => lanes.copy_from_slice(cast(values.bytes)),
                }
            }

            fn store(lanes: &[Self], dtype: DType, bytes: &mut [u8]) {
                match dtype {
                    $(DType::$narrow => convert(lanes, cast_mut(bytes), $store),)*
                    _ => cast_mut(bytes).copy_from_slice(lanes),
                }
            }

            fn of(scalar: Scalar) -> Self { scalar.to_f64() as Self }
            #[inline(always)] fn plus(self, other: Self) -> Self { self + other }
            #[inline(always)] fn minus(self, other: Self) -> Self { self - other }
            #[inline(always)] fn times(self, other: Self) -> Self { self * other }
            #[inline(always)] fn over(self, other: Self) -> Self { self / other }
            #[inline(always)] fn least(self, other: Self) -> Self { if self < other || self.is_nan() { self } else { other } }
            #[inline(always)] fn greatest(self, other: Self) -> Self { if self > other || self.is_nan() { self } else { other } }
            #[inline(always)] fn magnitude(self) -> Self { self.abs() }
            #[inline(always)] fn sign(self) -> Self { if self == 0.0 { 0.0 } else { self.signum() } }
        }
    )*};
}

float_lanes! {
    f32 {
        F16: f16::to_single, f16::from_single;
        BF16: bf16::to_single, bf16::from_single;
    }
    f64 {
        F32: |it: f32| it.into(), |it| it as f32;
        F16: f16::to_f64, f16::from_f64;
        BF16: bf16::to_f64, bf16::from_f64;
    }
}

macro_rules! integer_lanes {
    ($($lane:ty, $magnitude:expr, { $($narrow:ident: $type:ty),* })*) => {$(
        impl Lane for $lane {
            fn load(values: Values<'_>, lanes: &mut [Self]) {
                match values.dtype {
                    DType::Bool => convert(values.bytes, lanes, |it| (it != 0).into()),
                    $(DType::$narrow => convert::<$type, _, _>(cast(values.bytes), lanes, Self::from),)*
                    _ => lanes.copy_from_slice(cast(values.bytes)),
                }
            }

            fn store(lanes: &[Self], dtype: DType, bytes: &mut [u8]) {
                match dtype {
                    DType::Bool => convert(lanes, bytes, |it| (it != 0).into()),
                    $(DType::$narrow => convert(lanes, cast_mut(bytes), |it| it as $type),)*
                    _ => cast_mut(bytes).copy_from_slice(lanes),
                }
            }

            fn of(scalar: Scalar) -> Self { scalar.to_int() as Self }
            #[inline(always)] fn plus(self, other: Self) -> Self { self.wrapping_add(other) }
            #[inline(always)] fn minus(self, other: Self) -> Self { self.wrapping_sub(other) }
            #[inline(always)] fn times(self, other: Self) -> Self { self.wrapping_mul(other) }
            #[inline(always)] fn over(self, other: Self) -> Self { if other == 0 { 0 } else { self.wrapping_div(other) } }
            #[inline(always)] fn least(self, other: Self) -> Self { self.min(other) }
            #[inline(always)] fn greatest(self, other: Self) -> Self { self.max(other) }
            #[inline(always)] fn magnitude(self) -> Self { $magnitude(self) }
            #[inline(always)] fn sign(self) -> Self { self.cmp(&0) as Self }
        }
    )*};
}

integer_lanes! {
    i64, i64::wrapping_abs, { I8: i8, I16: i16, I32: i32, U8: u8, U16: u16, U32: u32 }
    u64, std::convert::identity, {}
}

impl Lane for Complex64 {
    fn load(values: Values<'_>, lanes: &mut [Self]) {
        let widen = |it: Complex32| Self::new(it.re.into(), it.im.into());
        match values.dtype {
            DType::Complex64 => convert(cast(values.bytes), lanes, widen),
            _ => lanes.copy_from_slice(cast(values.bytes)),
        }
    }

    fn store(lanes: &[Self], dtype: DType, bytes: &mut [u8]) {
        let narrow = |it: Self| Complex32::new(it.re as f32, it.im as f32);
        match dtype {
            DType::Complex64 => convert(lanes, cast_mut(bytes), narrow),
            _ => cast_mut(bytes).copy_from_slice(lanes),
        }
    }

    fn of(scalar: Scalar) -> Self {
        scalar.to_complex()
    }

    #[inline(always)]
    fn plus(self, other: Self) -> Self {
        self + other
    }

    #[inline(always)]
    fn minus(self, other: Self) -> Self {
        self - other
    }

    #[inline(always)]
    fn times(self, other: Self) -> Self {
        self * other
    }

    fn over(self, other: Self) -> Self {
        self.fdiv(other)
    }

    fn least(self, other: Self) -> Self {
        self.re.least(other.re).into()
    }

    fn greatest(self, other: Self) -> Self {
        self.re.greatest(other.re).into()
    }

    fn magnitude(self) -> Self {
        self.norm().into()
    }

    fn sign(self) -> Self {
        if self.norm() == 0.0 { self } else { self / self.norm() }
    }
}
