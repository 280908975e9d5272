//! `ndwire status`.

use std::collections::HashSet;

use anyhow::Result;
use ndwire_params::{Client, ModelStatus, NodeStatus};
use serde_json::json;

use crate::flags::Network;
use crate::output::{self, Format, counted, printable};
use crate::silence;

#[derive(clap::Args)]
pub struct Args {
    /// The nodes, as HOST:PORT with commas between them
    servers: String,
    #[command(flatten)]
    network: Network,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: &Args) -> Result<()> {
    silence::watch_nodes(&args.servers, None, &args.network);
    let client = Client::connect(&args.servers, &args.network.client_options(None))?;
    let (mut nodes, mut seen) = (client.status()?, HashSet::new());
    nodes.retain(|node| seen.insert(node.id.clone()));
    let text = Vec::from_iter(nodes.iter().map(describe)).join("\n");
    Ok(args.format.print(json!({"nodes": nodes}), text)?)
}

fn describe(node: &NodeStatus) -> String {
    let NodeStatus { address, clients, local_clients, held_back, models, .. } = node;
    let role = node.relay_of.as_ref().map(|it| format!(", a relay of {}", it.escape_debug()));
    let mut text = format!(
        "node {}{}: {}, {} ({local_clients} in shared memory), {} pending, {held_back} held back",
        address.escape_debug(),
        role.unwrap_or_default(),
        counted(models.len(), "model"),
        counted(*clients, "connection"),
        output::size(node.pending_bytes),
    );
    for model @ ModelStatus { name, version, nodes, partitions, followers, spec, .. } in models {
        text += &format!(
            "\n  {name:?}: version {version}, {}, {}, {}",
            counted(spec.tensors.len(), "tensor"),
            spec.training,
            counted(*followers, "follower"),
        );
        let place = if model.is_first { "the first" } else { "one" };
        text += &format!(
            "\n    {place} of {}, with {} in {}",
            counted(*nodes, "node"),
            output::size(model.bytes),
            counted(*partitions, "partition"),
        );
        if model.table_rows > 0 {
            text += &format!(" and {} of tables", counted(model.table_rows, "row"));
        }
        let figures =
            model.figures.iter().map(|(name, value)| format!("{}={value}", name.escape_debug()));
        let figures = Vec::from_iter(
            model.learning_rate.map(|it| format!("lr={it}")).into_iter().chain(figures),
        );
        if !figures.is_empty() {
            text += &format!("\n    {}", figures.join(" "));
        }
        text.extend(
            model.waiting_for.iter().map(|it| format!("\n    waiting for {}", printable(it))),
        );
        text.extend(model.failure.iter().map(|it| format!("\n    {}", printable(it))));
    }
    text
}
