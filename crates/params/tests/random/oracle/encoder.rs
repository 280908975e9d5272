//! What is left of a push once it is encoded.

use std::collections::HashMap;

use ndwire_params::frame::DType;
use ndwire_params::{Encoding, Init, TensorSpec};

use super::{Cell, Sheet};
use crate::number::Number;
use crate::pick::Patch;

/// That of one handle.
#[derive(Default)]
pub struct Encoder {
    pub encoding: Encoding,
    remainders: HashMap<usize, Sheet>,
}

impl Encoder {
    pub fn encode(&mut self, spec: &TensorSpec, patch: &mut Patch) {
        match self.encoding {
            _ if spec.dtype != DType::F32 => {}
            Encoding::Bf16 => patch.values.mapv_inplace(|it| it.stored_as(DType::BF16)),
            Encoding::F16 => patch.values.mapv_inplace(|it| it.stored_as(DType::F16)),
            Encoding::Threshold(threshold) => {
                let zeros = || Sheet::new(&spec.clone().with_init(Init::Zeros));
                let remainder = self.remainders.entry(patch.tensor).or_insert_with(zeros);
                let (threshold, mut values) = (f64::from(threshold), patch.values.iter_mut());
                remainder.change(&patch.pick, |_, kept| {
                    let value = values.next().unwrap();
                    let owed = kept.value.real() + value.real();
                    let sent =
                        if owed.abs() >= threshold { threshold * owed.signum() } else { 0.0 };
                    *value = Number::Real(sent);
                    Cell::exact(Number::Real(owed - sent))
                });
            }
            _ => {}
        }
    }
}
