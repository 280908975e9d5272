//! Back pressure, and large reads beside small ones.

use std::assert_matches;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Barrier, LazyLock, Once};
use std::thread;
use std::time::Duration;

use ndwire_params::frame::{DType, Part};
use ndwire_params::function::{Function, Partition, Results, Split};
use ndwire_params::transport::Interrupt;
use ndwire_params::{
    Client, ClientOptions, Error, NodeOptions, Progress, Refusal, RefusalKind, Selection, Tensor,
    TensorSpec, Training,
};
use ndwire_testkit::{Bottleneck, Faults, Relay};

use crate::support::*;

const PUSH_LEN: usize = SPREAD_LEN * size_of::<i64>();

fn budget(len: usize) -> NodeOptions {
    NodeOptions { max_pending_len: len, ..NodeOptions::default() }
}

#[test]
fn a_worker_far_ahead_is_held_back_and_the_open_pass_still_has_room() {
    // With the first budget a push asks before it is sent, and with the second it does not.
    for (nodes, early) in [(1, 2), (2, 2), (1, 40), (2, 40)] {
        let cluster = Cluster::with(nodes, &budget(PUSH_LEN * (2 * early + 1)));
        let mut quick = zeros(&cluster.hasty(0), SPREAD_LEN, sync(2));
        (0..=early).for_each(|_| add(&mut quick, 1));
        let Err(Error::TimedOut(what)) = quick.push(&[Part::new("", &filled(&quick, 1))]) else {
            panic!("it was let in")
        };
        assert!(what.contains("room for a push") && what.contains("worker 1"), "{what}");

        let mut slow = zeros(&cluster.client(Some(1)), SPREAD_LEN, sync(2));
        (0..=early).for_each(|_| add(&mut slow, 10));
        assert_eq!(level(&slow.pull().unwrap()), (early as u64 + 1, 11 * (early as i64 + 1)));
        assert!(cluster.client(None).status().unwrap().iter().all(|it| it.pending_bytes == 0));
    }
}

#[test]
fn many_workers_that_never_wait_stay_within_the_budget_and_the_sum_is_exact() {
    for (limit, training) in
        [(PUSH_LEN * 6, sync(6)), (PUSH_LEN / 2, sync(6)), (PUSH_LEN * 2, Training::default())]
    {
        for cluster in Cluster::each_with(&budget(limit)) {
            let mut reader = zeros(&cluster.client(None), SPREAD_LEN, training.clone());
            thread::scope(|scope| {
                let workers = Vec::from_iter((0..6).map(|worker| {
                    let mut model = cluster.client(Some(worker)).open("w").unwrap();
                    scope.spawn(move || (0..30).for_each(|_| add(&mut model, worker as i64)))
                }));
                let watcher = cluster.client(None);
                while !workers.iter().all(|it| it.is_finished()) {
                    let pending = watcher.status().unwrap().iter().map(|it| it.pending_bytes).max();
                    assert!(pending <= Some(limit.max(PUSH_LEN)), "{pending:?}");
                }
            });
            assert_eq!(level(&reader.pull().unwrap()).1, 30 * 15);
        }
    }
}

#[test]
fn a_pull_that_is_stuck_on_its_way_holds_up_nobody_and_keeps_its_version() {
    static GATE: LazyLock<Barrier> = LazyLock::new(|| Barrier::new(2));
    let node = node();
    let slow = Faults {
        bottleneck: Some(Bottleneck { bytes_per_s: 4e6, queue_len: 64 << 10 }),
        ..Faults::default()
    };
    let relay = Relay::start(node.address(), slow, 1);
    let mut model = zeros(&client(&node, None), 2_000_000, Training::default());
    let once = Once::new();
    let progress = Some(Progress::new(move |_, _| once.call_once(|| _ = GATE.wait())));
    let mut puller =
        connect(relay.address(), &ClientOptions { progress, ..options(None) }).open("w").unwrap();
    thread::scope(|scope| {
        let pulling = scope.spawn(|| level(&puller.pull().unwrap()));
        GATE.wait();
        relay.cut_replies(true);
        add(&mut model, 1);
        assert_eq!(model.pull_rows("", &[1_999_999]).unwrap().as_slice::<i64>().unwrap(), [1]);
        assert!(!pulling.is_finished());
        relay.set_faults(Faults::default());
        relay.cut_replies(false);
        assert_eq!(pulling.join().unwrap(), (0, 0));
    });
}

static MEETING: LazyLock<Barrier> = LazyLock::new(|| Barrier::new(2));

/// Reads the first element, after the test has met it twice.
struct Lingering;

impl Function for Lingering {
    const NAME: &'static str = "lingering";
    type Args = ();
    type Output = u8;

    fn split(&self, _: &TensorSpec) -> Result<Split<'_, ()>, Refusal> {
        Ok(Split::new((), Selection::Whole))
    }

    fn run((): &(), partition: &mut Partition<'_>) -> Option<Tensor> {
        (0..2).for_each(|_| _ = MEETING.wait());
        Some(Tensor::serialize(&partition.read().bytes()[0]))
    }

    fn merge(&self, results: Results<'_>) -> Result<u8, Refusal> {
        Ok(results.deserialize()?[0])
    }
}

#[test]
fn a_large_read_runs_on_its_version_beside_small_requests() {
    let mut options = NodeOptions::default();
    options.extensions.function::<Lingering>();
    let node = node_with(&options);
    let open = |client: Client| {
        made(&client, vec![TensorSpec::new("", DType::U8, &[5 << 20])], Training::default())
    };
    let [mut large, mut small] = [0, 1].map(|_| open(client(&node, None)));
    thread::scope(|scope| {
        let reading = scope.spawn(|| large.call("", &Lingering).unwrap());
        MEETING.wait();
        small.push_rows("", &[0], &Tensor::from_slice(&[7u8])).unwrap();
        assert_eq!(small.pull_rows("", &[0]).unwrap().bytes(), [7]);
        MEETING.wait();
        assert_eq!(reading.join().unwrap(), 0);
    });
}

#[test]
fn a_short_request_for_an_absurd_result_is_refused() {
    let node = node();
    let tensors = vec![
        TensorSpec::new("wide", DType::F32, &[1, 1 << 24]),
        TensorSpec::table("table", DType::F32, &[1 << 40]),
    ];
    let mut model = made(&client(&node, None), tensors, Training::default());
    assert_eq!(refusal(model.pull_rows("wide", &[0; 1 << 16])).kind, RefusalKind::Limit);
    assert_eq!(
        refusal(model.read("table", Selection::Elements(&[[1, 1]]))).kind,
        RefusalKind::Limit
    );
}

#[test]
fn a_push_that_never_got_room_is_not_taken_for_an_earlier_one() {
    static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);
    let (cluster, mut hasty) = (Cluster::with(1, &budget(PUSH_LEN)), options(Some(0)));
    hasty.timeout = MOMENT * 10;
    hasty.transport.interrupt = Some(Interrupt::new(|| IS_INTERRUPTED.load(Ordering::Relaxed)));
    let mut model = zeros(&cluster.client_with(&hasty), SPREAD_LEN, sync(2));
    add(&mut model, 1);
    IS_INTERRUPTED.store(true, Ordering::Relaxed);
    assert_matches!(model.pull(), Err(Error::Interrupted));
    IS_INTERRUPTED.store(false, Ordering::Relaxed);
    let outcome = model.push_pull(&[Part::new("", &filled(&model, 1))]);
    assert!(matches!(outcome, Err(Error::TimedOut(_))) && model.next_pass() == 1, "{outcome:?}");
}

const UPLOAD_MIB: usize = 8;
const GRANT_LIFETIME: Duration = Duration::from_secs(2);

/// Nodes with room for one update of their model, whose grants expire soon.
fn start_with_room_for_one_upload(node_count: usize, over_udp: bool) -> Cluster {
    let mut options = budget(UPLOAD_MIB << 20);
    options.transport.peer_timeout = GRANT_LIFETIME;
    let cluster = Cluster { over_udp, ..Cluster::with(node_count, &options) };
    zeros(&cluster.client(None), (UPLOAD_MIB << 20) / size_of::<i64>(), Training::default());
    cluster
}

#[test]
fn an_upload_that_outlasts_its_grant_keeps_its_share_of_the_budget() {
    let check = |node_count, over_udp| {
        let (cluster, report_count) =
            (start_with_room_for_one_upload(node_count, over_udp), Arc::new(AtomicUsize::new(0)));
        let counted = report_count.clone();
        let progress = Some(Progress::new(move |_, _| {
            counted.fetch_add(1, Ordering::Relaxed);
            thread::sleep(GRANT_LIFETIME / 4);
        }));
        let mut slow =
            cluster.client_with(&ClientOptions { progress, ..options(None) }).open("w").unwrap();
        let mut other = cluster.client(None).open("w").unwrap();
        thread::scope(|scope| {
            scope.spawn(|| add(&mut slow, 1));
            wait_until(|| report_count.load(Ordering::Relaxed) > 0);
            add(&mut other, 10);
        });
        assert_eq!(
            (slow.version(), other.version()),
            (1, 2),
            "{node_count} nodes, UDP: {over_udp}"
        );
    };
    thread::scope(|scope| {
        for (node_count, over_udp) in [(1, false), (1, true), (2, true)] {
            scope.spawn(move || check(node_count, over_udp));
        }
    });
}

#[test]
fn an_upload_that_has_stopped_gives_its_share_of_the_budget_back() {
    let (cluster, gate, once) =
        (start_with_room_for_one_upload(1, false), Arc::new(Barrier::new(2)), Once::new());
    let reached = gate.clone();
    let progress =
        Some(Progress::new(move |_, _| once.call_once(|| (0..2).for_each(|_| _ = reached.wait()))));
    let mut stopped =
        cluster.client_with(&ClientOptions { progress, ..options(None) }).open("w").unwrap();
    let mut other = cluster.client(None).open("w").unwrap();
    thread::scope(|scope| {
        scope.spawn(|| add(&mut stopped, 1));
        gate.wait();
        let outcome = other.push(&[Part::new("", &filled(&other, 10))]);
        gate.wait();
        outcome.unwrap();
    });
    assert_eq!((other.version(), level(&other.pull().unwrap())), (1, (2, 11)));
}
