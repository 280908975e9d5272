//! Looks a peer's name up again while nobody answers there. A lookup can block for seconds, so it
//! has a thread of its own.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{io, thread};

use super::engine::Engine;
use super::port::{Port, map_address};
use crate::channel::has_listener;
use crate::sys::Thread;
use crate::{HostPort, OpenError, Options};

const INTERVAL: Duration = Duration::from_millis(500);
/// Each of a name's addresses gets this many intervals to answer, or to tell that the keys differ.
const INTERVALS_PER_ADDRESS: u32 = 4;

/// A stream whose peer is known by name.
pub(super) trait Named: Send + 'static {
    /// Whether it has no peer. `None` once the stream is gone.
    fn is_alone(&self, engine: &mut Engine) -> Option<bool>;

    fn point(&self, engine: &mut Engine, from: Option<SocketAddr>, to: SocketAddr);
}

pub(super) fn follow(
    stream: impl Named,
    port: &Arc<Port>,
    place: &HostPort,
    current: Option<SocketAddr>,
    options: &Options,
) -> io::Result<()> {
    let (driver, local) = (Arc::downgrade(&port.driver), port.address());
    let (place, options, mut has_warned) = (place.clone(), options.clone(), false);
    let (mut current, mut silent_intervals) = (current.map(|it| map_address(local, it)), 0);
    let mut look_up = move || {
        if !Weak::upgrade(&driver)?.inspect(|engine| stream.is_alone(engine))? {
            silent_intervals = 0;
            return Some(());
        }
        let is_overdue = silent_intervals >= INTERVALS_PER_ADDRESS;
        silent_intervals = if is_overdue { 1 } else { silent_intervals + 1 };
        let found = resolve_usable_addresses(&place, local, &options)
            .map(|addresses| select_address(&addresses, current, is_overdue));
        if let Err(cause) = &found
            && !std::mem::replace(&mut has_warned, true)
        {
            tracing::warn!("{cause}; trying again");
        }
        Weak::upgrade(&driver)?.change(|engine| match found {
            // A peer may have answered during the lookup.
            Ok(address) if current != Some(address) && stream.is_alone(engine) == Some(true) => {
                engine.wire.add_named_peer(address);
                if engine.wire.connected_to.is_some() {
                    engine.wire.connect(address);
                }
                stream.point(engine, current.replace(address), address);
                silent_intervals = 1;
            }
            Ok(_) => {}
            Err(cause) => engine.wire.error = Some(io::Error::other(cause)),
        });
        Some(())
    };
    let keep_looking = move || {
        while look_up().is_some() {
            thread::sleep(INTERVAL)
        }
    };
    Thread::spawn(c"ndwire-names", keep_looking).map(drop)
}

/// On loopback, the one of `addresses` that has a listener. Elsewhere they take turns.
fn select_address(
    addresses: &[SocketAddr],
    current: Option<SocketAddr>,
    is_overdue: bool,
) -> SocketAddr {
    let index = addresses.iter().position(|&address| Some(address) == current);
    if addresses.iter().all(|address| address.ip().to_canonical().is_loopback()) {
        let listening = addresses.iter().position(|&address| has_listener(address));
        return addresses[listening.or(index).unwrap_or(0)];
    }
    addresses[index.map_or(0, |index| (index + usize::from(is_overdue)) % addresses.len())]
}

/// The addresses of `place` that a socket on `local` can send to. There is at least one.
fn resolve_usable_addresses(
    place: &HostPort,
    local: SocketAddr,
    options: &Options,
) -> Result<Vec<SocketAddr>, String> {
    let describe = |error: OpenError| match std::error::Error::source(&error) {
        Some(source) => format!("{error}: {source}"),
        None => error.to_string(),
    };
    let mut addresses = place.resolve_all(options).map_err(describe)?;
    addresses.retain(|&address| map_address(local, address).is_ipv6() == local.is_ipv6());
    let first = *addresses.first().ok_or_else(|| {
        format!("{place} has no {} address", if local.is_ipv6() { "IPv6" } else { "IPv4" })
    })?;
    addresses.retain(|&address| options.check_peer(address).is_ok());
    if addresses.is_empty() {
        options.check_peer(first).map_err(describe)?;
    }
    // A resolver that rotates its answers must not change the order of the turns.
    addresses.sort_unstable();
    Ok(addresses.into_iter().map(|address| map_address(local, address)).collect())
}
