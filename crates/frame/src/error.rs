//! What can be wrong with an array or a frame.

use thiserror::Error;

use crate::layout::VERSION;
use crate::{DType, MAX_META_LEN, MAX_NAME_LEN};

/// A name that is not that of a [`DType`].
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[error("{0:?} is not an element type; the types are {types}", types = type_names())]
pub struct UnknownDType(pub String);

fn type_names() -> String {
    DType::ALL.iter().map(|dtype| dtype.name()).collect::<Vec<_>>().join(", ")
}

/// An array that cannot be made or viewed as asked.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's message explains it and its fields")]
#[non_exhaustive]
pub enum ArrayError {
    #[error("an array has {rank} axes; the limit is {limit}")]
    TooManyAxes { rank: usize, limit: u8 },
    #[error("the size of a {dtype} array of shape {shape:?} overflows")]
    Overflow { dtype: DType, shape: Vec<usize> },
    #[error("a {dtype} array of shape {shape:?} takes {expected} bytes, not {actual}")]
    WrongLength { dtype: DType, shape: Vec<usize>, expected: usize, actual: usize },
    #[error("the array holds {held}, not {asked}")]
    WrongType { held: DType, asked: DType },
    #[error("the array's bytes are not aligned for {0}")]
    Misaligned(DType),
    #[error("a bool array holds a byte that is neither 0 nor 1")]
    InvalidBool,
    #[error("a sub-tensor must span at least one axis")]
    NoAxes,
    #[error("axis {axis} does not exist in a tensor with {rank} axes")]
    NoSuchAxis { axis: isize, rank: usize },
    #[error("{rows} rows are named for an array of shape {shape:?}; its first axis must match")]
    WrongRowCount { rows: usize, shape: Vec<usize> },
    #[error("there is no array named {name:?}; the frame has {present:?}")]
    NoSuchArray { name: String, present: Vec<String> },
    #[error("one array was expected, and the frame has {0}")]
    NotSingle(usize),
}

/// Arrays that do not make a frame.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's message explains it and its fields")]
#[non_exhaustive]
pub enum EncodeError {
    #[error("{count} arrays do not fit in one frame; the limit is {limit}")]
    TooManyArrays { count: usize, limit: u32 },
    #[error("an array's name is {0} bytes long; the limit is {MAX_NAME_LEN}")]
    NameTooLong(usize),
    #[error("the metadata is {0} bytes long; the limit is {MAX_META_LEN}")]
    MetaTooLong(usize),
    #[error("two arrays are named {0:?}")]
    RepeatedName(String),
    #[error("the total size of the arrays overflows")]
    Overflow,
    #[error(transparent)]
    Array(#[from] ArrayError),
}

/// Bytes that are not a frame.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's message explains it and its fields")]
#[non_exhaustive]
pub enum DecodeError {
    #[error("the message is not an ndwire frame: it lacks the magic number")]
    NotAFrame,
    #[error("the frame has format version {0}, and this program reads version {VERSION}")]
    UnknownVersion(u16),
    #[error("the frame sets unknown flags {0:#x}")]
    UnknownFlags(u16),
    #[error("an array has the unknown element type {0}")]
    UnknownDType(u8),
    #[error("an array has the unknown address kind {0}")]
    UnknownAddress(u8),
    #[error("the frame is cut short: {what} takes {needed} bytes and {left} are left")]
    Truncated { what: &'static str, needed: usize, left: usize },
    #[error("{0} bytes of the frame belong to nothing")]
    SpareBytes(usize),
    #[error("the frame claims {count} arrays; the limit is {limit}")]
    TooManyArrays { count: u32, limit: u32 },
    #[error("an array's name is not UTF-8 of at most {MAX_NAME_LEN} bytes")]
    InvalidName,
    #[error("two arrays are named {0:?}")]
    RepeatedName(String),
    #[error("the frame does not start on an 8-byte boundary; copy it into AlignedBytes")]
    Misaligned,
    #[error(transparent)]
    Array(#[from] ArrayError),
}
