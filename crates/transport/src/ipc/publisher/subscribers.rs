//! How a publisher admits its subscribers, waits for them, and reports their departure.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use ndwire_protocol::{Address, Audience, Event, EventKind, LossCause, PeerLimits, Source};

use super::{LONGEST_INLINE, Publisher};
use crate::clock;
use crate::ipc::memory::{Control, Presence};
use crate::sys::{Bell, LocalSocket};

/// A loan that is kept but never sent delays a new subscriber no longer than this.
const MAX_ADMISSION_DELAY: Duration = Duration::from_secs(1);
/// What a subscriber may map for other purposes between two reports of its address space.
const ADDRESS_SPACE_MARGIN: usize = 16 << 20;

pub(in crate::ipc) struct Subscriber {
    pub id: u64,
    pub socket: Arc<LocalSocket>,
    pub control: Arc<Control>,
    pub bell: Bell,
    pub max_message_len: usize,
    pub is_latest: bool,
    pub acknowledges_manually: bool,
    /// The slot of the segment that was last put in its mailbox.
    pub mailed: u16,
}

pub(in crate::ipc) enum Change {
    Came(Subscriber),
    Parted {
        id: u64,
        has_hung_up: bool,
    },
    /// Neither it nor a child of it holds a segment any more.
    Gone(u64),
    /// The handshake with this process has failed.
    Refused(u32, LossCause),
}

impl Publisher {
    /// A loan may start with bytes that a subscriber who comes while it is being filled was never
    /// sent. So calls that make or send loans admit nobody until those loans are sent, and zero
    /// the loans that they make meanwhile.
    pub fn set_in_loan_call(&mut self, is_in_loan_call: bool) {
        self.is_in_loan_call = is_in_loan_call;
        if !self.deferred.is_empty() {
            self.news.restore(mem::take(&mut self.deferred));
        }
    }

    /// Whether every subscriber either is sure to get all messages so far, or has been reported.
    pub fn is_flushed(&mut self) -> bool {
        // Pairs with the fence of a subscriber that leaves: it sees the commit, or this sees it go.
        fence(Ordering::SeqCst);
        let mut is_flushed = true;
        for subscriber in &self.subscribers {
            // One that gives up after this check is still seen to have left by the next.
            let is_served = self.is_served(subscriber);
            let (presence, has_hung_up) =
                (subscriber.control.presence(), subscriber.socket.has_hung_up());
            if presence == Presence::Left || has_hung_up {
                self.news.post(Change::Parted { id: subscriber.id, has_hung_up });
            } else {
                is_flushed &= presence == Presence::Here && is_served;
            }
        }
        is_flushed
    }

    #[cold]
    pub(super) fn read_news(&mut self) {
        // Padding may lie past the commit.
        self.ring.commit();
        let mut changes = mem::take(&mut self.deferred);
        changes.append(&mut self.news.take());
        self.defer_arrivals(&mut changes);
        self.apply_changes(changes);
        // With too few subscribers, no loan could be sent.
        if self.audience.limits.is_none() {
            let deferred = mem::take(&mut self.deferred);
            self.apply_changes(deferred);
        }
        self.deferred_since.take_if(|_| self.deferred.is_empty());
    }

    /// Whether a flush has nothing to wait for from a subscriber that stays.
    fn is_served(&self, subscriber: &Subscriber) -> bool {
        if subscriber.acknowledges_manually {
            return self.count_untaken_messages(subscriber) == 0;
        }
        let Subscriber { control, is_latest, .. } = subscriber;
        let mappable_len = control.get_address_space().saturating_sub(ADDRESS_SPACE_MARGIN);
        *is_latest || self.segments.sum_unread_mapping_lens(control.cursor()) <= mappable_len
    }

    fn count_untaken_messages(&self, Subscriber { control, .. }: &Subscriber) -> u64 {
        let sent_count = control.first_number().map_or(0, |it| self.next_number.saturating_sub(it));
        sent_count.saturating_sub(control.get_taken_count())
    }

    /// See [`Self::set_in_loan_call`].
    fn defer_arrivals(&mut self, changes: &mut Vec<Change>) {
        if !self.is_in_loan_call || !self.segments.has_loans_with_sent_bytes() {
            return;
        }
        let now = clock::now();
        if now - *self.deferred_since.get_or_insert(now) >= MAX_ADMISSION_DELAY {
            return;
        }
        let mut new_ids = Vec::new();
        self.deferred.extend(changes.extract_if(.., |change| match change {
            Change::Came(subscriber) => {
                new_ids.push(subscriber.id);
                true
            }
            Change::Parted { id, .. } | Change::Gone(id) => new_ids.contains(id),
            Change::Refused(..) => false,
        }));
    }

    fn apply_changes(&mut self, changes: Vec<Change>) {
        for change in changes {
            match change {
                Change::Came(subscriber) => {
                    self.ring.ends_mut().admit(
                        &subscriber.control,
                        self.next_number,
                        !subscriber.is_latest,
                    );
                    self.generation.0 += 1;
                    self.report(subscriber.socket.peer_process, EventKind::Arrived);
                    self.subscribers.push(subscriber);
                }
                Change::Parted { id, has_hung_up } => self.part(id, has_hung_up),
                Change::Gone(id) => self.former.retain(|it| it.id != id),
                Change::Refused(process, cause) => self.report(process, EventKind::Lost(cause)),
            }
        }
        let (count, latest) =
            (self.subscribers.len(), self.subscribers.iter().filter(|it| it.is_latest).count());
        self.segments_from = if latest > 0 { 0 } else { LONGEST_INLINE + 1 };
        let longest = self
            .subscribers
            .iter()
            .map(|it| it.max_message_len)
            .min()
            .filter(|_| count - latest >= self.min_group_size);
        self.short_below = longest.map_or(0, |len| len.saturating_add(1).min(self.segments_from));
        self.audience = Audience {
            count,
            limits: longest.map(|max_message_len| PeerLimits {
                extended: true,
                max_message_len,
                acknowledgement_step: 0,
            }),
        };
    }

    fn part(&mut self, id: u64, has_hung_up: bool) {
        let has_gone = |it: &Subscriber| {
            it.id == id
                && (has_hung_up
                    || it.control.presence() == Presence::Left
                    || it.socket.has_hung_up())
        };
        if let Some(index) = self.subscribers.iter().position(has_gone) {
            let subscriber = self.subscribers.remove(index);
            self.ring.ends_mut().dismiss(&subscriber.control);
            let kind = self.find_loss_cause(&subscriber).map_or(EventKind::Left, EventKind::Lost);
            self.report(subscriber.socket.peer_process, kind);
            self.former.push(subscriber);
        }
    }

    fn find_loss_cause(&self, subscriber: &Subscriber) -> Option<LossCause> {
        let presence = subscriber.control.presence();
        match (subscriber.control.get_failure(), self.count_untaken_messages(subscriber)) {
            (Some(reason), _) => Some(LossCause::Refused(reason)),
            _ if subscriber.is_latest => None,
            _ if presence != Presence::Left => Some(LossCause::Died),
            (None, 0) => None,
            (None, count) => Some(LossCause::NotTaken { message_count: count + self.queued_count }),
        }
    }

    fn report(&mut self, process: u32, kind: EventKind) {
        let address = Address::Process(process);
        self.events.push(Event { peer: Source { address, ..self.source }, kind });
    }
}
