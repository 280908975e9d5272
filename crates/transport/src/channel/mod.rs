//! The names of the places where publishers and subscribers meet.

mod aeron;
mod host_port;
mod interface;

use std::fmt;
use std::str::FromStr;

pub use aeron::AeronUri;
pub(crate) use host_port::has_listener;
pub use host_port::{HostPort, Resolver};
pub use interface::Interface;

use crate::{OpenError, SessionId, StreamId, ipc};

/// With the user's id and the stream's, it has to fit in the name of a Unix socket.
const MAX_IPC_NAME_LEN: usize = 64;

/// Where a stream flows.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Channel {
    /// `udp://HOST:PORT`: the subscriber listens, and any number of publishers send to it.
    /// A multicast address is a group.
    Udp(HostPort),
    /// `fanout://HOST:PORT`: the publisher listens, and subscribers come and go.
    Fanout(HostPort),
    /// `ipc://NAME`: shared memory, between the processes of one user on this host.
    Ipc(IpcName),
    /// `aeron:udp?...`: Aeron's spelling of the UDP channels, with its parameters.
    Aeron(Box<AeronUri>),
}

/// The name of a shared-memory channel: 1 to 64 bytes, with no control characters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IpcName(pub(crate) String);

impl IpcName {
    /// Whether a subscriber of `stream` is here now. It is sure to find one only if the stream
    /// never has several, as that of a server's requests.
    pub fn has_sole_subscriber(&self, stream: impl Into<StreamId>) -> bool {
        ipc::has_first_subscriber(&self.0, stream.into())
    }
}

/// A UDP channel, however it was spelled.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct UdpPlan {
    /// Where subscribers listen.
    pub endpoint: Option<HostPort>,
    /// Where the publisher listens.
    pub control: Option<HostPort>,
    pub mode: Mode,
    /// The only stream that may be opened.
    pub stream: Option<StreamId>,
    /// The only publisher that a subscription takes.
    pub session: Option<SessionId>,
    /// Whether a publication is to start after position 0.
    pub has_start_position: bool,
}

/// How a publisher comes by its destinations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Mode {
    #[default]
    Endpoint,
    Dynamic,
    Manual,
}

impl FromStr for Channel {
    type Err = OpenError;

    fn from_str(text: &str) -> Result<Self, OpenError> {
        let refuse = |reason: String| OpenError::Channel { text: text.to_owned(), reason };
        let is_name = |name: &str| {
            (1..=MAX_IPC_NAME_LEN).contains(&name.len()) && !name.contains(char::is_control)
        };
        match text.split_once("://") {
            _ if text.starts_with("aeron") => {
                AeronUri::parse(text).map(|uri| Self::Aeron(uri.into())).map_err(refuse)
            }
            Some(("udp", place)) => place.parse().map(Self::Udp),
            Some(("fanout", place)) => place.parse().map(Self::Fanout),
            Some(("ipc", name)) if is_name(name) => Ok(Self::Ipc(IpcName(name.to_owned()))),
            Some(("ipc", _)) => Err(refuse(format!(
                "the name must be 1 to {MAX_IPC_NAME_LEN} bytes, with no control characters"
            ))),
            _ => Err(refuse(
                "it must be udp://HOST:PORT, fanout://HOST:PORT, ipc://NAME or aeron:udp?..."
                    .to_owned(),
            )),
        }
    }
}

impl fmt::Display for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Udp(place) => write!(f, "udp://{place}"),
            Self::Fanout(place) => write!(f, "fanout://{place}"),
            Self::Ipc(IpcName(name)) => write!(f, "ipc://{name}"),
            Self::Aeron(uri) => uri.fmt(f),
        }
    }
}
