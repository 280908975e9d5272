//! A subscription through shared memory.

mod greeter;

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use ndwire_protocol::{Event, EventKind, LossCause, Source, StreamId, Time};

use self::greeter::Greeter;
use super::door::{Door, Greeting, News};
use super::image::{DeliveryMode, Image};
use super::let_stores_land;
use super::probe::Peers;
use crate::link::Reads;
use crate::pool::Pool;
use crate::stats::Probe;
use crate::subscription::{Arriving, Item, MessageRef, Next, Payload};
use crate::wait::{Marks, Pacer, Pause, Stop, Wait};
use crate::{Endpoint, OpenError, Options, clock};

/// How often a spinning thread looks for a message between two looks at the clock.
const LOOKS_PER_PAUSE: usize = 32;
/// A look at a publisher's cursor takes that cache line from it, which stalls a burst. So after
/// this many short messages in one look, the next look keeps away for a time that grows with them.
const SHORTEST_BURST: u32 = 8;
const AWAY_PER_MESSAGE: Duration = Duration::from_nanos(50);
const AWAY: RangeInclusive<Duration> = Duration::from_micros(2)..=Duration::from_micros(8);
/// How long a close that drops messages waits for each publisher's process to notice, and how often
/// it looks.
const DEPARTURE_TIMEOUT: Duration = Duration::from_millis(500);
const DEPARTURE_POLL_INTERVAL: Duration = Duration::from_micros(50);

enum Change {
    Came(Box<Image>),
    Parted(u64),
    Refused(Event),
}

pub(crate) struct Reader {
    images: Vec<Image>,
    /// Comes before anything in the images.
    ready: VecDeque<Item>,
    /// The image that is being read.
    turn: usize,
    /// The short messages that were lent since the last look, and when a look last ended a burst.
    burst: (u32, Time),
    mode: DeliveryMode,
    /// What the user has yet to acknowledge of the images that have ended, oldest first.
    unacknowledged_counts: Vec<(Source, u64)>,
    /// The messages of those images that the user can no longer take.
    untaken_count: u64,
    news: Arc<News<Change>>,
    peers: Arc<Peers>,
    door: Option<Door>,
    pool: Arc<Pool>,
    pacer: Pacer,
}

impl Reader {
    pub fn open(name: &str, stream: StreamId, options: &Options) -> Result<Self, OpenError> {
        let mode = match (options.latest, options.acknowledges_manually()) {
            (true, _) => DeliveryMode::Latest,
            (false, true) => DeliveryMode::ManualAcknowledgement,
            (false, false) => DeliveryMode::Automatic,
        };
        let (news, greeting) = (News::new()?, Greeting::for_subscriber(options));
        let peers = Peers::new(stream);
        let door = Door::open(
            name,
            stream,
            options.key.as_ref(),
            Greeter {
                stream,
                greeting,
                mode,
                is_copy_on_write: options.copy_on_write,
                news: news.clone(),
                connections: Vec::new(),
                peers: peers.clone(),
            },
        )?;
        let (images, ready) = Default::default();
        Ok(Self {
            images,
            ready,
            turn: 0,
            burst: (0, Time::ZERO),
            mode,
            unacknowledged_counts: Vec::new(),
            untaken_count: 0,
            news,
            peers,
            door: Some(door),
            pool: Pool::new(),
            pacer: Pacer::new(options),
        })
    }

    #[cold]
    fn read_news(&mut self) {
        for change in self.news.take() {
            match change {
                Change::Came(image) => {
                    self.ready.push_back(Item::Event(Event {
                        peer: image.source,
                        kind: EventKind::Arrived,
                    }));
                    self.images.push(*image);
                }
                Change::Refused(event) => {
                    // A handshake can fail after its image was made. Until the news of its end
                    // follows, that image must not pass for a publisher that works.
                    for image in &mut self.images {
                        image.has_parted |= image.source.address == event.peer.address
                            && image.connection.control.first_number().is_none();
                    }
                    self.ready.push_back(Item::Event(event));
                }
                Change::Parted(id) => self
                    .images
                    .iter_mut()
                    .filter(|it| it.id == id)
                    .for_each(|it| it.has_parted = true),
            }
        }
    }

    #[inline(never)]
    fn let_burst_grow(&mut self, count: u32) {
        let until = self.burst.1 + (AWAY_PER_MESSAGE * count).clamp(*AWAY.start(), *AWAY.end());
        while self.burst.1 < until {
            self.burst.1 = clock::now();
        }
    }

    #[cold]
    fn report_endings(&mut self) {
        self.images.retain_mut(|image| {
            let Some(kind) = (!image.has_unread()).then(|| image.outcome()).flatten() else {
                return true;
            };
            self.ready.push_back(Item::Event(Event { peer: image.source, kind }));
            self.untaken_count += image.get_discarded_count();
            if let count @ 1.. = image.count_unacknowledged_messages() {
                self.unacknowledged_counts.push((image.source, count));
            }
            false
        });
    }

    #[inline]
    fn has_unread(&mut self) -> bool {
        while self.images.get(self.turn).is_some_and(|image| !image.has_unread()) {
            self.turn += 1;
        }
        self.turn < self.images.len() || !self.ready.is_empty()
    }

    /// Returns whether a message has come. Nothing may be unread.
    #[inline]
    fn spin(&mut self) -> bool {
        for _ in 0..LOOKS_PER_PAUSE {
            if let Some(turn) = self.images.iter_mut().position(Image::refresh) {
                self.turn = turn;
                return true;
            }
            // Without it, the processor has many looks under way that the news then spoils.
            std::hint::spin_loop();
        }
        false
    }

    /// Asks the publishers to ring the bell. Returns whether there is nothing to read as yet.
    fn ask_to_be_woken(&mut self) -> bool {
        self.read_news();
        self.images.iter().for_each(|image| image.connection.control.subscriber_sleeps().raise());
        let_stores_land();
        let known = self.images.len();
        !self.refresh() && self.images.len() == known
    }

    /// Ends the stream of the publisher `source`, which is told `reason`.
    pub fn disconnect_publisher(&mut self, source: &Source, reason: &str) {
        self.read_news();
        let images = self.images.iter_mut().filter(|image| image.source == *source);
        images.for_each(|image| image.fail(reason.to_owned()));
        self.news.bell.ring();
    }

    /// Leaves every publisher without keeping its messages, and counts those that were not taken.
    fn drop_images(&mut self) {
        self.door = None;
        self.read_news();
        let mut losing_connections = Vec::new();
        for mut image in std::mem::take(&mut self.images) {
            image.begin_to_leave();
            let count = image.discard_unread_messages() + image.count_unacknowledged_messages();
            self.untaken_count += count;
            losing_connections.extend((count > 0).then(|| image.connection.clone()));
        }
        // Only a flush looks at the shared memory for a departure. A send must fail too.
        let deadline = clock::now() + DEPARTURE_TIMEOUT;
        for connection in losing_connections {
            while !connection.control.is_departure_posted()
                && !connection.socket.has_hung_up()
                && clock::now() < deadline
            {
                std::thread::sleep(DEPARTURE_POLL_INTERVAL);
            }
        }
    }

    /// Moves all that has been written so far out of the ring.
    fn keep_unread(&mut self, mut image: Image) {
        // The first round ends what was known before.
        for _ in 0..2 {
            image.refresh();
            while let Some(next) = image.next() {
                let item = match next {
                    Next::Item(item) => item,
                    Next::Lent(it) => self.pool.copy_of(&it).map_or_else(
                        |error| {
                            Item::Event(Event {
                                peer: *it.source,
                                kind: EventKind::Lost(LossCause::Refused(error.to_string())),
                            })
                        },
                        |copy| Item::Message(Payload::Pooled(copy), *it.source, 0),
                    ),
                };
                self.ready.push_back(item);
            }
        }
        self.untaken_count += image.get_discarded_count();
        image.has_parted |=
            image.connection.log.ending().is_some() || image.connection.socket.has_hung_up();
        let event = image.outcome().map(|kind| Event { peer: image.source, kind });
        self.ready.extend(event.filter(Event::is_loss).map(Item::Event));
    }
}

impl Reads for Reader {
    fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    /// All images are refreshed together, so each gets its turn.
    #[inline]
    fn refresh(&mut self) -> bool {
        if self.has_unread() {
            return true;
        }
        if self.news.is_fresh() {
            self.read_news();
        }
        if let count @ SHORTEST_BURST.. = std::mem::take(&mut self.burst.0) {
            self.let_burst_grow(count);
        }
        let mut has_ending = false;
        for image in &mut self.images {
            has_ending |= !image.refresh() && image.is_over();
        }
        if has_ending {
            self.report_endings();
        }
        self.turn = 0;
        self.has_unread()
    }

    #[inline]
    fn next(&mut self) -> Option<Next<'_>> {
        if !self.ready.is_empty() {
            return self.ready.pop_front().map(Next::Item);
        }
        self.has_unread();
        self.images.get_mut(self.turn)?.next()
    }

    #[inline(always)]
    fn lend_run(&mut self, handler: impl FnMut(MessageRef<'_>) -> bool) {
        if let Some(image) = self.images.get_mut(self.turn).filter(|_| self.ready.is_empty()) {
            self.burst.0 = self.burst.0.saturating_add(image.lend_run(handler));
        }
    }

    #[inline]
    fn done_reading(&mut self) {
        self.images.iter_mut().for_each(Image::release);
    }

    #[inline]
    fn poll(&mut self) {}

    #[inline]
    fn pause(&mut self, wait: &mut Wait) -> Result<(), Stop> {
        // A reply can come sooner than the clock is read.
        if !wait.has_begun() && self.spin() {
            return Ok(());
        }
        match self.pacer.pause(wait, Marks::default())? {
            Pause::Spin => drop(self.spin()),
            Pause::Yield => self.pacer.yield_core(),
            Pause::SleepUntil(until) => {
                self.sleep(&[], until);
                self.pacer.woke(wait);
            }
        }
        Ok(())
    }

    fn activity(&self) -> u64 {
        0
    }

    fn sleep(&mut self, others: &[BorrowedFd<'_>], until: Time) {
        if self.ask_to_be_woken() {
            self.news.bell.sleep(others, until - clock::now());
        }
    }

    fn bell(&self) -> BorrowedFd<'_> {
        self.news.bell.as_fd()
    }

    fn arm(&mut self) {
        self.news.bell.silence();
        if !self.ask_to_be_woken() {
            self.news.bell.ring();
        }
    }

    fn leave(&mut self) {
        if self.mode == DeliveryMode::ManualAcknowledgement {
            return self.drop_images();
        }
        self.door = None;
        self.read_news();
        for image in std::mem::take(&mut self.images) {
            image.begin_to_leave();
            self.keep_unread(image);
        }
    }

    fn close(&mut self) -> u64 {
        self.drop_images();
        let kept_count = self.ready.drain(..).filter(|it| matches!(it, Item::Message(..))).count();
        let unacknowledged_count: u64 = self.unacknowledged_counts.drain(..).map(|it| it.1).sum();
        let count = self.untaken_count + unacknowledged_count + kept_count as u64;
        if self.mode == DeliveryMode::Latest { 0 } else { count }
    }

    fn acknowledge(&mut self, source: &Source, mut message_count: u64) {
        self.unacknowledged_counts.retain_mut(|(ended_source, count)| {
            let acknowledged_count =
                if ended_source == source { message_count.min(*count) } else { 0 };
            message_count -= acknowledged_count;
            *count -= acknowledged_count;
            *count > 0
        });
        for image in self.images.iter_mut().filter(|image| image.source == *source) {
            message_count -= image.acknowledge(message_count);
        }
    }

    fn publishers(&mut self) -> usize {
        self.read_news();
        self.images.iter().filter(|image| !image.has_parted).count()
    }

    fn has_unread_arrival(&mut self) -> bool {
        self.read_news();
        let is_arrival =
            |item: &Item| matches!(item, Item::Event(it) if it.kind == EventKind::Arrived);
        self.ready.iter().any(is_arrival)
    }

    fn arriving(&self) -> Vec<Arriving> {
        Vec::new()
    }

    fn probe(&self) -> Probe {
        self.peers.probe()
    }

    fn endpoint(&self) -> Option<&Endpoint> {
        None
    }
}
