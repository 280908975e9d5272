//! Ctrl-C and SIGTERM ask a command to stop in order. A second one ends it at once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ndwire_transport::INTERRUPT_INTERVAL;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub fn catch() -> Result<()> {
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, INTERRUPTED.clone())?;
        flag::register(signal, INTERRUPTED.clone())?;
    }
    Ok(())
}

pub fn is_interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

pub fn check() -> Result<()> {
    ensure!(!is_interrupted(), "interrupted");
    Ok(())
}

/// Sleeps until `span` after `start`, or fails at an interrupt.
pub fn sleep_until(start: Instant, span: Duration) -> Result<()> {
    while let Some(left) = span.checked_sub(start.elapsed()) {
        check()?;
        std::thread::sleep(left.min(INTERRUPT_INTERVAL));
    }
    Ok(())
}
