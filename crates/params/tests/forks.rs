//! Nodes and clients in a forked child. The tests take turns, so that no other's thread holds a lock.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ndwire_params::frame::Part;
use ndwire_params::frame::ndarray::array;
use ndwire_params::{Client, ClientOptions, DataOptions, Error, Node, NodeOptions, Training};
use ndwire_testkit::fork;

fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn start(options: &NodeOptions) -> Node {
    Node::start("127.0.0.1:0".parse().unwrap(), options).unwrap()
}

fn connect(node: &Node) -> Client {
    Client::connect(&node.address().to_string(), &ClientOptions::default()).unwrap()
}

#[test]
fn a_child_that_stops_an_inherited_node_leaves_it_running() {
    let _turn = turn();
    let (node, child) = fork(start(&NodeOptions::default()), |node, _| node.stop().unwrap());
    child.succeeds();
    assert_eq!(connect(&node).status().unwrap().len(), 1);
}

/// A child that pushed would use its parent's tickets, and the parent's pushes would pass for retries.
#[test]
fn a_child_cannot_use_an_inherited_client_even_if_it_has_no_connections() {
    let _turn = turn();
    let (node, one) = (start(&NodeOptions::default()), array![1]);
    let (client, update) = (connect(&node), [Part::new("", &one)]);
    let model = client.create("w", &update, Training::default()).unwrap();
    let handles = (model.follow().unwrap(), model);
    client.disconnect();
    let ((_, mut model), child) = fork(handles, |(mut follower, mut model), _| {
        let errors = [
            model.push(&update).err(),
            client.status().err(),
            follower.next_version(Duration::ZERO).err(),
        ];
        assert!(errors.iter().all(|it| matches!(it, Some(Error::Inherited(_)))), "{errors:?}");
        client.disconnect();
    });
    child.succeeds();
    assert_eq!(model.push_pull(&update).unwrap().single().unwrap().as_slice::<i32>().unwrap(), [2]);
}

#[test]
fn a_child_holds_neither_the_folder_nor_the_http_port_of_a_node() {
    let _turn = turn();
    let folder = tempfile::tempdir().unwrap();
    let (data, http) = (Some(DataOptions::new(folder.path())), "127.0.0.1:0".parse().ok());
    let options = NodeOptions { data, http, ..NodeOptions::default() };
    let (node, mut child) = fork(start(&options), |_node, line| line.hear());
    let http = node.http_address();
    node.stop().unwrap();
    start(&NodeOptions { http, ..options });
    child.kill();
}
