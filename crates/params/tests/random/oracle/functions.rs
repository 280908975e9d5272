//! What the built-in functions compute.

use ndwire_params::Scalar;
use ndwire_params::frame::DType;
use ndwire_params::frame::ndarray::ArrayD;
use ndwire_params::function::{Mapping, Operator, Statistic};

use super::{Cell, Sheet};
use crate::number::{Number, is_integer};
use crate::pick::Pick;

/// A result, and how far from it a sum in another order may be.
pub struct Figure {
    pub value: Scalar,
    pub slack: f64,
}

impl Figure {
    fn exact(value: impl Into<Scalar>) -> Self {
        Self { value: value.into(), slack: 0.0 }
    }

    fn sum(terms: impl Iterator<Item = f64> + Clone) -> Self {
        let slack = 1e-11 * terms.clone().map(f64::abs).sum::<f64>();
        Self { value: terms.sum::<f64>().into(), slack }
    }
}

impl Sheet {
    /// `None` if there is no such figure.
    pub fn aggregate(&self, statistic: Statistic, pick: &Pick) -> Option<Figure> {
        let values = self.values(pick);
        let of_magnitudes =
            matches!(statistic, Statistic::Asum | Statistic::Amin | Statistic::Amax);
        let ints = values.iter().map(|it| i128::from(it.int()));
        let ints = ints.map(|it| if of_magnitudes { it.abs() } else { it });
        let reals = values.iter().map(|it| if of_magnitudes { it.real().abs() } else { it.real() });
        match (statistic, is_integer(self.dtype)) {
            (Statistic::Sum | Statistic::Asum, true) => Some(Figure::exact(ints.sum::<i128>())),
            (Statistic::Sum | Statistic::Asum, false) => Some(Figure::sum(reals)),
            (Statistic::Min | Statistic::Amin, true) => ints.min().map(Figure::exact),
            (Statistic::Min | Statistic::Amin, false) => reals.reduce(f64::min).map(Figure::exact),
            (Statistic::Max | Statistic::Amax, true) => ints.max().map(Figure::exact),
            (Statistic::Max | Statistic::Amax, false) => reals.reduce(f64::max).map(Figure::exact),
            (Statistic::Nnz, _) => {
                Some(Figure::exact(reals.filter(|&it| it != 0.0).count() as u64))
            }
            (Statistic::Nrm2, _) => {
                let norm = reals.map(|it| it * it).sum::<f64>().sqrt();
                Some(Figure { value: norm.into(), slack: 1e-11 * norm })
            }
            _ => unimplemented!("a new variant needs an oracle"),
        }
    }

    pub fn dot(&self, left: u64, right: u64) -> Figure {
        let (left, right) = (self.row(left), self.row(right));
        let pairs = left.iter().zip(&right);
        if is_integer(self.dtype) {
            let products = pairs.map(|(a, b)| i128::from(a.int()) * i128::from(b.int()));
            Figure::exact(products.fold(0, i128::wrapping_add))
        } else {
            Figure::sum(pairs.map(|(a, b)| a.real() * b.real()))
        }
    }

    pub fn row(&self, row: u64) -> Vec<Number> {
        self.values(&Pick::Rows(vec![row]))
    }

    pub fn combine(&mut self, operator: Operator, pick: &Pick, values: &ArrayD<Number>) {
        let values = Vec::from_iter(values);
        self.change(pick, |at, cell| Cell::exact(cell.value.combined(operator, *values[at])));
        if operator == Operator::Set {
            self.reset_masters(pick);
        }
    }

    /// Row `into` becomes a function of the two others as they were.
    pub fn zip_rows(
        &mut self,
        [left, right, into]: [u64; 3],
        zip: impl Fn(Number, Number) -> Number,
    ) {
        let (left, right) = (self.row(left), self.row(right));
        self.change(&Pick::Rows(vec![into]), |at, _| Cell::exact(zip(left[at], right[at])));
    }

    pub fn set_diagonal(&mut self, diagonal: impl Fn(usize) -> Number) {
        let (columns, zero) = (self.columns(), Number::of(self.dtype, 0.0));
        self.change(&Pick::Whole, |at, _| {
            Cell::exact(if at / columns == at % columns { diagonal(at / columns) } else { zero })
        });
        self.reset_masters(&Pick::Whole);
    }

    pub fn map(&mut self, mapping: Mapping, pick: &Pick) {
        let dtype = self.dtype;
        self.change(pick, |_, cell| mapped(dtype, mapping, cell));
        if matches!(mapping, Mapping::Fill(_)) {
            self.reset_masters(pick);
        }
    }

    fn values(&self, pick: &Pick) -> Vec<Number> {
        self.read(pick).iter().map(|cell| cell.value).collect()
    }
}

fn mapped(dtype: DType, mapping: Mapping, Cell { value, slack, .. }: Cell) -> Cell {
    let argument = |scalar: Scalar| Number::of(dtype, scalar.to_f64());
    // The slack of a cell that is mapped again grows with the slope.
    let near = |result: f64, slope: f64| {
        let near = Cell::near(dtype, result, 0.0);
        Cell { slack: near.slack + 2.0 * slack * slope.abs(), ..near }
    };
    Cell::exact(match (mapping, value) {
        (Mapping::Fill(with), _) => argument(with),
        (Mapping::Scale(by), _) => value.combined(Operator::Mul, argument(by)),
        (Mapping::Clip(low, high), _) => {
            value.combined(Operator::Max, argument(low)).combined(Operator::Min, argument(high))
        }
        (Mapping::Abs, Number::Int(it)) => Number::Int(it.wrapping_abs()),
        (Mapping::Sign, Number::Int(it)) => Number::Int(it.signum()),
        (_, Number::Int(_)) => value,
        (Mapping::Abs, Number::Real(it)) => Number::Real(it.abs()),
        (Mapping::Sign, Number::Real(it)) => {
            Number::Real(f64::from(it > 0.0) - f64::from(it < 0.0))
        }
        (Mapping::Round, Number::Real(it)) => Number::Real(it.round_ties_even()),
        (Mapping::Floor, Number::Real(it)) => Number::Real(it.floor()),
        (Mapping::Ceil, Number::Real(it)) => Number::Real(it.ceil()),
        (Mapping::Sqrt, Number::Real(it)) => Number::Real(it.sqrt()),
        (Mapping::SoftThreshold(by), Number::Real(it)) => {
            Number::Real((it.abs() - by).max(0.0).copysign(it))
        }
        (Mapping::Exp, Number::Real(it)) => return near(it.exp(), it.exp()),
        (Mapping::Log, Number::Real(it)) => return near(it.ln(), it.recip()),
        (Mapping::Pow(power), Number::Real(it)) => {
            return near(it.powf(power), power * it.powf(power - 1.0));
        }
        _ => unimplemented!("a new variant needs an oracle"),
    })
}
