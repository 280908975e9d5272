//! `ndwire follow`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use ndwire_params::Error;
use ndwire_transport::Deadline;
use serde_json::json;

use crate::files::{Folder, Kind};
use crate::flags::Target;
use crate::output::{self, Format};
use crate::{signals, silence};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Stop after this many versions, the current one included [default: at Ctrl-C]
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Save each version in this folder, as 000000.npy, 000001.npy and so on
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Save only this tensor
    #[arg(long, value_name = "NAME")]
    tensor: Option<String>,
    /// Print nothing but errors
    #[arg(long)]
    quiet: bool,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: &Args) -> Result<()> {
    let mut folder = args.out.as_deref().map(Folder::open).transpose()?;
    let mut follower = args.target.open(None)?.follow()?;
    if args.quiet {
        silence::stop();
    }
    let deadline = args.target.network.timeout.map_or(Deadline::Never, Deadline::Stalled);
    for _ in (0..args.count.unwrap_or(u64::MAX)).take_while(|_| !signals::is_interrupted()) {
        let version = match follower.next_version(deadline) {
            Err(Error::Interrupted) => break,
            outcome => outcome?.with_context(|| {
                format!("timed out waiting for the next version of model {:?}", args.target.model)
            })?,
        };
        let (number, skipped) = (version.number(), version.skipped());
        let arrays = match &args.tensor {
            Some(name) => vec![version.get(name)?],
            None => version.arrays().collect(),
        };
        let file = folder
            .as_mut()
            .map(|it| it.save_message(Kind::best_for_message(&arrays, &[])?, &arrays, &[]));
        let file = file.transpose()?.map(|path| path.display().to_string());
        if !args.quiet {
            let gap = output::after_skipping(skipped);
            let text = format!(
                "version {number}{gap}: {}{}",
                output::describe(&arrays),
                output::saved_as(file.as_deref())
            );
            let arrays = output::describe_as_json(&arrays);
            let json = json!({
                "version": number, "skipped": skipped, "received_bytes": version.received_len(),
                "arrays": arrays, "file": file,
            });
            args.format.print(json, text)?;
        }
    }
    Ok(())
}
