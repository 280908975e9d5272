//! One TCP connection, with a length before each message. Messages that are sent together share a
//! write.

use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ndwire_bench::Link;
use peers_end::{End, spin};
use rustix::io::Errno;
use rustix::net::sockopt::set_tcp_congestion;
use rustix::net::{RecvFlags, SendFlags, recv, send};

const HEADER_LEN: usize = size_of::<u64>();
/// Short messages are written and read in batches of this many bytes.
const BATCH_LEN: usize = 64 << 10;

pub struct Tcp {
    end: End,
    /// The answering end accepts at its first receive, after it has announced itself.
    listener: Option<TcpListener>,
    stream: Option<TcpStream>,
    read_timeout: Option<Duration>,
    output: Vec<u8>,
    output_len: usize,
    input: Vec<u8>,
    input_len: usize,
}

impl Tcp {
    pub fn open(end: &End) -> Result<Self> {
        let buffer = vec![0; BATCH_LEN + HEADER_LEN + end.plan.size.max(BATCH_LEN)];
        Ok(Self {
            end: end.clone(),
            listener: (!end.measures).then(|| TcpListener::bind(end.here)).transpose()?,
            stream: None,
            read_timeout: None,
            output: buffer.clone(),
            output_len: 0,
            input: buffer,
            input_len: 0,
        })
    }

    fn connect(&self) -> Result<TcpStream> {
        let stream = match &self.listener {
            Some(listener) => listener.accept()?.0,
            None => TcpStream::connect(self.end.there)?,
        };
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(self.end.plan.timeout))?;
        if let Some(algorithm) = self.end.tuning.congestion_control {
            set_tcp_congestion(&stream, algorithm.name())?;
        }
        Ok(stream)
    }

    fn flush(&mut self) -> Result<()> {
        if self.stream.is_none() {
            self.stream = Some(self.connect()?);
        }
        let stream = self.stream.as_ref().context("it is not connected")?;
        let flags = if self.end.tuning.spins { SendFlags::DONTWAIT } else { SendFlags::empty() };
        let mut rest = &self.output[..std::mem::take(&mut self.output_len)];
        while !rest.is_empty() {
            let len = self.wait_for_bytes(self.end.plan.timeout, || send(stream, rest, flags))?;
            ensure!(len > 0, "TCP took no byte for {:?}", self.end.plan.timeout);
            rest = &rest[len..];
        }
        Ok(())
    }

    /// Returns the byte count of `transfer`, or 0 after `timeout`.
    fn wait_for_bytes(
        &self,
        timeout: Duration,
        mut transfer: impl FnMut() -> Result<usize, Errno>,
    ) -> Result<usize> {
        let mut attempt = || match transfer() {
            Err(Errno::AGAIN) => Ok(0),
            len => Some(len?).filter(|&len| len > 0).context("the other end has closed"),
        };
        if self.end.tuning.spins { spin(timeout, attempt) } else { attempt() }
    }
}

/// The length, with its header, of the message at the start of `bytes`.
fn parse_len(bytes: &[u8]) -> Option<usize> {
    bytes.first_chunk().map(|header| HEADER_LEN + u64::from_le_bytes(*header) as usize)
}

impl Link for Tcp {
    #[inline]
    fn send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let (header, rest) = self.output[self.output_len..].split_at_mut(HEADER_LEN);
        header.copy_from_slice(&(len as u64).to_le_bytes());
        fill(&mut rest[..len]);
        self.output_len += HEADER_LEN + len;
        if self.output_len >= BATCH_LEN { self.flush() } else { Ok(()) }
    }

    fn receive(&mut self, timeout: Duration, mut handler: impl FnMut(&[u8])) -> Result<usize> {
        self.flush()?;
        let stream = self.stream.as_ref().context("it is not connected")?;
        let blocks = !self.end.tuning.spins && !timeout.is_zero();
        if blocks && self.read_timeout.replace(timeout) != Some(timeout) {
            stream.set_read_timeout(Some(timeout))?;
        }
        let flags = if blocks { RecvFlags::empty() } else { RecvFlags::DONTWAIT };
        let (mut input, mut count) = (std::mem::take(&mut self.input), 0);
        while count == 0 {
            // A read stops at the end of a long message, so that the next one is never moved.
            let limit = parse_len(&input[..self.input_len]).unwrap_or(0).max(BATCH_LEN);
            let read = || recv(stream, &mut input[self.input_len..limit], flags).map(|it| it.0);
            match self.wait_for_bytes(timeout, read)? {
                0 => break,
                len => self.input_len += len,
            }
            let mut start = 0;
            while let Some(len) = parse_len(&input[start..self.input_len])
                && start + len <= self.input_len
            {
                handler(&input[start + HEADER_LEN..start + len]);
                (start, count) = (start + len, count + 1);
            }
            if start > 0 {
                input.copy_within(start..self.input_len, 0);
                self.input_len -= start;
            }
        }
        self.input = input;
        Ok(count)
    }
}
