//! How one process learns of the streams of the others, with no daemon and no file.
//!
//! Each listens on the first free one of some numbered abstract sockets, which only the same user
//! gets through. Whoever connects is handed a stream socket, with the report on it as JSON.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use serde::Serialize;

use super::{Meter, StreamStats, registry};
use crate::sys::{Bell, LocalListener, LocalSocket, Thread, wait_for_any};

const MAX_PROCESSES: usize = 4096;
const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a process may take to answer, and either side may then stall.
const PATIENCE: Duration = Duration::from_millis(500);

fn names() -> impl Iterator<Item = String> {
    (0..MAX_PROCESSES).map(|slot| format!("stat{slot}"))
}

/// The streams of one process.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ProcessStats {
    /// Its process id, or 0 if it is in a container that hides it.
    pub pid: u32,
    /// Its command line.
    pub command: String,
    /// `None` if it did not answer within half a second, as when it is stopped.
    pub streams: Option<Vec<StreamStats>>,
}

impl ProcessStats {
    /// Asks each of this user's processes that has a stream open in this network namespace.
    pub fn of_host() -> io::Result<Vec<Self>> {
        let mut sockets = Vec::new();
        LocalSocket::connect_all(names().map(|name| ((), name)), |(), socket| {
            sockets.extend(socket.is_user_verified.then_some(socket));
        })?;
        let until = Instant::now() + PATIENCE;
        let mut processes = Vec::from_iter(sockets.iter().filter_map(|socket| {
            let (pid, streams) = (socket.peer_process, read_report(socket, until).ok());
            // One that hangs up without a report has ended, or closed its last stream.
            (streams.is_some() || !socket.has_hung_up()).then(|| Self {
                pid,
                command: command_of(pid),
                streams,
            })
        }));
        processes.sort_by_key(|process| process.pid);
        Ok(processes)
    }
}

fn command_of(pid: u32) -> String {
    let words = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&words).trim_end_matches('\0').replace('\0', " ")
}

fn read_report(socket: &LocalSocket, until: Instant) -> io::Result<Vec<StreamStats>> {
    wait_for_any([(socket.as_fd(), true)], until.saturating_duration_since(Instant::now()));
    let [report]: [OwnedFd; 1] = socket.receive(&mut [0])?.ok_or(io::ErrorKind::UnexpectedEof)?;
    let (mut report, mut json) = (UnixStream::from(report), Vec::new());
    report.set_read_timeout(Some(PATIENCE))?;
    report.read_to_end(&mut json)?;
    Ok(serde_json::from_slice(&json)?)
}

fn write_report(socket: &LocalSocket) -> io::Result<()> {
    let (mut own, other) = UnixStream::pair()?;
    socket.send(&[0], &[other.as_fd()])?;
    drop(other);
    own.set_write_timeout(Some(PATIENCE))?;
    own.write_all(&serde_json::to_vec(&StreamStats::of_process())?)?;
    // Closing is not enough if a child has been forked meanwhile.
    own.shutdown(Shutdown::Write)
}

type Stop = (AtomicBool, Bell);

/// A thread that answers, and samples the meters for their rates. It stops when this is dropped.
pub(super) struct Reporter {
    stop: Arc<Stop>,
    thread: Option<Thread>,
}

impl Reporter {
    pub fn start() -> io::Result<Self> {
        let listener = LocalListener::bind_any(names())?.ok_or(io::ErrorKind::AddrInUse)?;
        let stop = Arc::new((AtomicBool::new(false), Bell::new()?));
        let thread = Thread::spawn(c"ndwire-stat", {
            let stop = stop.clone();
            move || report(&listener, &stop)
        })?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        let (must_stop, bell) = &*self.stop;
        must_stop.store(true, Ordering::Release);
        bell.ring();
        self.thread.take().into_iter().for_each(Thread::join);
    }
}

/// It allocates nothing unless it is asked.
fn report(listener: &LocalListener, (must_stop, bell): &Stop) {
    let mut sample_at = Instant::now() + SAMPLE_INTERVAL;
    while !must_stop.load(Ordering::Acquire) {
        if Instant::now() >= sample_at {
            registry::map(Meter::tick);
            sample_at = Instant::now() + SAMPLE_INTERVAL;
        }
        let span = sample_at.saturating_duration_since(Instant::now());
        match listener.accept() {
            // It fails when the asker has gone.
            Ok(asker) => drop(asker.as_ref().filter(|it| it.is_user_verified).map(write_report)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                bell.sleep(&[listener.as_fd()], span)
            }
            // With no descriptor left, trying again at once would spin.
            Err(_) => bell.sleep(&[], span),
        }
    }
}
