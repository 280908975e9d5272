//! A node: one thread that takes requests in turn, so that no reader sees half an update.
//!
//! The `server` takes each request to its `model`. A model's `shard` holds this node's partitions
//! and takes steps. On its first node, a `leader` decides those steps.

mod address_space;
mod admission;
mod arrays;
mod budget;
mod catalog;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod http;
mod leader;
mod model;
mod relay;
mod replies;
mod server;
mod services;
mod shard;
mod storage;
mod verification;

use std::fmt;
use std::net::SocketAddr;
use std::thread::{self, JoinHandle};

use ndwire_transport::{OpenError, Options, Origin};

use self::http::Http;
use self::server::Server;
use self::services::Mailbox;
pub use self::storage::{DataOptions, Recovered};
use crate::{Error, Executor, Extensions, RefusalKind};

/// Settings of a node.
#[derive(Clone, Debug)]
pub struct NodeOptions {
    /// Settings of its streams. Each client over UDP has a log of its own, of 2 MiB by default.
    pub transport: Options,
    /// The most models. 65,536.
    pub max_models: usize,
    /// The most bytes of values and optimizer state in all models together. The process's
    /// memory limit: the least of the host's memory, its cgroup's limit and its resource limits.
    pub max_models_len: usize,
    /// The budget for updates that are on their way or wait for a later pass. Past it, they are
    /// held back. A quarter of the memory limit.
    pub max_pending_len: usize,
    /// Runs large work.
    pub executor: Executor,
    /// The user's own updaters, rules and functions.
    pub extensions: Extensions,
    /// Keeps the models on disk. Without it they are in memory only.
    pub data: Option<DataOptions>,
    /// Makes it a relay of these nodes, written as for [`Client::connect`](crate::Client::connect).
    pub relay_of: Option<String>,
    /// Serves `/status`, `/metrics`, `/healthz` and a page over HTTP here. It is read-only. On
    /// loopback only this user and root get the status, unless the transport has `plaintext`. On
    /// any other address anyone does, whatever the key. Port 0 picks a free one.
    pub http: Option<SocketAddr>,
}

impl Default for NodeOptions {
    fn default() -> Self {
        let transport = Options { log_len: 2 << 20, term_len: 8 << 20, ..Options::default() };
        let (memory, (executor, extensions)) = (transport.max_message_len, Default::default());
        Self {
            transport,
            max_models: 1 << 16,
            max_models_len: memory,
            max_pending_len: memory / 4,
            executor,
            extensions,
            data: None,
            relay_of: None,
            http: None,
        }
    }
}

/// A node that runs in this process until it is stopped or dropped.
///
/// ```
/// use ndwire_params::{DataOptions, Node, NodeOptions};
/// # let temporary = tempfile::tempdir()?;
/// # let folder = temporary.path();
///
/// let options = NodeOptions { data: Some(DataOptions::new(folder)), ..NodeOptions::default() };
/// let node = Node::start("127.0.0.1:0".parse()?, &options)?;
/// println!("{} has {} models", node.address(), node.recovered().len());
/// node.stop()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Node {
    address: SocketAddr,
    mailbox: Mailbox,
    http: Option<Http>,
    recovered: Vec<Recovered>,
    thread: Option<JoinHandle<Result<(), Error>>>,
    origin: Origin,
}

impl Node {
    /// Starts a node that listens on `address`, and in shared memory for this user's processes on
    /// this host. Port 0 picks a free one.
    pub fn start(address: SocketAddr, options: &NodeOptions) -> Result<Self, Error> {
        let mut server = Server::open(address, options)?;
        let address = server.address;
        if let Some(relay) = &server.relay {
            relay.check_not_own(address)?;
        }
        let mailbox = server.services.mailbox.clone();
        let http = options
            .http
            .map(|it| Http::start(it, &options.transport, mailbox.clone()))
            .transpose()?;
        let recovered = server.recover()?;
        let thread = thread::Builder::new().name("ndwire-node".to_owned()).spawn(|| server.run());
        Ok(Self {
            address,
            mailbox,
            http,
            recovered,
            thread: Some(thread.map_err(OpenError::from)?),
            origin: Origin::here(),
        })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Where it serves HTTP, if it was [asked to](NodeOptions::http).
    pub fn http_address(&self) -> Option<SocketAddr> {
        self.http.as_ref().map(|http| http.address)
    }

    /// The models that it has found in its data folder.
    pub fn recovered(&self) -> &[Recovered] {
        &self.recovered
    }

    /// False once it has failed, as on a full disk. [`stop`](Self::stop) then tells why.
    pub fn is_running(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// Takes no more requests, finishes storing, and lets its last replies out. In a forked child it
    /// does nothing.
    pub fn stop(mut self) -> Result<(), Error> {
        self.end()
    }

    fn end(&mut self) -> Result<(), Error> {
        self.http = None;
        if self.origin.is_inherited() {
            // The thread is the parent's, and so is the node.
            std::mem::forget(self.thread.take());
            return Ok(());
        }
        self.mailbox.post(|server| server.must_stop = true);
        let panicked = |_| Err(RefusalKind::Failed.because("the node has panicked").into());
        self.thread.take().map_or(Ok(()), |thread| thread.join().unwrap_or_else(panicked))
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Node").field(&self.address).finish()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            tracing::warn!("the node at {} has failed: {error}", self.address);
        }
    }
}
