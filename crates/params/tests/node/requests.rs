//! Creating, pushing and pulling.

use std::thread;

use ndwire_params::frame::ndarray::{Array1, Array2, arr0, array};
use ndwire_params::frame::{Address, DType, Part};
use ndwire_params::{
    Client, ClientOptions, Error, Init, ModelSpec, Node, NodeOptions, RefusalKind, TensorSpec,
    Training,
};
use ndwire_testkit::free_address;

use crate::support::*;

#[test]
fn a_push_may_name_some_of_the_tensors() {
    let node = node();
    let (weights, steps, none) =
        (array![[1.0f32, 2.0], [3.0, 4.0]], arr0(5i64), Array2::<u8>::zeros((0, 3)));
    let initial =
        [Part::new("weights", &weights), Part::new("steps", &steps), Part::new("none", &none)];
    let mut model = client(&node, None).create("m", &initial, Training::default()).unwrap();
    model.push(&[Part::new("steps", &arr0(1i64)), Part::new("none", &none)]).unwrap();
    let version = model.push_pull(&[Part::new("weights", &weights.t())]).unwrap();
    assert_eq!(version.number(), 2);
    assert_eq!(version.get("weights").unwrap().as_slice::<f32>().unwrap(), [2.0, 5.0, 5.0, 8.0]);
    assert_eq!(version.get("steps").unwrap().as_slice::<i64>().unwrap(), [6]);
    assert_eq!(version.get("none").unwrap().shape(), [0, 3]);
}

#[test]
fn a_push_that_does_not_fit_names_both_sides_and_changes_nothing() {
    let node = node();
    let (a, b) = (Array2::<f32>::zeros((2, 3)), Array1::<f32>::zeros(4));
    let mut model = client(&node, None)
        .create("m", &[Part::new("a", &a), Part::new("b", &b)], Training::default())
        .unwrap();
    let (good, transposed, doubles, row) =
        (b + 1.0, a.t(), Array2::<f64>::ones((2, 3)), Array2::<f32>::ones((1, 3)));
    for (bad, words) in [
        (Part::new("a", &transposed), ["f32 [2, 3]", "f32 [3, 2]"]),
        (Part::new("a", &doubles), ["f32 [2, 3]", "f64 [2, 3]"]),
        (Part::new("c", &a), [r#"["a", "b"]"#, r#""c""#]),
        (Part::new("a", &row).at(Address::Rows(&[2])), ["row 2", "2 rows"]),
    ] {
        let refusal = refusal(model.push(&[Part::new("b", &good), bad]));
        assert_eq!(refusal.kind, RefusalKind::Mismatch);
        assert!(words.iter().all(|word| refusal.message.contains(word)), "{refusal}");
    }
    let version = model.pull().unwrap();
    assert_eq!(version.number(), 0);
    assert_eq!(version.get("b").unwrap().as_slice::<f32>().unwrap(), [0.0; 4]);
}

#[test]
fn an_unknown_model_is_named_beside_those_that_exist() {
    let node = node();
    let client = client(&node, None);
    zeros(&client, 1, Training::default());
    assert_eq!(refusal(client.open("x")).message, r#"there is no model "x"; the node has ["w"]"#);
}

#[test]
fn the_first_create_wins_and_a_different_one_fails() {
    let node = node();
    let client = client(&node, None);
    let mut first = zeros(&client, 2, Training::default());
    add(&mut first, 4);
    let mut second = zeros(&client, 2, Training::default());
    assert_eq!(
        (first.is_new(), second.is_new(), level(&second.pull().unwrap())),
        (true, false, (1, 4))
    );
    for (len, training, words) in
        [(3, Training::default(), "i64 [2], not i64 [3]"), (2, sync(2), "sync of 2")]
    {
        let refusal =
            refusal(client.create("w", &[Part::new("", &Array1::<i64>::zeros(len))], training));
        assert!(
            refusal.kind == RefusalKind::Conflict && refusal.message.contains(words),
            "{refusal}"
        );
    }
}

#[test]
fn a_model_that_cannot_exist_is_refused() {
    let node = node();
    let client = client(&node, None);
    let vast = Init::Uniform { low: 0.0, high: 1e300, seed: 0 };
    let tensor = |shape: &[usize]| TensorSpec::new("t", DType::F32, shape);
    for (name, tensors, kind) in [
        ("huge", vec![tensor(&[1 << 50])], RefusalKind::Limit),
        ("overflow", vec![tensor(&[1 << 40, 1 << 40])], RefusalKind::Invalid),
        ("deep", vec![tensor(&[1; 33])], RefusalKind::Invalid),
        ("twice", vec![tensor(&[1]), tensor(&[1])], RefusalKind::Invalid),
        ("vast", vec![tensor(&[1]).with_init(vast)], RefusalKind::Invalid),
        ("empty", vec![], RefusalKind::Invalid),
        ("", vec![tensor(&[1])], RefusalKind::Invalid),
        ("new\nline", vec![tensor(&[1])], RefusalKind::Invalid),
    ] {
        let refusal = refusal(client.create_with(
            name,
            &ModelSpec { tensors, training: Training::default() },
            &[],
        ));
        assert_eq!(refusal.kind, kind, "{name}");
    }
    assert!(client.status().unwrap()[0].models.is_empty());
}

#[test]
fn concurrent_pushes_all_count_and_no_pull_sees_half_of_one() {
    let node = node();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let mut model = zeros(&client(&node, None), 400_000, Training::default());
                for _ in 0..10 {
                    let (number, value) =
                        level(&model.push_pull(&[Part::new("", &filled(&model, 1))]).unwrap());
                    assert_eq!(number, value as u64);
                }
            });
        }
    });
    assert_eq!(level(&client(&node, None).open("w").unwrap().pull().unwrap()), (40, 40));
}

#[test]
fn a_client_may_start_before_its_node() {
    let address = free_address();
    let early = connect(address, &ClientOptions { timeout: MOMENT, ..options(None) });
    let Err(Error::TimedOut(what)) = early.status() else { panic!("it did not time out") };
    assert_eq!(what, format!("the node at {address}"));
    thread::scope(|scope| {
        let waiting = scope.spawn(|| connect(address, &options(None)).status().unwrap());
        thread::sleep(MOMENT);
        let _node = Node::start(address, &NodeOptions::default()).unwrap();
        assert_eq!(waiting.join().unwrap()[0].address, address.to_string());
    });
}

#[test]
fn a_node_on_this_host_is_reached_through_shared_memory_unless_udp_is_asked_for() {
    let local_clients = |client: &Client| client.status().unwrap()[0].local_clients;
    let address = free_address();
    let early = Client::connect(&address.to_string(), &options(None)).unwrap();
    let node = Node::start(address, &NodeOptions::default()).unwrap();
    let remote = connect(address, &options(None));
    let mut model = zeros(&remote, 1, Training::default());
    add(&mut model, 1);
    next(&mut model.follow().unwrap());
    assert_eq!(local_clients(&remote), 0);

    let mut model = zeros(&early, 1, Training::default());
    add(&mut model, 1);
    let (_follower, late) =
        (model.follow().map(|mut it| (next(&mut it), it)).unwrap(), client(&node, None));
    assert_eq!(local_clients(&late), 3);
}
