//! A non-blocking UDP socket that uses segmentation offload where the kernel has it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use ndwire_protocol::Run;
use rustix::net::SendFlags;
use socket2::{Domain, SockAddr, Type};

use super::Uninherited;
use super::batch::{self, MAX_SENDS, ReceiveSlots};

/// Where datagrams go, in the kernel's form.
pub(crate) struct Route {
    /// `None` for the peer that the socket is connected to, whose route the kernel has cached.
    pub(super) to: Option<SockAddr>,
    pub source: Option<IpAddr>,
}

impl Route {
    pub const CONNECTED: Self = Self { to: None, source: None };

    pub fn new(to: SocketAddr, source: Option<IpAddr>) -> Self {
        Self { to: Some(to.into()), source }
    }
}

/// How a socket takes part in a multicast group.
#[derive(Clone, Copy)]
pub(crate) struct Group {
    /// The interface's address and index, or zeros for that of the route.
    pub interface: (IpAddr, u32),
    pub ttl: Option<u8>,
}

pub(crate) struct Socket {
    inner: Uninherited<socket2::Socket>,
    offloads: AtomicBool,
}

impl Socket {
    /// Asks for buffers of the given sizes, which the kernel may cut.
    pub fn bind(
        address: SocketAddr,
        receive_buffer_len: usize,
        send_buffer_len: usize,
        offload: bool,
    ) -> io::Result<Self> {
        let inner = open(address)?;
        inner.set_nonblocking(true)?;
        inner.set_recv_buffer_size(receive_buffer_len)?;
        inner.set_send_buffer_size(send_buffer_len)?;
        // Every member of a group on this host binds its address.
        inner.set_reuse_address(address.ip().is_multicast())?;
        if address == SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)) {
            // It sends to peers of both families, whatever `net.ipv6.bindv6only` says.
            inner.set_only_v6(false)?;
        }
        inner.bind(&address.into())?;
        match address {
            _ if !address.ip().is_unspecified() => {}
            SocketAddr::V4(_) => batch::enable(inner.as_fd(), libc::SOL_IP, libc::IP_PKTINFO)?,
            SocketAddr::V6(_) => {
                batch::enable(inner.as_fd(), libc::SOL_IPV6, libc::IPV6_RECVPKTINFO)?
            }
        }
        // A kernel that has the receive offload has the older send offload too.
        let offloads =
            offload && batch::enable(inner.as_fd(), libc::SOL_UDP, libc::UDP_GRO).is_ok();
        Ok(Self { inner, offloads: AtomicBool::new(offloads) })
    }

    /// Joins the group that the socket is bound to.
    pub fn join(
        &self,
        address: IpAddr,
        Group { interface: (local, index), ttl }: Group,
    ) -> io::Result<()> {
        let socket = &self.inner;
        match address {
            IpAddr::V4(address) => {
                let local =
                    if let IpAddr::V4(local) = local { local } else { Ipv4Addr::UNSPECIFIED };
                ttl.map_or(Ok(()), |ttl| socket.set_multicast_ttl_v4(ttl.into()))?;
                socket.set_multicast_if_v4(&local)?;
                socket.join_multicast_v4(&address, &local)
            }
            IpAddr::V6(address) => {
                ttl.map_or(Ok(()), |ttl| socket.set_multicast_hops_v6(ttl.into()))?;
                socket.set_multicast_if_v6(index)?;
                socket.join_multicast_v6(&address, index)
            }
        }
    }

    /// Hears only `peer` from now on, and lets [`Route::CONNECTED`] lead there.
    pub fn connect(&self, peer: SocketAddr) -> io::Result<()> {
        self.inner.connect(&peer.into())
    }

    /// Undoes [`connect`](Self::connect), which has fixed the source address of a socket that was
    /// bound to `wildcard`.
    pub fn disconnect(&self, wildcard: SocketAddr) {
        let _ = rustix::net::connect_unspec(self);
        // That gives up a port which the kernel had picked. This fails if the socket still has it.
        let _ = self.inner.bind(&wildcard.into());
    }

    /// Sets IPv4's type of service, and IPv6's traffic class.
    pub fn set_tos(&self, tos: u8) -> io::Result<()> {
        if self.local_address()?.is_ipv6() {
            self.inner.set_tclass_v6(tos.into())?;
        }
        self.inner.set_tos_v4(tos.into())
    }

    /// The uid that opened it.
    pub fn get_owner(&self) -> io::Result<u32> {
        Ok(rustix::fs::fstat(self)?.st_uid)
    }

    pub fn local_address(&self) -> io::Result<SocketAddr> {
        self.inner.local_addr()?.as_socket().ok_or_else(|| io::ErrorKind::Unsupported.into())
    }

    /// The bytes of datagrams that the kernel holds. It keeps as much again for its own records.
    pub fn granted_receive_len(&self) -> io::Result<usize> {
        Ok(self.inner.recv_buffer_size()? / 2)
    }

    #[inline]
    pub fn send_datagram(&self, bytes: &[u8], route: &Route) -> io::Result<()> {
        let sent = match route {
            // The C library's call would take two locked instructions to make it cancellable.
            Route { to: None, source: None } => {
                rustix::net::send(self, bytes, SendFlags::empty()).map_err(Into::into)
            }
            Route { to: Some(to), source: None } => self.inner.send_to(bytes, to),
            _ => batch::send(self.as_fd(), &[Run { bytes, datagram_len: bytes.len() }], route),
        };
        sent.map(drop)
    }

    /// Sends the first of `runs` or more, and returns how many.
    #[inline]
    pub fn send(&self, runs: &[Run<'_>], to: &Route) -> io::Result<usize> {
        let first = runs[0];
        let is_segmented = first.bytes.len() > first.datagram_len;
        if runs.len() == 1 && !is_segmented {
            return self.send_datagram(first.bytes, to).map(|()| 1);
        }
        if self.offloads.load(Ordering::Relaxed) {
            match batch::send(self.as_fd(), runs, to) {
                Err(error) if is_segmented && refuses_offload(&error) => {}
                outcome => return outcome,
            }
        }
        self.send_segments(first, to)?;
        if self.offloads.swap(false, Ordering::Relaxed) {
            tracing::info!("the kernel refuses UDP segmentation offload; sending without it");
        }
        Ok(1)
    }

    /// Fills `slots` with what has arrived. An error other than `WouldBlock` is about an earlier
    /// send, and packets may wait behind it.
    #[inline]
    pub fn receive(&self, slots: &mut ReceiveSlots) -> io::Result<()> {
        slots.fill(self.as_fd())
    }

    /// What the socket has no room for once the first datagram is out is lost, and repaired.
    fn send_segments(&self, run: Run<'_>, to: &Route) -> io::Result<()> {
        let mut datagrams = [Run::default(); MAX_SENDS];
        let mut count = 0;
        for (slot, bytes) in datagrams.iter_mut().zip(run.bytes.chunks(run.datagram_len)) {
            *slot = Run { bytes, ..run };
            count += 1;
        }
        batch::send(self.as_fd(), &datagrams[..count], to).map(drop)
    }
}

/// Asks the kernel which of the host's addresses it sends from. It sends nothing itself.
pub(crate) struct Scout(Uninherited<socket2::Socket>);

impl Scout {
    /// For a socket on the wildcard address `local`, in this thread's network.
    pub fn new(local: SocketAddr) -> io::Result<Self> {
        open(local).map(Self)
    }

    /// `None` without a route.
    #[cold]
    pub fn source_for(&self, to: SocketAddr) -> Option<IpAddr> {
        let local = self.0.connect(&to.into()).and_then(|()| self.0.local_addr());
        // It gives up the address and the port that it has just been given.
        let _ = rustix::net::connect_unspec(&self.0);
        Some(local.ok()?.as_socket()?.ip())
    }
}

fn open(address: SocketAddr) -> io::Result<Uninherited<socket2::Socket>> {
    Uninherited::new(|| socket2::Socket::new(Domain::for_address(address), Type::DGRAM, None))
}

/// A device without checksum offload gives EIO, and a path with a smaller MTU one of the others.
fn refuses_offload(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EIO | libc::EINVAL | libc::EMSGSIZE))
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

/// Tells this thread's network namespace from others, where an address means something else.
pub(crate) fn network_id() -> u64 {
    rustix::fs::stat("/proc/thread-self/ns/net").map_or(0, |namespace| namespace.st_ino)
}
