//! A running ticker, whose lines are checked as they are read.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

pub const PATIENCE: Duration = Duration::from_secs(60);

pub struct Ticker {
    process: Child,
    lines: Receiver<String>,
    /// The number that the next message must have, unless a loss comes first.
    next: Option<u64>,
    pub losses: Vec<String>,
    pub skipped: u64,
}

pub fn command(channel: &str, flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ticker"));
    command.arg(channel).args(flags.split_whitespace());
    command
}

impl Ticker {
    pub fn start(channel: &str, flags: &str) -> Self {
        Self::run(&mut command(channel, flags))
    }

    pub fn run(command: &mut Command) -> Self {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (output, (sender, lines)) = (BufReader::new(process.stdout.take().unwrap()), channel());
        std::thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self { process, lines, next: None, losses: Vec::new(), skipped: 0 }
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    /// A file or folder under `/proc`.
    pub fn path(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.process.id())
    }

    /// Reads up to a line that contains `word`.
    pub fn expect(&mut self, word: &str) -> String {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let line = self
                .lines
                .recv_timeout(deadline - Instant::now())
                .unwrap_or_else(|_| panic!("no {word:?}"));
            self.check(&line);
            if line.contains(word) {
                return line;
            }
        }
    }

    /// Waits until `count` more messages have been sent or received, from now on.
    pub fn expect_flow(&mut self, count: usize) {
        while let Ok(line) = self.lines.try_recv() {
            self.check(&line);
        }
        let mut seen = 0;
        while seen < count {
            seen += usize::from(!self.expect("").starts_with("lost"));
        }
    }

    fn check(&mut self, line: &str) {
        if let Some(cause) = line.strip_prefix("lost ") {
            self.losses.push(cause.to_owned());
            self.next = None;
        } else if let Some((number, skipped)) =
            line.strip_prefix("got ").and_then(|rest| rest.split_once(' '))
        {
            let [number, skipped] = [number, skipped].map(|it| it.parse::<u64>().unwrap());
            // A new publisher may be heard before the old one has timed out.
            let is_new = number == 0 && skipped == 0;
            assert!(
                is_new || self.next.is_none_or(|next| next + skipped == number),
                "{line} after {:?}",
                self.next
            );
            (self.next, self.skipped) = (Some(number + 1), self.skipped + skipped);
        }
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}
