//! The other end of every benchmark.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::payload::{Checker, Filler};
use crate::{Link, Opening, Signal};

/// Checks each message of one run, and answers as the measuring end asks.
/// It fails when nothing has arrived for `timeout`.
pub fn answer(link: &mut impl Link, timeout: Duration) -> Result<()> {
    let mut opening = Vec::new();
    let count = link.receive(timeout, |bytes| opening = bytes.to_vec())?;
    ensure!(count == 1, "no benchmark started within {timeout:?}");
    let Opening { size, echoes } =
        serde_json::from_slice(&opening).context("the other end is not a benchmark")?;
    link.send(0, |_| ())?;

    let (mut checker, mut filler) = (Checker::new(size), Filler::default());
    loop {
        let mut signal_len = None;
        let count = link.receive(timeout, |bytes| match bytes.len() == size {
            true => checker.check(bytes),
            false => signal_len = Some(bytes.len()),
        })?;
        ensure!(count > 0, "the measuring end was silent for {timeout:?}");
        checker.verdict()?;
        while echoes && filler.count < checker.count {
            link.send(size, |bytes| filler.fill(bytes))?;
        }
        match signal_len {
            None => {}
            Some(len) if len == Signal::Close.len(size) => return link.send(0, |_| ()),
            Some(len) => {
                ensure!(
                    len == Signal::Synchronise.len(size),
                    "a message has {len} bytes, not {size}"
                );
                link.send(0, |_| ())?;
            }
        }
    }
}
