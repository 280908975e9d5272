//! Replication to followers.

use std::assert_matches;
use std::thread;
use std::time::Duration;

use ndwire_params::frame::ndarray::{Array1, Array2};
use ndwire_params::frame::{DType, Part};
use ndwire_params::{Error, TensorSpec, Training};

use crate::support::*;

#[test]
fn a_late_follower_gets_the_current_version_and_then_each_new_one() {
    let node = node();
    let mut model = zeros(&client(&node, None), 10, Training::default());
    (0..3).for_each(|_| add(&mut model, 1));
    let mut follower = model.follow().unwrap();
    for number in 3..20 {
        let version = next(&mut follower);
        assert_eq!((level(&version), version.skipped()), ((number, number as i64), 0));
        add(&mut model, 1);
    }
    assert_eq!(client(&node, None).status().unwrap()[0].models[0].followers, 1);
}

#[test]
fn nothing_is_replicated_until_the_updater_says_so() {
    let node = node();
    let [mut first, mut second] = [0, 1].map(|id| zeros(&client(&node, Some(id)), 10, sync(2)));
    let mut follower = first.follow().unwrap();
    assert_eq!(level(&next(&mut follower)), (0, 0));
    add(&mut first, 1);
    assert!(follower.next_version(MOMENT).unwrap().is_none());
    add(&mut second, 2);
    assert_eq!(level(&next(&mut follower)), (1, 3));
}

#[test]
fn a_slow_follower_skips_to_the_newest_and_knows_how_many_it_missed() {
    for len in [10, 1_000_000] {
        let node = node();
        let mut model = zeros(&client(&node, None), len, Training::default());
        let mut follower = model.follow().unwrap();
        assert_eq!(level(&next(&mut follower)), (0, 0));
        (0..10).for_each(|_| add(&mut model, 1));
        thread::sleep(MOMENT);
        add(&mut model, 1);
        let version = next(&mut follower);
        assert_eq!((level(&version), version.skipped()), ((11, 11), 10));
    }
}

#[test]
fn a_follower_that_only_looks_now_and_then_still_gets_versions() {
    let node = node();
    let mut model = zeros(&client(&node, None), 10, Training::default());
    let mut follower = model.follow().unwrap();
    let looks = std::iter::repeat_with(|| {
        add(&mut model, 1);
        thread::sleep(MOMENT);
        follower.next_version(Duration::ZERO).unwrap()
    });
    assert_eq!(looks.take(100).flatten().take(3).count(), 3);
}

#[test]
fn a_version_of_many_tensors_is_never_mixed_with_another() {
    let names = Vec::from_iter((0..30).map(|index| format!("layer{index}")));
    let arrays =
        |value| Vec::from_iter((0..30).map(|index| Array1::from_elem(1 + index * 500, value)));
    let [start, ones] = [0i64, 1].map(arrays);
    for cluster in Cluster::each() {
        let mut reader =
            cluster.client(None).create("m", &parts(&names, &start), Training::default()).unwrap();
        let mut follower = reader.follow().unwrap();
        let until_the_end = |look: &mut dyn FnMut() -> (u64, i64)| {
            while let (number @ ..30, value) = look() {
                assert_eq!(number, value as u64);
            }
        };
        thread::scope(|scope| {
            scope.spawn(|| until_the_end(&mut || level(&next(&mut follower))));
            scope.spawn(|| until_the_end(&mut || level(&reader.pull().unwrap())));
            let mut model = cluster.client(None).open("m").unwrap();
            for number in (2..=30).step_by(2) {
                model.push(&parts(&names, &ones)).unwrap();
                model.set(&parts(&names, &arrays(number))).unwrap();
            }
        });
    }
}

fn parts<'a>(names: &'a [String], arrays: &'a [Array1<i64>]) -> Vec<Part<'a>> {
    names.iter().zip(arrays).map(|(name, it)| Part::new(name, it)).collect()
}

#[test]
fn when_few_rows_changed_only_those_travel() {
    let dense = TensorSpec::new("rows", DType::I64, &[20_000, 8]);
    for tensor in
        [dense.clone(), dense.with_blocks(999, 3), TensorSpec::table("rows", DType::I64, &[8])]
    {
        for cluster in Cluster::each() {
            let tensors = vec![tensor.clone(), TensorSpec::new("untouched", DType::U8, &[1 << 20])];
            let mut model = made(&cluster.client(None), tensors, Training::default());
            let mut push = |rows: &[u64]| {
                model.push_rows("rows", rows, &Array2::<i64>::ones((rows.len(), 8))).unwrap()
            };
            push(&Vec::from_iter(0..19_999));
            let mut reader = cluster.client(None).open("w").unwrap();
            let mut follower = reader.follow().unwrap();
            let first = next(&mut follower);
            assert!(first.received_len() > 2 << 20);

            // The follower falls behind by several versions.
            [[5, 2], [19_999, 5], [7000, 2]].iter().for_each(|rows| push(rows));
            thread::sleep(MOMENT);
            let version = next(&mut follower);
            assert!(version.received_len() < 4000, "{}", version.received_len());
            let pulled = reader.pull().unwrap();
            assert!(version.number() == 4 && version.arrays().eq(pulled.arrays()));
            assert_eq!(first.get("rows").unwrap().as_slice::<i64>().unwrap()[5 * 8], 1);
        }
    }
}

#[test]
fn a_frozen_follower_is_sent_nothing_more_and_slows_nobody() {
    for cluster in Cluster::each() {
        let mut model = zeros(&cluster.client(None), 1 << 20, Training::default());
        let mut follower = model.follow().unwrap();
        let version_len = next(&mut follower).received_len();
        assert!(follower.next_version(MOMENT).unwrap().is_none());
        (0..12).for_each(|_| add(&mut model, 1));
        thread::sleep(MOMENT);
        // It had asked for one, and now gets the newest as well.
        let version = next(&mut follower);
        assert_eq!((level(&version), version.skipped()), ((12, 12), 11));
        assert!(version.received_len() <= 2 * version_len);
    }
}

#[test]
fn a_new_follower_has_the_timeout_that_its_client_was_last_given() {
    let node = node();
    let client = connect(node.address(), &options(None));
    let model = zeros(&client, 1, Training::default());
    client.set_timeout(MOMENT);
    drop(node);
    let outcome = model.follow().and_then(|mut follower| follower.next_version(PATIENCE / 6));
    assert_matches!(outcome, Err(Error::TimedOut(_)));
}
