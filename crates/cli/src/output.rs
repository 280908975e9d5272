//! Results on standard output, and notes and progress on standard error.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::{Mutex, PoisonError};

use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};
use ndwire_frame::Array;
use ndwire_params::{Model, Progress};
use serde_json::{Value, json};

/// A shorter transfer is over before a bar could be read.
const SHORTEST_WITH_BAR: usize = 16 << 20;
const ARRAYS_SHOWN: usize = 4;

static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// How results are printed.
#[derive(clap::Args, Clone, Copy)]
pub struct Format {
    /// Print each result as a line of JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    pub fn print(self, json: impl Display, text: impl Display) -> io::Result<()> {
        if self.json { line(json) } else { line(text) }
    }

    pub fn print_version(self, model: &Model) -> io::Result<()> {
        let (name, version) = (model.name(), model.version());
        let text = format_args!("model {name:?} is at version {version}");
        self.print(json!({"model": name, "version": version}), text)
    }
}

pub fn line(text: impl Display) -> io::Result<()> {
    clear_progress();
    writeln!(io::stdout(), "{text}")
}

pub fn note(text: impl Display) {
    // There is nowhere left to report that this failed.
    let _ = writeln!(io::stderr(), "{text}");
}

/// Shows a bar for a long transfer, if standard error is a terminal.
pub fn progress() -> Progress {
    Progress::new(|done, total| {
        if total >= SHORTEST_WITH_BAR {
            let mut bar = BAR.lock().unwrap_or_else(PoisonError::into_inner);
            let bar = bar.get_or_insert_with(|| {
                let template = "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
                ProgressBar::no_length()
                    .with_style(ProgressStyle::with_template(template).expect("a valid template"))
            });
            bar.set_length(total as u64);
            bar.set_position(done as u64);
        }
    })
}

pub fn clear_progress() {
    BAR.lock()
        .unwrap_or_else(PoisonError::into_inner)
        .take()
        .inspect(ProgressBar::finish_and_clear);
}

pub fn size(len: usize) -> impl Display {
    ByteSize(len as u64).display().iec()
}

/// Such as `1 node` or `2 nodes`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Text that others have written, without the characters that a terminal would obey.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// The first few arrays in words. Names come from others, so control characters are escaped.
pub fn describe(arrays: &[Array<'_>]) -> String {
    let mut words = Vec::from_iter(arrays.iter().take(ARRAYS_SHOWN).map(|array| {
        format!("{} {} {:?}", array.name().escape_debug(), array.dtype(), array.shape())
            .trim_start()
            .to_owned()
    }));
    match arrays.len() {
        0 => words.push("no arrays".to_owned()),
        1..=ARRAYS_SHOWN => {}
        count => words.push(format!("and {} more", count - ARRAYS_SHOWN)),
    }
    words.join(", ")
}

pub fn describe_as_json(arrays: &[Array<'_>]) -> Value {
    arrays
        .iter()
        .map(|it| json!({"name": it.name(), "dtype": it.dtype().name(), "shape": it.shape()}))
        .collect()
}

pub fn saved_as(file: Option<&str>) -> String {
    file.map(|file| format!(" -> {file}")).unwrap_or_default()
}

pub fn after_skipping(skipped: u64) -> String {
    if skipped > 0 { format!(" (after {skipped} skipped)") } else { String::new() }
}
