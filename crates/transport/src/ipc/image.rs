//! A subscriber's view of one publisher's shared memory.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use ndwire_protocol::{EventKind, LossCause, Source};

use super::mappings::MappingCache;
use super::memory::{Connection, Ending, Lease, Presence, ReaderEnds, SegmentReference};
use crate::records::{Kind, Records};
use crate::subscription::{Item, MessageRef, Next, Payload};

/// What a subscriber takes, and when that counts as taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DeliveryMode {
    Automatic,
    ManualAcknowledgement,
    Latest,
}

pub(super) struct Image {
    pub id: u64,
    pub source: Source,
    pub connection: Arc<Connection>,
    /// The publisher has closed the connection, and writes nothing more.
    pub has_parted: bool,
    mode: DeliveryMode,
    /// `None` until the publisher admits this subscriber, and for a `latest` one.
    records: Option<Records<ReaderEnds>>,
    has_mail: bool,
    next_number: Option<u64>,
    mappings: MappingCache,
    /// The messages of the ring that were handed out, and those that never will be.
    delivered_count: u64,
    discarded_count: u64,
    failure: Option<LossCause>,
}

impl Image {
    pub fn new(
        id: u64,
        source: Source,
        connection: Arc<Connection>,
        mappings: MappingCache,
        mode: DeliveryMode,
    ) -> Self {
        Self {
            id,
            source,
            connection,
            has_parted: false,
            mode,
            records: None,
            has_mail: false,
            next_number: None,
            mappings,
            delivered_count: 0,
            discarded_count: 0,
            failure: None,
        }
    }

    /// Looks for new messages once the known ones are read. Returns whether any is unread.
    #[inline]
    pub fn refresh(&mut self) -> bool {
        match &mut self.records {
            Some(records) => records.refresh(),
            None => self.refresh_slowly(),
        }
    }

    #[inline]
    pub fn has_unread(&self) -> bool {
        self.records.as_ref().map_or(self.has_mail, |records| records.unread_len() > 0)
    }

    /// The next message that is known as of the last refresh.
    #[inline]
    pub fn next(&mut self) -> Option<Next<'_>> {
        let Some(records) = &mut self.records else { return self.next_mail().map(Next::Item) };
        let header = records.next()?;
        if header.is(Kind::Inline) {
            self.delivered_count += 1;
            return Some(Next::Lent(MessageRef {
                bytes: self.records.as_ref()?.payload(),
                source: &self.source,
                skipped: 0,
            }));
        }
        let reference = records.payload().try_into().map_or(u64::MAX, u64::from_ne_bytes);
        let lease = self.lease(SegmentReference(reference))?;
        self.delivered_count += 1;
        self.release();
        Some(Next::Item(Item::Message(Payload::Shared(lease), self.source, 0)))
    }

    /// Returns how many messages it lent.
    #[inline(always)]
    pub fn lend_run(&mut self, mut handler: impl FnMut(MessageRef<'_>) -> bool) -> u32 {
        let mut run = RunCount { count: 0, total: &mut self.delivered_count };
        if let Some(records) = &mut self.records {
            records.lend_run(0, |bytes, _| {
                run.count += 1;
                handler(MessageRef { bytes, source: &self.source, skipped: 0 })
            });
        }
        run.count
    }

    /// The messages that were handed out, and that the user has yet to acknowledge.
    pub fn count_unacknowledged_messages(&self) -> u64 {
        match self.mode {
            DeliveryMode::ManualAcknowledgement => {
                self.delivered_count.saturating_sub(self.connection.control.get_taken_count())
            }
            DeliveryMode::Automatic | DeliveryMode::Latest => 0,
        }
    }

    /// Acknowledges up to `max_count` messages, and returns how many.
    pub fn acknowledge(&mut self, max_count: u64) -> u64 {
        let count = max_count.min(self.count_unacknowledged_messages());
        let Connection { control, publisher_bell, .. } = &*self.connection;
        control.set_taken_count(control.get_taken_count() + count);
        control.publisher_sleeps().wake(publisher_bell);
        count
    }

    /// Skips what has been committed, and returns all the messages that were never handed out.
    pub fn discard_unread_messages(&mut self) -> u64 {
        // The first round ends what was known before.
        for _ in 0..2 {
            self.refresh();
            while self.records.as_mut().and_then(Records::next).is_some() {
                self.discarded_count += 1;
            }
        }
        self.discarded_count
    }

    /// The messages that were skipped when the stream [failed](Self::fail).
    pub fn get_discarded_count(&self) -> u64 {
        self.discarded_count
    }

    /// Ends the stream here, and tells the publisher `reason`.
    pub fn fail(&mut self, reason: String) {
        // Before the cursor moves, so that no flush takes the skipped messages for read ones.
        self.begin_to_leave();
        self.connection.control.set_failure(&reason);
        self.discard_unread_messages();
        self.failure = Some(LossCause::Refused(reason));
        (self.records, self.has_mail) = (None, false);
        self.announce_departure();
    }

    /// The ring may not be read after this.
    fn announce_departure(&self) {
        if self.mode == DeliveryMode::Automatic {
            self.connection.control.set_taken_count(self.delivered_count);
        }
        self.connection.control.set_presence(Presence::Left);
        self.connection.socket.stop_sending();
    }

    /// Whether it has an [outcome](Self::outcome), once nothing is unread.
    #[inline]
    pub fn is_over(&self) -> bool {
        self.has_parted || self.failure.is_some()
    }

    #[inline]
    pub fn release(&mut self) {
        self.records.iter_mut().for_each(Records::release);
    }

    /// How the stream has ended, if it has. Nothing may be unread.
    pub fn outcome(&mut self) -> Option<EventKind> {
        let ending = || match self.connection.log.ending() {
            Some(Ending::Finished) => EventKind::Left,
            Some(Ending::Aborted) => EventKind::Lost(LossCause::Aborted),
            // A publisher that never admitted this subscriber owed it nothing.
            None if self.connection.control.first_number().is_none() => EventKind::Left,
            None => EventKind::Lost(LossCause::Died),
        };
        self.failure.clone().map(EventKind::Lost).or_else(|| self.has_parted.then(ending))
    }

    /// After this, a refresh finds every message that a flush has counted as delivered.
    pub fn begin_to_leave(&self) {
        if self.failure.is_none() {
            self.connection.control.set_presence(Presence::Leaving);
        }
        // Pairs with the fence in the publisher's flush.
        fence(Ordering::SeqCst);
    }

    #[inline(never)]
    fn refresh_slowly(&mut self) -> bool {
        if self.failure.is_some() {
            return false;
        }
        if self.mode == DeliveryMode::Latest {
            self.has_mail = self.connection.control.has_mail();
            return self.has_mail;
        }
        self.records = ReaderEnds::reader(&self.connection).map(Records::new);
        self.records.as_mut().is_some_and(Records::refresh)
    }

    fn next_mail(&mut self) -> Option<Item> {
        let control = &self.connection.control;
        let reference = std::mem::take(&mut self.has_mail).then(|| control.swap_mail(None))??;
        let expected = self.next_number.or(control.first_number())?;
        let lease = self.lease(reference)?;
        let number = lease.header.number;
        self.next_number = Some(number.wrapping_add(1));
        Some(Item::Message(Payload::Shared(lease), self.source, number.saturating_sub(expected)))
    }

    /// If the segment cannot be mapped, the stream ends there, and both sides are told.
    fn lease(&mut self, reference: SegmentReference) -> Option<Lease> {
        let mapping = self.mappings.get_mapping(reference);
        let lease = mapping.and_then(|mapping| Lease::new(mapping, &self.connection));
        let fail = |error| {
            let len = self.mappings.read_message_len(reference);
            self.discarded_count += u64::from(self.mode != DeliveryMode::Latest);
            self.fail(format!(
                "the subscriber cannot map a message of {len} bytes: {error}; raise its \
                 `ulimit -v` or `ulimit -d`, or keep fewer messages"
            ));
        };
        lease.map_err(fail).ok()
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        self.release();
        self.announce_departure();
    }
}

/// Counts in a register, and adds to the total at the end, also if a handler panics.
struct RunCount<'a> {
    count: u32,
    total: &'a mut u64,
}

impl Drop for RunCount<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        *self.total += u64::from(self.count);
    }
}
