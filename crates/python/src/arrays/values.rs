//! What users pass as arrays: one, or several by name, each whole or a part of a tensor.

use ndwire_frame::{Address, Axes, DType, Part, Source};
use numpy::PyUntypedArray;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyTuple};
use smallvec::SmallVec;

use super::{Given, helpers};
use crate::errors::{OrRaise, invalid};

#[derive(Default)]
pub struct Values(SmallVec<Named, 1>);

struct Named {
    name: Option<PyBackedStr>,
    values: Given,
    place: Place,
}

enum Place {
    Whole,
    Along(Axes, u64),
    Rows(Ids),
}

impl Values {
    /// A lone array is named `tensor`, if that is given.
    pub fn new(object: &Bound<'_, PyAny>, tensor: Option<PyBackedStr>) -> PyResult<Self> {
        Self::collect(object, tensor, |_| true)
    }

    /// Like [`new`](Self::new), but skips None, the gradient of a frozen or unused parameter.
    pub fn new_update(object: &Bound<'_, PyAny>, tensor: Option<PyBackedStr>) -> PyResult<Self> {
        Self::collect(object, tensor, |entry| !entry.is_none())
    }

    fn collect(
        object: &Bound<'_, PyAny>,
        tensor: Option<PyBackedStr>,
        is_included: impl Fn(&Bound<'_, PyAny>) -> bool,
    ) -> PyResult<Self> {
        match (Self::by_name(object)?, tensor) {
            (None, tensor) => Ok(Self([Named::new(tensor, object)?].into())),
            (Some(_), Some(_)) => Err(invalid("tensor= names a lone array, not a dict of them")),
            (Some(arrays), None) => {
                let included = arrays.iter().filter(|(_, entry)| is_included(entry));
                let named = included.map(|(name, it)| Named::new(Some(Self::name(&name)?), &it));
                named.collect::<PyResult<_>>().map(Self)
            }
        }
    }

    pub fn rows(
        ids: Ids,
        values: &Bound<'_, PyAny>,
        tensor: Option<PyBackedStr>,
    ) -> PyResult<Self> {
        Ok(Self([Named::rows(tensor, ids, values)?].into()))
    }

    /// The entries of a mapping or of a module's state, in a dict that nobody else changes.
    pub fn by_name<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyDict>>> {
        let py = object.py();
        match object.cast_exact::<PyDict>() {
            Ok(dict) => dict.copy().map(Some),
            Err(_) if object.is_exact_instance_of::<PyUntypedArray>() => Ok(None),
            Err(_) => {
                Ok(helpers(py)?.call_method1(intern!(py, "as_dict"), (object,))?.extract()?)
            }
        }
    }

    pub fn name(key: &Bound<'_, PyAny>) -> PyResult<PyBackedStr> {
        let wrong = |_| PyTypeError::new_err(format!("an array's name must be a str, not {key:?}"));
        key.extract().map_err(wrong)
    }

    pub fn parts(&self) -> SmallVec<Part<'_>, 1> {
        self.0.iter().map(Named::part).collect()
    }
}

impl Named {
    fn new(name: Option<PyBackedStr>, object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = object.py();
        let named = |name| {
            if object.is_exact_instance_of::<PyUntypedArray>() {
                return Ok(Self { name, values: Given::new(object)?, place: Place::Whole });
            }
            let object = helpers(py)?.call_method1(intern!(py, "as_part"), (object,))?;
            let Ok(part) = object.cast::<PyTuple>() else {
                return Ok(Self { name, values: Given::new(&object)?, place: Place::Whole });
            };
            if part.len() == 2 {
                return Self::rows(name, part.get_item(0)?.extract()?, &part.get_item(1)?);
            }
            let (axes, index, values): (Vec<isize>, u64, Bound<'_, PyAny>) = part.extract()?;
            let place = Place::Along(Axes::new(&axes).or_raise()?, index);
            Ok(Self { name, values: Given::new(&values)?, place })
        };
        let copy = name.as_ref().map(|name| name.clone_ref(py));
        named(copy).inspect_err(|error: &PyErr| {
            drop(name.map(|name| error.add_note(py, format!("It is the array {:?}.", &*name))));
        })
    }

    /// Ids in several axes, as for a batch of bags, have their rows in those axes too.
    fn rows(name: Option<PyBackedStr>, ids: Ids, values: &Bound<'_, PyAny>) -> PyResult<Self> {
        let values = match ids.shape() {
            [_] => Given::new(values)?,
            axes => Given::new(&helpers(values.py())?.call_method1("as_rows", (values, axes))?)?,
        };
        Ok(Self { name, values, place: Place::Rows(ids) })
    }

    fn part(&self) -> Part<'_> {
        Part::new(self.name.as_deref().unwrap_or_default(), &self.values).at(match &self.place {
            Place::Whole => Address::Whole,
            &Place::Along(axes, index) => Address::Along { axes, index },
            Place::Rows(ids) => Address::Rows(ids.as_slice()),
        })
    }
}

/// An argument that lists rows or columns. A negative `int64` stands for the same 64 bits.
pub struct Ids {
    shape: SmallVec<usize, 2>,
    /// A copy, because they are checked first and trusted afterwards.
    ids: Vec<u64>,
}

impl Ids {
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn as_slice(&self) -> &[u64] {
        &self.ids
    }

    fn copy_of(given: &Given) -> Option<Self> {
        let bytes = given.packed().filter(|_| matches!(given.dtype(), DType::I64 | DType::U64))?;
        Some(Self { shape: given.shape().into(), ids: bytemuck::pod_collect_to_vec(bytes) })
    }
}

impl FromPyObject<'_, '_> for Ids {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if object.is_exact_instance_of::<PyUntypedArray>()
            && let Some(ids) = Self::copy_of(&Given::new(&object)?)
        {
            return Ok(ids);
        }
        let array =
            helpers(object.py())?.call_method1(intern!(object.py(), "as_ids"), (object,))?;
        Self::copy_of(&Given::new(&array)?).ok_or_else(|| invalid("ids must be integers"))
    }
}

/// An argument that is one length or several.
pub struct Shape(pub Vec<usize>);

impl FromPyObject<'_, '_> for Shape {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let axes: Vec<isize> =
            object.extract().or_else(|_| object.extract().map(|len| vec![len]))?;
        let lengths = axes.iter().map(|&len| len.try_into().ok()).collect::<Option<_>>();
        lengths
            .map(Self)
            .ok_or_else(|| invalid(format!("the shape {axes:?} has a negative length")))
    }
}
