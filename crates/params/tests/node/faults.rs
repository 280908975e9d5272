//! Bad networks and restarts.

use std::assert_matches;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use ndwire_params::frame::Part;
use ndwire_params::frame::ndarray::Array1;
use ndwire_params::transport::Resolver;
use ndwire_params::{
    Client, ClientOptions, DataOptions, Error, Node, NodeOptions, RefusalKind, Training,
};
use ndwire_testkit::{Faults, Relay};

use crate::support::*;

#[test]
fn sums_are_exact_on_a_hostile_network() {
    for nodes in [1, 3] {
        let cluster = Cluster::of(nodes);
        let (relays, servers) = behind_relays(&cluster, Faults::HOSTILE);
        thread::scope(|scope| {
            for worker in 0..3 {
                let client = Client::connect(&servers, &options(Some(worker))).unwrap();
                scope.spawn(move || {
                    let mut model = zeros(&client, SPREAD_LEN, sync(3));
                    for pass in 1..=10 {
                        let version =
                            model.push_pull(&[Part::new("", &filled(&model, 1))]).unwrap();
                        assert_eq!(level(&version), (pass, 3 * pass as i64));
                    }
                });
            }
        });
        assert!(relays.iter().all(|relay| relay.counters().dropped > 30));
    }
}

fn behind_relays(cluster: &Cluster, faults: Faults) -> (Vec<Relay>, String) {
    let relays =
        Vec::from_iter(cluster.nodes.iter().map(|it| Relay::start(it.address(), faults, 1)));
    let servers = Vec::from_iter(relays.iter().map(|it| it.address().to_string())).join(",");
    (relays, servers)
}

#[test]
fn every_push_counts_once_while_the_paths_to_the_nodes_break_in_turn() {
    let (mut hasty, mut worker_options) = (NodeOptions::default(), options(None));
    hasty.transport.peer_timeout = Duration::from_millis(500);
    worker_options.transport.peer_timeout = Duration::from_millis(500);
    let cluster = Cluster::with(3, &hasty);
    let (relays, servers) = behind_relays(&cluster, Faults::default());
    let (mut reader, is_over) =
        (zeros(&cluster.client(None), SPREAD_LEN, Training::default()), AtomicBool::new(false));
    let open = || Client::connect(&servers, &worker_options).unwrap().open("w").unwrap();
    let consistent = |(number, value)| assert_eq!(number, value as u64);
    let mut follower = open().follow().unwrap();
    let pushed = thread::scope(|scope| {
        let workers = [0, 1].map(|_| {
            let (mut model, is_over) = (open(), &is_over);
            scope.spawn(move || {
                let rounds = (0..).take_while(|_| !is_over.load(Ordering::Relaxed));
                rounds
                    .map(|_| {
                        consistent(level(
                            &model.push_pull(&[Part::new("", &filled(&model, 1))]).unwrap(),
                        ))
                    })
                    .count()
            })
        });
        for (turn, relay) in relays.iter().cycle().take(6).enumerate() {
            if turn < 3 {
                relay.cut_replies(true)
            } else {
                relay.set_faults(Faults::partition())
            }
            // This client settles what the cut ones have left staged.
            for _ in 0..4 {
                consistent(level(&reader.pull().unwrap()));
                thread::sleep(MOMENT);
            }
            relay.cut_replies(false);
            relay.set_faults(Faults::default());
            let seen = reader.pull().unwrap().number();
            while let (number, value) = level(&next(&mut follower))
                && number < seen + 5
            {
                consistent((number, value));
            }
        }
        is_over.store(true, Ordering::Relaxed);
        workers.map(|it| it.join().unwrap()).iter().sum::<usize>()
    });
    assert_eq!(level(&reader.pull().unwrap()), (pushed as u64, pushed as i64));
    assert!(relays.iter().all(|relay| relay.clients() > 4));
}

#[test]
fn a_push_that_is_retried_after_its_reply_was_lost_counts_once() {
    for training in [Training::default(), sync(1)] {
        let node = node();
        let relay = Relay::start(node.address(), Faults::default(), 1);
        let mut hasty: ClientOptions = options(Some(0));
        hasty.transport.peer_timeout = Duration::from_millis(500);
        let mut pusher = zeros(&connect(relay.address(), &hasty), 10, training);
        let mut reader = client(&node, None).open("w").unwrap();
        relay.cut_replies(true);
        thread::scope(|scope| {
            scope.spawn(|| add(&mut pusher, 1));
            // A second client of the relay is the pusher, trying again.
            while reader.pull().unwrap().number() == 0 || relay.clients() < 2 {
                thread::sleep(Duration::from_millis(10));
            }
            relay.cut_replies(false);
        });
        assert_eq!(level(&reader.pull().unwrap()), (1, 1));
    }
}

#[test]
fn after_a_restart_old_handles_fail_and_never_reach_a_new_model() {
    let node = node();
    let (address, client) = (node.address(), client(&node, None));
    let mut old = zeros(&client, 1, Training::default());
    let mut follower = old.follow().unwrap();
    follower.next_version(PATIENCE).unwrap();
    drop(node);

    let node = Node::start(address, &NodeOptions::default()).unwrap();
    let mut new = zeros(&crate::support::client(&node, None), 1, Training::default());
    assert_eq!(
        refusal(old.push(&[Part::new("", &filled(&old, 1))])).kind,
        RefusalKind::UnknownModel
    );
    assert_eq!(refusal(follower.next_version(PATIENCE)).kind, RefusalKind::UnknownModel);
    assert_eq!(level(&new.pull().unwrap()), (0, 0));
    assert!(!client.open("w").unwrap().is_new());
}

#[test]
fn a_follower_keeps_its_deadlines_through_outages_and_then_goes_on() {
    let mut hasty = NodeOptions::default();
    hasty.transport.peer_timeout = Duration::from_millis(500);
    let node = node_with(&hasty);
    let relay = Relay::start(node.address(), Faults::default(), 1);
    let mut model = zeros(&client(&node, None), 1, Training::default());
    let mut options = options(None);
    options.transport.peer_timeout = Duration::from_secs(1);
    let mut follower = connect(relay.address(), &options).open("w").unwrap().follow().unwrap();
    assert_eq!(level(&follower.next_version(PATIENCE).unwrap().unwrap()), (0, 0));
    // Both ends give up in the first outage, and only the node does in the second.
    for looks in [8, 4] {
        relay.set_faults(Faults::partition());
        (0..looks).for_each(|_| assert!(follower.next_version(MOMENT).unwrap().is_none()));
        relay.set_faults(Faults::default());
        assert!(follower.next_version(MOMENT).unwrap().is_none());
    }
    add(&mut model, 1);
    assert_eq!(level(&follower.next_version(PATIENCE).unwrap().unwrap()), (1, 1));
}

#[test]
fn a_push_whose_reply_cannot_be_taken_says_that_it_may_count() {
    let (node, mut options) = (node(), options(None));
    options.transport.max_held_len = 10;
    let mut model = zeros(&connect(node.address(), &options), 100, Training::default());
    let _kept = model.pull().unwrap();
    assert_matches!(model.push(&[Part::new("", &filled(&model, 1))]), Err(Error::Unconfirmed(_)));

    options.transport.max_message_len = 700;
    let mut model = connect(node.address(), &options).open("w").unwrap();
    assert_matches!(
        (model.pull(), model.follow().err()),
        (Err(Error::TooLong(_)), Some(Error::TooLong(_)))
    );
}

#[test]
fn calls_over_a_path_that_drops_long_datagrams_end_with_the_cause() {
    let (mut node_options, mut options) = (NodeOptions::default(), options(None));
    // Long enough that the former backoff took each broken connection for a healthy one.
    node_options.transport.peer_timeout = Duration::from_millis(1500);
    options.transport.peer_timeout = Duration::from_millis(1500);
    options.timeout = Duration::from_secs(4);
    let node = node_with(&node_options);
    let mut reader = zeros(&client(&node, None), SPREAD_LEN, Training::default());
    let relay =
        Relay::start(node.address(), Faults { longest: Some(1000), ..Faults::default() }, 1);
    let open = || connect(relay.address(), &options).open("w").unwrap();
    let errors = thread::scope(|scope| {
        let calls = [
            scope.spawn(|| open().push(&[Part::new("", &Array1::<i64>::ones(SPREAD_LEN))])),
            scope.spawn(|| open().pull().map(drop)),
            scope.spawn(|| {
                let mut follower = open().follow()?;
                loop {
                    assert!(follower.next_version(MOMENT)?.is_none());
                }
            }),
        ];
        calls.map(|call| call.join().unwrap().unwrap_err())
    });
    for error in errors {
        assert!(matches!(&error, Error::TimedOut(cause) if cause.contains("mtu")), "{error:?}");
    }
    assert_eq!(level(&reader.pull().unwrap()), (0, 0));
}

#[test]
fn a_call_follows_the_name_of_a_local_node_to_its_new_address() {
    let directory = tempfile::tempdir().unwrap();
    let node_options =
        NodeOptions { data: Some(DataOptions::new(directory.path())), ..NodeOptions::default() };
    let node = node_with(&node_options);
    let (address, mut options) = (Arc::new(Mutex::new(node.address())), options(None));
    let resolved = address.clone();
    options.transport.resolver = Some(Resolver::new(move |_| Ok(vec![*resolved.lock().unwrap()])));
    let client = Client::connect("node.invalid:1", &options).unwrap();
    let mut model = zeros(&client, 3, Training::default());
    assert_eq!(client.status().unwrap()[0].local_clients, 1);

    drop(node);
    // The client learns of the goodbye before its next call.
    thread::sleep(MOMENT);
    let moved = Node::start(SocketAddr::from(([127, 0, 0, 2], 0)), &node_options).unwrap();
    *address.lock().unwrap() = moved.address();
    add(&mut model, 1);
    assert_eq!(level(&model.pull().unwrap()), (1, 1));
}
