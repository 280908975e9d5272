//! One element of any of the types under test, and arrays of them as the client takes them.

use ndwire_params::Scalar;
use ndwire_params::frame::ndarray::ArrayD;
use ndwire_params::frame::{Array, DType, Element, Source, bf16, f16};
use ndwire_params::function::Operator;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Int(i64),
    Real(f64),
}

pub fn is_integer(dtype: DType) -> bool {
    matches!(dtype, DType::I8 | DType::I64)
}

impl Number {
    pub fn of(dtype: DType, value: f64) -> Self {
        Self::Real(value).stored_as(dtype)
    }

    pub fn real(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::Real(value) => value,
        }
    }

    pub fn int(self) -> i64 {
        match self {
            Self::Int(value) => value,
            Self::Real(value) => value as i64,
        }
    }

    /// Wrapped or rounded. Half floats are computed in `f32`, and so rounded twice.
    pub fn stored_as(self, dtype: DType) -> Self {
        match dtype {
            DType::I64 => Self::Int(self.int()),
            DType::I8 => Self::Int((self.int() as i8).into()),
            DType::F64 => Self::Real(self.real()),
            DType::F32 => Self::Real((self.real() as f32).into()),
            DType::F16 => Self::Real(f16::from_f32(self.real() as f32).into()),
            DType::BF16 => Self::Real(bf16::from_f32(self.real() as f32).into()),
            _ => unreachable!("{dtype} is not drawn"),
        }
    }

    pub fn combined(self, operator: Operator, other: Self) -> Self {
        match (self, other) {
            (Self::Int(a), Self::Int(b)) => Self::Int(match operator {
                Operator::Add => a.wrapping_add(b),
                Operator::Sub => a.wrapping_sub(b),
                Operator::Mul => a.wrapping_mul(b),
                Operator::Div if b == 0 => 0,
                Operator::Div => a.wrapping_div(b),
                Operator::Min => a.min(b),
                Operator::Max => a.max(b),
                Operator::Set => b,
                _ => unimplemented!("a new variant needs an oracle"),
            }),
            (Self::Real(a), Self::Real(b)) => Self::Real(match operator {
                Operator::Add => a + b,
                Operator::Sub => a - b,
                Operator::Mul => a * b,
                Operator::Div => a / b,
                Operator::Min => a.min(b),
                Operator::Max => a.max(b),
                Operator::Set => b,
                _ => unimplemented!("a new variant needs an oracle"),
            }),
            _ => unreachable!("{self:?} and {other:?} are of one tensor"),
        }
    }

    pub fn scalar(self) -> Scalar {
        match self {
            Self::Int(value) => value.into(),
            Self::Real(value) => value.into(),
        }
    }
}

/// The numbers as `dtype`, in the same storage order.
pub fn source(dtype: DType, numbers: &ArrayD<Number>) -> Box<dyn Source> {
    match dtype {
        DType::I64 => Box::new(numbers.mapv(Number::int)),
        DType::I8 => Box::new(numbers.mapv(|it| it.int() as i8)),
        DType::F64 => Box::new(numbers.mapv(Number::real)),
        DType::F32 => Box::new(numbers.mapv(|it| it.real() as f32)),
        DType::F16 => Box::new(numbers.mapv(|it| f16::from_f64(it.real()))),
        DType::BF16 => Box::new(numbers.mapv(|it| bf16::from_f64(it.real()))),
        _ => unreachable!("{dtype} is not drawn"),
    }
}

/// In row-major order.
pub fn numbers(array: &Array<'_>) -> Vec<Number> {
    fn each<T: Element + Copy>(array: &Array<'_>, convert: impl Fn(T) -> Number) -> Vec<Number> {
        array.as_slice::<T>().unwrap().iter().copied().map(convert).collect()
    }
    match array.dtype() {
        DType::I64 => each(array, Number::Int),
        DType::I8 => each(array, |it: i8| Number::Int(it.into())),
        DType::F64 => each(array, Number::Real),
        DType::F32 => each(array, |it: f32| Number::Real(it.into())),
        DType::F16 => each(array, |it: f16| Number::Real(it.into())),
        DType::BF16 => each(array, |it: bf16| Number::Real(it.into())),
        other => panic!("no tensor is {other}"),
    }
}
