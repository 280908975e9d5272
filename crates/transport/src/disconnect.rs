//! Ending one publisher's stream from the receiving side.

use crate::link::Reader;
use crate::{Source, Subscription};

impl Subscription {
    /// Drops the shared-memory stream of the publisher `source`, with its unread messages. Both
    /// ends get [`LossCause::Refused`](crate::LossCause::Refused) with `reason`. It needs no
    /// descriptor and no memory, so it works during a shortage. It does nothing over UDP.
    #[doc(hidden)]
    pub fn disconnect_publisher(&mut self, source: &Source, reason: &str) {
        if let Ok(Reader::Ipc(link)) = self.link.get_mut() {
            link.disconnect_publisher(source, reason);
        }
    }
}
