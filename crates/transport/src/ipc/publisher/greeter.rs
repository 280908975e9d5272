//! The publisher's side of its door.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};

use ndwire_protocol::LossCause;

use super::{Change, Subscriber};
use crate::ipc::door::{Greeting, Host, News, Role};
use crate::ipc::heirs::Tethers;
use crate::ipc::memory::{Control, Log};
use crate::ipc::probe::Peers;
use crate::sys::{Bell, LocalSocket, SharedFile};

pub(super) struct Greeter {
    pub file: Arc<SharedFile>,
    pub greeting: Greeting,
    pub news: Arc<News<Change>>,
    pub tethers: Tethers,
    /// Those of the subscribers that have not hung up, by connection.
    pub controls: HashMap<u64, Weak<Control>>,
    /// The cursors, for `peers`.
    pub log: Arc<Log>,
    pub peers: Arc<Peers>,
}

impl Host for Greeter {
    const ROLE: Role = Role::Publisher;
    type Enclosed = [OwnedFd; 3];

    fn admitted(&mut self, socket: &LocalSocket) -> io::Result<()> {
        self.greeting.send(socket, &[self.file.as_fd(), self.news.bell.as_fd()])
    }

    fn greeted(
        &mut self,
        id: u64,
        socket: &Arc<LocalSocket>,
        greeting: Greeting,
        [file, bell, tether]: Self::Enclosed,
    ) -> io::Result<()> {
        let control = Arc::new(Control::map(&SharedFile::adopt(file)?)?);
        let bell = Bell::adopt(bell)?;
        self.tethers.tie(id, tether);
        self.controls.insert(id, Arc::downgrade(&control));
        let (socket, max_message_len, is_latest) =
            (socket.clone(), greeting.len, greeting.is_latest != 0);
        let log = (&self.log, self.greeting.len);
        self.peers.add_subscriber((id, socket.peer_process), log, &control, is_latest);
        self.news.withdraw(|change| matches!(change, Change::Refused(..)));
        self.news.post(Change::Came(Subscriber {
            id,
            socket,
            control,
            bell,
            max_message_len,
            is_latest,
            acknowledges_manually: greeting.acknowledges_manually != 0,
            mailed: 0,
        }));
        Ok(())
    }

    fn refused(&mut self, process: u32, cause: LossCause) {
        self.news.withdraw(|change| matches!(change, Change::Refused(..)));
        self.news.post(Change::Refused(process, cause));
    }

    fn parted(&mut self, id: u64, has_hung_up: bool) {
        self.peers.remove(id);
        // An idle publisher must not collect the subscribers that come and go.
        let is_own = |change: &mut Change| matches!(change, Change::Came(it) if it.id == id);
        let control = self.controls.get(&id).and_then(|control| control.upgrade());
        let has_failed = control.as_ref().is_some_and(|control| control.get_failure().is_some());
        let is_unseen = has_hung_up && !has_failed && self.news.withdraw(is_own);
        if has_hung_up {
            self.controls.remove(&id);
            self.tethers.hung_up(id, !is_unseen);
        }
        if is_unseen {
            self.news.withdraw(
                |change| matches!(change, Change::Parted { id: other, .. } if *other == id),
            );
        } else {
            self.news.post(Change::Parted { id, has_hung_up });
        }
        if let Some(control) = control {
            control.mark_departure_posted();
        }
    }

    fn tick(&mut self) {
        self.tethers.take_loose().for_each(|id| self.news.post(Change::Gone(id)));
    }
}
