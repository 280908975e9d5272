//! The record of what was sent and received, and the promises checked against it.

use std::collections::{BTreeMap, BTreeSet};

use ndwire_protocol::{Event, EventKind, LossCause, SessionId};

use crate::{Scenario, Want};

/// Every message starts with its number.
pub const SHORTEST_MESSAGE: usize = 8;

/// What passed between one publisher and the subscribers at one address.
#[derive(Default)]
struct Account {
    delivered: BTreeSet<usize>,
    /// The message after the last one that the present subscriber got, if it has got any.
    next: Option<usize>,
    /// Whether it has reported a loss since then.
    has_lost: bool,
    /// The publisher counts on the subscriber to get every message from this one on.
    owed_from: Option<usize>,
    /// Stock Aeron does not say where a receiver joined, so a publisher can miss that it did.
    is_excused: bool,
}

pub struct Ledger {
    /// The length of each finished message.
    sent: BTreeMap<SessionId, Vec<usize>>,
    accounts: BTreeMap<(usize, SessionId), Account>,
    wants: Vec<Want>,
    stock: bool,
    traces: bool,
    pub publisher_losses: Vec<LossCause>,
    pub subscriber_losses: Vec<LossCause>,
    /// For each subscriber.
    pub delivered: Vec<u64>,
    pub skipped: Vec<u64>,
}

/// The bytes of message `number`.
pub fn content(session: SessionId, number: usize, len: usize) -> Vec<u8> {
    let mut bytes = ndwire_testkit::pattern((session.0 as u64) << 32 | number as u64, len);
    bytes[..SHORTEST_MESSAGE].copy_from_slice(&number.to_le_bytes());
    bytes
}

impl Ledger {
    pub fn new(scenario: &Scenario) -> Self {
        let (wants, zeros) = (scenario.subscribers.clone(), vec![0; scenario.subscribers.len()]);
        let (sent, accounts, publisher_losses, subscriber_losses) = Default::default();
        Self {
            sent,
            accounts,
            wants,
            stock: scenario.stock,
            traces: scenario.traces,
            publisher_losses,
            subscriber_losses,
            delivered: zeros.clone(),
            skipped: zeros,
        }
    }

    pub fn next_number(&self, session: SessionId) -> usize {
        self.sent.get(&session).map_or(0, Vec::len)
    }

    pub fn sent(&mut self, session: SessionId, len: usize) {
        self.sent.entry(session).or_default().push(len);
    }

    pub fn received(&mut self, subscriber: usize, session: SessionId, bytes: &[u8], skipped: u64) {
        self.delivered[subscriber] += 1;
        self.skipped[subscriber] += skipped;
        let number = usize::from_le_bytes(*bytes.first_chunk().expect("a message is cut short"));
        let len = *self.sent[&session].get(number).expect("an unfinished message was delivered");
        assert!(bytes == content(session, number, len), "message {number} is damaged");
        let account = self.accounts.entry((subscriber, session)).or_default();
        if let Some(next) = account.next {
            assert!(number >= next, "message {number} came twice or late");
            let may_skip = account.has_lost || self.wants[subscriber] != Want::Everything;
            assert!(number == next || may_skip, "message {next} is missing");
            // The count may start anew after a loss, which has been reported.
            let is_counted = !self.stock && !account.has_lost;
            assert!(
                !is_counted || skipped as usize == number - next,
                "{skipped} skipped before {number}, after {next}"
            );
        }
        account.delivered.insert(number);
        (account.next, account.has_lost) = (Some(number + 1), false);
    }

    /// `is_mid_message` says that the publisher has begun a message and not finished it.
    pub fn publisher_event(&mut self, event: Event, is_mid_message: bool) {
        if self.traces {
            println!("at the publisher: {event:?}");
        }
        let (session, address) =
            (event.peer.session, event.peer.address.socket().expect("a socket"));
        let (subscriber, count) = (usize::from(address.port()), self.next_number(session));
        let account = self.accounts.entry((subscriber, session)).or_default();
        let owed_from = account
            .owed_from
            .take()
            .filter(|_| self.wants[subscriber] == Want::Everything && !account.is_excused);
        match event.kind {
            EventKind::Arrived => account.owed_from = Some(count + usize::from(is_mid_message)),
            EventKind::Lost(cause) => self.publisher_losses.push(cause),
            EventKind::Left => {
                let missing =
                    (owed_from.unwrap_or(count)..count).find(|it| !account.delivered.contains(it));
                assert_eq!(missing, None, "a message was lost in silence");
            }
        }
    }

    pub fn subscriber_event(&mut self, subscriber: usize, event: Event) {
        if self.traces {
            println!("at subscriber {subscriber}: {event:?}");
        }
        let account = self.accounts.entry((subscriber, event.peer.session)).or_default();
        match event.kind {
            EventKind::Arrived | EventKind::Left => {}
            EventKind::Lost(cause) => {
                (account.has_lost, account.is_excused) = (true, self.stock);
                self.subscriber_losses.push(cause);
            }
        }
    }

    pub fn new_subscriber(&mut self, subscriber: usize) {
        let accounts = self.accounts.iter_mut().filter(|((index, _), _)| *index == subscriber);
        accounts.for_each(|(_, account)| account.next = None);
    }

    /// A publisher that has closed has said what became of each of its subscribers.
    pub fn publisher_closed(&self, session: SessionId) {
        let is_open = |((_, id), account): (&(usize, SessionId), &Account)| {
            *id == session && account.owed_from.is_some()
        };
        assert!(!self.accounts.iter().any(is_open), "a subscriber was dropped in silence");
    }
}
