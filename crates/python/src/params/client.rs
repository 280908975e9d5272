//! `connect`, and the `Client` that it gives.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use ndwire_params::{
    self as params, ClientOptions, LoadOptions, ModelSpec, TensorSpec, Training, WorkerId,
};
use ndwire_transport::{DEFAULT_TIMEOUT, Options};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::{Model, specs};
use crate::arrays::{Values, module_helpers};
use crate::errors::Failure;
use crate::handle::{Handle, Kind, Timeout, interrupt};
use crate::json;
use crate::options::Keywords;

/// An argument that lists nodes, or has them with commas between.
pub struct Servers(pub String);

impl FromPyObject<'_, '_> for Servers {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let list =
            object.extract().or_else(|_| object.extract().map(|it: Vec<String>| it.join(",")));
        list.map(Self)
    }
}

#[pyfunction]
#[pyo3(signature = (servers, worker = None, *, timeout = Timeout::Usual, **options))]
pub fn connect(
    py: Python<'_>,
    servers: Servers,
    worker: Option<u64>,
    timeout: Timeout,
    options: Option<Bound<'_, PyDict>>,
) -> PyResult<Client> {
    let (Servers(servers), keywords) = (servers, Keywords::new(options));
    let timeout = timeout.or(DEFAULT_TIMEOUT);
    let transport = Options {
        copy_on_write: true,
        interrupt: Some(interrupt()),
        ..keywords.transport(Options::default())?
    };
    keywords.finish()?;
    let options =
        ClientOptions { worker: worker.map(WorkerId), timeout, transport, progress: None };
    let open = || params::Client::connect(&servers, &options).map(Connections);
    let handle = Handle::open(py, Kind::Client, timeout, open)?;
    Ok(Client { handle, servers, options, worker })
}

#[pyclass(frozen, weakref, module = "ndwire")]
pub struct Client {
    /// Its models take their turns here too, since they share its connections.
    handle: Arc<Handle<Connections>>,
    servers: String,
    options: ClientOptions,
    #[pyo3(get)]
    pub(super) worker: Option<u64>,
}

/// Ends them even while models still have the client.
struct Connections(params::Client);

impl Drop for Connections {
    fn drop(&mut self) {
        self.0.disconnect();
    }
}

#[pymethods]
impl Client {
    #[pyo3(signature = (name, init, *, updater = None, rule = None, allow_non_finite = false, timeout = Timeout::Usual))]
    fn create(
        this: &Bound<'_, Self>,
        name: &str,
        init: &Bound<'_, PyAny>,
        updater: Option<&Bound<'_, PyAny>>,
        rule: Option<&Bound<'_, PyAny>>,
        allow_non_finite: bool,
        timeout: Timeout,
    ) -> PyResult<Model> {
        let py = this.py();
        let mut training = Training::new(
            updater.map(specs::updater).transpose()?.unwrap_or_default(),
            rule.map(specs::rule).transpose()?.unwrap_or_default(),
        );
        training.allows_non_finite = allow_non_finite;
        let entries = match Values::by_name(init)? {
            Some(entries) => entries,
            None => PyDict::from_sequence(PyTuple::new(py, [("", init)])?.as_any())?,
        };
        let (entries, mut aliases): (Bound<'_, PyDict>, HashMap<String, Vec<String>>) = {
            entries.keys().iter().try_for_each(|key| Values::name(&key).map(drop))?;
            module_helpers(py)?.call_method1("split_aliases", (init, entries))?.extract()?
        };
        let mut described = Vec::new();
        for (key, entry) in entries.copy()? {
            let spec = specs::tensor(name, &Values::name(&key)?, &entry)?;
            if spec.is_some() {
                entries.del_item(key)?;
            }
            described.push(spec);
        }
        let values = Values::new(&entries, None)?;
        let model = Self::model(this, timeout, rule.is_none(), |client| {
            let parts = values.parts();
            let mut given = parts.iter().map(TensorSpec::from);
            let mut tensors =
                Vec::from_iter(described.into_iter().filter_map(|it| it.or_else(|| given.next())));
            for tensor in &mut tensors {
                tensor.aliases = aliases.remove(&tensor.name).unwrap_or_default();
            }
            client.create_with(name, &ModelSpec { tensors, training }, &parts)
        })?;
        model.track_module(init).map(|()| model)
    }

    #[pyo3(signature = (name, *, timeout = Timeout::Usual))]
    fn open(this: &Bound<'_, Self>, name: &str, timeout: Timeout) -> PyResult<Model> {
        Self::model(this, timeout, false, |client| client.open(name))
    }

    #[pyo3(signature = (name, path, *, updater = None, rule = None, allow_non_finite = None, timeout = Timeout::Usual))]
    fn load(
        this: &Bound<'_, Self>,
        name: &str,
        path: PathBuf,
        updater: Option<&Bound<'_, PyAny>>,
        rule: Option<&Bound<'_, PyAny>>,
        allow_non_finite: Option<bool>,
        timeout: Timeout,
    ) -> PyResult<Model> {
        let mut options = LoadOptions::default();
        options.updater = updater.map(specs::updater).transpose()?;
        options.rule = rule.map(specs::rule).transpose()?;
        options.allows_non_finite = allow_non_finite;
        Self::model(this, timeout, rule.is_none(), |client| client.load_with(name, path, &options))
    }

    #[pyo3(signature = (name, *, timeout = Timeout::Usual))]
    fn drop(&self, py: Python<'_>, name: &str, timeout: Timeout) -> PyResult<()> {
        self.call(py, timeout, |client| client.drop_model(name))
    }

    #[pyo3(signature = (*, timeout = Timeout::Usual))]
    fn status<'py>(&self, py: Python<'py>, timeout: Timeout) -> PyResult<Bound<'py, PyAny>> {
        json::to_python(
            py,
            &self.call_despite_wait(py, timeout, None, |client, _| client.status())?,
        )
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.handle.discard(py)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(_exception.py())
    }

    fn __repr__(&self) -> String {
        format!("<ndwire.Client of {}>", self.servers)
    }
}

impl Client {
    pub fn call<R: Send, E: Into<Failure>>(
        &self,
        py: Python<'_>,
        timeout: Timeout,
        work: impl FnOnce(&params::Client) -> Result<R, E> + Send,
    ) -> PyResult<R> {
        self.handle.call(py, timeout, |Connections(client)| {
            client.set_timeout(timeout.or(self.handle.timeout));
            work(client)
        })
    }

    /// Like [`call`](Self::call), but if the client is in a wait, as it is for a signal handler,
    /// `work` gets temporary connections as `temporary_worker`, and `true`.
    pub fn call_despite_wait<R: Send>(
        &self,
        py: Python<'_>,
        timeout: Timeout,
        temporary_worker: Option<u64>,
        work: impl Fn(&params::Client, bool) -> Result<R, params::Error> + Sync,
    ) -> PyResult<R> {
        let timeout = timeout.or(self.handle.timeout);
        let result = self.handle.call_unless_waiting(py, |Connections(client)| {
            client.set_timeout(timeout);
            work(client, false)
        })?;
        if let Some(result) = result {
            return Ok(result);
        }
        let worker = temporary_worker.map(WorkerId);
        let options = ClientOptions { worker, timeout, ..self.options.clone() };
        let open = || params::Client::connect(&self.servers, &options).map(Connections);
        let temporary = Handle::open(py, Kind::Client, timeout, open)?;
        temporary.call(py, Timeout::Usual, |Connections(client)| work(client, true))
    }

    fn model(
        this: &Bound<'_, Self>,
        timeout: Timeout,
        is_rule_implicit: bool,
        get: impl FnOnce(&params::Client) -> Result<params::Model, params::Error> + Send,
    ) -> PyResult<Model> {
        Ok(Model::new(
            this.get().call(this.py(), timeout, get)?,
            this.clone().unbind(),
            is_rule_implicit,
        ))
    }
}
