//! Connections of one request each, with a bound on their number, their size and their time.
//!
//! They share a process with the node, so no client may use up its descriptors or its memory.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use ndwire_transport::{Bytes, Uninherited};

use super::site::{Request, Site};

/// One more takes the place of the oldest, so clients that say nothing lock nobody out.
const MAX_CONNECTIONS: usize = 64;
/// Newcomers are read before those who come after them can take their place.
const MAX_ACCEPTED_PER_TURN: usize = MAX_CONNECTIONS / 4;
const MAX_HEAD_LEN: usize = 32 << 10;
const LIFETIME: Duration = Duration::from_secs(30);
/// How often lifetimes are checked, and an `accept` that has failed is tried again.
const TICK: Duration = Duration::from_secs(1);

const STOP: Token = Token(0);
/// With so few sockets, every turn tries them all.
const SOCKET: Token = Token(1);

pub(super) struct Listener {
    poll: Poll,
    socket: Uninherited<TcpListener>,
    connections: VecDeque<Connection>,
    site: Site,
}

impl Listener {
    /// The waker stops it.
    pub fn new(socket: Uninherited<TcpListener>, site: Site) -> io::Result<(Self, Waker)> {
        let poll = Poll::new()?;
        poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), SOCKET, Interest::READABLE)?;
        let stop = Waker::new(poll.registry(), STOP)?;
        Ok((Self { poll, socket, connections: VecDeque::new(), site }, stop))
    }

    pub fn run(mut self) {
        let mut events = Events::with_capacity(MAX_CONNECTIONS + 2);
        while events.iter().all(|event| event.token() != STOP) {
            let may_have_more = (0..MAX_ACCEPTED_PER_TURN).all(|_| self.accept().is_ok());
            self.connections.retain_mut(|it| it.began_at.elapsed() < LIFETIME && stays(it.read()));
            // All requests so far share one look at the node, which is newer than any of them.
            self.connections.retain_mut(|it| stays(it.answer(&mut self.site)));
            self.site.forget();
            // It fails only when a signal interrupts it.
            let _ = self
                .poll
                .poll(&mut events, Some(if may_have_more { Duration::ZERO } else { TICK }));
        }
    }

    fn accept(&mut self) -> io::Result<()> {
        let (mut stream, _) = self.socket.accept()?;
        self.poll.registry().register(
            &mut stream,
            SOCKET,
            Interest::READABLE | Interest::WRITABLE,
        )?;
        if self.connections.len() == MAX_CONNECTIONS {
            self.connections.pop_front();
        }
        let phase = Phase::Reading(Vec::new());
        self.connections.push_back(Connection { stream, began_at: Instant::now(), phase });
        Ok(())
    }
}

fn stays(outcome: io::Result<()>) -> bool {
    outcome.err().is_none_or(|error| error.kind() == ErrorKind::WouldBlock)
}

struct Connection {
    stream: TcpStream,
    began_at: Instant,
    phase: Phase,
}

enum Phase {
    Reading(Vec<u8>),
    /// `None` is not HTTP, or too long.
    Asking(Option<Request>),
    Writing([Bytes; 2]),
    /// Closing with input unread would reset the connection, and lose the answer.
    Draining,
}

impl Connection {
    fn read(&mut self) -> io::Result<()> {
        let mut chunk = [0; MAX_HEAD_LEN];
        while let Phase::Reading(head) = &mut self.phase {
            match self.stream.read(&mut chunk[..MAX_HEAD_LEN - head.len()])? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                len => head.extend_from_slice(&chunk[..len]),
            }
            match Request::parse(head) {
                Ok(None) if head.len() < MAX_HEAD_LEN => {}
                parsed => self.phase = Phase::Asking(parsed.ok().flatten()),
            }
        }
        Ok(())
    }

    fn answer(&mut self, site: &mut Site) -> io::Result<()> {
        if let Phase::Asking(request) = &self.phase {
            self.phase = Phase::Writing(site.answer(request.as_ref(), &self.stream));
        }
        if let Phase::Writing(parts) = &mut self.phase {
            for part in parts {
                while !part.is_empty() {
                    *part = part.slice(self.stream.write(part)?..);
                }
            }
            self.stream.shutdown(Shutdown::Write)?;
            self.phase = Phase::Draining;
        }
        if let Phase::Draining = self.phase {
            io::copy(&mut (&self.stream).take(MAX_HEAD_LEN as u64), &mut io::sink())?;
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Ok(())
    }
}
