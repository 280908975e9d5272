//! A node that follows others.

use std::assert_matches;
use std::thread;
use std::time::Duration;

use ndwire_params::frame::ndarray::Array2;
use ndwire_params::frame::{DType, Part};
use ndwire_params::function::{CopyRow, Statistic};
use ndwire_params::{
    Adam, ClientOptions, Error, Node, NodeOptions, RefusalKind, RuleSpec, Tensor, TensorSpec,
    Training, UpdaterSpec,
};
use ndwire_testkit::{Faults, Relay, free_address};

use crate::support::*;

fn relay_of(servers: String) -> Cluster {
    Cluster::with(1, &NodeOptions { relay_of: Some(servers), ..NodeOptions::default() })
}

#[test]
fn sync_workers_train_through_a_chain_of_relays() {
    let origin = Cluster::of(3);
    let near = relay_of(origin.servers());
    let far = Cluster { over_udp: true, ..relay_of(near.servers()) };
    zeros(&origin.client(None), SPREAD_LEN, sync(3));
    let mut follower = far.client(None).open("w").unwrap().follow().unwrap();
    thread::scope(|scope| {
        for (worker, way) in [&origin, &near, &far].into_iter().enumerate() {
            let mut model = zeros(&way.client(Some(worker as u64)), SPREAD_LEN, sync(3));
            scope.spawn(move || {
                for pass in 1..=20 {
                    let version = model.push_pull(&[Part::new("", &filled(&model, 1))]).unwrap();
                    assert_eq!(
                        (level(&version), model.next_pass()),
                        ((pass, 3 * pass as i64), pass)
                    );
                }
            });
        }
        while let (number @ ..20, value) = level(&next(&mut follower)) {
            assert_eq!(value, 3 * number as i64);
        }
    });
    assert!(origin.models().iter().all(|it| it.followers == 1));
    assert_eq!(far.client(Some(2)).open("w").unwrap().next_pass(), 20);
}

#[test]
fn edits_of_a_table_are_forwarded_and_read_back_at_once() {
    let origin = Cluster::of(3);
    let relay = relay_of(origin.servers());
    let mut direct = made(
        &origin.client(None),
        vec![TensorSpec::table("", DType::F32, &[2])],
        Training::default(),
    );
    let mut model = relay.client(None).open("w").unwrap();
    model.push_rows("", &[5], &Array2::<f32>::ones((1, 2))).unwrap();
    for into in 6..16 {
        model.call("", &CopyRow { from: into - 1, into }).unwrap();
        assert_eq!(model.aggregate("", Statistic::Sum).unwrap().to_f64(), 2.0 * (into - 4) as f64);
    }
    assert_eq!(
        refusal(model.push_rows("", &[5], &Array2::from_elem((1, 2), f32::NAN))).kind,
        RefusalKind::NotFinite
    );
    assert!(direct.pull().unwrap().arrays().eq(model.pull().unwrap().arrays()));
}

#[test]
fn a_push_that_is_retried_through_a_relay_counts_once() {
    let origin = Cluster::of(2);
    let relay = relay_of(origin.servers());
    let path = Relay::start(relay.nodes[0].address(), Faults::default(), 1);
    let mut reader = zeros(&origin.client(None), SPREAD_LEN, Training::default());
    let mut hasty: ClientOptions = options(None);
    hasty.transport.peer_timeout = Duration::from_millis(500);
    let mut pusher = connect(path.address(), &hasty).open("w").unwrap();
    path.cut_replies(true);
    thread::scope(|scope| {
        scope.spawn(|| pusher.push_rows("", &[0], &Tensor::from_slice(&[1i64])).unwrap());
        wait_until(|| reader.pull().unwrap().number() > 0 && path.clients() > 1);
        path.cut_replies(false);
    });
    assert_eq!((reader.aggregate("", Statistic::Sum).unwrap(), reader.version()), (1.into(), 1));
}

#[test]
fn a_worker_that_times_out_at_a_relay_is_told_who_is_missing() {
    let origin = Cluster::of(2);
    let relay = relay_of(origin.servers());
    zeros(&origin.client(None), SPREAD_LEN, sync(2));
    let mut model = relay.hasty(0).open("w").unwrap();
    let error = model.push_pull(&[Part::new("", &filled(&model, 1))]).unwrap_err();
    assert!(
        matches!(error, Error::Accepted(_)) && error.to_string().contains("worker 1"),
        "{error}"
    );
}

#[test]
fn a_relay_follows_a_drop_and_serves_its_copy_while_its_nodes_are_gone() {
    let origin = Cluster::of(2);
    let (relay, client) = (relay_of(origin.servers()), origin.client(None));
    assert_eq!(refusal(relay.client(None).open("w")).kind, RefusalKind::UnknownModel);
    zeros(&client, 3, Training::default());
    let mut follower = relay.client(None).open("w").unwrap().follow().unwrap();
    next(&mut follower);
    assert!(
        refusal(relay.client(None).drop_model("w")).message.contains("neither makes nor drops")
    );
    client.drop_model("w").unwrap();
    assert_eq!(refusal(follower.next_version(PATIENCE)).kind, RefusalKind::UnknownModel);

    add(&mut zeros(&client, SPREAD_LEN, Training::default()), 4);
    relay.client(None).open("w").unwrap();
    drop((client, origin));
    assert_eq!(level(&relay.client(None).open("w").unwrap().pull().unwrap()), (1, 4));
}

#[test]
fn a_relay_gives_its_memory_back_while_a_push_waits_for_its_pass() {
    let origin = Cluster::of(1);
    let relay_of = Some(origin.servers());
    let relay = Cluster::with(
        1,
        &NodeOptions { relay_of, max_pending_len: 1000, ..NodeOptions::default() },
    );
    let mut direct = zeros(&origin.client(Some(0)), SPREAD_LEN, sync(2));
    let mut relayed = relay.client(Some(1)).open("w").unwrap();
    thread::scope(|scope| {
        let waiting = scope
            .spawn(|| level(&relayed.push_pull(&[Part::new("", &filled(&relayed, 1))]).unwrap()));
        wait_until(|| origin.models()[0].figures["accumulated_updates"] == 1);
        wait_until(|| relay.client(None).status().unwrap()[0].pending_bytes == 0);
        add(&mut direct, 1);
        assert_eq!(waiting.join().unwrap(), (1, 2));
    });
}

#[test]
fn handles_and_followers_carry_on_after_a_relay_restarts() {
    for over_udp in [false, true] {
        let origin = Cluster::of(2);
        let mut relay = Cluster { over_udp, ..relay_of(origin.servers()) };
        let mut direct = zeros(&origin.client(Some(0)), SPREAD_LEN, sync(2));
        let [mut worker, mut reader] =
            [Some(1), None].map(|it| relay.client(it).open("w").unwrap());
        let mut follower = reader.follow().unwrap();
        assert_eq!(level(&next(&mut follower)), (0, 0));
        let mut restart_relay = || {
            let address = relay.nodes.remove(0).address();
            let options =
                NodeOptions { relay_of: Some(origin.servers()), ..NodeOptions::default() };
            relay.nodes.push(Node::start(address, &options).unwrap());
        };

        // The push has reached the nodes, and counts once.
        thread::scope(|scope| {
            let waiting = scope.spawn(|| worker.push_pull(&[Part::new("", &filled(&worker, 1))]));
            wait_until(|| {
                origin
                    .models()
                    .iter()
                    .any(|it| it.figures.get("accumulated_updates") == Some(&1.into()))
            });
            restart_relay();
            add(&mut direct, 10);
            assert_eq!(level(&waiting.join().unwrap().unwrap()), (1, 11));
        });
        // Each is the first to use the relay after a restart.
        restart_relay();
        assert_eq!(level(&next(&mut follower)), (1, 11));
        restart_relay();
        assert_eq!(level(&reader.pull().unwrap()), (1, 11));
        restart_relay();
        assert_eq!(level(&next(&mut reader.follow().unwrap())), (1, 11));

        // They never reach a later model of the name.
        restart_relay();
        origin.client(None).drop_model("w").unwrap();
        zeros(&origin.client(None), SPREAD_LEN, sync(2));
        assert_eq!(refusal(reader.pull()).kind, RefusalKind::UnknownModel);
        assert_eq!(refusal(follower.next_version(PATIENCE)).kind, RefusalKind::UnknownModel);
    }
}

#[test]
fn a_push_that_times_out_at_a_relay_names_the_node_that_is_down() {
    let origin = Cluster::of(1);
    let (relay, address) = (relay_of(origin.servers()), origin.servers());
    zeros(&origin.client(None), 3, Training::default());
    let mut model = relay.hasty(0).open("w").unwrap();
    drop(origin);
    let Err(Error::Unconfirmed(cause)) = model.push(&[Part::new("", &filled(&model, 1))]) else {
        panic!("its fate cannot be known")
    };
    assert!(cause.to_string().contains(&address), "{cause}");
}

#[test]
fn a_push_that_has_passed_a_relay_which_then_restarts_is_not_called_refused() {
    let origin = Cluster::of(1);
    let relay = relay_of(origin.servers());
    zeros(&origin.client(None), 3, sync(2));
    let (mut model, address) = (relay.client(Some(1)).open("w").unwrap(), relay.nodes[0].address());
    thread::scope(|scope| {
        let waiting = scope.spawn(|| model.push_pull(&[Part::new("", &filled(&model, 1))]));
        wait_until(|| origin.models()[0].figures["accumulated_updates"] == 1);
        drop(relay);
        origin.client(None).drop_model("w").unwrap();
        let options = NodeOptions { relay_of: Some(origin.servers()), ..NodeOptions::default() };
        let _relay = Node::start(address, &options).unwrap();
        assert_matches!(waiting.join().unwrap(), Err(Error::Unconfirmed(_)));
    });
}

#[test]
fn a_relay_that_has_told_one_client_that_a_model_is_gone_serves_it_to_no_other() {
    for hears_by_pushing in [false, true] {
        let origin = node();
        let (address, path) =
            (origin.address(), Relay::start(origin.address(), Faults::default(), 1));
        let relay = relay_of(format!("udp://{}", path.address()));
        zeros(&client(&origin, None), 3, Training::default());
        relay.client(None).open("w").unwrap();
        // It is answered from the copy, so nothing upstream is connected for it yet.
        let mut model = relay.client(None).open("w").unwrap();

        // The relay's follower misses the node's goodbye.
        path.cut_replies(true);
        drop(origin);
        let _restarted = Node::start(address, &NodeOptions::default()).unwrap();
        thread::sleep(MOMENT);
        path.cut_replies(false);
        let told = match hears_by_pushing {
            true => refusal(model.push(&[Part::new("", &filled(&model, 1))])),
            false => refusal(relay.client(Some(0)).open("w")),
        };
        assert_eq!(told.kind, RefusalKind::UnknownModel);
        assert_eq!(refusal(model.pull()).kind, RefusalKind::UnknownModel);
    }
}

#[test]
fn a_relay_of_itself_does_not_start() {
    let address = free_address();
    let relay_of = Some(format!("{}, udp://{address}", node().address()));
    let outcome = Node::start(address, &NodeOptions { relay_of, ..NodeOptions::default() });
    assert!(outcome.is_err_and(|error| error.to_string().contains("itself")));
}

#[test]
fn the_learning_rate_in_force_reaches_those_who_open_a_model_through_relays() {
    let origin = Cluster::of(2);
    let near = relay_of(origin.servers());
    let far = Cluster { over_udp: true, ..relay_of(near.servers()) };
    let training =
        |lr| Training::new(UpdaterSpec::Async, RuleSpec::Adam(Adam { lr, ..Adam::default() }));
    let open = |way: &Cluster| {
        let tensors = vec![TensorSpec::new("", DType::F32, &[SPREAD_LEN])];
        made(&way.client(None), tensors, training(0.5))
    };
    let mut direct = open(&origin);
    direct.set_learning_rate(0.25).unwrap();
    assert!([&origin, &far, &near].iter().all(|way| open(way).training() == training(0.25)));

    // No version is published.
    direct.set_learning_rate(0.0).unwrap();
    wait_until(|| open(&far).training() == training(0.0));
    open(&far).set_learning_rate(0.125).unwrap();
    assert!([&far, &near, &origin].iter().all(|way| open(way).training() == training(0.125)));
}
