//! `ndwire serve`.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use ndwire_params::{DataOptions, Executor, Node, NodeOptions, Recovered};
use ndwire_transport::{HostPort, INTERRUPT_INTERVAL};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;

use crate::flags::{Limits, Mtu, Security, parse};
use crate::output::Format;
use crate::signals;

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen. Port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT")]
    listen: HostPort,
    /// Serve a status page, /status, /metrics and /healthz here. A port alone is on loopback, where only this user and root can read it unless --plaintext is given. No key protects it elsewhere
    #[arg(long, value_name = "[HOST:]PORT", value_parser = http_address)]
    http: Option<HostPort>,
    /// Keep the models in this folder. An update is on disk before it is acknowledged
    #[arg(long, value_name = "DIR", conflicts_with = "relay")]
    data: Option<PathBuf>,
    /// Keep no journal, but write a checkpoint this long after a change. A restart goes back to it. Models on several nodes keep their journals
    #[arg(long, value_name = "SECONDS", requires = "data", value_parser = parse::duration)]
    checkpoints_only: Option<Duration>,
    /// Fold a journal into a checkpoint when it is longer than this and than its model [default: 64MiB]
    #[arg(long, value_name = "BYTES", requires = "data", value_parser = parse::size)]
    max_journal: Option<usize>,
    /// Be a relay of these nodes: follow their models, serve reads, and forward updates
    #[arg(long, value_name = "SERVERS")]
    relay: Option<String>,
    /// The most memory for values and optimizer state, such as 8GiB [default: the host's or the container's]
    #[arg(long, value_name = "BYTES", value_parser = parse::size)]
    max_memory: Option<usize>,
    /// The most models [default: 65536]
    #[arg(long, value_name = "N")]
    max_models: Option<usize>,
    #[command(flatten)]
    limits: Limits,
    /// Hold updates back while this much is on its way or waits for a later pass [default: a quarter of the host's or the container's memory]
    #[arg(long, value_name = "BYTES", value_parser = parse::size)]
    max_pending: Option<usize>,
    /// Threads for large work, or 0 for none [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(..=1024))]
    threads: Option<u16>,
    #[command(flatten)]
    mtu: Mtu,
    #[command(flatten)]
    security: Security,
    #[command(flatten)]
    format: Format,
}

fn http_address(text: &str) -> Result<HostPort> {
    Ok(match text.strip_prefix(':').unwrap_or(text).parse() {
        Ok(port) => SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into(),
        Err(_) => text.parse()?,
    })
}

/// Each client through shared memory takes descriptors, and the usual soft limit is 1,024.
fn raise_open_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::debug!("cannot raise the open-file limit: {error}");
    }
}

pub fn run(args: &Args) -> Result<()> {
    raise_open_file_limit();
    let data = args.data.as_ref().map(|folder| {
        let mut data = DataOptions::new(folder);
        data.checkpoints_only = args.checkpoints_only;
        data.journal_len = args.max_journal.unwrap_or(data.journal_len);
        data
    });
    let usual = NodeOptions::default();
    let http = args.http.as_ref().map(|it| it.resolve(&usual.transport)).transpose()?;
    let options = NodeOptions {
        transport: args.security.apply(args.limits.apply(args.mtu.apply(usual.transport))),
        max_models: args.max_models.unwrap_or(usual.max_models),
        max_models_len: args.max_memory.unwrap_or(usual.max_models_len),
        max_pending_len: args.max_pending.unwrap_or(usual.max_pending_len),
        executor: args.threads.map_or(usual.executor, |threads| Executor::new(threads.into())),
        relay_of: args.relay.clone(),
        data,
        http,
        ..usual
    };
    let node = Node::start(args.listen.resolve(&options.transport)?, &options)?;
    let address = node.address();
    let role = args.relay.as_ref().map(|it| format!(" as a relay of {it}")).unwrap_or_default();
    let mut text = match &args.data {
        Some(folder) => format!("listening on {address}; models are kept in {}", folder.display()),
        None => format!("listening on {address}{role}; models are in memory only"),
    };
    let http = node.http_address();
    text.extend(http.map(|http| format!("\nits status is at http://{http}/")));
    let mut models = Vec::new();
    for Recovered { name, version, went_back, .. } in node.recovered() {
        text += &format!(
            "\nmodel {name:?} {} version {version}",
            if *went_back { "went back to" } else { "is at" }
        );
        models.push(json!({"name": name, "version": version, "went_back": went_back}));
    }
    let data = args.data.as_ref().map(|it| it.to_string_lossy());
    let json = json!({"address": address, "http": http, "data": data, "models": models});
    args.format.print(json, text)?;
    while node.is_running() && !signals::is_interrupted() {
        std::thread::sleep(INTERRUPT_INTERVAL);
    }
    node.stop().context("the node cannot go on")
}
