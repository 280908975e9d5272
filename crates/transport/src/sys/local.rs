//! Unix sockets in the abstract namespace, which leave no file, between processes of one user.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags,
    SocketType,
};
use rustix::process::geteuid;

use super::identity::can_signal_peer;
use super::wake::poll_descriptors;
use super::{Uninherited, is_ambiguous_uid};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 4096;
/// No message carries more descriptors than this.
const DESCRIPTORS: usize = 3;
/// A message of this length is the text of an error, padded with zeros. All others are shorter.
const ERROR_MESSAGE_LEN: usize = 256;

/// The error that the peer has [sent](LocalSocket::send_error) in place of its next message.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct PeerError(String);

fn socket() -> io::Result<Uninherited> {
    Uninherited::new(|| {
        Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?)
    })
}

/// Each user has names of their own.
fn address(name: &str) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(
        format!("ndwire/{}/{name}", geteuid().as_raw()).as_bytes(),
    )?)
}

pub(crate) struct LocalListener(Uninherited);

impl LocalListener {
    /// Listens on the first of `names` that is free, if any is.
    pub fn bind_any(names: impl Iterator<Item = String>) -> io::Result<Option<Self>> {
        let socket = socket()?;
        for name in names {
            match net::bind(&socket, &address(&name)?) {
                Ok(()) => return Ok(net::listen(&socket, BACKLOG).map(|()| Some(Self(socket)))?),
                Err(Errno::ADDRINUSE) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(None)
    }

    /// The next connection. `None` if it came from another user.
    pub fn accept(&self) -> io::Result<Option<LocalSocket>> {
        Uninherited::new(|| Ok(net::accept_with(&self.0, FLAGS)?)).map(LocalSocket::of_this_user)
    }
}

impl AsFd for LocalListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A connection whose other end is a process with the same uid.
pub(crate) struct LocalSocket {
    socket: Uninherited,
    pub peer_process: u32,
    /// False if that uid may stand for another user, in a user namespace.
    pub is_user_verified: bool,
}

impl LocalSocket {
    /// Connects to each of `names` that this user listens on. It needs only one descriptor at a
    /// time if `connected` drops the connections.
    pub fn connect_all<T>(
        names: impl Iterator<Item = (T, String)>,
        mut connected: impl FnMut(T, Self),
    ) -> io::Result<()> {
        let mut unconnected = None;
        for (key, name) in names {
            let socket = unconnected.take().map_or_else(socket, Ok)?;
            match net::connect(&socket, &address(&name)?) {
                Ok(()) => {
                    if let Some(connection) = Self::of_this_user(socket) {
                        connected(key, connection);
                    }
                }
                Err(error @ (Errno::NOMEM | Errno::NOBUFS | Errno::NFILE)) => Err(error)?,
                Err(_) => unconnected = Some(socket),
            }
        }
        Ok(())
    }

    /// Anyone can reach an abstract name or take it, so both ends ask the kernel who is there.
    fn of_this_user(socket: Uninherited) -> Option<Self> {
        let peer = super::batch::peer_credentials(socket.as_fd())
            .ok()
            .filter(|peer| peer.uid == geteuid().as_raw())?;
        let is_user_verified = !is_ambiguous_uid(peer.uid) || can_signal_peer(socket.as_fd());
        Some(Self { socket, peer_process: peer.pid as u32, is_user_verified })
    }

    /// Makes the peer's next [`receive`](Self::receive) fail with `text`, if it is still there.
    pub fn send_error(&self, text: &str) {
        let mut message = [0; ERROR_MESSAGE_LEN];
        let text = &text[..text.floor_char_boundary(ERROR_MESSAGE_LEN)];
        message[..text.len()].copy_from_slice(text.as_bytes());
        let _ = self.send(&message, &[]);
    }

    pub fn send(&self, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            ancillary.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        Ok(net::sendmsg(&self.socket, &[IoSlice::new(bytes)], &mut ancillary, SendFlags::NOSIGNAL)
            .map(drop)?)
    }

    /// Fills `bytes` with the next message, and returns its descriptors. `None` at the end of input.
    pub fn receive<T: TryFrom<Vec<OwnedFd>>>(&self, bytes: &mut [u8]) -> io::Result<Option<T>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let mut message = [0; ERROR_MESSAGE_LEN];
        let received = net::recvmsg(
            &self.socket,
            &mut [IoSliceMut::new(&mut message)],
            &mut ancillary,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        let mut descriptors = Vec::new();
        for message in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                descriptors.extend(rights);
            }
        }
        match (received.bytes, descriptors.try_into()) {
            (0, _) => Ok(None),
            (ERROR_MESSAGE_LEN, _) => {
                let text = String::from_utf8_lossy(&message).replace(char::is_control, "");
                Err(io::Error::other(PeerError(text)))
            }
            // The kernel drops the descriptors that this process has no room for.
            _ if received.flags.contains(ReturnFlags::CTRUNC) => Err(Errno::MFILE.into()),
            (len, Ok(descriptors)) if len == bytes.len() => {
                bytes.copy_from_slice(&message[..len]);
                Ok(Some(descriptors))
            }
            _ => Err(io::Error::other("the two processes run different versions of ndwire")),
        }
    }

    /// Ends the other side's input, and stays connected.
    pub fn stop_sending(&self) {
        // It fails only if the other side has gone.
        let _ = net::shutdown(&self.socket, Shutdown::Write);
    }

    pub fn has_hung_up(&self) -> bool {
        has_hung_up(self)
    }
}

impl AsFd for LocalSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Readiness {
    Quiet,
    Readable,
    /// The other end is closed, and nothing that was asked for is left to read.
    HungUp,
}

/// Whether every copy of the other end of a socket or a pipe is closed.
pub(crate) fn has_hung_up(descriptor: &impl AsFd) -> bool {
    wait_for_any([(descriptor.as_fd(), false)], Duration::ZERO)[0] == Readiness::HungUp
}

/// Waits up to `span` for a hang-up on any descriptor, or for input on those that are marked.
pub(crate) fn wait_for_any<'a>(
    watched: impl IntoIterator<Item = (BorrowedFd<'a>, bool)>,
    span: Duration,
) -> Vec<Readiness> {
    let flags = |reads| if reads { PollFlags::IN } else { PollFlags::empty() };
    let mut watched = Vec::from_iter(
        watched.into_iter().map(|(fd, reads)| PollFd::from_borrowed_fd(fd, flags(reads))),
    );
    poll_descriptors(&mut watched, span);
    let readiness = |fd: &PollFd<'_>| match fd.revents() {
        events if events.contains(PollFlags::IN) => Readiness::Readable,
        events if events.is_empty() => Readiness::Quiet,
        _ => Readiness::HungUp,
    };
    watched.iter().map(readiness).collect()
}
