//! `Message`: what a subscriber or a follower receives.

use std::ops::Range;
use std::sync::OnceLock;
use std::time::UNIX_EPOCH;

use ndwire_frame::{ALIGNMENT, Address, Array, DecodeError, Frame};
use ndwire_params::Version;
use pyo3::exceptions::{PyKeyError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyIterator, PyMemoryView, PyString};

use crate::arrays::{Contents, Expected, Memory, Targets};
use crate::errors::{Failure, invalid};
use crate::version::FollowedVersion;

/// Bytes that are sent with metadata need a frame, where they are an array of this name.
pub const BYTES_NAME: &str = "<bytes>";
const VERSION_HAS_NO_BYTES: &str = "a version has arrays, and no bytes";

#[pyclass(frozen, mapping, module = "ndwire")]
pub struct Message {
    body: Body,
    outline: OnceLock<Outline>,
    only_array: OnceLock<Py<PyAny>>,
    arrays: OnceLock<Py<PyDict>>,
}

enum Body {
    Stream(Py<Memory>),
    Version(FollowedVersion),
}

/// What a frame has beside its arrays. It is empty for plain bytes and for a version.
#[derive(Default)]
struct Outline {
    is_frame: bool,
    meta: Range<usize>,
    sent_at: Option<f64>,
}

impl Outline {
    fn of(message: &[u8]) -> PyResult<Self> {
        let frame = match Frame::decode(message) {
            Ok(frame) => frame,
            // A few bytes may look like the start of a frame.
            Err(error) if error == DecodeError::NotAFrame || message.len() < ALIGNMENT => {
                return Ok(Self::default());
            }
            Err(error) => return Err(invalid(error)),
        };
        let start = frame.meta().as_ptr().addr() - message.as_ptr().addr();
        let sent_at = frame.sent_at().duration_since(UNIX_EPOCH).ok().map(|it| it.as_secs_f64());
        Ok(Self { is_frame: true, meta: start..start + frame.meta().len(), sent_at })
    }
}

/// What `make` gave the first time. It runs outside the cell, since it may let go of the GIL.
fn cached<T>(cell: &OnceLock<T>, make: impl FnOnce() -> PyResult<T>) -> PyResult<&T> {
    match cell.get() {
        Some(known) => Ok(known),
        None => make().map(|made| cell.get_or_init(|| made)),
    }
}

impl Message {
    /// The outcome of a receive, for Python.
    pub fn of(
        py: Python<'_>,
        received: Result<Contents, Failure>,
    ) -> PyResult<Result<Self, Failure>> {
        Ok(match received {
            Ok(contents) => Ok(Self::new(Body::Stream(Py::new(py, Memory(contents))?))),
            Err(failure) => Err(failure),
        })
    }

    pub fn of_version(version: FollowedVersion) -> Self {
        Self::new(Body::Version(version))
    }

    fn new(body: Body) -> Self {
        let (outline, only_array, arrays) = Default::default();
        Self { body, outline, only_array, arrays }
    }

    /// `None` for a version.
    fn get_stream_message(&self) -> Option<&ndwire_transport::Message> {
        let Body::Stream(memory) = &self.body else { return None };
        if let Contents::Message(message) = &memory.get().0 { Some(message) } else { None }
    }

    fn get_stream_memory<'py>(&self, py: Python<'py>) -> PyResult<&Bound<'py, Memory>> {
        match &self.body {
            Body::Stream(memory) => Ok(memory.bind(py)),
            Body::Version(_) => Err(invalid(VERSION_HAS_NO_BYTES)),
        }
    }

    fn outline(&self) -> PyResult<&Outline> {
        let decode = || self.get_stream_message().map(|it| Outline::of(it)).transpose();
        cached(&self.outline, || decode().map(Option::unwrap_or_default))
    }

    fn by_name<'py>(&self, py: Python<'py>) -> PyResult<&Bound<'py, PyDict>> {
        let memory = match &self.body {
            Body::Stream(memory) => memory.bind(py),
            Body::Version(version) => return version.get_all(py),
        };
        let decode = || match self.outline()?.is_frame {
            true => Memory::by_name(memory).map(Bound::unbind),
            false => Ok(PyDict::new(py).unbind()),
        };
        Ok(cached(&self.arrays, decode)?.bind(py))
    }

    /// A dict with the names of its arrays as keys.
    fn get_names<'py>(&self, py: Python<'py>) -> PyResult<&Bound<'py, PyDict>> {
        match &self.body {
            Body::Stream(_) => self.by_name(py),
            Body::Version(version) => version.get_names(py),
        }
    }

    fn find<'py>(&self, name: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
        match &self.body {
            Body::Stream(_) => self.by_name(name.py())?.get_item(name),
            Body::Version(version) => version.get(name),
        }
    }
}

#[pymethods]
impl Message {
    #[getter]
    fn array(&self, py: Python<'_>) -> PyResult<&Py<PyAny>> {
        cached(&self.only_array, || match &self.body {
            Body::Stream(memory) => Memory::single(memory.bind(py)).map(Bound::unbind),
            Body::Version(version) => version.get_single(py).map(Bound::unbind),
        })
    }

    #[getter]
    fn data<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, payload(&self.get_stream_memory(py)?.get().0)?))
    }

    #[getter]
    fn buffer<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyMemoryView>> {
        PyMemoryView::from(&Memory::bytes(self.get_stream_memory(py)?, payload)?)
    }

    #[getter]
    fn meta<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let json = match self.get_stream_message() {
            Some(message) => &message[self.outline()?.meta.clone()],
            None => &[],
        };
        if json.is_empty() {
            return Ok(PyDict::new(py).into_any());
        }
        crate::json::loads(py, json).map_err(|error| {
            match error.is_instance_of::<PyValueError>(py) {
                true => invalid(format!("its metadata is not JSON: {}", error.value(py))),
                false => error,
            }
        })
    }

    #[getter]
    fn sent_at(&self) -> PyResult<Option<f64>> {
        Ok(self.outline()?.sent_at)
    }

    #[getter]
    fn skipped(&self) -> u64 {
        match &self.body {
            Body::Stream(_) => self.get_stream_message().map_or(0, |message| message.skipped()),
            Body::Version(version) => version.inspect(Version::skipped),
        }
    }

    #[getter]
    fn version(&self) -> Option<u64> {
        let Body::Version(version) = &self.body else { return None };
        Some(version.inspect(Version::number))
    }

    #[getter]
    fn source(&self) -> Option<String> {
        Some(self.get_stream_message()?.source().address.to_string())
    }

    #[pyo3(signature = (out, *, strict = true))]
    fn copy_to<'py>(&self, out: Bound<'py, PyAny>, strict: bool) -> PyResult<Bound<'py, PyAny>> {
        match &self.body {
            Body::Stream(memory) => {
                let arrays = memory.get().0.arrays()?;
                copy_arrays(&arrays, arrays.iter().map(Into::into), &out, strict)?;
            }
            Body::Version(followed) => {
                let version = followed.share();
                let (tensors, arrays): (Vec<_>, Vec<_>) = version.tensors().unzip();
                copy_arrays(&arrays, tensors.into_iter().map(Into::into), &out, strict)?;
                followed.adapter.track_module(&out)?;
            }
        }
        Ok(out)
    }

    fn __getitem__<'py>(&self, name: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let missing = || PyKeyError::new_err((name.clone().unbind(),));
        self.find(name)?.ok_or_else(missing)
    }

    #[pyo3(signature = (name, default = None, /))]
    fn get<'py>(
        &self,
        name: &Bound<'py, PyAny>,
        default: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        Ok(self.find(name)?.or(default))
    }

    fn __contains__(&self, name: &Bound<'_, PyAny>) -> PyResult<bool> {
        self.get_names(name.py())?.contains(name)
    }

    fn __iter__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyIterator>> {
        self.get_names(py)?.try_iter()
    }

    fn __len__(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.get_names(py)?.len())
    }

    /// One without arrays is still a message.
    fn __bool__(&self) -> bool {
        true
    }

    fn keys<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.get_names(py)?.call_method0("keys")
    }

    fn values<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.by_name(py)?.call_method0("values")
    }

    fn items<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.by_name(py)?.call_method0("items")
    }

    fn __repr__<'py>(&self, py: Python<'py>) -> Bound<'py, PyString> {
        let contents = match &self.body {
            Body::Version(version) => version.inspect(|version| format!("{version:?}")),
            Body::Stream(memory) => match (self.get_stream_message(), memory.get().0.arrays()) {
                (Some(message), Err(_)) => format!("{message:?}"),
                (_, arrays) => format!("{:?}", arrays.unwrap_or_default()),
            },
        };
        PyString::new(py, &format!("<ndwire.Message {contents}>"))
    }
}

fn copy_arrays<'a>(
    arrays: &[Array<'_>],
    descriptions: impl ExactSizeIterator<Item = Expected<'a>>,
    out: &Bound<'_, PyAny>,
    is_strict: bool,
) -> PyResult<()> {
    if let Some(part) = arrays.iter().find(|array| array.address() != Address::Whole) {
        return Err(invalid(format!("{:?} is not a whole tensor", part.name())));
    }
    let mut targets = Targets::new(out, descriptions, is_strict)?;
    targets.check_outside(arrays)?;
    out.py().detach(|| targets.copy_from(arrays));
    targets.finish(out.py())
}

/// The bytes that were given to `send`, or else the whole frame.
fn payload(contents: &Contents) -> PyResult<&[u8]> {
    let Contents::Message(message) = contents else {
        return Err(invalid(VERSION_HAS_NO_BYTES));
    };
    let wrapped = Frame::decode(message).ok().and_then(|frame| frame.single().ok());
    Ok(wrapped.filter(|array| array.name() == BYTES_NAME).map_or(message, |array| array.bytes()))
}
