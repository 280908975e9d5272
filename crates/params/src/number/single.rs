//! The floats whose arithmetic is done in `f32`.
//!
//! `half` converts an `f16` with a call that cannot be inlined. These conversions have no call and
//! no branch, so a loop over them is vector code.

use bytemuck::Pod;
use ndwire_frame::{bf16, f16};

/// The bits of fraction that an `f32` has and an `f16` lacks.
const EXTRA_BITS: u32 = f32::MANTISSA_DIGITS - f16::MANTISSA_DIGITS;
/// The difference of their exponents' biases, where an `f32` has its exponent.
const REBIAS: u32 = (127 - 15) << 23;
/// As the bits of an `f32`: the least normal `f16`, and the first power of two above the greatest.
const LEAST_NORMAL: u32 = REBIAS + (1 << 23);
const OVERFLOW: u32 = REBIAS + (31 << 23);

pub(crate) trait Single: Pod {
    fn to_single(self) -> f32;
    /// Rounds to the nearest, and a tie to even.
    fn from_single(value: f32) -> Self;
}

impl Single for f32 {
    #[inline(always)]
    fn to_single(self) -> f32 {
        self
    }

    #[inline(always)]
    fn from_single(value: f32) -> Self {
        value
    }
}

impl Single for bf16 {
    #[inline(always)]
    fn to_single(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn from_single(value: f32) -> Self {
        let bits = if value.is_nan() { f32::NAN } else { value }.to_bits();
        Self::from_bits(rounded(bits, 16) as u16)
    }
}

impl Single for f16 {
    #[inline(always)]
    fn to_single(self) -> f32 {
        let bits = u32::from(self.to_bits());
        let normal = ((bits & 0x7FFF) << EXTRA_BITS) + REBIAS;
        // A subnormal is given the leading one that it lacks, which is then subtracted.
        let subnormal = f32::from_bits(normal | LEAST_NORMAL) - f32::from_bits(LEAST_NORMAL);
        let finite = if normal < LEAST_NORMAL { subnormal.to_bits() } else { normal };
        let magnitude = if normal < OVERFLOW { finite } else { normal + REBIAS };
        f32::from_bits((bits & 0x8000) << 16 | magnitude)
    }

    #[inline(always)]
    fn from_single(value: f32) -> Self {
        let bits = value.abs().to_bits();
        let normal = rounded(bits.min(OVERFLOW).wrapping_sub(REBIAS), EXTRA_BITS);
        // The last place of a half is the least subnormal, so the addition does the rounding.
        let subnormal = (value.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
        let number = if bits < LEAST_NORMAL { subnormal } else { normal };
        let magnitude = if value.is_nan() { Self::NAN.to_bits().into() } else { number };
        Self::from_bits((value.to_bits() >> 16 & 0x8000 | magnitude) as u16)
    }
}

/// `bits` without their last `count`.
#[inline(always)]
fn rounded(bits: u32, count: u32) -> u32 {
    bits.wrapping_add((1 << (count - 1)) - 1 + (bits >> count & 1)) >> count
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_same(ours: f32, theirs: f32) {
        let is_same = ours.to_bits() == theirs.to_bits() || (ours.is_nan() && theirs.is_nan());
        assert!(is_same, "{ours:e} is not {theirs:e}");
    }

    #[test]
    fn every_half_float_widens_as_in_the_library() {
        for bits in 0..=u16::MAX {
            assert_same(f16::from_bits(bits).to_single(), f16::from_bits(bits).to_f32());
            assert_same(bf16::from_bits(bits).to_single(), bf16::from_bits(bits).to_f32());
        }
    }

    #[test]
    fn every_tie_and_its_neighbours_round_as_in_the_library() {
        let ties = (0..=u32::MAX).step_by(1 << (EXTRA_BITS - 1));
        for bits in ties.flat_map(|tie| [tie.wrapping_sub(1), tie, tie + 1]) {
            let value = f32::from_bits(bits);
            assert_same(f16::from_single(value).to_f32(), f16::from_f32(value).to_f32());
            assert_same(bf16::from_single(value).to_f32(), bf16::from_f32(value).to_f32());
        }
    }
}
