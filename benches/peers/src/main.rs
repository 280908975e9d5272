//! Runs each row for ndwire and its peers in turn, and prints medians, spreads and ratios.

mod contest;
mod contestants;
mod figures;
mod output;
mod programs;
mod rows;
mod run;
mod summary;
mod targets;

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};
use ndwire_testkit::enter_private_network;

use crate::contest::{Contest, Standings};
use crate::contestants::Program;
use crate::programs::Programs;
use crate::rows::{Path, Row};

/// Measures ndwire beside its peers. As root it runs them in a network that no packet leaves;
/// otherwise it leaves out Ray and the rows between hosts.
#[derive(Parser)]
#[command(args_override_self = true)]
struct Args {
    /// Run only the rows that have one of these names, or else contain one
    rows: Vec<String>,
    /// Run only these contestants
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    only: Vec<String>,
    /// Leave these contestants out
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    skip: Vec<String>,
    /// How many times each contestant runs each row
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long each run is measured, after a quarter as long to warm up
    #[arg(long, default_value_t = 1000)]
    millis: u64,
    /// How long each of a peer's tunings is tried, to pick the best. 0 takes the first
    #[arg(long, default_value_t = 250)]
    trial_millis: u64,
    /// Also write every figure, trial and verdict to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Draw the times of each row by percentile, as ROW.svg in this folder
    #[arg(long, value_name = "DIR")]
    plots: Option<PathBuf>,
    /// Print the rows and their contestants, and stop
    #[arg(long)]
    list: bool,
    /// Build the contestants, and stop
    #[arg(long)]
    build_only: bool,
    /// Run the contestants as they were last built
    #[arg(long, conflicts_with = "build_only")]
    no_build: bool,
    /// Run the contestants of `cargo build --workspace`, to test them. Their figures mean nothing
    #[arg(long, requires = "no_build")]
    debug_contestants: bool,
    /// The Python that has ndwire and python/requirements.txt installed
    #[arg(long, global = true, value_name = "PATH", default_value = "python3")]
    python: PathBuf,
    /// Also run each Python row's first contestant under this Python, which has another build of ndwire
    #[arg(long, value_name = "PATH")]
    baseline_python: Option<PathBuf>,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Measure ndwire alone over many sizes, types and counts, and flag cliffs
    #[command(disable_help_flag = true)]
    Sweep {
        /// See `sweep --help`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
}

fn main() -> Result<()> {
    let args = Args::parse();
    let (programs, is_root) = (
        Programs::new(args.python.clone(), args.baseline_python.clone(), args.debug_contestants)?,
        rustix::process::geteuid().is_root(),
    );
    if let Some(Command::Sweep { args }) = &args.command {
        ensure!(programs.script("sweep").args(args).status()?.success(), "the sweep has failed");
        return Ok(());
    }
    let rows = args.choose(is_root)?;
    if args.list {
        for row in rows {
            println!(
                "{:30} {}",
                row.name,
                Vec::from_iter(row.contestants.iter().map(|it| it.name)).join(" ")
            );
        }
        return Ok(());
    }
    let packages = rows.iter().flat_map(|row| &row.contestants).filter_map(|it| match it.program {
        Program::Rust(package) => Some(package),
        Program::Python(_) | Program::BaselinePython(_) => None,
    });
    if !args.no_build {
        BTreeSet::from_iter(packages).into_iter().try_for_each(|it| programs.build(it))?;
    }
    if args.build_only {
        return Ok(());
    }
    if is_root {
        enter_private_network();
    }
    let [duration, trial] = [args.millis, args.trial_millis].map(Duration::from_millis);
    let contest = Contest { programs: &programs, rounds: args.rounds, duration, trial };
    let mut all = Vec::new();
    for row in &rows {
        all.push(contest.hold(row));
        args.report(&all)?;
    }
    println!("{}", summary::format_table(&all));
    let verdicts = Vec::from_iter(all.iter().flat_map(|it| &it.targets).filter_map(|it| it.is_met));
    println!(
        "{} of {} targets met",
        verdicts.iter().filter(|&&is_met| is_met).count(),
        verdicts.len()
    );
    let failures = all.iter().flat_map(|it| &it.entries).filter(|it| it.failure.is_some()).count();
    ensure!(failures == 0, "{failures} contestants have failed");
    Ok(())
}

impl Args {
    fn choose(&self, is_root: bool) -> Result<Vec<Row>> {
        let mut rows = rows::all();
        for row in rows.iter_mut().filter(|_| self.baseline_python.is_some()) {
            if let Some(baseline) = contestants::baseline(&row.contestants[0]) {
                row.contestants.insert(1, baseline);
            }
        }
        let names = Vec::from_iter(rows.iter().map(|it| it.name.clone()));
        let matches = |name: &String, filter: &String| {
            if names.contains(filter) { name == filter } else { name.contains(filter) }
        };
        for filter in &self.rows {
            ensure!(
                names.iter().any(|it| matches(it, filter)),
                "no row matches {filter}; see --list"
            );
        }
        for name in self.only.iter().chain(&self.skip) {
            let is_known = rows.iter().flat_map(|row| &row.contestants).any(|it| it.name == name);
            ensure!(is_known, "there is no contestant {name}; see --list");
        }
        if !is_root {
            eprintln!("without root, Ray and the rows between hosts are left out");
        }
        rows.retain_mut(|row| {
            row.contestants.retain(|it| {
                let is_among = |names: &[String]| names.iter().any(|name| name == it.name);
                (self.only.is_empty() || is_among(&self.only))
                    && !is_among(&self.skip)
                    && (is_root || !it.needs_private_network())
            });
            (self.rows.is_empty() || self.rows.iter().any(|it| matches(&row.name, it)))
                && (is_root || row.path == Path::Loopback)
                && !row.contestants.is_empty()
        });
        ensure!(!rows.is_empty(), "that leaves nothing to run; see --list");
        Ok(rows)
    }

    /// Prints the newest row, and saves all so far in case the run is cut short.
    fn report(&self, all: &[Standings]) -> Result<()> {
        let Some(newest) = all.last() else { return Ok(()) };
        println!("{newest}");
        if let Some(file) = &self.json {
            fs::write(file, serde_json::to_string_pretty(all)?)?;
        }
        if let Some(folder) = &self.plots
            && let Some(svg) = newest.plot()?
        {
            fs::create_dir_all(folder)?;
            fs::write(folder.join(&newest.row).with_extension("svg"), svg)?;
        }
        Ok(())
    }
}
