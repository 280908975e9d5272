//! Element types.

use std::fmt;
use std::str::FromStr;

use bytemuck::{CheckedBitPattern, NoUninit};

use crate::{ArrayError, Complex32, Complex64, Limits, UnknownDType, bf16, f16, opaque};

/// A Rust type that an array can hold.
pub trait Element:
    NoUninit + CheckedBitPattern + Default + PartialEq + fmt::Debug + Send + Sync + sealed::Sealed
{
    /// The matching run-time type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! dtypes {
    ($($variant:ident = $code:literal, $element:ty, $name:literal, $numpy:literal;)*) => {
        /// The element type of an array.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u8)]
        pub enum DType {
            $(#[doc = concat!("`", $numpy, "` in Python.")] $variant = $code,)*
        }

        impl DType {
            /// Every type.
            pub const ALL: &[DType] = &[$(DType::$variant),*];

            /// The size of one element, in bytes.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => size_of::<$element>(),)* }
            }

            /// The short name, such as `f32`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// The name that NumPy and PyTorch use, such as `float32`.
            pub const fn numpy_name(self) -> &'static str {
                match self { $(Self::$variant => $numpy,)* }
            }

            /// The number that stands for this type on the wire.
            pub const fn code(self) -> u8 {
                self as u8
            }

            /// The type for a number from the wire.
            pub const fn from_code(code: u8) -> Option<Self> {
                match code { $($code => Some(Self::$variant),)* _ => None }
            }
        }

        $(
            impl sealed::Sealed for $element {}
            impl Element for $element { const DTYPE: DType = DType::$variant; }
        )*
    };
}

dtypes! {
    Bool = 1, bool, "bool", "bool";
    I8 = 2, i8, "i8", "int8";
    I16 = 3, i16, "i16", "int16";
    I32 = 4, i32, "i32", "int32";
    I64 = 5, i64, "i64", "int64";
    U8 = 6, u8, "u8", "uint8";
    U16 = 7, u16, "u16", "uint16";
    U32 = 8, u32, "u32", "uint32";
    U64 = 9, u64, "u64", "uint64";
    F16 = 10, f16, "f16", "float16";
    BF16 = 11, bf16, "bf16", "bfloat16";
    F32 = 12, f32, "f32", "float32";
    F64 = 13, f64, "f64", "float64";
    Complex64 = 14, Complex32, "complex64", "complex64";
    Complex128 = 15, Complex64, "complex128", "complex128";
    F8E4M3 = 16, opaque::F8E4M3, "f8e4m3", "float8_e4m3fn";
    F8E5M2 = 17, opaque::F8E5M2, "f8e5m2", "float8_e5m2";
    F8E8M0 = 18, opaque::F8E8M0, "f8e8m0", "float8_e8m0fnu";
    F8E4M3Fnuz = 19, opaque::F8E4M3Fnuz, "f8e4m3fnuz", "float8_e4m3fnuz";
    F8E5M2Fnuz = 20, opaque::F8E5M2Fnuz, "f8e5m2fnuz", "float8_e5m2fnuz";
    F4E2M1x2 = 21, opaque::F4E2M1x2, "f4e2m1x2", "float4_e2m1fn_x2";
    F6E2M3Packed = 22, opaque::F6E2M3Packed, "f6e2m3packed", "float6_e2m3fn_packed";
    F6E3M2Packed = 23, opaque::F6E3M2Packed, "f6e3m2packed", "float6_e3m2fn_packed";
}

/// Evaluates an expression with a type name bound to the [`Element`] of a [`DType`].
///
/// ```
/// use ndwire_frame::{DType, with_element};
/// assert_eq!(with_element!(DType::F64, T => size_of::<T>()), 8);
/// ```
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_element!(@arms $dtype, $T, $body,
            Bool bool, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64,
            F16 $crate::f16, BF16 $crate::bf16, F32 f32, F64 f64,
            Complex64 $crate::Complex32, Complex128 $crate::Complex64,
            F8E4M3 $crate::opaque::F8E4M3, F8E5M2 $crate::opaque::F8E5M2,
            F8E8M0 $crate::opaque::F8E8M0, F8E4M3Fnuz $crate::opaque::F8E4M3Fnuz,
            F8E5M2Fnuz $crate::opaque::F8E5M2Fnuz, F4E2M1x2 $crate::opaque::F4E2M1x2,
            F6E2M3Packed $crate::opaque::F6E2M3Packed, F6E3M2Packed $crate::opaque::F6E3M2Packed)
    };
    (@arms $dtype:expr, $T:ident, $body:expr, $($variant:ident $element:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $element;
                $body
            })*
        }
    };
}

impl DType {
    /// Whether it is one of the [`opaque`] types, which have no arithmetic.
    pub const fn is_opaque(self) -> bool {
        self.code() >= Self::F8E4M3.code()
    }

    /// The number of bytes in a packed array of this type and shape.
    pub fn byte_len(self, shape: &[usize]) -> Result<usize, ArrayError> {
        Limits::DEFAULT.byte_len(self, shape)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = UnknownDType;

    /// Takes the short name or NumPy's.
    fn from_str(name: &str) -> Result<Self, UnknownDType> {
        let named = |dtype: &&DType| dtype.name() == name || dtype.numpy_name() == name;
        Self::ALL.iter().find(named).copied().ok_or_else(|| UnknownDType(name.to_owned()))
    }
}
