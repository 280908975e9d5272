//! A long run with loss, kills and joins. `NDWIRE_SOAK_SECONDS` says how long.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use ndwire_frame::ndarray::Array2;
use ndwire_params::{Model, UpdaterSpec};
use ndwire_testkit::{Faults, Relay};

use crate::restarts::{COLUMNS, connect, lasting_address, open, row_level, serve};
use crate::support::*;

/// A shorter run has too few samples to tell growth from noise.
const LEAST_FOR_TRENDS: Duration = Duration::from_secs(600);
const PAUSE: Duration = Duration::from_millis(10);

/// Its resident KiB and its open descriptors.
fn usage(process: u32) -> [usize; 2] {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    let descriptors = std::fs::read_dir(format!("/proc/{process}/fd")).unwrap().count();
    [resident.trim_end_matches("kB").trim().parse().unwrap(), descriptors]
}

/// Compares the medians of the second quarter and of the last.
fn check_trend(what: &str, samples: Vec<usize>, slack: usize, is_judged: bool) {
    let [early, late] = [1, 3].map(|quarter| {
        let mut part =
            samples[samples.len() * quarter / 4..samples.len() * (quarter + 1) / 4].to_vec();
        part.sort_unstable();
        part.get(part.len() / 2).copied().unwrap_or(0)
    });
    println!("{what}: {early}, then {late}");
    assert!(!is_judged || late <= early + early / 10 + slack, "{what} has grown");
}

#[test]
#[ignore = "it takes 20 s, and for its trends 10 minutes or more; tools/test --all runs it briefly"]
fn sums_are_exact_and_nothing_grows() {
    let span = Duration::from_secs(
        std::env::var("NDWIRE_SOAK_SECONDS").map_or(20, |it| it.parse().unwrap()),
    );
    let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(3));
    let addresses = [0; 3].map(|_| lasting_address(&mut random));
    let start = |node: usize| serve(addresses[node], &folder.path().join(node.to_string()));
    let mut nodes = [0, 1, 2].map(|node| Some(start(node)));
    let paths = addresses.map(|it| {
        Relay::start(it, Faults { loss: 0.02, loss_after_loss: 0.02, ..Faults::HOSTILE }, 1)
    });
    let [local, udp, lossy] = [
        list("", &addresses),
        list("udp://", &addresses),
        list("udp://", &paths.each_ref().map(Relay::address)),
    ];
    let join = |servers: &str, worker| {
        let client = connect(servers, Some(worker));
        let sync = UpdaterSpec::sync(NonZeroU32::MIN);
        let mut models = [open(&client, "async", UpdaterSpec::Async), open(&client, "sync", sync)];
        models[1].join().unwrap();
        models
    };
    let (is_over, ones) = (AtomicBool::new(false), Array2::<i64>::ones((1, COLUMNS)));
    let going = || (0..).take_while(|_| !is_over.load(Ordering::Relaxed));
    let round = |models: &mut [Model; 2], worker, count: u64| {
        for model in models {
            model.push_rows("", &[worker], &ones).unwrap();
            assert_eq!(row_level(model, worker), count);
        }
        thread::sleep(PAUSE);
    };
    let file = folder.path().join("ones.npy").display().to_string();
    round(&mut join(&local, 3), 3, 1);
    join(&local, 3)[1].leave().unwrap();
    assert!(
        Process::start(&["pull", &local, "async", "--rows=3", "--out", &file])
            .0
            .wait()
            .unwrap()
            .success()
    );

    let (mut samples, mut kills) = (Vec::new(), 0);
    let counts = thread::scope(|scope| {
        let steady = [(0, &local), (1, &lossy)].map(|(worker, servers)| {
            let (join, going, round) = (&join, &going, &round);
            scope.spawn(move || {
                let mut models = join(servers, worker);
                let count = going().map(|done| round(&mut models, worker, done + 1)).count();
                models[1].leave().map(|()| count as u64).unwrap()
            })
        });
        // It comes as a new client, follows, works a little, and leaves.
        let visitor = scope.spawn(|| {
            let visits = going().map(|visit: u64| {
                let mut models = join([&local, &udp][visit as usize % 2], 2);
                let mut follower = models[0].follow().unwrap();
                (1..=5).for_each(|step| round(&mut models, 2, visit * 5 + step));
                follower.next_version(PATIENCE).unwrap().unwrap();
                models[1].leave().unwrap();
                thread::sleep(PAUSE * 50);
            });
            visits.count() as u64 * 5
        });
        // Each of its pushes is killed at some moment, and repeated for the same pass.
        let unlucky = scope.spawn(|| {
            let pushes = going().map(|done: u64| {
                let (servers, pass) =
                    ([&local, &udp][done as usize % 2], format!("--pass={}", done + 1));
                let push = || {
                    Process::start(&[
                        "push",
                        servers,
                        "async",
                        &file,
                        "--rows=3",
                        "--worker=3",
                        &pass,
                        "--timeout=120",
                    ])
                };
                let doomed = push();
                thread::sleep(Duration::from_millis(done * 7 % 60));
                drop(doomed);
                assert!(push().0.wait().unwrap().success());
                thread::sleep(PAUSE * 100);
            });
            pushes.count() as u64 + 1
        });

        // The first node lives throughout, so that it can show a leak.
        let (began, survivor) = (Instant::now(), nodes[0].as_ref().unwrap().0.id());
        let workers = Vec::from_iter(steady.into_iter().chain([visitor, unlucky]));
        while began.elapsed() < span && !workers.iter().any(|it| it.is_finished()) {
            thread::sleep(Duration::from_secs(1));
            // The lossy paths keep a socket for each connection that they have ever seen.
            let ([resident, descriptors], of_paths) =
                (usage(std::process::id()), paths.iter().map(Relay::clients).sum::<usize>());
            samples.push([usage(survivor), [resident, descriptors.saturating_sub(of_paths)]]);
            if random.u8(..10) == 0 {
                let victim = random.usize(1..3);
                nodes[victim] = None;
                nodes[victim] = Some(start(victim));
                kills += 1;
            }
        }
        is_over.store(true, Ordering::Relaxed);
        Vec::from_iter(workers.into_iter().map(|it| it.join().unwrap()))
    });

    for (name, last) in [("async", counts[3]), ("sync", 1)] {
        let mut model = connect(&local, None).open(name).unwrap();
        assert_eq!(
            [0, 1, 2, 3].map(|row| row_level(&mut model, row)),
            [counts[0], counts[1], counts[2], last]
        );
    }
    let dropped: u64 = paths.iter().map(|path| path.counters().dropped).sum();
    println!("rounds {counts:?}, {kills} nodes killed, {dropped} datagrams dropped");
    let trends = [
        ("the node's KiB", 0, 0, 4096),
        ("its descriptors", 0, 1, 12),
        ("the clients' KiB", 1, 0, 8192),
        ("their descriptors", 1, 1, 24),
    ];
    for (what, process, figure, slack) in trends {
        check_trend(
            what,
            samples.iter().map(|it| it[process][figure]).collect(),
            slack,
            span >= LEAST_FOR_TRENDS,
        );
    }
}
