//! A parameter server: nodes that apply updates to tensors and replicate them.
//!
//! [`Node`]s hold named models, cut into partitions. A model's tensors lie in [`Holder`]s, its
//! [`Rule`] says how an update changes them, and its [`Updater`] says when the next version is
//! published. A [`Client`] opens a [`Model`], which pushes, pulls, follows and calls a
//! [`function`].
//!
//! ```
//! use ndwire_params::frame::{Part, ndarray::array};
//! use ndwire_params::{Client, ClientOptions, Node, NodeOptions, Training};
//!
//! let node = Node::start("127.0.0.1:0".parse()?, &NodeOptions::default())?;
//! let client = Client::connect(&node.address().to_string(), &ClientOptions::default())?;
//!
//! let mut model = client.create("w", &[Part::new("", &array![1.0f32, 2.0])], Training::default())?;
//! let version = model.push_pull(&[Part::new("", &array![0.5f32, 0.5])])?;
//! assert_eq!(version.single()?.as_slice::<f32>()?, [1.5, 2.5]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod client;
mod compact;
mod encoding;
mod error;
mod executor;
mod extensions;
// It is shared with the `ndwire` command, and is no promise to others.
#[doc(hidden)]
pub mod files;
mod format;
pub mod function;
mod holder;
mod layout;
mod node;
mod number;
mod piece;
mod protocol;
mod rule;
// Like `files`.
#[doc(hidden)]
pub mod safetensors;
mod spec;
mod status;
mod tensor;
mod updater;

pub use client::{Client, ClientOptions, Follower, LoadOptions, Model, Progress, Shares, Version};
pub use encoding::Encoding;
pub use error::{Error, Refusal, RefusalKind};
pub use executor::{Executor, Task};
pub use extensions::Extensions;
pub use holder::{Holder, MAX_STATE, Region, Stretch};
pub use layout::Selection;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use node::fuzzing;
pub use node::{DataOptions, Node, NodeOptions, Recovered};
pub use number::Scalar;
pub use rule::{Repeats, Rule, Step};
pub use spec::{
    Adadelta, Adagrad, Adam, AdamW, Custom, Ftrl, Init, ModelSpec, Partitioning, RmsProp, RuleSpec,
    Sgd, TensorSpec, Training, UpdaterSpec, WorkerId, strip_compile_prefix,
};
pub use status::{ModelStatus, NodeStatus, WorkerStatus};
pub use tensor::{Tensor, Values};
pub use updater::{
    AsyncUpdater, Change, Figures, Parameters, SoftSyncUpdater, SspUpdater, SyncUpdater,
    TimedUpdater, Update, Updater,
};
pub use {ndwire_frame as frame, ndwire_transport as transport};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/embedding.md")]
struct ManualExamples;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/partitions.md")]
struct PartitionExamples;
