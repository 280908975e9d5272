//! Aeron, with its driver embedded in invoker mode.
//!
//! Over UDP each end runs a driver. In shared memory the answering end runs one for both.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ndwire_bench::Link;
use peer_aeron::{Aeron, Publication, Subscription};
use peers_end::{End, Medium, spin};

/// The settings that make Aeron fastest on few cores. Its driver reads them from the environment.
const TUNING: [(&str, &str); 8] = [
    ("AERON_SOCKET_SO_RCVBUF", "4m"),
    ("AERON_SOCKET_SO_SNDBUF", "4m"),
    ("AERON_RCV_INITIAL_WINDOW_LENGTH", "2m"),
    ("AERON_TERM_BUFFER_SPARSE_FILE", "false"),
    ("AERON_CLIENT_PRE_TOUCH_MAPPED_MEMORY", "true"),
    ("AERON_RECEIVER_IO_VECTOR_CAPACITY", "64"),
    ("AERON_SENDER_IO_VECTOR_CAPACITY", "64"),
    ("AERON_NETWORK_PUBLICATION_MAX_MESSAGES_PER_SEND", "64"),
];

const HEADER_LEN: usize = 32;
/// Over UDP the driver runs when it has this many datagrams to send in one system call,
const DATAGRAMS_PER_SEND: usize = 64;
/// or this many bytes.
const MOST_UNSENT: usize = 256 << 10;
/// In shared memory it only moves the publishers' limits, so it runs after this many empty polls,
const IDLE_POLLS: usize = 4096;
/// or when this part of a term has been read.
const TERM_PARTS: usize = 8;

#[allow(unsafe_code, reason = "the driver is tuned through the environment")]
fn main() -> Result<()> {
    for (name, value) in TUNING {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::set_var(name, value) };
    }
    let end = End::from_args()?;
    end.run(AeronLink::open(&end)?)
}

struct AeronLink {
    publication: Publication,
    subscription: Subscription,
    aeron: Rc<Aeron>,
    is_udp: bool,
    mtu: usize,
    timeout: Duration,
    /// The bytes sent over UDP, or read from shared memory, since the driver's last turn.
    pending_len: usize,
    most_pending: usize,
    idle_polls: usize,
    scratch: Vec<u8>,
}

impl AeronLink {
    fn open(end: &End) -> Result<Self> {
        let is_udp = end.tuning.medium == Medium::Udp;
        let (mtu, term_len) =
            end.tuning.mtu.zip(end.tuning.queue_len).context("it needs an MTU and a term")?;
        let settings = format!("mtu={mtu}|term-length={term_len}");
        let (aeron, leaving, arriving, most_pending) = match is_udp {
            true => (
                Aeron::start()?,
                format!("aeron:udp?endpoint={}|{settings}", end.there),
                format!("aeron:udp?endpoint={}", end.here),
                MOST_UNSENT.min(DATAGRAMS_PER_SEND * mtu),
            ),
            false => (
                Rc::new(Aeron::open(&end.folder, !end.measures)?),
                format!("aeron:ipc?{settings}"),
                "aeron:ipc".to_owned(),
                term_len / TERM_PARTS,
            ),
        };
        Ok(Self {
            subscription: aeron.subscribe(&arriving, 1 + i32::from(end.measures))?,
            publication: aeron.publish(&leaving, 2 - i32::from(end.measures))?,
            aeron,
            is_udp,
            mtu,
            timeout: end.plan.timeout,
            pending_len: 0,
            most_pending,
            idle_polls: 0,
            scratch: Vec::new(),
        })
    }

    #[inline]
    fn work(&mut self) {
        (self.pending_len, self.idle_polls) = (0, 0);
        self.aeron.work();
    }
}

impl Link for AeronLink {
    /// Aeron lends no more than a datagram. A longer message is copied in, and out at the other end.
    #[inline]
    fn send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let (mut fill, is_claimed) = (Some(fill), len + HEADER_LEN <= self.mtu);
        if let Some(fill) = fill.take_if(|_| !is_claimed) {
            self.scratch.resize(len.max(self.scratch.len()), 0);
            fill(&mut self.scratch[..len]);
        }
        let sent = spin(self.timeout, || {
            let is_taken = match is_claimed {
                true => self.publication.claim(len, &mut fill).map(|()| fill.is_none())?,
                false => self.publication.offer(&self.scratch[..len])?,
            };
            if !is_taken {
                self.work();
            }
            Ok(is_taken.into())
        })?;
        ensure!(sent == 1, "Aeron took no message for {:?}", self.timeout);
        if self.is_udp {
            self.pending_len += len + HEADER_LEN;
            if self.pending_len >= self.most_pending {
                self.work();
            }
        }
        Ok(())
    }

    #[inline]
    fn receive(&mut self, patience: Duration, mut handler: impl FnMut(&[u8])) -> Result<usize> {
        spin(patience, || {
            if self.is_udp || self.pending_len >= self.most_pending || self.idle_polls >= IDLE_POLLS
            {
                self.work();
            }
            let (mut count, mut read_len) = (0, 0);
            self.subscription.poll(&mut |bytes| {
                (count, read_len) = (count + 1, read_len + bytes.len() + HEADER_LEN);
                handler(bytes);
            })?;
            self.pending_len += if self.is_udp { 0 } else { read_len };
            self.idle_polls = if count == 0 { self.idle_polls + 1 } else { 0 };
            Ok(count)
        })
    }
}
