//! `ndwire aggregate`.

use anyhow::{Result, bail};
use clap::builder::PossibleValuesParser;
use ndwire_params::function::{Aggregate, Dot, Equal};
use ndwire_params::{Scalar, Selection};
use serde_json::{Value, json};

use crate::flags::{Elements, Target, parse};
use crate::output::Format;

const STATISTICS: [&str; 10] =
    ["sum", "asum", "min", "max", "amin", "amax", "nnz", "nrm2", "dot", "equal"];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Of the whole tensor, unless flags select a part. dot and equal need two --rows
    #[arg(value_parser = PossibleValuesParser::new(STATISTICS))]
    statistic: String,
    #[command(flatten)]
    elements: Elements,
    /// Wait as this worker must: under sync, for the pass that holds its last push
    #[arg(long, value_name = "ID")]
    worker: Option<u64>,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: &Args) -> Result<()> {
    let (tensor, selection) = (args.elements.tensor(), args.elements.selection()?);
    let mut model = args.target.open(args.worker)?;
    let (value, text) = match (args.statistic.as_str(), selection) {
        ("dot", Selection::Rows(&[a, b])) => describe(model.call(tensor, &Dot(a, b))?),
        ("equal", Selection::Rows(&[a, b])) => {
            model.call(tensor, &Equal(a, b)).map(|it| (it.into(), it.to_string()))?
        }
        (name @ ("dot" | "equal"), _) => bail!("{name} needs two --rows, such as --rows 5,2"),
        (name, _) => describe(model.call(tensor, &Aggregate(parse::named(name)?, selection))?),
    };
    Ok(args.format.print(json!({"version": model.version(), "value": value}), text)?)
}

/// What JSON has no number for is a string there.
fn describe(value: Scalar) -> (Value, String) {
    let number = match value {
        Scalar::Int(it) => serde_json::Number::from_i128(it),
        Scalar::Float(it) => serde_json::Number::from_f64(it),
        Scalar::Complex(..) => None,
    };
    (number.map_or_else(|| value.to_string().into(), Value::Number), value.to_string())
}
