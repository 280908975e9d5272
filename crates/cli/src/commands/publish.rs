//! `ndwire pub`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use ndwire_frame::Encoder;
use ndwire_params::Progress;
use ndwire_transport::{Bytes, Deadline, Publication};
use serde_json::json;

use crate::files::{self, Contents};
use crate::flags::{Mtu, Network, Stream, parse};
use crate::output::{self, Format};
use crate::{signals, silence};

/// Files beyond this many bytes are read again when their turn comes, to bound memory.
const MAX_KEPT_LEN: usize = 1 << 30;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    stream: Stream,
    /// .npy, .npz or .safetensors files
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Send the files' bytes as they are
    #[arg(long)]
    raw: bool,
    /// Send all the files this many times
    #[arg(long, default_value_t = 1, value_name = "N")]
    repeat: u64,
    /// Messages per second, such as 30 or 2kHz [default: as fast as they are taken]
    #[arg(long, value_name = "HZ", value_parser = parse::rate)]
    rate: Option<f64>,
    /// Wait for this many subscribers first
    #[arg(long, default_value_t = 1, value_name = "SUBSCRIBERS")]
    wait: usize,
    #[command(flatten)]
    mtu: Mtu,
    #[command(flatten)]
    network: Network,
    #[command(flatten)]
    format: Format,
}

enum Payload {
    Raw(Bytes),
    Arrays(Contents),
}

impl Payload {
    fn read(path: &Path, raw: bool) -> Result<Self> {
        if raw {
            return files::read_bytes(path).map(Self::Raw);
        }
        Contents::read(path).map(Self::Arrays).map_err(|error| match error.downcast_ref() {
            Some(&files::UNKNOWN_FORMAT) => anyhow!("{error:#}; --raw sends any file as it is"),
            _ => error,
        })
    }

    fn byte_len(&self) -> usize {
        match self {
            Self::Raw(bytes) => bytes.len(),
            Self::Arrays(contents) => contents.byte_len(),
        }
    }

    fn send(
        &self,
        publication: &mut Publication,
        deadline: Deadline,
        progress: &Progress,
    ) -> Result<()> {
        match self {
            Self::Raw(bytes) => publication.send_with(bytes.len(), deadline, |out| {
                progress.writer(out, bytes.len()).write_all(bytes)
            })?,
            Self::Arrays(contents) => {
                let arrays = contents.arrays()?;
                let parts = files::parts(&arrays);
                let encoder = Encoder::new(&parts)?.with_meta(&contents.message_meta)?;
                let len = encoder.encoded_len();
                publication
                    .send_with(len, deadline, |out| encoder.write_to(progress.writer(out, len)))?;
            }
        }
        Ok(())
    }
}

pub fn run(args: &Args) -> Result<()> {
    let kept = read_all(args)?;
    let (Stream { channel, id }, options) = (&args.stream, args.mtu.apply(args.network.options()));
    let mut publication = Publication::open_with(channel, *id, &options)?;
    silence::watch_stream(args.wait);
    let deadline = Deadline::Stalled(args.network.patience());
    let place = || format!("stream {id} on {channel}");
    let (messages, bytes) = match send_all(args, &kept, &mut publication, deadline) {
        Ok(totals) => totals,
        Err(error) => {
            publication.abort();
            return Err(error).with_context(place);
        }
    };
    publication.close(deadline).with_context(place)?;
    let text = format!("sent {}, {}", output::counted(messages, "message"), output::size(bytes));
    Ok(args.format.print(json!({"messages": messages, "bytes": bytes}), text)?)
}

/// Reads every file before any is sent, so that a bad one stops the command with nothing done.
fn read_all(args: &Args) -> Result<Vec<Option<Payload>>> {
    let mut total_len = 0;
    let read = |path: &PathBuf| {
        signals::check()?;
        let payload = Payload::read(path, args.raw)?;
        total_len += payload.byte_len();
        // A pipe cannot be read twice.
        let is_kept = total_len <= MAX_KEPT_LEN || args.files.len() == 1 || !path.is_file();
        Ok(is_kept.then_some(payload))
    };
    args.files.iter().map(read).collect()
}

/// Returns the number of messages, and of their bytes.
fn send_all(
    args: &Args,
    kept: &[Option<Payload>],
    publication: &mut Publication,
    deadline: Deadline,
) -> Result<(usize, usize)> {
    publication.wait_for(args.wait, args.network.patience())?;
    let (start, progress, mut messages, mut bytes) = (Instant::now(), output::progress(), 0, 0);
    for (path, kept) in (0..args.repeat).flat_map(|_| args.files.iter().zip(kept)) {
        let payload = match kept {
            Some(payload) => payload,
            None => &Payload::read(path, args.raw)?,
        };
        if let Some(rate) = args.rate {
            signals::sleep_until(start, Duration::from_secs_f64(messages as f64 / rate))?;
        }
        signals::check()?;
        payload.send(publication, deadline, &progress)?;
        (messages, bytes) = (messages + 1, bytes + payload.byte_len());
    }
    Ok((messages, bytes))
}
