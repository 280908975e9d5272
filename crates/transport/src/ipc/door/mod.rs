//! How publishers and subscribers find each other without a daemon.
//!
//! Each end listens on the first free one of its role's numbered names. A subscriber connects to
//! every publisher's name. A new publisher knocks at every subscriber's name, which makes that
//! subscriber look again. Both listen before they look, so of any two, one finds the other.

mod porter;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};
use ndwire_protocol::{LossCause, SessionId, StreamId};

use self::porter::Porter;
use crate::sync::lock;
use crate::sys::{Bell, LocalListener, LocalSocket, Thread};
use crate::{Key, OpenError, Options};

/// The most publishers of one stream, and the most subscribers.
const MAX_ENDS: usize = 1024;
/// Changes with the layout of the shared files.
pub(super) const MAGIC: u64 = u64::from_le_bytes(*b"ndwire\0\x06");

/// What each side sends once the other is admitted, with [its descriptors](Host::Enclosed).
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Greeting {
    /// A publisher's ring, or a subscriber's longest message.
    pub len: usize,
    pub session: i32,
    pub is_latest: u16,
    pub acknowledges_manually: u16,
}

impl Greeting {
    pub fn for_publisher(ring_len: usize, session: SessionId) -> Self {
        Self { len: ring_len, session: session.0, ..Self::zeroed() }
    }

    pub fn for_subscriber(options: &Options) -> Self {
        Self {
            len: options.max_message_len,
            session: 0,
            is_latest: options.latest.into(),
            acknowledges_manually: options.acknowledges_manually().into(),
        }
    }

    pub fn send(&self, socket: &LocalSocket, enclosed: &[BorrowedFd<'_>]) -> io::Result<()> {
        send_unless_closed(socket, bytemuck::bytes_of(self), enclosed)
    }
}

/// A peer that has closed is no error here: its input tells that next, after its own error if any.
pub(super) fn send_unless_closed(
    socket: &LocalSocket,
    bytes: &[u8],
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<()> {
    socket.send(bytes, descriptors).or_else(|error| match error.kind() {
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Ok(()),
        _ => Err(error),
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Publisher,
    Subscriber,
}

impl Role {
    pub fn other(self) -> Self {
        if self == Self::Publisher { Self::Subscriber } else { Self::Publisher }
    }
}

/// What one end does on its door's thread. A connection is known by a number.
pub(super) trait Host: Send + 'static {
    const ROLE: Role;
    /// The other end's memory file and bell, and if it is a subscriber, its tether.
    type Enclosed: TryFrom<Vec<OwnedFd>>;

    /// The other end agrees on the key.
    fn admitted(&mut self, _socket: &LocalSocket) -> io::Result<()> {
        Ok(())
    }

    fn greeted(
        &mut self,
        id: u64,
        socket: &Arc<LocalSocket>,
        greeting: Greeting,
        enclosed: Self::Enclosed,
    ) -> io::Result<()>;

    /// The other end has stopped sending, and with `has_hung_up`, has closed the connection.
    fn parted(&mut self, id: u64, has_hung_up: bool);

    /// The handshake with this process has failed, and no other is connected.
    fn refused(&mut self, process: u32, cause: LossCause);

    /// Is called at least every [`super::WAKE_CHECK_INTERVAL`].
    fn tick(&mut self) {}
}

/// What a door's thread has for the owner of the stream.
pub(super) struct News<T> {
    items: Mutex<Vec<T>>,
    is_fresh: AtomicBool,
    /// Wakes the owner. Peers ring it too.
    pub bell: Bell,
}

impl<T> News<T> {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            items: Mutex::default(),
            is_fresh: AtomicBool::new(false),
            bell: Bell::new()?,
        }))
    }

    pub fn post(&self, item: T) {
        self.post_and_run(item, || ());
    }

    /// Posts `item` before `work` begins, but the owner can take it only after `work` has returned.
    pub fn post_and_run<R>(&self, item: T, work: impl FnOnce() -> R) -> R {
        let mut items = lock(&self.items);
        items.push(item);
        self.is_fresh.store(true, Ordering::Release);
        self.bell.ring();
        work()
    }

    /// Puts items that the owner has taken back, ahead of any newer ones.
    pub fn restore(&self, older_items: Vec<T>) {
        let mut items = lock(&self.items);
        items.splice(..0, older_items);
        self.is_fresh.store(true, Ordering::Release);
    }

    /// Takes back the items that the owner has not seen and need not. Returns whether there were any.
    pub fn withdraw(&self, is_moot: impl FnMut(&mut T) -> bool) -> bool {
        lock(&self.items).extract_if(.., is_moot).count() > 0
    }

    #[inline]
    pub fn is_fresh(&self) -> bool {
        self.is_fresh.load(Ordering::Acquire)
    }

    pub fn take(&self) -> Vec<T> {
        let mut items = lock(&self.items);
        self.is_fresh.store(false, Ordering::Relaxed);
        std::mem::take(&mut items)
    }
}

/// A thread that makes connections and watches them. It stops when this is dropped.
pub(super) struct Door {
    stop: Arc<(AtomicBool, Bell)>,
    thread: Option<Thread>,
}

impl Door {
    pub fn open<H: Host>(
        name: &str,
        stream: StreamId,
        key: Option<&Key>,
        host: H,
    ) -> Result<Self, OpenError> {
        let names = Names::new(name, stream);
        let listener = LocalListener::bind_any((0..MAX_ENDS).map(|slot| names.of(H::ROLE, slot)))?;
        let listener = listener.ok_or_else(|| {
            OpenError::Taken(format!("each of the {MAX_ENDS} places on ipc://{name}"))
        })?;
        let stop = Arc::new((AtomicBool::new(false), Bell::new()?));
        let mut porter = Porter::new(host, key, names, listener, stop.clone())?;
        porter.look();
        let thread = Thread::spawn(c"ndwire-ipc", move || while porter.turn() {})?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        let (must_stop, bell) = &*self.stop;
        must_stop.store(true, Ordering::Release);
        bell.ring();
        self.thread.take().into_iter().for_each(Thread::join);
    }
}

/// Whether a subscriber listens on the first of its role's names.
pub(crate) fn has_first_subscriber(name: &str, stream: StreamId) -> bool {
    let (first, mut is_there) = (Names::new(name, stream).of(Role::Subscriber, 0), false);
    LocalSocket::connect_all([((), first)].into_iter(), |(), _| is_there = true).is_ok() && is_there
}

struct Names(String);

impl Names {
    fn new(name: &str, stream: StreamId) -> Self {
        Self(format!("{stream}/{name}"))
    }

    fn of(&self, role: Role, slot: usize) -> String {
        format!("{}{slot}/{}", if role == Role::Publisher { 'p' } else { 's' }, self.0)
    }
}
