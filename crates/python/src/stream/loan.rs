//! `Loan`: a message that is filled in place.

use std::io::{self, Cursor, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use ndwire_frame::{DType, Encoder, Part, Source};
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;

use super::Publisher;
use crate::arrays::{Dtype, Fillable, Shape, Values};
use crate::errors::{Failure, invalid};
use crate::handle::Timeout;
use crate::json;

#[pyclass(frozen, mapping, module = "ndwire")]
pub struct Loan {
    publisher: Py<Publisher>,
    names: Vec<String>,
    fillable: Fillable,
    timeout: Timeout,
    is_sent: AtomicBool,
}

/// An array that has no values yet.
struct Blank {
    name: String,
    dtype: DType,
    shape: Vec<usize>,
}

impl Source for Blank {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn write_elements(&self, _: &mut dyn Write) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl Blank {
    fn all(shape: &Bound<'_, PyAny>, dtype: Option<Dtype>) -> PyResult<Vec<Self>> {
        let blank = |name, (Shape(shape), Dtype(dtype))| Self { name, dtype, shape };
        if let Some(dtype) = dtype {
            return Ok(vec![blank(String::new(), (shape.extract()?, dtype))]);
        }
        let usage = "borrow takes a shape and a dtype, or a dict of such pairs";
        let pairs = Values::by_name(shape)?.ok_or_else(|| invalid(usage))?;
        let named = |(name, pair): (Bound<'_, PyAny>, Bound<'_, PyAny>)| {
            Ok(blank(Values::name(&name)?.to_string(), pair.extract()?))
        };
        pairs.iter().map(named).collect()
    }
}

impl Loan {
    pub fn new(
        publisher: Py<Publisher>,
        shape: &Bound<'_, PyAny>,
        dtype: Option<Dtype>,
        meta: Option<&Bound<'_, PyAny>>,
        timeout: Timeout,
    ) -> PyResult<Self> {
        let (blanks, meta) = (Blank::all(shape, dtype)?, meta.map(json::dumps).transpose()?);
        let (lender, mut ranges) = (publisher.get(), Vec::new());
        let loan = lender.handle.call(shape.py(), timeout, |publication| {
            let parts = Vec::from_iter(blanks.iter().map(|it| Part::new(&it.name, it)));
            let meta = meta.as_deref().unwrap_or_default();
            let frame = Encoder::new(&parts)?.with_meta(meta.as_bytes())?;
            let mut loan = publication.loan(frame.encoded_len(), lender.deadline(timeout))?;
            let mut out = Cursor::new(loan.bytes_mut().unwrap_or_default());
            frame.write_around(&mut out, |out, index| {
                let Blank { dtype, shape, .. } = &blanks[index];
                let start = out.position() as usize;
                let end = start + dtype.byte_len(shape).map_err(io::Error::other)?;
                ranges.push(start..end);
                out.set_position(end as u64);
                Ok(())
            })?;
            Ok::<_, Failure>(loan)
        })?;
        let arrays = blanks.iter().zip(ranges).map(|(it, range)| (it.dtype, &*it.shape, range));
        let fillable = Fillable::new(shape.py(), loan, arrays)?;
        let names = blanks.into_iter().map(|blank| blank.name).collect();
        Ok(Self { publisher, names, fillable, timeout, is_sent: AtomicBool::new(false) })
    }
}

#[pymethods]
impl Loan {
    #[getter]
    fn array(&self, py: Python<'_>) -> PyResult<&Py<PyAny>> {
        match self.names.len() {
            1 => self.fillable.array(py, 0),
            count => Err(invalid(format!("it has {count} arrays, not one; pick by name"))),
        }
    }

    fn __getitem__(&self, py: Python<'_>, name: &str) -> PyResult<&Py<PyAny>> {
        let place = self.names.iter().position(|it| it == name);
        self.fillable.array(py, place.ok_or_else(|| PyKeyError::new_err(name.to_owned()))?)
    }

    fn send(&self, py: Python<'_>) -> PyResult<()> {
        let publisher = self.publisher.get();
        let (is_frozen, deadline) = (self.fillable.freeze(py), publisher.deadline(self.timeout));
        publisher.handle.call(py, self.timeout, |publication| {
            match is_frozen {
                _ if self.is_sent.load(Ordering::Relaxed) => {}
                true => publication.send_loan(&mut self.fillable.loan(), deadline)?,
                false => publication.send_loan_copy(&self.fillable.loan(), deadline)?,
            }
            self.is_sent.store(true, Ordering::Relaxed);
            Ok::<_, Failure>(())
        })
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __exit__(
        &self,
        _class: &Bound<'_, PyAny>,
        exception: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        if exception.is_none() { self.send(exception.py()) } else { Ok(()) }
    }
}
