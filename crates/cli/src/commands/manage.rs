//! `ndwire set-lr`, `leave`, `join`, `drop`, `save` and `load`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use ndwire_params::LoadOptions;
use serde_json::json;

use crate::files::Kind;
use crate::flags::{RuleFlags, Target, UpdaterFlags};
use crate::output::Format;

#[derive(clap::Args)]
pub struct RateArgs {
    #[command(flatten)]
    target: Target,
    /// The learning rate for the pass that closes next, and those after it
    #[arg(allow_hyphen_values = true)]
    rate: f64,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct WorkerArgs {
    #[command(flatten)]
    target: Target,
    /// The worker
    #[arg(long, value_name = "ID")]
    worker: u64,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct DropArgs {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
struct FileArgs {
    #[command(flatten)]
    target: Target,
    /// A .safetensors file
    file: PathBuf,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct SaveArgs {
    #[command(flatten)]
    destination: FileArgs,
    /// Write only the model's own tensors, for a loader that refuses other names
    #[arg(long)]
    no_optimizer_state: bool,
}

#[derive(clap::Args)]
pub struct LoadArgs {
    #[command(flatten)]
    source: FileArgs,
    /// Take pushes with NaN or infinity
    #[arg(long)]
    allow_non_finite: bool,
    #[command(flatten)]
    updater: UpdaterFlags,
    #[command(flatten)]
    rule: RuleFlags,
}

fn refuse_numpy(file: &Path, other_way: &str) -> Result<()> {
    let is_numpy = matches!(Kind::of_path(file), Ok(Kind::Npy | Kind::Npz));
    ensure!(!is_numpy, "a saved model is a .safetensors file; {other_way} {}", file.display());
    Ok(())
}

pub fn save(args: &SaveArgs) -> Result<()> {
    let FileArgs { target, file, format } = &args.destination;
    refuse_numpy(file, "for its values alone, use pull --out")?;
    let mut model = target.open(None)?;
    let version = if args.no_optimizer_state { model.save_values(file) } else { model.save(file) }?;
    let file = file.display();
    let json = json!({"model": target.model, "version": version, "file": file.to_string()});
    Ok(format.print(json, format_args!("model {:?}, version {version} -> {file}", target.model))?)
}

pub fn load(args: &LoadArgs) -> Result<()> {
    let FileArgs { target, file, format } = &args.source;
    refuse_numpy(file, "use create --from")?;
    let mut options = LoadOptions::default();
    (options.updater, options.rule) = (args.updater.spec()?, args.rule.spec()?);
    options.allows_non_finite = args.allow_non_finite.then_some(true);
    Ok(format.print_version(&target.client(None)?.load_with(&target.model, file, &options)?)?)
}

pub fn set_learning_rate(RateArgs { target, rate, format }: &RateArgs) -> Result<()> {
    let mut model = target.open(None)?;
    model.set_learning_rate(*rate)?;
    let (name, version) = (model.name(), model.version());
    let text =
        format_args!("model {name:?} has the learning rate {rate:?} after version {version}");
    Ok(format.print(json!({"model": name, "learning_rate": rate, "version": version}), text)?)
}

pub fn leave(WorkerArgs { target, worker, format }: &WorkerArgs) -> Result<()> {
    target.open(Some(*worker))?.leave()?;
    let text = format_args!("worker {worker} has left model {:?}", target.model);
    Ok(format.print(json!({"model": target.model, "worker": worker}), text)?)
}

pub fn join(WorkerArgs { target, worker, format }: &WorkerArgs) -> Result<()> {
    let mut model = target.open(Some(*worker))?;
    model.join()?;
    let (name, pass) = (model.name(), model.next_pass());
    let text = format_args!("worker {worker} of model {name:?} pushes next for pass {pass}");
    Ok(format.print(json!({"model": name, "worker": worker, "next_pass": pass}), text)?)
}

pub fn drop_model(DropArgs { target, format }: &DropArgs) -> Result<()> {
    let model = &target.model;
    target.client(None)?.drop_model(model)?;
    Ok(format.print(json!({"model": model}), format_args!("model {model:?} dropped"))?)
}
