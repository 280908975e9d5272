//! iceoryx2's publish and subscribe, lossless, with every message a loan.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::*;
use ndwire_bench::Link;
use peers_end::{End, spin};

/// Room for the message that opens a run.
const LEAST_SLICE_LEN: usize = 64;
const CACHE_LINE_LEN: usize = 64;

fn main() -> Result<()> {
    let end = End::from_args()?;
    set_log_level(LogLevel::Error);
    let mut config = Config::default();
    config.global.set_root_path(&Path::new(end.folder.as_os_str().as_encoded_bytes())?);
    let node = NodeBuilder::new()
        .config(&config)
        .signal_handling_mode(SignalHandlingMode::Disabled)
        .create::<ipc::Service>()?;
    // A small message then shares a cache line with its header.
    let alignment = if end.plan.size < 1024 { 8 } else { CACHE_LINE_LEN };
    let alignment = Alignment::new(alignment).context("an alignment is a power of two")?;
    let service = |name: &str| {
        let builder = node
            .service_builder(&name.try_into()?)
            .publish_subscribe::<[u8]>()
            .payload_alignment(alignment)
            .max_publishers(1)
            .max_subscribers(1)
            .history_size(0)
            .enable_safe_overflow(false)
            .subscriber_max_borrowed_samples(1)
            .subscriber_max_buffer_size(end.queue_depth()?);
        anyhow::Ok(builder.open_or_create()?)
    };
    let [leaving, arriving] = end.directions();
    let (leaving, arriving) = (service(&leaving)?, service(&arriving)?);
    let subscriber = arriving.subscriber_builder().create()?;
    let publisher = leaving
        .publisher_builder()
        .initial_max_slice_len(end.plan.size.max(LEAST_SLICE_LEN))
        .max_loaned_samples(1)
        .backpressure_strategy(BackpressureStrategy::RetryUntilDelivered)
        .create()?;
    end.run(Iceoryx { publisher, subscriber })
}

struct Iceoryx {
    publisher: Publisher<ipc::Service, [u8], ()>,
    subscriber: Subscriber<ipc::Service, [u8], ()>,
}

impl Link for Iceoryx {
    #[inline]
    #[allow(unsafe_code, reason = "the safe loan zeroes its bytes first")]
    fn send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        // SAFETY: shared memory holds zeros or an earlier message, and any bytes are valid.
        let mut loan = unsafe { self.publisher.loan_slice_uninit(len)?.assume_init() };
        fill(loan.payload_mut());
        ensure!(loan.send()? == 1, "iceoryx2 has no subscriber");
        Ok(())
    }

    #[inline]
    fn receive(&mut self, patience: Duration, mut handler: impl FnMut(&[u8])) -> Result<usize> {
        spin(patience, || Ok(self.subscriber.receive()?.map(|it| handler(&it)).is_some().into()))
    }
}
