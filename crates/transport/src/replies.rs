//! Streams that run the other way, between the two ends of a stream.

use ndwire_protocol::{Source, StreamId};

use crate::{Channel, Endpoint, OpenError, Options, Publication, Subscription};

/// Where a stream's replies travel.
pub(crate) enum WayBack {
    /// Between the sockets of the two ends.
    Socket(Endpoint),
    /// On the same channel, where every end can both publish and subscribe.
    Channel(Channel, Options),
}

impl WayBack {
    pub fn new(endpoint: Option<&Endpoint>, channel: &Channel, options: &Options) -> Box<Self> {
        Box::new(match endpoint.filter(|endpoint| !endpoint.address().ip().is_multicast()) {
            Some(endpoint) => Self::Socket(endpoint.clone()),
            None => Self::Channel(channel.for_replies(), options.clone()),
        })
    }
}

impl Publication {
    /// Receives what subscribers send with [`Subscription::publish_replies`].
    ///
    /// ```
    /// # use ndwire_transport::{Publication, Subscription};
    /// # let timeout = std::time::Duration::from_secs(5);
    /// let mut requests = Subscription::open("udp://127.0.0.1:0", 1)?;
    /// let mut client = Publication::open(&requests.channel().to_string(), 1)?;
    /// let mut replies = client.subscribe_to_replies(2)?;
    ///
    /// client.send(b"ping", timeout)?;
    /// let request = requests.recv(timeout)?;
    /// requests.publish_replies(request.source(), 2)?.send(b"pong", timeout)?;
    /// assert_eq!(&replies.recv(timeout)?[..], b"pong");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn subscribe_to_replies(
        &self,
        stream: impl Into<StreamId>,
    ) -> Result<Subscription, OpenError> {
        self.link.check()?;
        match &*self.way_back {
            WayBack::Socket(endpoint) => endpoint.subscribe(stream),
            WayBack::Channel(channel, options) => Subscription::open_with(channel, stream, options),
        }
    }
}

impl Subscription {
    /// Starts a stream back to the publisher `to`. On shared memory and in a multicast group it
    /// reaches everyone there who subscribes to `stream`, so give each publisher a stream of its own.
    pub fn publish_replies(
        &self,
        to: &Source,
        stream: impl Into<StreamId>,
    ) -> Result<Publication, OpenError> {
        self.link.check()?;
        match (&*self.way_back, to.address.socket()) {
            (WayBack::Socket(endpoint), Some(address)) => {
                endpoint.publish(endpoint.port.find_publisher(to).unwrap_or(address), stream)
            }
            (WayBack::Socket(_), None) => {
                Err(OpenError::Unsupported("a reply to a peer of another channel"))
            }
            (WayBack::Channel(channel, options), _) => {
                Publication::open_with(channel, stream, options)
            }
        }
    }
}
