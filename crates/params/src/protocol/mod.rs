//! What clients and nodes say to each other.
//!
//! Each request and reply is one frame. Its metadata is a version byte and then one of the types
//! here, in postcard's encoding. Its arrays are the values, if there are any.
//!
//! A model's first node puts every operation in one order, as a list of [`Step`]s. A client stages
//! an operation on the other nodes, has the first one run it, and carries the steps that it is
//! told to the others. So nodes never talk to each other, and any client finishes what a dead one
//! has left. Nodes refuse requests that make no sense, but trust clients to carry what they are told.

mod shared_memory;

use std::time::Duration;

use ndwire_frame::{EncodeError, Encoder, Frame, Part, Source};
use ndwire_transport::{Options, StreamId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) use self::shared_memory::{
    check_descriptors_for_shared_memory, in_shared_memory, shared_memory_of,
};
use crate::compact;
use crate::layout::{Layout, NodeId};
use crate::piece::Header;
use crate::{ModelSpec, Refusal, WorkerId};

pub(crate) const REQUESTS: StreamId = StreamId(0x4E44_0001);
/// In shared memory, a client's replies have the id of its requests' session instead.
pub(crate) const REPLIES: StreamId = StreamId(0x4E44_0002);
/// A follower that is behind by less than this still gets every version.
pub(crate) const FOLLOWER_GRACE: Duration = Duration::from_millis(100);
const VERSION: u8 = 3;

/// Names one life of a model. It is random, so a handle never reaches a later model of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct ModelId(pub u64);

/// Names a request across connections and nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct RequestId {
    #[serde(with = "postcard::fixint::le")]
    pub client: u64,
    /// Counts up from 1. A client has one request open at a time.
    pub serial: u64,
}

/// Names an edit. It stays the same when the request is repeated, so that the edit counts once.
pub(crate) type Ticket = RequestId;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Request {
    pub id: RequestId,
    pub worker: Option<WorkerId>,
    pub ask: Ask,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Ask {
    Status,
    /// What does the node know of this name?
    Survey(String),
    /// Makes a model that nobody can open until it is confirmed.
    Create(String, Box<Description>),
    /// With the place that the client expects the node to have among the model's.
    Model(ModelId, usize, ModelAsk),
    /// The upload for the [`Grant`] with this id is still moving. It has no reply.
    Renew(u64),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ModelAsk {
    /// Initial values.
    Load(Vec<Header>),
    /// It is all there: store it. The first node may confirm it next, so the others keep it even
    /// if the creator goes.
    Seal(Option<Bookmark>),
    Confirm,
    Drop,
    /// To another node: check this, and keep it until a step names it.
    Stage(Operation),
    /// To another node: the steps from this number on. It has no reply.
    Carry(u64, Vec<Step>),
    /// To the first node: wait until there is memory for an edit of this length.
    Reserve {
        len: usize,
        is_push: bool,
    },
    /// To the first node.
    Run(Operation, Report),
    /// To the first node: send the first version that is newer than `has`, and those that come
    /// soon after. With `confirms`, [`Answer::Done`] follows the current version.
    Follow {
        has: Option<u64>,
        confirms: bool,
        /// As in a [`Report`].
        settled: StepCounts,
    },
    /// Ends the client's wait, and asks what it was waiting for. An edit that has not been accepted
    /// by now never will be.
    GiveUp(Option<Ticket>),
    /// To the first node, from a relay: answer once, when the learning rate differs from this one.
    WatchLearningRate(f64),
    /// To the first node: send the steps that the others may not have taken yet.
    ReadLog,
    /// To another node that is [unverified](Answer::Unverified): check that you can take these
    /// steps, which start at this number.
    Verify(u64, Vec<Step>),
    /// To the first node: tell the [`CreationState`].
    QueryCreation,
}

/// An edit and then a read, each of which may be missing. The pieces are those of the first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Operation {
    pub edit: Option<(Ticket, Edit)>,
    pub read: Option<Reading>,
    pub headers: Vec<Header>,
}

/// This, [`Step`] and [`Description`] are also stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Edit {
    /// `basis` is the version that the pusher last pulled.
    Push {
        pass: Option<u64>,
        basis: u64,
    },
    Call(String),
    LearningRate(f64),
    Leave,
    Join,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Reading {
    /// All tensors, or one.
    Pull(Option<usize>),
    Call(String),
    /// Only waits as a read would.
    Nothing,
    /// Stays staged, and is answered at each [`Step::Send`].
    Follow,
    /// All tensors, then the rule's state as further tensors, then a [`Bookmark`] as an array.
    Everything,
}

/// How far a model has got, as it is saved.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Bookmark {
    pub version: u64,
    pub passes: u64,
    pub learning_rate: Option<f64>,
    /// For each tensor, the rule's steps and the number of its arrays of state.
    pub steps: Vec<u64>,
    pub state_counts: Vec<usize>,
}

/// What the client has learnt from the other nodes.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Report {
    pub settled: StepCounts,
    /// Staged edits whose client has gone or moved on.
    pub doubtful: Vec<Ticket>,
    /// The bytes of this operation on all nodes.
    pub len: usize,
}

/// The fewest and the most steps that any of the other nodes has taken.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct StepCounts {
    pub min: u64,
    pub max: u64,
}

impl Default for StepCounts {
    fn default() -> Self {
        Self { min: u64::MAX, max: 0 }
    }
}

impl StepCounts {
    pub fn include(&mut self, step_count: u64) {
        (self.min, self.max) = (self.min.min(step_count), self.max.max(step_count));
    }
}

/// One decision of a model's first node.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Step {
    /// Gives a staged push to the updater, or runs a staged function.
    Apply(Ticket),
    /// A staged push counts, in a later pass.
    Keep(Ticket),
    /// A staged edit will never be applied.
    Discard(Ticket),
    /// Closes the pass.
    Publish,
    LearningRate(f64),
    /// Answers a staged read.
    Read(RequestId),
    /// Sends the published version to the follower with this client id.
    Send(u64),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Description {
    pub id: ModelId,
    /// The node's place in the layout.
    pub member: usize,
    pub spec: ModelSpec,
    pub layout: Layout,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Standing {
    pub version: u64,
    /// Of the worker who asked. Only the first node knows it.
    pub next_pass: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Reply {
    /// That of the request, or 0 if it could not be read.
    pub serial: u64,
    pub answer: Answer,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    Refused(Refusal),
    /// A `NodeStatus` as JSON, whose figures postcard cannot carry.
    Status(String),
    Surveyed(Box<Survey>),
    /// Somebody else is making that model, and has loaded this many pieces.
    Busy(u64),
    Done(Standing),
    Staged {
        steps_taken: u64,
        doubtful: Vec<Ticket>,
    },
    /// The edit is accepted, and another answer follows. Carry the steps from this number on.
    Steps(u64, Vec<Step>),
    /// The node is getting on with what comes first, and another answer follows.
    StillWaiting,
    /// The edit needs a reservation.
    Full,
    /// The edit was taken for that of a dead client. It needs a new ticket.
    Abandoned,
    /// The arrays are those of the patches, or a function's result.
    Values(Standing, Vec<(usize, Extent)>),
    /// The edit is accepted, but the read has failed.
    Unread(Refusal),
    /// The edit may or may not count.
    Unconfirmed(Refusal),
    /// `for_what` is `None` if the node had nothing of that client's waiting.
    WasWaiting {
        for_what: Option<String>,
        is_accepted: bool,
        standing: Standing,
    },
    LearningRate(f64),
    Granted(Grant),
    /// The node has restarted, perhaps on an older copy of its data directory. It stages nothing
    /// until it is [verified](ModelAsk::Verify).
    Unverified,
    Creation(CreationState),
    /// The node cannot serve this connection through shared memory, for this reason. The request
    /// may or may not have been served.
    UseUdp(String),
    /// Why a relay cannot reach a node. Another answer may follow.
    UpstreamFailure(String),
}

/// Memory that is reserved for an edit.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub id: u64,
    /// It expires this long after it was granted or last [renewed](Ask::Renew).
    pub lifetime: Duration,
}

/// What a model's first node has decided about it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum CreationState {
    InProgress,
    Confirmed,
    /// It was discarded or dropped, and will never be confirmed.
    Absent,
}

/// An unconfirmed part of a model, on a node other than its first.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct PendingPart {
    pub id: ModelId,
    pub first_node: NodeId,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Survey {
    pub node: NodeId,
    /// A longer edit needs a reservation.
    pub unreserved_len: usize,
    pub is_relay: bool,
    pub model: Option<(Description, Standing)>,
    /// The model's current learning rate, if this is its first node and its rule has one.
    pub learning_rate: Option<f64>,
    pub unconfirmed: Vec<ModelId>,
    /// Those of every name.
    pub pending_parts: Vec<PendingPart>,
    /// Some of its models, in words.
    pub names: String,
}

/// Which values of a tensor a reply has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Extent {
    /// All that the node holds.
    Share,
    /// An array before them has the number of the first element and the length of each stretch.
    Spans,
    /// An array before them has the id of each row of a table.
    Rows,
}

/// The settings for requests and replies, none of which may be skipped.
pub(crate) fn lossless(options: &Options) -> Options {
    Options {
        latest: false,
        reliable: true,
        tether: true,
        auto_acknowledge: true,
        min_group_size: 0,
        session_id: None,
        ..options.clone()
    }
}

/// Replaces the contents of `meta`.
pub(crate) fn encode(value: &impl Serialize, meta: &mut Vec<u8>) {
    meta.clear();
    meta.push(VERSION);
    compact::append(value, meta);
}

/// Lends the frame of `meta` and `arrays`, which are named by their numbers.
pub(crate) fn with_frame<T>(
    meta: &[u8],
    arrays: &[impl Source],
    send: impl FnOnce(&Encoder<'_>) -> T,
) -> Result<T, EncodeError> {
    let names = Vec::from_iter((1..arrays.len()).map(|number| number.to_string()));
    let names = std::iter::once("").chain(names.iter().map(String::as_str));
    let parts = Vec::from_iter(names.zip(arrays).map(|(name, array)| Part::new(name, array)));
    Ok(send(&Encoder::new(&parts)?.with_meta(meta)?))
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let frame = Frame::decode(bytes).map_err(|error| error.to_string())?;
    match frame.meta().split_first() {
        Some((&VERSION, rest)) => compact::read(rest),
        Some((other, _)) => Err(format!("it is in version {other} of the protocol, not {VERSION}")),
        None => Err("it has no header".to_owned()),
    }
}
