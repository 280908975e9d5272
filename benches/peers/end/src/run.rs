//! The life of an end that is written in Rust.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{io, process, thread};

use anyhow::{Context, Result, bail};
use ndwire_bench::Link;

use crate::{End, Outcome, Work};

const GLANCE: Duration = Duration::from_millis(5);
/// How long an end may take to tidy up once its input has closed.
const GRACE: Duration = Duration::from_secs(2);

static IS_DISMISSED: AtomicBool = AtomicBool::new(false);

impl End {
    /// Reads this process's argument. From then on the process cannot outlive the harness.
    pub fn from_args() -> Result<Self> {
        let text = std::env::args().nth(1).context("this program is started by ndwire-peers")?;
        thread::spawn(|| {
            // An error, too, means that the harness has gone.
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            IS_DISMISSED.store(true, Ordering::Relaxed);
            thread::sleep(GRACE);
            process::exit(1);
        });
        Ok(serde_json::from_str(&text)?)
    }

    /// Names for the direction that leaves this end, and for the one that arrives.
    pub fn directions(&self) -> [String; 2] {
        let run = self.folder.file_name().unwrap_or_default().display();
        let ways = if self.measures { ["there", "back"] } else { ["back", "there"] };
        ways.map(|way| format!("{run}-{way}"))
    }

    /// How many messages fit the tuning's queue.
    pub fn queue_depth(&self) -> Result<usize> {
        Ok(self.tuning.queue_len.context("the tuning has no queue")?.div_ceil(self.plan.size))
    }

    /// Plays this end's part in a stream or in round trips.
    pub fn run(&self, mut link: impl Link) -> Result<()> {
        if !self.measures {
            self.announce();
            ndwire_bench::answer(&mut link, self.plan.timeout)?;
            // Some links send, or send again, only while they are polled.
            while link.receive(GLANCE, |_| ()).is_ok() {
                if IS_DISMISSED.load(Ordering::Relaxed) {
                    break;
                }
            }
            return Ok(());
        }
        let outcome = match self.work {
            Work::Stream => Outcome::MessagesPerS(
                ndwire_bench::throughput(&mut link, &self.plan)?.messages_per_s,
            ),
            Work::RoundTrip => {
                let nanos = ndwire_bench::latency(&mut link, &self.plan)?.nanos;
                let times =
                    nanos.iter_recorded().map(|it| (it.value_iterated_to(), it.count_at_value()));
                Outcome::Times(times.collect())
            }
            work => bail!("{} has no part in {work:?}", self.contestant),
        };
        outcome.print()
    }

    /// Tells the harness that this end listens.
    pub fn announce(&self) {
        println!("null");
    }

    /// Sleeps until the run is over.
    pub fn stay(&self) {
        while !IS_DISMISSED.load(Ordering::Relaxed) {
            thread::sleep(10 * GLANCE);
        }
    }

    /// Times `call` again and again after warming up. Also returns how often it was called.
    pub fn time(&self, mut call: impl FnMut() -> Result<()>) -> Result<(Outcome, u64)> {
        let (mut times, mut count) = (Vec::new(), 0);
        for duration in [self.plan.warm_up, self.plan.duration] {
            times.clear();
            let start = Instant::now();
            while times.is_empty() || start.elapsed() < duration {
                let called_at = Instant::now();
                call()?;
                times.push((called_at.elapsed().as_nanos() as u64, 1));
                count += 1;
            }
        }
        Ok((Outcome::Times(times), count))
    }
}

impl Outcome {
    pub fn print(&self) -> Result<()> {
        println!("{}", serde_json::to_string(self)?);
        Ok(())
    }
}

/// Calls `poll` until it gives a count above zero or `patience` runs out.
#[inline]
pub fn spin(patience: Duration, mut poll: impl FnMut() -> Result<usize>) -> Result<usize> {
    // Reading the clock takes longer than a poll of shared memory, so a long wait seldom does.
    let polls_per_reading = if patience < Duration::from_millis(1) { 1 } else { 256 };
    let mut start = None;
    loop {
        for _ in 0..polls_per_reading {
            if let count @ 1.. = poll()? {
                return Ok(count);
            }
        }
        if start.get_or_insert_with(Instant::now).elapsed() >= patience {
            return Ok(0);
        }
    }
}
