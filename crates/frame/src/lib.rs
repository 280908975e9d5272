//! Named n-dimensional arrays to bytes and back, without a copy.
//!
//! An [`Encoder`] writes arrays of any strides to an [`std::io::Write`]. A [`Frame`] checks the
//! received bytes once and then lends `ndarray` views of them.
//!
//! ```
//! use ndwire_frame::ndarray::array;
//! use ndwire_frame::{AlignedBytes, Encoder, Frame, Part};
//!
//! let image = array![[1.0f32, 2.0], [3.0, 4.0]];
//! let bytes: AlignedBytes = Encoder::new(&[Part::new("image", &image.t())])?.to_bytes();
//!
//! let frame = Frame::decode(&bytes)?;
//! assert_eq!(frame.get("image")?.view::<f32>()?, image.t().into_dyn());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

#[cfg(not(all(target_endian = "little", target_pointer_width = "64")))]
compile_error!("ndwire casts little-endian bytes in place and needs a 64-bit little-endian target");

mod address;
mod aligned;
mod array;
mod decode;
mod dtype;
mod encode;
mod error;
mod gather;
mod layout;
mod limits;
pub mod opaque;
mod source;

pub use address::{Address, Axes};
pub use aligned::AlignedBytes;
pub use array::Array;
pub use decode::{Arrays, Frame};
pub use dtype::{DType, Element};
pub use encode::{Encoder, Part};
pub use error::{ArrayError, DecodeError, EncodeError, UnknownDType};
pub use half::{bf16, f16};
pub use layout::{ALIGNMENT, MAX_META_LEN, MAX_NAME_LEN};
pub use limits::{Limits, MAX_ARRAYS, MAX_RANK};
pub use num_complex::{Complex32, Complex64};
pub use source::Source;
pub use {half, ndarray};
