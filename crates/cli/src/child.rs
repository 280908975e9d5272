//! Other processes of this program, which never outlive it.

use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};
use std::sync::OnceLock;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};

use anyhow::{Context, Result, bail, ensure};
use ndwire_transport::INTERRUPT_INTERVAL;
use serde::de::DeserializeOwned;

use crate::flags::Security;
use crate::signals;

/// The program and the leading arguments that start this command.
static LAUNCHER: OnceLock<Vec<OsString>> = OnceLock::new();

pub fn set_launcher(launcher: Vec<OsString>) {
    LAUNCHER.get_or_init(|| launcher);
}

/// A process that prints lines of JSON. It is ended when this is dropped.
pub struct Child {
    role: &'static str,
    process: process::Child,
    lines: Receiver<String>,
}

impl Child {
    pub fn start(
        role: &'static str,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
        security: &Security,
    ) -> Result<Self> {
        let key_file = security.key_file().map(std::fs::metadata).transpose()?;
        ensure!(
            key_file.is_none_or(|it| it.is_file()),
            "the {role} must read the key again, so it cannot come from a pipe"
        );
        let launcher = LAUNCHER.get().and_then(|it| it.split_first());
        let (program, leading) = launcher.context("no program was given that starts ndwire")?;
        let mut command = Command::new(program);
        command.args(leading).arg("--as-child").args(args);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        security.pass_on(&mut command);
        // Ctrl-C then reaches the parent alone, which ends its children itself.
        command.process_group(0);
        let mut process = command.spawn().with_context(|| format!("cannot start the {role}"))?;
        let output = BufReader::new(process.stdout.take().context("a child has no output")?);
        let (sender, lines) = channel();
        std::thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Ok(Self { role, process, lines })
    }

    /// Starts a node on loopback, and returns its address too.
    pub fn node(flags: &[&str], security: &Security) -> Result<(Self, String)> {
        let args = ["serve", "--listen=127.0.0.1:0", "--json"].iter().chain(flags);
        let mut node = Self::start("node", args, security)?;
        let address = node.read_field("address")?;
        Ok((node, address))
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    pub fn read<T: DeserializeOwned>(&mut self) -> Result<T> {
        loop {
            signals::check()?;
            match self.lines.recv_timeout(INTERRUPT_INTERVAL) {
                Ok(line) => return Ok(serde_json::from_str(&line)?),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => bail!("the {} has failed", self.role),
            }
        }
    }

    /// The text under `name` in the next line.
    pub fn read_field(&mut self, name: &str) -> Result<String> {
        let text = self.read::<serde_json::Value>()?[name].as_str().map(str::to_owned);
        text.with_context(|| format!("the {} named no {name}", self.role))
    }

    /// Waits for it to end by itself.
    pub fn finish(mut self) -> Result<()> {
        // `wait` would close its input first.
        let _input = self.process.stdin.take();
        ensure!(self.process.wait()?.success(), "the {} has failed", self.role);
        Ok(())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// The parent holds the other end of standard input, and the kernel closes that however it dies.
pub fn end_with_parent() {
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(1);
    });
}
