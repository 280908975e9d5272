//! Little-endian fields, one after another.

use bytemuck::Pod;

use super::Malformed;

pub(super) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..len).ok_or(Malformed::Truncated)
    }

    pub fn take<T: Pod>(&mut self) -> Result<T, Malformed> {
        self.bytes(size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }
}

/// Appends each value's bytes to a `Vec<u8>`.
macro_rules! put {
    ($out:expr; $($value:expr),+ $(,)?) => {{
        $($out.extend_from_slice(bytemuck::bytes_of(&$value));)+
    }};
}
pub(super) use put;
