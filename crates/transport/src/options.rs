//! Settings for publications and subscriptions.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ndwire_protocol::wire::{MAX_MTU, is_valid_mtu};
use ndwire_protocol::{FlowControl, SessionId, Terms, seal};

use crate::{Interface, Key, OpenError, Resolver, sys};

const MIN_MTU: usize = 128;
const MIN_BUFFER_LEN: usize = 4 << 10;
/// Below this, a few lost heartbeats would look like a dead peer.
pub(crate) const MIN_PEER_TIMEOUT: Duration = Duration::from_millis(500);

/// What a blocking call does while it waits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Waiting {
    /// Spins for up to 200 us, then sleeps.
    #[default]
    SpinThenSleep,
    /// Spins throughout: the lowest latency, for a whole core.
    Spin,
}

/// How often a waiting thread asks its [`Interrupt`].
pub const INTERRUPT_INTERVAL: Duration = Duration::from_millis(25);

/// Asks whether a blocking call should give up, as after Ctrl-C. It is asked on the calling
/// thread, once in each [`INTERRUPT_INTERVAL`] of waiting.
#[derive(Clone)]
pub struct Interrupt(Arc<dyn Fn() -> bool + Send + Sync>);

impl Interrupt {
    /// Wraps `is_set`.
    pub fn new(is_set: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self(Arc::new(is_set))
    }

    /// Calls it. If that forks, as a signal handler may, the child's wait ends too.
    pub fn is_set(&self) -> bool {
        let origin = crate::Origin::here();
        (self.0)() || origin.is_inherited()
    }
}

impl fmt::Debug for Interrupt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Interrupt")
    }
}

/// Settings. The defaults are lossless and suit most uses.
///
/// ```
/// use ndwire_transport::{Options, Waiting};
/// let options = Options { waiting: Waiting::Spin, mtu: 8192, ..Options::default() };
/// ```
#[derive(Clone, Debug)]
pub struct Options {
    /// Lets in only peers that have this key, seals every datagram, and allows any unicast address.
    pub key: Option<Key>,
    /// Allows addresses beyond loopback without a key, where anyone on the network can read and
    /// forge messages, and lets other users of this host in. With a key it changes nothing.
    pub plaintext: bool,
    /// A subscription gets only each publisher's newest message, and holds up nobody.
    pub latest: bool,
    /// Which subscribers a publication over UDP waits for. All of them.
    pub flow_control: FlowControl,
    /// A publication counts as connected only with this many subscribers that it waits for.
    pub min_group_size: usize,
    /// Tells a publisher with tagged flow control to wait for this subscription.
    pub group_tag: Option<i64>,
    /// A subscription over UDP has lost datagrams repaired. On; if off, their messages are skipped.
    pub reliable: bool,
    /// A full subscription over UDP holds its publishers back. On; if off, it skips messages.
    pub tether: bool,
    /// A subscription acknowledges a message when it arrives. On; if off, a publisher's flush waits
    /// for [`Subscription::acknowledge`](crate::Subscription::acknowledge). It is always on with
    /// `latest` or without `tether`, which never hold a publisher back.
    pub auto_acknowledge: bool,
    /// Maps a subscription's shared memory copy-on-write, so that foreign code which writes to a
    /// message changes a private copy of the page and does not crash. Off; on in Python.
    pub copy_on_write: bool,
    /// What blocking calls do while they wait.
    pub waiting: Waiting,
    /// Ends blocking calls early.
    pub interrupt: Option<Interrupt>,
    /// How long a peer may be silent before it counts as lost. 10 s.
    pub peer_timeout: Duration,
    /// How long a dropped publication waits, with nothing moving, for acknowledgements. 5 s.
    pub linger: Duration,
    /// The longest datagram, a multiple of 32. A key takes 32 bytes of it. 1408 fits Ethernet.
    pub mtu: usize,
    /// The size of a publication's log, a power of two. An offer takes up to half of it.
    /// 4 MiB, and over UDP at least a quarter of a term.
    pub log_len: usize,
    /// The term length on the wire, a power of two. It matters to stock Aeron only. 16 MiB.
    pub term_len: usize,
    /// The most bytes that a subscription lets one publisher have in flight. 2 MiB.
    pub window_len: usize,
    /// The receive buffer to ask of the kernel. 4 MiB.
    pub receive_buffer_len: usize,
    /// The send buffer to ask of the kernel. 4 MiB.
    pub send_buffer_len: usize,
    /// The interface to send from, and to join a multicast group on. That of the route.
    pub interface: Option<Interface>,
    /// How many routers multicast may cross, plus one. The system's setting, which is 1.
    pub ttl: Option<u8>,
    /// The type-of-service byte of IPv4, and the traffic class of IPv6. The system's, which is 0.
    pub tos: Option<u8>,
    /// Looks up host names. The system does.
    pub resolver: Option<Resolver>,
    /// A publication's session id. Random.
    pub session_id: Option<SessionId>,
    /// The id of a publication's first term on the wire. Random.
    pub initial_term_id: Option<i32>,
    /// Uses `UDP_SEGMENT` and `UDP_GRO` where the kernel has them. On.
    pub offload: bool,
    /// The longest message that a subscription takes. The process's memory limit: the least of the
    /// host's memory, its cgroup's limit and `RLIMIT_AS`.
    pub max_message_len: usize,
    /// `recv` fails while the user keeps more bytes of messages than this. Half the process's
    /// memory limit.
    pub max_held_len: usize,
    /// The most publishers of a subscription over UDP, and subscribers of a publication. 4096.
    pub max_peers: usize,
}

impl Default for Options {
    fn default() -> Self {
        let memory = sys::read_memory_limit();
        Self {
            key: None,
            plaintext: false,
            latest: false,
            flow_control: FlowControl::Min,
            min_group_size: 0,
            group_tag: None,
            reliable: true,
            tether: true,
            auto_acknowledge: true,
            copy_on_write: false,
            waiting: Waiting::default(),
            interrupt: None,
            peer_timeout: Duration::from_secs(10),
            linger: Duration::from_secs(5),
            mtu: 1408,
            log_len: 4 << 20,
            term_len: 16 << 20,
            window_len: 2 << 20,
            receive_buffer_len: 4 << 20,
            send_buffer_len: 4 << 20,
            interface: None,
            ttl: None,
            tos: None,
            resolver: None,
            session_id: None,
            initial_term_id: None,
            offload: true,
            max_message_len: memory,
            max_held_len: memory / 2,
            max_peers: 4096,
        }
    }
}

impl Options {
    /// Refuses settings that are out of range, as opening a stream would.
    pub fn check(&self) -> Result<(), OpenError> {
        let refuse = |name, value: &dyn fmt::Debug, rule: String| {
            Err(OpenError::Option { name, value: format!("{value:?}"), rule })
        };
        let (shortest, longest) = (Terms::MIN_LEN, Terms::MAX_LEN);
        let spans = [("log_len", self.log_len), ("term_len", self.term_len)];
        for (name, len) in spans {
            if !len.is_power_of_two() || !(shortest..=longest).contains(&len) {
                return refuse(name, &len, format!("a power of two from {shortest} to {longest}"));
            }
        }
        let buffers = [
            ("receive_buffer_len", self.receive_buffer_len),
            ("send_buffer_len", self.send_buffer_len),
            ("window_len", self.window_len),
        ];
        for (name, len) in buffers {
            if !(MIN_BUFFER_LEN..=longest).contains(&len) {
                return refuse(name, &len, format!("from {MIN_BUFFER_LEN} to {longest}"));
            }
        }
        let min_mtu = MIN_MTU + self.overhead();
        let max_mtu = MAX_MTU.min(self.log_len.min(self.term_len) / 4);
        if !is_valid_mtu(self.mtu) || !(min_mtu..=max_mtu).contains(&self.mtu) {
            return refuse(
                "mtu",
                &self.mtu,
                format!("a multiple of 32 from {min_mtu} to {max_mtu}"),
            );
        }
        if self.peer_timeout < MIN_PEER_TIMEOUT {
            return refuse(
                "peer_timeout",
                &self.peer_timeout,
                format!("at least {MIN_PEER_TIMEOUT:?}"),
            );
        }
        Ok(())
    }

    pub(crate) fn acknowledges_manually(&self) -> bool {
        !self.auto_acknowledge && !self.latest && self.tether
    }

    /// What is added to each datagram.
    pub(crate) fn overhead(&self) -> usize {
        if self.key.is_some() { seal::OVERHEAD } else { 0 }
    }

    pub(crate) fn reaches_beyond_loopback(&self) -> bool {
        self.plaintext || self.key.is_some()
    }

    /// Checks an address that is to be sent to.
    pub(crate) fn check_peer(&self, address: SocketAddr) -> Result<(), OpenError> {
        self.check_exposure(address)?;
        if address.port() == 0 {
            return Err(OpenError::Address {
                text: address.to_string(),
                reason: "nothing can be sent to port 0",
            });
        }
        Ok(())
    }

    /// Refuses an address that these settings do not allow, as opening a stream there would.
    pub fn check_exposure(&self, address: SocketAddr) -> Result<(), OpenError> {
        if self.key.is_some() && address.ip().to_canonical().is_multicast() {
            return Err(OpenError::KeyedMulticast(address));
        }
        if self.reaches_beyond_loopback() || address.ip().to_canonical().is_loopback() {
            return Ok(());
        }
        Err(OpenError::NeedsPlaintext(address))
    }
}
