use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use ndwire_params::frame::Part;
use ndwire_params::frame::ndarray::Array1;
use ndwire_params::{
    Client, ClientOptions, Error, Follower, Model, ModelSpec, ModelStatus, Node, NodeOptions,
    Refusal, RuleSpec, TensorSpec, Training, UpdaterSpec, Version, WorkerId,
};

pub const PATIENCE: Duration = Duration::from_secs(60);
/// A vector of this many `i64` is cut into partitions.
pub const SPREAD_LEN: usize = 10_000;
pub const MOMENT: Duration = Duration::from_millis(200);

pub fn node() -> Node {
    node_with(&NodeOptions::default())
}

pub fn node_with(options: &NodeOptions) -> Node {
    Node::start("127.0.0.1:0".parse().unwrap(), options).unwrap()
}

pub fn options(worker: Option<u64>) -> ClientOptions {
    ClientOptions { worker: worker.map(WorkerId), timeout: PATIENCE, ..ClientOptions::default() }
}

/// A client over UDP.
pub fn connect(address: SocketAddr, options: &ClientOptions) -> Client {
    Client::connect(&format!("udp://{address}"), options).unwrap()
}

/// A client through shared memory.
pub fn client(node: &Node, worker: Option<u64>) -> Client {
    Client::connect(&node.address().to_string(), &options(worker)).unwrap()
}

/// Several nodes, and the way that clients take to them.
pub struct Cluster {
    pub nodes: Vec<Node>,
    pub over_udp: bool,
}

impl Cluster {
    pub fn of(count: usize) -> Self {
        Self::with(count, &NodeOptions::default())
    }

    pub fn with(count: usize, options: &NodeOptions) -> Self {
        Self { nodes: (0..count).map(|_| node_with(options)).collect(), over_udp: false }
    }

    /// One node and three, each through shared memory and over UDP.
    pub fn each_with(options: &NodeOptions) -> impl Iterator<Item = Self> {
        let kinds = [(1, false), (1, true), (3, false), (3, true)].into_iter();
        kinds.map(|(count, over_udp)| Self { over_udp, ..Self::with(count, options) })
    }

    pub fn each() -> impl Iterator<Item = Self> {
        static USUAL: LazyLock<NodeOptions> = LazyLock::new(NodeOptions::default);
        Self::each_with(&USUAL)
    }

    pub fn servers(&self) -> String {
        let scheme = if self.over_udp { "udp://" } else { "" };
        Vec::from_iter(self.nodes.iter().map(|node| format!("{scheme}{}", node.address())))
            .join(",")
    }

    pub fn client(&self, worker: Option<u64>) -> Client {
        self.client_with(&options(worker))
    }

    pub fn client_with(&self, options: &ClientOptions) -> Client {
        Client::connect(&self.servers(), options).unwrap()
    }

    /// A worker whose calls soon time out.
    pub fn hasty(&self, worker: u64) -> Client {
        self.client_with(&ClientOptions { timeout: MOMENT * 10, ..options(Some(worker)) })
    }

    /// The state of the only model on each node.
    pub fn models(&self) -> Vec<ModelStatus> {
        self.client(None).status().unwrap().into_iter().flat_map(|node| node.models).collect()
    }
}

pub fn wait_until(mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn count(number: u32) -> NonZeroU32 {
    NonZeroU32::new(number).unwrap()
}

pub fn adding(updater: UpdaterSpec) -> Training {
    Training::new(updater, RuleSpec::Add)
}

pub fn sync(workers: u32) -> Training {
    adding(UpdaterSpec::sync(count(workers)))
}

/// Makes or opens the model "w": `len` zeros.
pub fn zeros(client: &Client, len: usize, training: Training) -> Model {
    client.create("w", &[Part::new("", &Array1::<i64>::zeros(len))], training).unwrap()
}

pub fn filled(model: &Model, value: i64) -> Array1<i64> {
    Array1::from_elem(model.spec().tensors[0].shape[0], value)
}

pub fn add(model: &mut Model, value: i64) {
    model.push(&[Part::new("", &filled(model, value))]).unwrap();
}

/// The number of a version, and the value that all its elements have.
pub fn level(version: &Version) -> (u64, i64) {
    let mut values = version.arrays().flat_map(|array| array.as_slice::<i64>().unwrap());
    let first = *values.next().unwrap();
    assert!(values.all(|&value| value == first), "the version is mixed");
    (version.number(), first)
}

pub fn refusal<T>(outcome: Result<T, Error>) -> Refusal {
    match outcome {
        Err(Error::Refused(refusal)) => refusal,
        Err(other) => panic!("{other}"),
        Ok(_) => panic!("it was not refused"),
    }
}

/// Makes or opens the model "w".
pub fn made(client: &Client, tensors: Vec<TensorSpec>, training: Training) -> Model {
    client.create_with("w", &ModelSpec { tensors, training }, &[]).unwrap()
}

pub fn next(follower: &mut Follower) -> Version {
    follower.next_version(PATIENCE).unwrap().unwrap()
}
