//! The arguments of a send, as a message.

use ndwire_frame::{Array, DType, Encoder, Part, Source};
use ndwire_transport::{Deadline, Publication};
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::{PyByteArray, PyBytes, PyMemoryView};

use crate::arrays::{Given, Values};
use crate::errors::Failure;
use crate::json;
use crate::message::BYTES_NAME;

pub struct Outgoing {
    body: Body,
    meta: Option<PyBackedStr>,
}

enum Body {
    Bytes(PyBackedBytes),
    /// As an array, which keeps the buffer from being resized.
    Buffer(Given),
    Arrays(Values),
}

impl Outgoing {
    pub fn new(data: &Bound<'_, PyAny>, meta: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        let body = if let Ok(bytes) = data.cast_exact::<PyBytes>() {
            Body::Bytes(bytes.clone().into())
        } else if data.is_instance_of::<PyBytes>()
            || data.is_exact_instance_of::<PyByteArray>()
            || data.is_exact_instance_of::<PyMemoryView>()
        {
            Body::Buffer(Given::new(
                &crate::arrays::helpers(data.py())?.call_method1("as_bytes", (data,))?,
            )?)
        } else {
            Body::Arrays(Values::new(data, None)?)
        };
        Ok(Self { body, meta: meta.map(json::dumps).transpose()? })
    }

    /// False if it is longer than `limit`, and so was not sent.
    pub fn send(
        &self,
        publication: &mut Publication,
        deadline: Deadline,
        limit: usize,
    ) -> Result<bool, Failure> {
        let mut send_frame = |parts: &[Part<'_>]| {
            let meta = self.meta.as_deref().unwrap_or_default();
            let frame = Encoder::new(parts)?.with_meta(meta.as_bytes())?;
            let len = frame.encoded_len();
            if len <= limit {
                publication.send_with(len, deadline, |out| frame.write_to(out))?;
            }
            Ok(len <= limit)
        };
        let bytes = match &self.body {
            Body::Arrays(values) => return send_frame(&values.parts()),
            Body::Bytes(bytes) => bytes,
            Body::Buffer(buffer) => buffer.packed().unwrap_or_default(),
        };
        if self.meta.is_some() {
            return send_frame(&[
                (&Array::new(BYTES_NAME, DType::U8, &[bytes.len()], bytes)?).into()
            ]);
        }
        if bytes.len() <= limit {
            publication.send(bytes, deadline)?;
        }
        Ok(bytes.len() <= limit)
    }
}
