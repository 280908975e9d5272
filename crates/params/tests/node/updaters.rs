//! The updaters other than `sync`, and the learning rate.

use std::thread;
use std::time::Duration;

use ndwire_params::frame::ndarray::Array1;
use ndwire_params::frame::{DType, Part};
use ndwire_params::function::Statistic;
use ndwire_params::{Error, Model, RefusalKind, RuleSpec, Sgd, TensorSpec, Training, UpdaterSpec};

use crate::support::*;

fn floats() -> Vec<TensorSpec> {
    vec![TensorSpec::new("", DType::F64, &[SPREAD_LEN])]
}

fn push_float(model: &mut Model, value: f64) {
    model.push(&[Part::new("", &Array1::from_elem(SPREAD_LEN, value))]).unwrap();
}

/// The value that all elements have.
fn float_level(model: &mut Model) -> f64 {
    let [least, most] =
        [Statistic::Min, Statistic::Max].map(|it| model.aggregate("", it).unwrap().to_f64());
    assert_eq!(least, most);
    least
}

#[test]
fn softsync_publishes_after_enough_updates_from_anyone() {
    for cluster in Cluster::each() {
        let updater = UpdaterSpec::SoftSync { updates: count(3), scales_by_staleness: false };
        let mut model = zeros(&cluster.client(None), SPREAD_LEN, adding(updater));
        for expected in [(0, 0), (0, 0), (1, 3), (1, 3), (1, 3), (2, 6)] {
            assert_eq!(
                level(&model.push_pull(&[Part::new("", &filled(&model, 1))]).unwrap()),
                expected
            );
        }
    }
}

#[test]
fn softsync_can_divide_an_update_by_its_staleness() {
    let cluster = Cluster::of(2);
    let training = adding(UpdaterSpec::SoftSync { updates: count(1), scales_by_staleness: true });
    let [mut fresh, mut stale] =
        [0, 1].map(|_| made(&cluster.client(None), floats(), training.clone()));
    for expected in [1.0, 2.0, 3.0, 4.0] {
        push_float(&mut fresh, 1.0);
        assert_eq!(float_level(&mut fresh), expected);
    }
    push_float(&mut stale, 1.0);
    assert_eq!(float_level(&mut stale), 4.25);
    push_float(&mut stale, 1.0);
    assert_eq!(float_level(&mut stale), 5.25);
}

#[test]
fn timed_publishes_by_itself_and_only_if_anything_changed() {
    for cluster in Cluster::each() {
        let timed = |every| adding(UpdaterSpec::Timed { every });
        let mut model = zeros(&cluster.client(None), SPREAD_LEN, timed(Duration::from_millis(20)));
        let mut follower = model.follow().unwrap();
        assert_eq!(level(&next(&mut follower)), (0, 0));
        for number in 1..3 {
            add(&mut model, 1);
            assert_eq!(level(&next(&mut follower)), (number, number as i64));
            assert!(follower.next_version(MOMENT).unwrap().is_none());
        }

        cluster.client(None).drop_model("w").unwrap();
        let mut model = zeros(&cluster.client(None), SPREAD_LEN, timed(Duration::MAX));
        add(&mut model, 1);
        assert_eq!(level(&model.pull().unwrap()), (0, 0));
    }
}

#[test]
fn an_ssp_read_waits_until_the_slowest_is_near_enough() {
    let cluster = Cluster::of(2);
    let training = adding(UpdaterSpec::Ssp { workers: count(2), staleness: 1 });
    let mut quick = zeros(&cluster.hasty(0), SPREAD_LEN, training.clone());
    let mut slow = zeros(&cluster.client(Some(1)), SPREAD_LEN, training);
    add(&mut quick, 1);
    assert_eq!(level(&quick.pull().unwrap()), (1, 1));
    (0..2).for_each(|_| add(&mut quick, 1));
    add(&mut slow, 10);
    let Err(Error::TimedOut(what)) = quick.pull() else { panic!("it did not wait") };
    assert!(what.ends_with("which needs worker 1"), "{what}");
    assert_eq!(level(&slow.pull().unwrap()), (4, 13));

    let mut quick = cluster.client(Some(0)).open("w").unwrap();
    thread::scope(|scope| {
        let waiting = scope.spawn(|| level(&quick.pull().unwrap()));
        add(&mut slow, 10);
        assert_eq!(waiting.join().unwrap(), (5, 23));
    });
    add(&mut quick, 1);
    slow.leave().unwrap();
    assert_eq!(level(&quick.pull().unwrap()), (6, 24));
}

#[test]
fn a_set_makes_a_version_and_leaves_the_open_pass_alone() {
    for cluster in Cluster::each() {
        let [mut first, mut second] =
            [0, 1].map(|id| zeros(&cluster.client(Some(id)), SPREAD_LEN, sync(2)));
        add(&mut first, 1);
        second.set(&[Part::new("", &filled(&second, 100))]).unwrap();
        assert_eq!(level(&second.pull().unwrap()), (1, 100));
        add(&mut second, 2);
        assert_eq!((level(&first.pull().unwrap()), first.next_pass()), ((2, 103), 1));
    }
}

#[test]
fn a_new_learning_rate_starts_at_one_version_on_every_node() {
    let cluster = Cluster::of(3);
    let training =
        Training::new(UpdaterSpec::Async, RuleSpec::Sgd(Sgd { lr: 1.0, ..Sgd::default() }));
    let [mut worker, mut tuner] =
        [0, 1].map(|_| made(&cluster.client(None), floats(), training.clone()));
    thread::scope(|scope| {
        scope.spawn(|| (0..200).for_each(|_| push_float(&mut worker, -1.0)));
        (1..=200).for_each(|rate| tuner.set_learning_rate(rate.into()).unwrap());
    });
    let before = float_level(&mut worker);
    push_float(&mut worker, -1.0);
    assert_eq!(float_level(&mut worker), before + 200.0);
    assert!(cluster.models().iter().all(|it| it.learning_rate == Some(200.0)));
    for bad in [-1.0, f64::NAN, f64::INFINITY] {
        assert_eq!(refusal(tuner.set_learning_rate(bad)).kind, RefusalKind::Invalid);
    }
}

#[test]
fn an_optimizer_refuses_gradients_for_integers_and_leaves_other_tensors_alone() {
    let node = node();
    let rule = RuleSpec::Sgd(Sgd { lr: 1.0, weight_decay: 0.5, ..Sgd::default() });
    let (ones, steps) = (Array1::<f32>::ones(2), Array1::<i64>::ones(2));
    let parts = [Part::new("a", &ones), Part::new("b", &ones), Part::new("steps", &steps)];
    let mut model =
        client(&node, None).create("w", &parts, Training::new(UpdaterSpec::Async, rule)).unwrap();
    assert!(refusal(model.push(&parts)).message.contains("needs floats"));
    let version = model.push_pull(&parts[..1]).unwrap();
    let values = ["a", "b"].map(|name| version.get(name).unwrap().as_slice::<f32>().unwrap()[0]);
    assert_eq!((version.number(), values), (1, [-0.5, 1.0]));
    model.set(&parts[2..]).unwrap();
}
