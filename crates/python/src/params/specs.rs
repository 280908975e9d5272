//! Reading the classes of `ndwire/specs.py`.

use std::num::NonZeroU32;

use ndwire_params::{Custom, Init, RuleSpec, TensorSpec, UpdaterSpec};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use serde_json::{Map, Value};

use super::arguments::Number;
use crate::arrays::{Dtype, Shape};
use crate::errors::{OrRaise, invalid};
use crate::handle::Seconds;
use crate::json;
use crate::options::Keywords;

/// An instance of one of those classes.
struct Spec<'py> {
    class: String,
    fields: Keywords<'py>,
}

impl<'py> Spec<'py> {
    fn new(object: &Bound<'py, PyAny>, base: &str) -> PyResult<Self> {
        if !is_a(object, base)? {
            let example = match base {
                "Rule" => "ndwire.AdamW(lr=1e-4)",
                "Updater" => "ndwire.Sync(workers=2)",
                _ => "ndwire.Normal()",
            };
            return Err(PyTypeError::new_err(format!(
                "an ndwire.{base} is needed, such as {example}, not an instance of {}",
                object.get_type().fully_qualified_name()?
            )));
        }
        let fields = object.getattr("__dict__")?.call_method0("copy")?.cast_into()?;
        Ok(Self {
            class: object.get_type().name()?.to_string(),
            fields: Keywords::new(Some(fields)),
        })
    }

    fn get<T: FromPyObjectOwned<'py>>(&self, field: &str) -> PyResult<T> {
        self.fields.take(field)?.ok_or_else(|| invalid(format!("{} needs {field}", self.class)))
    }

    fn count(&self, field: &str) -> PyResult<NonZeroU32> {
        let zero = || invalid(format!("the {field} of {} must be 1 or more", self.class));
        NonZeroU32::new(self.get(field)?).ok_or_else(zero)
    }

    fn custom(&self) -> PyResult<Custom> {
        let settings = self.fields.take::<Bound<'py, PyAny>>("settings")?;
        let settings = settings.as_ref().map(as_json::<Value>).transpose()?;
        Ok(Custom::new(&self.get::<String>("name")?, settings))
    }

    fn unknown(&self) -> PyErr {
        PyTypeError::new_err(format!("the nodes cannot run {}; use ndwire.Custom", self.class))
    }
}

fn is_a(object: &Bound<'_, PyAny>, class: &str) -> PyResult<bool> {
    object.is_instance(&object.py().import("ndwire.specs")?.getattr(class)?)
}

fn as_json<T: serde::de::DeserializeOwned>(object: &Bound<'_, PyAny>) -> PyResult<T> {
    let not_finite = |_| invalid(format!("settings must be finite, and {object} are not"));
    serde_json::from_str(&json::dumps(object)?).map_err(not_finite)
}

pub fn updater(object: &Bound<'_, PyAny>) -> PyResult<UpdaterSpec> {
    let spec = Spec::new(object, "Updater")?;
    Ok(match spec.class.as_str() {
        "Async" => UpdaterSpec::Async,
        "Sync" => UpdaterSpec::Sync {
            workers: spec.count("workers")?,
            patience: spec.fields.take("patience")?.map(|Seconds(span)| span),
        },
        "SoftSync" => UpdaterSpec::SoftSync {
            updates: spec.count("updates")?,
            scales_by_staleness: spec.get("scale_by_staleness")?,
        },
        "Timed" => UpdaterSpec::Timed { every: spec.get::<Seconds>("every")?.0 },
        "SSP" => {
            UpdaterSpec::Ssp { workers: spec.count("workers")?, staleness: spec.get("staleness")? }
        }
        "Custom" => UpdaterSpec::Custom(spec.custom()?),
        _ => return Err(spec.unknown()),
    })
}

pub fn rule(object: &Bound<'_, PyAny>) -> PyResult<RuleSpec> {
    let spec = Spec::new(object, "Rule")?;
    if spec.class == "Custom" {
        return spec.custom().map(RuleSpec::Custom);
    }
    let mut settings: Map<String, Value> = as_json(&object.getattr("__dict__")?)?;
    settings.retain(|_, value| !value.is_null());
    RuleSpec::named(&spec.class.to_lowercase(), settings).or_raise()
}

pub fn init(object: &Bound<'_, PyAny>, model_name: &str) -> PyResult<Init> {
    let spec = Spec::new(object, "Init")?;
    let seed = spec.fields.take("seed")?.unwrap_or(Init::derive_seed(model_name));
    Ok(match (spec.class.as_str(), spec.fields.take("normal")?) {
        ("Zeros", _) => Init::Zeros,
        ("Constant", _) => Init::Constant(spec.get::<Number>("value")?.0),
        ("Uniform", _) => Init::Uniform { low: spec.get("low")?, high: spec.get("high")?, seed },
        ("Normal", _) => Init::Normal { mean: spec.get("mean")?, std: spec.get("std")?, seed },
        ("Xavier", Some(true)) => Init::XavierNormal { seed },
        ("Xavier", _) => Init::XavierUniform { seed },
        ("Kaiming", Some(true)) => Init::KaimingNormal { seed },
        ("Kaiming", _) => Init::KaimingUniform { seed },
        _ => return Err(spec.unknown()),
    })
}

/// `None` unless it is a `Tensor` or a `Table`.
pub fn tensor(
    model_name: &str,
    name: &str,
    object: &Bound<'_, PyAny>,
) -> PyResult<Option<TensorSpec>> {
    let is_table = is_a(object, "Table")?;
    if !is_table && !is_a(object, "Tensor")? {
        return Ok(None);
    }
    let spec = Spec::new(object, if is_table { "Table" } else { "Tensor" })?;
    let Dtype(dtype) = spec.get("dtype")?;
    let tensor = match is_table {
        true => TensorSpec::table(name, dtype, &spec.get::<Shape>("row_shape")?.0),
        false => TensorSpec::new(name, dtype, &spec.get::<Shape>("shape")?.0),
    };
    let tensor = tensor.with_init(init(&spec.get("init")?, model_name)?);
    Ok(Some(match spec.fields.take::<[usize; 2]>("blocks")? {
        Some([rows, columns]) => tensor.with_blocks(rows, columns),
        None => tensor,
    }))
}
