//! The user's own arrays, as targets for received values.

use std::collections::HashMap;
use std::convert::Infallible;

use ndwire_frame::{Array, DType, Source};
use ndwire_params::{TensorSpec, strip_compile_prefix};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::{Dtype, Given, Values, descr, helpers, module_helpers};
use crate::errors::invalid;

/// An array that needs a target.
#[derive(Clone, Copy)]
pub struct Expected<'a> {
    name: &'a str,
    aliases: &'a [String],
    dtype: DType,
    shape: &'a [usize],
}

impl<'a> From<&'a TensorSpec> for Expected<'a> {
    fn from(TensorSpec { name, aliases, dtype, shape, .. }: &'a TensorSpec) -> Self {
        Self { name, aliases, dtype: *dtype, shape }
    }
}

impl<'a> From<&'a Array<'_>> for Expected<'a> {
    fn from(array: &'a Array<'_>) -> Self {
        Self { name: array.name(), aliases: &[], dtype: array.dtype(), shape: array.shape() }
    }
}

/// The targets of some arrays, all checked before any is written.
#[derive(Default)]
pub struct Targets {
    /// Each with the index of its source.
    arrays: Vec<(usize, Given)>,
    /// Each target that cannot be written in place, and the temporary array that is written first.
    /// For a `module`, the target is a key of its state.
    temporaries: Vec<(Py<PyAny>, Py<PyAny>)>,
    /// One that only its own `load_state_dict` can fill.
    module: Option<Py<PyAny>>,
}

impl Targets {
    /// Finds each of `sources` in `out`, which may have others too. Unless it `is_strict`, it skips
    /// those that `out` lacks.
    pub fn new<'a>(
        out: &Bound<'_, PyAny>,
        sources: impl ExactSizeIterator<Item = Expected<'a>>,
        is_strict: bool,
    ) -> PyResult<Self> {
        let (py, count, mut targets) = (out.py(), sources.len(), Self::default());
        let Some(entries) = Values::by_name(out)? else {
            if count != 1 {
                return Err(invalid(format!("out is one array, but there are {count}")));
            }
            sources.into_iter().try_for_each(|source| targets.add(0, source, None, out, false))?;
            return Ok(targets);
        };
        let is_module = !out.is_exact_instance_of::<PyDict>()
            && helpers(py)?.call_method1(intern!(py, "is_module"), (out,))?.is_truthy()?;
        if is_module
            && module_helpers(py)?
                .call_method1("needs_load_state_dict", (out, &entries))?
                .is_truthy()?
        {
            targets.module = Some(out.clone().unbind());
        }
        let (mut entries, mut first_missing) = (Entries::new(entries), None);
        for (index, source) in sources.enumerate() {
            let mut found: Vec<Bound<'_, PyAny>> = Vec::new();
            for name in [source.name].into_iter().chain(source.aliases.iter().map(String::as_str)) {
                let Some((key, target)) = entries.find(name)? else { continue };
                if targets.module.is_some() || !found.iter().any(|known| known.is(&target)) {
                    targets.add(index, source, Some(&key), &target, is_module)?;
                    found.push(target);
                }
            }
            first_missing = first_missing.or(found.is_empty().then_some(source.name));
        }
        match first_missing {
            Some(name) if targets.arrays.is_empty() => {
                Err(invalid(format!("out lacks {name:?}, and has none of the {count} names")))
            }
            Some(name) if is_strict => {
                Err(invalid(format!("out lacks {name:?}; strict=False skips what out lacks")))
            }
            _ => Ok(targets),
        }
    }

    /// Lends the memory of each target, with the index of its source and its own type, to `write`.
    /// Targets that overlap, as tied weights do, come in separate calls.
    pub fn fill<E>(
        &mut self,
        mut write: impl FnMut(Vec<((usize, DType), &mut [u8])>) -> Result<(), E>,
    ) -> Result<(), E> {
        let tagged = self.arrays.iter_mut().map(|(index, it)| ((*index, it.dtype()), it));
        let mut left = Vec::from_iter(tagged);
        while !left.is_empty() {
            write(Given::take_apart(&mut left))?;
        }
        Ok(())
    }

    /// Refuses a target that lies in one of `arrays`, which PyTorch can make seem writable.
    pub fn check_outside(&self, arrays: &[Array<'_>]) -> PyResult<()> {
        let mut sources = Vec::from_iter(arrays.iter().map(Array::bytes));
        sources.retain(|bytes| !bytes.is_empty());
        sources.sort_unstable_by_key(|bytes| bytes.as_ptr());
        match self.arrays.iter().any(|(_, target)| target.overlaps(&sources)) {
            true => Err(invalid("out is a view of the message itself")),
            false => Ok(()),
        }
    }

    /// Fills each target with the array that it was found for, and [lies outside](Self::check_outside).
    pub fn copy_from(&mut self, arrays: &[Array<'_>]) {
        let Ok(()) = self.fill(|targets| {
            let copies = targets.into_iter().map(|((index, dtype), target)| {
                (ndwire_params::Values::from(&arrays[index]), dtype, target)
            });
            ndwire_params::Values::convert_into(copies);
            Ok::<_, Infallible>(())
        });
    }

    pub fn finish(self, py: Python<'_>) -> PyResult<()> {
        if let Some(module) = self.module {
            return module_helpers(py)?
                .call_method1("load_state", (module, self.temporaries))
                .map(drop);
        }
        let mut temporaries = self.temporaries.into_iter();
        temporaries.try_for_each(|pair| helpers(py)?.call_method1("assign", pair).map(drop))
    }

    /// A module `casts` any type to its own, as `load_state_dict` does.
    fn add(
        &mut self,
        index: usize,
        source: Expected<'_>,
        key: Option<&Bound<'_, PyAny>>,
        target: &Bound<'_, PyAny>,
        casts: bool,
    ) -> PyResult<()> {
        let py = target.py();
        if let (Some(_), Some(key)) = (&self.module, key) {
            module_helpers(py)?.call_method1("check_loadable", (key, target, source.shape))?;
            return self.add_temporary(index, key, source.dtype, source.shape);
        }
        let in_place = borrow_in_place(target)?;
        let (dtype, shape) = match &in_place {
            Some(given) => (given.dtype(), given.shape().to_vec()),
            None => {
                let described = helpers(py)?.call_method1("describe_target", (target,))?;
                described.extract().map(|(Dtype(dtype), shape)| (dtype, shape))?
            }
        };
        let is_convertible = ndwire_params::Values::is_convertible(source.dtype, dtype);
        // PyTorch has no casts for some of the opaque types, and would fail part-way.
        let is_castable = casts && !source.dtype.is_opaque() && !dtype.is_opaque();
        if shape != source.shape || !(is_convertible || is_castable) {
            let what = key.map_or("out".to_owned(), |key| format!("\"{key}\" of out"));
            let Expected { dtype: expected_dtype, shape: expected_shape, .. } = source;
            return Err(invalid(format!(
                "{what} is {dtype} {shape:?}, not {expected_dtype} {expected_shape:?}"
            )));
        }
        match in_place.filter(|_| is_convertible) {
            Some(given) => self.arrays.push((index, given)),
            None if is_convertible => self.add_temporary(index, target, dtype, &shape)?,
            None => self.add_temporary(index, target, source.dtype, &shape)?,
        }
        Ok(())
    }

    fn add_temporary(
        &mut self,
        index: usize,
        target: &Bound<'_, PyAny>,
        dtype: DType,
        shape: &[usize],
    ) -> PyResult<()> {
        let py = target.py();
        let temporary = py.import("numpy")?.call_method1("empty", (shape, descr(py, dtype)?))?;
        self.arrays.push((index, Given::new(&temporary)?));
        self.temporaries.push((target.clone().unbind(), temporary.unbind()));
        Ok(())
    }
}

/// The target's own memory, if it is packed, writable and on the host.
fn borrow_in_place(target: &Bound<'_, PyAny>) -> PyResult<Option<Given>> {
    let py = target.py();
    let borrow = |array: &Bound<'_, PyAny>| {
        let given = array.cast_exact().ok().map(Given::in_place).transpose()?;
        PyResult::Ok(given.flatten().filter(Given::takes_writes))
    };
    match borrow(target)? {
        None => borrow(&helpers(py)?.call_method1(intern!(py, "as_target"), (target,))?),
        given => Ok(given),
    }
}

type Entry<'py> = (Bound<'py, PyAny>, Bound<'py, PyAny>);

/// The entries of `out`, found by name with or without the prefix of `torch.compile`.
struct Entries<'py> {
    dict: Bound<'py, PyDict>,
    /// Made when a name is first not found.
    by_stripped_name: Option<HashMap<String, Entry<'py>>>,
}

impl<'py> Entries<'py> {
    fn new(dict: Bound<'py, PyDict>) -> Self {
        Self { dict, by_stripped_name: None }
    }

    fn find(&mut self, name: &str) -> PyResult<Option<Entry<'py>>> {
        let key = name.into_pyobject(self.dict.py())?.into_any();
        if let Some(target) = self.dict.get_item(&key)? {
            return Ok(Some((key, target)));
        }
        let by_stripped_name = self.by_stripped_name.get_or_insert_with(|| {
            let strip = |(key, target): Entry<'py>| {
                Some((strip_compile_prefix(key.extract().ok()?).into_owned(), (key, target)))
            };
            self.dict.iter().filter_map(strip).collect()
        });
        Ok(by_stripped_name.get(&*strip_compile_prefix(name)).cloned())
    }
}
