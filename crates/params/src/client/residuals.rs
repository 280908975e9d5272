//! What threshold encoding has not sent yet.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use ndwire_frame::DType;

use crate::piece::{Cargo, Outgoing};
use crate::tensor::{cast, cast_mut};
use crate::{Holder, Init, Refusal, RefusalKind, Region, Tensor, TensorSpec, Values, number};

/// For each tensor that has been pushed, a holder that takes memory only where it was.
#[derive(Default)]
pub(super) struct Residuals(HashMap<usize, Holder>);

/// The residuals as they were before a push.
#[derive(Default)]
pub(super) struct Undo(Vec<(usize, Region, Tensor)>);

impl Residuals {
    /// Adds the values of `piece`, and replaces them with what is sent: 0, or plus or minus the
    /// `threshold`.
    pub fn quantise(
        &mut self,
        piece: &mut Outgoing<'_>,
        tensor: &TensorSpec,
        threshold: f32,
        undo: &mut Undo,
    ) -> Result<(), Refusal> {
        let Some(data) = piece.data.take().map(Cargo::into_packed) else { return Ok(()) };
        check_finite(data.values(), tensor)?;
        let holder = self.holder(piece.tensor, tensor)?;
        let region = holder.make(piece.selection);
        let (before, mut sent) =
            (holder.read(&region), Tensor::zeros(DType::F32, vec![region.len()]));
        let (values, out) = (cast::<f32>(data.values().bytes), cast_mut::<f32>(sent.bytes_mut()));
        holder.modify_in_order(&region, |elements, residuals| {
            let pairs = values[elements.clone()].iter().zip(&mut out[elements]);
            for (residual, (value, sent)) in cast_mut::<f32>(residuals).iter_mut().zip(pairs) {
                let sum = *residual + value;
                *sent = if sum.abs() >= threshold { threshold.copysign(sum) } else { 0.0 };
                *residual = sum - *sent;
            }
        });
        undo.0.push((piece.tensor, region, before));
        piece.data = Some(sent.into());
        Ok(())
    }

    /// Overwrites those that `piece` names.
    pub fn set(&mut self, piece: Outgoing<'_>, tensor: &TensorSpec) -> Result<(), Refusal> {
        let Some(data) = piece.data.map(Cargo::into_packed) else { return Ok(()) };
        if tensor.dtype != DType::F32 {
            let cause = format!("the tensor is {tensor}, but only f32 has a remainder");
            return Err(RefusalKind::Mismatch.because(cause));
        }
        check_finite(data.values(), tensor)?;
        let holder = self.holder(piece.tensor, tensor)?;
        let region = holder.make(piece.selection);
        holder.set(&region, data.values());
        Ok(())
    }

    pub fn get(&self, tensor: usize) -> Option<&Holder> {
        self.0.get(&tensor)
    }

    fn holder(&mut self, place: usize, tensor: &TensorSpec) -> Result<&mut Holder, Refusal> {
        Ok(match self.0.entry(place) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                place.insert(Holder::new(tensor.clone().with_init(Init::Zeros))?)
            }
        })
    }

    /// Takes back a push that has not counted.
    pub fn undo(&mut self, Undo(saved): Undo) {
        for (tensor, region, before) in saved.into_iter().rev() {
            self.0.entry(tensor).and_modify(|holder| holder.set(&region, before.values()));
        }
    }
}

/// NaN or infinity would stay in the remainder, and spoil every later push.
fn check_finite(values: Values<'_>, tensor: &TensorSpec) -> Result<(), Refusal> {
    if number::is_finite(values) { Ok(()) } else { Err(Refusal::not_finite(tensor)) }
}
