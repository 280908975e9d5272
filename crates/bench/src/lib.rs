//! The latency and throughput workloads that ndwire and its peers are measured with.
//!
//! One end calls [`latency`] or [`throughput`], and the other [`answer`]. Both write and check
//! every byte of every message, over any [`Link`]. Those in `params` are for the parameter server.

mod answer;
mod latency;
mod link;
#[cfg(feature = "ndwire")]
pub mod params;
mod payload;
#[cfg(feature = "report")]
pub mod report;
#[cfg(feature = "ndwire")]
mod streams;
mod throughput;

use std::time::Duration;

pub use answer::answer;
use anyhow::{Result, ensure};
pub use latency::{Latency, latency};
pub use link::Link;
use serde::{Deserialize, Serialize};
#[cfg(feature = "ndwire")]
pub use streams::Streams;
pub use throughput::{Throughput, throughput};

/// What to measure.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// The length of each message.
    pub size: usize,
    /// Messages per second, or `None` for as fast as it goes.
    pub rate: Option<f64>,
    /// How long to run before measuring.
    pub warm_up: Duration,
    /// How long to measure.
    pub duration: Duration,
    /// How long to wait for the other end.
    pub timeout: Duration,
}

/// The first message, which tells the answering end what follows.
#[derive(Serialize, Deserialize)]
struct Opening {
    size: usize,
    echoes: bool,
}

impl Plan {
    fn open(&self, link: &mut impl Link, echoes: bool) -> Result<()> {
        let is_valid = |rate: f64| rate.is_finite() && rate >= 0.001;
        ensure!(self.rate.is_none_or(is_valid), "the rate must be at least 0.001 per second");
        let opening = serde_json::to_vec(&Opening { size: self.size, echoes })?;
        link.send(opening.len(), |bytes| bytes.copy_from_slice(&opening))?;
        self.await_reply(link)
    }

    /// Returns when the other end has checked every message so far.
    fn synchronise(&self, link: &mut impl Link) -> Result<()> {
        link.send(Signal::Synchronise.len(self.size), |bytes| bytes.fill(0))?;
        self.await_reply(link)
    }

    fn close(&self, link: &mut impl Link) -> Result<()> {
        link.send(Signal::Close.len(self.size), |bytes| bytes.fill(0))?;
        self.await_reply(link)
    }

    fn await_reply(&self, link: &mut impl Link) -> Result<()> {
        let replies = link.receive(self.timeout, |_| ())?;
        ensure!(replies == 1, "the other end did not answer within {:?}", self.timeout);
        Ok(())
    }

    /// When message `index` is due, from the start of a paced run.
    fn due(rate: f64, index: u64) -> Duration {
        Duration::from_secs_f64(index as f64 / rate)
    }
}

/// A message that is told from the measured ones by its length alone.
#[derive(Clone, Copy)]
enum Signal {
    Synchronise = 1,
    Close = 2,
}

impl Signal {
    fn len(self, size: usize) -> usize {
        if size > 2 { self as usize } else { size + self as usize }
    }
}
