//! A node's status over HTTP, on one thread of its own.
//!
//! The `listener` reads requests, the `site` answers them, and the `observer` asks the node.

mod listener;
mod metrics;
mod observer;
mod site;

use std::net::SocketAddr;
use std::thread::{self, JoinHandle};

use mio::Waker;
use mio::net::TcpListener;
use ndwire_transport::{OpenError, Options, Origin, Uninherited};

use self::listener::Listener;
use self::observer::Observer;
use self::site::Site;
use super::services::Mailbox;

/// Serves until it is dropped.
pub(super) struct Http {
    pub address: SocketAddr,
    stop: Waker,
    thread: Option<JoinHandle<()>>,
    origin: Origin,
}

impl Http {
    pub fn start(
        address: SocketAddr,
        options: &Options,
        mailbox: Mailbox,
    ) -> Result<Self, OpenError> {
        let socket = Uninherited::new(|| TcpListener::bind(address))
            .map_err(|source| OpenError::Bind { address, source })?;
        let address = socket.local_addr()?;
        let is_private = site::is_loopback(address.ip());
        if !is_private {
            tracing::warn!("anyone who can reach http://{address} can read this node's status");
        }
        let site = Site::new(Observer::new(mailbox), is_private, is_private && !options.plaintext);
        let (listener, stop) = Listener::new(socket, site)?;
        let thread =
            thread::Builder::new().name("ndwire-http".to_owned()).spawn(|| listener.run())?;
        Ok(Self { address, stop, thread: Some(thread), origin: Origin::here() })
    }
}

impl Drop for Http {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return std::mem::forget(self.thread.take());
        }
        if self.stop.wake().is_ok() {
            drop(self.thread.take().map(JoinHandle::join));
        }
    }
}
