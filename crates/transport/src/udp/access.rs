//! Keeps other users of the host away from a loopback socket that has no key.
//!
//! A datagram carries no credentials, so this looks up the owner of the socket at a peer's address.
//! Control frames renew that lookup, because a port can close and go to another user. Data only
//! uses the last result. A source address can be forged on loopback too, so receivers also challenge
//! a new publisher, and a stream's random ids are sent to trusted sockets only.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ndwire_protocol::Time;
use ndwire_protocol::wire::{Control, Packet};

use crate::OpenError;
use crate::sync::lock;
use crate::sys::{IpProtocol, PerProcess, Socket, SocketTable, is_ambiguous_uid, network_id};

const ROOT: u32 = 0;
/// How long a lookup holds for control frames.
const LOOKUP_LIFETIME: Duration = Duration::from_millis(100);
/// Control frames renew a lookup sooner than this, unless the process was stopped.
const DATA_LOOKUP_LIFETIME: Duration = Duration::from_millis(500);
const ENTRY_LIFETIME: Duration = Duration::from_secs(60);
const MAX_ENTRIES: usize = 1 << 16;

/// The table that the sockets of each network namespace share.
static TABLES: PerProcess<Mutex<BTreeMap<u64, Weak<SocketTable>>>> = PerProcess::new();

/// What becomes of a datagram.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Granted,
    /// The peer's address has no socket.
    Closed,
    OtherUser,
}

#[derive(Clone, Copy)]
struct Entry {
    access: Access,
    /// Whether the last socket that was found there was trusted.
    was_granted: bool,
    checked_at: Time,
}

pub(super) struct AccessControl {
    table: Arc<SocketTable>,
    uid: u32,
    local: SocketAddr,
    entries: HashMap<SocketAddr, Entry>,
    /// The last peer that was granted access, and when it was looked up. It saves the map access.
    last_granted: Option<(SocketAddr, Time)>,
    /// The addresses that the program has named as its peers.
    named_peers: HashSet<SocketAddr>,
}

impl AccessControl {
    /// For a socket that is bound and not yet connected.
    pub fn new(socket: &Socket) -> Result<Box<Self>, OpenError> {
        let (uid, local) = (socket.get_owner()?, socket.local_address()?);
        if is_ambiguous_uid(uid) {
            return Err(OpenError::UnknownSocketOwners(
                "this user namespace reports its own user and all unmapped ones as the overflow uid",
            ));
        }
        let own = to_loopback(local, local.is_ipv6());
        let table = open_table(|table| table.find_owner(own, own) == Some(uid));
        let table = table.ok_or(OpenError::UnknownSocketOwners(
            "neither sock_diag nor /proc/net lists the owners of UDP sockets of this address family",
        ))?;
        let (entries, named_peers) = Default::default();
        Ok(Box::new(Self { table, uid, local, entries, last_granted: None, named_peers }))
    }

    /// Every user lets root in, which would be of no use if root refused to connect to them.
    pub fn add_named_peer(&mut self, peer: SocketAddr) {
        if self.uid == ROOT {
            self.named_peers.insert(peer);
            self.entries.remove(&peer);
        }
    }

    #[inline]
    pub fn check_incoming(&mut self, packet: &Packet<'_>, from: SocketAddr, now: Time) -> Access {
        let (entry, may_be_last) = match packet {
            Packet::Data(_) if self.is_last_granted(from, now) => return Access::Granted,
            Packet::Data(_) => (self.get_entry(from, DATA_LOOKUP_LIFETIME, now), true),
            Packet::Control(frame) => {
                let is_goodbye = matches!(frame, Control::Status(status) if status.is_goodbye);
                let may_be_last =
                    is_goodbye || matches!(frame, Control::Heartbeat(_) | Control::Reject(_));
                (self.get_entry(from, get_lookup_lifetime(frame), now), may_be_last)
            }
        };
        // A peer's last datagrams may be read after it has closed its socket.
        match entry.access {
            Access::Closed if entry.was_granted && may_be_last => Access::Granted,
            access => access,
        }
    }

    #[inline]
    pub fn check_outgoing_data(&mut self, to: SocketAddr, now: Time) -> Access {
        match self.is_last_granted(to, now) {
            true => Access::Granted,
            false => self.get_entry(to, DATA_LOOKUP_LIFETIME, now).access,
        }
    }

    /// A frame that opens a stream also goes to a closed port, so that the network's error tells why.
    pub fn check_outgoing_control(
        &mut self,
        frame: &Control<'_>,
        to: SocketAddr,
        now: Time,
    ) -> Access {
        match self.get_entry(to, get_lookup_lifetime(frame), now).access {
            Access::Closed if opens_stream(frame) => Access::Granted,
            access => access,
        }
    }

    #[inline]
    fn is_last_granted(&self, peer: SocketAddr, now: Time) -> bool {
        self.last_granted.is_some_and(|(last, at)| last == peer && now - at < DATA_LOOKUP_LIFETIME)
    }

    /// Looks the owner up again if the entry is as old as `lifetime`.
    fn get_entry(&mut self, peer: SocketAddr, lifetime: Duration, now: Time) -> Entry {
        let known = self.entries.get(&peer).copied();
        let entry = known.filter(|entry| now - entry.checked_at < lifetime).unwrap_or_else(|| {
            let access = self.look_up_access(peer);
            let was_granted = match access {
                Access::Closed => known.is_some_and(|entry| entry.was_granted),
                _ => access == Access::Granted,
            };
            let entry = Entry { access, was_granted, checked_at: now };
            self.insert_entry(peer, entry);
            entry
        });
        self.last_granted = (entry.access == Access::Granted).then_some((peer, entry.checked_at));
        entry
    }

    #[cold]
    fn look_up_access(&self, peer: SocketAddr) -> Access {
        let ip = peer.ip().to_canonical();
        if !ip.is_loopback() {
            return Access::OtherUser;
        }
        match self.table.find_owner(peer, to_loopback(self.local, ip.is_ipv6())) {
            None => Access::Closed,
            Some(uid) if uid == self.uid || uid == ROOT => Access::Granted,
            Some(uid) if self.named_peers.contains(&peer) && !is_ambiguous_uid(uid) => {
                Access::Granted
            }
            Some(_) => Access::OtherUser,
        }
    }

    fn insert_entry(&mut self, peer: SocketAddr, entry: Entry) {
        if self.entries.len() >= MAX_ENTRIES {
            self.entries.clear();
        } else if self.entries.len() == self.entries.capacity() {
            self.entries.retain(|_, known| entry.checked_at - known.checked_at < ENTRY_LIFETIME);
            // The next sweep then comes only after as many insertions again.
            self.entries.reserve(self.entries.len());
        }
        self.entries.insert(peer, entry);
    }
}

/// Whether the client of a TCP connection on loopback, accepted at `local` from `peer`, belongs to
/// this process's user or to root. It fails if the system does not tell.
pub fn is_tcp_peer_trusted(local: SocketAddr, peer: SocketAddr) -> io::Result<bool> {
    let mut tables = SocketTable::open_each(IpProtocol::Tcp);
    let owner = tables.find_map(|table| table.find_owner(peer, local)).ok_or_else(|| {
        let text = format!("neither sock_diag nor /proc/net lists an open TCP socket at {peer}");
        io::Error::new(io::ErrorKind::NotFound, text)
    })?;
    Ok([ROOT, rustix::process::geteuid().as_raw()].contains(&owner) && !is_ambiguous_uid(owner))
}

fn opens_stream(frame: &Control<'_>) -> bool {
    matches!(frame, Control::Setup(_)) || matches!(frame, Control::Status(it) if it.wants_setup)
}

/// A new stream may come from a new socket at a known address.
fn get_lookup_lifetime(frame: &Control<'_>) -> Duration {
    if opens_stream(frame) { Duration::ZERO } else { LOOKUP_LIFETIME }
}

/// The address that a socket bound to `local` has on loopback.
fn to_loopback(local: SocketAddr, is_ipv6: bool) -> SocketAddr {
    let ip = match local.ip() {
        ip if !ip.is_unspecified() => ip,
        _ if is_ipv6 => Ipv6Addr::LOCALHOST.into(),
        _ => IpAddr::from(Ipv4Addr::LOCALHOST),
    };
    SocketAddr::new(ip, local.port())
}

/// The shared table of this thread's network namespace if it `works`, or else a new one that does.
fn open_table(works: impl Fn(&SocketTable) -> bool) -> Option<Arc<SocketTable>> {
    let (mut tables, network) = (lock(TABLES.get()), network_id());
    tables.retain(|_, table| table.strong_count() > 0);
    tables.get(&network).and_then(Weak::upgrade).filter(|table| works(table)).or_else(|| {
        let table = Arc::new(SocketTable::open_each(IpProtocol::Udp).find(&works)?);
        tables.insert(network, Arc::downgrade(&table));
        Some(table)
    })
}
