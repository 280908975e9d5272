//! The user's own updaters, rules and functions.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::de::DeserializeOwned;

use crate::error::listed;
use crate::function::{self, Function, Registered};
use crate::{
    AsyncUpdater, Custom, Parameters, Refusal, RefusalKind, Rule, RuleSpec, SoftSyncUpdater,
    SspUpdater, SyncUpdater, TimedUpdater, Updater, UpdaterSpec,
};

type Maker<A, T> = Arc<dyn Fn(A, &Custom) -> Result<Box<T>, Refusal> + Send + Sync>;

/// What a node can run, by name: the built-in functions, and whatever is added here. Every node
/// of a model needs the same.
///
/// ```
/// use ndwire_params::frame::{Part, ndarray::array};
/// use ndwire_params::{Client, Custom, Node, NodeOptions, RuleSpec, SoftSyncUpdater, Training, UpdaterSpec};
///
/// let mut options = NodeOptions::default();
/// options.extensions.updater("batches", |parameters, size| SoftSyncUpdater::new(parameters, size, false));
/// let node = Node::start("127.0.0.1:0".parse()?, &options)?;
///
/// let client = Client::connect(&node.address().to_string(), &Default::default())?;
/// let training = Training::new(UpdaterSpec::Custom(Custom::new("batches", 8)), RuleSpec::Add);
/// client.create("w", &[Part::new("", &array![0f32])], training)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Extensions {
    updaters: BTreeMap<String, Maker<Parameters, dyn Updater>>,
    rules: BTreeMap<String, Maker<(), dyn Rule>>,
    functions: BTreeMap<String, Registered>,
}

impl Default for Extensions {
    fn default() -> Self {
        let functions = function::built_in().map(|(name, it)| (name.to_owned(), it)).collect();
        Self { updaters: BTreeMap::new(), rules: BTreeMap::new(), functions }
    }
}

impl Extensions {
    /// Adds an updater, which `make` builds from the settings of a [`Custom`].
    pub fn updater<S: DeserializeOwned, U: Updater + 'static>(
        &mut self,
        name: &str,
        make: impl Fn(Parameters, S) -> U + Send + Sync + 'static,
    ) -> &mut Self {
        let make =
            move |parameters, it: &Custom| Ok(Box::new(make(parameters, settings(it)?)) as _);
        self.updaters.insert(name.to_owned(), Arc::new(make));
        self
    }

    /// Adds a rule, which `make` builds from the settings of a [`Custom`].
    pub fn rule<S: DeserializeOwned, R: Rule + 'static>(
        &mut self,
        name: &str,
        make: impl Fn(S) -> R + Send + Sync + 'static,
    ) -> &mut Self {
        let make = move |(), it: &Custom| Ok(Box::new(make(settings(it)?)) as _);
        self.rules.insert(name.to_owned(), Arc::new(make));
        self
    }

    /// Adds a function, in place of any of its name.
    pub fn function<F: Function>(&mut self) -> &mut Self {
        self.functions.insert(F::NAME.to_owned(), Registered::of::<F>());
        self
    }

    pub(crate) fn find_function(&self, name: &str) -> Result<Registered, Refusal> {
        find(&self.functions, "function", name).copied()
    }

    pub(crate) fn build_rule(&self, spec: &RuleSpec) -> Result<Box<dyn Rule>, Refusal> {
        match spec {
            RuleSpec::Custom(it) => find(&self.rules, "rule", &it.name)?((), it),
            built_in => Ok(built_in.build().expect("only a custom rule needs a maker")),
        }
    }

    pub(crate) fn build_updater(
        &self,
        spec: &UpdaterSpec,
        it: Parameters,
    ) -> Result<Box<dyn Updater>, Refusal> {
        Ok(match *spec {
            UpdaterSpec::Async => Box::new(AsyncUpdater::new(it)),
            UpdaterSpec::Sync { workers, patience } => {
                Box::new(SyncUpdater::new(it, workers, patience))
            }
            UpdaterSpec::SoftSync { updates, scales_by_staleness } => {
                Box::new(SoftSyncUpdater::new(it, updates, scales_by_staleness))
            }
            UpdaterSpec::Timed { every } => Box::new(TimedUpdater::new(it, every)),
            UpdaterSpec::Ssp { workers, staleness } => {
                Box::new(SspUpdater::new(it, workers, staleness))
            }
            UpdaterSpec::Custom(ref custom) => {
                find(&self.updaters, "updater", &custom.name)?(it, custom)?
            }
        })
    }
}

impl fmt::Debug for Extensions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.updaters.keys().chain(self.rules.keys()).chain(self.functions.keys());
        f.debug_list().entries(names).finish()
    }
}

fn find<'a, T>(known: &'a BTreeMap<String, T>, kind: &str, name: &str) -> Result<&'a T, Refusal> {
    known.get(name).ok_or_else(|| {
        let names = listed(known.keys().map(|name| format!("{name:?}")));
        RefusalKind::Invalid.because(format!("the node has no {kind} {name:?}; it has [{names}]"))
    })
}

fn settings<S: DeserializeOwned>(Custom { name, settings }: &Custom) -> Result<S, Refusal> {
    serde_json::from_str(settings)
        .map_err(|error| RefusalKind::Invalid.because(format!("the settings of {name:?}: {error}")))
}
