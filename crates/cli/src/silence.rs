//! Says why, when a command's streams have stood still for a few seconds.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use ndwire_params::{Client, ClientOptions};
use ndwire_transport::{ProcessStats, StreamEnd, StreamStats};

use crate::flags::Network;
use crate::output::{self, counted, printable};

/// The first look for a cause comes this long after the last movement. Then the waits double.
const FIRST_LOOK: Duration = Duration::from_secs(3);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(250);

/// The watching thread ends when this is dropped.
static WATCHING: Mutex<Option<Sender<()>>> = Mutex::new(None);

/// For `pub` and `sub`, which have one stream, and want this many peers on it.
pub fn watch_stream(wanted: usize) {
    watch(move |streams| explain_stream(streams.first()?, wanted));
}

/// For a client of `servers`, which may be waiting for the workers of a `model`.
pub fn watch_nodes(servers: &str, model: Option<&str>, network: &Network) {
    let (servers, name) = (servers.to_owned(), model.map(str::to_owned));
    let options =
        ClientOptions { timeout: FIRST_LOOK, progress: None, ..network.client_options(None) };
    watch(move |streams| {
        let is_unanswered =
            |it: &&StreamStats| it.end == StreamEnd::Publication && it.peers.is_empty();
        if let Some(requests) = streams.iter().find(is_unanswered) {
            return Some(format!("no node answers at {}{}", requests.channel, aside(requests)));
        }
        let name = name.as_ref()?;
        let nodes = Client::connect(&servers, &options).and_then(|it| it.status()).ok()?;
        let models = nodes.iter().flat_map(|node| &node.models).filter(|it| it.name == *name);
        let waiting_for = models.filter_map(|it| it.waiting_for.as_ref()).next()?;
        Some(format!("model {name:?} needs {waiting_for}"))
    });
}

pub fn stop() {
    *WATCHING.lock().unwrap_or_else(PoisonError::into_inner) = None;
}

/// A cause is told once, until there is another.
fn watch(explain: impl Fn(&[StreamStats]) -> Option<String> + Send + 'static) {
    let (sender, stopped) = mpsc::channel();
    *WATCHING.lock().unwrap_or_else(PoisonError::into_inner) = Some(sender);
    // The command works without it.
    let _ = std::thread::Builder::new().spawn(move || {
        let (mut seen, mut since, mut wait, mut told) = (0, Instant::now(), FIRST_LOOK, None);
        while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
            let streams = StreamStats::of_process();
            let progress = progress(&streams);
            if progress != seen {
                (seen, since, wait) = (progress, Instant::now(), FIRST_LOOK);
            } else if since.elapsed() >= wait {
                (since, wait) = (Instant::now(), (wait * 2).min(LONGEST_WAIT));
                if let Some(cause) = explain(&streams).filter(|it| told.as_ref() != Some(it)) {
                    output::note(format_args!("still waiting: {}", printable(&cause)));
                    told = Some(cause);
                }
            }
        }
    });
}

/// Changes when a message is passed on, or a part of one.
fn progress(streams: &[StreamStats]) -> u64 {
    let positions = streams.iter().flat_map(|it| &it.peers).map(|peer| peer.position);
    streams.iter().map(|it| it.messages).chain(positions).fold(0, u64::wrapping_add)
}

fn explain_stream(own: &StreamStats, wanted: usize) -> Option<String> {
    match (own.end, own.peers.len()) {
        (_, 0) => Some(explain_absence(own)),
        (StreamEnd::Publication, count) if count < wanted && own.messages == 0 => {
            Some(format!("{} of {wanted} connected", counted(count, "subscriber")))
        }
        (StreamEnd::Publication, _) => holder(own),
        (StreamEnd::Subscription, _) => {
            let mut publications = counterparts(own).into_iter().map(|(_, it)| it);
            let held = publications.find(|it| it.stream == own.stream && it.back_pressured > 0);
            let is_new = own.messages == 0;
            let mute = || format!("the publisher ({}) has sent nothing", own.peers[0].address);
            held.as_ref().and_then(holder).or(is_new.then(mute))
        }
    }
}

fn explain_absence(own: &StreamStats) -> String {
    let StreamStats { channel, stream, .. } = own;
    let peer = if own.end == StreamEnd::Publication { "subscriber" } else { "publisher" };
    let near = counterparts(own);
    let has_match = near.iter().any(|(_, it)| it.stream == *stream && it.channel == *channel);
    let near = near.first().filter(|_| !has_match);
    match (near, own.other_stream.filter(|_| !has_match)) {
        (Some((pid, other)), _) if other.channel != *channel => {
            format!("the {peer} in process {pid} is on {}, and this is {channel}", other.channel)
        }
        (Some((pid, StreamStats { stream: other, .. })), _) => {
            format!(
                "the {peer} in process {pid} has stream {other}, and this is {stream} (--stream)"
            )
        }
        (None, Some(other)) => {
            format!("a {peer} has stream {other}, and this is {stream} (--stream)")
        }
        (None, None) => {
            format!("no {peer} of stream {stream} is connected on {channel}{}", aside(own))
        }
    }
}

fn aside(stream: &StreamStats) -> String {
    match stream.socket_error.as_deref() {
        Some(error) if error.contains("Connection refused") => "; nobody is listening there".into(),
        Some(error) => format!("; {error}"),
        None => String::new(),
    }
}

fn holder(publication: &StreamStats) -> Option<String> {
    let behind = publication.peers.iter().filter(|it| !it.is_latest && it.behind_bytes > 0);
    let slowest = &behind.max_by_key(|it| it.behind_bytes)?.address;
    Some(format!("a subscriber ({slowest}) is holding the stream up; with --latest it would not"))
}

/// The opposite ends on this host at the same address, with their process ids.
fn counterparts(own: &StreamStats) -> Vec<(u32, StreamStats)> {
    let address = |it: &StreamStats| it.channel.split_once("://").map(|(_, it)| it.to_owned());
    let is_near = |it: &StreamStats| {
        it.channel == own.channel || address(it).is_some_and(|it| Some(it) == address(own))
    };
    let processes = ProcessStats::of_host().unwrap_or_default().into_iter();
    let streams = processes
        .flat_map(|it| it.streams.into_iter().flatten().map(move |stream| (it.pid, stream)));
    streams.filter(|(_, it)| it.end != own.end && is_near(it)).collect()
}
