//! Streams as the cells of a table.

use ndwire_transport::{ProcessStats, StreamEnd, StreamStats};
use serde_json::json;

use crate::output::{self, printable};

pub const NO_STREAMS: &str = "No process of yours has a stream open.";

/// Most useful first, since a narrow terminal shows only those that fit.
pub const HEADINGS: [&str; 14] = [
    "PID", "END", "CHANNEL", "STREAM", "PEERS", "MSG/S", "BYTES/S", "BEHIND", "HELD", "NAKS",
    "DROPS", "SKIPS", "MESSAGES", "COMMAND",
];

/// A stream, or a process that does not answer.
pub struct Line<'a> {
    pub process: &'a ProcessStats,
    pub stream: Option<&'a StreamStats>,
    pub cells: [String; HEADINGS.len()],
}

pub fn lines(processes: &[ProcessStats]) -> Vec<Line<'_>> {
    let lines = processes.iter().flat_map(|process| {
        let streams = process.streams.iter().flatten().map(Some);
        let streams = streams.chain(process.streams.is_none().then_some(None));
        streams.map(move |stream| Line { process, stream, cells: cells(process, stream) })
    });
    lines.collect()
}

fn cells(process: &ProcessStats, stream: Option<&StreamStats>) -> [String; HEADINGS.len()] {
    let (pid, command) = (process.pid.to_string(), command(process));
    let Some(stream) = stream else {
        return HEADINGS.map(|heading| match heading {
            "PID" => pid.clone(),
            "CHANNEL" => "(does not answer)".to_owned(),
            "COMMAND" => command.clone(),
            _ => String::new(),
        });
    };
    let behind = stream.peers.iter().map(|peer| peer.behind_bytes).max().unwrap_or(0);
    [
        pid,
        if stream.end == StreamEnd::Publication { "pub" } else { "sub" }.to_owned(),
        printable(&stream.channel),
        stream.stream.to_string(),
        stream.peers.len().to_string(),
        short(stream.messages_per_s),
        size(stream.bytes_per_s as u64),
        size(behind),
        short(stream.back_pressured as f64),
        short(stream.naks as f64),
        short(drops(stream).iter().map(|(_, count)| *count as f64).sum()),
        short(stream.skipped as f64),
        short(stream.messages as f64),
        command,
    ]
}

/// The command line, without the program's folder.
pub fn command(process: &ProcessStats) -> String {
    let program = process.command.split(' ').next().unwrap_or_default();
    printable(&process.command[program.rfind('/').map_or(0, |at| at + 1)..])
}

/// The causes that have dropped anything.
pub fn drops(stream: &StreamStats) -> Vec<(String, u64)> {
    let drops = json!(stream.drops);
    let counts = drops.as_object().into_iter().flatten();
    let counts = counts.filter_map(|(cause, it)| Some((cause.replace('_', " "), it.as_u64()?)));
    counts.filter(|(_, count)| *count > 0).collect()
}

pub fn is_text(heading: &str) -> bool {
    matches!(heading, "END" | "CHANNEL" | "COMMAND")
}

pub fn widths(lines: &[Line<'_>]) -> [usize; HEADINGS.len()] {
    std::array::from_fn(|at| {
        lines.iter().map(|it| it.cells[at].chars().count()).fold(HEADINGS[at].len(), usize::max)
    })
}

pub fn as_text(lines: &[Line<'_>]) -> String {
    if lines.is_empty() {
        return NO_STREAMS.to_owned();
    }
    let (headings, widths) = (HEADINGS.map(str::to_owned), widths(lines));
    let rows = [&headings].into_iter().chain(lines.iter().map(|it| &it.cells)).map(|cells| {
        let padded = cells.iter().zip(widths).zip(HEADINGS).map(|((cell, width), heading)| {
            if is_text(heading) { format!("{cell:width$}  ") } else { format!("{cell:>width$}  ") }
        });
        String::from_iter(padded).trim_end().to_owned()
    });
    Vec::from_iter(rows).join("\n")
}

pub fn size(len: u64) -> String {
    output::size(len as usize).to_string()
}

/// Such as 0.5, 950 or 12.3M.
fn short(number: f64) -> String {
    let mut units = [(1e9, "G"), (1e6, "M"), (1e3, "k")].into_iter();
    match units.find(|(unit, _)| number >= *unit) {
        Some((unit, letter)) => format!("{:.1}{letter}", number / unit),
        None if number < 10.0 && number.fract() > 0.0 => format!("{number:.1}"),
        // An empty sum is -0.
        None => format!("{:.0}", number.abs()),
    }
}
