//! The `ndwire` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    let mut args = std::env::args_os();
    let called = args.next().unwrap_or_default();
    ndwire::run(args, [std::env::current_exe().map_or(called, Into::into)]).into()
}
