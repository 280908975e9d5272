//! The arguments of functions that run on the nodes.

use ndwire_frame::Axes;
use ndwire_params::function::Mapping;
use ndwire_params::{Scalar, Selection};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyComplex, PyDict};
use serde::de::DeserializeOwned;
use serde::de::value::{Error, StrDeserializer};

use crate::arrays::Ids;
use crate::errors::{OrRaise, invalid};
use crate::options::Keywords;

/// An `int`, a `float` or a `complex`.
#[derive(Clone, Copy)]
pub struct Number(pub Scalar);

impl FromPyObject<'_, '_> for Number {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(integer) = object.extract() {
            return Ok(Self(Scalar::Int(integer)));
        }
        // Any number has these, and NumPy's complex ones would drop a part to become floats.
        let part = |name| object.getattr(name).and_then(|part| part.extract::<f64>());
        Ok(Self(match (part("real"), part("imag")) {
            (Ok(re), Ok(im)) if im != 0.0 => Scalar::Complex(re, im),
            (Ok(re), _) => Scalar::Float(re),
            _ => Scalar::Float(object.extract()?),
        }))
    }
}

impl<'py> IntoPyObject<'py> for Number {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self.0 {
            Scalar::Int(value) => value.into_bound_py_any(py),
            Scalar::Float(value) => value.into_bound_py_any(py),
            Scalar::Complex(re, im) => Ok(PyComplex::from_doubles(py, re, im).into_any()),
        }
    }
}

/// The variant of a plain enum that has this name.
pub fn named<T: DeserializeOwned>(name: &str) -> PyResult<T> {
    T::deserialize(StrDeserializer::<Error>::new(name)).map_err(invalid)
}

pub fn mapping(name: &str, arguments: &[Number]) -> PyResult<Mapping> {
    Mapping::named(name, &Vec::from_iter(arguments.iter().map(|number| number.0))).or_raise()
}

/// The keywords that say which elements a function is about.
pub struct Scope {
    pub tensor: String,
    chosen: Chosen,
}

enum Chosen {
    Whole,
    Along(Axes, u64),
    Rows(Ids),
    Columns(Ids),
    Elements(Ids),
}

impl Scope {
    pub fn new(keywords: Option<Bound<'_, PyDict>>) -> PyResult<Self> {
        let keywords = Keywords::new(keywords);
        let along = match (keywords.take::<Vec<isize>>("along")?, keywords.take("index")?) {
            (Some(axes), Some(index)) => Some(Chosen::Along(Axes::new(&axes).or_raise()?, index)),
            (None, None) => None,
            _ => return Err(invalid("along= and index= go together")),
        };
        let elements = keywords.take::<Ids>("elements")?;
        if elements.as_ref().is_some_and(|it| !matches!(it.shape(), [_, 2] | [0])) {
            return Err(invalid("elements= lists pairs of a row and a column"));
        }
        let rows = keywords.take("rows")?.map(Chosen::Rows);
        let columns = keywords.take("columns")?.map(Chosen::Columns);
        let mut given =
            [along, rows, columns, elements.map(Chosen::Elements)].into_iter().flatten();
        let chosen = given.next().unwrap_or(Chosen::Whole);
        if given.next().is_some() {
            return Err(invalid("give only one of rows=, columns=, elements= and along="));
        }
        let tensor = keywords.take("tensor")?.unwrap_or_default();
        keywords.finish().map(|()| Self { tensor, chosen })
    }

    pub fn selection(&self) -> Selection<'_> {
        match &self.chosen {
            Chosen::Whole => Selection::Whole,
            &Chosen::Along(axes, index) => Selection::Along { axes, index },
            Chosen::Rows(ids) => Selection::Rows(ids.as_slice()),
            Chosen::Columns(ids) => Selection::Columns(ids.as_slice()),
            Chosen::Elements(ids) => Selection::Elements(ids.as_slice().as_chunks().0),
        }
    }
}
