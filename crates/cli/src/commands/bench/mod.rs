//! `ndwire bench`.

mod params;
mod reports;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Subcommand, ValueEnum};
use ndwire_bench::{Latency, Plan, Streams, Throughput};
use ndwire_transport::{Channel, Options, Waiting};
use serde_json::json;

use self::reports::Reports;
use crate::child::Child;
use crate::flags::{Mtu, Network, parse};
use crate::output::{self, Format};

#[derive(Subcommand)]
pub enum Command {
    /// Time round trips
    Latency {
        #[command(flatten)]
        args: Args,
        #[command(flatten)]
        reports: Reports,
    },
    /// Time a one-way stream
    Throughput(Args),
    /// Time dense rounds and row batches on parameter-server nodes
    Params(Box<params::Args>),
}

#[derive(clap::Args)]
pub struct Args {
    /// The channel to measure, such as `udp://127.0.0.1:7000`
    channel: Channel,
    /// The length of each message, such as 32 or 1MiB
    #[arg(long, value_name = "BYTES", default_value = "32", value_parser = parse::size)]
    size: usize,
    /// Messages per second, each timed from when it was due [default: as fast as it goes]
    #[arg(long, value_name = "HZ", value_parser = parse::rate)]
    rate: Option<f64>,
    /// How long to measure, after at least a quarter as long to warm up
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = parse::duration)]
    duration: Duration,
    /// Be one end only, to measure between two hosts [default: start the other end here]
    #[arg(long, value_enum)]
    role: Option<Role>,
    /// Spin instead of sleeping while waiting
    #[arg(long)]
    spin: bool,
    #[command(flatten)]
    mtu: Mtu,
    #[command(flatten)]
    network: Network,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Role {
    /// Publish on the channel, and print the result
    Measure,
    /// Subscribe to the channel, and answer one run
    Answer,
}

impl Args {
    fn options(&self) -> Options {
        let waiting = if self.spin { Waiting::Spin } else { Waiting::SpinThenSleep };
        self.mtu.apply(Options { waiting, ..self.network.options() })
    }

    /// Starts the answering end, and returns the channel that it listens on.
    fn start_answerer(&self) -> Result<(Child, Channel)> {
        let (channel, timeout) = (self.channel.to_string(), self.patience().as_secs_f64().min(1e9));
        let mut args =
            Vec::from(["bench", "latency", &channel, "--role=answer", "--json"].map(String::from));
        args.extend([self.mtu.flag(), format!("--timeout={timeout}")]);
        args.extend(self.spin.then(|| "--spin".to_owned()));
        let mut child = Child::start("answering end", args, &self.network.security)?;
        let channel = child.read_field("channel")?.parse()?;
        Ok((child, channel))
    }

    /// At a low rate, the gap between two messages is no sign of trouble.
    fn patience(&self) -> Duration {
        let gap = self.rate.map(|rate| Duration::from_secs_f64(1.0 / rate));
        self.network.patience().saturating_add(gap.unwrap_or_default())
    }
}

pub fn run(command: &Command) -> Result<()> {
    let args = match command {
        Command::Latency { args, .. } | Command::Throughput(args) => args,
        Command::Params(args) => return params::run(args),
    };
    if args.role == Some(Role::Answer) {
        let has_reports =
            matches!(command, Command::Latency { reports, .. } if reports.is_wanted());
        ensure!(!has_reports, "only the end that measures has times for --plot and --log");
        return answer(args);
    }
    let (options, timeout) = (args.options(), args.patience());
    let limit = options.max_message_len / 8;
    ensure!(args.size <= limit, "--size is over {limit}, an eighth of this host's memory");
    options.check()?;
    let (answerer, channel) = match args.role {
        None => args.start_answerer().map(|(child, channel)| (Some(child), channel))?,
        Some(_) => (None, args.channel.clone()),
    };
    let link = Streams::measuring(&channel, &options, timeout)?;
    let plan = Plan {
        size: args.size,
        rate: args.rate,
        warm_up: args.duration / 4,
        duration: args.duration,
        timeout,
    };
    let finish = || answerer.map_or(Ok(()), Child::finish);
    let Command::Latency { reports, .. } = command else {
        let throughput = over(link, |link| ndwire_bench::throughput(link, &plan))?;
        finish()?;
        return Ok(args.format.print(json!(throughput), describe_throughput(&throughput))?);
    };
    let latency = over(link, |link| ndwire_bench::latency(link, &plan))?;
    finish()?;
    let printed = args.format.print(json!(latency), describe_latency(&latency));
    let title = format!("Round trips of {}", output::size(args.size));
    reports.write(&title, args.duration, &[(&channel.to_string(), &latency.nanos)])?;
    Ok(printed?)
}

fn answer(args: &Args) -> Result<()> {
    let (options, timeout) = (args.options(), args.patience());
    let link = Streams::answering(&args.channel, &options, timeout, |channel| {
        let text = format_args!("waiting for a run on {channel}");
        Ok(args.format.print(json!({"channel": channel.to_string()}), text)?)
    });
    over(link?, |link| ndwire_bench::answer(link, timeout))
}

fn over<T>(mut link: Streams, run: impl FnOnce(&mut Streams) -> Result<T>) -> Result<T> {
    run(&mut link).inspect_err(|_| link.abort())
}

pub fn describe_latency(latency: &Latency) -> String {
    format!(
        "{} round trips of {}: {}",
        latency.count,
        output::size(latency.size),
        percentiles(latency)
    )
}

fn percentiles(Latency { p50_us, p90_us, p99_us, p999_us, max_us, .. }: &Latency) -> String {
    format!(
        "p50 {p50_us:.1} us, p90 {p90_us:.1} us, p99 {p99_us:.1} us, p99.9 {p999_us:.1} us, max {max_us:.1} us"
    )
}

fn describe_throughput(throughput: &Throughput) -> String {
    let Throughput { size, count, seconds, bytes_per_s, messages_per_s } = throughput;
    format!(
        "{count} messages of {} in {seconds:.2} s: {:.3} GB/s, {messages_per_s:.0} messages/s",
        output::size(*size),
        bytes_per_s / 1e9
    )
}
