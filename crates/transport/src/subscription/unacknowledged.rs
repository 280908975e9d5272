//! The messages that a subscription has handed out and its program has not acknowledged.

use std::collections::VecDeque;

use ndwire_protocol::Source;

/// Their publishers in order, each with its number of consecutive messages.
#[derive(Default)]
pub(super) struct Unacknowledged(VecDeque<(Source, u64)>);

impl Unacknowledged {
    pub fn push(&mut self, source: &Source) {
        match self.0.back_mut() {
            Some((last, message_count)) if last == source => *message_count += 1,
            _ => self.0.push_back((*source, 1)),
        }
    }

    /// Removes the oldest messages of one publisher, `max_count` at most.
    pub fn pop(&mut self, max_count: u64) -> Option<(Source, u64)> {
        let (source, message_count) = self.0.front_mut().filter(|_| max_count > 0)?;
        if *message_count <= max_count {
            return self.0.pop_front();
        }
        *message_count -= max_count;
        Some((*source, max_count))
    }
}
