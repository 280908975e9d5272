//! Tensors that a push replaces, such as BatchNorm's running statistics.

use std::time::Duration;

use ndwire_params::frame::ndarray::{Array1, arr0};
use ndwire_params::frame::{Address, DType, Part};
use ndwire_params::{
    Client, DataOptions, Model, NodeOptions, RuleSpec, Sgd, TensorSpec, Training, UpdaterSpec,
    Version,
};

use crate::support::*;

/// A vector of this many `f32` is cut into partitions.
const MEAN_LEN: usize = 2 * SPREAD_LEN;

fn open_model(client: &Client, updater: UpdaterSpec) -> Model {
    let tensors = vec![
        TensorSpec::new("weight", DType::F32, &[]),
        TensorSpec::new("mean", DType::F32, &[MEAN_LEN]),
        TensorSpec::new("count", DType::I64, &[]),
    ];
    let rule = RuleSpec::Sgd(Sgd { lr: 1.0, weight_decay: 0.5, ..Sgd::default() });
    made(client, tensors, Training::new(updater, rule))
}

fn push_step(model: &mut Model, buffer_value: f32) {
    let (mean, count) = (Array1::from_elem(MEAN_LEN, buffer_value), arr0(buffer_value as i64));
    let buffers = [Part::new("mean", &mean), Part::new("count", &count)];
    model.push_with_buffers(None, &[Part::new("weight", &arr0(1f32))], &buffers).unwrap();
}

#[track_caller]
fn assert_buffers(version: &Version, expected: f32) {
    assert!(
        version.get("mean").unwrap().as_slice::<f32>().unwrap().iter().all(|it| *it == expected)
    );
    assert_eq!(version.get("count").unwrap().as_slice::<i64>().unwrap(), [expected as i64]);
}

#[test]
fn a_pass_publishes_the_buffers_of_its_lowest_worker() {
    for cluster in Cluster::each() {
        let open = |worker| open_model(&cluster.client(worker), UpdaterSpec::sync(count(3)));
        let (mut workers, mut reader) = ([4, 7, 9].map(|id| open(Some(id))), open(None));
        let mut follower = reader.follow().unwrap();
        assert_buffers(&next(&mut follower), 0.0);
        for (pass, order) in [[0, 1, 2], [2, 0, 1], [2, 1, 0]].into_iter().enumerate() {
            for index in order {
                assert_buffers(&reader.pull().unwrap(), pass as f32 * 10.0);
                push_step(&mut workers[index], ((pass + 1) * 10 + index) as f32);
            }
            assert_buffers(&next(&mut follower), (pass + 1) as f32 * 10.0);
        }
        let weight = reader.pull_tensor("weight").unwrap();
        assert_eq!(weight.single().unwrap().as_slice::<f32>().unwrap(), [-1.75]);
    }
}

#[test]
fn buffers_pass_through_a_relay_and_may_be_infinite() {
    let cluster = Cluster::of(2);
    let mut direct = open_model(&cluster.client(None), UpdaterSpec::Async);
    let relay = node_with(&NodeOptions { relay_of: Some(cluster.servers()), ..Default::default() });
    let mut relayed = client(&relay, None).open("w").unwrap();
    push_step(&mut relayed, f32::NEG_INFINITY);
    assert_buffers(&direct.pull().unwrap(), f32::NEG_INFINITY);
    assert_buffers(&relayed.pull().unwrap(), f32::NEG_INFINITY);
}

#[test]
fn the_buffers_of_an_open_pass_survive_a_restart() {
    let directory = tempfile::tempdir().unwrap();
    let mut data = DataOptions::new(directory.path());
    data.checkpoints_only = Some(Duration::MAX);
    let options = NodeOptions { data: Some(data), ..NodeOptions::default() };
    for (worker, value) in [(1, 11.0), (0, 10.0), (2, 12.0)] {
        let node = node_with(&options);
        push_step(
            &mut open_model(&client(&node, Some(worker)), UpdaterSpec::sync(count(3))),
            value,
        );
    }
    let node = node_with(&options);
    assert_buffers(&client(&node, None).open("w").unwrap().pull().unwrap(), 10.0);
}

#[test]
fn a_buffer_is_a_whole_tensor_that_the_update_does_not_name() {
    let node = node();
    let mut model = open_model(&client(&node, None), UpdaterSpec::Async);
    let (scalar, row) = (arr0(1f32), Array1::<f32>::ones(1));
    let weight = [Part::new("weight", &scalar)];
    let both = refusal(model.push_with_buffers(None, &weight, &weight));
    assert!(both.message.contains("both an update and a buffer"));
    let rows = [Part::new("mean", &row).at(Address::Rows(&[3]))];
    assert!(
        refusal(model.push_with_buffers(None, &weight, &rows)).message.contains("whole tensor")
    );
    assert_eq!(model.pull().unwrap().number(), 0);
}
