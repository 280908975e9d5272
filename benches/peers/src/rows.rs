//! What is measured, against whom, and what ndwire must reach.

use peers_end::Cores::Free;
use peers_end::Medium::{Memory, Udp};
use peers_end::Work;

use crate::contestants::*;
use crate::figures::Metric::{self, Bytes, Messages, P50, P99};
use crate::targets::Need::{ExtraMicros, Times, Within};
use crate::targets::Target;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const PYTHON_PEERS: &[&str] = &["gloo", "pyzmq", "ray"];

/// What lies between the two ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Path {
    Loopback,
    /// Two test hosts, with datagrams of wire size unless the link `offloads`.
    Hosts {
        loss_percent: u32,
        offloads: bool,
    },
}

pub struct Row {
    pub name: String,
    pub work: Work,
    pub path: Path,
    pub size: usize,
    pub rate: Option<f64>,
    /// The first is the one that the ratios are of.
    pub contestants: Vec<Contestant>,
    pub targets: Vec<Target>,
}

impl Row {
    fn new(stem: &str, work: Work, size: usize, contestants: impl Into<Vec<Contestant>>) -> Self {
        let name = match size {
            MIB.. => format!("{stem}-{}MiB", size / MIB),
            KIB.. => format!("{stem}-{}KiB", size / KIB),
            _ => format!("{stem}-{size}B"),
        };
        let (contestants, targets) = (contestants.into(), Vec::new());
        Self { name, work, path: Path::Loopback, size, rate: None, contestants, targets }
    }

    fn wants(mut self, target: Target) -> Self {
        self.targets.push(target);
        self
    }

    fn beside_python_peers(mut self) -> Self {
        self.contestants.extend(python_peers());
        self
    }

    /// Trials pick a tuning by the first.
    pub fn metrics(&self) -> &'static [Metric] {
        match self.work {
            Work::RoundTrip => &[P50, P99],
            work if !work.is_stream() => &[P50],
            _ if self.size < KIB => &[Messages],
            _ => &[Bytes],
        }
    }
}

pub fn all() -> Vec<Row> {
    [udp(), hosts(), shared_memory(), parameter_server(), node(), binding()]
        .into_iter()
        .flatten()
        .collect()
}

fn udp() -> Vec<Row> {
    let stream = |size| {
        let all = [ndwire(Udp), aeron_udp(size), aeron_at_best_mtu(size), zeromq(size), tcp()];
        Row::new("udp-stream", Work::Stream, size, all)
    };
    let round_trip = |stem, size, times| {
        Row::new(stem, Work::RoundTrip, size, [ndwire(Udp), aeron_udp(size), sockets()])
            .wants(Target::new(P99, Times(times), &["aeron"]).or(Within(1.1), &["sockets"]))
    };
    let single = |size| {
        let mut row = round_trip("udp-round-trip", size, 1.0 / 0.75);
        row.contestants.push(tcp());
        row.wants(Target::new(P50, Within(1.1), &["sockets"]))
    };
    let paced = |stem, rate| {
        let mut row = Row { rate: Some(rate), ..round_trip(stem, 288, 2.0) };
        row.contestants.push(aeron_at_best_mtu(row.size));
        // Both ends would block if half a term held less than a paced run may have outstanding.
        for contestant in &mut row.contestants {
            contestant.tunings.retain(|it| it.queue_len.is_none_or(|len| len >= 4 * MIB));
        }
        row
    };
    vec![
        stream(MIB).wants(Target::new(Bytes, Times(15.0), &["aeron"])).wants(Target::new(
            Bytes,
            Times(2.0),
            &["aeron-best-mtu"],
        )),
        stream(32).wants(Target::new(Messages, Times(8.0), &["aeron"])).wants(Target::new(
            Messages,
            Times(8.0),
            &["zeromq"],
        )),
        single(32),
        single(288),
        paced("udp-paced-100k", 1e5),
        paced("udp-paced-1M", 1e6),
    ]
}

fn hosts() -> Vec<Row> {
    let row = |stem, work, size, loss_percent, offloads| {
        let mut aerons = vec![aeron_udp(size)];
        if offloads {
            aerons.push(aeron_at_best_mtu(size));
        }
        let mut row = Row::new(stem, work, size, [ndwire(Udp)]);
        if loss_percent > 0 {
            row.name += &format!("-loss-{loss_percent}");
            aerons = aerons.into_iter().map(Contestant::with_retransmit_lingers).collect();
        }
        row.contestants.extend(aerons.into_iter().chain([tcp()]));
        Row { path: Path::Hosts { loss_percent, offloads }, ..row }
    };
    let stream = |loss_percent| row("hosts-stream", Work::Stream, MIB, loss_percent, false);
    let offloaded = |loss_percent| row("hosts-offload", Work::Stream, MIB, loss_percent, true);
    vec![
        stream(0).wants(Target::new(Bytes, Times(3.5), &["aeron"])),
        stream(1),
        stream(5),
        row("hosts-round-trip", Work::RoundTrip, 32, 1, false),
        offloaded(0),
        offloaded(1),
    ]
}

fn shared_memory() -> Vec<Row> {
    let row = |stem, work, size| {
        Row::new(stem, work, size, [ndwire(Memory), aeron_ipc(size), iceoryx2(size)])
    };
    let large =
        |size| {
            let mut row = row("shm-stream", Work::Stream, size);
            row.contestants.extend([zeromq(size), zenoh(size), zenoh_shm(size)]);
            row.wants(Target::new(Bytes, Times(2.0), &["aeron", "zeromq", "zenoh"]))
                .wants(Target::new(Bytes, Times(1.0), &["iceoryx2", "zenoh-shm"]))
        };
    vec![
        row("shm-round-trip", Work::RoundTrip, 32).wants(Target::new(
            P50,
            Times(1.0),
            &["aeron", "iceoryx2"],
        )),
        row("shm-stream", Work::Stream, 32).wants(Target::new(
            Messages,
            Times(2.0),
            &["aeron", "iceoryx2"],
        )),
        large(MIB),
        large(8 * MIB),
    ]
}

/// ndwire from Python, through shared memory and over UDP.
fn from_python(stem: &str, work: Work, size: usize) -> Row {
    let ours = [ndwire_from_python("ndwire", Memory), ndwire_from_python("ndwire-udp", Udp)];
    Row::new(stem, work, size, ours)
}

impl Row {
    /// Adds the same calls from Rust. Python may cost 2 us for each of `calls` with a small
    /// array, and a tenth of the rate with a large one.
    fn beside_rust(mut self, calls: u32) -> Self {
        let need = if self.size < MIB { ExtraMicros { each: 2.0, calls } } else { Times(0.9) };
        let metric = self.metrics()[0];
        let from_rust = [ndwire_from_rust("rust", Memory), ndwire_from_rust("rust-udp", Udp)];
        self.contestants.extend(from_rust.map(|it| it.with_role(Role::Reference)));
        self.wants(Target::new(metric, need, &["rust"]))
            .wants(Target::new(metric, need, &["rust-udp"]).of("ndwire-udp"))
    }

    /// A node has threads for large work, so the kernel places it and its client.
    fn served(mut self, times: f64, times_over_udp: f64) -> Self {
        self.contestants = self.contestants.into_iter().map(|it| it.on(&[Free])).collect();
        self.beside_python_peers()
            .wants(Target::new(P50, Times(times), PYTHON_PEERS))
            .wants(Target::new(P50, Times(times_over_udp), PYTHON_PEERS).of("ndwire-udp"))
    }
}

fn parameter_server() -> Vec<Row> {
    let dense = |size| from_python("python-push-pull", Work::PushPull, size).beside_rust(1);
    let batch = from_python("python-rows", Work::Rows, 106_496 * 16 * size_of::<f32>());
    vec![
        dense(KIB).served(10.0, 5.0),
        dense(MIB).served(3.0, 1.1),
        dense(64 * MIB).served(2.0, 1.5),
        Row { name: "python-rows-106496".to_owned(), ..batch }.served(4.0, 3.0),
    ]
}

fn node() -> Vec<Row> {
    let row = |stem, work, [first, second]: [Contestant; 2]| {
        Row::new(
            stem,
            work,
            64 * MIB,
            [ndwire_from_rust("ndwire", Memory).on(&[Free]), first, second],
        )
    };
    let beside_loops = |stem, work| {
        row(stem, work, [plain_loop("loop"), plain_loop("loop-all-cores").on(&[Free])])
            .wants(Target::new(P50, Within(1.2), &["loop"]))
    };
    vec![
        beside_loops("node-add", Work::Add),
        beside_loops("node-sum", Work::Sum),
        row("node-adam", Work::Adam, [torch("torch"), torch("torch-fused")]).wants(Target::new(
            P50,
            Times(2.0),
            &["torch"],
        )),
    ]
}

fn binding() -> Vec<Row> {
    let stream = |size| from_python("python-stream", Work::ArrayStream, size).beside_rust(2);
    // Each end sends and receives.
    let round_trip = from_python("python-round-trip", Work::ArrayRoundTrip, 32).beside_rust(4);
    [round_trip, stream(MIB), stream(8 * MIB)].map(Row::beside_python_peers).into()
}
