//! ndwire as a [`Link`].

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use ndwire_transport::{
    Channel, Deadline, Incoming, Options, Publication, RecvError, Subscription,
};

use crate::Link;

/// Streams that no other use of a channel is likely to have.
const THERE: i32 = 0x4E44_0101;
const BACK: i32 = 0x4E44_0102;
/// A claim does not wait for room and a send does, but copies. Above this length the copy would
/// show, so a claim is tried again for a while.
const LONGEST_COPIED: usize = 64 << 10;
const RETRYING: Duration = Duration::from_millis(500);

/// A link made of an ndwire publication and subscription.
pub struct Streams {
    publication: Publication,
    subscription: Subscription,
    timeout: Duration,
    scratch: Vec<u8>,
}

impl Streams {
    /// A send fails when nothing has moved for `timeout`.
    pub fn new(publication: Publication, subscription: Subscription, timeout: Duration) -> Self {
        Self { publication, subscription, timeout, scratch: Vec::new() }
    }

    /// The end that starts a run. Its messages go over `channel`.
    pub fn measuring(channel: &Channel, options: &Options, timeout: Duration) -> Result<Self> {
        let publication = Publication::open_with(channel, THERE, options)?;
        let subscription = publication.subscribe_to_replies(BACK)?;
        Ok(Self::new(publication, subscription, timeout))
    }

    /// The end that answers. It calls `listening` with the channel, once that has its port.
    pub fn answering(
        channel: &Channel,
        options: &Options,
        timeout: Duration,
        listening: impl FnOnce(&Channel) -> Result<()>,
    ) -> Result<Self> {
        let mut subscription = Subscription::open_with(channel, THERE, options)?;
        listening(subscription.channel())?;
        let Incoming::Event(arrival) = subscription.recv_incoming(timeout)? else {
            bail!("a message came before its publisher")
        };
        Ok(Self::new(subscription.publish_replies(&arrival.peer, BACK)?, subscription, timeout))
    }

    /// Ends a run that has failed, without a wait for what was sent.
    pub fn abort(self) {
        self.publication.abort();
    }
}

impl Link for Streams {
    #[inline]
    fn send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let mut refused_at = None;
        while len <= self.publication.max_in_place_len() {
            match self.publication.claim(len) {
                Ok(mut claim) => {
                    fill(claim.bytes());
                    claim.commit();
                    return Ok(());
                }
                Err(error) if !error.is_transient() => return Err(error.into()),
                Err(_) if len <= LONGEST_COPIED => break,
                Err(_) if refused_at.get_or_insert_with(Instant::now).elapsed() > RETRYING => break,
                Err(_) => thread::yield_now(),
            }
        }
        self.scratch.resize(len.max(self.scratch.len()), 0);
        fill(&mut self.scratch[..len]);
        Ok(self.publication.send(&self.scratch[..len], Deadline::Stalled(self.timeout))?)
    }

    #[inline]
    fn receive(&mut self, patience: Duration, mut handler: impl FnMut(&[u8])) -> Result<usize> {
        loop {
            match self.subscription.wait(Deadline::Stalled(patience)) {
                Err(RecvError::TimedOut) => return Ok(0),
                outcome => outcome?,
            }
            let count = self.subscription.poll(|message| handler(&message))?;
            if count > 0 {
                return Ok(count);
            }
        }
    }
}
