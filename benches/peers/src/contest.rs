//! One row: trials that pick each contestant's tuning, then rounds in which all take turns.

use std::time::Duration;

use anyhow::{Context, Result};
use hdrhistogram::Histogram;
use peers_end::Tuning;
use serde::Serialize;

use crate::contestants::Contestant;
use crate::figures::{Figure, Sample, median};
use crate::programs::Programs;
use crate::rows::Row;
use crate::run::run;
use crate::summary::{Comparison, compare_with_strongest};
use crate::targets::Verdict;

pub struct Contest<'a> {
    pub programs: &'a Programs,
    pub rounds: u32,
    pub duration: Duration,
    /// How long each tuning is tried. If zero, the first is taken.
    pub trial: Duration,
}

#[derive(Serialize)]
pub struct Standings {
    pub row: String,
    pub entries: Vec<Entry>,
    pub figures: Vec<Figure>,
    pub comparisons: Vec<Comparison>,
    pub targets: Vec<Verdict>,
}

#[derive(Serialize)]
pub struct Entry {
    pub contestant: &'static str,
    pub tuning: Tuning,
    /// Each tuning that was tried, with its score.
    pub trials: Vec<(Tuning, f64)>,
    /// Why it has no figures.
    pub failure: Option<String>,
    #[serde(skip)]
    samples: Vec<Sample>,
}

impl Entry {
    /// The times of all its rounds.
    pub fn nanos(&self) -> Result<Histogram<u64>> {
        let mut all = Histogram::new(3)?;
        self.samples.iter().try_for_each(|it| all.add(&it.nanos))?;
        Ok(all)
    }

    /// A contestant that fails is out, and the others go on.
    fn attempt(&mut self, step: impl FnOnce(&mut Self) -> Result<()>) {
        if self.failure.is_none()
            && let Err(error) = step(self)
        {
            self.failure = Some(format!("{error:#}"));
            self.samples.clear();
        }
    }
}

impl Contest<'_> {
    pub fn hold(&self, row: &Row) -> Standings {
        let mut entries = Vec::from_iter(row.contestants.iter().map(|it| self.enter(row, it)));
        for _ in 0..self.rounds {
            for (contestant, entry) in row.contestants.iter().zip(&mut entries) {
                entry.attempt(|entry| {
                    entry.samples.push(run(
                        self.programs,
                        row,
                        contestant,
                        entry.tuning,
                        self.duration,
                    )?);
                    Ok(())
                });
            }
        }
        let mut figures = Vec::new();
        for &metric in row.metrics() {
            for entry in entries.iter().filter(|it| it.failure.is_none()) {
                let runs = entry.samples.iter().map(|it| it.value(metric)).collect();
                let mut figure = Figure::new(entry.contestant, metric, runs);
                figure.ndwire_ratio = median(&figures, "ndwire", metric)
                    .map(|ours| metric.advantage(ours, figure.median));
                figures.push(figure);
            }
        }
        let targets =
            row.targets.iter().filter_map(|it| it.judge(&figures, row.rate.is_some())).collect();
        let comparisons = compare_with_strongest(&row.contestants, &figures);
        Standings { row: row.name.clone(), entries, figures, comparisons, targets }
    }

    fn enter(&self, row: &Row, contestant: &Contestant) -> Entry {
        let mut entry = Entry {
            contestant: contestant.name,
            tuning: contestant.tunings[0],
            trials: Vec::new(),
            failure: None,
            samples: Vec::new(),
        };
        if contestant.tunings.len() == 1 || self.trial.is_zero() {
            return entry;
        }
        let metric = row.metrics()[0];
        entry.attempt(|entry| {
            for &tuning in &contestant.tunings {
                entry.tuning = tuning;
                let sample = run(self.programs, row, contestant, tuning, self.trial)?;
                entry.trials.push((tuning, sample.value(metric)));
            }
            let best =
                entry.trials.iter().max_by(|a, b| metric.advantage(a.1, b.1).total_cmp(&1.0));
            entry.tuning = best.context("it has no tuning")?.0;
            Ok(())
        });
        entry
    }
}
