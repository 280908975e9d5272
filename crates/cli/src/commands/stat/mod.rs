//! `ndwire stat`.

mod columns;
mod screen;

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Context, Result};
use ndwire_transport::ProcessStats;
use serde_json::json;

use crate::flags::parse;
use crate::output::Format;

#[derive(clap::Args)]
pub struct Args {
    /// How often to look again, in a terminal. Elsewhere it prints once
    #[arg(long, value_name = "SECONDS", default_value = "1s", value_parser = parse::duration)]
    every: Duration,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: &Args) -> Result<()> {
    if !args.format.json && io::stdout().is_terminal() && io::stdin().is_terminal() {
        return screen::show(args.every);
    }
    let processes = survey()?;
    let text = columns::as_text(&columns::lines(&processes));
    Ok(args.format.print(json!({"processes": processes}), text)?)
}

fn survey() -> Result<Vec<ProcessStats>> {
    ProcessStats::of_host().context("cannot ask the other processes")
}
