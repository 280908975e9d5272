//! Smaller updates.

use ndwire_params::frame::ndarray::{Array1, array};
use ndwire_params::frame::{DType, Part, bf16, f16};
use ndwire_params::{Encoding, Model, RefusalKind, TensorSpec, Training};
use ndwire_testkit::{Faults, Relay};

use crate::support::*;

fn floats(len: usize) -> Vec<TensorSpec> {
    vec![TensorSpec::new("", DType::F32, &[len]).with_blocks(len.div_ceil(4), 1)]
}

fn push_pull(model: &mut Model, values: &Array1<f32>) -> Vec<f32> {
    model
        .push_pull(&[Part::new("", values)])
        .unwrap()
        .single()
        .unwrap()
        .as_slice()
        .unwrap()
        .to_vec()
}

#[test]
fn a_threshold_sends_its_signs_and_keeps_the_remainder() {
    const T: f32 = 0.001;
    let cluster = Cluster::of(2);
    let mut model = made(&cluster.client(None), floats(6), Training::default());
    model.set_encoding(Encoding::Threshold(T)).unwrap();
    assert_eq!(
        push_pull(&mut model, &array![1.0, 2.0, 0.0, 0.0, -1.0, -1.0]),
        [T, T, 0.0, 0.0, -T, -T]
    );
    let little = array![0.0, 0.0, 0.0006, 0.0, 0.0, 0.0];
    assert_eq!(push_pull(&mut model, &little), [2.0 * T, 2.0 * T, 0.0, 0.0, -2.0 * T, -2.0 * T]);
    assert_eq!(push_pull(&mut model, &little)[2], T);
    assert_eq!(
        model.remainder().single().unwrap().as_slice::<f32>().unwrap()[2],
        0.0006 + 0.0006 - T
    );
}

#[test]
fn a_refused_push_leaves_the_remainder_as_it_was() {
    let node = node();
    let mut model = made(&client(&node, None), floats(2), sync(1));
    model.set_encoding(Encoding::Threshold(1.0)).unwrap();
    assert_eq!(
        refusal(model.push(&[Part::new("", &array![0.5f32, 3.0])])).kind,
        RefusalKind::Worker
    );
    assert_eq!(
        refusal(model.push(&[Part::new("", &array![0.5, f32::NAN])])).kind,
        RefusalKind::NotFinite
    );
    assert_eq!(model.remainder().single().unwrap().as_slice::<f32>().unwrap(), [0.0; 2]);
    assert!(
        [0.0, -1.0, f32::NAN]
            .iter()
            .all(|&it| model.set_encoding(Encoding::Threshold(it)).is_err())
    );
}

#[test]
fn a_remainder_that_could_never_be_sent_is_refused() {
    let node = node();
    let tensors =
        vec![TensorSpec::new("a", DType::F32, &[1]), TensorSpec::new("b", DType::F64, &[1])];
    let mut model = made(&client(&node, None), tensors, Training::default());
    let mut kind = |part| model.set_remainder(&[part]).unwrap_err().kind;
    let (not_finite, double) = (array![f32::NAN], array![1.0f64]);
    assert_eq!(kind(Part::new("a", &not_finite)), RefusalKind::NotFinite);
    assert_eq!(kind(Part::new("b", &double)), RefusalKind::Mismatch);
}

#[test]
fn an_encoding_that_would_change_nothing_is_refused() {
    let node = node();
    let mut model = zeros(&client(&node, None), 1, Training::default());
    assert_eq!(model.set_encoding(Encoding::Bf16).unwrap_err().kind, RefusalKind::Mismatch);
    model.set_encoding(Encoding::Exact).unwrap();
}

#[test]
fn half_floats_round_and_what_overflows_them_is_refused() {
    let (cluster, values) = (Cluster::of(2), array![0.1f32, -3.3, 1000.7, 1e-3]);
    let mut model = made(&cluster.client(None), floats(4), Training::default());
    model.set_encoding(Encoding::Bf16).unwrap();
    let rounded = values.mapv(|it| bf16::from_f32(it).to_f32());
    assert_eq!(push_pull(&mut model, &values), rounded.to_vec());
    model.set_encoding(Encoding::F16).unwrap();
    assert_eq!(
        push_pull(&mut model, &values),
        (rounded + values.mapv(|it| f16::from_f32(it).to_f32())).to_vec()
    );
    assert_eq!(
        refusal(model.push(&[Part::new("", &(values * 100.0))])).kind,
        RefusalKind::NotFinite
    );
}

#[test]
fn fewer_datagrams_travel() {
    const LEN: usize = 1 << 20;
    let node = node();
    let relay = Relay::start(node.address(), Faults::default(), 1);
    let mut model =
        made(&connect(relay.address(), &options(None)), floats(LEN), Training::default());
    let (dense, sparse) =
        (Array1::<f32>::ones(LEN), Array1::from_shape_fn(LEN, |at| f32::from(at % 1000 == 0)));
    let mut datagrams = |encoding, values: &Array1<f32>| {
        let before = relay.counters().offered;
        model.set_encoding(encoding).unwrap();
        model.push(&[Part::new("", values)]).unwrap();
        (relay.counters().offered - before) as f64
    };
    // The acknowledgements count too.
    let exact = (LEN * size_of::<f32>() / 1376) as f64;
    assert!(datagrams(Encoding::Exact, &dense) > exact);
    assert!(datagrams(Encoding::Bf16, &dense) < exact * 0.8);
    assert!(datagrams(Encoding::Threshold(1.0), &dense) < exact / 8.0);
    assert!(datagrams(Encoding::Threshold(1.0), &sparse) < exact / 50.0);
    let total = push_pull(&mut model, &(dense.clone() * 0.0));
    assert!(total == (dense * 3.0 + sparse).to_vec());
}
