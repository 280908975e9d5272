//! Receiving a model's versions as they are published.

use std::fmt;

use ndwire_transport::Deadline;

use super::feed::Feed;
use super::version::Replica;
use crate::{Error, Version};

/// Gets every version while it keeps up, and the newest when it has fallen behind.
/// It never slows the model's workers.
///
/// Only what has changed travels. If the last version has been dropped by then, the next one is
/// made from it in place.
///
/// ```
/// # use ndwire_params::frame::{Part, ndarray::array};
/// # use std::time::Duration;
/// # let node = ndwire_params::Node::start("127.0.0.1:0".parse()?, &Default::default())?;
/// # let client = ndwire_params::Client::connect(&node.address().to_string(), &Default::default())?;
/// # let mut model = client.create("w", &[Part::new("", &array![0])], Default::default())?;
/// model.push(&[Part::new("", &array![5])])?;
/// let mut follower = model.follow()?;
/// let version = follower.next_version(Duration::from_secs(30))?.ok_or("it timed out")?;
/// assert_eq!((version.number(), version.single()?.as_slice::<i32>()?), (1, &[5][..]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Follower {
    pub(super) feed: Feed,
    pub(super) replica: Replica,
    /// The last version that the user was given.
    pub(super) given: Option<u64>,
}

impl Follower {
    /// Waits for the next version. `None` if the deadline comes first.
    pub fn next_version(
        &mut self,
        deadline: impl Into<Deadline>,
    ) -> Result<Option<Version>, Error> {
        let replica = &mut self.replica;
        let deadline = deadline.into().fixed();
        let has_news = loop {
            let has_news = self.feed.advance(deadline, |it| replica.apply(&it, None))?;
            // The feed reports a version before the failure that followed it, and starts over.
            if !(has_news && replica.is_empty()) {
                break has_news;
            }
        };
        Ok(has_news.then(|| {
            let mut version = replica.version.clone();
            let expected = self.given.replace(version.number()).map(|given| given + 1);
            version.skipped =
                expected.map_or(0, |expected| version.number().saturating_sub(expected));
            replica.version.received_len = 0;
            version
        }))
    }
}

impl fmt::Debug for Follower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Follower").field("version", &self.given).finish_non_exhaustive()
    }
}
