//! `ndwire create`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::ArgGroup;
use ndwire_frame::{Address, DType};
use ndwire_params::{Init, ModelSpec, TensorSpec, Training};
use serde_json::json;

use crate::files::{self, Contents};
use crate::flags::parse::{self, INIT_HELP, List};
use crate::flags::{RuleFlags, Target, UpdaterFlags};
use crate::output::Format;

#[derive(clap::Args)]
#[command(group = ArgGroup::new("values").required(true))]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Take the tensors and their values from a .npy, .npz or .safetensors file
    #[arg(long, value_name = "FILE", group = "values")]
    from: Option<PathBuf>,
    /// Make one tensor with this shape, such as 2,3
    #[arg(long, group = "values")]
    shape: Option<List<usize>>,
    /// Its element type
    #[arg(long, default_value = "f32", conflicts_with = "from")]
    dtype: DType,
    /// The name of the one tensor to make, or to take from the file
    #[arg(long, value_name = "NAME")]
    tensor: Option<String>,
    /// Key rows by any 64-bit id. --shape is then that of a row, and a file has NAME.ids beside NAME
    #[arg(long)]
    table: bool,
    /// Cut tensors into rectangles of this size [default: one for each node]
    #[arg(long, value_name = "ROWS,COLUMNS", conflicts_with = "table")]
    blocks: Option<List<usize>>,
    #[arg(long, help = INIT_HELP)]
    init: Option<String>,
    /// The seed of random initial values [default: one from the model's name]
    #[arg(long, requires = "init")]
    seed: Option<u64>,
    /// Take pushes with NaN or infinity
    #[arg(long)]
    allow_non_finite: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    updater: UpdaterFlags,
    #[command(flatten)]
    rule: RuleFlags,
}

pub fn run(args: &Args) -> Result<()> {
    let mut training = Training::new(
        args.updater.spec()?.unwrap_or_default(),
        args.rule.spec()?.unwrap_or_default(),
    );
    training.allows_non_finite = args.allow_non_finite;
    let init = args
        .init
        .as_ref()
        .map(|text| parse::init(text, args.seed.unwrap_or(Init::derive_seed(&args.target.model))))
        .transpose()?
        .unwrap_or_default();
    let blocks = args
        .blocks
        .clone()
        .map(|it| <[usize; 2]>::try_from(it.0).ok().context("--blocks takes ROWS,COLUMNS"));
    let (name, blocks) = (&args.target.model, blocks.transpose()?);
    let client = args.target.client(None)?;

    let contents = args
        .from
        .as_ref()
        .map(|path| Contents::read(path)?.pick(args.tensor.as_deref()))
        .transpose()?;
    let arrays =
        contents.as_ref().map(|it| it.addressed(|_| !args.table)).transpose()?.unwrap_or_default();
    let (parts, tensor) = (files::parts(&arrays), args.tensor.as_deref().unwrap_or_default());
    let tensors = match &args.shape {
        Some(List(shape)) if args.table => {
            vec![TensorSpec::table(tensor, args.dtype, shape).with_init(init)]
        }
        Some(List(shape)) => vec![TensorSpec::new(tensor, args.dtype, shape).with_init(init)],
        None => {
            let has_table = parts.iter().any(|part| part.address != Address::Whole);
            ensure!(
                has_table || !args.table,
                "--table needs an array NAME.ids beside NAME in the file"
            );
            ensure!(
                has_table || args.init.is_none(),
                "--init with --from is for the new rows of a --table"
            );
            let with_init = |it: TensorSpec| if it.is_table() { it.with_init(init) } else { it };
            parts.iter().map(TensorSpec::from).map(with_init).collect()
        }
    };
    let cut = |it: TensorSpec| match blocks {
        Some([rows, columns]) => it.with_blocks(rows, columns),
        None => it,
    };
    let spec = ModelSpec { tensors: tensors.into_iter().map(cut).collect(), training };
    let model = client.create_with(name, &spec, &parts)?;

    let (tensors, training) = (&model.spec().tensors, model.training());
    let what = match &tensors[..] {
        [only] => only.to_string(),
        all => format!("{} tensors", all.len()),
    };
    let outcome = if model.is_new() { "created" } else { "exists already, and keeps its values" };
    let json = json!({"model": name, "created": model.is_new(), "tensors": tensors.len()});
    Ok(args.format.print(json, format_args!("model {name:?} {outcome}: {what}, {training}"))?)
}
