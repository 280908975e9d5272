//! `ndwire push`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use ndwire_frame::{Array, DType};
use ndwire_params::Encoding;
use serde_json::json;

use crate::files::{self, Contents, Output};
use crate::flags::{Target, Values};
use crate::output::{self, Format};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    values: Values,
    /// A file with new values for tensors that the rule does not update, such as BatchNorm's statistics
    #[arg(long, value_name = "FILE")]
    buffers: Option<PathBuf>,
    /// Who pushes. The updaters sync and ssp need it
    #[arg(long, value_name = "ID")]
    worker: Option<u64>,
    /// The pass that it is for, from 0. It is ignored if this worker's push for that pass was taken
    #[arg(long, value_name = "N", requires = "worker")]
    pass: Option<u64>,
    /// The version that it was computed from, for its staleness [default: the current one]
    #[arg(long, value_name = "VERSION")]
    basis: Option<u64>,
    /// Send f32 as half floats
    #[arg(long, value_enum, conflicts_with = "threshold")]
    encoding: Option<Half>,
    /// Send only +T or -T, for each f32 whose magnitude has reached T
    #[arg(long, value_name = "T", requires = "remainder")]
    threshold: Option<f32>,
    /// The file that keeps what the threshold has not sent, from one push to the next
    #[arg(long, value_name = "FILE", requires = "threshold")]
    remainder: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Half {
    Bf16,
    F16,
}

/// Real models have a counter or two among their weights, so one `f32` array is enough.
fn check_encodable(flag: &str, arrays: &[Array<'_>]) -> Result<()> {
    let others = Vec::from_iter(arrays.iter().copied().filter(|it| it.dtype() != DType::F32));
    if !others.is_empty() {
        let described = output::describe(&others);
        ensure!(
            others.len() < arrays.len(),
            "{flag} is for f32 only, and the update is {described}"
        );
        output::note(format_args!(
            "{flag} is for f32 only, so these travel as they are: {described}"
        ));
    }
    Ok(())
}

pub fn run(args: &Args) -> Result<()> {
    let contents = args.values.read()?;
    let remainder = args.remainder.as_deref().map(Output::prepare).transpose()?;
    let mut model = args.target.open(args.worker)?;
    let arrays = args.values.arrays(&contents, &model)?;
    let buffer_file = args.buffers.as_deref().map(Contents::read).transpose()?;
    let buffers =
        buffer_file.as_ref().map(|it| it.arrays_for(&model)).transpose()?.unwrap_or_default();
    let encoding_flag =
        args.encoding.map(|_| "--encoding").or(args.threshold.map(|_| "--threshold"));
    encoding_flag.map_or(Ok(()), |flag| check_encodable(flag, &arrays))?;
    model.set_encoding(match (args.encoding, args.threshold) {
        (Some(Half::Bf16), _) => Encoding::Bf16,
        (Some(Half::F16), _) => Encoding::F16,
        (None, threshold) => threshold.map_or(Encoding::Exact, Encoding::Threshold),
    })?;
    if let (Some(path), Some(output)) = (&args.remainder, &remainder) {
        let tensors = &model.spec().tensors;
        ensure!(
            output.holds_several() || (tensors.len() == 1 && !tensors[0].is_table()),
            "--remainder needs .safetensors or .npz for this model"
        );
        if path.exists() {
            let kept = Contents::read(path)?;
            model
                .set_remainder(&files::parts(&kept.arrays_for(&model)?))
                .with_context(|| format!("{} is not a remainder of this model", path.display()))?;
        }
    }
    args.basis.into_iter().for_each(|version| model.set_basis(version));

    let is_repeat = args.pass.is_some_and(|pass| pass < model.next_pass());
    model.push_with_buffers(args.pass, &files::parts(&arrays), &files::parts(&buffers))?;
    let kept = model.remainder();
    let kept = Vec::from_iter(kept.arrays());
    remainder.filter(|_| !kept.is_empty()).map_or(Ok(()), |file| file.write(&kept))?;

    let (name, pass) =
        (model.name(), args.pass.or(args.worker.map(|_| model.next_pass().saturating_sub(1))));
    let outcome = if is_repeat { "already has an update" } else { "accepted the update" };
    let text = format!(
        "model {name:?} {outcome}{}",
        pass.map(|pass| format!(" for pass {pass}")).unwrap_or_default()
    );
    Ok(args.format.print(json!({"model": name, "pass": pass, "ignored": is_repeat}), text)?)
}
