//! Nodes with data folders that are killed under pushing workers.

use std::net::{SocketAddr, UdpSocket};
use std::num::NonZeroU32;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use ndwire_frame::DType;
use ndwire_frame::ndarray::Array2;
use ndwire_params::function::Statistic;
use ndwire_params::{
    Client, ClientOptions, Model, ModelSpec, RuleSpec, TensorSpec, Training, UpdaterSpec, WorkerId,
};

use crate::support::*;

const WORKERS: usize = 4;
pub const COLUMNS: usize = 600;

pub fn serve(address: SocketAddr, folder: &Path) -> Process {
    let (listen, data) = (format!("--listen={address}"), format!("--data={}", folder.display()));
    Process::start(&["serve", &listen, &data, "--max-journal=200kB", "--json"])
}

/// Below the ports that the kernel hands out, so that no client takes one while its node is down.
pub fn lasting_address(random: &mut fastrand::Rng) -> SocketAddr {
    let mut tries =
        std::iter::repeat_with(|| UdpSocket::bind(("127.0.0.1", random.u16(20_000..30_000))));
    tries.find_map(|socket| socket.ok()?.local_addr().ok()).unwrap()
}

pub fn connect(servers: &str, worker: Option<u64>) -> Client {
    let mut options = ClientOptions {
        worker: worker.map(WorkerId),
        timeout: PATIENCE,
        ..ClientOptions::default()
    };
    options.transport.peer_timeout = Duration::from_secs(1);
    Client::connect(servers, &options).unwrap()
}

/// Each worker has a row of its own, which lies on all nodes.
pub fn open(client: &Client, name: &str, updater: UpdaterSpec) -> Model {
    let tensor =
        TensorSpec::new("", DType::I64, &[WORKERS, COLUMNS]).with_blocks(WORKERS, COLUMNS / 3);
    let training = Training::new(updater, RuleSpec::Add);
    client.create_with(name, &ModelSpec { tensors: vec![tensor], training }, &[]).unwrap()
}

pub fn row_level(model: &mut Model, row: u64) -> u64 {
    let values = model.pull_rows("", &[row]).unwrap();
    let values = values.as_slice::<i64>().unwrap();
    assert!(values.iter().all(|&value| value == values[0]), "the nodes disagree");
    values[0] as u64
}

fn survive(kills: usize, seed: u64) {
    let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(seed));
    let addresses = [0; 3].map(|_| lasting_address(&mut random));
    let start = |node: usize| serve(addresses[node], &folder.path().join(node.to_string()));
    let mut nodes = [0, 1, 2].map(|node| Some(start(node)));
    let sync = UpdaterSpec::sync(NonZeroU32::new(WORKERS as u32).unwrap());
    let (is_over, rounds) = (AtomicBool::new(false), AtomicU64::new(0));

    let acknowledged = thread::scope(|scope| {
        let workers = Vec::from_iter((0..WORKERS as u64).map(|worker| {
            let client =
                connect(&list(["", "udp://"][worker as usize % 2], &addresses), Some(worker));
            let (sync, is_over, rounds) = (sync.clone(), &is_over, &rounds);
            scope.spawn(move || {
                let mut models =
                    [open(&client, "async", UpdaterSpec::Async), open(&client, "sync", sync)];
                let (ones, mut count) = (Array2::<i64>::ones((1, COLUMNS)), 0);
                while !is_over.load(Ordering::Relaxed) {
                    count += 1;
                    for model in &mut models {
                        model.push_rows("", &[worker], &ones).unwrap();
                        // In the other rounds its pushes to the sync model are early.
                        if count % 3 == 0 {
                            assert_eq!(row_level(model, worker), count);
                        }
                    }
                    rounds.fetch_add(1, Ordering::Relaxed);
                }
                models[1].leave().unwrap();
                count
            })
        }));
        for _ in 0..kills {
            // Some kills follow each other closely, and hit a node that is still recovering.
            let (seen, began) = (rounds.load(Ordering::Relaxed), Instant::now());
            let awaited = seen + if random.u8(..4) == 0 { 0 } else { random.u64(1..30) };
            while rounds.load(Ordering::Relaxed) < awaited
                && began.elapsed() < PATIENCE
                && !workers.iter().any(|it| it.is_finished())
            {
                thread::sleep(Duration::from_millis(1));
            }
            thread::sleep(Duration::from_micros(random.u64(..10_000)));
            let victim = random.usize(..3);
            let status = nodes[victim].take().unwrap().0.try_wait().unwrap();
            is_over.store(status.is_some(), Ordering::Relaxed);
            assert_eq!(status, None, "node {victim} had ended by itself");
            nodes[victim] = Some(start(victim));
        }
        is_over.store(true, Ordering::Relaxed);
        Vec::from_iter(workers.into_iter().map(|it| it.join().unwrap()))
    });

    nodes.fill_with(|| None);
    let _nodes = [0, 1, 2].map(start);
    let total = acknowledged.iter().sum::<u64>();
    assert!(total > kills as u64);
    for (name, version) in [("async", total), ("sync", *acknowledged.iter().max().unwrap())] {
        let mut model = connect(&list("", &addresses), None).open(name).unwrap();
        assert_eq!(
            Vec::from_iter((0..WORKERS as u64).map(|row| row_level(&mut model, row))),
            acknowledged
        );
        let sum = model.aggregate("", Statistic::Sum).unwrap();
        assert_eq!((sum, model.version()), ((total * COLUMNS as u64).into(), version));
    }
}

#[test]
fn every_acknowledged_push_is_there_once_after_a_few_kills() {
    survive(8, 1);
}

#[test]
#[ignore = "it takes minutes; tools/test --all runs it"]
fn every_acknowledged_push_is_there_once_after_two_hundred_kills() {
    survive(200, 2);
}
