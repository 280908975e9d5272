//! The user's half of a subscription over UDP: it reads the inbox, without a lock.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use ndwire_protocol::{Receiver, ReceiverConfig, SessionId, Source, StreamId, Time};

use super::engine::{Engine, InletKey};
use super::inbox::{InboxReader, InboxWriter, inbox};
use super::names::{self, Named};
use super::port::Caller;
use super::probe;
use crate::link::Reads;
use crate::pool::Pool;
use crate::stats::Probe;
use crate::subscription::{Arriving, MessageRef, Next};
use crate::wait::{Stop, Wait};
use crate::{Endpoint, HostPort, OpenError, Options, random_id};

/// A publisher that never hears the goodbye reports a loss, so there is no need to wait long.
const GOODBYE_WAIT: Duration = Duration::from_millis(500);
/// A small socket buffer is worth a word once this much has come through it.
const BULK_LEN: u64 = 4 << 20;

pub(crate) struct Reader {
    inbox: InboxReader,
    pool: Arc<Pool>,
    caller: Caller,
    endpoint: Box<Endpoint>,
    key: InletKey,
    /// The size of the socket's buffer and of the window, if the former limits the latter.
    narrow_buffer: Option<(usize, usize)>,
    /// Tells the thread that follows a name whether this reader is still there.
    alive: Arc<()>,
    has_left: bool,
}

impl Reader {
    /// With a `session`, it takes no other publisher.
    pub fn open(
        endpoint @ Endpoint { port, options }: &Endpoint,
        stream: StreamId,
        session: Option<SessionId>,
    ) -> Result<Self, OpenError> {
        let config = ReceiverConfig {
            stream,
            id: random_id().max(1),
            max_window: options.window_len,
            max_message_len: options.max_message_len,
            max_sessions: options.max_peers,
            peer_timeout: options.peer_timeout,
            is_latest: options.latest,
            is_reliable: options.reliable,
            group_tag: options.group_tag,
            acknowledges_manually: options.acknowledges_manually(),
            challenge_seed: port.checks_users.then(random_id),
        };
        let (pool, caller) = (Pool::new(), Caller::new(port.clone(), options)?);
        let (sink, inbox) = inbox(pool.clone(), options)?;
        let granted = caller.driver().change(|engine| {
            let overlaps = |&(other_stream, other_session): &InletKey| {
                other_stream == stream && other_session.zip(session).is_none_or(|(a, b)| a == b)
            };
            if engine.inlets.keys().any(overlaps) {
                return Err(OpenError::AlreadySubscribed { address: port.address(), stream });
            }
            engine.inlets.insert((stream, session), Receiver::new(config, sink));
            Ok(engine.receive_len)
        })?;
        let narrow_buffer = (granted < options.window_len).then_some((granted, options.window_len));
        Ok(Self {
            inbox,
            pool,
            caller,
            endpoint: endpoint.clone().into(),
            key: (stream, session),
            narrow_buffer,
            alive: Arc::new(()),
            has_left: false,
        })
    }

    /// Asks the publisher that listens at `address` for the stream.
    pub fn join(&self, address: SocketAddr) {
        let address = self.caller.port.add_named_peer(address);
        self.caller.driver().change(|engine| self.inlet(engine).join(address));
    }

    pub fn follow_name(
        &self,
        place: &HostPort,
        current: Option<SocketAddr>,
        options: &Options,
    ) -> io::Result<()> {
        names::follow(
            Joining(self.key, Arc::downgrade(&self.alive)),
            &self.caller.port,
            place,
            current,
            options,
        )
    }

    fn inspect<T>(&self, look: impl FnOnce(&mut Receiver<InboxWriter>) -> T) -> T {
        self.caller.driver().inspect(|engine| look(self.inlet(engine)))
    }

    fn inlet<'a>(&self, engine: &'a mut Engine) -> &'a mut Receiver<InboxWriter> {
        engine.inlets.get_mut(&self.key).expect("only its reader removes an inlet")
    }

    fn wait_for_goodbye_confirmation(&mut self) {
        let mut wait = Wait::to_the_end(GOODBYE_WAIT);
        while !self.inspect(|inlet| inlet.has_left()) && self.pause(&mut wait).is_ok() {}
    }

    #[cold]
    fn mention_narrow_buffer(&mut self) {
        static MENTIONED: AtomicBool = AtomicBool::new(false);
        if let Some((granted, window)) = self.narrow_buffer.take()
            && !MENTIONED.swap(true, Ordering::Relaxed)
        {
            tracing::warn!(
                "the socket's receive buffer holds {granted} bytes, which slows a long or fast path; \
                     `sysctl -w net.core.rmem_max={}` lets the kernel grant more",
                window * 2
            );
        }
    }
}

impl Reads for Reader {
    fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    #[inline]
    fn refresh(&mut self) -> bool {
        self.inbox.refresh()
    }

    #[inline]
    fn next(&mut self) -> Option<Next<'_>> {
        self.inbox.next()
    }

    #[inline(always)]
    fn lend_run(&mut self, handler: impl FnMut(MessageRef<'_>) -> bool) {
        self.inbox.lend_run(handler);
    }

    #[inline]
    fn done_reading(&mut self) {
        if self.narrow_buffer.is_some() && self.inbox.arrived_len() >= BULK_LEN {
            self.mention_narrow_buffer();
        }
        if self.inbox.should_resume() {
            self.caller.poll();
        }
    }

    #[inline]
    fn poll(&mut self) {
        self.caller.poll();
    }

    #[inline]
    fn pause(&mut self, wait: &mut Wait) -> Result<(), Stop> {
        self.caller.pause(wait, self.inbox.arrived_len())
    }

    fn activity(&self) -> u64 {
        self.caller.seen
    }

    fn sleep(&mut self, others: &[BorrowedFd<'_>], until: Time) {
        self.caller.sleep(others, until);
    }

    fn bell(&self) -> BorrowedFd<'_> {
        self.caller.bell.as_fd()
    }

    fn arm(&mut self) {
        let Self { caller, inbox, key, .. } = self;
        caller.bell.silence();
        // With the engine held, nothing can arrive between the look and the arming.
        caller.driver().leave(|engine| {
            match engine.inlets.get_mut(key).filter(|_| !inbox.refresh()) {
                Some(inlet) => inlet.sink().bell = Some(caller.bell.clone()),
                None => caller.bell.ring(),
            }
        });
    }

    fn leave(&mut self) {
        let sessions = self.caller.driver().change(|engine| {
            let inlet = self.inlet(engine);
            let sessions = Vec::from_iter(inlet.extended_sessions());
            inlet.leave();
            sessions
        });
        if self.endpoint.options.acknowledges_manually() {
            // These publishers are told that their unread messages were not taken.
            sessions.into_iter().for_each(|session| self.inbox.discard_session(session));
        }
        self.has_left = true;
        self.wait_for_goodbye_confirmation();
    }

    fn close(&mut self) -> u64 {
        let Self { caller, inbox, endpoint, key, .. } = self;
        let pending_count = caller.driver().change(|engine| {
            let inlet = engine.inlets.get_mut(key).expect("only its reader removes an inlet");
            let pending_count = match &endpoint.options {
                Options { latest: true, .. } => 0,
                options if options.acknowledges_manually() => inlet.count_pending(),
                _ => {
                    let unread_counts = inbox.drain_unread();
                    unread_counts.iter().for_each(|(&it, &count)| inlet.mark_unread(it, count));
                    unread_counts.values().sum()
                }
            };
            inlet.leave();
            pending_count
        });
        if !self.has_left {
            self.wait_for_goodbye_confirmation();
        }
        pending_count.saturating_add(self.inspect(|inlet| inlet.count_undelivered()))
    }

    fn acknowledge(&mut self, source: &Source, message_count: u64) {
        if self.inspect(|inlet| inlet.acknowledge(source.session, message_count)) {
            self.caller.driver().change(|_| ());
        }
    }

    fn publishers(&mut self) -> usize {
        self.inspect(|inlet| inlet.publishers())
    }

    fn has_unread_arrival(&mut self) -> bool {
        self.inbox.has_unread_arrival()
    }

    fn arriving(&self) -> Vec<Arriving> {
        self.inspect(|inlet| {
            inlet.progress().map(|(received, len)| Arriving { received, len }).collect()
        })
    }

    fn probe(&self) -> Probe {
        probe::of_subscription(self.caller.driver(), self.key)
    }

    fn endpoint(&self) -> Option<&Endpoint> {
        Some(&self.endpoint)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        drop(self.caller.driver().inspect(|engine| engine.inlets.remove(&self.key)));
    }
}

struct Joining(InletKey, Weak<()>);

impl Named for Joining {
    fn is_alone(&self, engine: &mut Engine) -> Option<bool> {
        self.1.upgrade().and(engine.inlets.get(&self.0)).map(|inlet| inlet.publishers() == 0)
    }

    fn point(&self, engine: &mut Engine, _from: Option<SocketAddr>, to: SocketAddr) {
        self.1
            .upgrade()
            .and(engine.inlets.get_mut(&self.0))
            .into_iter()
            .for_each(|inlet| inlet.join(to));
    }
}
