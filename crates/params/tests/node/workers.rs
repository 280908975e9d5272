//! Workers that leave, come back, straggle and die.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use ndwire_params::frame::Part;
use ndwire_params::{ClientOptions, Progress, RefusalKind, Training, UpdaterSpec};

use crate::support::*;

#[test]
fn one_leaves_after_three_passes_and_the_others_finish_five() {
    for cluster in Cluster::each() {
        thread::scope(|scope| {
            for worker in 0..3 {
                let mut model = zeros(&cluster.client(Some(worker)), SPREAD_LEN, sync(3));
                scope.spawn(move || {
                    if worker == 0 {
                        // It does not wait, so its pushes and its leave are early.
                        (0..3).for_each(|_| add(&mut model, 100));
                        return model.leave().unwrap();
                    }
                    for expected in [(1, 102), (2, 204), (3, 306), (4, 308), (5, 310)] {
                        assert_eq!(
                            level(&model.push_pull(&[Part::new("", &filled(&model, 1))]).unwrap()),
                            expected
                        );
                    }
                });
            }
        });
    }
}

#[test]
fn a_leave_closes_the_pass_and_a_join_opens_a_seat_again() {
    let cluster = Cluster::of(2);
    let [mut first, mut second] =
        [0, 1].map(|id| zeros(&cluster.client(Some(id)), SPREAD_LEN, sync(2)));
    add(&mut first, 1);
    (0..2).for_each(|_| second.leave().unwrap());
    assert_eq!(level(&first.pull().unwrap()), (1, 1));
    assert!(
        refusal(second.push(&[Part::new("", &filled(&second, 1))])).message.contains("has left")
    );

    second.join().unwrap();
    add(&mut first, 1);
    assert_eq!((second.next_pass(), level(&second.pull().unwrap())), (1, (1, 1)));
    add(&mut second, 10);
    assert_eq!(level(&first.pull().unwrap()), (2, 12));
    assert_eq!(refusal(cluster.client(None).open("w").unwrap().leave()).kind, RefusalKind::Worker);
}

#[test]
fn a_restarted_worker_resumes_with_nothing_counted_twice() {
    for cluster in Cluster::each() {
        let start = |id| zeros(&cluster.client(Some(id)), SPREAD_LEN, sync(2));
        let (mut steady, mut before) = (start(0), start(1));
        (0..3).for_each(|_| add(&mut before, 1));
        drop(before);
        (0..5).for_each(|_| add(&mut steady, 10));
        let mut after = start(1);
        assert_eq!((after.next_pass(), level(&after.pull().unwrap())), (3, (3, 33)));
        (1..5).for_each(|pass| {
            after.push_for_pass(pass, &[Part::new("", &filled(&after, 1))]).unwrap()
        });
        assert_eq!(level(&steady.pull().unwrap()), (5, 55));
        assert!(cluster.models().iter().all(|it| it.staged == 0));
    }
}

#[test]
fn a_straggler_is_left_out_until_it_pushes_again() {
    let cluster = Cluster::of(2);
    let training = adding(UpdaterSpec::Sync { workers: count(2), patience: Some(MOMENT * 5) });
    let [mut quick, mut slow] =
        [0, 1].map(|id| zeros(&cluster.client(Some(id)), SPREAD_LEN, training.clone()));
    add(&mut slow, 10);
    (0..3).for_each(|_| add(&mut quick, 1));
    assert_eq!(level(&quick.pull().unwrap()), (3, 13));
    let figures = cluster.models().into_iter().find(|it| it.is_first).unwrap().figures;
    assert_eq!((&figures["workers"], &figures["left_out"]), (&2.into(), &[1].into()));

    let late = refusal(slow.push_for_pass(1, &[Part::new("", &filled(&slow, 10))]));
    assert!(late.message.contains("is 3, not 1"), "{late}");
    add(&mut slow, 10);
    add(&mut quick, 1);
    assert_eq!(level(&slow.pull().unwrap()), (4, 24));
}

#[test]
fn no_part_of_a_push_that_dies_on_its_way_to_any_node_is_ever_seen() {
    const LEN: usize = 3 << 18;
    for (over_udp, training) in [(false, sync(1)), (true, sync(1)), (false, Training::default())] {
        let cluster = Cluster { over_udp, ..Cluster::of(3) };
        let mut survivor = zeros(&cluster.client(Some(0)), LEN, training);
        // Each node's share makes two reports.
        for last_report in [0, 2, 4] {
            let reports = AtomicUsize::new(0);
            let die = move |_, _| {
                if reports.fetch_add(1, Ordering::Relaxed) == last_report {
                    panic::resume_unwind(Box::new(()));
                }
            };
            let options = ClientOptions { progress: Some(Progress::new(die)), ..options(Some(0)) };
            let mut doomed = cluster.client_with(&options).open("w").unwrap();
            assert!(panic::catch_unwind(AssertUnwindSafe(move || add(&mut doomed, 100))).is_err());
            wait_until(|| {
                assert_eq!(level(&survivor.pull().unwrap()), (0, 0));
                cluster.models().iter().all(|it| it.staged == 0)
            });
        }
        add(&mut survivor, 1);
        assert_eq!((level(&survivor.pull().unwrap()), survivor.next_pass()), ((1, 1), 1));
    }
}
