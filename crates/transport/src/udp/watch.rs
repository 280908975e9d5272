//! Decides when the background thread wakes.
//!
//! While callers take turns, the thread must not wake for every packet and compete with them.
//! So it waits only for an alarm, which the callers keep putting off. When they stop, it rings,
//! and the thread watches the socket until a caller comes back.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use ndwire_protocol::Time;

use crate::sys::{Alarm, Socket};

pub(super) const TOKEN: Token = Token(0);
/// How often the thread looks at a socket that the kernel will not let it watch.
const BLIND_INTERVAL: Duration = Duration::from_millis(1);
/// A caller is here all the time if it has taken turns for this long, with no gap longer than that.
const EARNED_AFTER: Duration = Duration::from_millis(2);
const LONGEST_GAP: Duration = Duration::from_micros(200);

/// How soon the background thread takes over from a caller that has gone.
///
/// Setting an alarm that rings before the kernel's next tick reprograms the timer hardware, which
/// takes microseconds in a virtual machine. So a caller that is here all the time earns a longer
/// span, and pays that more rarely or never.
#[derive(Clone, Copy)]
pub(super) struct HandOver {
    pub span: Duration,
    earned_span: Duration,
    earned_renewal: Duration,
}

impl HandOver {
    pub const USUAL: Self = Self::micros(1000, 6000, 2000);
    /// For a caller that has left work undone.
    pub const QUICK: Self = Self::micros(100, 400, 300);

    const fn micros(span: u64, earned_span: u64, earned_renewal: u64) -> Self {
        let micros = Duration::from_micros;
        Self {
            span: micros(span),
            earned_span: micros(earned_span),
            earned_renewal: micros(earned_renewal),
        }
    }
}

pub(super) struct Watch {
    registry: Registry,
    socket: Arc<Socket>,
    alarm: Alarm,
    is_listening: bool,
    rings_at: Time,
    /// From this time on, a caller puts the alarm off.
    renew_at: Time,
    /// The start and the end of the latest run of turns with no gap.
    present_since: Time,
    seen_at: Time,
}

impl Watch {
    pub fn new(registry: Registry, socket: Arc<Socket>) -> io::Result<Self> {
        let alarm = Alarm::new()?;
        registry.register(&mut SourceFd(&alarm.as_fd().as_raw_fd()), TOKEN, Interest::READABLE)?;
        let (rings_at, renew_at) = (Time::NEVER, Time::ZERO);
        Ok(Self {
            registry,
            socket,
            alarm,
            is_listening: false,
            rings_at,
            renew_at,
            present_since: Time::ZERO,
            seen_at: Time::ZERO,
        })
    }

    /// Whether the background thread is in charge, rather than woken by an event that is stale.
    pub fn is_due(&self, now: Time) -> bool {
        self.is_listening || now >= self.rings_at
    }

    /// A caller is here. The background thread takes over unless one is back in time.
    #[inline]
    pub fn expect_caller(&mut self, now: Time, hand_over: HandOver) {
        self.listen(false);
        if now - std::mem::replace(&mut self.seen_at, now) > LONGEST_GAP {
            self.present_since = now;
        }
        let (span, renewal) = match now - self.present_since >= EARNED_AFTER {
            true => (hand_over.earned_span, hand_over.earned_renewal),
            false => (hand_over.span, hand_over.span / 2),
        };
        if self.rings_at > now + span || now >= self.renew_at {
            self.set(now, now + span);
            self.renew_at = now + renewal;
        }
    }

    /// Wakes the background thread at `deadline`, and for packets if it is to `listen`.
    pub fn leave_until(&mut self, now: Time, deadline: Time, listen: bool) {
        self.listen(listen);
        let deadline = match self.is_listening == listen {
            true => deadline,
            false => deadline.min(now + BLIND_INTERVAL),
        };
        if deadline != self.rings_at || deadline <= now {
            self.set(now, deadline);
        }
        self.renew_at = Time::ZERO;
    }

    fn set(&mut self, now: Time, rings_at: Time) {
        self.alarm.ring_after(rings_at - now);
        self.rings_at = rings_at;
    }

    #[inline]
    fn listen(&mut self, listen: bool) {
        if listen != self.is_listening {
            let source = &mut SourceFd(&self.socket.as_fd().as_raw_fd());
            let outcome = match listen {
                true => self.registry.register(source, TOKEN, Interest::READABLE),
                false => self.registry.deregister(source),
            };
            self.is_listening = listen && outcome.is_ok();
        }
    }
}
