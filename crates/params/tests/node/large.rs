//! Tensors of several blocks, which threads share.

use std::io::{self, Write};

use ndwire_params::frame::ndarray::{Array1, Array2, Axis, s};
use ndwire_params::frame::{Address, DType, MAX_ARRAYS, Part, Source, f16};
use ndwire_params::function::Statistic;
use ndwire_params::{
    Adam, Client, Custom, Executor, Holder, NodeOptions, RefusalKind, Rule, RuleSpec, Scalar, Sgd,
    Step, TensorSpec, Training, UpdaterSpec,
};

use crate::support::{Cluster, count, made, refusal};

/// Lengths of `f32` that are written through the cache and past it, and no multiple of anything.
const LENS: [usize; 2] = [3_000_001, 6_500_003];

/// It changes the values again after their step.
struct AddAndHalve;

impl Rule for AddAndHalve {
    fn apply(&self, holder: &mut Holder, step: &Step<'_>) {
        RuleSpec::Add.build().unwrap().apply(holder, step);
        holder.modify(step.region, |mut stretch| {
            stretch.values::<f32>().into_iter().flatten().for_each(|value| *value /= 2.0);
        });
    }
}

fn ramp(len: usize) -> Array1<f32> {
    Array1::from_iter((0..len).map(|it| it as f32))
}

fn clusters() -> impl Iterator<Item = Cluster> {
    let mut options = NodeOptions { executor: Executor::new(3), ..NodeOptions::default() };
    options.extensions.rule("add and halve", |()| AddAndHalve);
    [false, true]
        .into_iter()
        .map(move |over_udp| Cluster { over_udp, ..Cluster::with(1, &options) })
}

#[test]
fn scattered_rows_are_changed_in_their_order_and_read_back() {
    // Rows of this width straddle blocks.
    let (rows, columns, mut random) = (40_000, 43, fastrand::Rng::with_seed(1));
    let dense = TensorSpec::new("", DType::F32, &[rows, columns]);
    let table = TensorSpec::table("", DType::F32, &[columns]);
    let sgd = RuleSpec::Sgd(Sgd { lr: 1.0, momentum: 0.5, ..Sgd::default() });
    let cases =
        [(&dense, RuleSpec::Add), (&table, RuleSpec::Add), (&dense, RuleSpec::Set), (&dense, sgd)];
    let all = Vec::from_iter(0..rows as u64);
    for cluster in clusters() {
        for (tensor, rule) in &cases {
            let client = cluster.client(None);
            let training = Training::new(UpdaterSpec::Async, rule.clone());
            let mut model = made(&client, vec![(*tensor).clone()], training);
            let mut expected = Array2::<f32>::zeros((rows, columns));
            let mut velocity = expected.clone();
            for count in [2, 30_000, 3, 60_000] {
                let mut ids = Vec::from_iter((0..count).map(|_| random.u64(..rows as u64)));
                if let RuleSpec::Sgd(_) = rule {
                    ids.sort_unstable();
                    ids.dedup();
                    random.shuffle(&mut ids);
                }
                let update = Array2::from_shape_simple_fn((ids.len(), columns), || random.f32());
                model.push_rows("", &ids, &update).unwrap();
                let places = Vec::from_iter(ids.iter().map(|&id| id as usize));
                for (&place, terms) in places.iter().zip(update.rows()) {
                    let (mut row, mut velocity) =
                        (expected.row_mut(place), velocity.row_mut(place));
                    match rule {
                        RuleSpec::Add => row += &terms,
                        RuleSpec::Set => row.assign(&terms),
                        _ => {
                            velocity.zip_mut_with(&terms, |it, term| *it = 0.5 * *it + term);
                            row -= &velocity;
                        }
                    }
                }
                let read = model.pull_rows("", &ids).unwrap();
                assert!(
                    read.view::<f32>().unwrap() == expected.select(Axis(0), &places).into_dyn()
                );
            }
            let read = model.pull_rows("", &all).unwrap();
            assert!(read.view::<f32>().unwrap() == expected.into_dyn(), "{tensor} by {rule}");
            client.drop_model("w").unwrap();
        }
    }
}

#[test]
fn a_long_update_counts_whole_or_not_at_all() {
    for (len, cluster) in LENS.into_iter().flat_map(|len| clusters().map(move |it| (len, it))) {
        let values = ramp(len);
        let update = [Part::new("", &values)];
        let mut model = cluster.client(None).create("w", &update, Training::default()).unwrap();
        for place in [0, len / 2, len - 1] {
            let mut spoilt = values.clone();
            spoilt[place] = f32::NAN;
            assert_eq!(refusal(model.push(&[Part::new("", &spoilt)])).kind, RefusalKind::NotFinite);
            let strided = model.push_pull(&[Part::new("", &spoilt.slice(s![..;-1]))]);
            assert_eq!(refusal(strided).kind, RefusalKind::NotFinite);
        }
        let mut out = vec![0f32; len];
        let shares = model.push_pull_shares(None, &update).unwrap();
        shares.copy_into([("", bytemuck::cast_slice_mut(&mut out))]).unwrap();
        assert!(values.iter().map(|it| it * 2.0).eq(out));
    }
}

#[test]
fn the_reply_to_a_long_push_has_what_a_pull_has_over_udp() {
    let soft_sync = UpdaterSpec::SoftSync { updates: count(2), scales_by_staleness: false };
    let trainings = [
        Training::default(),
        Training::new(UpdaterSpec::sync(count(1)), RuleSpec::Adam(Adam::default())),
        Training::new(soft_sync, RuleSpec::Set),
        Training::new(UpdaterSpec::Async, RuleSpec::Custom(Custom::new("add and halve", ()))),
    ];
    let (empty, medium, halves) = (ramp(0), ramp(200_003), Array1::from_elem(70_001, f16::ONE));
    let names = Vec::from_iter((0..8).map(|number| format!("medium {number}")));
    for (len, training) in LENS.into_iter().flat_map(|len| trainings.clone().map(|it| (len, it))) {
        let long = ramp(len);
        let mut parts = vec![Part::new("left out", &medium), Part::new("empty", &empty)];
        parts.extend([Part::new("halves", &halves), Part::new("long", &long)]);
        parts.extend(names.iter().map(|name| Part::new(name, &medium)));
        let clusters = Vec::from_iter(clusters());
        let [mut near, mut far] = [0, 1]
            .map(|at| clusters[at].client(Some(0)).create("w", &parts, training.clone()).unwrap());
        for _ in 0..3 {
            let reply = near.push_pull(&parts[1..]).unwrap();
            far.push(&parts[1..]).unwrap();
            let pulled = far.pull().unwrap();
            assert_eq!(reply.number(), pulled.number());
            assert!(reply.arrays().eq(pulled.arrays()), "{len} by {training}");
        }
    }
}

#[test]
fn many_tensors_are_each_changed_once_and_the_one_with_nan_is_named() {
    let tensors = Vec::from_iter((0..60).map(|it| (format!("t{it}"), ramp(40_000 + it))));
    let parts = Vec::from_iter(tensors.iter().map(|(name, values)| Part::new(name, values)));
    let mut spoilt = tensors[41].1.clone();
    spoilt[7] = f32::INFINITY;
    for cluster in clusters() {
        let training = Training::new(UpdaterSpec::sync(count(2)), RuleSpec::Add);
        let [mut first, mut second] = [0, 1]
            .map(|id| cluster.client(Some(id)).create("w", &parts, training.clone()).unwrap());
        let mut wrong = parts.clone();
        wrong[41].source = &spoilt;
        assert!(refusal(first.push(&wrong)).message.contains("t41"));
        first.push(&parts).unwrap();
        let version = second.push_pull(&parts).unwrap();
        for (name, values) in &tensors {
            assert!(version.get(name).unwrap().view::<f32>().unwrap() == (values * 3.0).into_dyn());
        }
    }
}

#[test]
fn a_long_push_may_have_as_many_arrays_as_a_frame() {
    // Each part travels as its ids and its values.
    let (cluster, row, count) = (Cluster::of(1), Array2::<f32>::ones((1, 2)), MAX_ARRAYS / 2);
    let initial = [Part::new("", &row)];
    let mut model = cluster.client(None).create("w", &initial, Training::default()).unwrap();
    model.push(&vec![initial[0].at(Address::Rows(&[0])); count]).unwrap();
    assert_eq!(model.aggregate("", Statistic::Min).unwrap(), Scalar::Float(1.0 + count as f64));
}

#[test]
fn the_shares_of_several_nodes_are_copied_whole_or_not_at_all() {
    // Each node has some columns of every row.
    let wide = ramp(2 * 4_000_003).into_shape_with_order((2, 4_000_003)).unwrap();
    let (cluster, bias) = (Cluster::of(3), ramp(2));
    let parts = [Part::new("wide", &wide), Part::new("bias", &bias)];
    let mut model = cluster.client(None).create("w", &parts, Training::default()).unwrap();
    let mut spoilt = wide.clone();
    spoilt[(1, 3_000_000)] = f32::NAN;
    assert_eq!(refusal(model.push(&[Part::new("wide", &spoilt)])).kind, RefusalKind::NotFinite);

    let (mut out, mut other) = (vec![0u8; wide.len() * 4], [0; 8]);
    let shares = model.pull_shares(Some("wide")).unwrap();
    for (name, cause) in [("wide", "its target has 8 bytes"), ("bias", "it was not pulled")] {
        let outcome = shares.copy_into([("wide", &mut out[..]), (name, &mut other[..])]);
        assert!(refusal(outcome).message.contains(cause) && out.iter().all(|&byte| byte == 0));
    }
    shares.copy_into([("wide", &mut out[..])]).unwrap();
    assert!(out == bytemuck::cast_slice::<f32, u8>(wide.as_slice().unwrap()));
    let version = model.push_pull(&parts).unwrap();
    assert!(version.get("wide").unwrap().view::<f32>().unwrap() == (wide * 2.0).into_dyn());
}

#[test]
fn the_memory_granted_to_a_push_is_freed_if_its_model_has_gone() {
    /// It is written after the grant, and drops the model then.
    struct Dropping(Array1<f32>, Client);
    impl Source for Dropping {
        fn dtype(&self) -> DType {
            DType::F32
        }

        fn shape(&self) -> &[usize] {
            self.0.shape()
        }

        fn write_elements(&self, out: &mut dyn Write) -> io::Result<()> {
            self.1.drop_model("w").unwrap();
            self.0.write_elements(out)
        }
    }
    for cluster in clusters() {
        let (update, client) =
            (Dropping(ramp(LENS[0]), cluster.client(None)), cluster.client(None));
        let initial = [Part::new("", &update.0)];
        let mut model = client.create("w", &initial, Training::default()).unwrap();
        assert_eq!(refusal(model.push(&[Part::new("", &update)])).kind, RefusalKind::UnknownModel);
        assert_eq!(client.status().unwrap()[0].pending_bytes, 0);
    }
}

#[test]
fn sums_of_extreme_integers_are_exact() {
    const LEN: usize = 600_001;
    let cluster = Cluster::of(1);
    macro_rules! check {
        ($($value:expr),*) => {$({
            let (values, total) = (Array1::from_elem(LEN, $value), i128::from($value) * LEN as i128);
            let (client, parts) = (cluster.client(None), [Part::new("", &values)]);
            let mut model = client.create(stringify!($value), &parts, Training::default()).unwrap();
            assert_eq!(model.aggregate("", Statistic::Sum).unwrap(), Scalar::Int(total));
            assert_eq!(model.aggregate("", Statistic::Asum).unwrap(), Scalar::Int(total.abs()));
        })*};
    }
    check!(true, i8::MIN, u8::MAX, i16::MIN, u16::MAX, i32::MIN, u32::MAX, i64::MIN, u64::MAX);
    check!(i64::MAX, -1_i64, (1_i64 << 32) + 5);
}
