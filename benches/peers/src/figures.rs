//! The numbers that runs come down to.

use anyhow::Result;
use hdrhistogram::Histogram;
use peers_end::Outcome;
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Metric {
    #[serde(rename = "gb_per_s")]
    Bytes,
    #[serde(rename = "million_per_s")]
    Messages,
    #[serde(rename = "p50_us")]
    P50,
    #[serde(rename = "p99_us")]
    P99,
}

impl Metric {
    pub fn unit(self) -> &'static str {
        match self {
            Self::Bytes => "GB/s",
            Self::Messages => "M/s",
            Self::P50 => "us p50",
            Self::P99 => "us p99",
        }
    }

    /// How many times better `ours` is than `theirs`.
    pub fn advantage(self, ours: f64, theirs: f64) -> f64 {
        match self {
            Self::Bytes | Self::Messages => ours / theirs,
            Self::P50 | Self::P99 => theirs / ours,
        }
    }
}

/// What one run has found: a rate, or times.
pub struct Sample {
    messages_per_s: f64,
    size: usize,
    pub nanos: Histogram<u64>,
}

impl Sample {
    pub fn new(outcome: Outcome, size: usize) -> Result<Self> {
        let mut sample = Self { messages_per_s: f64::NAN, size, nanos: Histogram::new(3)? };
        match outcome {
            Outcome::MessagesPerS(rate) => sample.messages_per_s = rate,
            Outcome::Times(times) => {
                times
                    .into_iter()
                    .try_for_each(|(nanos, count)| sample.nanos.record_n(nanos, count))?;
            }
        }
        Ok(sample)
    }

    pub fn value(&self, metric: Metric) -> f64 {
        match metric {
            Metric::Bytes => self.messages_per_s * self.size as f64 / 1e9,
            Metric::Messages => self.messages_per_s / 1e6,
            Metric::P50 => self.nanos.value_at_quantile(0.5) as f64 / 1e3,
            Metric::P99 => self.nanos.value_at_quantile(0.99) as f64 / 1e3,
        }
    }
}

/// One metric of one contestant, over all rounds.
#[derive(Serialize)]
pub struct Figure {
    pub contestant: &'static str,
    pub metric: Metric,
    pub median: f64,
    pub min: f64,
    pub max: f64,
    /// In the order in which they ran.
    pub runs: Vec<f64>,
    /// How many times better the median of `ndwire` is.
    pub ndwire_ratio: Option<f64>,
}

impl Figure {
    /// There must be a run.
    pub fn new(contestant: &'static str, metric: Metric, runs: Vec<f64>) -> Self {
        let (mut sorted, last) = (runs.clone(), runs.len() - 1);
        sorted.sort_by(f64::total_cmp);
        let median = sorted[last / 2].midpoint(sorted[last.div_ceil(2)]);
        Self {
            contestant,
            metric,
            median,
            min: sorted[0],
            max: sorted[last],
            runs,
            ndwire_ratio: None,
        }
    }
}

pub fn median(figures: &[Figure], contestant: &str, metric: Metric) -> Option<f64> {
    figures.iter().find(|it| it.contestant == contestant && it.metric == metric).map(|it| it.median)
}
