use std::time::Duration;

use ndwire_testkit::{free_address, pattern};
use ndwire_transport::{Channel, Event, Incoming, Key, Options, Publication, Subscription};

/// Long enough for a busy machine: no test should ever reach it.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// For a wait that is meant to time out.
pub const MOMENT: Duration = Duration::from_millis(100);

/// Makes a test of each function for each kind of channel.
macro_rules! on_channels {
    ([] $($test:ident,)*) => {};
    ([multicast $(, $rest:ident)*] $($test:ident,)*) => {
        mod multicast {
            $(#[test]
            #[ignore = "needs root, for a network namespace; tools/test --all runs it"]
            fn $test() { super::$test(super::Place::multicast()) })*
        }
        on_channels!([$($rest),*] $($test,)*);
    };
    ([$kind:ident $(, $rest:ident)*] $($test:ident,)*) => {
        mod $kind {
            $(#[test] fn $test() { super::$test(super::Place::$kind()) })*
        }
        on_channels!([$($rest),*] $($test,)*);
    };
}
pub(crate) use on_channels;

/// A channel and the options that both ends use.
#[derive(Clone)]
pub struct Place {
    pub channel: Channel,
    pub options: Options,
}

impl Place {
    pub fn new(channel: &str) -> Self {
        Self { channel: channel.parse().unwrap(), options: Options::default() }
    }

    pub fn udp() -> Self {
        Self::new(&format!("udp://{}", free_address()))
    }

    pub fn fanout() -> Self {
        Self::new(&format!("fanout://{}", free_address()))
    }

    /// Moves this thread, and those that it starts, to a network of their own.
    pub fn multicast() -> Self {
        ndwire_testkit::enter_private_network();
        Self::new("udp://239.1.2.3:7000")
            .with(|it| (it.plaintext, it.interface) = (true, "127.0.0.1".parse().ok()))
    }

    pub fn ipc() -> Self {
        Self::new(&format!("ipc://test-{}", ndwire_transport::random_id()))
    }

    pub fn keyed_udp() -> Self {
        Self::udp().keyed(Some(1))
    }

    pub fn keyed_fanout() -> Self {
        Self::fanout().keyed(Some(1))
    }

    pub fn keyed_ipc() -> Self {
        Self::ipc().keyed(Some(1))
    }

    /// With the key that is this byte throughout, or with none.
    pub fn keyed(self, byte: Option<u8>) -> Self {
        self.with(|it| it.key = byte.map(|byte| Key::from_bytes(&[byte; 32])))
    }

    pub fn with(mut self, change: impl FnOnce(&mut Options)) -> Self {
        change(&mut self.options);
        self
    }

    pub fn publish(&self) -> Publication {
        Publication::open_with(&self.channel, 1, &self.options).unwrap()
    }

    pub fn subscribe(&self) -> Subscription {
        Subscription::open_with(&self.channel, 1, &self.options).unwrap()
    }

    pub fn connect(&self) -> (Publication, Subscription) {
        let (subscription, mut publication) = (self.subscribe(), self.publish());
        publication.wait_for(1, PATIENCE).unwrap();
        (publication, subscription)
    }
}

/// Lengths around each threshold of the transport, in a fixed shuffle.
pub fn assorted_lens(seed: u64, count: usize, longest: usize) -> Vec<usize> {
    let edges = [
        0,
        1,
        32,
        48,
        49,
        1376,
        1377,
        2752,
        4096,
        4097,
        16_384,
        16_385,
        64_768,
        65_536,
        131_072,
        1 << 20,
    ];
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut pick = || match rng.u8(..4) {
        0 => edges[rng.usize(..edges.len())],
        1 => rng.usize(..=longest),
        _ => rng.usize(..3000),
    };
    (0..count).map(|_| pick().min(longest)).collect()
}

pub fn send_all(publication: &mut Publication, lens: &[usize]) {
    for (index, &len) in lens.iter().enumerate() {
        publication.send(&pattern(index as u64, len), PATIENCE).unwrap();
    }
}

pub fn expect_all(subscription: &mut Subscription, lens: &[usize]) {
    for (index, &len) in lens.iter().enumerate() {
        let message = subscription.recv(PATIENCE).unwrap();
        assert!(message[..] == pattern(index as u64, len), "message {index} of {len} bytes");
        assert_eq!(message.as_ptr() as usize % 64, 0);
    }
}

pub fn next_event(subscription: &mut Subscription) -> Event {
    loop {
        if let Incoming::Event(event) = subscription.recv_incoming(PATIENCE).unwrap() {
            return event;
        }
    }
}

/// Retries `look` until it gives something.
pub fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let start = std::time::Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}
