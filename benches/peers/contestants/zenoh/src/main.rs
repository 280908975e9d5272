//! Zenoh between two peers, over a socket or through its shared memory.

use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use ndwire_bench::Link;
use peers_end::{End, Medium, spin};
use zenoh::bytes::ZBytes;
use zenoh::handlers::{FifoChannel, FifoChannelHandler};
use zenoh::pubsub::{Publisher, Subscriber};
use zenoh::qos::CongestionControl;
use zenoh::sample::Sample;
use zenoh::shm::{GarbageCollect, PosixShmProviderBackend, ShmProvider, ShmProviderBuilder};
use zenoh::{Config, Session, Wait};

/// The allocator keeps its own records in the pool.
const POOL_SLACK: usize = 64 << 10;

fn main() -> Result<()> {
    let end = End::from_args()?;
    let depth = end.queue_depth()?;
    end.run(Zenoh::open(&end, depth).map_err(failure)?)
}

fn failure(error: zenoh::Error) -> anyhow::Error {
    anyhow!("Zenoh: {error}")
}

fn config(end: &End) -> zenoh::Result<Config> {
    let locator = match end.tuning.medium {
        Medium::Tcp => format!(r#"["tcp/{}"]"#, if end.measures { end.there } else { end.here }),
        _ => format!(r#"["unixsock-stream/{}/zenoh"]"#, end.folder.display()),
    };
    let (listen, connect) = if end.measures { ("[]", &*locator) } else { (&*locator, "[]") };
    let is_shared = if end.tuning.medium == Medium::Memory { "true" } else { "false" };
    let mut config = Config::default();
    for (key, value) in [
        ("listen/endpoints", listen),
        ("connect/endpoints", connect),
        ("scouting/multicast/enabled", "false"),
        ("scouting/gossip/enabled", "false"),
        ("transport/shared_memory/enabled", is_shared),
        ("transport/shared_memory/mode", r#""init""#),
        // It sends on the calling thread but cannot fragment, so it suits only descriptors.
        ("transport/unicast/lowlatency", is_shared),
        ("transport/unicast/qos/enabled", "false"),
        ("transport/link/tx/queue/size/data", "16"),
        ("transport/link/rx/buffer_size", "16777216"),
    ] {
        config.insert_json5(key, value)?;
    }
    Ok(config)
}

struct Zenoh {
    publisher: Publisher<'static>,
    subscriber: Subscriber<FifoChannelHandler<Sample>>,
    pool: Option<ShmProvider<PosixShmProviderBackend>>,
    is_matched: bool,
    scratch: Vec<u8>,
    end: End,
    _session: Session,
}

impl Zenoh {
    fn open(end: &End, depth: usize) -> zenoh::Result<Self> {
        let session = zenoh::open(config(end)?).wait()?;
        let [leaving, arriving] = end.directions();
        let subscriber =
            session.declare_subscriber(arriving).with(FifoChannel::new(depth)).wait()?;
        let publisher = session
            .declare_publisher(leaving)
            .congestion_control(CongestionControl::Block)
            .wait()?;
        let pool = (end.tuning.medium == Medium::Memory)
            .then(|| ShmProviderBuilder::default_backend(depth * end.plan.size + POOL_SLACK).wait())
            .transpose()?;
        let (scratch, end) = (Vec::new(), end.clone());
        Ok(Self { publisher, subscriber, pool, is_matched: false, scratch, end, _session: session })
    }

    /// Zenoh's own threads may need this core, so a wait gives it up between tries.
    fn retry<T>(patience: Duration, mut attempt: impl FnMut() -> Option<T>) -> Result<Option<T>> {
        let mut found = None;
        spin(patience, || {
            found = attempt();
            if found.is_none() {
                thread::yield_now();
            }
            Ok(found.is_some().into())
        })?;
        Ok(found)
    }
}

impl Link for Zenoh {
    fn send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let timeout = self.end.plan.timeout;
        if !self.is_matched {
            let status = || self.publisher.matching_status().wait().ok().filter(|it| it.matching());
            self.is_matched = Self::retry(timeout, status)?.is_some();
            ensure!(self.is_matched, "Zenoh found no subscriber within {timeout:?}");
        }
        let payload = match self.pool.as_ref().filter(|_| len == self.end.plan.size) {
            Some(pool) => {
                // Its own blocking policy sleeps for a millisecond when the pool is full.
                let loan = || pool.alloc(len).with_policy::<GarbageCollect>().wait().ok();
                let mut loan =
                    Self::retry(timeout, loan)?.ok_or_else(|| anyhow!("the pool stays full"))?;
                fill(&mut loan);
                ZBytes::from(loan)
            }
            None => {
                let mut bytes = unwritten(len);
                fill(&mut bytes);
                ZBytes::from(bytes)
            }
        };
        self.publisher.put(payload).wait().map_err(failure)
    }

    fn receive(&mut self, patience: Duration, mut handler: impl FnMut(&[u8])) -> Result<usize> {
        let sample = match self.end.tuning.spins {
            true => Self::retry(patience, || self.subscriber.try_recv().transpose())?.transpose(),
            false => self.subscriber.recv_timeout(patience),
        };
        let Some(sample) = sample.map_err(failure)? else { return Ok(0) };
        let payload = sample.payload();
        let is_loan = self.pool.is_some() && payload.len() == self.end.plan.size;
        ensure!(
            payload.as_shm().is_some() == is_loan,
            "Zenoh has not used the medium that was asked for"
        );
        if payload.slices().count() <= 1 {
            handler(&payload.to_bytes());
        } else {
            // An array must be contiguous, and a message from a socket is in its fragments.
            self.scratch.clear();
            payload.slices().for_each(|slice| self.scratch.extend_from_slice(slice));
            handler(&self.scratch);
        }
        Ok(1)
    }
}

/// Zenoh takes the buffer of each message. Zeroing it first would be a pass that no other pays.
#[allow(unsafe_code, clippy::uninit_vec, reason = "the bytes are written before they are read")]
fn unwritten(len: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(len);
    // SAFETY: the room is there, and every `fill` writes all of it and reads none.
    unsafe { bytes.set_len(len) };
    bytes
}
