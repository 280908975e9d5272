//! One number of any element type.

use std::fmt;
use std::str::FromStr;

use ndwire_frame::{Complex64, DType, bf16, f16};
use serde::{Deserialize, Serialize};

/// The kinds of element type that differ in their arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// With `bool`.
    Integer,
    Float,
    Complex,
    /// It has none.
    Opaque,
}

impl Class {
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::F16 | DType::BF16 | DType::F32 | DType::F64 => Self::Float,
            DType::Complex64 | DType::Complex128 => Self::Complex,
            _ if dtype.is_opaque() => Self::Opaque,
            _ => Self::Integer,
        }
    }

    /// Whether its values can be multiplied by a fraction.
    pub fn is_scalable(self) -> bool {
        matches!(self, Self::Float | Self::Complex)
    }
}

/// An argument or a result of a function. Integers are exact.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Scalar {
    /// An integer, or a `bool` as 0 or 1.
    Int(i128),
    /// A real number.
    Float(f64),
    /// The real and the imaginary part.
    Complex(f64, f64),
}

impl Scalar {
    /// The nearest `f64`, of the real part if it is complex.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::Float(value) | Self::Complex(value, _) => value,
        }
    }

    pub(crate) fn to_int(self) -> i128 {
        if let Self::Int(value) = self { value } else { self.to_f64() as i128 }
    }

    pub(crate) fn to_complex(self) -> Complex64 {
        Complex64::new(self.to_f64(), if let Self::Complex(_, im) = self { im } else { 0.0 })
    }

    /// The sum of two of one kind.
    pub(crate) fn plus(self, other: Self) -> Self {
        match self {
            Self::Int(value) => Self::Int(value.wrapping_add(other.to_int())),
            Self::Float(value) => Self::Float(value + other.to_f64()),
            Self::Complex(..) => (self.to_complex() + other.to_complex()).into(),
        }
    }

    /// Refuses a value that `dtype` cannot hold. Floats may be rounded.
    pub(crate) fn check(self, dtype: DType) -> Result<(), String> {
        let (Complex64 { re, im }, bits) = (self.to_complex(), dtype.size() * 8);
        let below = |largest: f64| [re, im].iter().all(|it| !it.is_finite() || it.abs() <= largest);
        let within =
            |range: std::ops::Range<i128>| re.fract() == 0.0 && range.contains(&self.to_int());
        let fits = match dtype {
            DType::Complex64 => below(f32::MAX.into()),
            DType::Complex128 => true,
            _ if im != 0.0 => false,
            DType::F16 => below(f16::MAX.into()),
            DType::BF16 => below(bf16::MAX.into()),
            DType::F32 => below(f32::MAX.into()),
            DType::F64 => true,
            DType::Bool => within(0..2),
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => within(0..1 << bits),
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => {
                within(-1 << (bits - 1)..1 << (bits - 1))
            }
            _ => return Err(format!("{dtype} has no arithmetic, and can only be read and set")),
        };
        if fits { Ok(()) } else { Err(format!("{dtype} cannot hold {self}")) }
    }
}

macro_rules! conversions {
    ($variant:ident: $($type:ty),*) => {$(
        impl From<$type> for Scalar {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

conversions!(Int: bool, i32, i64, u64, i128);
conversions!(Float: f32, f64);

impl From<Complex64> for Scalar {
    fn from(value: Complex64) -> Self {
        Self::Complex(value.re, value.im)
    }
}

impl fmt::Display for Scalar {
    /// As Python reads it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(value) => value.fmt(f),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Complex(re, im) => {
                write!(f, "{re:?}{}{:?}j", if im.is_sign_negative() { '-' } else { '+' }, im.abs())
            }
        }
    }
}

/// It is serialized as text, because JSON has no numbers for some of its values.
impl From<Scalar> for String {
    fn from(value: Scalar) -> Self {
        value.to_string()
    }
}

impl TryFrom<String> for Scalar {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl FromStr for Scalar {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let real = text.parse().map(Self::Int).or_else(|_| text.parse().map(Self::Float));
        // `Complex64` adds its parts up, and so loses the sign of a zero.
        let parts = |at| {
            Some(Self::Complex(
                text[..at].parse().ok()?,
                text[at..].strip_suffix('j')?.parse().ok()?,
            ))
        };
        let exact = || text.rmatch_indices(['+', '-']).take(2).find_map(|(at, _)| parts(at));
        let number =
            real.or_else(|_| exact().map_or_else(|| text.parse::<Complex64>().map(Self::from), Ok));
        number.map_err(|_| format!("{text:?} is not a number"))
    }
}
