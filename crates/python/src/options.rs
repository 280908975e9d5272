//! Keyword arguments that many calls share.

use ndwire_transport::{self as transport, FlowControl, Options, Waiting};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::errors::{OrRaise, invalid};
use crate::handle::Seconds;
use crate::key::Key;

/// The `**keywords` of a call. `None` for a value is the same as leaving it out.
pub struct Keywords<'py>(Option<Bound<'py, PyDict>>);

impl<'py> Keywords<'py> {
    /// PyO3 makes a new dict for each call, so it can be emptied.
    pub fn new(given: Option<Bound<'py, PyDict>>) -> Self {
        Self(given)
    }

    pub fn take<T: FromPyObjectOwned<'py>>(&self, name: &str) -> PyResult<Option<T>> {
        let Some(given) = &self.0 else { return Ok(None) };
        let Some(value) = given.get_item(name)? else { return Ok(None) };
        given.del_item(name)?;
        value.extract::<Option<T>>().map_err(|error| {
            let (py, error): (_, PyErr) = (value.py(), error.into());
            let message = format!("argument '{name}': {}", error.value(py));
            match error.is_instance_of::<PyTypeError>(py) {
                true => PyTypeError::new_err(message),
                false => invalid(message),
            }
        })
    }

    pub fn set<T: FromPyObjectOwned<'py>>(&self, name: &str, field: &mut T) -> PyResult<()> {
        if let Some(value) = self.take(name)? {
            *field = value;
        }
        Ok(())
    }

    /// Refuses what has not been taken.
    pub fn finish(self) -> PyResult<()> {
        match self.0.and_then(|given| given.iter().next()) {
            Some((name, _)) => {
                Err(PyTypeError::new_err(format!("unexpected keyword argument '{name}'")))
            }
            None => Ok(()),
        }
    }

    /// `options`, with the settings that any end of a stream takes.
    pub fn transport(&self, mut options: Options) -> PyResult<Options> {
        macro_rules! by_field_name {
            ($($field:ident)*) => { $(self.set(stringify!($field), &mut options.$field)?;)* };
        }
        by_field_name! {
            plaintext mtu log_len term_len window_len receive_buffer_len send_buffer_len offload
            ttl max_message_len max_held_len max_peers
        }
        if let Some(Seconds(span)) = self.take("peer_timeout")? {
            options.peer_timeout = span;
        }
        if self.take("spin")? == Some(true) {
            options.waiting = Waiting::Spin;
        }
        let interface = self.take::<String>("interface")?.map(|it| it.parse()).transpose();
        options.interface = interface.map_err(invalid)?;
        options.key = self.key()?;
        Ok(options)
    }

    pub fn flow_control(&self) -> PyResult<FlowControl> {
        match (self.take::<String>("flow_control")?.as_deref(), self.take("group_tag")?) {
            (None | Some("min"), None) => Ok(FlowControl::Min),
            (Some("max"), None) => Ok(FlowControl::Max),
            (None, Some(tag)) => Ok(FlowControl::Tagged(tag)),
            _ => Err(invalid("flow_control is 'min' or 'max', and a group_tag takes its place")),
        }
    }

    fn key(&self) -> PyResult<Option<transport::Key>> {
        let key = self.take::<Bound<'py, Key>>("key")?;
        match (key, self.take("key_file")?) {
            (Some(_), Some(_)) => Err(invalid("give a key or a key_file, not both")),
            (Some(key), None) => Ok(Some(key.get().0.clone())),
            (None, Some(path)) => Python::attach(|py| Key::read(py, path)).map(|key| Some(key.0)),
            (None, None) => transport::Key::from_env().or_raise(),
        }
    }
}
