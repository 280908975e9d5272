//! Nodes that are short of file descriptors, shared memory or address space.

use std::fs;

use ndwire_frame::ndarray::{Array1, Array2};
use ndwire_frame::{DType, Part};
use ndwire_params::{
    Adam, Client, ClientOptions, Error, Init, Model, ModelSpec, RefusalKind, RuleSpec, TensorSpec,
    Training, UpdaterSpec,
};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use tempfile::tempdir;

use crate::support::{PATIENCE, Process};

const CLIENT_COUNT: usize = 16;
const MIB: usize = 1 << 20;

fn connect(servers: &str) -> Client {
    Client::connect(servers, &ClientOptions { timeout: PATIENCE, ..ClientOptions::default() })
        .unwrap()
}

fn create(client: &Client, name: &str, tensor: TensorSpec, rule: RuleSpec) -> Result<Model, Error> {
    let training = Training::new(UpdaterSpec::Async, rule);
    client.create_with(name, &ModelSpec { tensors: vec![tensor], training }, &[])
}

/// Returns the sum of the pushes so far.
fn push_one(client: &Client, name: &str) -> i64 {
    let mut model =
        create(client, name, TensorSpec::new("", DType::I64, &[1]), RuleSpec::Add).unwrap();
    let version = model.push_pull(&[Part::new("", &Array1::<i64>::ones(1))]).unwrap();
    version.single().unwrap().as_slice().unwrap()[0]
}

fn assert_is_limit<T>(outcome: Result<T, Error>) {
    let error = outcome.err().expect("it was admitted");
    assert!(matches!(&error, Error::Refused(it) if it.kind == RefusalKind::Limit), "{error}");
}

/// The number of connections through shared memory, once each client has been served.
fn count_local_clients(limits: &str) -> usize {
    let mut node = Process::start_limited_node(limits, &[]);
    let (address, mut clients) = (node.address().to_string(), Vec::new());
    for count in 1..=CLIENT_COUNT {
        clients.push(connect(&address));
        assert_eq!(push_one(&clients[count - 1], "w"), count as i64);
    }
    clients[0].status().unwrap()[0].local_clients
}

#[test]
fn serve_raises_its_soft_limit_on_open_files() {
    assert_eq!(count_local_clients("-Sn 96"), CLIENT_COUNT);
}

#[test]
fn clients_use_udp_when_a_node_is_short_of_descriptors() {
    assert!((1..CLIENT_COUNT).contains(&count_local_clients("-n 96")));
}

#[test]
fn local_clients_give_way_to_others_when_descriptors_run_out() {
    let mut node = Process::start_limited_node("-n 64", &[]);
    let address = node.address();
    let local = connect(&address.to_string());
    push_one(&local, "w");
    let idle = Vec::from_iter((0..CLIENT_COUNT).map(|_| connect(&address.to_string())));
    let mut remote = Vec::new();
    while local.status().unwrap()[0].local_clients > 0 {
        remote.push(connect(&format!("udp://{address}")));
        assert_eq!(push_one(&remote[remote.len() - 1], "w"), remote.len() as i64 + 1);
    }
    assert_eq!(push_one(&idle[CLIENT_COUNT - 1], "w"), remote.len() as i64 + 2);
}

#[test]
fn a_node_without_any_descriptor_goes_on_storing() {
    const LIMIT: usize = 64;
    let directory = tempdir().unwrap();
    let flags = ["--max-journal=0", "--http=0", "--data", directory.path().to_str().unwrap()];
    let mut node = Process::start_limited_node(&format!("-n {LIMIT}"), &flags);
    let address = node.address();
    let writer = connect(&format!("udp://{address}"));
    writer.status().unwrap();
    // Every descriptor below the new limit is in use.
    let is_free =
        |number: &u64| fs::symlink_metadata(format!("/proc/{}/fd/{number}", node.0.id())).is_err();
    let limit = Rlimit { current: (0..).find(is_free), maximum: Some(LIMIT as u64) };
    prlimit(Some(Pid::from_child(&node.0)), Resource::Nofile, limit).unwrap();

    push_one(&writer, "first");
    for name in (0..8).map(|index| format!("model {index}")) {
        (1..=3).for_each(|sum| assert_eq!(push_one(&writer, &name), sum));
    }
    writer.drop_model("first").unwrap();
    drop(node);
    let mut node = Process::start_limited_node(&format!("-n {LIMIT}"), &flags);
    let models = connect(&node.address().to_string()).status().unwrap().remove(0).models;
    assert_eq!(Vec::from_iter(models.iter().map(|it| it.version)), [3; 8]);
}

#[test]
fn a_reply_that_finds_no_shared_memory_comes_over_udp() {
    // The limit on the size of files bounds shared memory. The longer reply is written in the background.
    let mut node = Process::start_limited_node("-f 4096", &[]);
    let address = node.address().to_string();
    for len in [8 * MIB, 129 * MIB] {
        let (client, tensor) = (connect(&address), TensorSpec::new("", DType::U8, &[len]));
        let mut model = create(&client, &len.to_string(), tensor, RuleSpec::Add).unwrap();
        assert_eq!(model.pull().unwrap().single().unwrap().bytes().len(), len);
    }
}

/// Leaves a running node `len` more bytes of address space than it has mapped.
fn limit_address_space(node: &Process, len: usize) {
    let status = fs::read_to_string(format!("/proc/{}/status", node.0.id())).unwrap();
    let mapped_kib =
        status.lines().find_map(|line| line.strip_prefix("VmSize:")?.split_whitespace().next());
    let limit = Some((mapped_kib.unwrap().parse::<u64>().unwrap() << 10) + len as u64);
    let (pid, limit) = (Pid::from_child(&node.0), Rlimit { current: limit, maximum: limit });
    prlimit(Some(pid), Resource::As, limit).unwrap();
}

#[test]
fn what_does_not_fit_the_address_space_is_refused_and_the_node_goes_on() {
    const ROW_COUNT: usize = 64;
    const COLUMN_COUNT: usize = 1 << 14;
    let mut node = Process::start(&["serve", "--listen=127.0.0.1:0", "--json", "--threads=0"]);
    let client = connect(&node.address().to_string());
    push_one(&client, "small");
    limit_address_space(&node, 160 * MIB);

    let init = Init::Uniform { low: 0.0, high: 1.0, seed: 1 };
    let large = TensorSpec::new("", DType::F32, &[64 * MIB]);
    assert_is_limit(create(&client, "random", large.clone().with_init(init), RuleSpec::Add));
    // Zeros are allocated only by a later push, and so is the optimizer's state.
    assert_is_limit(create(&client, "zeros", large, RuleSpec::Add));
    let adam = || RuleSpec::Adam(Adam::default());
    assert_is_limit(create(&client, "state", TensorSpec::new("", DType::F32, &[16 * MIB]), adam()));

    let mut table =
        create(&client, "table", TensorSpec::table("", DType::F32, &[COLUMN_COUNT]), RuleSpec::Add)
            .unwrap();
    let rows = Array2::<f32>::ones((ROW_COUNT, COLUMN_COUNT));
    let mut push_batch = |index: u64| {
        let ids = Vec::from_iter((index * ROW_COUNT as u64..).take(ROW_COUNT));
        table.push_rows("", &ids, &rows).err().map(|error| (index, error))
    };
    let (batch_count, error) = (0..100).find_map(&mut push_batch).expect("400 MiB were admitted");
    assert_is_limit::<()>(Err(error));
    assert!(batch_count >= 2, "only {batch_count} batches of 4 MiB were admitted");
    assert_eq!(table.pull_rows("", &[0]).unwrap().as_slice::<f32>().unwrap()[0], 1.0);
    assert_is_limit(table.pull_rows("", &[0; 4096]));
    assert_eq!(push_one(&client, "small"), 2);
}

#[test]
fn a_node_whose_checkpoint_does_not_fit_its_limit_exits_with_an_error() {
    let directory = tempdir().unwrap();
    let data = directory.path().to_str().unwrap();
    let mut node = Process::start(&["serve", "--listen=127.0.0.1:0", "--json", "--data", data]);
    let values = Array1::from_vec(vec![1u8; 64 * MIB]);
    connect(&node.address().to_string())
        .create("w", &[Part::new("", &values)], Training::default())
        .unwrap();
    drop(node);
    let flags = ["--data", data, "--max-memory=1GiB", "--threads=0"];
    assert_eq!(Process::start_limited_node("-d 65536", &flags).0.wait().unwrap().code(), Some(1));
}
