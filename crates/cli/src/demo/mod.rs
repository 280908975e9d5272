//! `ndwire demo`: data-parallel training over UDP, checked against the same training done locally.

mod network;
mod roles;

use std::num::NonZeroU32;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use hdrhistogram::Histogram;
use ndwire_bench::Latency;
use ndwire_params::{Client, RuleSpec, Training, UpdaterSpec};
use serde_json::json;

use self::network::{MAX_WORKERS, Shard, Weights};
use self::roles::Report;
use crate::child::Child;
use crate::commands::bench::describe_latency;
use crate::flags::{Network, Security};
use crate::output::{self, Format};
use crate::signals;

const MODEL: &str = "spirals";

#[derive(clap::Args)]
pub struct Args {
    /// How many worker processes train
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_WORKERS)))]
    workers: u32,
    /// How many steps they take
    #[arg(long, default_value_t = 500, value_name = "N", value_parser = value_parser!(u64).range(1..=1_000_000))]
    passes: u64,
    #[command(flatten)]
    security: Security,
    #[command(flatten)]
    format: Format,
    /// Be the follower of this node, or the worker named by --worker.
    #[arg(long, hide = true)]
    node: Option<String>,
    #[arg(long, hide = true)]
    worker: Option<u32>,
}

impl Args {
    fn say(&self, text: std::fmt::Arguments<'_>) -> Result<()> {
        Ok(if self.format.json { Ok(()) } else { output::line(text) }?)
    }

    fn start(&self, role: &'static str, node: &str, worker: Option<u32>) -> Result<Child> {
        let Self { workers, passes, .. } = self;
        let args = [
            "demo".to_owned(),
            format!("--workers={workers}"),
            format!("--passes={passes}"),
            format!("--node={node}"),
        ];
        Child::start(
            role,
            args.into_iter().chain(worker.map(|worker| format!("--worker={worker}"))),
            &self.security,
        )
    }
}

pub fn run(args: &Args) -> Result<()> {
    let network = Network { security: args.security.clone(), timeout: None };
    let Some(node) = &args.node else { return direct(args, &network) };
    let model =
        Client::connect(node, &network.client_options(args.worker.map(u64::from)))?.open(MODEL)?;
    match args.worker {
        Some(worker) => roles::work(model, worker, args.workers, args.passes),
        None => roles::follow(&model, args.passes, network.patience()),
    }
}

fn direct(args: &Args, network: &Network) -> Result<()> {
    let (node, address) = Child::node(&[], &args.security)?;
    let address = format!("udp://{address}");
    let updater = UpdaterSpec::sync(NonZeroU32::try_from(args.workers)?);
    let (initial, training) = (Weights::initial(), Training::new(updater, RuleSpec::Add));
    let client = Client::connect(&address, &network.client_options(None))?;
    let mut model = client.create(MODEL, &initial.parts(), training)?;

    let mut follower = args.start("follower", &address, None)?;
    let mut report: Report = follower.read()?;
    let workers = (0..args.workers).map(|worker| args.start("worker", &address, Some(worker)));
    let workers = workers.collect::<Result<Vec<_>>>()?;
    let (first_loss, ids) = (report.loss, Vec::from_iter(workers.iter().map(Child::id)));
    args.say(format_args!("node      process {}, on {address}", node.id()))?;
    args.say(format_args!(
        "workers   processes {ids:?}, teaching a network to tell two spirals apart"
    ))?;
    args.say(format_args!(
        "follower  process {}, testing each version that the node replicates\n",
        follower.id()
    ))?;
    loop {
        let bar = "#".repeat((report.loss / first_loss * 50.0).clamp(1.0, 60.0) as usize);
        args.say(format_args!("version {:>5}  loss {:.4}  {bar}", report.version, report.loss))?;
        if report.version == args.passes {
            break;
        }
        report = follower.read()?;
    }

    let mut nanos = Histogram::new(3)?;
    for mut worker in workers {
        worker.read::<Vec<u64>>()?.into_iter().try_for_each(|time| nanos.record(time))?;
        worker.finish()?;
    }
    follower.finish()?;
    let latency = Latency::of(initial.byte_len(), nanos);
    args.say(format_args!(
        "\npush and pull, with the wait for the slowest worker:\n{}",
        describe_latency(&latency)
    ))?;
    let trained = Weights::of(&model.pull()?)?;
    ensure!(
        trained == train_locally(args, initial)?,
        "the weights differ from those of local training"
    );
    let json = json!({"first_loss": first_loss, "last_loss": report.loss, "round_trips": latency});
    Ok(args.format.print(json, "\nThe weights match the same training done locally, exactly.")?)
}

fn train_locally(args: &Args, mut weights: Weights) -> Result<Weights> {
    let shards = Vec::from_iter((0..args.workers).map(Shard::new));
    for _ in 0..args.passes {
        signals::check()?;
        let updates = shards.iter().map(|shard| weights.update(shard, args.workers));
        let sum =
            updates.reduce(|sum, update| sum.plus(&update)).context("there are no workers")?;
        weights = weights.plus(&sum);
    }
    Ok(weights)
}
