//! Takes new connections within the open-file limit.
//!
//! A client costs the node about 15 descriptors through shared memory, and one over UDP. A client
//! that is disconnected from shared memory repeats its request over UDP.

use std::error::Error as _;

use ndwire_transport::{Source, Subscription};

use super::replies::Replies;
use crate::protocol::check_descriptors_for_shared_memory;

/// A third of the open-file limit is kept for files, for HTTP and for clients over UDP.
const DESCRIPTOR_RESERVE_RATIO: u64 = 3;

/// Disconnects a shared-memory client if descriptors are short, and then returns false.
pub(super) fn admit_local(connection: &Source, local: &mut Subscription) -> bool {
    let checked = check_descriptors_for_shared_memory(DESCRIPTOR_RESERVE_RATIO);
    checked.inspect_err(|cause| local.disconnect_publisher(connection, cause)).is_ok()
}

/// Opens the stream of replies for a connection's first request. False if it cannot be served.
#[cold]
pub(super) fn open_replies(
    connection: Source,
    [udp, local]: &mut [Subscription; 2],
    replies: &mut Replies,
) -> bool {
    let opened = match connection.address.socket() {
        None if !admit_local(&connection, local) => return false,
        None => replies.open(connection, local),
        Some(_) => replies.open(connection, udp).or_else(|error| {
            if evict_local(local, replies) { replies.open(connection, udp) } else { Err(error) }
        }),
    };
    let Err(error) = opened else { return true };
    let cause = error.source().map_or(error.to_string(), |source| format!("{error}: {source}"));
    tracing::warn!("cannot answer {}: {cause}", connection.address);
    if connection.address.socket().is_none() {
        local.disconnect_publisher(&connection, &cause);
    }
    false
}

/// Moves one client from shared memory to UDP if descriptors are short. Returns whether it has.
fn evict_local(local: &mut Subscription, replies: &mut Replies) -> bool {
    let evicted = replies.connections().find(|it| it.address.socket().is_none()).copied();
    evicted.filter(|it| !admit_local(it, local)).inspect(|it| replies.close(it)).is_some()
}
