//! `ndwire apply`.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::{Arg, ArgMatches, Command, FromArgMatches, Subcommand};
use ndwire_params::function::{
    Axpy, CombineRows, CopyRow, Diag, Eye, Initialise, Map, Mapping, Operator,
};
use ndwire_params::{Init, Model, Scalar, Selection};

use crate::files::Contents;
use crate::flags::parse::{self, INIT_HELP};
use crate::flags::{Elements, Target};
use crate::output::Format;

// The function is parsed in a second step. As a subcommand it would be confused with a model called
// `exp` or `scale`, and flags before it would not be checked against those after it.
#[derive(clap::Args)]
#[command(after_help = Function::list())]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// One of the functions below, and then its arguments
    function: String,
    // One by one, because a list that takes negative numbers would take later flags as well.
    #[arg(hide = true, allow_hyphen_values = true)]
    first: Option<OsString>,
    #[arg(hide = true, allow_hyphen_values = true)]
    second: Option<OsString>,
    #[arg(hide = true, allow_hyphen_values = true)]
    third: Option<OsString>,
    #[command(flatten)]
    elements: Elements,
    /// The seed of init's random values [default: one from the model's name]
    #[arg(long)]
    seed: Option<u64>,
    #[command(flatten)]
    format: Format,
}

// The functions that are not a `Mapping`.
#[derive(Subcommand)]
enum Function {
    /// Give each element an initial value
    Init { values: String },
    /// Make a matrix the identity
    Eye,
    /// Put the vector in a file on the diagonal of a matrix, and zeros elsewhere
    Diag { file: PathBuf },
    /// Add ALPHA times row X to row Y
    Axpy {
        #[arg(value_parser = parse::scalar)]
        alpha: Scalar,
        x: u64,
        y: u64,
    },
    /// Copy one row over another
    Copy { from: u64, into: u64 },
    /// Put the sum of two rows into a third
    Add(ThreeRows),
    /// Put the difference of two rows into a third
    Sub(ThreeRows),
    /// Put the product of two rows into a third
    Mul(ThreeRows),
    /// Put the quotient of two rows into a third
    Div(ThreeRows),
    /// Put the lesser elements of two rows into a third
    Min(ThreeRows),
    /// Put the greater elements of two rows into a third
    Max(ThreeRows),
}

#[derive(clap::Args)]
struct ThreeRows {
    left: u64,
    right: u64,
    into: u64,
}

pub fn run(args: &Args) -> Result<()> {
    let (tensor, selection) = (args.elements.tensor(), args.elements.selection()?);
    let matches = args.parse_function()?;
    ensure!(args.function == "init" || args.seed.is_none(), "--seed is for the function init");
    let mapping = mapping(&matches)?;
    let mut model = args.target.open(None)?;
    match mapping {
        Some(mapping) => model.call(tensor, &Map(mapping, selection))?,
        None => Function::from_arg_matches(&matches)?.apply(&mut model, args)?,
    }
    Ok(args.format.print_version(&model)?)
}

fn mapping(matches: &ArgMatches) -> Result<Option<Mapping>> {
    let found = Mapping::USAGES.iter().find_map(|it| Some((it, matches.subcommand_matches(it.0)?)));
    let Some(((name, arguments, _), matches)) = found else { return Ok(None) };
    let values = arguments.iter().filter_map(|id| matches.get_one::<Scalar>(id).copied());
    Ok(Some(Mapping::named(name, &Vec::from_iter(values))?))
}

impl Args {
    fn parse_function(&self) -> Result<ArgMatches, clap::Error> {
        let arguments = [&self.first, &self.second, &self.third].into_iter().flatten().cloned();
        let words = [self.function.clone().into(), "--".into()].into_iter().chain(arguments);
        Function::with_mappings().try_get_matches_from(words)
    }
}

impl Function {
    fn with_mappings() -> Command {
        let argument = |&id| Arg::new(id).required(true).value_parser(parse::scalar);
        let mappings = Mapping::USAGES.iter().map(|&(name, arguments, about)| {
            Command::new(name).about(about).args(arguments.iter().map(argument))
        });
        Self::augment_subcommands(Command::new("apply").subcommands(mappings))
            .bin_name("ndwire apply <SERVERS> <MODEL>")
            .no_binary_name(true)
            .subcommand_value_name("FUNCTION")
            .disable_help_subcommand(true)
    }

    fn list() -> String {
        let mut text = "Functions:\n".to_owned();
        for function in Self::with_mappings().get_subcommands() {
            let arguments =
                function.get_positionals().map(|it| it.get_id().as_str().to_uppercase());
            let usage = format!("{} {}", function.get_name(), Vec::from_iter(arguments).join(" "));
            text += &format!("  {usage:22}{}\n", function.get_about().unwrap_or_default());
        }
        format!("{text}\n{INIT_HELP}")
    }

    fn apply(&self, model: &mut Model, args: &Args) -> Result<()> {
        let (tensor, selection) = (args.elements.tensor(), args.elements.selection()?);
        let (operator, &ThreeRows { left, right, into }) = match self {
            Self::Init { values } => {
                let init =
                    parse::init(values, args.seed.unwrap_or(Init::derive_seed(model.name())))?;
                return Ok(model.call(tensor, &Initialise(init, selection))?);
            }
            _ if selection != Selection::Whole => {
                bail!("{} takes no flags that select elements", args.function)
            }
            Self::Eye => return Ok(model.call(tensor, &Eye)?),
            Self::Diag { file } => {
                let contents = Contents::read(file)?;
                let [diagonal] = contents.arrays()?[..] else {
                    bail!("{} must have one array", file.display())
                };
                return Ok(model.call(tensor, &Diag(&diagonal))?);
            }
            &Self::Axpy { alpha, x, y } => return Ok(model.call(tensor, &Axpy { alpha, x, y })?),
            &Self::Copy { from, into } => return Ok(model.call(tensor, &CopyRow { from, into })?),
            Self::Add(rows) => (Operator::Add, rows),
            Self::Sub(rows) => (Operator::Sub, rows),
            Self::Mul(rows) => (Operator::Mul, rows),
            Self::Div(rows) => (Operator::Div, rows),
            Self::Min(rows) => (Operator::Min, rows),
            Self::Max(rows) => (Operator::Max, rows),
        };
        Ok(model.call(tensor, &CombineRows { operator, left, right, into })?)
    }
}
