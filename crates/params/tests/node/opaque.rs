//! Floats of 8 bits or fewer, which are stored and set bit for bit.

use ndwire_params::frame::{Array, DType, Part};
use ndwire_params::function::{Eye, Map, Mapping, Operator, Statistic};
use ndwire_params::{DataOptions, NodeOptions, RefusalKind, Selection, Training};

use crate::support::*;

fn list_opaque_types() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|dtype| dtype.is_opaque())
}

#[test]
fn every_bit_pattern_survives_set_a_restart_and_a_saved_file() {
    let (directory, shape) = (tempfile::tempdir().unwrap(), [2, 40_002]);
    let options = ["a", "b", "c"].map(|name| NodeOptions {
        data: Some(DataOptions::new(directory.path().join(name))),
        ..NodeOptions::default()
    });
    let start = || Cluster { nodes: options.iter().map(node_with).collect(), over_udp: true };
    let (zeros, bytes) = (vec![0; 80_004], Vec::from_iter((0..=255).cycle().take(80_004)));
    let build_arrays = |bytes| {
        Vec::from_iter(
            list_opaque_types().map(|it| Array::new(it.name(), it, &shape, bytes).unwrap()),
        )
    };
    let (initial, expected) = (build_arrays(&zeros), build_arrays(&bytes));
    {
        let (cluster, parts) = (start(), Vec::from_iter(initial.iter().map(Part::from)));
        let mut model = cluster.client(None).create("w", &parts, Training::default()).unwrap();
        model.set(&Vec::from_iter(expected.iter().map(Part::from))).unwrap();
    }
    let (cluster, path) = (start(), directory.path().join("w.safetensors"));
    cluster.client(None).open("w").unwrap().save(&path).unwrap();
    let loaded = cluster.client(None).load("loaded", &path).unwrap().pull().unwrap();
    assert!(loaded.arrays().eq(expected));
}

#[test]
fn arithmetic_is_refused_and_the_model_stays_usable() {
    let node = node();
    for dtype in list_opaque_types() {
        let array = Array::new("", dtype, &[1, 3], &[1, 2, 3]).unwrap();
        let parts = [Part::from(&array)];
        let mut model =
            client(&node, None).create(dtype.name(), &parts, Training::default()).unwrap();
        let refusals = [
            refusal(model.push(&parts)),
            refusal(model.combine(Operator::Max, &parts)),
            refusal(model.aggregate("", Statistic::Sum)),
            refusal(model.call("", &Map(Mapping::Abs, Selection::Whole))),
            refusal(model.call("", &Eye)),
        ];
        for refused in refusals {
            assert!(
                refused.kind == RefusalKind::Mismatch && refused.message.contains("arithmetic")
            );
        }
        assert_eq!(model.pull_rows("", &[0]).unwrap().bytes(), [1, 2, 3]);
    }
}
