//! The client of a list of nodes.
//!
//! A `model` turns a call into pieces, an `exchange` takes them through the nodes of the `cluster`,
//! and a `link` is the way to one node. Replies make a `delivery`, and that a `version`.

mod calls;
mod cluster;
mod delivery;
mod exchange;
mod feed;
mod fitting;
mod follower;
mod lifecycle;
mod link;
mod loading;
mod model;
mod progress;
mod residuals;
mod saving;
mod shares;
mod version;

use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub(crate) use delivery::{Delivery, Place};
pub(crate) use exchange::Setback;
pub use follower::Follower;
pub use loading::LoadOptions;
pub use model::Model;
use ndwire_frame::Part;
use ndwire_transport::{DEFAULT_TIMEOUT, Options, Origin};
pub use progress::Progress;
pub use shares::Shares;
pub use version::Version;

use self::cluster::Cluster;
use self::fitting::{check_values, fit};
use self::lifecycle::{Found, Initial};
use self::link::Link;
use crate::protocol::Bookmark;
use crate::{Error, ModelSpec, NodeStatus, TensorSpec, Training, WorkerId};

/// Settings of a client.
#[derive(Clone, Debug)]
pub struct ClientOptions {
    /// Who pushes. The updaters `sync` and `ssp` need it.
    pub worker: Option<WorkerId>,
    /// How long a call waits while no byte moves. 30 s.
    pub timeout: Duration,
    /// Hears how far long transfers have got.
    pub progress: Option<Progress>,
    /// Settings of its streams.
    pub transport: Options,
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self {
            worker: None,
            timeout: DEFAULT_TIMEOUT,
            progress: None,
            transport: Options::default(),
        }
    }
}

/// Connections to some nodes. It and its models make one call at a time, from any thread, so each
/// worker needs a client of its own. In a forked child they fail with [`Error::Inherited`].
///
/// ```
/// use ndwire_params::frame::{Part, ndarray::array};
/// use ndwire_params::{Client, ClientOptions, RuleSpec, Training, UpdaterSpec, WorkerId};
/// # let node = ndwire_params::Node::start("127.0.0.1:0".parse()?, &Default::default())?;
/// # let servers = node.address().to_string();
///
/// let training = Training::new(UpdaterSpec::sync(2.try_into()?), RuleSpec::Mean);
/// let worker = |id| {
///     let options = ClientOptions { worker: Some(WorkerId(id)), ..ClientOptions::default() };
///     Client::connect(&servers, &options)?.create("w", &[Part::new("", &array![0f32])], training.clone())
/// };
/// let (mut first, mut second) = (worker(0)?, worker(1)?);
/// first.push(&[Part::new("", &array![1f32])])?;
/// let version = second.push_pull(&[Part::new("", &array![3f32])])?;
/// assert_eq!(version.single()?.as_slice::<f32>()?, [2.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    cluster: Mutex<Cluster>,
    servers: Vec<String>,
    options: ClientOptions,
    /// It takes the place of the one in `options`.
    timeout: Mutex<Duration>,
    origin: Origin,
}

impl Client {
    /// Prepares calls to nodes, which may start later. `servers` is a list of `HOST:PORT` with
    /// commas, in any order. A node of this user on this host is reached through shared memory,
    /// unless it is written `udp://HOST:PORT`.
    pub fn connect(servers: &str, options: &ClientOptions) -> Result<Self, Error> {
        let client = Self::unopened(servers, options)?;
        client
            .cluster(None)?
            .links
            .iter_mut()
            .try_for_each(|link| link.open(&options.transport))?;
        Ok(client)
    }

    /// Makes a model with `initial` values, of which rows with ids make a table. If one of that
    /// name has the same tensors and training, it is opened instead, and its values stay.
    pub fn create(
        &self,
        name: &str,
        initial: &[Part<'_>],
        training: Training,
    ) -> Result<Model, Error> {
        let spec = ModelSpec { tensors: initial.iter().map(TensorSpec::from).collect(), training };
        self.create_with(name, &spec, initial)
    }

    /// Like [`create`](Self::create). What `initial` leaves out starts as its [`Init`](crate::Init)
    /// says, and need not travel.
    pub fn create_with(
        &self,
        name: &str,
        spec: &ModelSpec,
        initial: &[Part<'_>],
    ) -> Result<Model, Error> {
        spec.check().map_err(|refusal| refusal.about(name, None))?;
        self.make(name, spec, &|plan| fit(plan, initial), None)
    }

    /// Opens a model that exists.
    pub fn open(&self, name: &str) -> Result<Model, Error> {
        self.open_as(name, self.0.options.worker)
    }

    /// Removes a model from its nodes. Its handles and followers then fail, even if the name is
    /// used again.
    pub fn drop_model(&self, name: &str) -> Result<(), Error> {
        self.cluster(None)?.drop_model(name)
    }

    /// The state of each node, in the order of the list.
    pub fn status(&self) -> Result<Vec<NodeStatus>, Error> {
        self.cluster(None)?.read_statuses()
    }

    /// Changes how long later calls wait while no byte moves, those of its models and of new
    /// followers too.
    pub fn set_timeout(&self, timeout: Duration) {
        if let Ok(mut current) = self.lock(&self.0.timeout) {
            *current = timeout;
        }
    }

    /// Ends its connections. A later call, of a model too, opens new ones.
    pub fn disconnect(&self) {
        if let Ok(mut cluster) = self.cluster(None) {
            cluster.links.iter_mut().for_each(Link::part);
        }
    }

    /// A client that connects when it is first used.
    pub(crate) fn unopened(servers: &str, options: &ClientOptions) -> Result<Self, Error> {
        let servers = servers.trim().strip_suffix(',').unwrap_or(servers);
        let servers = Vec::from_iter(servers.split(',').map(|it| it.trim().to_owned()));
        let links = servers.iter().map(|it| Link::new(it)).collect::<Result<_, _>>()?;
        let cluster = Mutex::new(Cluster::new(links, options.clone()));
        let (timeout, origin) = (Mutex::new(options.timeout), Origin::here());
        Ok(Self(Arc::new(Shared { cluster, servers, options: options.clone(), timeout, origin })))
    }

    /// Whether one of its nodes is the one that listens on `address`.
    pub(crate) fn lists(&self, address: SocketAddr) -> Result<bool, Error> {
        let is_same = |listed: SocketAddr| {
            let is_among_all = address.ip().is_unspecified() && listed.ip().is_loopback();
            listed == address || (is_among_all && listed.port() == address.port())
        };
        let resolve = |link: &Link| link.place.resolve(&self.0.options.transport);
        Ok(self.cluster(None)?.links.iter().flat_map(resolve).any(is_same))
    }

    pub(crate) fn open_as(&self, name: &str, worker: Option<WorkerId>) -> Result<Model, Error> {
        match self.cluster(worker)?.find(name)? {
            Found::Model(route, standing) => {
                Ok(Model::new(self.clone(), name, route, worker, standing))
            }
            Found::Nothing(surveys) => Err(lifecycle::unknown(name, &surveys).into()),
        }
    }

    fn make(
        &self,
        name: &str,
        spec: &ModelSpec,
        initial: Initial<'_, '_>,
        bookmark: Option<Bookmark>,
    ) -> Result<Model, Error> {
        let worker = self.0.options.worker;
        let (route, standing, is_new) =
            self.cluster(worker)?.create(name, spec, initial, bookmark)?;
        let mut model = Model::new(self.clone(), name, route, worker, standing);
        model.is_new = is_new;
        Ok(model)
    }

    /// New links to some of the nodes, without waiting for a call that is under way.
    fn twins(&self, links: &[usize]) -> (Vec<Link>, ClientOptions) {
        let twin = |&link: &usize| Link::new(&self.0.servers[link]).expect("it was parsed before");
        let timeout = self.lock(&self.0.timeout).map_or(self.0.options.timeout, |it| *it);
        (links.iter().map(twin).collect(), ClientOptions { timeout, ..self.0.options.clone() })
    }

    fn max_message_len(&self) -> usize {
        self.0.options.transport.max_message_len
    }

    /// Waits for this call's turn at the connections.
    fn cluster(&self, worker: Option<WorkerId>) -> Result<MutexGuard<'_, Cluster>, Error> {
        let mut cluster = self.lock(&self.0.cluster)?;
        cluster.worker = worker;
        cluster.options.timeout = *self.lock(&self.0.timeout)?;
        Ok(cluster)
    }

    /// A forked child may find a lock held for good, and its edits would have its parent's tickets.
    fn lock<'a, T>(&self, mutex: &'a Mutex<T>) -> Result<MutexGuard<'a, T>, Error> {
        self.0.origin.check()?;
        Ok(mutex.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.0.servers).finish()
    }
}

fn unreadable(cause: &str) -> Error {
    Error::Unreadable { node: "one of the addresses".to_owned(), cause: cause.to_owned() }
}
