//! One-way streams.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::payload::Filler;
use crate::{Link, Plan};

/// The clock is read once for about this many bytes.
const UNCLOCKED_LEN: usize = 64 << 10;
/// However long they are, this many messages warm up, since the first ones wait for new memory.
const LEAST_WARMING: u64 = 8;

/// What a stream carried, without headers, until the other end had checked all of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names carry their units")]
pub struct Throughput {
    pub size: usize,
    pub count: u64,
    pub seconds: f64,
    pub bytes_per_s: f64,
    pub messages_per_s: f64,
}

/// Sends as fast as the link takes messages, or at the plan's rate.
pub fn throughput(link: &mut impl Link, plan: &Plan) -> Result<Throughput> {
    plan.open(link, false)?;
    let mut filler = Filler::default();
    stream(link, plan, &mut filler, plan.warm_up)?;
    let start = Instant::now();
    let count = stream(link, plan, &mut filler, plan.duration)?;
    let seconds = start.elapsed().as_secs_f64();
    plan.close(link)?;
    let messages_per_s = count as f64 / seconds;
    let bytes_per_s = messages_per_s * plan.size as f64;
    Ok(Throughput { size: plan.size, count, seconds, bytes_per_s, messages_per_s })
}

fn stream(
    link: &mut impl Link,
    plan: &Plan,
    filler: &mut Filler,
    duration: Duration,
) -> Result<u64> {
    let (start, first) = (Instant::now(), filler.count);
    let run_len = if plan.rate.is_some() { 1 } else { UNCLOCKED_LEN.div_ceil(plan.size.max(64)) };
    loop {
        for _ in 0..run_len {
            link.send(plan.size, |bytes| filler.fill(bytes))?;
        }
        if let Some(rate) = plan.rate {
            let due = Plan::due(rate, filler.count - first).min(duration);
            link.receive(due.saturating_sub(start.elapsed()), |_| ())?;
        }
        let is_warm = filler.count >= LEAST_WARMING || plan.rate.is_some();
        if is_warm && start.elapsed() >= duration {
            plan.synchronise(link)?;
            return Ok(filler.count - first);
        }
    }
}
