//! Periodic signs that an upload is still moving, so that its memory stays reserved.

use std::time::{Duration, Instant};

use super::Cluster;
use crate::piece::Cargo;
use crate::protocol::{self, Ask, Grant, Request};

/// So several renewals may be lost or late before a grant expires.
const RENEWALS_PER_LIFETIME: u32 = 4;

struct Heartbeat {
    interval: Duration,
    sent_at: Instant,
    send: Box<dyn FnMut() + Send + Sync>,
}

impl Heartbeat {
    fn new(grant_lifetime: Duration, send: impl FnMut() + Send + Sync + 'static) -> Self {
        let interval = grant_lifetime / RENEWALS_PER_LIFETIME;
        Self { interval, sent_at: Instant::now(), send: Box::new(send) }
    }
}

#[derive(Default)]
pub(super) struct Heartbeats {
    /// For the grant of the edit that is being sent.
    own: Option<Heartbeat>,
    /// On a relay, for the grant of the client whose edit is being forwarded.
    forwarded: Option<Heartbeat>,
}

impl Heartbeats {
    /// What to call whenever bytes of a request have moved. `None` if nothing is reserved.
    pub fn as_callback(&mut self) -> Option<impl FnMut()> {
        (self.own.is_some() || self.forwarded.is_some()).then_some(|| {
            for heartbeat in self.own.iter_mut().chain(&mut self.forwarded) {
                if heartbeat.sent_at.elapsed() >= heartbeat.interval {
                    heartbeat.sent_at = Instant::now();
                    (heartbeat.send)();
                }
            }
        })
    }
}

impl Cluster {
    /// Renews `grant` on the node of `link` while requests move. The upload occupies that link's
    /// connection, so this uses another one, which is opened only if a renewal becomes due.
    pub fn start_grant_renewal(&mut self, link: usize, grant: Grant) {
        let (mut link, options) = (self.links[link].copy_for_udp(), self.options.transport.clone());
        let mut meta = Vec::new();
        protocol::encode(
            &Request { id: self.id, worker: None, ask: Ask::Renew(grant.id) },
            &mut meta,
        );
        let renew = move || {
            // After a failure, the next renewal connects again.
            if !link.is_posting() {
                let none: &[Cargo<'_>] = &[];
                drop(protocol::with_frame(&meta, none, |frame| link.post(frame, &options)));
            }
        };
        self.heartbeats.own = Some(Heartbeat::new(grant.lifetime, renew));
    }

    pub fn stop_grant_renewal(&mut self) {
        self.heartbeats.own = None;
    }

    pub fn set_forwarded_grant_renewal(
        &mut self,
        grant_lifetime: Duration,
        renew: impl FnMut() + Send + Sync + 'static,
    ) {
        self.heartbeats.forwarded = Some(Heartbeat::new(grant_lifetime, renew));
    }
}
