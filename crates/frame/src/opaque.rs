//! Floats of 8 bits or fewer. They are carried bit for bit, and have no arithmetic.

use bytemuck::{Pod, Zeroable};

macro_rules! opaque_bytes {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(pub u8);
    )*};
}

opaque_bytes! {
    /// The bits of a `float8_e4m3fn`.
    F8E4M3;
    /// The bits of a `float8_e5m2`.
    F8E5M2;
    /// The bits of a `float8_e8m0fnu`, the scale of the microscaling formats.
    F8E8M0;
    /// The bits of a `float8_e4m3fnuz`.
    F8E4M3Fnuz;
    /// The bits of a `float8_e5m2fnuz`.
    F8E5M2Fnuz;
    /// Two 4-bit floats, as in PyTorch's `float4_e2m1fn_x2`. An array's last axis counts bytes.
    F4E2M1x2;
    /// One byte of packed `float6_e2m3fn` values. An array's last axis counts bytes.
    F6E2M3Packed;
    /// One byte of packed `float6_e3m2fn` values. An array's last axis counts bytes.
    F6E3M2Packed;
}
