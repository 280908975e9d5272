//! Half floats: `f32` master values, and mixing them with `f32`.

use std::path::Path;

use ndwire_params::frame::ndarray::{Array1, Array2};
use ndwire_params::frame::{Address, DType, Part, bf16, f16};
use ndwire_params::function::{Map, Mapping};
use ndwire_params::{
    Adam, DataOptions, Encoding, Init, LoadOptions, Model, Node, NodeOptions, RefusalKind,
    RuleSpec, Selection, Sgd, TensorSpec, Training, UpdaterSpec,
};

use crate::support::*;

/// A vector of this many half floats is cut into partitions.
const HALF_LEN: usize = 4 * SPREAD_LEN;

fn describe_halves(initial_value: i32) -> Vec<TensorSpec> {
    let init = Init::Constant(initial_value.into());
    vec![
        TensorSpec::new("dense", DType::BF16, &[HALF_LEN]).with_init(init),
        TensorSpec::table("table", DType::F16, &[2]).with_init(init),
    ]
}

fn push_repeatedly(model: &mut Model, value: f32, push_count: usize) {
    let dense = Array1::from_elem(model.spec().tensors[0].shape[0], bf16::from_f32(value));
    let rows = Array2::from_elem((1, 2), f16::from_f32(value));
    let parts = [Part::new("dense", &dense), Part::new("table", &rows).at(Address::Rows(&[7]))];
    (0..push_count).for_each(|_| model.push(&parts).unwrap());
}

/// The value of all elements of the dense tensor, and that of the table's row.
fn pull_values(model: &mut Model) -> [f32; 2] {
    let version = model.pull().unwrap();
    let dense = version.get("dense").unwrap().as_slice::<bf16>().unwrap();
    assert!(dense.iter().all(|value| *value == dense[0]));
    [dense[0].into(), version.get("table").unwrap().as_slice::<f16>().unwrap()[0].into()]
}

fn start_stored_node(directory: &Path) -> Node {
    node_with(&NodeOptions { data: Some(DataOptions::new(directory)), ..NodeOptions::default() })
}

#[test]
fn steps_below_the_precision_of_a_half_float_add_up() {
    let sgd = RuleSpec::Sgd(Sgd { lr: 1.0, ..Sgd::default() });
    let soft_sync = UpdaterSpec::SoftSync { updates: count(2), scales_by_staleness: false };
    let cases = [
        (UpdaterSpec::Async, RuleSpec::Add, 4096.0 + 32.0),
        (soft_sync, RuleSpec::Mean, 4096.0 + 16.0),
        (UpdaterSpec::Async, sgd, 4096.0 - 32.0),
    ];
    for (updater, rule, expected) in cases {
        let cluster = Cluster::of(2);
        let training = Training::new(updater, rule);
        let mut model = made(&cluster.client(None), describe_halves(4096), training);
        push_repeatedly(&mut model, 1.0, 32);
        assert_eq!(pull_values(&mut model), [bf16::from_f32(expected).into(), expected]);
    }
}

#[test]
fn set_replaces_masters_and_a_function_keeps_those_of_unchanged_elements() {
    let node = node();
    let mut model = made(&client(&node, None), describe_halves(4096), Training::default());
    let clip = Map(Mapping::Clip(0.into(), 8192.into()), Selection::Whole);
    for _ in 0..4 {
        push_repeatedly(&mut model, 7.0, 1);
        model.call("dense", &clip).unwrap();
    }
    assert_eq!(pull_values(&mut model)[0], 4128.0);

    // The master is 4136, and would round up with another 12.
    push_repeatedly(&mut model, 12.0, 1);
    model.set(&[Part::new("dense", &Array1::from_elem(HALF_LEN, bf16::from_f32(4128.0)))]).unwrap();
    push_repeatedly(&mut model, 12.0, 1);
    assert_eq!(pull_values(&mut model)[0], 4128.0);
}

#[test]
fn masters_survive_a_restart_and_a_saved_file() {
    let (directory, cluster) = (tempfile::tempdir().unwrap(), Cluster::of(3));
    let (data, path) = (directory.path().join("data"), directory.path().join("w.safetensors"));
    for _ in 0..3 {
        let node = start_stored_node(&data);
        let mut model = made(&client(&node, None), describe_halves(4096), Training::default());
        push_repeatedly(&mut model, 1.0, 5);
        model.save(&path).unwrap();
    }
    let mut loaded = cluster.client(None).load("w", &path).unwrap();
    assert_eq!(pull_values(&mut loaded), [4096.0, 4112.0]);
    push_repeatedly(&mut loaded, 1.0, 2);
    assert_eq!(pull_values(&mut loaded), [4128.0, 4112.0]);
}

#[test]
fn masters_count_as_memory_from_the_first_push() {
    let tensors = vec![TensorSpec::new("", DType::BF16, &[1 << 20])];
    let node = node_with(&NodeOptions { max_models_len: 4 << 20, ..NodeOptions::default() });
    let mut model = made(&client(&node, None), tensors, Training::default());
    let ones = Array1::from_elem(1 << 20, bf16::ONE);
    model.set(&[Part::new("", &ones)]).unwrap();
    assert_eq!(refusal(model.push(&[Part::new("", &ones)])).kind, RefusalKind::Limit);
}

/// Format 1 has a checkpoint of 4096, and a journal of 32 pushes of 1 that rounded away. Its table
/// has random initial values of the seed 0.
#[test]
fn format_1_opens_with_the_values_that_it_published_and_then_keeps_masters() {
    let directory = copy_fixture("format-1/halves");
    for expected in [4096.0, 4128.0] {
        let node = start_stored_node(directory.path());
        let mut model = client(&node, None).open("w").unwrap();
        assert_eq!(pull_values(&mut model)[0], expected);
        let unwritten_row = model.pull_rows("table", &[8]).unwrap();
        assert_eq!(unwritten_row.as_slice::<f16>().unwrap(), UNWRITTEN_ROW.map(f16::from_bits));
        push_repeatedly(&mut model, 1.0, 32);
    }
}

const UNWRITTEN_ROW: [u16; 2] = [0x2D19, 0x384C];

/// Its tied weight has the master 4108. The open pass has pushes of 4 from workers 0, in the
/// checkpoint with the buffer 20, and 1, in the journal. The saved file lacks that pass.
#[test]
fn format_2_opens_with_its_aliases_masters_and_buffers() {
    let directory = copy_fixture("format-2");
    let node = start_stored_node(&directory.path().join("node"));
    let build_update = |value| Array1::from_elem(2, bf16::from_f32(value));
    let (update, mean) = (build_update(0.0), Array1::from_elem(2, 22f32));
    let mut model = client(&node, Some(2)).open("w").unwrap();
    let (update, buffers) = ([Part::new("head", &update)], [Part::new("mean", &mean)]);
    let version = model.push_pull_with_buffers(None, &update, &buffers).unwrap().join().unwrap();
    assert_eq!(version.get("weight").unwrap().as_slice::<bf16>().unwrap()[0].to_f32(), 4128.0);
    assert_eq!(version.get("mean").unwrap().as_slice::<f32>().unwrap(), [20.0; 2]);

    let (path, mut options) = (directory.path().join("saved.safetensors"), LoadOptions::default());
    options.updater = Some(UpdaterSpec::Async);
    let mut loaded = client(&node, None).load_with("loaded", path, &options).unwrap();
    let version = loaded.push_pull(&[Part::new("head", &build_update(8.0))]).unwrap();
    assert_eq!(version.get("weight").unwrap().as_slice::<bf16>().unwrap()[0].to_f32(), 4128.0);
    assert_eq!(version.get("mean").unwrap().as_slice::<f32>().unwrap(), [10.0; 2]);
}

fn copy_fixture(name: &str) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(name).join(".");
    let status = std::process::Command::new("cp").arg("-R").args([&fixture, copy.path()]).status();
    assert!(status.unwrap().success());
    copy
}

#[test]
fn an_f32_model_takes_half_floats_and_fills_them() {
    for cluster in Cluster::each() {
        let tensors = vec![TensorSpec::new("", DType::F32, &[HALF_LEN])];
        let mut model = made(&cluster.client(None), tensors, Training::default());
        model.set(&[Part::new("", &Array1::from_elem(HALF_LEN, bf16::from_f32(256.0)))]).unwrap();
        for encoding in [Encoding::Exact, Encoding::F16, Encoding::Threshold(0.5)] {
            model.set_encoding(encoding).unwrap();
            let gradient = Array1::from_elem(HALF_LEN, bf16::from_f32(0.5));
            model.push(&[Part::new("", &gradient)]).unwrap();
        }
        let mut out = vec![f16::ZERO; HALF_LEN];
        let target = ("", Some(DType::F16), bytemuck::cast_slice_mut(&mut out));
        model.pull_shares(None).unwrap().convert_into([target]).unwrap();
        assert!(out.iter().all(|value| value.to_f32() == 257.5));
    }
}

#[test]
fn a_finite_value_that_overflows_the_encoding_is_refused_by_that_cause() {
    let (node, mut training) = (node(), Training::default());
    training.allows_non_finite = true;
    let mut model =
        made(&client(&node, None), vec![TensorSpec::new("", DType::F32, &[1])], training);
    for (encoding, value) in [(Encoding::F16, -65520.0), (Encoding::Bf16, f32::MAX)] {
        model.set_encoding(encoding).unwrap();
        let refused = refusal(model.push(&[Part::new("", &Array1::from_elem(1, value))]));
        assert!(refused.message.contains("overflows the"), "{refused}");
    }
    model.set_encoding(Encoding::F16).unwrap();
    let version = model.push_pull(&[Part::new("", &Array1::from_elem(1, 65519f32))]).unwrap();
    assert_eq!(version.single().unwrap().as_slice::<f32>().unwrap(), [65504.0]);
}

#[test]
fn load_keeps_the_optimizer_state_only_for_the_same_optimizer() {
    let (node, directory) = (node(), tempfile::tempdir().unwrap());
    let (client, path) = (client(&node, None), directory.path().join("w.safetensors"));
    let build_sgd = |lr| RuleSpec::Sgd(Sgd { lr, momentum: 0.5, ..Sgd::default() });
    let training = Training::new(UpdaterSpec::Async, build_sgd(1.0));
    let mut saved = made(&client, describe_halves(0), training);
    push_repeatedly(&mut saved, 8.0, 1);
    saved.set_learning_rate(4.0).unwrap();
    saved.save(&path).unwrap();

    // The value is -8 and the velocity 8.
    let cases = [
        (build_sgd(1.0), -8.0 - 1.0 * 5.0),
        (build_sgd(2.0), -8.0 - 2.0 * 5.0),
        (RuleSpec::Adam(Adam { lr: 2.0, ..Adam::default() }), -8.0 - 2.0),
        (RuleSpec::Set, 1.0),
    ];
    for (index, (rule, expected)) in cases.into_iter().enumerate() {
        let mut options = LoadOptions::default();
        options.rule = Some(rule);
        let mut loaded = client.load_with(&index.to_string(), &path, &options).unwrap();
        push_repeatedly(&mut loaded, 1.0, 1);
        assert_eq!(pull_values(&mut loaded), [expected; 2], "{:?}", options.rule);
    }
}
