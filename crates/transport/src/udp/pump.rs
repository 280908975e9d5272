//! Writes owned messages into a log as room appears, on whichever thread runs the engine.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};
use ndwire_protocol::{Appender, LogWriter, PeerLimits, Position};

use crate::link::MAX_OWNED_MESSAGES;
use crate::{TooLong, ring};

/// Has the log's appender for as long as owned messages wait.
pub(super) struct Pump {
    appender: Box<Appender<ring::Writer>>,
    batch_len: usize,
    /// The length and the number of parts of each waiting message.
    messages: VecDeque<(usize, usize)>,
    parts: VecDeque<Bytes>,
    /// Why a message was dropped.
    pub refusal: Option<TooLong>,
}

impl Pump {
    pub fn new(appender: Box<Appender<ring::Writer>>, batch_len: usize) -> Self {
        Self {
            appender,
            batch_len,
            messages: VecDeque::new(),
            parts: VecDeque::new(),
            refusal: None,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.messages.is_empty() && self.refusal.is_none()
    }

    pub fn message_count(&self) -> u64 {
        self.messages.len() as u64
    }

    pub fn is_full(&self) -> bool {
        self.messages.len() >= MAX_OWNED_MESSAGES
    }

    pub fn into_appender(self) -> Box<Appender<ring::Writer>> {
        self.appender
    }

    pub fn push(&mut self, parts: &[Bytes], len: usize) {
        self.messages.push_back((len, parts.len()));
        self.parts.extend(parts.iter().cloned());
    }

    /// Gives up every message. Dropping a part can run the user's code, so parts go to `spent`.
    pub fn discard(&mut self, spent: &mut Vec<Bytes>) {
        self.appender.cancel();
        self.messages.clear();
        spent.extend(self.parts.drain(..));
    }

    /// Stays one batch ahead of what is `sent`, so that the bytes are still in the cache when they are
    /// sent. Returns whether it wrote any.
    pub fn fill(&mut self, peer: PeerLimits, sent: Position, spent: &mut Vec<Bytes>) -> bool {
        let (start, stop) = (self.appender.log().tail(), sent + self.batch_len);
        self.appender.set_extended(peer.extended);
        while let Some((len, part_count)) = self.messages.front_mut() {
            if self.appender.missing().is_none() {
                if let Err(refusal) = TooLong::check_peer(*len, peer) {
                    spent.extend(self.parts.drain(..*part_count));
                    self.messages.pop_front();
                    self.refusal = Some(refusal);
                    continue;
                }
                if self.appender.log().tail() >= stop || self.appender.begin(*len).is_err() {
                    break;
                }
            }
            while let Some(part) = self.parts.front_mut().filter(|_| *part_count > 0) {
                part.advance(self.appender.write(part, stop));
                if !part.is_empty() {
                    break;
                }
                spent.extend(self.parts.pop_front());
                *part_count -= 1;
            }
            if *part_count > 0 {
                break;
            }
            self.appender.finish();
            self.messages.pop_front();
        }
        self.appender.log().commit();
        self.appender.log().tail() > start
    }
}
