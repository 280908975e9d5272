//! The monotonic clock.

use ndwire_protocol::Time;
use rustix::time::{ClockId, clock_gettime};

#[inline]
pub(crate) fn now() -> Time {
    let time = clock_gettime(ClockId::Monotonic);
    Time(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}
