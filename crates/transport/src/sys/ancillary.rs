//! The control messages that go with a packet: its segment length, and the local address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use libc::{IP_PKTINFO, IPV6_PKTINFO, SOL_IP, SOL_IPV6, SOL_UDP, UDP_GRO, UDP_SEGMENT};

/// The kernel's `cmsghdr`. Each message is padded to a multiple of a word.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    len: usize,
    level: i32,
    kind: i32,
}

/// Room for both kinds of message.
#[derive(Clone, Copy, Default)]
pub(super) struct Ancillary {
    pub words: [u64; 8],
    pub len: usize,
}

impl Ancillary {
    pub fn set_segment_len(&mut self, len: usize) {
        self.push(SOL_UDP, UDP_SEGMENT, &(len as u16).to_ne_bytes());
    }

    /// Writes an `in_pktinfo` or an `in6_pktinfo` that names no interface.
    pub fn set_source(&mut self, address: IpAddr) {
        match address {
            IpAddr::V4(v4) => {
                self.push(SOL_IP, IP_PKTINFO, [[0; 4], v4.octets(), [0; 4]].as_flattened())
            }
            IpAddr::V6(v6) => {
                let mut info = [0; 20];
                info[..16].copy_from_slice(&v6.octets());
                self.push(SOL_IPV6, IPV6_PKTINFO, &info);
            }
        }
    }

    /// The length of each datagram, if the kernel has joined several.
    #[inline]
    pub fn segment_len(&self) -> Option<usize> {
        let len = i32::from_ne_bytes(*self.find(SOL_UDP, UDP_GRO)?.first_chunk()?);
        usize::try_from(len).ok().filter(|&len| len > 0)
    }

    /// The local address that a packet came to.
    pub fn destination(&self) -> Option<IpAddr> {
        if let Some(info) = self.find(SOL_IP, IP_PKTINFO) {
            return Some(Ipv4Addr::from(*info.get(4..)?.first_chunk::<4>()?).into());
        }
        let address = Ipv6Addr::from(*self.find(SOL_IPV6, IPV6_PKTINFO)?.first_chunk::<16>()?);
        Some(IpAddr::V6(address)).filter(|address| !address.to_canonical().is_multicast())
    }

    fn push(&mut self, level: i32, kind: i32, data: &[u8]) {
        let header = Header { len: size_of::<Header>() + data.len(), level, kind };
        let room = &mut bytemuck::bytes_of_mut(&mut self.words)[self.len..][..header.len];
        room[..size_of::<Header>()].copy_from_slice(bytes_of(&header));
        room[size_of::<Header>()..].copy_from_slice(data);
        self.len += header.len.next_multiple_of(size_of::<usize>());
    }

    #[inline]
    fn find(&self, level: i32, kind: i32) -> Option<&[u8]> {
        let mut rest = bytes_of(&self.words).get(..self.len)?;
        loop {
            let header: Header = pod_read_unaligned(rest.get(..size_of::<Header>())?);
            let data = rest.get(size_of::<Header>()..header.len)?;
            if (header.level, header.kind) == (level, kind) {
                return Some(data);
            }
            rest = rest.get(header.len.next_multiple_of(size_of::<usize>())..)?;
        }
    }
}
