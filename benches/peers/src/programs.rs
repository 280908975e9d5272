//! Building the contestants, and starting them.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::contestants::{Contestant, Program};

const WORKSPACE: &str = env!("CARGO_MANIFEST_DIR");

pub struct Programs {
    /// The target folder that this program is in.
    target: PathBuf,
    python: PathBuf,
    baseline_python: PathBuf,
    /// Whether the contestants are debug builds, as this program is in its tests.
    is_debug: bool,
}

impl Programs {
    pub fn new(python: PathBuf, baseline_python: Option<PathBuf>, is_debug: bool) -> Result<Self> {
        let this = env::current_exe()?;
        Ok(Self {
            target: this.ancestors().nth(2).context("it is in no target folder")?.into(),
            baseline_python: baseline_python.unwrap_or_else(|| python.clone()),
            python,
            is_debug,
        })
    }

    /// One package at a time: together, they would turn on features of each other's crates.
    pub fn build(&self, package: &str) -> Result<()> {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--release", "--package", package, "--target-dir"]).arg(&self.target);
        // `cargo run` has set these, and build scripts that watch them would run again.
        let is_ours =
            |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
        for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_ours)) {
            cargo.env_remove(name);
        }
        ensure!(cargo.current_dir(WORKSPACE).status()?.success(), "{package} does not build");
        Ok(())
    }

    pub fn command(&self, contestant: &Contestant) -> Command {
        let mut command = match contestant.program {
            Program::Rust(package) => {
                let profile = if self.is_debug { "debug" } else { "release" };
                Command::new(self.target.join(profile).join(package))
            }
            Program::Python(module) => self.script(module),
            Program::BaselinePython(module) => Self::script_under(&self.baseline_python, module),
        };
        command.envs(contestant.environment.iter().copied());
        command
    }

    pub fn script(&self, module: &str) -> Command {
        Self::script_under(&self.python, module)
    }

    fn script_under(python: &Path, module: &str) -> Command {
        let mut command = Command::new(python);
        let mut paths = Path::new(WORKSPACE).join("python").into_os_string();
        paths.extend(env::var_os("PYTHONPATH").into_iter().flat_map(|it| [":".into(), it]));
        command.args(["-m", module]).env("PYTHONPATH", paths);
        command
    }
}
