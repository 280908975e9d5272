//! The log of one `latest` receiver.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Snapshot, Tap};
use crate::Position;
use crate::send::{Appender, LocalLog, LogWriter, Session};

/// A receiver that stops finds at most this many stale messages when it goes on.
const MAX_UNACKNOWLEDGED: usize = 16;

pub struct Feed {
    appender: Appender<LocalLog>,
    batch_len: usize,
    /// The first message since the receiver connected, and whether it has been told so.
    first: Option<(u64, bool)>,
    last_taken: u64,
    /// The message that is being written, and how many of its bytes have been.
    current: Option<(Arc<Snapshot>, usize)>,
    unacknowledged_ends: VecDeque<Position>,
}

impl Feed {
    pub fn new(session: Session) -> Self {
        let mut appender = Appender::new(LocalLog::new(session.log_len), session);
        appender.set_extended(true);
        let (batch_len, unacknowledged_ends) = (session.batch_len(), VecDeque::new());
        Self { appender, batch_len, first: None, last_taken: 0, current: None, unacknowledged_ends }
    }

    pub fn log(&mut self) -> &mut LocalLog {
        self.appender.log()
    }

    /// Notes a message that the receiver either gets or is told that it skipped.
    pub fn count_from(&mut self, number: u64) {
        self.first.get_or_insert((number, false));
    }

    /// Forgets the receiver.
    pub fn reset(&mut self) {
        self.appender.cancel();
        (self.first, self.current) = (None, None);
    }

    pub fn release(&mut self, position: Position) {
        self.appender.log().release(position);
        while self.unacknowledged_ends.pop_front_if(|end| *end <= position).is_some() {}
    }

    /// Whether the newest message is all in the log.
    pub fn is_up_to_date(&self, tap: Option<&Tap>) -> bool {
        self.current.is_none() && tap.and_then(|tap| self.wanted(tap)).is_none()
    }

    /// Writes one batch past what has been `sent`, and returns whether it wrote anything.
    pub fn fill(&mut self, tap: &Tap, sent: Position) -> bool {
        let start = self.appender.log().tail();
        if self.current.is_none()
            && sent == start
            && self.unacknowledged_ends.len() < MAX_UNACKNOWLEDGED
        {
            self.current = self.wanted(tap).and_then(|newest| self.begin(newest));
        }
        if let Some((message, written)) = &mut self.current {
            *written += self.appender.write(&message.bytes[*written..], sent + self.batch_len);
            if *written == message.bytes.len() {
                self.appender.finish();
                self.unacknowledged_ends.push_back(self.appender.messages_end());
                self.current = None;
            }
        }
        self.appender.log().tail() > start
    }

    fn wanted<'a>(&self, tap: &'a Tap) -> Option<&'a Arc<Snapshot>> {
        let (first, _) = self.first?;
        tap.newest().filter(|newest| newest.number >= first && newest.number > self.last_taken)
    }

    fn begin(&mut self, message: &Arc<Snapshot>) -> Option<(Arc<Snapshot>, usize)> {
        if let Some((first, is_told @ false)) = &mut self.first {
            self.appender.announce_number(*first).ok()?;
            *is_told = true;
        }
        self.appender.set_next_number(message.number);
        self.appender.begin(message.bytes.len()).ok()?;
        self.last_taken = message.number;
        Some((message.clone(), 0))
    }
}
