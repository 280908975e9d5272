//! Addresses that change, or that resolve to IPv6, between two hosts.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use ndwire_params::frame::Part;
use ndwire_params::frame::ndarray::Array1;
use ndwire_params::{Client, ClientOptions, Node, NodeOptions, Training};
use ndwire_testkit::{Hosts, Wiring, pattern};
use ndwire_transport::{Channel, HostPort, Key, Options, Publication, Resolver, Subscription};

use crate::ticker::PATIENCE;

/// The left host connects, and the right one listens. Each has IPv6 addresses that end as its IPv4 one.
fn create_hosts() -> Hosts {
    let hosts = Hosts::new(Wiring::Direct, true);
    for (host, last) in [(&hosts.left, 1), (&hosts.right, 2)] {
        host.shell(&format!(
            "ip address add fd00::{last}/64 dev eth0 nodad; ip address add fe80::{last}/64 dev eth0 nodad"
        ));
    }
    hosts
}

/// `old` and `new` are the ends of the left host's IPv4 and global IPv6 addresses.
fn change_addresses(hosts: &Hosts, old: u8, new: u8) {
    hosts.left.shell(&format!(
        "ip address delete 10.0.0.{old}/24 dev eth0; ip address add 10.0.0.{new}/24 dev eth0
         ip address delete fd00::{old}/64 dev eth0; ip address add fd00::{new}/64 dev eth0 nodad"
    ));
}

/// Runs `test` on each case at once, with `udp` and `fanout`, with a key and with plaintext.
fn for_each_scheme<T: Sync>(cases: &[T], test: impl Fn(&T, &str, Options) + Sync) {
    thread::scope(|scope| {
        for (case, scheme) in cases.iter().flat_map(|case| [(case, "udp"), (case, "fanout")]) {
            for key in [None, Some(Key::from_bytes(&[1; 32]))] {
                let (test, options) =
                    (&test, Options { key, plaintext: true, ..Options::default() });
                scope.spawn(move || test(case, scheme, options));
            }
        }
    });
}

/// The right host listens on `listening`, and the left one connects to `connecting`.
fn open_ends(
    hosts: &Hosts,
    scheme: &str,
    [listening, connecting]: [&str; 2],
    options: &Options,
) -> (Publication, Subscription) {
    let ends = [(&hosts.right, listening), (&hosts.left, connecting)].map(|(host, address)| {
        (host, format!("{scheme}://{address}:7000").parse::<Channel>().unwrap())
    });
    let is_fanout = usize::from(scheme == "fanout");
    let [(publishing, to), (subscribing, from)] = [&ends[1 - is_fanout], &ends[is_fanout]];
    (
        publishing.run(|| Publication::open_with(to, 1, options).unwrap()),
        subscribing.run(|| Subscription::open_with(from, 1, options).unwrap()),
    )
}

fn assert_delivers(publication: &mut Publication, subscription: &mut Subscription) {
    let message = pattern(1, 100_000);
    publication.send(&message, PATIENCE).unwrap();
    assert!(subscription.recv(PATIENCE).unwrap()[..] == message);
    publication.flush(PATIENCE).unwrap();
}

fn parse_addresses(texts: &[&str]) -> Vec<SocketAddr> {
    texts.iter().map(|text| format!("{text}:7000").parse().unwrap()).collect()
}

#[test]
#[ignore = "needs root, for test hosts; tools/test --all runs it"]
fn a_stream_and_its_replies_lose_nothing_when_the_connecting_hosts_address_changes() {
    let cases = [
        ["10.0.0.2", "10.0.0.2"],
        ["[fd00::2]", "[fd00::2]"],
        ["10.0.0.2", "peer.test"],
        ["[fd00::2]", "peer.test"],
    ];
    for_each_scheme(&cases, |&addresses, scheme, options| {
        let resolver = Some(Resolver::new(move |_| Ok(parse_addresses(&addresses[..1]))));
        let hosts = create_hosts();
        let (mut publication, mut subscription) =
            open_ends(&hosts, scheme, addresses, &Options { resolver, ..options });
        publication.send(b"first", PATIENCE).unwrap();
        let source = *subscription.recv(PATIENCE).unwrap().source();
        let mut replies = [2, 3].map(|stream| publication.subscribe_to_replies(stream).unwrap());
        let mut earlier_replier = subscription.publish_replies(&source, 2).unwrap();
        assert_delivers(&mut earlier_replier, &mut replies[0]);

        for (old, new) in [(1, 11), (11, 12)] {
            change_addresses(&hosts, old, new);
            assert_delivers(&mut publication, &mut subscription);
            assert_delivers(&mut earlier_replier, &mut replies[0]);
        }
        assert_delivers(&mut subscription.publish_replies(&source, 3).unwrap(), &mut replies[1]);
    });
}

#[test]
#[ignore = "needs root, for test hosts; tools/test --all runs it"]
fn a_name_connects_at_whichever_of_its_later_addresses_has_the_listener() {
    // The name's addresses at first and later, and the listener's.
    let cases: [(&[&str], &[&str], &str); 4] = [
        (&[], &["[fd00::2]"], "[fd00::2]"),
        (&["10.0.0.2"], &["[fd00::2]"], "[fd00::2]"),
        (&["[fd00::2]"], &["10.0.0.2"], "10.0.0.2"),
        (&["10.0.0.2", "[fd00::2]"], &["10.0.0.2", "[fd00::2]"], "[fd00::2]"),
    ];
    for_each_scheme(&cases, |&(first, later, listening), scheme, options| {
        let record = Arc::new(Mutex::new(parse_addresses(first)));
        let resolver = Some(Resolver::new({
            let record = record.clone();
            move |_| {
                let addresses = record.lock().unwrap().clone();
                if addresses.is_empty() { Err(ErrorKind::NotFound.into()) } else { Ok(addresses) }
            }
        }));
        let (hosts, options) = (create_hosts(), Options { resolver, ..options });
        let (mut publication, mut subscription) =
            open_ends(&hosts, scheme, [listening, "peer.test"], &options);
        *record.lock().unwrap() = parse_addresses(later);
        assert_delivers(&mut publication, &mut subscription);
    });
}

#[test]
#[ignore = "needs root, for test hosts; tools/test --all runs it"]
fn a_link_local_address_connects_with_the_name_of_its_zone() {
    let cases = [["[fe80::2%eth0]", "[fe80::2%eth0]"], ["[::]", "[fe80::2%eth0]"]];
    for_each_scheme(&cases, |&addresses, scheme, options| {
        let hosts = create_hosts();
        let (mut publication, mut subscription) = open_ends(&hosts, scheme, addresses, &options);
        assert_delivers(&mut publication, &mut subscription);
    });
}

#[test]
#[ignore = "needs root, for test hosts; tools/test --all runs it"]
fn a_client_reaches_its_node_by_each_kind_of_name_and_after_an_address_change() {
    let cases = [
        ("10.0.0.2:7000", "10.0.0.2:7000"),
        ("[fd00::2]:7000", "peer.test:7000"),
        ("[fe80::2%eth0]:7000", "[fe80::2%eth0]:7000"),
        ("[::1]:7000", "localhost:7000"),
        ("[::1]:7000", "udp://localhost:7000"),
    ];
    let run_case = |(listening, connecting): (&str, &str), key| {
        let (hosts, start) = (create_hosts(), Instant::now());
        let resolver = Some(Resolver::new(move |_| match start.elapsed().as_millis() {
            ..700 => Err(ErrorKind::NotFound.into()),
            _ => Ok(parse_addresses(&["[fd00::2]"])),
        }));
        // Only a connection that moves can go on within the calls' timeout.
        let peer_timeout = PATIENCE * 2;
        let transport =
            Options { key, plaintext: true, resolver, peer_timeout, ..Options::default() };
        let _node = hosts.right.run(|| {
            let address = listening.parse::<HostPort>().unwrap().resolve(&transport).unwrap();
            let options = NodeOptions { transport: transport.clone(), ..NodeOptions::default() };
            Node::start(address, &options).unwrap()
        });
        let host = if connecting.contains("localhost") { &hosts.right } else { &hosts.left };
        host.run(|| {
            let options =
                ClientOptions { transport, timeout: PATIENCE, ..ClientOptions::default() };
            let ones = Array1::<f32>::ones(10_000);
            let parts = [Part::new("", &ones)];
            let client = Client::connect(connecting, &options).unwrap();
            let mut model = client.create("w", &parts, Training::default()).unwrap();
            assert_eq!(model.push_pull(&parts).unwrap().number(), 1);
            change_addresses(&hosts, 1, 11);
            assert_eq!(model.push_pull(&parts).unwrap().number(), 2);
        });
    };
    thread::scope(|scope| {
        for case in cases {
            for key in [None, Some(Key::from_bytes(&[1; 32]))] {
                scope.spawn(move || run_case(case, key));
            }
        }
    });
}
