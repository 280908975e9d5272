//! The `sync` updater on a node.

use std::thread;

use ndwire_params::frame::ndarray::Array2;
use ndwire_params::frame::{DType, Part};
use ndwire_params::{ClientOptions, Init, RefusalKind, TensorSpec};

use crate::support::*;

#[test]
fn every_worker_gets_the_sum_of_every_pass() {
    let node = node();
    thread::scope(|scope| {
        for worker in 1..=5 {
            let node = &node;
            scope.spawn(move || {
                let mut model = zeros(&client(node, Some(worker)), 3000, sync(5));
                for pass in 1..=40 {
                    let version = model.push_pull(&[Part::new("", &filled(&model, worker as i64))]);
                    assert_eq!(level(&version.unwrap()), (pass, 15 * pass as i64));
                }
            });
        }
    });
}

#[test]
fn a_second_push_belongs_to_the_next_pass_and_half_a_pass_is_never_seen() {
    let node = node();
    let [mut quick, mut slow, mut reader] =
        [Some(0), Some(1), None].map(|id| zeros(&client(&node, id), 4, sync(2)));
    [1, 10, 100].into_iter().for_each(|value| add(&mut quick, value));
    assert_eq!((quick.next_pass(), level(&reader.pull().unwrap())), (3, (0, 0)));
    for expected in [(1, 1001), (2, 2011), (3, 3111)] {
        add(&mut slow, 1000);
        assert_eq!(level(&reader.pull().unwrap()), expected);
    }
    assert_eq!(level(&quick.pull().unwrap()), (3, 3111));
}

#[test]
fn a_worker_that_times_out_is_told_who_is_missing() {
    let node = node();
    let hasty = ClientOptions { timeout: MOMENT * 5, ..options(Some(0)) };
    let mut model = zeros(&connect(node.address(), &hasty), 1, sync(2));
    let error = model.push_pull(&[Part::new("", &filled(&model, 1))]).unwrap_err().to_string();
    assert!(
        error.contains("worker 1, if they count from 0") && error.contains("accepted"),
        "{error}"
    );

    add(&mut zeros(&client(&node, Some(41)), 1, sync(2)), 1);
    add(&mut model, 1);
    let error = model.pull().unwrap_err().to_string();
    assert_eq!(error, r#"timed out waiting for pass 1 of model "w", which needs worker 41"#);
}

#[test]
fn a_push_needs_the_id_of_a_member() {
    let node = node();
    add(&mut zeros(&client(&node, Some(3)), 1, sync(1)), 1);
    for (worker, words) in
        [(None, "needs a worker id"), (Some(4), "its workers are 3, and 4 is not")]
    {
        let mut model = zeros(&client(&node, worker), 1, sync(1));
        let refusal = refusal(model.push(&[Part::new("", &filled(&model, 1))]));
        assert!(
            refusal.kind == RefusalKind::Worker && refusal.message.contains(words),
            "{refusal}"
        );
    }
}

#[test]
fn a_restarted_worker_resumes_and_a_pass_that_was_taken_is_ignored() {
    let node = node();
    let mut before = zeros(&client(&node, Some(0)), 1, sync(1));
    (0..2).for_each(|_| add(&mut before, 1));
    let mut after = client(&node, Some(0)).open("w").unwrap();
    let one = filled(&after, 1);
    assert_eq!(after.next_pass(), 2);
    (1..=2).for_each(|pass| after.push_for_pass(pass, &[Part::new("", &one)]).unwrap());
    assert!(
        refusal(after.push_for_pass(9, &[Part::new("", &one)])).message.contains("is 3, not 9")
    );
    let mut stranger = client(&node, Some(1)).open("w").unwrap();
    assert_eq!(
        refusal(stranger.push_for_pass(0, &[Part::new("", &one)])).kind,
        RefusalKind::Worker
    );
    assert_eq!(level(&after.pull().unwrap()), (3, 3));
}

#[test]
fn a_lone_workers_repeated_rows_are_summed_first_on_every_node() {
    // Adding 1 twice to this leaves it as it is, and adding 2 does not.
    let start = Init::Constant(16_777_216.into());
    for cluster in Cluster::each() {
        let table = TensorSpec::table("", DType::F32, &[1]).with_init(start);
        let mut model = made(&cluster.client(Some(0)), vec![table], sync(1));
        let ids = Vec::from_iter((0..40).map(|index| index / 2));
        model.push_rows("", &ids, &Array2::<f32>::ones((40, 1))).unwrap();
        let rows = model.pull_rows("", &ids).unwrap();
        assert_eq!(rows.as_slice::<f32>().unwrap(), [16_777_218.0; 40]);
    }
}
