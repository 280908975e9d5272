//! The meters of this process. Its reporter runs for as long as there are any.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::{Arc, Mutex};

use super::reporter::Reporter;
use super::{Meter, StreamStats};
use crate::sync::lock;
use crate::sys::{Homebound, PerProcess};

static REGISTRY: PerProcess<Mutex<Registry>> = PerProcess::new();

#[derive(Default)]
struct Registry {
    meters: BTreeMap<u64, Arc<Meter>>,
    last_id: u64,
    reporter: Option<Reporter>,
}

/// Looks at each meter. The lock is held during a look, so that no probe keeps a closed stream's
/// socket open, and not between two, so that streams can open and close.
pub(super) fn map<T>(look: impl Fn(&Meter) -> T) -> Vec<T> {
    let (mut from, last) = (0, lock(REGISTRY.get()).last_id);
    Vec::from_iter(std::iter::from_fn(|| {
        let registry = lock(REGISTRY.get());
        let (&id, meter) = registry.meters.range(from..).next().filter(|it| *it.0 <= last)?;
        from = id + 1;
        Some(look(meter))
    }))
}

/// A meter that is listed until this is dropped.
pub(crate) struct Registered(Homebound<Entry>);

struct Entry {
    id: u64,
    meter: Arc<Meter>,
}

impl Registered {
    pub fn new(meter: Meter) -> Self {
        let (meter, mut registry) = (Arc::new(meter), lock(REGISTRY.get()));
        if registry.reporter.is_none() {
            let hidden = |error: &_| tracing::debug!("ndwire stat will miss this process: {error}");
            registry.reporter = Reporter::start().inspect_err(hidden).ok();
        }
        registry.last_id += 1;
        let id = registry.last_id;
        registry.meters.insert(id, meter.clone());
        Self(Homebound::new(Entry { id, meter }))
    }

    /// The meter, for a handle that holds this out of its own reach.
    pub fn share(&self) -> Arc<Meter> {
        self.0.meter.clone()
    }

    /// Empty in a forked child.
    pub fn stats(&self) -> StreamStats {
        self.0.get().map(|entry| entry.meter.read()).unwrap_or_default()
    }
}

impl Deref for Registered {
    type Target = Meter;

    #[inline]
    fn deref(&self) -> &Meter {
        &self.0.meter
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let mut registry = lock(REGISTRY.get());
        registry.meters.remove(&self.id);
        let is_last = registry.meters.is_empty();
        let reporter = registry.reporter.take_if(|_| is_last);
        // Its thread may be waiting for the lock.
        drop(registry);
        drop(reporter);
    }
}
