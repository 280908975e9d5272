//! Runs a range of seeds, or replays one.

use std::process::ExitCode;

use clap::Parser;
use ndwire_simulator::{Scenario, run};
use peak_alloc::PeakAlloc;

/// Well above the logs, windows and sockets of the largest scenario.
const MOST_MEMORY: usize = 256 << 20;

#[global_allocator]
static ALLOCATOR: PeakAlloc = PeakAlloc;

/// Runs ndwire's protocol code under faults drawn from each seed.
#[derive(Parser)]
struct Args {
    /// The first seed.
    #[arg(default_value_t = 0)]
    seed: u64,
    /// How many seeds to run. A single one prints its scenario and outcome.
    #[arg(long, default_value_t = 1)]
    count: u64,
    /// Print each control frame and event.
    #[arg(long)]
    trace: bool,
}

fn main() -> ExitCode {
    let Args { seed: first, count, trace } = Args::parse();
    let (mut delivered, mut losses) = (0, 0);
    for seed in first..first.saturating_add(count) {
        let scenario = Scenario { traces: trace, ..Scenario::from_seed(seed) };
        if count == 1 {
            println!("{scenario:#?}");
        }
        let outcome = std::panic::catch_unwind(|| {
            let outcome = run(&scenario);
            assert!(ALLOCATOR.peak_usage() < MOST_MEMORY, "memory is not bounded");
            outcome
        });
        let Ok(outcome) = outcome else {
            eprintln!("seed {seed} failed. Replay it: cargo run -p ndwire-simulator -- {seed}");
            return ExitCode::FAILURE;
        };
        if count == 1 {
            println!("{outcome:#?}");
        }
        delivered += outcome.delivered.iter().sum::<u64>();
        losses += outcome.publisher_losses.len() + outcome.subscriber_losses.len();
    }
    let peak_mib = ALLOCATOR.peak_usage() >> 20;
    println!(
        "{count} seeds passed: {delivered} messages delivered, {losses} losses reported, {peak_mib} MiB at most"
    );
    ExitCode::SUCCESS
}
