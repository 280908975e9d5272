//! `Model`.

use std::path::PathBuf;
use std::sync::Arc;

use ndwire_params::function::{
    Aggregate, Axpy, Combine, CombineRows, CopyRow, Diag, Dot, Equal, Eye, Function, Initialise,
    Map,
};
use ndwire_params::{self as params, Encoding, ModelSpec, Selection, Shares, Training, Version};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyTuple};

use super::arguments::{Number, Scope, mapping, named};
use super::{Client, Follower, specs};
use crate::adapter::{Adapter, Push};
use crate::arrays::{Contents, Given, Ids, Memory, Targets, Values};
use crate::errors::{Failure, invalid};
use crate::handle::Timeout;
use crate::json;

#[pyclass(frozen, weakref, module = "ndwire")]
pub struct Model {
    /// It is only locked in a call of the client, and so never waited for.
    model: Mutex<params::Model>,
    client: Py<Client>,
    spec: Arc<ModelSpec>,
    /// That of `spec`, with the learning rate in force.
    training: Mutex<Training>,
    adapter: Arc<Adapter>,
    instance_id: u64,
    #[pyo3(get)]
    name: String,
    #[pyo3(get)]
    is_new: bool,
}

type Object<'py> = Bound<'py, PyAny>;

#[pymethods]
impl Model {
    #[getter]
    fn version(&self, py: Python<'_>) -> PyResult<u64> {
        self.call_despite_wait(py, Timeout::Usual, None, |model| Ok(model.version()))
    }

    #[getter]
    fn next_pass(&self, py: Python<'_>) -> PyResult<u64> {
        let worker = self.client.get().worker;
        self.call_despite_wait(py, Timeout::Usual, worker, |model| Ok(model.next_pass()))
    }

    #[getter]
    fn spec<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let training = self.training.lock().clone();
        json::to_python(py, &ModelSpec { tensors: self.spec.tensors.clone(), training })
    }

    #[pyo3(signature = (update, *, tensor = None, for_pass = None, basis = None, buffers = None, timeout = Timeout::Usual))]
    fn push<'py>(
        &self,
        update: &Object<'py>,
        tensor: Option<PyBackedStr>,
        for_pass: Option<u64>,
        basis: Option<u64>,
        buffers: Option<Object<'py>>,
        timeout: Timeout,
    ) -> PyResult<()> {
        let push = Push { update, tensor, buffers, out: None };
        let (values, buffers) = self.adapter.prepare_push(push)?;
        self.call(update.py(), timeout, |model| {
            basis.into_iter().for_each(|version| model.set_basis(version));
            model.push_with_buffers(for_pass, &values.parts(), &buffers.parts())
        })
    }

    #[pyo3(signature = (ids, values, *, tensor = None, timeout = Timeout::Usual))]
    fn push_rows(
        &self,
        ids: Ids,
        values: &Object<'_>,
        tensor: Option<PyBackedStr>,
        timeout: Timeout,
    ) -> PyResult<()> {
        let rows = Values::rows(ids, values, tensor)?;
        self.call(values.py(), timeout, |model| model.push(&rows.parts()))
    }

    #[pyo3(signature = (out = None, *, tensor = None, strict = true, timeout = Timeout::Usual))]
    fn pull<'py>(
        &self,
        py: Python<'py>,
        out: Option<Object<'py>>,
        tensor: Option<&str>,
        strict: bool,
        timeout: Timeout,
    ) -> PyResult<Object<'py>> {
        self.fetch(py, out, tensor, strict, timeout, |model| model.pull_shares(tensor))
    }

    #[pyo3(signature = (update, out = None, *, for_pass = None, buffers = None, strict = true, timeout = Timeout::Usual))]
    fn push_pull<'py>(
        &self,
        update: &Object<'py>,
        out: Option<Object<'py>>,
        for_pass: Option<u64>,
        buffers: Option<Object<'py>>,
        strict: bool,
        timeout: Timeout,
    ) -> PyResult<Object<'py>> {
        let push = Push { update, tensor: None, buffers, out: out.as_ref() };
        let (values, buffers) = self.adapter.prepare_push(push)?;
        self.fetch(update.py(), out, None, strict, timeout, |model| {
            model.push_pull_with_buffers(for_pass, &values.parts(), &buffers.parts())
        })
    }

    #[pyo3(signature = (ids, *, tensor = None, timeout = Timeout::Usual))]
    fn pull_rows<'py>(
        &self,
        py: Python<'py>,
        ids: Ids,
        tensor: Option<&str>,
        timeout: Timeout,
    ) -> PyResult<Object<'py>> {
        let rows = self.call(py, timeout, |model| {
            model.pull_rows(tensor.unwrap_or_default(), ids.as_slice())
        })?;
        let shape = [ids.shape(), &rows.shape()[1..]].concat();
        let rows = Memory::single(&Bound::new(py, Memory(Contents::Tensor(rows)))?)?;
        if ids.shape().len() == 1 { Ok(rows) } else { rows.call_method1("reshape", (shape,)) }
    }

    #[pyo3(signature = (*, timeout = Timeout::Usual))]
    fn follow(&self, py: Python<'_>, timeout: Timeout) -> PyResult<Follower> {
        Follower::new(
            py,
            self.call(py, Timeout::Usual, |model| model.follow())?,
            self.adapter.clone(),
            timeout,
        )
    }

    #[pyo3(signature = (*, timeout = Timeout::Usual, **scope))]
    fn read<'py>(
        &self,
        py: Python<'py>,
        timeout: Timeout,
        scope: Option<Bound<'_, PyDict>>,
    ) -> PyResult<Object<'py>> {
        let scope = Scope::new(scope)?;
        let values =
            self.call(py, timeout, |model| model.read(&scope.tensor, scope.selection()))?;
        Memory::single(&Bound::new(py, Memory(Contents::Tensor(values)))?)
    }

    #[pyo3(signature = (values, *, op = "set", timeout = Timeout::Usual, **scope))]
    fn set(
        &self,
        values: &Object<'_>,
        op: &str,
        timeout: Timeout,
        scope: Option<Bound<'_, PyDict>>,
    ) -> PyResult<()> {
        let (py, operator, scope) = (values.py(), named(op)?, Scope::new(scope)?);
        if scope.selection() != Selection::Whole {
            let values = Given::new(values)?;
            return self.call(py, timeout, |model| {
                model.call(&scope.tensor, &Combine(operator, scope.selection(), &values))
            });
        }
        let tensor = (!scope.tensor.is_empty()).then(|| scope.tensor.into_pyobject(py)?.try_into());
        let values = Values::new(values, tensor.transpose()?)?;
        self.call(py, timeout, |model| model.combine(operator, &values.parts()))
    }

    #[pyo3(signature = (statistic, *, timeout = Timeout::Usual, **scope))]
    fn aggregate(
        &self,
        py: Python<'_>,
        statistic: &str,
        timeout: Timeout,
        scope: Option<Bound<'_, PyDict>>,
    ) -> PyResult<Number> {
        let scope = Scope::new(scope)?;
        self.run(py, &scope.tensor, timeout, Aggregate(named(statistic)?, scope.selection()))
            .map(Number)
    }

    #[pyo3(signature = (function, *arguments, timeout = Timeout::Usual, **scope))]
    fn apply(
        &self,
        function: &str,
        arguments: &Bound<'_, PyTuple>,
        timeout: Timeout,
        scope: Option<Bound<'_, PyDict>>,
    ) -> PyResult<()> {
        let (mapping, scope) =
            (mapping(function, &arguments.extract::<Vec<_>>()?)?, Scope::new(scope)?);
        self.run(arguments.py(), &scope.tensor, timeout, Map(mapping, scope.selection()))
    }

    #[pyo3(signature = (init, *, timeout = Timeout::Usual, **scope))]
    fn initialise(
        &self,
        init: &Object<'_>,
        timeout: Timeout,
        scope: Option<Bound<'_, PyDict>>,
    ) -> PyResult<()> {
        let scope = Scope::new(scope)?;
        self.run(
            init.py(),
            &scope.tensor,
            timeout,
            Initialise(specs::init(init, &self.name)?, scope.selection()),
        )
    }

    #[pyo3(signature = (*, tensor = None, timeout = Timeout::Usual))]
    fn eye(&self, py: Python<'_>, tensor: Option<&str>, timeout: Timeout) -> PyResult<()> {
        self.run(py, tensor.unwrap_or_default(), timeout, Eye)
    }

    #[pyo3(signature = (values, *, tensor = None, timeout = Timeout::Usual))]
    fn diag(&self, values: &Object<'_>, tensor: Option<&str>, timeout: Timeout) -> PyResult<()> {
        let diagonal = Given::new(values)?;
        self.call(values.py(), timeout, |model| {
            model.call(tensor.unwrap_or_default(), &Diag(&diagonal))
        })
    }

    #[pyo3(signature = (a, b, *, tensor = None, timeout = Timeout::Usual))]
    fn dot(
        &self,
        py: Python<'_>,
        a: u64,
        b: u64,
        tensor: Option<&str>,
        timeout: Timeout,
    ) -> PyResult<Number> {
        self.run(py, tensor.unwrap_or_default(), timeout, Dot(a, b)).map(Number)
    }

    #[pyo3(signature = (a, b, *, tensor = None, timeout = Timeout::Usual))]
    fn equal(
        &self,
        py: Python<'_>,
        a: u64,
        b: u64,
        tensor: Option<&str>,
        timeout: Timeout,
    ) -> PyResult<bool> {
        self.run(py, tensor.unwrap_or_default(), timeout, Equal(a, b))
    }

    #[pyo3(signature = (alpha, x, y, *, tensor = None, timeout = Timeout::Usual))]
    fn axpy(
        &self,
        py: Python<'_>,
        alpha: Number,
        x: u64,
        y: u64,
        tensor: Option<&str>,
        timeout: Timeout,
    ) -> PyResult<()> {
        self.run(py, tensor.unwrap_or_default(), timeout, Axpy { alpha: alpha.0, x, y })
    }

    #[pyo3(signature = (row, into, *, tensor = None, timeout = Timeout::Usual))]
    fn copy_row(
        &self,
        py: Python<'_>,
        row: u64,
        into: u64,
        tensor: Option<&str>,
        timeout: Timeout,
    ) -> PyResult<()> {
        self.run(py, tensor.unwrap_or_default(), timeout, CopyRow { from: row, into })
    }

    #[pyo3(signature = (op, left, right, into, *, tensor = None, timeout = Timeout::Usual))]
    fn combine_rows(
        this: &Bound<'_, Self>,
        op: &str,
        left: u64,
        right: u64,
        into: u64,
        tensor: Option<&str>,
        timeout: Timeout,
    ) -> PyResult<()> {
        let function = CombineRows { operator: named(op)?, left, right, into };
        this.get().run(this.py(), tensor.unwrap_or_default(), timeout, function)
    }

    #[pyo3(signature = (lr, *, timeout = Timeout::Usual))]
    fn set_lr(&self, py: Python<'_>, lr: f64, timeout: Timeout) -> PyResult<()> {
        self.call(py, timeout, |model| {
            model.set_learning_rate(lr).map(|()| *self.training.lock() = model.training())
        })
    }

    #[pyo3(signature = (encoding = None, *, threshold = None))]
    fn set_encoding(
        &self,
        py: Python<'_>,
        encoding: Option<&str>,
        threshold: Option<f32>,
    ) -> PyResult<()> {
        let encoding = match (encoding, threshold) {
            (None, None) => Encoding::Exact,
            (Some("bf16" | "bfloat16"), None) => Encoding::Bf16,
            (Some("f16" | "float16"), None) => Encoding::F16,
            (None, Some(threshold)) => Encoding::Threshold(threshold),
            _ => {
                return Err(invalid("the encoding is 'bfloat16', 'float16', a threshold= or None"));
            }
        };
        self.call(py, Timeout::Usual, |model| model.set_encoding(encoding))
    }

    fn remainder<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let kept = self.call(py, Timeout::Usual, |model| Ok::<_, Failure>(model.remainder()))?;
        Memory::by_name(&Bound::new(py, Memory(Contents::Version(kept)))?)
    }

    fn set_remainder(&self, values: &Object<'_>) -> PyResult<()> {
        let kept = Values::new(values, None)?;
        self.call(values.py(), Timeout::Usual, |model| model.set_remainder(&kept.parts()))
    }

    #[pyo3(signature = (*, timeout = Timeout::Usual))]
    fn join(&self, py: Python<'_>, timeout: Timeout) -> PyResult<()> {
        self.call_despite_wait(py, timeout, self.client.get().worker, params::Model::join)
    }

    #[pyo3(signature = (*, timeout = Timeout::Usual))]
    fn leave(&self, py: Python<'_>, timeout: Timeout) -> PyResult<()> {
        self.call_despite_wait(py, timeout, self.client.get().worker, params::Model::leave)
    }

    #[pyo3(signature = (path, *, optimizer_state = true, timeout = Timeout::Usual))]
    fn save(
        &self,
        py: Python<'_>,
        path: PathBuf,
        optimizer_state: bool,
        timeout: Timeout,
    ) -> PyResult<u64> {
        // As a worker it would wait for the very pass that the interrupted call waits for.
        self.call_despite_wait(py, timeout, None, |model| {
            if optimizer_state { model.save(&path) } else { model.save_values(&path) }
        })
    }

    fn __repr__(&self) -> String {
        format!("<ndwire.Model {:?}: {}>", self.name, self.training.lock())
    }
}

impl Model {
    pub fn new(model: params::Model, client: Py<Client>, is_rule_implicit: bool) -> Self {
        let (spec, name, is_new) =
            (Arc::new(model.spec().clone()), model.name().to_owned(), model.is_new());
        let instance_id = model.instance_id();
        let (training, adapter) =
            (Mutex::new(model.training()), Arc::new(Adapter::new(spec.clone(), is_rule_implicit)));
        Self {
            model: Mutex::new(model),
            client,
            spec,
            training,
            adapter,
            instance_id,
            name,
            is_new,
        }
    }

    pub fn track_module(&self, value: &Object<'_>) -> PyResult<()> {
        self.adapter.track_module(value)
    }

    fn call<R: Send, E: Into<Failure>>(
        &self,
        py: Python<'_>,
        timeout: Timeout,
        work: impl FnOnce(&mut params::Model) -> Result<R, E> + Send,
    ) -> PyResult<R> {
        self.client.get().call(py, timeout, |_| work(&mut self.model.lock()))
    }

    /// See [`Client::call_despite_wait`]. `work` must not need the state of this handle.
    fn call_despite_wait<R: Send>(
        &self,
        py: Python<'_>,
        timeout: Timeout,
        temporary_worker: Option<u64>,
        work: impl Fn(&mut params::Model) -> Result<R, params::Error> + Sync,
    ) -> PyResult<R> {
        self.client.get().call_despite_wait(
            py,
            timeout,
            temporary_worker,
            |client, is_temporary| {
                if !is_temporary {
                    return work(&mut self.model.lock());
                }
                let mut model = client.open(&self.name)?;
                if model.instance_id() != self.instance_id {
                    let cause =
                        format!("model {:?} was dropped, and another has its name", self.name);
                    return Err(params::RefusalKind::UnknownModel.because(cause).into());
                }
                work(&mut model)
            },
        )
    }

    fn run<F: Function<Output: Send> + Send>(
        &self,
        py: Python<'_>,
        tensor: &str,
        timeout: Timeout,
        function: F,
    ) -> PyResult<F::Output> {
        self.call(py, timeout, move |model| model.call(tensor, &function))
    }

    /// A version, or `only` one of its tensors. `out` is checked before anything is pushed.
    fn fetch<'py>(
        &self,
        py: Python<'py>,
        out: Option<Object<'py>>,
        only: Option<&str>,
        is_strict: bool,
        timeout: Timeout,
        get: impl FnOnce(&mut params::Model) -> Result<Shares, params::Error> + Send,
    ) -> PyResult<Object<'py>> {
        let Some(out) = out else {
            let version: Version = self.call(py, timeout, |model| get(model)?.join())?;
            let memory = Bound::new(py, Memory(Contents::Version(version)))?;
            return match &self.spec.tensors[..] {
                [lone] if lone.name.is_empty() => Memory::single(&memory),
                _ if only.is_some() => Memory::single(&memory),
                _ => Memory::by_name(&memory).map(Bound::into_any),
            };
        };
        let places = match only {
            Some(name) => {
                self.call(py, timeout, |model| model.place_of(name)).map(|it| it..it + 1)?
            }
            None => 0..self.spec.tensors.len(),
        };
        let tensors = &self.spec.tensors[places];
        if let Some(table) = tensors.iter().find(|tensor| tensor.is_table()) {
            return Err(invalid(format!("out cannot take the {table}, which has no fixed size")));
        }
        let mut targets = Targets::new(&out, tensors.iter().map(Into::into), is_strict)?;
        self.call(py, timeout, |model| {
            let shares = get(model)?;
            targets.fill(|targets| {
                shares.convert_into(
                    targets.into_iter().map(|((index, dtype), target)| {
                        (&*tensors[index].name, Some(dtype), target)
                    }),
                )
            })
        })?;
        targets.finish(py)?;
        self.track_module(&out).map(|()| out)
    }
}
