//! What the demo's workers and its follower do, each in a process of its own.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ndwire_params::Model;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::network::{Shard, Weights};
use crate::output;

const REPORTS: u64 = 10;

/// A line from the follower.
#[derive(Serialize, Deserialize)]
pub struct Report {
    pub version: u64,
    pub loss: f32,
}

/// Trains, and then prints how long each round trip took, in nanoseconds.
pub fn work(mut model: Model, worker: u32, workers: u32, passes: u64) -> Result<()> {
    let shard = Shard::new(worker);
    let (mut version, mut nanos) = (model.pull()?, Vec::new());
    for _ in 0..passes {
        let update = Weights::of(&version)?.update(&shard, workers);
        let start = Instant::now();
        version = model.push_pull(&update.parts())?;
        nanos.push(start.elapsed().as_nanos() as u64);
    }
    Ok(output::line(json!(nanos))?)
}

/// Reports the loss on points that no worker has, for the first version, the last and some between.
pub fn follow(model: &Model, passes: u64, timeout: Duration) -> Result<()> {
    let (mut follower, shard, mut due) = (model.follow()?, Shard::new(u32::MAX), 0);
    loop {
        let version = follower.next_version(timeout)?.context("the training has stopped")?;
        let number = version.number();
        if number >= due {
            let loss = Weights::of(&version)?.loss(&shard);
            output::line(json!(Report { version: number, loss }))?;
            due = (number + passes.div_ceil(REPORTS)).min(passes);
        }
        if number == passes {
            return Ok(());
        }
    }
}
