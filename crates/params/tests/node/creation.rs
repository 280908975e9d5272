//! What a creator leaves that dies after its model is stored and before it is confirmed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use ndwire_params::frame::Part;
use ndwire_params::frame::ndarray::Array1;
use ndwire_params::transport::Interrupt;
use ndwire_params::{Client, DataOptions, NodeOptions, Progress, RefusalKind, Training};
use ndwire_testkit::{Faults, Relay};
use tempfile::tempdir;

use crate::storage::{files, folder_of, stored_cluster};
use crate::support::*;

const NODE_COUNT: usize = 2;

type Files = BTreeMap<PathBuf, Vec<u8>>;

fn count_manifests(directory: &Path) -> usize {
    files(directory).keys().filter(|path| path.ends_with("manifest.json")).count()
}

/// Each node is asked alone, so that nothing is resolved.
fn count_unfinished(cluster: &Cluster) -> usize {
    cluster.nodes.iter().map(|node| client(node, None).status().unwrap()[0].unfinished.len()).sum()
}

/// Creates the model "w" of sevens. Returns the nodes, and their files before any confirmation.
fn create_until_stored(directory: &Path, kills_creator: bool) -> (Cluster, Files) {
    let start_node = |index: usize| {
        let data = Some(DataOptions::new(directory.join(index.to_string())));
        let mut options = NodeOptions { data, ..NodeOptions::default() };
        if kills_creator {
            options.transport.peer_timeout = Duration::from_secs(2);
        }
        node_with(&options)
    };
    let cluster = Cluster { nodes: (0..NODE_COUNT).map(start_node).collect(), over_udp: true };
    let paths = cluster.nodes.iter().map(|node| Relay::start(node.address(), Faults::default(), 1));
    let (paths, is_killed) = (Arc::<[Relay]>::from_iter(paths), Arc::<AtomicBool>::default());
    let (mut options, cut_paths, killed) = (options(None), paths.clone(), is_killed.clone());
    // Progress is reported when the values are loaded, and the request to store them is the next.
    options.progress =
        Some(Progress::new(move |_, _| cut_paths.iter().for_each(|it| it.cut_replies(true))));
    options.transport.interrupt = Some(Interrupt::new(move || killed.load(Ordering::Relaxed)));
    let servers = Vec::from_iter(paths.iter().map(|path| format!("udp://{}", path.address())));
    let creator = Client::connect(&servers.join(","), &options).unwrap();
    let stored = thread::scope(|scope| {
        let values = Array1::from_elem(SPREAD_LEN, 7i64);
        let creating = scope.spawn(move || {
            creator.create("w", &[Part::new("", &values)], Training::default()).is_ok()
        });
        wait_until(|| count_manifests(directory) == NODE_COUNT);
        let stored = files(directory);
        for path in paths.iter() {
            if kills_creator {
                path.set_faults(Faults::partition())
            } else {
                path.cut_replies(false)
            }
        }
        is_killed.store(kills_creator, Ordering::Relaxed);
        assert_eq!(creating.join().unwrap(), !kills_creator);
        stored
    });
    (cluster, stored)
}

#[test]
fn the_parts_of_an_unconfirmed_model_are_reclaimed_also_after_a_restart() {
    let directory = tempdir().unwrap();
    let (running, stored) = create_until_stored(directory.path(), true);
    let copy = folder_of(&stored);
    let restarted = stored_cluster(copy.path(), NODE_COUNT, 1 << 30);
    for (cluster, directory) in [(running, &directory), (restarted, &copy)] {
        // The first node discards its part by itself.
        wait_until(|| count_unfinished(&cluster) == NODE_COUNT - 1);
        assert_eq!(refusal(cluster.client(None).open("other")).kind, RefusalKind::UnknownModel);
        assert_eq!(count_unfinished(&cluster), 0);
        wait_until(|| files(directory.path()).len() == NODE_COUNT);
    }
}

#[test]
fn a_part_of_a_model_that_its_first_node_has_confirmed_is_never_discarded() {
    let directory = tempdir().unwrap();
    let (cluster, mut mixed) = create_until_stored(directory.path(), false);
    let first = cluster.models().iter().position(|it| it.is_first).unwrap();
    mixed.extend(
        files(directory.path()).into_iter().filter(|(path, _)| path.starts_with(first.to_string())),
    );
    let mixed = folder_of(&mixed);
    let cluster = stored_cluster(mixed.path(), NODE_COUNT, 1 << 30);

    // A list without the first node can decide nothing.
    let stranger = node();
    let list = format!("{},{}", cluster.nodes[1 - first].address(), stranger.address());
    let outcome = Client::connect(&list, &options(None)).unwrap().open("w");
    assert_eq!(refusal(outcome).kind, RefusalKind::UnknownModel);
    assert_eq!(count_unfinished(&cluster), 1);

    assert_eq!(refusal(cluster.client(None).open("other")).kind, RefusalKind::UnknownModel);
    assert_eq!(count_unfinished(&cluster), 0);
    assert_eq!(level(&cluster.client(None).open("w").unwrap().pull().unwrap()), (0, 7));
}
