//! Nodes with keys, over UDP and through shared memory.

use std::time::Duration;

use ndwire_params::frame::Part;
use ndwire_params::frame::ndarray::Array1;
use ndwire_params::{Client, ClientOptions, Error, Node, NodeOptions, Training};
use ndwire_transport::{Key, Mismatch, OpenError, Options};

fn keyed(byte: Option<u8>, options: Options) -> Options {
    Options { key: byte.map(|byte| Key::from_bytes(&[byte; 32])), ..options }
}

fn node(key: Option<u8>, relay_of: Option<&str>) -> Node {
    let usual = NodeOptions { relay_of: relay_of.map(Into::into), ..NodeOptions::default() };
    let options = NodeOptions { transport: keyed(key, usual.transport), ..usual };
    Node::start("127.0.0.1:0".parse().unwrap(), &options).unwrap()
}

fn ways_to(node: &Node) -> [String; 2] {
    [node.address().to_string(), format!("udp://{}", node.address())]
}

fn connect(servers: &str, key: Option<u8>) -> Result<Client, Error> {
    let (transport, timeout) = (keyed(key, Options::default()), Duration::from_secs(60));
    Client::connect(servers, &ClientOptions { transport, timeout, ..ClientOptions::default() })
}

/// Adds ones to the model `w`, and returns its version.
fn add_ones(servers: &str, key: Option<u8>) -> Result<u64, Error> {
    let ones = Array1::<f32>::ones(100_000);
    let parts = [Part::new("", &ones)];
    let mut model = connect(servers, key)?.create("w", &parts, Training::default())?;
    Ok(model.push_pull(&parts)?.number())
}

#[test]
fn clients_with_the_key_reach_a_node_both_ways_and_through_relays() {
    let origin = node(Some(1), None);
    let relays = ways_to(&origin).map(|way| node(Some(1), Some(&way)));
    let ways = [&origin, &relays[0], &relays[1]].into_iter().flat_map(ways_to);
    let versions = Vec::from_iter(ways.map(|way| add_ones(&way, Some(1)).unwrap()));
    assert_eq!(versions, [1, 2, 3, 4, 5, 6]);
}

#[test]
fn a_client_is_told_how_the_keys_differ_and_changes_nothing() {
    let cases = [
        (Some(1), Some(2), Mismatch::OtherKey),
        (Some(1), None, Mismatch::NoKey),
        (None, Some(2), Mismatch::NeedsKey),
    ];
    std::thread::scope(|scope| {
        for ((ours, theirs, expected), way) in cases.into_iter().flat_map(|it| [(it, 0), (it, 1)]) {
            scope.spawn(move || {
                let node = node(theirs, None);
                let way = &ways_to(&node)[way];
                match add_ones(way, ours) {
                    Err(Error::Open(OpenError::KeyOfPeer { mismatch, .. })) => {
                        assert_eq!(mismatch, expected)
                    }
                    other => panic!("{way}: {other:?}"),
                }
                assert_eq!(add_ones(way, theirs).unwrap(), 1);
            });
        }
    });
}

#[test]
fn a_relay_with_the_wrong_key_tells_its_clients() {
    let origin = node(Some(1), None);
    for way in ways_to(&origin) {
        let relay = node(Some(2), Some(&way));
        let error = add_ones(&ways_to(&relay)[0], Some(2)).unwrap_err();
        assert!(error.to_string().contains("it has a different key"), "{error:?}");
    }
}
