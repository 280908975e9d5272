//! Round trips.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use serde::Serialize;

use crate::payload::{Checker, Filler};
use crate::{Link, Plan};

/// Both ends could block in a send if more were outstanding than their buffers hold.
/// A message that is held back for this still counts from when it was due.
const MAX_OUTSTANDING_LEN: usize = 512 << 10;
const HEADER_ALLOWANCE: usize = 64;

/// The times of round trips, in microseconds.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs, reason = "the names say which percentile")]
pub struct Latency {
    pub size: usize,
    pub count: u64,
    pub mean_us: f64,
    pub p50_us: f64,
    pub p90_us: f64,
    pub p99_us: f64,
    pub p999_us: f64,
    pub max_us: f64,
    /// Every time, in nanoseconds.
    #[serde(skip)]
    pub nanos: Histogram<u64>,
}

impl Latency {
    /// Summarises a histogram of nanoseconds.
    pub fn of(size: usize, nanos: Histogram<u64>) -> Self {
        let at = |quantile| nanos.value_at_quantile(quantile) as f64 / 1e3;
        let [p50_us, p90_us, p99_us, p999_us, max_us] = [0.5, 0.9, 0.99, 0.999, 1.0].map(at);
        let (count, mean_us) = (nanos.len(), nanos.mean() / 1e3);
        Self { size, count, mean_us, p50_us, p90_us, p99_us, p999_us, max_us, nanos }
    }
}

/// Times round trips: one at a time, or at the plan's rate and from when each was due.
pub fn latency(link: &mut impl Link, plan: &Plan) -> Result<Latency> {
    plan.open(link, true)?;
    let nanos = Histogram::new_with_max(Duration::from_secs(3600).as_nanos() as u64, 3)?;
    let (filler, checker) = (Filler::default(), Checker::new(plan.size));
    let mut run = Run { link, plan, filler, checker, nanos };
    for duration in [plan.warm_up, plan.duration] {
        run.nanos.reset();
        match plan.rate {
            Some(rate) => run.paced(duration, rate)?,
            None => run.one_at_a_time(duration)?,
        }
        run.checker.verdict()?;
    }
    let latency = Latency::of(plan.size, run.nanos);
    plan.close(link)?;
    Ok(latency)
}

struct Run<'a, L> {
    link: &'a mut L,
    plan: &'a Plan,
    filler: Filler,
    checker: Checker,
    nanos: Histogram<u64>,
}

impl<L: Link> Run<'_, L> {
    fn one_at_a_time(&mut self, duration: Duration) -> Result<()> {
        let (start, timeout) = (Instant::now(), self.plan.timeout);
        loop {
            let sent_at = Instant::now();
            self.link.send(self.plan.size, |bytes| self.filler.fill(bytes))?;
            let replies = self.link.receive(timeout, |bytes| self.checker.check(bytes))?;
            self.nanos.saturating_record(sent_at.elapsed().as_nanos() as u64);
            ensure!(replies == 1, "no reply came within {timeout:?}");
            if sent_at - start >= duration {
                return Ok(());
            }
        }
    }

    fn paced(&mut self, duration: Duration, rate: f64) -> Result<()> {
        let Plan { size, timeout, .. } = *self.plan;
        let total = ((duration.as_secs_f64() * rate) as u64).max(1);
        let window = (MAX_OUTSTANDING_LEN / (size + HEADER_ALLOWANCE)).max(1) as u64;
        let (start, mut sent, mut answered) = (Instant::now(), 0, 0);
        while answered < total {
            let (now, limit) = (start.elapsed(), total.min(answered + window));
            while sent < limit && Plan::due(rate, sent) <= now {
                self.link.send(size, |bytes| self.filler.fill(bytes))?;
                sent += 1;
            }
            let patience = match sent < limit {
                true => Plan::due(rate, sent).saturating_sub(start.elapsed()),
                false => timeout,
            };
            let replies = self.link.receive(patience, |bytes| self.checker.check(bytes))?;
            ensure!(replies > 0 || sent < limit, "no reply came within {timeout:?}");
            let now = start.elapsed();
            for index in answered..answered + replies as u64 {
                self.nanos.saturating_record(now.saturating_sub(Plan::due(rate, index)).as_nanos() as u64);
            }
            answered += replies as u64;
        }
        Ok(())
    }
}
