//! What a node tells about itself.

use serde::{Deserialize, Serialize};

use crate::{Figures, ModelSpec, WorkerId};

/// The state of one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeStatus {
    /// Tells it from every other node, at whatever address it is reached.
    pub id: String,
    /// Where it listens.
    pub address: String,
    /// The nodes that it is a relay of.
    pub relay_of: Option<String>,
    /// The number of connections.
    pub clients: usize,
    /// How many of those are through shared memory.
    pub local_clients: usize,
    /// The bytes of updates that it has let in and not yet applied.
    pub pending_bytes: usize,
    /// The number of updates that wait for memory.
    pub held_back: usize,
    /// The models that are being made, or whose creator has died and whose first node was not asked.
    pub unfinished: Vec<String>,
    /// The models that it holds partitions of, by name.
    pub models: Vec<ModelStatus>,
}

/// The state of one model on one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelStatus {
    /// Its name.
    pub name: String,
    /// The published version. The initial values are version 0.
    pub version: u64,
    /// The seconds since that was published or the node started, on the first node.
    pub version_age_s: Option<f64>,
    /// Why it can no longer be used.
    pub failure: Option<String>,
    /// What some workers are waiting for, such as `worker 3`, on the first node.
    pub waiting_for: Option<String>,
    /// The number of reads that wait for their turn.
    pub waiting_readers: usize,
    /// Up to 1,024 of its workers, on the first node: the awaited, then those furthest behind.
    pub workers: Vec<WorkerStatus>,
    /// How many more workers it has had.
    pub unlisted_workers: usize,
    /// The number of nodes that hold its partitions.
    pub nodes: usize,
    /// Whether this node decides for them.
    pub is_first: bool,
    /// The number of partitions here.
    pub partitions: usize,
    /// The size of the values here.
    pub bytes: usize,
    /// The number of rows that its tables have here.
    pub table_rows: usize,
    /// The number of updates that wait here for their turn.
    pub staged: usize,
    /// The number of followers.
    pub followers: usize,
    /// The learning rate as it is now, if the rule has one.
    pub learning_rate: Option<f64>,
    /// The updater's figures, on the first node.
    pub figures: Figures,
    /// Its tensors, updater and rule.
    pub spec: ModelSpec,
}

/// A worker that has pushed to a model, joined it or left it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WorkerStatus {
    /// Its id.
    pub id: WorkerId,
    /// The pass that its next push belongs to.
    pub next_pass: u64,
    /// By how many passes it is behind the foremost worker.
    pub behind: u64,
    /// Whether other workers are held up until it pushes.
    pub is_awaited: bool,
    /// Whether it has left.
    pub has_left: bool,
    /// The seconds since its last push, if there was one since the node started.
    pub idle_s: Option<f64>,
}
