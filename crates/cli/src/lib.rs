//! The `ndwire` command, as a function: the binary and the Python package both call [`run`].

mod child;
mod commands;
mod demo;
mod examples;
mod files;
mod flags;
mod output;
mod signals;
mod silence;

use std::ffi::OsString;
use std::io::ErrorKind;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use ndwire_transport::{Loss, LossCause, OpenError, RecvError, SendError};

use crate::commands::{
    aggregate, apply, bench, completions, create, follow, keygen, manage, publish, pull, push,
    serve, set, stat, status, subscribe,
};

const FAILED: u8 = 1;
const MISUSED: u8 = 2;
const INTERRUPTED: u8 = 130;

/// Low-latency messaging and a parameter server for n-dimensional arrays.
#[derive(Parser)]
#[command(version, bin_name = "ndwire", no_binary_name = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// End when standard input does, which is when the parent has.
    #[arg(long, hide = true)]
    as_child: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Train a small model with a node, workers and a follower, each a process
    Demo(demo::Args),
    /// Send files, each as one message
    Pub(publish::Args),
    /// Receive messages
    Sub(subscribe::Args),
    /// Run a parameter-server node
    Serve(serve::Args),
    /// Make a model on some nodes
    Create(create::Args),
    /// Send an update to a model
    Push(push::Args),
    /// Save a model's published version
    Pull(pull::Args),
    /// Receive a model's versions as they are published
    Follow(follow::Args),
    /// Replace a model's values, or combine them with others, whatever its rule
    Set(set::Args),
    /// Print a statistic of a tensor
    Aggregate(aggregate::Args),
    /// Change a tensor on its nodes
    Apply(apply::Args),
    /// Change a model's learning rate
    SetLr(manage::RateArgs),
    /// Let a model go on without a worker
    Leave(manage::WorkerArgs),
    /// Add a worker to a model, and print its next pass
    Join(manage::WorkerArgs),
    /// Remove a model from its nodes
    Drop(manage::DropArgs),
    /// Write a model, with its optimizer's state, to one file that PyTorch opens
    Save(manage::SaveArgs),
    /// Make a model from any .safetensors file. A saved one keeps its training unless told otherwise
    Load(manage::LoadArgs),
    /// Show the models of some nodes
    Status(status::Args),
    /// Show the streams of your processes on this host
    Stat(stat::Args),
    /// Make a key, which protects streams and nodes
    Keygen(keygen::Args),
    /// Measure a channel or the parameter server
    #[command(subcommand)]
    Bench(bench::Command),
    /// Print a script that lets a shell complete commands and flags
    Completions(completions::Args),
}

/// Runs the command with `args`, which leave out the program's name, and returns its exit code.
///
/// `launcher` is how `demo` and `bench` start more processes of the command: a program and its
/// leading arguments. This is meant to be a process's whole work, since it takes over SIGINT and
/// SIGTERM for good.
///
/// ```
/// assert_eq!(ndwire::run(["--version"], ["python3", "-m", "ndwire"]), 0);
/// assert_eq!(ndwire::run(["--no-such-flag"], ["python3", "-m", "ndwire"]), 2);
/// ```
pub fn run(
    args: impl IntoIterator<Item = impl Into<OsString>>,
    launcher: impl IntoIterator<Item = impl Into<OsString>>,
) -> u8 {
    child::set_launcher(launcher.into_iter().map(Into::into).collect());
    let outcome = execute(args.into_iter().map(Into::into).collect());
    silence::stop();
    outcome.map_or_else(|error| report(&error), |()| 0)
}

/// Prints why the command ends, and returns its exit code.
fn report(error: &anyhow::Error) -> u8 {
    if let Some(usage) = error.downcast_ref::<clap::Error>() {
        // There is nowhere left to report that this failed.
        let _ = usage.print();
        return if usage.use_stderr() { MISUSED } else { 0 };
    }
    if error.downcast_ref::<std::io::Error>().is_some_and(|it| it.kind() == ErrorKind::BrokenPipe) {
        return 0;
    }
    output::clear_progress();
    output::note(format_args!("error: {error:#}{}", hint(error)));
    if signals::is_interrupted() { INTERRUPTED } else { FAILED }
}

fn command() -> clap::Command {
    examples::add_to(flags::allow_negative_values(Cli::command()))
}

/// Prints the libraries' warnings on standard error, or as much as `NDWIRE_LOG` asks for.
pub fn start_log() -> Result<()> {
    let level = std::env::var("NDWIRE_LOG").map_or(Ok(tracing::Level::WARN), |level| level.parse());
    let level = level.map_err(|error| anyhow::anyhow!("NDWIRE_LOG: {error}"))?;
    let log = tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr);
    // Reporting a closed pipe there would panic. A process that has a log already keeps it.
    let _ = log.log_internal_errors(false).try_init();
    Ok(())
}

fn execute(args: Vec<OsString>) -> Result<()> {
    // The log comes first, since reading a key file may warn.
    start_log()?;
    let matches = command().try_get_matches_from(args)?;
    let cli = Cli::from_arg_matches(&matches)?;
    signals::catch()?;
    if cli.as_child {
        child::end_with_parent();
    }
    match cli.command {
        Command::Demo(args) => demo::run(&args),
        Command::Pub(args) => publish::run(&args),
        Command::Sub(args) => subscribe::run(&args),
        Command::Serve(args) => serve::run(&args),
        Command::Create(args) => create::run(&args),
        Command::Push(args) => push::run(&args),
        Command::Pull(args) => pull::run(&args),
        Command::Follow(args) => follow::run(&args),
        Command::Set(args) => set::run(&args),
        Command::Aggregate(args) => aggregate::run(&args),
        Command::Apply(args) => apply::run(&args),
        Command::SetLr(args) => manage::set_learning_rate(&args),
        Command::Leave(args) => manage::leave(&args),
        Command::Join(args) => manage::join(&args),
        Command::Save(args) => manage::save(&args),
        Command::Load(args) => manage::load(&args),
        Command::Drop(args) => manage::drop_model(&args),
        Command::Status(args) => status::run(&args),
        Command::Stat(args) => stat::run(&args),
        Command::Keygen(args) => keygen::run(&args),
        Command::Bench(command) => bench::run(&command),
        Command::Completions(args) => completions::run(&args),
    }
}

/// The flag that mends an error, which the libraries cannot know.
fn hint(error: &anyhow::Error) -> &'static str {
    use ndwire_params::{Error, RefusalKind};
    let of_params = error.downcast_ref();
    let of_opening =
        if let Some(Error::Open(it)) = of_params { Some(it) } else { error.downcast_ref() };
    let loss = match (error.downcast_ref(), error.downcast_ref()) {
        (Some(SendError::Lost(loss)), _) | (_, Some(RecvError::Lost(loss))) => Some(&**loss),
        _ => error.downcast_ref::<Loss>(),
    };
    match (of_opening, of_params) {
        (Some(OpenError::NeedsPlaintext(_)), _) => " (--key-file, or --plaintext)",
        (Some(OpenError::KeyedMulticast(_)), _) => {
            " (--plaintext, with neither --key-file nor NDWIRE_KEY_FILE)"
        }
        _ if matches!(of_opening, Some(OpenError::KeyOfPeer { .. }))
            || matches!(loss, Some(Loss { cause: LossCause::Key(_), .. })) =>
        {
            " (--key-file or NDWIRE_KEY_FILE)"
        }
        (_, Some(Error::Refused(refusal)))
            if refusal.kind == RefusalKind::Worker
                && refusal.message.contains("needs a worker id") =>
        {
            " (--worker)"
        }
        (_, Some(Error::Refused(refusal))) if refusal.message.ends_with("none of them") => {
            " (--tensor)"
        }
        _ => "",
    }
}
