//! The flags that say where the other end is, and how to reach it.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use ndwire_params::{Client, ClientOptions, Model, WorkerId};
use ndwire_transport::{Channel, DEFAULT_TIMEOUT, Interrupt, Key, Options};

use super::parse;
use crate::{output, signals, silence};

#[derive(clap::Args, Clone, Default)]
pub struct Security {
    /// Encrypt with the key that keygen wrote here, and let in only those who have it
    #[arg(long, value_name = "FILE", env = Key::FILE_VARIABLE, hide_env_values = true, value_parser = KeyFileParser)]
    key_file: Option<(PathBuf, Key)>,
    /// Allow addresses beyond loopback, and other users of this host, without a key. Anyone there can read and forge messages
    #[arg(long)]
    plaintext: bool,
}

impl Security {
    pub fn apply(&self, options: Options) -> Options {
        let key = self.key_file.as_ref().map(|(_, key)| key.clone());
        Options { key, plaintext: self.plaintext, ..options }
    }

    pub fn key_file(&self) -> Option<&PathBuf> {
        self.key_file.as_ref().map(|(path, _)| path)
    }

    /// Gives the same to another process of this program.
    pub fn pass_on(&self, command: &mut std::process::Command) {
        command.envs(self.key_file().map(|path| (Key::FILE_VARIABLE, path)));
        command.args(self.plaintext.then_some("--plaintext"));
    }
}

/// A plain function would have clap quote a bad value, which may be the key itself.
#[derive(Clone)]
struct KeyFileParser;

impl clap::builder::TypedValueParser for KeyFileParser {
    type Value = (PathBuf, Key);

    fn parse_ref(
        &self,
        _: &clap::Command,
        _: Option<&clap::Arg>,
        path: &OsStr,
    ) -> Result<Self::Value, clap::Error> {
        Key::read(path).map(|key| (path.into(), key)).map_err(|error| {
            let text =
                format!("{:#} (--key-file or {})\n", anyhow::anyhow!(error), Key::FILE_VARIABLE);
            clap::Error::raw(clap::error::ErrorKind::ValueValidation, text)
        })
    }
}

#[derive(clap::Args, Clone, Default)]
pub struct Network {
    #[command(flatten)]
    pub security: Security,
    /// Give up when nothing has moved for this long, such as 5 or 250ms [default: 30; none while sub and follow wait for the next message]
    #[arg(long, value_name = "SECONDS", value_parser = parse::duration)]
    pub timeout: Option<Duration>,
}

impl Network {
    pub fn patience(&self) -> Duration {
        self.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }

    pub fn options(&self) -> Options {
        let interrupt = Some(Interrupt::new(signals::is_interrupted));
        self.security.apply(Options { interrupt, ..Options::default() })
    }

    pub fn client_options(&self, worker: Option<u64>) -> ClientOptions {
        ClientOptions {
            worker: worker.map(WorkerId),
            timeout: self.patience(),
            progress: Some(output::progress()),
            transport: self.options(),
        }
    }
}

/// For an end that sends more than acknowledgements.
#[derive(clap::Args)]
pub struct Mtu {
    /// The longest datagram to send. A path with tunnels may need less
    #[arg(long = "mtu", value_name = "BYTES", default_value_t = Options::default().mtu, value_parser = parse::size)]
    len: usize,
}

impl Mtu {
    pub fn apply(&self, options: Options) -> Options {
        Options { mtu: self.len, ..options }
    }

    /// The same, for another process of this program.
    pub fn flag(&self) -> String {
        format!("--mtu={}", self.len)
    }
}

/// A stream of a channel.
#[derive(clap::Args)]
pub struct Stream {
    /// `udp://HOST:PORT`, `fanout://HOST:PORT`, `ipc://NAME` or `aeron:udp?...`
    pub channel: Channel,
    /// The stream within the channel
    #[arg(long = "stream", default_value_t = 1, value_name = "N")]
    pub id: i32,
}

/// A model, and the way to it.
#[derive(clap::Args)]
pub struct Target {
    /// The nodes, as HOST:PORT with commas between them. udp://HOST:PORT avoids shared memory
    pub servers: String,
    /// The model's name
    pub model: String,
    #[command(flatten)]
    mtu: Mtu,
    #[command(flatten)]
    pub network: Network,
}

impl Target {
    pub fn open(&self, worker: Option<u64>) -> Result<Model> {
        Ok(self.client(worker)?.open(&self.model)?)
    }

    /// Also has the user told why, if the nodes keep it waiting.
    pub fn client(&self, worker: Option<u64>) -> Result<Client> {
        silence::watch_nodes(&self.servers, Some(&self.model), &self.network);
        let mut options = self.network.client_options(worker);
        options.transport = self.mtu.apply(options.transport);
        Ok(Client::connect(&self.servers, &options)?)
    }
}

/// What an end that listens takes from others.
#[derive(clap::Args)]
pub struct Limits {
    /// The longest message to take, such as 1GiB [default: the host's memory]
    #[arg(long, value_name = "BYTES", value_parser = parse::size)]
    max_message: Option<usize>,
    /// The most senders over UDP at one time [default: 4096]
    #[arg(long, value_name = "N")]
    max_peers: Option<usize>,
}

impl Limits {
    pub fn apply(&self, options: Options) -> Options {
        Options {
            max_message_len: self.max_message.unwrap_or(options.max_message_len),
            max_peers: self.max_peers.unwrap_or(options.max_peers),
            ..options
        }
    }
}
