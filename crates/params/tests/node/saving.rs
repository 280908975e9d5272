//! Whole models in files.

use ndwire_params::frame::ndarray::{Array1, Array2};
use ndwire_params::frame::{Address, Complex64, DType, Part, bf16};
use ndwire_params::{AdamW, Init, Model, RefusalKind, RuleSpec, TensorSpec, Training, UpdaterSpec};

use crate::support::*;

fn train(model: &mut Model, steps: std::ops::Range<u64>) {
    for step in steps {
        let gradient = |at: usize| ((step as usize * 13 + at) % 7) as f32 - 3.0;
        let dense = Array2::from_shape_fn((300, 70), |(row, at)| gradient(row + at));
        let (rows, ids) = (
            Array2::from_shape_fn((2, 3), |(row, at)| bf16::from_f32(gradient(row + at))),
            [step % 3, 1 << 50],
        );
        let complex = Array1::from_shape_fn(4, |at| Complex64::new(gradient(at).into(), 1.0));
        let parts = [
            Part::new("dense", &dense),
            Part::new("complex", &complex),
            Part::new("table", &rows).at(Address::Rows(&ids)),
        ];
        model.push_for_pass(step, &parts[..2 + usize::from(step != 1)]).unwrap();
    }
}

#[test]
fn a_saved_model_goes_on_bit_for_bit_on_any_number_of_nodes() {
    let tensors = vec![
        TensorSpec::new("dense", DType::F32, &[300, 70]),
        TensorSpec::table("table", DType::BF16, &[3]).with_init(Init::Normal {
            mean: 0.1,
            std: 0.3,
            seed: 1,
        }),
        TensorSpec::table("empty", DType::F32, &[3])
            .with_init(Init::Constant(f64::NEG_INFINITY.into())),
        TensorSpec::new("complex", DType::Complex128, &[4]),
        TensorSpec::new("count", DType::I64, &[]).with_init(Init::Constant(7.into())),
    ];
    let rule = RuleSpec::AdamW(AdamW { lr: 0.1 / 3.0, amsgrad: true, ..AdamW::default() });
    let (cluster, folder) = (Cluster::of(3), tempfile::tempdir().unwrap());
    let (file, training) =
        (folder.path().join("w.safetensors"), Training::new(UpdaterSpec::sync(count(1)), rule));
    let mut model = made(&cluster.client(Some(0)), tensors.clone(), training.clone());
    train(&mut model, 0..5);
    model.set_learning_rate(0.07).unwrap();
    assert_eq!(model.save(&file).unwrap(), 5);
    train(&mut model, 5..10);
    let expected = model.pull().unwrap();
    assert_eq!(refusal(cluster.client(None).load("w", &file)).kind, RefusalKind::Conflict);

    for nodes in [1, 2, 4] {
        let cluster = Cluster::of(nodes);
        assert_eq!(cluster.client(None).load("w", &file).unwrap().version(), 5);
        let mut model = made(&cluster.client(Some(0)), tensors.clone(), training.clone());
        train(&mut model, 5..10);
        let version = model.pull().unwrap();
        assert!(version.number() == 10 && version.arrays().eq(expected.arrays()));
        assert_eq!(cluster.models()[0].spec, *model.spec());
    }
}

#[test]
fn a_header_that_no_reader_would_accept_is_refused_by_save() {
    let (node, directory) = (node(), tempfile::tempdir().unwrap());
    let padding = "x".repeat(60_000);
    let describe = |index| TensorSpec::new(&format!("{index}{padding}"), DType::U8, &[]);
    let mut model =
        made(&client(&node, None), (0..850).map(describe).collect(), Training::default());
    let error = model.save(directory.path().join("w.safetensors")).unwrap_err().to_string();
    assert!(error.contains("safetensors allows 100000000"), "{error}");
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}
