//! Matching the arrays of a call to a model's tensors.

use ndwire_frame::{DType, Part, Source};

use crate::layout::Plan;
use crate::number::sum_dtype;
use crate::piece::{Cargo, Form, Outgoing};
use crate::{Refusal, RefusalKind, Selection, TensorSpec};

/// Matches each part to its tensor, in that tensor's type, or refuses them all.
pub(super) fn fit<'a>(plan: &Plan, parts: &[Part<'a>]) -> Result<Vec<Outgoing<'a>>, Refusal> {
    let mut pieces = fit_unconverted(plan, parts)?;
    for piece in &mut pieces {
        let dtype = plan.spec.tensors[piece.tensor].dtype;
        piece.data = piece.data.take().map(|data| data.convert(dtype));
    }
    Ok(pieces)
}

/// Like [`fit`], but half floats for an `f32` tensor keep their type.
pub(super) fn fit_unconverted<'a>(
    plan: &Plan,
    parts: &[Part<'a>],
) -> Result<Vec<Outgoing<'a>>, Refusal> {
    if let [only] = &plan.spec.tensors[..]
        && only.aliases.is_empty()
        && parts.iter().any(|part| part.name != parts[0].name)
    {
        return Err(
            RefusalKind::Mismatch.because("the model has one tensor, but the update has several")
        );
    }
    let index_part = |part| {
        let Part { name, source, address } = part;
        let index = plan.place_of(name)?;
        check_fit(&plan.spec.tensors[index], address.into(), source, sum_dtype(source.dtype()))?;
        Ok((index, part))
    };
    let mut indexed = parts.iter().copied().map(index_part).collect::<Result<Vec<_>, Refusal>>()?;
    indexed.sort_by_key(|(index, _)| *index);
    let mut pieces = Vec::with_capacity(indexed.len());
    for same_tensor in indexed.chunk_by(|a, b| a.0 == b.0) {
        let (index, first) = same_tensor[0];
        for (_, part) in same_tensor {
            if part.name == first.name {
                pieces.push(Outgoing::values(index, part.address.into(), part.source));
            } else {
                check_tied_parts(&first, part)?;
            }
        }
    }
    Ok(pieces)
}

/// Matches the new values of buffers to their tensors, which `update` must not name.
pub(super) fn fit_buffers<'a>(
    plan: &Plan,
    buffers: &[Part<'a>],
    update: &[Outgoing<'_>],
) -> Result<Vec<Outgoing<'a>>, Refusal> {
    let mut pieces = fit(plan, buffers)?;
    for piece in &mut pieces {
        let cause = if piece.selection != Selection::Whole {
            "a buffer must be a whole tensor"
        } else if update.binary_search_by_key(&piece.tensor, |it| it.tensor).is_ok() {
            "the push has both an update and a buffer for it"
        } else {
            piece.form = Form::Buffer;
            continue;
        };
        let tensor = &plan.spec.tensors[piece.tensor];
        return Err(RefusalKind::Mismatch.because(format!("the tensor is {tensor}, but {cause}")));
    }
    Ok(pieces)
}

/// A state dict has a tied tensor under each of its names, and it must count once.
fn check_tied_parts(first: &Part<'_>, second: &Part<'_>) -> Result<(), Refusal> {
    let [ours, theirs] = [first, second].map(|part| Cargo::from(part.source).into_packed());
    let [our_bytes, their_bytes] = [&ours, &theirs].map(|cargo| cargo.values().bytes);
    if (first.address, ours.dtype()) == (second.address, theirs.dtype())
        && (std::ptr::eq(our_bytes, their_bytes) || our_bytes == their_bytes)
    {
        return Ok(());
    }
    Err(RefusalKind::Mismatch.because(format!(
        "{:?} and {:?} are names of one tied tensor, but have different values; pass one of them",
        first.name, second.name
    )))
}

pub(super) fn check_values(
    tensor: &TensorSpec,
    selection: Selection<'_>,
    values: &dyn Source,
) -> Result<(), Refusal> {
    check_fit(tensor, selection, values, values.dtype())
}

/// The tensor may have the type of `values`, or `widened_dtype`.
fn check_fit(
    tensor: &TensorSpec,
    selection: Selection<'_>,
    values: &dyn Source,
    widened_dtype: DType,
) -> Result<(), Refusal> {
    let (expected, dtype, shape) = (selection.shape(tensor)?, values.dtype(), values.shape());
    let cause = match selection {
        Selection::Whole if tensor.is_table() => "the update names no rows".to_owned(),
        _ if [dtype, widened_dtype].contains(&tensor.dtype) && shape == expected => return Ok(()),
        Selection::Whole => format!("the update is {dtype} {shape:?}"),
        _ => format!("the update is {dtype} {shape:?} for a part of shape {expected:?}"),
    };
    Err(RefusalKind::Mismatch.because(format!("the tensor is {tensor}, but {cause}")))
}
