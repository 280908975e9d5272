//! `ndwire sub`.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ndwire_frame::{Array, Frame, Limits as FrameLimits};
use ndwire_transport::{Deadline, Message, Options, RecvError, Subscription};
use serde_json::{Value, json};

use crate::files::{Folder, Kind};
use crate::flags::{Limits, Network, Stream};
use crate::output::{self, Format};
use crate::{signals, silence};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    stream: Stream,
    /// Take messages as plain bytes, and save them as .bin
    #[arg(long)]
    raw: bool,
    /// Take only the newest message, and never hold a publisher up
    #[arg(long)]
    latest: bool,
    /// Stop after this many messages [default: at Ctrl-C]
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Save each message in this folder, as 000000.npy, 000001.npy and so on
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print nothing but errors
    #[arg(long)]
    quiet: bool,
    /// The most axes of an array to take, up to 255
    #[arg(long, default_value_t = FrameLimits::DEFAULT.max_rank, value_name = "N")]
    max_rank: u8,
    /// The most arrays in a message to take
    #[arg(long, default_value_t = FrameLimits::DEFAULT.max_arrays, value_name = "N")]
    max_arrays: u32,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    network: Network,
    #[command(flatten)]
    format: Format,
}

pub fn run(args: &Args) -> Result<()> {
    let folder = args.out.as_deref().map(Folder::open).transpose()?;
    let Stream { channel, id } = &args.stream;
    let options = args.limits.apply(args.network.options());
    let options = Options { latest: args.latest, auto_acknowledge: false, ..options };
    let mut subscription = Subscription::open_with(channel, *id, &options)?;
    let place = format!("stream {id} on {}", subscription.channel());
    if !args.quiet {
        output::note(format_args!("waiting for {place}"));
        silence::watch_stream(1);
    }
    let mut recorder = Recorder { args, folder, count: 0, unreadable: 0, printed: Ok(()) };
    let mut failure = None;
    while recorder.wants_more()
        && recorder.printed.is_ok()
        && failure.is_none()
        && !signals::is_interrupted()
    {
        match next(&mut subscription, args.network.timeout) {
            Ok(message) => recorder.take(&message, &mut subscription)?,
            Err(RecvError::Interrupted) => break,
            Err(error) => failure = Some(error),
        }
    }
    // What is left was acknowledged on arrival, as it is to stock Aeron, or has no publisher to tell.
    subscription.leave();
    while recorder.wants_more() {
        match subscription.recv(Duration::ZERO) {
            Ok(message) => recorder.take(&message, &mut subscription)?,
            Err(error @ RecvError::Lost(_)) => failure = failure.or(Some(error)),
            Err(_) => break,
        }
    }
    let untaken_count = subscription.close();
    if untaken_count > 0 && !args.quiet {
        output::note(format_args!("{untaken_count} of the messages that were sent were not taken"));
    }
    failure.map_or(Ok(()), Err).context(place)?;
    ensure!(
        recorder.unreadable == 0,
        "{} of {} messages were taken as plain bytes; --raw asks for that",
        recorder.unreadable,
        recorder.count
    );
    Ok(recorder.printed?)
}

fn next(subscription: &mut Subscription, timeout: Option<Duration>) -> Result<Message, RecvError> {
    let mut slices = timeout.map_or(Deadline::Never, Deadline::Stalled).slices();
    loop {
        match subscription.recv(slices.next_slice()) {
            Err(RecvError::TimedOut) => {}
            outcome => return outcome,
        }
        let arriving = subscription.arriving();
        let received = arriving.iter().map(|message| message.received).sum();
        output::progress()
            .report(received, arriving.iter().filter_map(|message| message.len).sum());
        if !slices.goes_on(received as u64) {
            return Err(RecvError::TimedOut);
        }
    }
}

struct Recorder<'a> {
    args: &'a Args,
    folder: Option<Folder>,
    count: u64,
    unreadable: u64,
    /// Output that fails ends the stream, but what has been acknowledged is still saved.
    printed: io::Result<()>,
}

impl Recorder<'_> {
    fn wants_more(&self) -> bool {
        self.args.count.is_none_or(|wanted| self.count < wanted)
    }

    fn take(&mut self, message: &Message, subscription: &mut Subscription) -> Result<()> {
        let (number, from) = (self.count, &message.source().address);
        let limits = FrameLimits { max_rank: self.args.max_rank, max_arrays: self.args.max_arrays };
        let decoded =
            (!self.args.raw).then(|| Decoded::new(message, limits, self.folder.is_some()));
        let decoded = decoded.transpose().unwrap_or_else(|cause| {
            output::note(format_args!(
                "message {number} from {from} is taken as plain bytes: {cause}"
            ));
            self.unreadable += 1;
            None
        });
        let file = self.folder.as_mut().map(|folder| match &decoded {
            Some(Decoded { arrays, meta, kind: Some(kind) }) => {
                folder.save_message(*kind, arrays, meta)
            }
            _ => folder.save_bytes(message),
        });
        let file = file.transpose()?.map(|path| path.display().to_string());
        subscription.acknowledge(1);
        if self.args.quiet {
            output::clear_progress();
        } else if self.printed.is_ok() {
            self.printed = self.print(message, decoded, file.as_deref());
        }
        self.count += 1;
        Ok(())
    }

    fn print(
        &self,
        message: &Message,
        decoded: Option<Decoded<'_>>,
        file: Option<&str>,
    ) -> io::Result<()> {
        let (number, from, skipped) = (self.count, &message.source().address, message.skipped());
        if self.args.format.json {
            let arrays = decoded.as_ref().map(|it| output::describe_as_json(&it.arrays));
            let meta = decoded.filter(|it| !it.meta.is_empty()).map(|it| {
                serde_json::from_slice::<Value>(it.meta)
                    .unwrap_or_else(|_| String::from_utf8_lossy(it.meta).into())
            });
            return output::line(json!({
                "number": number, "from": from.to_string(), "skipped": skipped,
                "bytes": message.len(), "arrays": arrays, "meta": meta, "file": file,
            }));
        }
        let what = match decoded {
            Some(decoded) => output::describe(&decoded.arrays),
            None => output::size(message.len()).to_string(),
        };
        let (gap, saved) = (output::after_skipping(skipped), output::saved_as(file));
        output::line(format_args!("{number}: {what} from {from}{gap}{saved}"))
    }
}

struct Decoded<'a> {
    arrays: Vec<Array<'a>>,
    meta: &'a [u8],
    /// The format to save it in, if it is to be saved.
    kind: Option<Kind>,
}

impl<'a> Decoded<'a> {
    fn new(bytes: &'a [u8], limits: FrameLimits, is_saved: bool) -> Result<Self> {
        let frame = Frame::decode_with(bytes, limits)?;
        let arrays = Vec::from_iter(frame.arrays());
        let kind = is_saved.then(|| Kind::best_for_message(&arrays, frame.meta())).transpose()?;
        Ok(Self { arrays, meta: frame.meta(), kind })
    }
}
