//! Flags that several commands share.

mod elements;
mod network;
pub mod parse;
mod training;

use std::any::TypeId;
use std::path::PathBuf;

pub use elements::{Elements, Values};
use ndwire_transport::Key;
pub use network::{Limits, Mtu, Network, Security, Stream, Target};
pub use training::{RuleFlags, UpdaterFlags};

/// Lets the parser of a flag judge a value such as `-1e-3`, which clap would call the flag `-1`.
/// Names and paths are left out, since they would swallow a flag that follows by mistake.
pub fn allow_negative_values(command: clap::Command) -> clap::Command {
    command.mut_subcommands(allow_negative_values).mut_args(|arg| {
        let kind = arg.get_value_parser().type_id();
        let texts =
            [TypeId::of::<String>(), TypeId::of::<PathBuf>(), TypeId::of::<(PathBuf, Key)>()];
        let is_text = texts.iter().any(|&text| kind == text);
        let is_judged = !arg.is_positional() && arg.get_action().takes_values() && !is_text;
        if is_judged { arg.allow_hyphen_values(true) } else { arg }
    })
}
