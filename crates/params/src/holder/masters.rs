//! The `f32` master values of a tensor of half floats.
//!
//! A rule steps the masters, and the published values are those rounded. They are allocated by the
//! first such step, so a model that is only `set` does not pay for them.

use ndwire_frame::DType;

use super::{Holder, Region, Stretch};
use crate::Values;
use crate::number::{self, sum_dtype};

impl Holder {
    pub(crate) fn has_masters(&self) -> bool {
        self.masters.is_some()
    }

    /// Whether it is of half floats and has no masters yet.
    pub(crate) fn lacks_masters(&self) -> bool {
        !self.has_masters() && sum_dtype(self.spec().dtype) != self.spec().dtype
    }

    /// Starts the masters from the values, if it [lacks](Self::lacks_masters) them.
    pub(crate) fn allocate_masters(&mut self) {
        if self.lacks_masters() {
            self.masters = Some(self.values.widen(self.spec().dtype));
        }
    }

    /// Overwrites the masters in `region` with saved ones, except where the values were edited since.
    pub(crate) fn load_masters(&mut self, region: &Region, masters: Values<'_>) {
        self.allocate_masters();
        self.modify_by(region, masters, |stretch| {
            stretch.masters.copy_from_slice(masters.slice(stretch.elements).bytes);
            number::reconcile_masters(
                stretch.masters,
                Values { dtype: stretch.dtype, bytes: stretch.bytes },
            );
        });
    }

    /// Makes the masters in `region` equal to the values, which have been replaced.
    pub(crate) fn reset_masters(&mut self, region: &Region) {
        if self.has_masters() {
            self.modify_by(
                region,
                Values::of::<u8>(&[]),
                |Stretch { dtype, bytes, masters, .. }| {
                    number::copy(DType::F32, masters, Values { dtype, bytes });
                },
            );
        }
    }
}

impl Stretch<'_> {
    /// Has `change` work on the masters, if there are any, and rounds them into the values.
    #[inline(always)]
    pub(crate) fn change_masters(self, change: impl FnOnce(Stretch<'_>)) {
        let Self { dtype, bytes, masters, state, offset, elements } = self;
        let has_masters = !masters.is_empty();
        change(Stretch {
            dtype: if has_masters { DType::F32 } else { dtype },
            bytes: if has_masters { masters } else { bytes },
            masters: &mut [],
            state,
            offset,
            elements,
        });
        if has_masters {
            number::copy(dtype, bytes, Values { dtype: DType::F32, bytes: masters });
        }
    }

    /// Has `change` work on the values. An element that it leaves unchanged keeps its master.
    #[inline(always)]
    pub(super) fn change_values(self, change: impl FnOnce(Stretch<'_>)) {
        let Self { dtype, bytes, masters, state, offset, elements } = self;
        change(Stretch { dtype, bytes, masters: &mut [], state, offset, elements });
        if !masters.is_empty() {
            number::reconcile_masters(masters, Values { dtype, bytes });
        }
    }
}
