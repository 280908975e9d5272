//! The subscriber's side of its door.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use ndwire_protocol::{Address, Event, EventKind, LossCause, SessionId, Source, StreamId};

use super::Change;
use crate::ipc::door::{Greeting, Host, News, Role};
use crate::ipc::heirs::Estate;
use crate::ipc::image::{DeliveryMode, Image};
use crate::ipc::mappings::MappingCache;
use crate::ipc::memory::{Connection, Control, Log};
use crate::ipc::probe::Peers;
use crate::sys::{self, Bell, LocalSocket, Origin, SharedFile};

pub(super) struct Greeter {
    pub stream: StreamId,
    pub greeting: Greeting,
    pub mode: DeliveryMode,
    pub is_copy_on_write: bool,
    pub news: Arc<News<Change>>,
    pub connections: Vec<Weak<Connection>>,
    pub peers: Arc<Peers>,
}

impl Host for Greeter {
    const ROLE: Role = Role::Subscriber;
    type Enclosed = [OwnedFd; 2];

    /// The image is posted before the answer, so the reader knows of every publisher that counts it.
    fn greeted(
        &mut self,
        id: u64,
        socket: &Arc<LocalSocket>,
        greeting: Greeting,
        [file, publisher_bell]: Self::Enclosed,
    ) -> io::Result<()> {
        let (file, control_file) = (SharedFile::adopt(file)?, SharedFile::new()?);
        let (log, control) = (
            Log::map(&file, greeting.len)?,
            Control::create(&control_file).map_err(io::Error::other)?,
        );
        control.set_address_space(read_address_space());
        let (estate, tether) = Estate::new()?;
        let connection = Arc::new(Connection {
            estate,
            socket: socket.clone(),
            control,
            log,
            publisher_bell: Bell::adopt(publisher_bell)?,
            leases: AtomicUsize::new(0),
            origin: Origin::here(),
        });
        self.connections.push(Arc::downgrade(&connection));
        self.peers.add_publisher(id, &connection, self.greeting.is_latest != 0);
        let source = Source {
            address: Address::Process(socket.peer_process),
            stream: self.stream,
            session: SessionId(greeting.session),
        };
        self.news.withdraw(|change| matches!(change, Change::Refused(_)));
        let mappings = MappingCache::new(file, self.is_copy_on_write);
        let image = Image::new(id, source, connection, mappings, self.mode);
        let enclosed = [control_file.as_fd(), self.news.bell.as_fd(), tether.as_fd()];
        // An image that fails shuts the socket down, which must not precede the greeting.
        let send_greeting = || self.greeting.send(socket, &enclosed);
        let outcome = self.news.post_and_run(Change::Came(image.into()), send_greeting);
        outcome.inspect_err(|_| self.parted(id, false))
    }

    /// The end of its input comes first, and says all: a publisher only ever closes.
    fn parted(&mut self, id: u64, has_hung_up: bool) {
        self.peers.remove(id);
        let is_empty = |change: &mut Change| matches!(change, Change::Came(it) if it.id == id && it.connection.control.first_number().is_none());
        if !has_hung_up && !self.news.withdraw(is_empty) {
            self.news.post(Change::Parted(id));
        }
    }

    fn refused(&mut self, process: u32, cause: LossCause) {
        let (address, stream) = (Address::Process(process), self.stream);
        let peer = Source { address, stream, session: SessionId(0) };
        let kind = EventKind::Lost(cause);
        self.news.withdraw(|change| matches!(change, Change::Refused(_)));
        self.news.post(Change::Refused(Event { peer, kind }));
    }

    fn tick(&mut self) {
        self.connections.retain(|connection| connection.strong_count() > 0);
        let mut address_space = None;
        for connection in self.connections.iter().filter_map(Weak::upgrade) {
            let Connection { control, log, estate, .. } = &*connection;
            control.set_address_space(*address_space.get_or_insert_with(read_address_space));
            estate.settle(|slot| connection.release(slot));
            let has_records = self.greeting.is_latest == 0
                && control.first_number().is_some()
                && log.committed() > control.cursor();
            if has_records || control.has_mail() {
                control.subscriber_sleeps().wake(&self.news.bell);
            }
        }
    }
}

fn read_address_space() -> usize {
    sys::read_available_address_space().unwrap_or(usize::MAX)
}
