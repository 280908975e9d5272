//! `ndwire pull`.

use std::path::PathBuf;

use anyhow::Result;
use ndwire_frame::Array;
use ndwire_params::Selection;
use serde_json::json;

use crate::files::Output;
use crate::flags::{Elements, Target};
use crate::output::{self, Format};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// The .npy, .npz or .safetensors file to write. A table's ids go beside it as NAME.ids
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    elements: Elements,
    /// Wait as this worker must: under sync, for the pass that holds its last push
    #[arg(long, value_name = "ID")]
    worker: Option<u64>,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: &Args) -> Result<()> {
    let (file, selection) = (Output::prepare(&args.out)?, args.elements.selection()?);
    let (mut model, tensor) = (args.target.open(args.worker)?, args.elements.tensor());
    if selection != Selection::Whole {
        let values = model.read(tensor, selection)?;
        let name = match &model.spec().tensors[..] {
            [only] if tensor.is_empty() => &only.name,
            _ => tensor,
        };
        return save(args, file, model.version(), &[values.array(name)]);
    }
    let version =
        if args.elements.tensor.is_some() { model.pull_tensor(tensor)? } else { model.pull()? };
    save(args, file, version.number(), &Vec::from_iter(version.arrays()))
}

fn save(args: &Args, file: Output<'_>, version: u64, arrays: &[Array<'_>]) -> Result<()> {
    file.write(arrays)?;
    let file = args.out.display();
    let json = json!({"version": version, "arrays": output::describe_as_json(arrays), "file": file.to_string()});
    Ok(args
        .format
        .print(json, format_args!("version {version}: {} -> {file}", output::describe(arrays)))?)
}
