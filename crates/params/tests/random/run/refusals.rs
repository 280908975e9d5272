//! Bad updates. The oracle never hears of them, so any trace that they leave is a difference.

use ndwire_params::RefusalKind;
use ndwire_params::RuleSpec;
use ndwire_params::frame::DType;
use ndwire_params::function::Operator;

use super::Run;
use crate::compare::assert_refused;
use crate::draw;
use crate::number::{Number, is_integer};
use crate::oracle::Oracle;
use crate::pick::{Patch, Pick, with_parts};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    Shape,
    Type,
    Row,
    NotFinite,
}

impl Run<'_> {
    pub(super) fn refuse(&mut self, who: usize) {
        match self.rng.u32(..10) {
            0 => self.push_as_outsider(who),
            1 => self.push_integers(),
            2 => self.push_for_later_pass(),
            3 => self.set_bad_rate(who),
            _ => self.send_flawed_update(),
        }
    }

    /// One part is flawed, and the others must not count either.
    fn send_flawed_update(&mut self) {
        let Some(who) = self.any_handle(Oracle::takes_pushes_from) else { return };
        let flaws = [Flaw::Shape, Flaw::Type, Flaw::Row, Flaw::NotFinite, Flaw::NotFinite];
        let (flaw, mut patches) = (draw::one_of(&mut self.rng, &flaws), self.draw_update());
        let flawed = self.rng.usize(..patches.len());
        if !self.spoil(&mut patches[flawed], flaw) {
            return;
        }
        let is_nan_taken =
            flaw == Flaw::NotFinite && self.oracle.spec.training.rule == RuleSpec::Set;
        let is_combined = is_nan_taken || draw::one_in(&mut self.rng, 4);
        let verb = if is_combined { "combine" } else { "push" };
        self.record(who, format!("{verb} with the flaw {flaw:?} in part {flawed}: {patches:?}"));
        let model = &mut self.handles[who].model;
        let outcome = with_parts(&self.oracle.spec.tensors, &patches, |parts| match is_combined {
            true => model.combine(Operator::Add, parts),
            false => model.push(parts),
        });
        let kind =
            if flaw == Flaw::NotFinite { RefusalKind::NotFinite } else { RefusalKind::Mismatch };
        assert_refused(outcome, kind);
        self.tally.note("refused", flaw);
    }

    /// Returns false if the patch cannot have that flaw.
    fn spoil(&mut self, patch: &mut Patch, flaw: Flaw) -> bool {
        let (spec, mut shape) =
            (&self.oracle.spec.tensors[patch.tensor], patch.values.shape().to_vec());
        match (flaw, &mut patch.pick) {
            (Flaw::Shape, _) => {
                match shape.last_mut() {
                    Some(len) if self.rng.bool() => *len += 1,
                    _ => shape.push(1),
                }
                patch.values = draw::values(&mut self.rng, patch.dtype, &shape);
            }
            (Flaw::Type, _) => {
                patch.dtype = if patch.dtype == DType::F64 { DType::I64 } else { DType::F64 };
            }
            (Flaw::Row, Pick::Rows(rows)) if !spec.is_table() && !rows.is_empty() => {
                *rows.last_mut().unwrap() =
                    draw::one_of(&mut self.rng, &[spec.rows() as u64, u64::MAX]);
            }
            (Flaw::NotFinite, _) if !is_integer(patch.dtype) && !patch.values.is_empty() => {
                let at = self.rng.usize(..patch.values.len());
                let value = draw::one_of(&mut self.rng, &[f64::NAN, f64::NEG_INFINITY]);
                *patch.values.iter_mut().nth(at).unwrap() = Number::Real(value);
            }
            _ => return false,
        }
        true
    }

    /// Without an id where one is needed, after leaving, or when all seats are taken.
    fn push_as_outsider(&mut self, who: usize) {
        if !self.oracle.takes_pushes_from(self.handles[who].worker)
            && self.oracle.has_seen_all_workers()
        {
            let patches = self.draw_update();
            self.push_in_vain(who, None, &patches, RefusalKind::Worker);
            self.tally.note("refused", "pusher");
        }
    }

    fn push_integers(&mut self) {
        let Some(who) = self.any_handle(Oracle::takes_pushes_from) else { return };
        let mut tensors = 0..self.oracle.spec.tensors.len();
        let Some(tensor) = tensors.find(|&it| !self.oracle.takes_pushes_to(it)) else { return };
        let (mut patches, sheet) = (self.draw_update(), &self.oracle.sheets()[tensor]);
        let pick = draw::address(&mut self.rng, sheet);
        patches.push(draw::patch(&mut self.rng, tensor, sheet, pick));
        self.push_in_vain(who, None, &patches, RefusalKind::Mismatch);
        self.tally.note("refused", "integers");
    }

    fn push_for_later_pass(&mut self) {
        let Some(who) = self.any_handle(Oracle::takes_pushes_from) else { return };
        let Some(worker) = self.handles[who].worker else { return };
        let (pass, patches) = (self.oracle.next_pass(worker) + 1, self.draw_update());
        self.push_in_vain(who, Some(pass), &patches, RefusalKind::Worker);
        self.tally.note("refused", "later_pass");
    }

    fn set_bad_rate(&mut self, who: usize) {
        let rate = if self.oracle.has_rate() { -0.5 } else { 0.5 };
        self.record(who, format!("set the bad learning rate {rate}"));
        assert_refused(self.handles[who].model.set_learning_rate(rate), RefusalKind::Invalid);
        self.tally.note("refused", "rate");
    }

    fn push_in_vain(
        &mut self,
        who: usize,
        pass: Option<u64>,
        patches: &[Patch],
        kind: RefusalKind,
    ) {
        self.record(who, format!("push in vain for pass {pass:?}: {patches:?}"));
        let model = &mut self.handles[who].model;
        let outcome = with_parts(&self.oracle.spec.tensors, patches, |parts| match pass {
            Some(pass) => model.push_for_pass(pass, parts),
            None => model.push(parts),
        });
        assert_refused(outcome, kind);
    }
}
