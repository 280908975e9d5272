//! Who competes, and the tunings that each may try.

use std::fs;

use peers_end::{CongestionControl, Cores, Medium, Tuning};

pub const MTU: usize = 1408;
const LARGEST_MTU: usize = 65_504;
const MIB: usize = 1 << 20;
/// With its default of 10 ms, Aeron stalls whenever a retransmission is lost too.
const SHORT_RETRANSMIT_LINGER_US: u64 = 100;

/// They keep glibc from mapping each large message afresh, which would cost a peer that allocates
/// its messages a page fault for every 4 KiB.
const KEEP_MEMORY: &[(&str, &str)] = &[
    ("MALLOC_MMAP_MAX_", "0"),
    ("MALLOC_TRIM_THRESHOLD_", "4294967296"),
    ("MALLOC_ARENA_MAX", "1"),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Program {
    /// A package in `contestants`.
    Rust(&'static str),
    /// A module in `python`.
    Python(&'static str),
    /// The same, under the interpreter of `--baseline-python`.
    BaselinePython(&'static str),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// ndwire, which the row measures.
    Subject,
    /// Something else that does the whole job.
    Peer,
    /// For context only: ndwire called in another way, or a floor that skips part of the job.
    Reference,
}

#[derive(Clone)]
pub struct Contestant {
    pub name: &'static str,
    pub program: Program,
    pub role: Role,
    pub environment: &'static [(&'static str, &'static str)],
    /// A short trial of each picks the best.
    pub tunings: Vec<Tuning>,
}

impl Contestant {
    fn new(name: &'static str, program: Program, tuning: Tuning) -> Self {
        Self { name, program, role: Role::Peer, environment: &[], tunings: vec![tuning] }
    }

    pub fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    /// Tries each tuning so far with each of `values`.
    fn trying<T: Copy>(mut self, values: &[T], set: impl Fn(&mut Tuning, T)) -> Self {
        let pairs =
            self.tunings.iter().flat_map(|&tuning| values.iter().map(move |&it| (tuning, it)));
        self.tunings = Vec::from_iter(pairs.map(|(mut tuning, value)| {
            set(&mut tuning, value);
            tuning
        }));
        self
    }

    fn over(self, media: &[Medium]) -> Self {
        self.trying(media, |tuning, medium| tuning.medium = medium)
    }

    pub fn on(self, cores: &[Cores]) -> Self {
        self.trying(cores, |tuning, cores| tuning.cores = cores)
    }

    fn with_queues(self, lens: &[usize]) -> Self {
        self.trying(lens, |tuning, len| tuning.queue_len = Some(len))
    }

    /// ndwire spins, at least briefly, in every row.
    fn blocking_or_polling(self) -> Self {
        self.trying(&[false, true], |tuning, spins| tuning.spins = spins)
    }

    /// For Aeron under loss.
    pub fn with_retransmit_lingers(self) -> Self {
        self.trying(&[Some(SHORT_RETRANSMIT_LINGER_US), None], |tuning, linger_us| {
            tuning.retransmit_linger_us = linger_us;
        })
    }

    fn keeping_memory(self) -> Self {
        Self { environment: KEEP_MEMORY, ..self }
    }

    /// Whether it may run only where there is no network to reach.
    pub fn needs_private_network(&self) -> bool {
        self.name == "ray"
    }
}

fn sleeping(medium: Medium) -> Tuning {
    Tuning {
        medium,
        cores: Cores::Apart,
        spins: false,
        mtu: None,
        queue_len: None,
        retransmit_linger_us: None,
        congestion_control: None,
    }
}

fn spinning(medium: Medium) -> Tuning {
    Tuning { spins: true, mtu: (medium == Medium::Udp).then_some(MTU), ..sleeping(medium) }
}

/// A queue that stays in the cache, and one that rides out a stall.
fn queues(size: usize) -> [usize; 2] {
    if size < MIB { [1024 * size, 65_536 * size] } else { [2 * size, 8 * size] }
}

/// Likewise for Aeron, whose term must hold eight messages.
fn terms(size: usize) -> Vec<usize> {
    let mut lens = Vec::from([MIB / 4, 4 * MIB, 16 * MIB].map(|len| len.max(8 * size)));
    lens.dedup();
    lens
}

pub fn ndwire(medium: Medium) -> Contestant {
    Contestant::new("ndwire", Program::Rust("peer-ndwire"), spinning(medium))
        .with_role(Role::Subject)
}

/// On its defaults, as the Python module is.
pub fn ndwire_from_rust(name: &'static str, medium: Medium) -> Contestant {
    Contestant::new(name, Program::Rust("peer-ndwire"), sleeping(medium)).with_role(Role::Subject)
}

pub fn ndwire_from_python(name: &'static str, medium: Medium) -> Contestant {
    Contestant::new(name, Program::Python("with_ndwire"), sleeping(medium)).with_role(Role::Subject)
}

/// The counterpart, in another installed build, of a row's first contestant if that is in Python.
pub fn baseline(subject: &Contestant) -> Option<Contestant> {
    let Program::Python(module) = subject.program else { return None };
    let program = Program::BaselinePython(module);
    Some(Contestant { name: "baseline", program, role: Role::Reference, ..subject.clone() })
}

pub fn sockets() -> Contestant {
    Contestant::new("sockets", Program::Rust("peer-bare"), spinning(Medium::Udp))
        .with_role(Role::Reference)
}

/// With CUBIC and with BBR, as far as the kernel offers them to this user.
pub fn tcp() -> Contestant {
    let list = if rustix::process::geteuid().is_root() { "available" } else { "allowed" };
    let path = format!("/proc/sys/net/ipv4/tcp_{list}_congestion_control");
    let offered = fs::read_to_string(path).unwrap_or_default();
    let mut algorithms = vec![CongestionControl::Cubic, CongestionControl::Bbr];
    algorithms.retain(|it| offered.split_whitespace().any(|name| name == it.name()));
    let tcp = Contestant::new("tcp", Program::Rust("peer-bare"), sleeping(Medium::Tcp));
    match algorithms.is_empty() {
        true => tcp,
        false => tcp.trying(&algorithms, |tuning, it| tuning.congestion_control = Some(it)),
    }
    .blocking_or_polling()
}

pub fn plain_loop(name: &'static str) -> Contestant {
    Contestant::new(name, Program::Rust("peer-bare"), sleeping(Medium::Memory))
}

pub fn aeron_udp(size: usize) -> Contestant {
    Contestant::new("aeron", Program::Rust("peer-aeron"), spinning(Medium::Udp))
        .with_queues(&terms(size))
}

pub fn aeron_at_best_mtu(size: usize) -> Contestant {
    Contestant { name: "aeron-best-mtu", ..aeron_udp(size) }.trying(
        &[8192, 16_384, 32_768, LARGEST_MTU],
        |tuning, mtu| {
            tuning.mtu = tuning.queue_len.map(|term_len| mtu.min(term_len / 8));
        },
    )
}

pub fn aeron_ipc(size: usize) -> Contestant {
    Contestant::new("aeron", Program::Rust("peer-aeron"), spinning(Medium::Memory)).trying(
        &terms(size),
        |tuning, term_len| {
            (tuning.queue_len, tuning.mtu) = (Some(term_len), Some(LARGEST_MTU.min(term_len / 8)));
        },
    )
}

pub fn iceoryx2(size: usize) -> Contestant {
    let lens = if size < MIB { [2, 64, 1024] } else { [1, 2, 8] }.map(|depth| depth * size);
    Contestant::new("iceoryx2", Program::Rust("peer-iceoryx2"), spinning(Medium::Memory))
        .with_queues(&lens)
}

/// A peer with I/O threads of its own, to which a caller that polls yields its core.
fn threaded(name: &'static str, package: &'static str, medium: Medium, size: usize) -> Contestant {
    Contestant::new(name, Program::Rust(package), sleeping(medium))
        .keeping_memory()
        .with_queues(&queues(size))
        .on(&[Cores::Apart, Cores::Free])
        .blocking_or_polling()
}

pub fn zeromq(size: usize) -> Contestant {
    threaded("zeromq", "peer-zeromq", Medium::Tcp, size).over(&[Medium::Tcp, Medium::Unix])
}

pub fn zenoh(size: usize) -> Contestant {
    threaded("zenoh", "peer-zenoh", Medium::Tcp, size).over(&[Medium::Tcp, Medium::Unix])
}

pub fn zenoh_shm(size: usize) -> Contestant {
    threaded("zenoh-shm", "peer-zenoh", Medium::Memory, size)
}

pub fn python_peers() -> [Contestant; 3] {
    let peer = |name, module, medium| {
        Contestant::new(name, Program::Python(module), sleeping(medium)).keeping_memory()
    };
    let anywhere = [Cores::Apart, Cores::Together, Cores::Free];
    [
        peer("gloo", "with_gloo", Medium::Tcp).on(&anywhere),
        peer("pyzmq", "with_pyzmq", Medium::Tcp)
            .on(&anywhere)
            .over(&[Medium::Tcp, Medium::Unix])
            .blocking_or_polling(),
        peer("ray", "with_ray", Medium::Memory).on(&[Cores::Free]),
    ]
}

pub fn torch(name: &'static str) -> Contestant {
    Contestant::new(name, Program::Python("with_torch"), sleeping(Medium::Memory))
        .on(&[Cores::Free])
}
