//! Which user owns a socket of this network namespace, from sock_diag or else from `/proc/net`.

use std::fs::File;
use std::io::{self, IoSlice, Read, Seek};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Mutex;

use socket2::{Domain, Type};

use super::Uninherited;
use crate::sync::lock;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const LOOPBACK_INDEX: u32 = 1;
/// An `nlmsghdr` and an `inet_diag_req_v2`.
const REQUEST_LEN: u32 = 72;
/// `/proc/net` resumes each read at a line index, so a scan skips a socket if an earlier one closes
/// between two reads. A socket counts as absent only after this many scans.
const PROC_SCAN_COUNT: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IpProtocol {
    Udp,
    Tcp,
}

/// The sockets of one protocol, in the network namespace of the thread that opened the table.
pub(crate) struct SocketTable {
    protocol: IpProtocol,
    backend: Mutex<Backend>,
}

enum Backend {
    /// The netlink socket, and the sequence number of its last request.
    Netlink(Uninherited<socket2::Socket>, u32),
    /// The IPv4 table, and the IPv6 table if there is one.
    Proc(Vec<Uninherited<File>>),
}

impl SocketTable {
    /// Opens each backend in turn, the faster first. One that opens may still list no sockets: the
    /// kernel's module for the protocol may be missing, and gVisor lists only some.
    pub fn open_each(protocol: IpProtocol) -> impl Iterator<Item = Self> {
        let backends =
            [open_netlink, open_proc].into_iter().filter_map(move |open| open(protocol).ok());
        backends.map(move |backend| Self { protocol, backend: Mutex::new(backend) })
    }

    /// The uid that owns the socket which receives what `remote` sends to `address` on loopback.
    /// `None` if there is no such socket, or the lookup fails.
    pub fn find_owner(&self, address: SocketAddr, remote: SocketAddr) -> Option<u32> {
        let [address, remote] = [address, remote].map(to_canonical);
        match &mut *lock(&self.backend) {
            Backend::Netlink(socket, sequence) => {
                *sequence = sequence.wrapping_add(1);
                query_netlink(socket, *sequence, self.protocol, address, remote)
            }
            Backend::Proc(files) => (0..PROC_SCAN_COUNT).find_map(|_| {
                let mut text = String::new();
                for mut file in files.iter().map(|file| &**file) {
                    file.rewind().and_then(|()| file.read_to_string(&mut text)).ok()?;
                }
                search_proc(&text, self.protocol, address, remote)
            }),
        }
    }
}

/// An IPv4-mapped address as IPv4.
fn to_canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

fn open_netlink(_: IpProtocol) -> io::Result<Backend> {
    let (domain, protocol) = (Domain::from(libc::AF_NETLINK), libc::NETLINK_SOCK_DIAG.into());
    // The kernel queues its reply before the request's `send` returns.
    let open = || socket2::Socket::new(domain, Type::DGRAM.nonblocking(), Some(protocol));
    Ok(Backend::Netlink(Uninherited::new(open)?, 0))
}

fn open_proc(protocol: IpProtocol) -> io::Result<Backend> {
    let name = if protocol == IpProtocol::Udp { "udp" } else { "tcp" };
    let open =
        |suffix| Uninherited::new(|| File::open(format!("/proc/thread-self/net/{name}{suffix}")));
    Ok(Backend::Proc([open("")?].into_iter().chain(open("6").ok()).collect()))
}

fn query_netlink(
    mut socket: &socket2::Socket,
    sequence: u32,
    protocol: IpProtocol,
    address: SocketAddr,
    remote: SocketAddr,
) -> Option<u32> {
    // For UDP the kernel takes the addresses of a datagram, and for TCP those of the socket.
    let (number, ends) = match protocol {
        IpProtocol::Udp => (libc::IPPROTO_UDP, [remote, address]),
        IpProtocol::Tcp => (libc::IPPROTO_TCP, [address, remote]),
    };
    let family = if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let octets = ends.map(|end| match end.ip() {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    });
    let (port_id, all_states, no_cookie) = ([0; 4], [0xFF; 4], [0xFF; 8]);
    let ports = ends.map(|end| end.port().to_be_bytes());
    let fields: [&[u8]; 11] = [
        &REQUEST_LEN.to_ne_bytes(),
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &sequence.to_ne_bytes(),
        &port_id,
        &[family as u8, number as u8, 0, 0],
        &all_states,
        ports.as_flattened(),
        octets.as_flattened(),
        &LOOPBACK_INDEX.to_ne_bytes(),
        &no_cookie,
    ];
    socket.send_vectored(&fields.map(IoSlice::new)).ok()?;

    // An `nlmsghdr`, and an `inet_diag_msg` up to its inode. The attributes after it are cut off.
    let mut reply = [0u32; 22];
    let reply_len = loop {
        let reply_len = socket.read(bytemuck::bytes_of_mut(&mut reply)).ok()?;
        if reply[2] == sequence {
            break reply_len;
        }
    };
    let [_, kind_and_flags, _, _, _, ports, .., uid, inode] = reply;
    let is_socket =
        reply_len == size_of_val(&reply) && kind_and_flags as u16 == SOCK_DIAG_BY_FAMILY;
    // TCP falls back to a listener, and reports a closed socket as root's with no inode.
    let is_listener = protocol == IpProtocol::Tcp && ports >> 16 == 0;
    (is_socket && !is_listener && inode != 0).then_some(uid)
}

/// Picks among the sockets as the kernel does: a connected one first, then one with that address.
fn search_proc(
    text: &str,
    protocol: IpProtocol,
    address: SocketAddr,
    remote: SocketAddr,
) -> Option<u32> {
    let rank = |line: &str| {
        let fields = Vec::from_iter(line.split_whitespace());
        let [_, local, peer, _, _, _, _, uid, _, inode, ..] = fields[..] else { return None };
        let (local, peer) = (parse_proc_address(local)?, parse_proc_address(peer)?);
        let is_wildcard = local.ip().is_unspecified() && (local.is_ipv6() || address.is_ipv4());
        let receives = (local == address || (is_wildcard && local.port() == address.port()))
            && (peer == remote || (peer.port() == 0 && protocol == IpProtocol::Udp));
        let score = (peer == remote, local == address, local.is_ipv4());
        (receives && inode != "0").then_some((score, uid.parse().ok()?))
    };
    text.lines().filter_map(rank).max().map(|(_, uid)| uid)
}

/// `ADDRESS:PORT` in hexadecimal, with the address as 32-bit words in host order.
fn parse_proc_address(text: &str) -> Option<SocketAddr> {
    let (digits, port) = text.split_once(':')?;
    let words = u128::from_str_radix(digits, 16).ok()?;
    let swap =
        |index: u32| u128::from(u32::from_be((words >> (32 * index)) as u32)) << (32 * index);
    let bits = (0..4).map(swap).sum::<u128>();
    let ip = match digits.len() {
        8 => Ipv4Addr::from_bits(bits as u32).into(),
        _ => Ipv6Addr::from_bits(bits).to_canonical(),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(all(test, not(ndwire_loom)))]
mod tests {
    use std::net::{TcpListener, TcpStream, UdpSocket};

    use super::*;

    fn find_owners(
        protocol: IpProtocol,
        address: SocketAddr,
        remote: SocketAddr,
    ) -> Vec<Option<u32>> {
        SocketTable::open_each(protocol).map(|table| table.find_owner(address, remote)).collect()
    }

    #[test]
    fn both_backends_find_the_owner_of_the_socket_that_would_receive() {
        let uid = Some(rustix::process::geteuid().as_raw());
        for host in ["127.0.0.77:0", "[::1]:0", "[::ffff:127.0.0.78]:0"] {
            let sockets = [(); 3].map(|()| UdpSocket::bind(host).unwrap());
            let [address, remote, other] = sockets.each_ref().map(|it| it.local_addr().unwrap());
            assert_eq!(find_owners(IpProtocol::Udp, address, remote), [uid; 2], "{host}");
            sockets[0].connect(remote).unwrap();
            assert_eq!(find_owners(IpProtocol::Udp, address, remote), [uid; 2], "{host}");
            assert_eq!(find_owners(IpProtocol::Udp, address, other), [None; 2], "{host}");

            let listener = TcpListener::bind(host).unwrap();
            let server = listener.local_addr().unwrap();
            let _client = TcpStream::connect(server).unwrap();
            let (_accepted, address) = listener.accept().unwrap();
            assert_eq!(find_owners(IpProtocol::Tcp, address, server), [uid; 2], "{host}");
            assert_eq!(find_owners(IpProtocol::Tcp, server, other), [None; 2], "{host}");
        }
    }
}
