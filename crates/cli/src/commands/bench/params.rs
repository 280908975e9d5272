//! `ndwire bench params`.

use std::num::{NonZeroU8, NonZeroU32};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ndwire_bench::params::{self, Batches, Setting, Table};
use serde_json::json;

use super::percentiles;
use super::reports::Reports;
use crate::child::Child;
use crate::flags::{Mtu, Network, RuleFlags, parse};
use crate::output::{self, Format};

#[derive(clap::Args)]
pub struct Args {
    /// The nodes to measure [default: start some here]
    servers: Option<String>,
    /// How many nodes to start, each a process
    #[arg(long, value_name = "N", default_value = "1", conflicts_with = "servers")]
    nodes: NonZeroU8,
    /// Reach them over UDP, not through shared memory
    #[arg(long, conflicts_with = "servers")]
    udp: bool,
    /// The size of the dense model
    #[arg(long, value_name = "BYTES", default_value = "1MiB", value_parser = parse::size)]
    size: usize,
    /// How many workers make a dense round, each a thread
    #[arg(long, value_name = "N", default_value = "1")]
    workers: NonZeroU8,
    /// The rows of the table
    #[arg(long, value_name = "N", default_value_t = 2_000_000)]
    rows: usize,
    /// Its columns
    #[arg(long, value_name = "N", default_value_t = 16)]
    columns: usize,
    /// Key its rows by scattered 64-bit ids
    #[arg(long)]
    hashed: bool,
    /// The random rows in a batch
    #[arg(long, value_name = "N", default_value_t = 106_496)]
    batch: usize,
    /// How long to measure each, after at least a quarter as long to warm up
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = parse::duration)]
    duration: Duration,
    #[command(flatten)]
    reports: Reports,
    #[command(flatten)]
    mtu: Mtu,
    #[command(flatten)]
    network: Network,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    rule: RuleFlags,
}

pub fn run(args: &Args) -> Result<()> {
    let (rule, mut options) =
        (args.rule.spec()?.unwrap_or_default(), args.network.client_options(None));
    (options.progress, options.transport) = (None, args.mtu.apply(options.transport));
    let limit = options.transport.max_message_len / 8 / usize::from(args.workers.get());
    ensure!(
        args.size <= limit,
        "--size is over {limit}, each worker's part of an eighth of this host's memory"
    );
    ensure!(args.duration <= Duration::from_secs(86_400), "--duration is over a day");
    let (nodes, servers) =
        args.servers.clone().map_or_else(|| start_nodes(args), |it| Ok((Vec::new(), it)))?;
    let setting =
        Setting { servers: &servers, options: &options, rule: &rule, duration: args.duration };

    let dense = params::dense_rounds(&setting, args.size, NonZeroU32::from(args.workers))?;
    let table =
        Table { rows: args.rows, columns: args.columns, is_hashed: args.hashed, batch: args.batch };
    let rows @ Batches { pull, push, .. } = &params::row_batches(&setting, table)?;
    let Table { rows: height, columns, batch, .. } = table;
    let mut text = format!(
        "{} dense rounds (push, {rule}, pull) of {}: {}\n{} batches of {batch} rows of a {height} x {columns} table\n  pull: {}\n  push: {}",
        dense.count,
        output::size(dense.size),
        percentiles(&dense),
        pull.count,
        percentiles(pull),
        percentiles(push),
    );
    let peak = nodes.iter().map(peak_memory).reduce(|a, b| Ok(a? + b?)).transpose()?;
    let held =
        height * columns * size_of::<f32>() * (1 + rule.build().map_or(0, |it| it.state_count()));
    // The peak is that of the dense model too.
    if let Some(peak) = peak.filter(|_| args.size < held / 16) {
        let ratio = peak as f64 / held as f64;
        text += &format!(
            "\nthe nodes took {} at most, {ratio:.2} times the table and its state",
            output::size(peak)
        );
    }
    let json = json!({"dense": dense, "rows": rows, "table_bytes": held, "nodes_peak_bytes": peak});
    let printed = args.format.print(json, text);
    let series = [("dense", &dense.nanos), ("pull", &pull.nanos), ("push", &push.nanos)];
    let title =
        format!("Dense rounds of {}, and batches of {batch} rows", output::size(dense.size));
    args.reports.write(&title, args.duration, &series)?;
    Ok(printed?)
}

/// The most that the process has had resident, shared memory included.
fn peak_memory(node: &Child) -> Result<usize> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", node.id()))?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))
        .context("the kernel tells no peak")?;
    Ok(line.trim_end_matches("kB").trim().parse::<usize>()? << 10)
}

fn start_nodes(args: &Args) -> Result<(Vec<Child>, String)> {
    let (mut nodes, mut addresses) = (Vec::new(), Vec::new());
    for _ in 0..args.nodes.get() {
        let (node, address) = Child::node(&[&args.mtu.flag()], &args.network.security)?;
        addresses.push(format!("{}{address}", if args.udp { "udp://" } else { "" }));
        nodes.push(node);
    }
    Ok((nodes, addresses.join(",")))
}
