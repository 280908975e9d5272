//! A function as a node knows it: by name, with its arguments as bytes.

use std::slice;

use super::partition::Access;
use super::*;
use crate::compact;
use crate::piece::{Form, Piece};
use crate::{Holder, Region};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Registered {
    pub updates: bool,
    /// Whether its result is just the selected values.
    pub is_read: bool,
    /// Whether it computes with the elements, and so refuses the opaque types.
    needs_arithmetic: bool,
    check: fn(&[u8], &Call<'_>) -> Result<(), Refusal>,
    run: fn(&[u8], &mut Partition<'_>) -> Option<Tensor>,
}

pub(crate) fn built_in() -> impl Iterator<Item = (&'static str, Registered)> {
    macro_rules! named {
        ($($function:ty),*) => { [$((<$function>::NAME, Registered::of::<$function>())),*] };
    }
    let read = Registered { is_read: true, ..Registered::of::<Read>() };
    let arithmetic = named!(Aggregate, Dot, Equal, Axpy, Map, Eye, Diag)
        .map(|(name, function)| (name, Registered { needs_arithmetic: true, ..function }));
    arithmetic
        .into_iter()
        .chain(named!(Combine, CombineRows, Initialise))
        .chain([(Read::NAME, read)])
}

impl Registered {
    pub fn of<F: Function>() -> Self {
        let check = |args: &[u8], call: &Call<'_>| match compact::read(args) {
            Ok(args) => F::check(&args, call),
            Err(error) => Err(RefusalKind::Invalid
                .because(format!("the arguments of {} cannot be read: {error}", F::NAME))),
        };
        let run = |args: &[u8], it: &mut Partition<'_>| F::run(&compact::read(args).ok()?, it);
        Self { updates: F::UPDATES, is_read: false, needs_arithmetic: false, check, run }
    }

    /// `piece` must fit the tensor.
    pub fn check(
        self,
        tensor: &TensorSpec,
        piece: &Piece<'_>,
        allows_non_finite: bool,
    ) -> Result<(), Refusal> {
        let operands = match &piece.header.form {
            Form::Rows(rows) => rows.len(),
            other => other.count_sent_operands(),
        };
        let rows_with_arguments = match (&piece.header.form, piece.selection) {
            (Form::PerRow, Selection::Rows(rows)) => Some(rows.len()),
            _ => None,
        };
        let call =
            Call { tensor, operands, data: piece.data, rows_with_arguments, allows_non_finite };
        if self.needs_arithmetic {
            call.need_arithmetic()?;
        }
        (self.check)(&piece.header.args, &call)
    }

    pub fn read(self, holder: &Holder, piece: &Piece<'_>) -> Option<Tensor> {
        let (prepared, (holder, region)) = (prepare(holder, piece), holder.find(piece.selection));
        self.run(Access::Read(&holder), &region, piece, prepared)
    }

    pub fn update(self, holder: &mut Holder, piece: &Piece<'_>) {
        let (prepared, region) = (prepare(holder, piece), holder.make(piece.selection));
        self.run(Access::Update(holder), &region, piece, prepared);
    }

    fn run(
        self,
        holder: Access<'_>,
        region: &Region,
        piece: &Piece<'_>,
        (operands, row_ends): (Option<Tensor>, Vec<usize>),
    ) -> Option<Tensor> {
        let data = operands.as_ref().map_or(piece.data, Tensor::values);
        if region.is_empty() {
            return None;
        }
        (self.run)(&piece.header.args, &mut Partition { holder, region, data, row_ends: &row_ends })
    }
}

/// The rows that are operands, and where each listed row ends if it has arguments.
fn prepare(holder: &Holder, piece: &Piece<'_>) -> (Option<Tensor>, Vec<usize>) {
    match (&piece.header.form, piece.selection) {
        (Form::Rows(rows), _) => {
            let (holder, region) = holder.find(Selection::Rows(rows));
            (Some(holder.read(&region)), Vec::new())
        }
        (Form::FetchedRows(is_selected), selection) if is_selected.contains(&true) => {
            let (holder, region) = holder.find(selection);
            let (mut operands, current) = (Tensor::copy_of(piece.data), holder.read(&region));
            let rows = operands.bytes_mut().chunks_mut(current.bytes().len().max(1));
            for (row, _) in rows.zip(is_selected).filter(|(_, is_selected)| **is_selected) {
                row.copy_from_slice(current.bytes());
            }
            (Some(operands), Vec::new())
        }
        (Form::PerRow, Selection::Rows(rows)) => {
            let mut end = 0;
            let ends = rows.iter().map(|row| {
                holder.visit(Selection::Rows(slice::from_ref(row)), |_, _, len| end += len);
                end
            });
            (None, ends.collect())
        }
        _ => (None, Vec::new()),
    }
}
