//! What can go wrong between a client and a node.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use ndwire_frame::EncodeError;
use ndwire_transport::{Inherited, OpenError, RecvError, TooLong};
use serde::{Deserialize, Serialize};
use thiserror::Error;

use crate::{TensorSpec, WorkerId};

/// Why a request was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum RefusalKind {
    /// The request makes no sense, or is in another version of the protocol.
    Invalid,
    /// The nodes have no such model, or no longer have it.
    UnknownModel,
    /// A name, type, shape or address does not fit the model.
    Mismatch,
    /// The model exists with other tensors or other training.
    Conflict,
    /// The push lacks a worker id, or has one or a pass that the model does not take.
    Worker,
    /// A limit of the node is reached.
    Limit,
    /// An update has NaN or infinity.
    NotFinite,
    /// The list of nodes lacks one of the model's, or has one twice.
    Nodes,
    /// The user's own updater, rule or function has panicked, or a relay cannot reach its nodes.
    Failed,
    /// The node cannot write to its disk.
    Storage,
    /// The node has restarted from a checkpoint, and later updates are lost.
    WentBack,
}

/// A request that was refused. It has changed nothing, on any node.
#[derive(Clone, Debug, Error, PartialEq, Eq, Serialize, Deserialize)]
#[error("{message}")]
#[non_exhaustive]
pub struct Refusal {
    /// The kind of cause.
    pub kind: RefusalKind,
    /// The cause.
    pub message: String,
}

impl RefusalKind {
    /// A refusal of this kind.
    pub fn because(self, cause: impl ToString) -> Refusal {
        Refusal { kind: self, message: cause.to_string() }
    }
}

impl Refusal {
    pub(crate) fn not_finite(tensor: &TensorSpec) -> Self {
        RefusalKind::NotFinite.because(format!("NaN or infinity for the tensor {tensor}"))
    }

    /// The same, naming the model, and the worker where that is the news.
    pub(crate) fn about(self, model: &str, worker: Option<WorkerId>) -> Self {
        let sender = match (self.kind, worker) {
            (RefusalKind::NotFinite, Some(worker)) => format!("worker {worker} sent "),
            (RefusalKind::NotFinite, None) => "a client with no worker id sent ".to_owned(),
            _ => String::new(),
        };
        Self { message: format!("model {model:?}: {sender}{self}"), ..self }
    }
}

/// A call of a client that failed. An update has changed nothing unless the error says so.
///
/// ```
/// use ndwire_params::Error;
///
/// /// `None` if nobody knows.
/// fn has_counted(error: &Error) -> Option<bool> {
///     match error {
///         Error::Unconfirmed(_) => None,
///         Error::Accepted(_) => Some(true),
///         _ => Some(false),
///     }
/// }
/// ```
#[derive(Debug, Error)]
#[allow(missing_docs, reason = "each variant's message explains it and its fields")]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("timed out waiting for {0}")]
    TimedOut(String),
    #[error("the node has not confirmed an update, which may or may not count")]
    Unconfirmed(#[source] Box<Error>),
    #[error("{0}; the update itself was accepted")]
    Accepted(Box<Error>),
    #[error("the node at {node} sent a reply that cannot be read: {cause}")]
    Unreadable { node: String, cause: String },
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("interrupted")]
    Interrupted,
    #[error("the request cannot be sent: {0}")]
    Unsendable(String),
    #[error(transparent)]
    Receive(#[from] RecvError),
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error(transparent)]
    Encode(#[from] EncodeError),
    #[error(transparent)]
    TooLong(#[from] TooLong),
    #[error(transparent)]
    Inherited(#[from] Inherited),
}

/// Names the file that an error is about.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T, Error>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| Error::File { path: path.to_owned(), cause })
    }
}

/// The first few items, with commas between them.
pub(crate) fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    const SHOWN: usize = 16;
    let mut items = items.into_iter();
    let shown = Vec::from_iter(items.by_ref().take(SHOWN).map(|item| item.to_string()));
    shown.join(", ") + if items.next().is_some() { " and more" } else { "" }
}
