//! The socket calls that are made through `libc`: above all, `sendmmsg` and `recvmmsg`.
#![allow(unsafe_code, reason = "no library batches these calls without allocating")]

use std::mem::{self, MaybeUninit};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, ptr};

use libc::{c_int, c_long, iovec, mmsghdr, sockaddr_in6};
use ndwire_protocol::Run;

use super::Route;
use super::ancillary::Ancillary;

/// The most runs in one call: enough for the datagrams of one batch, sent singly.
pub(super) const MAX_SENDS: usize = Run::MAX_DATAGRAMS;
const MAX_RECEIVES: usize = 32;
/// Holds any UDP packet. The odd cache line keeps the slots out of each other's cache sets.
const SLOT_LEN: usize = (64 << 10) + 64;

/// Marks C structures that hold only numbers and pointers.
trait Plain: Sized {
    fn zeroed() -> Self {
        // SAFETY: zeros are a valid value of every type that is marked below.
        unsafe { mem::zeroed() }
    }
}

impl Plain for mmsghdr {}
impl Plain for iovec {}
impl Plain for sockaddr_in6 {}

/// Switches on a socket option that no library names.
pub(super) fn enable(socket: BorrowedFd<'_>, level: c_int, option: c_int) -> io::Result<()> {
    let on: c_int = 1;
    let (value, len) = ((&raw const on).cast(), size_of_val(&on) as libc::socklen_t);
    // SAFETY: the kernel only reads the `len` bytes of `on`.
    count_or_error(unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, value, len) })
        .map(drop)
}

/// Who is at the other end. A process in another namespace has the id 0, which rustix cannot hold.
pub(super) fn peer_credentials(socket: BorrowedFd<'_>) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let (value, mut len) = ((&raw mut peer).cast(), size_of_val(&peer) as libc::socklen_t);
    // SAFETY: the kernel writes at most the `len` bytes of `peer`, in which any are valid.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut len)
    };
    count_or_error(status).map(|_| peer)
}

/// Sends the first of `runs` or more, and returns how many.
pub(super) fn send(socket: BorrowedFd<'_>, runs: &[Run<'_>], route: &Route) -> io::Result<usize> {
    let mut headers = [const { MaybeUninit::<mmsghdr>::uninit() }; MAX_SENDS];
    let mut parts = [const { MaybeUninit::<(iovec, Ancillary)>::uninit() }; MAX_SENDS];
    for ((run, header), part) in runs.iter().zip(&mut headers).zip(&mut parts) {
        let bytes =
            iovec { iov_base: run.bytes.as_ptr().cast_mut().cast(), iov_len: run.bytes.len() };
        let (bytes, ancillary) = part.write((bytes, Ancillary::default()));
        if run.bytes.len() > run.datagram_len {
            ancillary.set_segment_len(run.datagram_len);
        }
        if let Some(source) = route.source {
            ancillary.set_source(source);
        }
        let message = &mut header.write(Plain::zeroed()).msg_hdr;
        if let Some(to) = &route.to {
            (message.msg_name, message.msg_namelen) = (to.as_ptr().cast_mut().cast(), to.len());
        }
        (message.msg_iov, message.msg_iovlen) = (bytes, 1);
        (message.msg_controllen, message.msg_control) =
            (ancillary.len as _, ancillary.words.as_mut_ptr().cast());
    }
    let count = runs.len().min(MAX_SENDS) as _;
    // SAFETY: the first `count` headers were written above. They point at `parts`, `runs` and
    // `route`, which outlive the call, and the kernel writes only the headers' own `msg_len`.
    count_or_error(unsafe {
        libc::sendmmsg(socket.as_raw_fd(), headers.as_mut_ptr().cast(), count, 0)
    })
}

/// What the kernel fills in beside a packet's bytes.
struct Envelope {
    bytes: iovec,
    /// Large enough for an IPv4 address too.
    from: sockaddr_in6,
    ancillary: Ancillary,
}

/// One datagram, or several that the kernel has joined.
pub(crate) struct Received<'a> {
    bytes: &'a [u8],
    envelope: &'a Envelope,
}

impl<'a> Received<'a> {
    #[inline]
    pub fn datagrams(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        self.bytes.chunks(self.envelope.ancillary.segment_len().unwrap_or(SLOT_LEN))
    }

    #[inline]
    pub fn from(&self) -> SocketAddr {
        let raw = &self.envelope.from;
        let port = u16::from_be(raw.sin6_port);
        if c_int::from(raw.sin6_family) == libc::AF_INET {
            // `sockaddr_in` has its address where `sockaddr_in6` has the flow label.
            return (Ipv4Addr::from(raw.sin6_flowinfo.to_ne_bytes()), port).into();
        }
        SocketAddrV6::new(Ipv6Addr::from(raw.sin6_addr.s6_addr), port, 0, raw.sin6_scope_id).into()
    }

    /// Which of the host's addresses it came to, if the socket listens on all.
    pub fn to(&self) -> Option<IpAddr> {
        self.envelope.ancillary.destination()
    }
}

/// Room for the packets of one `recvmmsg`.
pub(crate) struct ReceiveSlots {
    memory: Vec<u8>,
    headers: Box<[mmsghdr; MAX_RECEIVES]>,
    envelopes: Box<[Envelope; MAX_RECEIVES]>,
    filled: usize,
}

// SAFETY: the pointers lead only into the structure's own heap memory, and each call sets them anew.
unsafe impl Send for ReceiveSlots {}

impl ReceiveSlots {
    pub fn new() -> Self {
        let envelope = |_| Envelope {
            bytes: Plain::zeroed(),
            from: Plain::zeroed(),
            ancillary: Ancillary::default(),
        };
        Self {
            memory: vec![0; MAX_RECEIVES * SLOT_LEN],
            headers: Box::new([Plain::zeroed(); MAX_RECEIVES]),
            envelopes: Box::new(std::array::from_fn(envelope)),
            filled: 0,
        }
    }

    /// The packets of the last call.
    #[inline]
    pub fn packets(&self) -> impl Iterator<Item = Received<'_>> {
        let slots = self.headers.iter().zip(&*self.envelopes).zip(self.memory.chunks(SLOT_LEN));
        slots.take(self.filled).map(|((header, envelope), slot)| Received {
            bytes: &slot[..header.msg_len as usize],
            envelope,
        })
    }

    /// After a lull one packet is asked for, since looking for a second would delay it. Large
    /// packets come a few at a time, so that they are still in the cache when they are read.
    #[inline]
    fn wanted(&self) -> usize {
        match self.headers[..self.filled].last() {
            None => 1,
            Some(last) if last.msg_len as usize > SLOT_LEN / 8 => 2,
            Some(_) => (4 * self.filled).min(MAX_RECEIVES),
        }
    }

    #[inline]
    pub(super) fn fill(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        let wanted = self.wanted();
        self.filled = 0;
        let slots = self.headers.iter_mut().zip(&mut *self.envelopes);
        for ((header, envelope), slot) in slots.zip(self.memory.chunks_mut(SLOT_LEN)).take(wanted) {
            envelope.bytes = iovec { iov_base: slot.as_mut_ptr().cast(), iov_len: slot.len() };
            let message = &mut header.msg_hdr;
            message.msg_name = (&raw mut envelope.from).cast();
            message.msg_namelen = size_of_val(&envelope.from) as _;
            (message.msg_iov, message.msg_iovlen) = (&raw mut envelope.bytes, 1);
            message.msg_control = (&raw mut envelope.ancillary.words).cast();
            message.msg_controllen = size_of_val(&envelope.ancillary.words) as _;
        }
        let (socket, headers) = (socket.as_raw_fd(), self.headers.as_mut_ptr());
        self.filled = if wanted == 1 {
            // SAFETY: as below, for the first header. This call is the quicker of the two, and more
            // so without the C library's wrapper, which makes it cancellable.
            let len = unsafe {
                libc::syscall(
                    libc::SYS_recvmsg,
                    c_long::from(socket),
                    &raw mut (*headers).msg_hdr,
                    0 as c_long,
                )
            };
            self.headers[0].msg_len = count_or_error(len as c_int)? as _;
            1
        } else {
            // SAFETY: the first `wanted` headers point at disjoint buffers of the lengths that they
            // state, which `&mut self` holds for the call. Any bytes are valid in all of them.
            count_or_error(unsafe {
                libc::recvmmsg(socket, headers, wanted as _, 0, ptr::null_mut())
            })?
        };
        for (header, envelope) in self.headers.iter().zip(&mut *self.envelopes).take(self.filled) {
            envelope.ancillary.len = header.msg_hdr.msg_controllen as _;
        }
        Ok(())
    }
}

#[inline]
fn count_or_error(status: c_int) -> io::Result<usize> {
    usize::try_from(status).map_err(|_| io::Error::last_os_error())
}
