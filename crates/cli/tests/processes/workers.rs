//! Many workers, and workers that are killed.

use std::num::NonZeroU32;
use std::thread;
use std::time::{Duration, Instant};

use ndwire_frame::Part;
use ndwire_frame::ndarray::Array1;
use ndwire_params::function::Statistic;
use ndwire_params::{Client, ClientOptions, Model, RuleSpec, Training, UpdaterSpec, WorkerId};
use ndwire_testkit::{Bottleneck, Faults, Relay};

use crate::support::*;

fn join(servers: &str, worker: u32, workers: u32, len: usize) -> Model {
    let options = ClientOptions {
        worker: Some(WorkerId(worker.into())),
        timeout: PATIENCE,
        ..ClientOptions::default()
    };
    let training =
        Training::new(UpdaterSpec::sync(NonZeroU32::new(workers).unwrap()), RuleSpec::Add);
    let client = Client::connect(servers, &options).unwrap();
    client.create("w", &[Part::new("", &Array1::<i64>::zeros(len))], training).unwrap()
}

/// Every other worker uses UDP. Each checks every element of every version.
fn train(workers: u32, passes: i64) {
    const LEN: usize = 9001;
    let (_nodes, addresses) = start_nodes(4);
    let total = i64::from(workers * (workers + 1) / 2);
    thread::scope(|scope| {
        for worker in 0..workers {
            let servers = list(["", "udp://"][worker as usize % 2], &addresses);
            scope.spawn(move || {
                let mut model = join(&servers, worker, workers, LEN);
                let update =
                    Array1::from_iter((1..=LEN as i64).map(|at| at * i64::from(worker + 1)));
                for pass in 1..=passes {
                    let version = model.push_pull(&[Part::new("", &update)]).unwrap();
                    let values = version.single().unwrap().as_slice::<i64>().unwrap();
                    assert_eq!(version.number(), pass as u64);
                    assert!(values.iter().zip(1..).all(|(&value, at)| value == at * total * pass));
                }
            });
        }
    });
    let nodes = Client::connect(&list("", &addresses), &ClientOptions::default())
        .unwrap()
        .status()
        .unwrap();
    assert!(nodes.iter().all(|node| node.models[0].version == passes as u64));
}

#[test]
fn a_few_workers_on_four_nodes_get_the_exact_sum() {
    train(6, 50);
}

#[test]
#[ignore = "it takes half a minute; tools/test --all runs it"]
fn thirty_two_workers_on_four_nodes_get_the_exact_sum_of_a_thousand_passes() {
    train(32, 1000);
}

#[test]
fn no_part_of_a_push_is_seen_if_its_worker_is_killed_on_the_way_to_any_node() {
    const LEN: usize = 600_000;
    let ((_nodes, addresses), folder) = (start_nodes(3), tempfile::tempdir().unwrap());
    let (servers, file) = (list("", &addresses), folder.path().join("ones.npy"));
    let (mut model, file) = (join(&servers, 0, 1, LEN), file.to_str().unwrap());
    model.push(&[Part::new("", &Array1::<i64>::ones(LEN))]).unwrap();
    assert!(Process::start(&["pull", &servers, "w", "--out", file]).0.wait().unwrap().success());

    for victim in 0..3 {
        // Its share needs over a thousand datagrams, and the path takes ten seconds for them.
        let bottleneck = Some(Bottleneck { bytes_per_s: 150e3, queue_len: 64 << 10 });
        let path = Relay::start(addresses[victim], Faults { bottleneck, ..Faults::default() }, 1);
        let mut ways = addresses.clone();
        ways[victim] = path.address();
        let worker = Process::start(&["push", &list("", &ways), "w", file, "--worker=0"]);
        let start = Instant::now();
        while path.counters().offered < 150 {
            assert!(start.elapsed() < PATIENCE, "it never began");
            thread::sleep(Duration::from_millis(1));
        }
        drop(worker);
        assert_eq!(model.aggregate("", Statistic::Max).unwrap(), 1.into());
    }
    assert!(
        Process::start(&["push", &servers, "w", file, "--worker=0", "--pass=1"])
            .0
            .wait()
            .unwrap()
            .success()
    );
    let extremes = [Statistic::Min, Statistic::Max].map(|it| model.aggregate("", it).unwrap());
    assert_eq!((extremes, model.version()), ([2.into(); 2], 2));
}
