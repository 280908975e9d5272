//! Updates that need no data for each element.

use ndwire_frame::{DType, Source};
use num_traits::Float;
use serde::{Deserialize, Serialize};

use super::{Call, Function, Partition, Split};
use crate::number::{self, Class, Lane, with_lane};
use crate::{Init, Refusal, RefusalKind, Scalar, Selection, Stretch, Tensor, TensorSpec};

/// What a [`Map`] makes of each element.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Mapping {
    /// This value.
    Fill(Scalar),
    /// Its product with this.
    Scale(Scalar),
    /// Its magnitude.
    Abs,
    /// -1, 0 or 1.
    Sign,
    /// The nearest value from the first to the second.
    Clip(Scalar, Scalar),
    /// The nearest whole number, and the even one of two.
    Round,
    /// The next whole number down.
    Floor,
    /// The next whole number up.
    Ceil,
    /// Its square root. This and the rest need real floats.
    Sqrt,
    /// `e` to its power.
    Exp,
    /// Its natural logarithm.
    Log,
    /// It to this power.
    Pow(f64),
    /// It, this much nearer to zero, and no further than zero.
    SoftThreshold(f64),
}

impl Mapping {
    /// Each name that [`named`](Self::named) takes, with its arguments and a line of help.
    pub const USAGES: &[(&str, &[&str], &str)] = &[
        ("fill", &["VALUE"], "Set each element to a value"),
        ("scale", &["VALUE"], "Multiply each element by a value"),
        ("abs", &[], "The magnitude of each element"),
        ("sign", &[], "-1, 0 or 1 for each element"),
        ("clip", &["LOW", "HIGH"], "Bring each element within two bounds"),
        ("round", &[], "Round each element, a half to even"),
        ("floor", &[], "Round each element down"),
        ("ceil", &[], "Round each element up"),
        ("sqrt", &[], "The square root of each element"),
        ("exp", &[], "e to the power of each element"),
        ("log", &[], "The natural logarithm of each element"),
        ("pow", &["POWER"], "Each element to a power"),
        ("soft-threshold", &["BY"], "Move each element towards zero by a value, and no further"),
    ];

    /// The one called `name`, such as `clip` or `soft-threshold`, with its arguments.
    pub fn named(name: &str, arguments: &[Scalar]) -> Result<Self, Refusal> {
        let real = |value| match value {
            Scalar::Complex(..) => {
                Err(RefusalKind::Invalid.because(format!("{value} is not a real number")))
            }
            real => Ok(real.to_f64()),
        };
        Ok(match (name.replace('_', "-").as_str(), arguments) {
            ("fill", &[value]) => Self::Fill(value),
            ("scale", &[factor]) => Self::Scale(factor),
            ("abs", []) => Self::Abs,
            ("sign", []) => Self::Sign,
            ("clip", &[low, high]) => Self::Clip(low, high),
            ("round", []) => Self::Round,
            ("floor", []) => Self::Floor,
            ("ceil", []) => Self::Ceil,
            ("sqrt", []) => Self::Sqrt,
            ("exp", []) => Self::Exp,
            ("log", []) => Self::Log,
            ("pow", &[power]) => Self::Pow(real(power)?),
            ("soft-threshold", &[by]) => Self::SoftThreshold(real(by)?),
            _ => {
                let usages = Self::USAGES.iter().map(|(name, arguments, _)| match arguments {
                    [] => (*name).to_owned(),
                    some => format!("{name}({})", some.join(", ").to_lowercase()),
                });
                let (count, usages) = (arguments.len(), Vec::from_iter(usages).join(", "));
                return Err(RefusalKind::Invalid.because(format!(
                    "there is no function {name:?} of these {count} arguments; there are {usages}"
                )));
            }
        })
    }
}

/// Replaces each selected element with a function of it. One that is selected twice is mapped
/// twice.
#[derive(Clone, Copy, Debug)]
pub struct Map<'a>(pub Mapping, pub Selection<'a>);

impl Function for Map<'_> {
    const NAME: &'static str = "map";
    type Args = Mapping;
    super::without_results!();

    fn split(&self, _: &TensorSpec) -> Result<Split<'_, Mapping>, Refusal> {
        Ok(Split::new(self.0, self.1))
    }

    fn check(mapping: &Mapping, call: &Call<'_>) -> Result<(), Refusal> {
        let class = Class::of(call.tensor.dtype);
        let real = call.need(class != Class::Complex, "real numbers");
        let floats = call.need(class == Class::Float, "real floats");
        match *mapping {
            Mapping::Fill(value) | Mapping::Scale(value) => call.holds(value),
            Mapping::Abs | Mapping::Sign => Ok(()),
            Mapping::Clip(low, high) => {
                real.and(call.holds(low)).and(call.holds(high))?;
                call.need(low.to_f64() <= high.to_f64(), format_args!("{low} to be at most {high}"))
            }
            Mapping::Round | Mapping::Floor | Mapping::Ceil => real,
            Mapping::Sqrt | Mapping::Exp | Mapping::Log | Mapping::Pow(_) => floats,
            Mapping::SoftThreshold(by) => {
                floats.and(call.need(by >= 0.0, "a threshold of at least 0"))
            }
        }
    }

    fn run(&mapping: &Mapping, partition: &mut Partition<'_>) -> Option<Tensor> {
        partition.modify(|Stretch { dtype, bytes, .. }| match mapping {
            Mapping::Fill(value) => number::fill(dtype, bytes, value),
            Mapping::Scale(factor) => with_lane!(dtype, L => {
                let factor = L::of(factor);
                number::map(dtype, bytes, |it: L| it.times(factor));
            }),
            Mapping::Abs => with_lane!(dtype, L => number::map(dtype, bytes, L::magnitude)),
            Mapping::Sign => with_lane!(dtype, L => number::map(dtype, bytes, L::sign)),
            Mapping::Clip(low, high) => with_lane!(dtype, L => {
                let [low, high] = [low, high].map(L::of);
                number::map(dtype, bytes, |it: L| it.greatest(low).least(high));
            }),
            _ if Class::of(dtype) != Class::Float => {}
            Mapping::Round if dtype == DType::F64 => {
                number::map(dtype, bytes, f64::round_ties_even)
            }
            Mapping::Round => number::map(dtype, bytes, f32::round_ties_even),
            _ if dtype == DType::F64 => map_floats::<f64>(mapping, dtype, bytes),
            _ => map_floats::<f32>(mapping, dtype, bytes),
        });
        if matches!(mapping, Mapping::Fill(_)) {
            partition.reset_masters();
        }
        None
    }
}

fn map_floats<F: Lane + Float>(mapping: Mapping, dtype: DType, bytes: &mut [u8]) {
    match mapping {
        Mapping::Floor => number::map(dtype, bytes, F::floor),
        Mapping::Ceil => number::map(dtype, bytes, F::ceil),
        Mapping::Sqrt => number::map(dtype, bytes, F::sqrt),
        Mapping::Exp => number::map(dtype, bytes, F::exp),
        Mapping::Log => number::map(dtype, bytes, F::ln),
        Mapping::Pow(2.0) => number::map(dtype, bytes, |it: F| it * it),
        Mapping::Pow(power) => number::map(dtype, bytes, |it: F| it.powf(F::of(power.into()))),
        Mapping::SoftThreshold(by) => {
            let by = F::of(by.into());
            number::map(dtype, bytes, |it: F| it - it.greatest(-by).least(by));
        }
        _ => {}
    }
}

/// Gives the selected elements the values that a new tensor would have with this [`Init`].
#[derive(Clone, Copy, Debug)]
pub struct Initialise<'a>(pub Init, pub Selection<'a>);

impl Function for Initialise<'_> {
    const NAME: &'static str = "initialise";
    type Args = Init;
    super::without_results!();

    fn split(&self, _: &TensorSpec) -> Result<Split<'_, Init>, Refusal> {
        Ok(Split::new(self.0, self.1))
    }

    fn check(init: &Init, call: &Call<'_>) -> Result<(), Refusal> {
        init.check(call.tensor.dtype).map_err(|cause| RefusalKind::Mismatch.because(cause))
    }

    fn run(init: &Init, partition: &mut Partition<'_>) -> Option<Tensor> {
        let write = init.writer(partition.spec());
        partition.modify_rows(|row, column, stretch| write(row, column, stretch.bytes));
        partition.reset_masters();
        None
    }
}

/// Makes a matrix the identity: ones on its diagonal, and zeros elsewhere.
#[derive(Clone, Copy, Debug)]
pub struct Eye;

impl Function for Eye {
    const NAME: &'static str = "eye";
    type Args = ();
    super::without_results!();

    fn split(&self, _: &TensorSpec) -> Result<Split<'_, ()>, Refusal> {
        Ok(Split::new((), Selection::Whole))
    }

    fn check((): &(), call: &Call<'_>) -> Result<(), Refusal> {
        call.need(call.tensor.shape.len() == 2 && !call.tensor.is_table(), "a matrix")
    }

    fn run((): &(), partition: &mut Partition<'_>) -> Option<Tensor> {
        let dtype = partition.spec().dtype;
        set_diagonal(partition, |_, element| number::fill(dtype, element, 1.into()))
    }
}

/// Puts a vector on the diagonal of a matrix, and zeros elsewhere.
#[derive(Clone, Copy)]
pub struct Diag<'a>(pub &'a dyn Source);

impl Function for Diag<'_> {
    const NAME: &'static str = "diag";
    type Args = Vec<u8>;
    super::without_results!();

    fn split(&self, tensor: &TensorSpec) -> Result<Split<'_, Vec<u8>>, Refusal> {
        let (dtype, shape) = (self.0.dtype(), self.0.shape());
        if dtype != tensor.dtype || shape != [tensor.rows().min(tensor.columns())] {
            let cause =
                format!("the tensor is {tensor}, but its diagonal is given as {dtype} {shape:?}");
            return Err(RefusalKind::Mismatch.because(cause));
        }
        Ok(Split::new(Tensor::of(self.0).bytes().to_vec(), Selection::Whole))
    }

    fn check(diagonal: &Vec<u8>, call: &Call<'_>) -> Result<(), Refusal> {
        let len = call.tensor.rows().min(call.tensor.columns()) * call.tensor.dtype.size();
        Eye::check(&(), call).and(call.need(diagonal.len() == len, "its whole diagonal"))
    }

    fn run(diagonal: &Vec<u8>, partition: &mut Partition<'_>) -> Option<Tensor> {
        set_diagonal(partition, |row, it| {
            it.copy_from_slice(&diagonal[row * it.len()..][..it.len()])
        })
    }
}

fn set_diagonal(
    partition: &mut Partition<'_>,
    write: impl Fn(usize, &mut [u8]) + Sync,
) -> Option<Tensor> {
    partition.modify_rows(|row, column, Stretch { dtype, bytes, elements, .. }| {
        bytes.fill(0);
        if let Some(at) = (row as usize).checked_sub(column).filter(|&at| at < elements.len()) {
            write(row as usize, &mut bytes[at * dtype.size()..][..dtype.size()]);
        }
    });
    partition.reset_masters();
    None
}
