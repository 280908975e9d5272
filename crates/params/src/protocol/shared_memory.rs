//! Where a node is reached through shared memory, and when a process should do without.

use std::fs;
use std::io::ErrorKind;
use std::net::SocketAddr;

use ndwire_transport::{Channel, Options};
use rustix::process::{Resource, getrlimit};

/// In shared memory only short messages lie in the log, and few are under way at a time.
const SHARED_LOG_LEN: usize = 256 << 10;
const DESCRIPTOR_DIRECTORY: &str = "/proc/self/fd";
/// The most descriptors that are kept from shared-memory connections.
const MAX_RESERVED_DESCRIPTORS: u64 = 1024;

pub(crate) fn in_shared_memory(options: &Options) -> Options {
    Options { log_len: SHARED_LOG_LEN, mtu: Options::default().mtu, ..super::lossless(options) }
}

/// Where the node that listens on `address` is reached through shared memory.
pub(crate) fn shared_memory_of(address: SocketAddr) -> Channel {
    let (ip, port) = (address.ip().to_canonical(), address.port());
    // The same link-local address on another interface belongs to another host.
    let scope = match address {
        SocketAddr::V6(it) if it.ip().is_unicast_link_local() => format!("%{}", it.scope_id()),
        _ => String::new(),
    };
    format!("ipc://node {ip}{scope} {port}").parse().expect("an address is a short name")
}

/// Fails with the cause if this process is too close to its open-file limit for another
/// shared-memory connection. One over UDP takes fewer descriptors. One in `reserve_ratio` of the
/// limit must be free.
pub(crate) fn check_descriptors_for_shared_memory(reserve_ratio: u64) -> Result<(), String> {
    let Some(limit) = getrlimit(Resource::Nofile).current else { return Ok(()) };
    // Since Linux 6.2 the size of the directory is its number of entries.
    let open_count = match fs::metadata(DESCRIPTOR_DIRECTORY).map_or(0, |it| it.len()) {
        0 => match fs::read_dir(DESCRIPTOR_DIRECTORY) {
            Ok(entries) => entries.count() as u64,
            Err(error) if error.kind() == ErrorKind::NotFound => 0,
            Err(_) => limit,
        },
        count => count,
    };
    if open_count + (limit / reserve_ratio).min(MAX_RESERVED_DESCRIPTORS) > limit {
        return Err(format!("{open_count} of {limit} file descriptors (ulimit -n) are in use"));
    }
    Ok(())
}
