//! What a function's runs have returned.

use std::ops::Range;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::compact;
use crate::{Refusal, RefusalKind, Tensor, TensorSpec};

/// The results of the nodes, in their order.
pub struct Results<'a> {
    pub(crate) tensor: &'a TensorSpec,
    /// That of the selection.
    pub(crate) shape: Vec<usize>,
    /// Each node's result, and the numbers of its elements among those of the selection.
    pub(crate) parts: Vec<(Option<Tensor>, Vec<Range<usize>>)>,
}

impl Results<'_> {
    /// The tensor that the function ran on.
    pub fn spec(&self) -> &TensorSpec {
        self.tensor
    }

    /// Each as it was returned.
    pub fn into_tensors(self) -> impl Iterator<Item = Tensor> {
        self.parts.into_iter().filter_map(|(result, _)| result)
    }

    /// Each as it was given to [`Tensor::serialize`].
    pub fn deserialize<T: DeserializeOwned>(self) -> Result<Vec<T>, Refusal> {
        let values = self.into_tensors().map(|tensor| compact::read(tensor.bytes()));
        values.collect::<Result<_, _>>().map_err(unusable)
    }

    /// Puts results that have a value for each element together, in the shape of the selection.
    pub fn stitch(self) -> Result<Tensor, Refusal> {
        let parts =
            self.parts.iter().filter_map(|(result, places)| Some((result.as_ref()?, places)));
        let dtype = parts.clone().next().map_or(self.tensor.dtype, |(first, _)| first.dtype());
        let (size, count) = (dtype.size(), self.shape.iter().product::<usize>());
        let fits = |(result, places): (&Tensor, &Vec<Range<usize>>)| {
            result.dtype() == dtype
                && result.values().count() == places.iter().map(Range::len).sum::<usize>()
        };
        if !parts.clone().all(fits)
            || parts.clone().map(|it| it.0.values().count()).sum::<usize>() != count
        {
            return Err(unusable("they are not one value for each element"));
        }
        if let Some((all, _)) = parts.clone().find(|(result, _)| result.values().count() == count) {
            return Ok(all.clone().shaped(self.shape));
        }
        let mut whole = Tensor::try_zeros(dtype, self.shape)?;
        let out = whole.bytes_mut();
        for (result, places) in parts {
            let mut rest = result.bytes();
            for place in places {
                let piece = rest.split_off(..place.len() * size).unwrap_or_default();
                out[place.start * size..place.end * size].copy_from_slice(piece);
            }
        }
        Ok(whole)
    }
}

impl Tensor {
    /// Any value, as a result that [`Results::deserialize`] gives back.
    ///
    /// # Panics
    /// If its `Serialize` fails.
    pub fn serialize(value: &impl Serialize) -> Self {
        Self::from_slice(&postcard::to_vec(value).expect("the result can be serialized"))
    }
}

fn unusable(cause: impl ToString) -> Refusal {
    let cause = format!("the results of the nodes cannot be merged: {}", cause.to_string());
    RefusalKind::Invalid.because(cause)
}
