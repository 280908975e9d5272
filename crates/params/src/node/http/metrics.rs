//! A node's status as Prometheus gauges.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::{ModelStatus, NodeStatus, WorkerStatus};

/// A name, its help, and its value if it has one.
type Gauge<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

const OF_NODE: &[Gauge<NodeStatus>] = &[
    ("models", "Models with partitions here", |it| count(it.models.len())),
    ("unfinished_models", "Models that are being made", |it| count(it.unfinished.len())),
    ("connections", "Connected clients", |it| count(it.clients)),
    ("local_connections", "Clients in shared memory", |it| count(it.local_clients)),
    ("pending_bytes", "Updates let in and not yet applied", |it| count(it.pending_bytes)),
    ("held_back_updates", "Updates that wait for memory", |it| count(it.held_back)),
];

const OF_MODEL: &[Gauge<ModelStatus>] = &[
    ("model_version", "The published version", |it| Some(it.version as f64)),
    ("model_version_age_seconds", "Time since it was published", |it| it.version_age_s),
    ("model_failed", "1 if it can no longer be used", |it| flag(it.failure.is_some())),
    ("model_first_node", "1 if this node decides for it", |it| flag(it.is_first)),
    ("model_held_up", "1 while some workers wait for others", |it| {
        flag(it.waiting_for.is_some()).filter(|_| it.is_first)
    }),
    ("model_ready", "1 if its pass is complete", |it| flag(it.figures.get("is_ready")?.as_bool()?)),
    ("model_accumulated_updates", "Updates in the open pass", |it| {
        it.figures.get("accumulated_updates")?.as_f64()
    }),
    ("model_waiting_readers", "Reads that wait for their turn", |it| count(it.waiting_readers)),
    ("model_staged_updates", "Updates that wait for their turn", |it| count(it.staged)),
    ("model_followers", "Followers", |it| count(it.followers)),
    ("model_partitions", "Partitions here", |it| count(it.partitions)),
    ("model_size_bytes", "Values here", |it| count(it.bytes)),
    ("model_table_rows", "Rows of its tables here", |it| count(it.table_rows)),
    ("model_learning_rate", "The learning rate", |it| it.learning_rate),
];

const OF_WORKER: &[Gauge<WorkerStatus>] = &[
    ("worker_behind_passes", "How far it is behind the foremost", |it| Some(it.behind as f64)),
    ("worker_awaited", "1 while it holds others up", |it| flag(it.is_awaited)),
    ("worker_idle_seconds", "Time since its last push", |it| it.idle_s),
];

fn count(count: usize) -> Option<f64> {
    Some(count as f64)
}

fn flag(is_set: bool) -> Option<f64> {
    count(is_set.into())
}

pub(super) fn encode(status: &NodeStatus) -> String {
    let (mut registry, mut out) = (Registry::with_prefix("ndwire"), String::new());
    registry.register_collector(Box::new(Gauges(status.clone())));
    text::encode(&mut out, &registry).expect("a string takes any text");
    out
}

#[derive(Debug)]
struct Gauges(NodeStatus);

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let label = |model: &ModelStatus| ("model", model.name.clone());
        let models = Vec::from_iter(self.0.models.iter().map(|it| (vec![label(it)], it)));
        let workers = Vec::from_iter(self.0.models.iter().flat_map(|model| {
            let present = model.workers.iter().filter(|worker| !worker.has_left);
            present.map(move |it| (vec![label(model), ("worker", it.id.to_string())], it))
        }));
        encode_all(&mut encoder, OF_NODE, &[(Vec::new(), &self.0)])?;
        encode_all(&mut encoder, OF_MODEL, &models)?;
        encode_all(&mut encoder, OF_WORKER, &workers)
    }
}

fn encode_all<T>(
    encoder: &mut DescriptorEncoder<'_>,
    gauges: &[Gauge<T>],
    subjects: &[(Vec<(&str, String)>, &T)],
) -> fmt::Result {
    for (name, help, value_of) in gauges {
        let mut gauge = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
        for (labels, subject) in subjects {
            match value_of(subject) {
                Some(value) if labels.is_empty() => gauge.encode_gauge(&value)?,
                Some(value) => gauge.encode_family(labels)?.encode_gauge(&value)?,
                None => {}
            }
        }
    }
    Ok(())
}
