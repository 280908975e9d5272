//! The bytes of each message, which depend on its number and on their place in it.

use anyhow::{Result, ensure};
use multiversion::multiversion;

/// Below this, choosing vector code costs more than it saves.
const VECTORS_FROM: usize = 256;

/// Numbers the messages that one end sends.
#[derive(Default)]
pub(crate) struct Filler {
    pub count: u64,
}

impl Filler {
    #[inline]
    pub fn fill(&mut self, bytes: &mut [u8]) {
        let first = first_word(self.count);
        if bytes.len() < VECTORS_FROM {
            fill(bytes, first)
        } else {
            fill_vectors(bytes, first)
        }
        self.count += 1;
    }
}

/// Checks that messages are those of a [`Filler`], in its order.
pub(crate) struct Checker {
    pub count: u64,
    size: usize,
    first_wrong: Option<u64>,
}

impl Checker {
    pub fn new(size: usize) -> Self {
        Self { count: 0, size, first_wrong: None }
    }

    #[inline]
    pub fn check(&mut self, bytes: &[u8]) {
        let first = first_word(self.count);
        let is_right = if bytes.len() < VECTORS_FROM {
            matches(bytes, first)
        } else {
            matches_vectors(bytes, first)
        };
        if !is_right || bytes.len() != self.size {
            self.first_wrong.get_or_insert(self.count);
        }
        self.count += 1;
    }

    #[inline]
    pub fn verdict(&self) -> Result<()> {
        let wrong = self.first_wrong;
        ensure!(wrong.is_none(), "message {} is damaged or out of order", wrong.unwrap_or(0));
        Ok(())
    }
}

#[inline]
fn first_word(number: u64) -> u64 {
    number.wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

#[inline(always)]
fn fill(bytes: &mut [u8], first: u64) {
    let (words, rest) = bytes.as_chunks_mut();
    for (index, word) in words.iter_mut().enumerate() {
        *word = first.wrapping_add(index as u64).to_le_bytes();
    }
    rest.iter_mut().zip(first.to_be_bytes()).for_each(|(byte, value)| *byte = value);
}

#[inline(always)]
fn matches(bytes: &[u8], first: u64) -> bool {
    let (words, rest) = bytes.as_chunks();
    let mut difference = 0;
    for (index, word) in words.iter().enumerate() {
        difference |= u64::from_le_bytes(*word) ^ first.wrapping_add(index as u64);
    }
    difference == 0 && rest.iter().zip(first.to_be_bytes()).all(|(byte, value)| *byte == value)
}

#[multiversion(targets = "simd")]
fn fill_vectors(bytes: &mut [u8], first: u64) {
    fill(bytes, first);
}

#[multiversion(targets = "simd")]
fn matches_vectors(bytes: &[u8], first: u64) -> bool {
    matches(bytes, first)
}
