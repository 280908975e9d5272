//! Functions that change values. Each makes a version at once, and leaves the open pass alone.

use std::rc::Rc;

use ndwire_params::function::{
    Axpy, Combine, CombineRows, CopyRow, Diag, Eye, Function, Initialise, Map, Mapping, Operator,
};
use ndwire_params::{Error, Init, Model};

use super::Run;
use crate::draw;
use crate::number::{self, Number};
use crate::oracle::{Sheet, Sheets};
use crate::pick::{Patch, Pick, with_parts};

/// An edit that takes a float beyond this is left out: tolerances would grow too wide to tell.
const LARGEST: f64 = 500.0;

impl Run<'_> {
    pub(super) fn edit(&mut self, who: usize) {
        match self.rng.u32(..16) {
            0..2 => self.combine_any_parts(who),
            2..4 => self.combine(who),
            4..9 => self.map(who),
            9 => self.initialise(who),
            10..12 => self.set_diagonal(who),
            _ => self.edit_row(who),
        }
    }

    /// A row and a column that cross, between two looks of the follower. Its delta then has one
    /// stretch inside another, which larger changes would hide.
    pub(super) fn follow_crossing_edits(&mut self, who: usize) {
        let sheets = self.oracle.sheets().clone();
        let is_wide = |it: &Sheet| it.shape.first() >= Some(&8) && it.columns() >= 24;
        let Some(tensor) = sheets.iter().position(|it| it.rows_by_id.is_none() && is_wide(it))
        else {
            return;
        };
        let row = Pick::Rows(Vec::from_iter(draw::row(&mut self.rng, &sheets[tensor])));
        let column =
            Pick::Along { axes: vec![0], index: self.rng.usize(..sheets[tensor].columns()) };
        let patches =
            [row, column].map(|it| draw::patch(&mut self.rng, tensor, &sheets[tensor], it));
        self.follow();
        self.combine_parts(who, &patches);
        self.follow();
        self.tally.note("follower", "crossing");
    }

    fn combine_any_parts(&mut self, who: usize) {
        let patches = Vec::from_iter((0..self.rng.usize(1..=3)).map(|_| {
            let (tensor, _, sheet) = self.any_tensor();
            let pick = draw::address(&mut self.rng, &sheet);
            draw::patch(&mut self.rng, tensor, &sheet, pick)
        }));
        self.combine_parts(who, &patches);
    }

    fn combine_parts(&mut self, who: usize, patches: &[Patch]) {
        let (operator, mut sheets) = (draw::operator(&mut self.rng), self.oracle.sheets().clone());
        for patch in patches {
            Rc::make_mut(&mut sheets[patch.tensor]).combine(operator, &patch.pick, &patch.values);
        }
        let tensors = self.oracle.spec.tensors.clone();
        let is_done = self.publish(who, format!("{operator:?} {patches:?}"), sheets, |model| {
            with_parts(&tensors, patches, |parts| match operator {
                Operator::Set => model.set(parts),
                _ => model.combine(operator, parts),
            })
        });
        self.tally.note_if(is_done, "combine parts", operator);
    }

    fn combine(&mut self, who: usize) {
        let ((tensor, _, sheet), operator) = (self.any_tensor(), draw::operator(&mut self.rng));
        let pick = draw::pick(&mut self.rng, &sheet);
        let patch = draw::patch(&mut self.rng, tensor, &sheet, pick);
        let source = number::source(sheet.dtype, &patch.values);
        let function = Combine(operator, patch.pick.selection(), &*source);
        let is_done = self.call(who, tensor, format!("{operator:?} {patch:?}"), &function, |it| {
            it.combine(operator, &patch.pick, &patch.values);
        });
        self.tally.note_if(is_done, "combine", operator);
        self.tally.note_if(is_done, "combine at", &patch.pick);
    }

    fn map(&mut self, who: usize) {
        let (tensor, _, sheet) = self.any_tensor();
        let (pick, mapping) =
            (self.pick_or_whole(&sheet), draw::mapping(&mut self.rng, sheet.dtype));
        let has_domain =
            matches!(mapping, Mapping::Sqrt | Mapping::Exp | Mapping::Log | Mapping::Pow(_));
        let into_domain = has_domain.then_some(Mapping::Clip(0.25.into(), 3.5.into()));
        for mapping in into_domain.into_iter().chain([mapping]) {
            let function = Map(mapping, pick.selection());
            let is_done = self
                .call(who, tensor, format!("{function:?}"), &function, |it| it.map(mapping, &pick));
            self.tally.note_if(is_done, "map", mapping);
            self.tally.note_if(is_done, "map at", &pick);
        }
    }

    fn initialise(&mut self, who: usize) {
        let (tensor, _, sheet) = self.any_tensor();
        let (pick, value) = (self.pick_or_whole(&sheet), self.rng.i32(-2..=2));
        let init = if value == 0 { Init::Zeros } else { Init::Constant(value.into()) };
        let function = Initialise(init, pick.selection());
        let is_done = self.call(who, tensor, format!("{function:?}"), &function, |it| {
            it.map(Mapping::Fill(value.into()), &pick);
        });
        self.tally.note_if(is_done, "function", "initialise");
    }

    fn set_diagonal(&mut self, who: usize) {
        let (tensor, _, sheet) = self.any_tensor();
        let (&[rows, columns], None) = (&sheet.shape[..], &sheet.rows_by_id) else { return };
        if self.rng.bool() {
            let one = Number::of(sheet.dtype, 1.0);
            let is_done =
                self.call(who, tensor, "Eye".to_owned(), &Eye, |it| it.set_diagonal(|_| one));
            self.tally.note_if(is_done, "function", "eye");
        } else {
            let diagonal = draw::values(&mut self.rng, sheet.dtype, &[rows.min(columns)]);
            let source = number::source(sheet.dtype, &diagonal);
            let is_done = self.call(who, tensor, "Diag".to_owned(), &Diag(&*source), |it| {
                it.set_diagonal(|row| diagonal[[row]]);
            });
            self.tally.note_if(is_done, "function", "diag");
        }
    }

    fn edit_row(&mut self, who: usize) {
        let (tensor, _, sheet) = self.any_tensor();
        let rows = [(); 3].map(|()| draw::row(&mut self.rng, &sheet));
        let [Some(left), Some(right), Some(into)] = rows else { return };
        match self.rng.u32(..5) {
            0 => {
                let function = CopyRow { from: left, into };
                let is_done = self.call(who, tensor, format!("{function:?}"), &function, |it| {
                    it.zip_rows([left, left, into], |from, _| from);
                    it.reset_masters(&Pick::Rows(vec![into]));
                });
                self.tally.note_if(is_done, "function", "copy");
            }
            1 => {
                let alpha = draw::factor(&mut self.rng, sheet.dtype);
                let function = Axpy { alpha: alpha.scalar(), x: left, y: into };
                let is_done = self.call(who, tensor, format!("{function:?}"), &function, |it| {
                    it.zip_rows([left, into, into], |x, y| {
                        y.combined(Operator::Add, alpha.combined(Operator::Mul, x))
                    });
                });
                self.tally.note_if(is_done, "function", "axpy");
            }
            _ => {
                let operator = draw::operator(&mut self.rng);
                let function = CombineRows { operator, left, right, into };
                let is_done = self.call(who, tensor, format!("{function:?}"), &function, |it| {
                    it.zip_rows([left, right, into], |left, right| left.combined(operator, right));
                    it.reset_masters(&Pick::Rows(vec![into]));
                });
                self.tally.note_if(is_done, "combine rows", operator);
            }
        }
    }

    /// Also all the rows that a table has.
    pub(super) fn pick_or_whole(&mut self, sheet: &Sheet) -> Pick {
        if draw::one_in(&mut self.rng, 6) { Pick::Whole } else { draw::pick(&mut self.rng, sheet) }
    }

    /// Calls `function` on the nodes, and does the `same` in the oracle.
    fn call(
        &mut self,
        who: usize,
        tensor: usize,
        what: String,
        function: &impl Function<Output = ()>,
        same: impl FnOnce(&mut Sheet),
    ) -> bool {
        let mut sheets = self.oracle.sheets().clone();
        same(Rc::make_mut(&mut sheets[tensor]));
        let name = self.oracle.spec.tensors[tensor].name.clone();
        self.publish(who, format!("{name}: {what}"), sheets, |model| model.call(&name, function))
    }

    /// Has the nodes make the version `sheets`. Returns false if it is left out.
    fn publish(
        &mut self,
        who: usize,
        what: String,
        sheets: Sheets,
        send: impl FnOnce(&mut Model) -> Result<(), Error>,
    ) -> bool {
        let changed = sheets.iter().zip(self.oracle.sheets()).filter(|(a, b)| !Rc::ptr_eq(a, b));
        let mut floats = changed
            .filter(|(sheet, _)| !number::is_integer(sheet.dtype))
            .flat_map(|(sheet, _)| &sheet.cells);
        if !floats.all(|cell| cell.value.real().abs() <= LARGEST && cell.slack < 1.0) {
            return false;
        }
        self.record(who, what);
        send(&mut self.handles[who].model).unwrap();
        self.oracle.versions.push(sheets);
        self.acknowledge(who);
        self.tally.note_if(self.handles[who].is_relayed, "function", "relayed");
        self.tally.note_if(!self.oracle.open_pushes.is_empty(), "function", "in_open_pass");
        true
    }
}
