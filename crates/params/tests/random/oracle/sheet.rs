//! The values of one tensor, and which of them a pick names.

use std::collections::BTreeMap;

use ndwire_params::frame::DType;
use ndwire_params::frame::ndarray::{Array1, ArrayD, Axis, s};
use ndwire_params::{Init, TensorSpec};

use crate::number::Number;
use crate::pick::Pick;

#[derive(Clone, Copy, Debug)]
pub struct Cell {
    pub value: Number,
    /// How far rounding may have taken the nodes' value from this one. Mostly 0.
    pub slack: f64,
    /// Of a half float. `None` if it is the value itself.
    pub master: Option<Master>,
}

/// The `f32` value that a rule has left, from which the published one is rounded.
#[derive(Clone, Copy, Debug)]
pub struct Master {
    pub value: f64,
    pub slack: f64,
    /// The published value that it belongs to, once that is known exactly.
    pub rounded: Option<Number>,
}

impl Cell {
    pub fn exact(value: Number) -> Self {
        Self { value, slack: 0.0, master: None }
    }

    /// The result of inexact arithmetic on numbers of up to `magnitude`.
    pub fn near(dtype: DType, value: f64, magnitude: f64) -> Self {
        let (arithmetic, storage) = match dtype {
            DType::F64 => (1e-13, 0.0),
            DType::F16 => (2e-6, 1.0 / 1024.0),
            DType::BF16 => (2e-6, 1.0 / 128.0),
            _ => (2e-6, 0.0),
        };
        let slack = arithmetic * (1.0 + value.abs() + magnitude) + storage * (1.0 + value.abs());
        Self { value: Number::of(dtype, value), slack, master: None }
    }

    /// The successor of this cell, which keeps the master unless it is known to have another value.
    pub fn succeed(self, next: Self) -> Self {
        let is_known = next.slack == 0.0;
        let master =
            self.master.filter(|it| !is_known || it.rounded.is_none_or(|it| it == next.value));
        let rounded = |master: Master| master.rounded.or(is_known.then_some(next.value));
        Self { master: master.map(|it| Master { rounded: rounded(it), ..it }), ..next }
    }

    pub fn admits(self, value: Number) -> bool {
        self.value == value
            || (self.slack > 0.0 && (self.value.real() - value.real()).abs() <= self.slack)
    }
}

#[derive(Clone)]
pub struct Sheet {
    pub dtype: DType,
    /// A table's first axis counts the rows that it has made.
    pub shape: Vec<usize>,
    /// In row-major order.
    pub cells: Vec<Cell>,
    /// The row of each id, if it is a table.
    pub rows_by_id: Option<BTreeMap<u64, usize>>,
    initial: Cell,
}

impl Sheet {
    pub fn new(spec: &TensorSpec) -> Self {
        let initial = if let Init::Constant(value) = spec.init { value.to_f64() } else { 0.0 };
        let initial = Cell::exact(Number::of(spec.dtype, initial));
        Self {
            dtype: spec.dtype,
            shape: spec.shape.clone(),
            cells: vec![initial; spec.shape.iter().product()],
            rows_by_id: spec.is_table().then(BTreeMap::new),
            initial,
        }
    }

    pub fn columns(&self) -> usize {
        self.shape.iter().skip(1).product()
    }

    pub fn is_exact(&self) -> bool {
        self.cells.iter().all(|cell| cell.slack == 0.0)
    }

    /// A row that a table lacks has its initial values, and reading does not make it.
    pub fn read(&self, pick: &Pick) -> ArrayD<Cell> {
        if self.rows_by_id.is_none() {
            return self.places(pick).mapv(|place| self.cells[place]);
        }
        let mut grown = self.clone();
        grown.make(pick).mapv(|place| grown.cells[place])
    }

    /// The places of the picked cells, in the pick's shape. A table makes the rows that it lacks.
    pub fn make(&mut self, pick: &Pick) -> ArrayD<usize> {
        let ids = match pick {
            Pick::Rows(ids) => ids.clone(),
            Pick::Elements(elements) => elements.iter().map(|&[id, _]| id).collect(),
            _ => Vec::new(),
        };
        if let Some(rows_by_id) = &mut self.rows_by_id {
            for id in ids {
                let next = rows_by_id.len();
                rows_by_id.entry(id).or_insert(next);
            }
            self.shape[0] = rows_by_id.len();
            self.cells.resize(self.shape.iter().product(), self.initial);
        }
        self.places(pick)
    }

    /// Changes the picked cells in turn, so a repeat is changed again. `change` is also told the
    /// number of the cell within the pick.
    pub fn change(&mut self, pick: &Pick, mut change: impl FnMut(usize, Cell) -> Cell) {
        for (number, &place) in self.make(pick).iter().enumerate() {
            let cell = change(number, self.cells[place]);
            let stored = Cell { value: cell.value.stored_as(self.dtype), ..cell };
            self.cells[place] = self.cells[place].succeed(stored);
        }
    }

    /// Follows a change that replaces the picked cells.
    pub fn reset_masters(&mut self, pick: &Pick) {
        self.make(pick).for_each(|&index| self.cells[index].master = None);
    }

    pub fn places(&self, pick: &Pick) -> ArrayD<usize> {
        let flat = Array1::from_iter(0..self.cells.len());
        let rows = self.shape.first().copied().unwrap_or(1);
        let matrix = flat.to_shape((rows, self.columns())).unwrap();
        let whole = flat.to_shape(&self.shape[..]).unwrap();
        let row = |id: u64| self.rows_by_id.as_ref().map_or(id as usize, |rows| rows[&id]);
        match pick {
            Pick::Whole => whole.into_owned(),
            Pick::Rows(ids) => {
                whole.select(Axis(0), &Vec::from_iter(ids.iter().map(|&id| row(id))))
            }
            Pick::Columns(columns) => {
                let columns = Vec::from_iter(columns.iter().map(|&column| column as usize));
                matrix.select(Axis(1), &columns).into_dyn()
            }
            Pick::Elements(elements) => {
                let places =
                    elements.iter().map(|&[id, column]| matrix[[row(id), column as usize]]);
                Array1::from_iter(places).into_dyn()
            }
            &Pick::Span { start, len } => flat.slice(s![start..start + len]).to_owned().into_dyn(),
            Pick::Along { axes, index } => {
                let (rank, mut view, mut index) = (self.shape.len(), whole.view(), *index);
                let is_spanned =
                    |axis| axes.iter().any(|it| it.rem_euclid(rank as isize) as usize == axis);
                for axis in (0..rank).rev().filter(|&axis| !is_spanned(axis)) {
                    view = view.index_axis_move(Axis(axis), index % self.shape[axis]);
                    index /= self.shape[axis];
                }
                view.to_owned()
            }
        }
    }
}
