//! What the harness tells each end of a run, and what that end then does.
//!
//! An end is a process whose one argument is an [`End`] as JSON. The answering end prints a line
//! when it listens, and stays until its input closes. The measuring end prints an [`Outcome`].

mod run;

use std::net::SocketAddr;
use std::path::PathBuf;

use ndwire_bench::Plan;
pub use run::spin;
use serde::{Deserialize, Serialize};

/// One end of one run.
#[derive(Clone, Serialize, Deserialize)]
pub struct End {
    pub contestant: String,
    pub measures: bool,
    pub work: Work,
    pub plan: Plan,
    pub tuning: Tuning,
    /// Where this end listens, if the contestant wants an address.
    pub here: SocketAddr,
    /// Where the other end does.
    pub there: SocketAddr,
    /// A folder in memory that only this run has, and so a unique name.
    pub folder: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Work {
    /// Messages of bytes, one way.
    Stream,
    RoundTrip,
    /// Arrays of `i32`, one way. Each is filled with its number, and its least element is checked.
    ArrayStream,
    /// An array that is numbered in its first element, there and back.
    ArrayRoundTrip,
    /// Adds `f32` ones to a server's values, and fetches the result into an array of the caller's.
    PushPull,
    /// Fetches random rows of a server's table, and adds to them.
    Rows,
    /// These three work on `f32` values that are already at the server.
    Add,
    Sum,
    Adam,
}

impl Work {
    pub fn has_two_ends(self) -> bool {
        !matches!(self, Self::Add | Self::Sum | Self::Adam)
    }

    pub fn is_stream(self) -> bool {
        matches!(self, Self::Stream | Self::ArrayStream)
    }
}

/// One way to set a contestant up.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Tuning {
    pub medium: Medium,
    pub cores: Cores,
    /// Whether it waits without sleeping.
    pub spins: bool,
    pub mtu: Option<usize>,
    /// The bytes of its queue: a term, a pool or a high-water mark.
    pub queue_len: Option<usize>,
    /// How long Aeron ignores another NAK for a range that it has just retransmitted.
    pub retransmit_linger_us: Option<u64>,
    pub congestion_control: Option<CongestionControl>,
}

/// TCP's algorithm.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CongestionControl {
    Cubic,
    Bbr,
}

impl CongestionControl {
    /// The kernel's name for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cubic => "cubic",
            Self::Bbr => "bbr",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Medium {
    Udp,
    Tcp,
    Unix,
    Memory,
}

/// Where the two ends run, with all their threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cores {
    /// On one core each.
    Apart,
    /// On the same core, which spares ends that sleep the waking of an idle one.
    Together,
    /// Wherever the kernel likes.
    Free,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    MessagesPerS(f64),
    /// Times in nanoseconds, each with how often it occurred.
    Times(Vec<(u64, u64)>),
}
