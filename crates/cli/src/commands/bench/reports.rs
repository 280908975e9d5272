//! The files that `ndwire bench` makes of its times.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use ndwire_bench::report::{self, Series};

#[derive(clap::Args)]
pub struct Reports {
    /// Draw the times by percentile, as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Write the times as an HdrHistogram log, in nanoseconds
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
}

impl Reports {
    pub fn is_wanted(&self) -> bool {
        self.plot.is_some() || self.log.is_some()
    }

    pub fn write(&self, title: &str, duration: Duration, series: &[Series<'_>]) -> Result<()> {
        let save = |path: &PathBuf, text: String| {
            std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
        };
        self.log.iter().try_for_each(|path| save(path, report::log(title, duration, series)?))?;
        self.plot.iter().try_for_each(|path| save(path, report::plot(title, series)?))
    }
}
