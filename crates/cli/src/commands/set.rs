//! `ndwire set`.

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use ndwire_params::function::Operator;

use crate::files;
use crate::flags::{Target, Values, parse};
use crate::output::Format;

const OPERATORS: [&str; 7] = ["set", "add", "sub", "mul", "div", "min", "max"];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    values: Values,
    /// What to make of each element and its new value
    #[arg(long, default_value = "set")]
    #[arg(value_parser = PossibleValuesParser::new(OPERATORS).try_map(|it| parse::named::<Operator>(&it)))]
    op: Operator,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: &Args) -> Result<()> {
    let (contents, mut model) = (args.values.read()?, args.target.open(None)?);
    let arrays = args.values.arrays(&contents, &model)?;
    model.combine(args.op, &files::parts(&arrays))?;
    Ok(args.format.print_version(&model)?)
}
