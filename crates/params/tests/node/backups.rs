//! Nodes that start on an older copy of their data directory.

use std::path::Path;

use ndwire_params::frame::Part;
use ndwire_params::{DataOptions, Node, NodeOptions, RefusalKind, Training};
use tempfile::tempdir;

use crate::storage::{files, folder_of, stored_cluster};
use crate::support::*;

fn restart_on(cluster: &mut Cluster, index: usize, directory: &Path) {
    let address = cluster.nodes.remove(index).address();
    let options = NodeOptions { data: Some(DataOptions::new(directory)), ..NodeOptions::default() };
    cluster.nodes.insert(index, Node::start(address, &options).unwrap());
}

/// The indices of the model's first node and of the others.
fn find_roles(cluster: &Cluster) -> (usize, Vec<usize>) {
    let first = cluster.models().iter().position(|it| it.is_first).unwrap();
    (first, (0..cluster.nodes.len()).filter(|&index| index != first).collect())
}

#[test]
fn a_node_on_an_older_copy_is_refused_and_the_current_copy_then_works() {
    // After one push, the first node still has every step that the older copy lacks.
    for (is_first, push_count) in [(false, 1), (false, 3), (true, 1), (true, 3)] {
        let directory = tempdir().unwrap();
        let mut cluster = stored_cluster(directory.path(), 3, 1 << 30);
        let mut model = zeros(&cluster.client(None), SPREAD_LEN, Training::default());
        let (first, others) = find_roles(&cluster);
        let index = if is_first { first } else { others[1] };
        let current = directory.path().join(index.to_string());
        let older = folder_of(&files(&current));
        (0..push_count).for_each(|_| add(&mut model, 1));
        wait_until(|| cluster.models().iter().all(|it| it.version == push_count));

        restart_on(&mut cluster, index, older.path());
        let mut opened = cluster.client(None).open("w").unwrap();
        let refusals = [
            refusal(opened.follow().and_then(|mut it| it.next_version(PATIENCE))),
            refusal(opened.push(&[Part::new("", &filled(&opened, 100))])),
            refusal(opened.pull()),
            refusal(model.pull()),
        ];
        for refusal in refusals {
            assert_eq!(refusal.kind, RefusalKind::Storage);
            assert!(refusal.message.contains("has lost updates"), "{refusal}");
            assert!(
                is_first || refusal.message.contains(&cluster.nodes[index].address().to_string())
            );
        }

        restart_on(&mut cluster, index, &current);
        assert_eq!(level(&next(&mut model.follow().unwrap())), (push_count, push_count as i64));
        add(&mut model, 1);
        assert_eq!(level(&opened.pull().unwrap()), (push_count + 1, push_count as i64 + 1));
    }
}

#[test]
fn one_current_node_is_enough_to_refuse_the_older_copies_of_all_others() {
    let directory = tempdir().unwrap();
    let mut cluster = stored_cluster(directory.path(), 3, 1 << 30);
    let mut model = zeros(&cluster.client(None), SPREAD_LEN, Training::default());
    let (older, (first, others)) = (folder_of(&files(directory.path())), find_roles(&cluster));
    (0..3).for_each(|_| add(&mut model, 1));
    for index in [first, others[0]] {
        restart_on(&mut cluster, index, &older.path().join(index.to_string()));
    }
    let mut opened = cluster.client(None).open("w").unwrap();
    let refusal = refusal(opened.push(&[Part::new("", &filled(&opened, 1))]));
    assert!(refusal.message.contains("first node has lost updates"), "{refusal}");
}
