//! Every reason to refuse an operation that does not depend on its turn. What passes here on
//! every node can then be applied on every node.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Shard;
use super::reads::{Question, StagedRead};
use super::staged::{Pieces, StagedEdit};
use crate::executor::COPY_LEN;
use crate::function::Registered;
use crate::holder::MAX_TABLE_ROWS;
use crate::node::replies::Asker;
use crate::node::services::{Services, guarded};
use crate::number::{self, Class};
use crate::piece::{Form, Piece, malformed};
use crate::protocol::{Edit, Reading};
use crate::{
    Executor, Holder, ModelSpec, Refusal, RefusalKind, Repeats, RuleSpec, Selection, UpdaterSpec,
    Values, WorkerId,
};

impl Shard {
    /// `None` if the edit has nothing to stage.
    pub fn check_edit(
        &self,
        edit: &Edit,
        worker: Option<WorkerId>,
        pieces: Pieces,
        services: &Services,
    ) -> Result<Option<StagedEdit>, Refusal> {
        match *edit {
            Edit::Push { .. } => self.check_push(&pieces, services)?,
            Edit::Call(ref name) => _ = self.check_call(name, true, &pieces, services)?,
            Edit::LearningRate(rate) => return self.check_learning_rate(rate).map(|()| None),
            Edit::Leave | Edit::Join => return Ok(None),
        }
        StagedEdit::new(edit.clone(), worker, pieces, services).map(Some)
    }

    /// A function needs the request's `pieces`.
    pub fn check_read(
        &self,
        asker: Asker,
        reading: Reading,
        pieces: Option<Pieces>,
        services: &Services,
    ) -> Result<StagedRead, Refusal> {
        let question = match (reading, pieces) {
            (Reading::Pull(Some(tensor)), _) if tensor >= self.published().len() => {
                return Err(malformed());
            }
            (Reading::Pull(only), _) => Question::Pull(only),
            (Reading::Nothing, _) => Question::Nothing,
            (Reading::Everything, _) => Question::Everything,
            (Reading::Call(name), Some(pieces)) if pieces.headers.len() == 1 => {
                Question::Call(self.check_call(&name, false, &pieces, services)?, pieces)
            }
            (Reading::Call(_) | Reading::Follow, _) => return Err(malformed()),
        };
        Ok(StagedRead { asker, question })
    }

    /// Checks that each piece fits, that it passes `check`, and that there is memory for it.
    pub fn check_pieces(
        &self,
        pieces: &Pieces,
        makes_rows: bool,
        services: &Services,
        check: impl Fn(&Holder, &Piece<'_>) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let pieces = Piece::parse(&pieces.headers, &pieces.message)?;
        self.check_parsed(&pieces, makes_rows, services, check)
    }

    fn check_parsed(
        &self,
        pieces: &[Piece<'_>],
        makes_rows: bool,
        services: &Services,
        check: impl Fn(&Holder, &Piece<'_>) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let (holders, mut growth, mut work) = (self.updater.holders(), 0usize, 0usize);
        for piece in pieces {
            work = work.saturating_add(piece.unsent_len(holders)?);
            services.budget.check_work(work)?;
            let (holder, count) = piece.check(holders)?;
            guarded(|| check(holder, piece))??;
            if let Some(rows) =
                holder.table_rows().filter(|_| count > 0 && piece.selection.may_repeat())
            {
                let len = |rows: usize| {
                    growth.saturating_add(rows.saturating_mul(holder.table_row_footprint()))
                };
                // Looking the rows up is worth it only near a limit.
                let listed = piece.selection.shape(holder.spec())?[0];
                let is_roomy = services.budget.check_growth(len(listed)).is_ok()
                    && rows + listed <= MAX_TABLE_ROWS;
                let new =
                    if is_roomy { listed } else { holder.count_missing_rows(piece.selection) };
                if makes_rows && rows + new > MAX_TABLE_ROWS {
                    let cause = format!("a table may have {MAX_TABLE_ROWS} rows on a node");
                    return Err(RefusalKind::Limit.because(cause));
                }
                growth = if makes_rows {
                    len(new)
                } else {
                    services.budget.check_work(len(new)).map(|()| 0)?
                };
            }
        }
        if growth > 0 { services.budget.check_growth(growth) } else { Ok(()) }
    }

    fn check_push(&self, pieces: &Pieces, services: &Services) -> Result<(), Refusal> {
        let (pieces, is_finite) = Piece::parse_with_verdict(&pieces.headers, &pieces.message)?;
        self.check_parsed(&pieces, true, services, |holder, piece| {
            self.check_change(holder, piece)
        })?;
        self.check_room_for_masters(&pieces, services)?;
        let ModelSpec { tensors, training } = &self.plan.spec;
        if is_finite || training.allows_non_finite || training.rule == RuleSpec::Set {
            return Ok(());
        }
        first_not_finite(&pieces, &services.executor)
            .map_or(Ok(()), |tensor| Err(Refusal::not_finite(&tensors[tensor])))
    }

    /// The first update of a tensor of half floats allocates its master values.
    fn check_room_for_masters(
        &self,
        pieces: &[Piece<'_>],
        services: &Services,
    ) -> Result<(), Refusal> {
        if !(self.has_half_floats && self.updater.parameters().keeps_masters) {
            return Ok(());
        }
        let updates = pieces.iter().filter(|it| !matches!(it.header.form, Form::Buffer));
        let holders =
            updates.map(|it| (it.header.tensor, &self.updater.holders()[it.header.tensor]));
        let lacking = BTreeMap::from_iter(holders.filter(|(_, holder)| holder.lacks_masters()));
        match lacking.values().map(|holder| holder.len() * size_of::<f32>()).sum() {
            0 => Ok(()),
            masters_len => services.budget.check_growth(masters_len),
        }
    }

    fn check_change(&self, holder: &Holder, piece: &Piece<'_>) -> Result<(), Refusal> {
        let (spec, training) = (holder.spec(), &self.plan.spec.training);
        if matches!(piece.header.form, Form::Buffer) {
            return Ok(());
        }
        if !matches!(piece.header.form, Form::Operands(1) | Form::Encoded(_))
            || (spec.is_table() && !matches!(piece.selection, Selection::Rows(_)))
        {
            return Err(malformed());
        }
        let rule = self.updater.parameters().rule();
        rule.check(spec)?;
        if spec.dtype.is_opaque() && rule.repeats() != Repeats::Last {
            let cause = format!("the tensor is {spec}, whose updates cannot be summed");
            return Err(RefusalKind::Mismatch.because(cause));
        }
        if let UpdaterSpec::SoftSync { scales_by_staleness: true, .. } = training.updater
            && !Class::of(spec.dtype).is_scalable()
        {
            let cause = format!("the tensor is {spec}, but scaling by staleness needs floats");
            return Err(RefusalKind::Mismatch.because(cause));
        }
        Ok(())
    }

    fn check_call(
        &self,
        name: &str,
        updates: bool,
        pieces: &Pieces,
        services: &Services,
    ) -> Result<Registered, Refusal> {
        let function = services.extensions.find_function(name)?;
        let allows_non_finite = self.plan.spec.training.allows_non_finite;
        self.check_pieces(pieces, updates, services, |holder, piece| match piece.header.form {
            _ if function.updates != updates => Err(malformed()),
            Form::Encoded(_) | Form::State(_) | Form::Masters | Form::Buffer => Err(malformed()),
            _ => function.check(holder.spec(), piece, allows_non_finite),
        })?;
        Ok(function)
    }

    pub fn check_learning_rate(&self, rate: f64) -> Result<(), Refusal> {
        let rule = &self.plan.spec.training.rule;
        let least = if let RuleSpec::Ftrl(_) = rule { f64::from(f32::MIN_POSITIVE) } else { 0.0 };
        let cause = match self.updater.parameters().learning_rate() {
            None => format!("its rule, {rule}, has no learning rate"),
            Some(_) if (least..=f32::MAX.into()).contains(&rate) => return Ok(()),
            Some(_) => format!("its rule cannot have the learning rate {rate:?}"),
        };
        Err(RefusalKind::Invalid.because(cause))
    }
}

/// The first tensor that is sent NaN or infinity. A buffer may have them, as a mask does.
fn first_not_finite(pieces: &[Piece<'_>], executor: &Executor) -> Option<usize> {
    let first = AtomicUsize::new(usize::MAX);
    let updates = pieces.iter().filter(|piece| !matches!(piece.header.form, Form::Buffer));
    let chunks = updates.flat_map(|Piece { header, data, .. }| {
        data.bytes.chunks(COPY_LEN).map(|bytes| (header.tensor, Values { bytes, ..*data }))
    });
    executor.for_each(pieces.iter().map(|it| it.data.count()).sum(), chunks, |(tensor, values)| {
        if !number::is_finite(values) {
            first.fetch_min(tensor, Ordering::Relaxed);
        }
    });
    Some(first.into_inner()).filter(|&tensor| tensor != usize::MAX)
}
