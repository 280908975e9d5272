//! One run of one contestant: its two ends, each a process.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use ndwire_bench::Plan;
use ndwire_testkit::{Hosts, Wiring, free_address};
use peers_end::{Cores, End, Medium, Tuning};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::contestants::{Contestant, MTU};
use crate::figures::Sample;
use crate::programs::Programs;
use crate::rows::{Path, Row};

/// How long an end waits for the other.
const TIMEOUT: Duration = Duration::from_secs(30);
/// How much longer than planned a run may take. Ray is slow to start.
const PATIENCE: Duration = Duration::from_secs(120);
/// How long an end may take to leave.
const GRACE: Duration = Duration::from_secs(15);

pub fn run(
    programs: &Programs,
    row: &Row,
    contestant: &Contestant,
    tuning: Tuning,
    duration: Duration,
) -> Result<Sample> {
    let hosts = match row.path {
        Path::Loopback => None,
        Path::Hosts { loss_percent, offloads } => {
            let hosts = Hosts::new(Wiring::Direct, offloads);
            hosts.drop_percent(loss_percent);
            [&hosts.left, &hosts.right].into_iter().for_each(|host| {
                if tuning.medium == Medium::Tcp && loss_percent > 0 {
                    // `drop_percent` drops UDP alone.
                    host.shell(&format!(
                        "nft 'table inet tcp_loss {{ chain in {{ type filter hook prerouting priority 0; \
                         meta l4proto tcp numgen random mod 100 < {loss_percent} drop; }}; }}'"
                    ));
                }
                // The link does not cut up an offloaded batch, so neither may it a long datagram.
                if offloads && tuning.mtu.is_some_and(|mtu| mtu > MTU) {
                    host.shell("ip link set eth0 mtu 65535");
                }
            });
            Some(hosts)
        }
    };
    let hosts = hosts.as_ref().map(|hosts| [&hosts.left, &hosts.right]);
    let addresses = hosts
        .map_or_else(|| [free_address(), free_address()], |it| it.map(|host| host.address(7000)));
    let folder = tempfile::Builder::new().prefix("peers").tempdir_in("/dev/shm")?;
    let start = |measures: bool| {
        let side = usize::from(measures);
        let end = End {
            contestant: contestant.name.to_owned(),
            measures,
            work: row.work,
            plan: Plan {
                size: row.size,
                rate: row.rate,
                warm_up: duration / 4,
                duration,
                timeout: TIMEOUT,
            },
            tuning,
            here: addresses[side],
            there: addresses[1 - side],
            folder: folder.path().into(),
        };
        let core = match tuning.cores {
            Cores::Apart => Some(side),
            Cores::Together => Some(0),
            Cores::Free => None,
        };
        let mut command = programs.command(contestant);
        command.arg(serde_json::to_string(&end)?);
        if let Some(linger_us) = tuning.retransmit_linger_us {
            command.env("AERON_RETRANSMIT_UNICAST_LINGER", format!("{linger_us}us"));
        }
        match hosts {
            Some(hosts) => hosts[side].run(|| Process::start(command, core)),
            None => Process::start(command, core),
        }
    };
    let answering = row.work.has_two_ends().then(|| start(false)).transpose()?;
    if let Some(answering) = &answering {
        answering.read(PATIENCE).context("the answering end has not started")?;
    }
    let mut measuring = start(true)?;
    let outcome =
        measuring.read(2 * duration + PATIENCE).context("the measuring end has no result")?;
    measuring.wait();
    Sample::new(serde_json::from_str(&outcome)?, row.size)
}

/// It is dismissed when this is dropped, and killed if it does not leave.
struct Process {
    child: Child,
    lines: Receiver<String>,
}

impl Process {
    fn start(mut command: Command, core: Option<usize>) -> Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        // A process takes its cores from the thread that starts it.
        let start = move || {
            core.map_or(Ok(()), pin_to_core)?;
            command
                .spawn()
                .with_context(|| format!("cannot start {}", command.get_program().display()))
        };
        let mut child =
            thread::spawn(start).join().map_err(|_| anyhow!("starting it has panicked"))??;
        let output = BufReader::new(child.stdout.take().context("it has no output")?);
        let (sender, lines) = channel();
        thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|it| sender.send(it))
        });
        Ok(Self { child, lines })
    }

    fn read(&self, patience: Duration) -> Result<String> {
        self.lines.recv_timeout(patience).map_err(|error| match error {
            RecvTimeoutError::Timeout => anyhow!("it was silent for {patience:?}"),
            RecvTimeoutError::Disconnected => anyhow!("it has ended"),
        })
    }

    /// Gives it time to end, so that the next run has the machine to itself.
    fn wait(&mut self) {
        let start = Instant::now();
        while matches!(self.child.try_wait(), Ok(None)) && start.elapsed() < GRACE {
            thread::sleep(Duration::from_millis(2));
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        self.wait();
        // It has usually ended already.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn pin_to_core(index: usize) -> Result<()> {
    let allowed = sched_getaffinity(None)?;
    let core = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(index);
    let mut only = CpuSet::new();
    only.set(core.context("the benchmark needs two cores")?);
    Ok(sched_setaffinity(None, &only)?)
}
