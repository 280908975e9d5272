//! Tensors that have several names, as tied weights do.

use ndwire_params::frame::ndarray::Array1;
use ndwire_params::frame::{DType, Part};
use ndwire_params::{ModelSpec, RefusalKind, TensorSpec, Training};

use crate::support::*;

fn describe(name: &str) -> TensorSpec {
    TensorSpec::new(name, DType::I64, &[SPREAD_LEN])
}

fn describe_tied() -> Vec<TensorSpec> {
    vec![describe("embedding").with_alias("head")]
}

#[test]
fn a_tied_tensor_is_stored_once_and_reached_by_each_name() {
    for cluster in Cluster::each() {
        let mut model = made(&cluster.client(None), describe_tied(), Training::default());
        let (ones, equal_ones) = (filled(&model, 1), filled(&model, 1));
        model.push(&[Part::new("head", &ones)]).unwrap();
        model.push(&[Part::new("_orig_mod.embedding", &ones)]).unwrap();
        model.push(&[Part::new("embedding", &ones), Part::new("head", &equal_ones)]).unwrap();

        for version in [model.pull().unwrap(), next(&mut model.follow().unwrap())] {
            assert_eq!(Vec::from_iter(version.arrays().map(|it| it.name())), ["embedding", "head"]);
            assert_eq!(level(&version), (3, 3));
        }
        assert_eq!(model.pull_tensor("head").unwrap().arrays().count(), 1);
        assert_eq!(cluster.models().iter().map(|it| it.bytes).sum::<usize>(), SPREAD_LEN * 8);
    }
}

#[test]
fn different_values_for_the_names_of_one_tensor_are_refused() {
    let node = node();
    let mut model = made(&client(&node, None), describe_tied(), Training::default());
    let (ones, twos) = (filled(&model, 1), filled(&model, 2));
    let parts = [Part::new("embedding", &ones), Part::new("head", &twos)];
    assert!(refusal(model.push(&parts)).message.contains("one tied tensor"));
    assert!(refusal(model.set(&parts)).message.contains("one tied tensor"));
    assert_eq!(level(&model.pull().unwrap()), (0, 0));
}

#[test]
fn create_opens_a_model_that_stores_tied_names_apart_but_not_the_reverse() {
    let (node, training) = (node(), Training::default());
    let client = client(&node, None);
    let tied = ModelSpec { tensors: describe_tied(), training: training.clone() };
    let apart = ModelSpec { tensors: vec![describe("head"), describe("embedding")], training };
    client.create_with("apart", &apart, &[]).unwrap();
    assert!(!client.create_with("apart", &tied, &[]).unwrap().is_new());
    client.create_with("tied", &tied, &[]).unwrap();
    let conflict = refusal(client.create_with("tied", &apart, &[]));
    assert!(conflict.kind == RefusalKind::Conflict && conflict.message.contains("are tied"));

    let tensors = vec![describe("a").with_alias("b"), describe("b")];
    let duplicate = client.create_with("duplicate", &ModelSpec { tensors, ..tied }, &[]);
    assert!(refusal(duplicate).message.contains("two tensors are named \"b\""));
}

#[test]
fn a_saved_file_has_a_tied_tensor_once_and_loads_tied() {
    let (cluster, directory) = (Cluster::of(2), tempfile::tempdir().unwrap());
    let path = directory.path().join("w.safetensors");
    made(&cluster.client(None), describe_tied(), Training::default()).save(&path).unwrap();
    assert!(path.metadata().unwrap().len() < 2 * 8 * SPREAD_LEN as u64);

    let mut loaded = cluster.client(None).load("loaded", &path).unwrap();
    let version = loaded.push_pull(&[Part::new("head", &Array1::<i64>::ones(SPREAD_LEN))]).unwrap();
    assert_eq!((version.arrays().count(), level(&version)), (2, (1, 1)));
}
