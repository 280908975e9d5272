//! Standings as a table and as a plot.

use std::fmt::{self, Display};

use anyhow::Result;
use ndwire_bench::report;
use peers_end::Tuning;

use crate::contest::Standings;
use crate::figures::Figure;

impl Display for Standings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.row)?;
        for Figure { contestant, metric, median, min, max, ndwire_ratio, .. } in &self.figures {
            let entry = self.entries.iter().find(|it| it.contestant == *contestant);
            let tuning = entry.map(|it| describe(it.tuning)).unwrap_or_default();
            let spread = format!("({} to {})", rounded(*min), rounded(*max));
            let ratio =
                ndwire_ratio.map(|it| format!("ndwire {}x", rounded(it))).unwrap_or_default();
            let (median, unit) = (rounded(*median), metric.unit());
            writeln!(f, "  {contestant:14} {median:>7} {unit:6} {spread:20} {ratio:14} {tuning}")?;
        }
        for entry in &self.entries {
            if let Some(failure) = &entry.failure {
                writeln!(
                    f,
                    "  FAILED  {} ({}): {failure}",
                    entry.contestant,
                    describe(entry.tuning)
                )?;
            }
        }
        for verdict in &self.targets {
            let word =
                verdict.is_met.map_or("open", |is_met| if is_met { "met" } else { "MISSED" });
            let unit = verdict.metric.unit();
            writeln!(f, "  {word:7} {}, {unit}: {}", verdict.contestant, verdict.account)?;
        }
        Ok(())
    }
}

impl Standings {
    /// The times of all rounds by percentile, if the row has times.
    pub fn plot(&self) -> Result<Option<String>> {
        let all = self
            .entries
            .iter()
            .map(|it| Ok((it.contestant, it.nanos()?)))
            .collect::<Result<Vec<_>>>()?;
        let series =
            Vec::from_iter(all.iter().filter(|it| !it.1.is_empty()).map(|it| (it.0, &it.1)));
        (!series.is_empty()).then(|| report::plot(&self.row, &series)).transpose()
    }
}

/// At least three digits.
pub fn rounded(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize)
}

pub fn describe(tuning: Tuning) -> String {
    let Tuning { medium, cores, spins, mtu, queue_len, retransmit_linger_us, congestion_control } =
        tuning;
    let words = [
        Some(format!("{medium:?}, {cores:?}").to_lowercase()),
        spins.then(|| "spins".to_owned()),
        mtu.map(|mtu| format!("MTU {mtu}")),
        queue_len.map(|len| {
            if len < 1024 { format!("queue {len} B") } else { format!("queue {} KiB", len >> 10) }
        }),
        retransmit_linger_us.map(|linger_us| format!("linger {linger_us} us")),
        congestion_control.map(|algorithm| algorithm.name().to_owned()),
    ];
    Vec::from_iter(words.into_iter().flatten()).join(", ")
}
