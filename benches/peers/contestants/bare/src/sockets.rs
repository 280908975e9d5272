//! Bare spinning sockets with no repair. Messages that are sent together share a datagram.

use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result};
use ndwire_bench::Link;
use peers_end::{End, spin};
use rustix::net::sockopt::set_socket_recv_buffer_size;

pub struct Sockets {
    incoming: UdpSocket,
    outgoing: UdpSocket,
    mtu: usize,
    /// Messages, each after its length.
    unsent: Vec<u8>,
    received: Vec<u8>,
}

impl Sockets {
    pub fn open(end: &End) -> Result<Self> {
        let incoming = UdpSocket::bind(end.here)?;
        incoming.set_nonblocking(true)?;
        set_socket_recv_buffer_size(&incoming, 4 << 20)?;
        let outgoing = UdpSocket::bind(SocketAddr::new(end.here.ip(), 0))?;
        outgoing.connect(end.there)?;
        let mtu = end.tuning.mtu.context("the tuning has no MTU")?;
        Ok(Self { incoming, outgoing, mtu, unsent: Vec::new(), received: vec![0; mtu] })
    }

    fn flush(&mut self) -> Result<()> {
        if !self.unsent.is_empty() {
            self.outgoing.send(&self.unsent)?;
            self.unsent.clear();
        }
        Ok(())
    }
}

impl Link for Sockets {
    fn send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        if self.unsent.len() + size_of::<u16>() + len > self.mtu {
            self.flush()?;
        }
        self.unsent.extend(u16::try_from(len)?.to_le_bytes());
        let start = self.unsent.len();
        self.unsent.resize(start + len, 0);
        fill(&mut self.unsent[start..]);
        Ok(())
    }

    fn receive(&mut self, patience: Duration, mut handler: impl FnMut(&[u8])) -> Result<usize> {
        self.flush()?;
        spin(patience, || {
            let (mut rest, mut count) = match self.incoming.recv(&mut self.received) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(0),
                len => (&self.received[..len?], 0),
            };
            while let Some((len, after)) = rest.split_first_chunk() {
                let (message, after) = after.split_at(u16::from_le_bytes(*len).into());
                handler(message);
                (rest, count) = (after, count + 1);
            }
            Ok(count)
        })
    }
}
