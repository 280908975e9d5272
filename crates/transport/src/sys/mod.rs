//! Everything that is particular to Linux.

#[cfg(not(target_os = "linux"))]
compile_error!("ndwire-transport runs on Linux only");

mod ancillary;
#[cfg(not(all(test, ndwire_loom)))]
pub(crate) mod barrier;
mod batch;
mod cache;
mod copied_pages;
mod descriptors;
mod entropy;
mod fork;
mod identity;
mod limits;
mod local;
mod mapping;
mod memory;
mod socket;
mod socket_table;
mod thread;
mod uncached;
mod wake;

pub(crate) use batch::{ReceiveSlots, Received};
pub(crate) use cache::{lines_ahead, prefetch, prefetch_to_write};
pub(crate) use copied_pages::WriteDetector;
pub(crate) use descriptors::ReserveDescriptor;
use descriptors::WeakCache;
pub(crate) use entropy::random_secret;
pub(crate) use fork::{Epoch, Homebound, PerProcess};
pub use fork::{Origin, Uninherited};
pub(crate) use identity::is_ambiguous_uid;
pub(crate) use limits::clamp_cache_len;
pub use limits::{read_available_address_space, read_available_memory, read_memory_limit};
pub(crate) use local::{
    LocalListener, LocalSocket, PeerError, Readiness, has_hung_up, wait_for_any,
};
pub(crate) use mapping::{Access, Mapping};
pub(crate) use memory::{SharedFile, map_lazily, map_touched};
pub(crate) use socket::{Group, Route, Scout, Socket, network_id};
pub(crate) use socket_table::{IpProtocol, SocketTable};
pub(crate) use thread::Thread;
pub use uncached::write_uncached;
pub(crate) use wake::{Alarm, Bell};
