//! Data folders. A copy of the folder of a node at rest is what `kill -9` would leave.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ndwire_params::frame::ndarray::{Array1, Array2};
use ndwire_params::frame::{Address, Axes, DType, Part};
use ndwire_params::function::{Map, Mapping};
use ndwire_params::{
    Adam, Client, DataOptions, Encoding, Error, Init, Model, ModelSpec, Node, NodeOptions,
    RefusalKind, RuleSpec, Selection, TensorSpec, Training, UpdaterSpec, Version,
};
use tempfile::{TempDir, tempdir};

use crate::support::*;

pub fn start(data: DataOptions) -> Result<Node, Error> {
    Node::start(
        "127.0.0.1:0".parse().unwrap(),
        &NodeOptions { data: Some(data), ..NodeOptions::default() },
    )
}

pub fn on(folder: &Path) -> Node {
    start(DataOptions::new(folder)).unwrap()
}

/// Each file, by its path within the folder. One that vanishes meanwhile is left out.
pub fn files(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut found = BTreeMap::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = PathBuf::from(entry.file_name());
        found
            .extend(files(&entry.path()).into_iter().map(|(path, bytes)| (name.join(path), bytes)));
        found.extend(fs::read(entry.path()).map(|bytes| (name, bytes)));
    }
    found
}

pub fn folder_of(files: &BTreeMap<PathBuf, Vec<u8>>) -> TempDir {
    let folder = tempdir().unwrap();
    for (path, bytes) in files {
        let path = folder.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
    }
    folder
}

fn named<'a>(files: &'a mut BTreeMap<PathBuf, Vec<u8>>, start: &str) -> &'a mut Vec<u8> {
    files
        .iter_mut()
        .rfind(|(path, _)| path.file_name().unwrap().to_str().unwrap().starts_with(start))
        .unwrap()
        .1
}

pub fn stored_cluster(folder: &Path, nodes: usize, journal_len: usize) -> Cluster {
    let node = |number: usize| {
        let mut data = DataOptions::new(folder.join(number.to_string()));
        data.journal_len = journal_len;
        start(data).unwrap()
    };
    Cluster { nodes: (0..nodes).map(node).collect(), over_udp: true }
}

/// Two workers use most of what a model can have in it, one action to a step.
fn act(cluster: &Cluster, updater: &UpdaterSpec, step: usize) {
    let init = Init::Uniform { low: -1.0, high: 1.0, seed: 3 };
    let tensors = vec![
        TensorSpec::new("dense", DType::F32, &[12, 5]).with_blocks(5, 3).with_init(init),
        TensorSpec::table("table", DType::F64, &[2]).with_init(init),
    ];
    let training =
        Training::new(updater.clone(), RuleSpec::Adam(Adam { lr: 0.1, ..Adam::default() }));
    let mut model = made(&cluster.client(Some([0, 0, 1, 1, 1, 0][step % 6])), tensors, training);
    let number = |at: usize| ((step * 31 + at * 7) % 17) as f32 - 8.0;
    let (whole, column) = (
        Array2::from_shape_fn((12, 5), |(row, at)| number(row * 5 + at)),
        Array1::from_shape_fn(12, number),
    );
    let (rows, ids) = (
        Array2::from_shape_fn((3, 2), |(row, at)| f64::from(number(row + at))),
        [step as u64 % 5, u64::MAX, 2],
    );
    let along = Address::Along { axes: Axes::new(&[0]).unwrap(), index: step as u64 % 5 };
    let table = Part::new("table", &rows).at(Address::Rows(&ids));
    match step {
        7 => model.set_learning_rate(0.03),
        10 => model.call("dense", &Map(Mapping::Scale(0.5.into()), Selection::Rows(&[3, 11]))),
        14 => model.leave(),
        15 => model.join(),
        _ if step.is_multiple_of(3) => model.push(&[Part::new("dense", &column).at(along), table]),
        _ if step % 3 == 1 => model.push(&[table]),
        _ => {
            model.set_encoding([Encoding::Bf16, Encoding::Threshold(2.0)][step % 2]).unwrap();
            model.push(&[Part::new("dense", &whole)])
        }
    }
    .unwrap();
}

const STEPS: usize = 24;

fn outcome(cluster: &Cluster) -> (Version, [u64; 2]) {
    let open = |worker| cluster.client(worker).open("w").unwrap();
    (open(None).pull().unwrap(), [0, 1].map(|worker| open(Some(worker)).next_pass()))
}

fn assert_ends_as_in_memory(cluster: &Cluster, updater: &UpdaterSpec) {
    let memory = Cluster { over_udp: true, ..Cluster::of(1) };
    (0..STEPS).for_each(|step| act(&memory, updater, step));
    let ((expected, expected_passes), (version, passes)) = (outcome(&memory), outcome(cluster));
    assert_eq!((version.number(), passes), (expected.number(), expected_passes));
    assert!(version.number() > 5 && version.arrays().eq(expected.arrays()), "{updater}");
}

#[test]
fn training_with_a_restart_after_every_step_is_the_same_bit_for_bit() {
    let soft = UpdaterSpec::SoftSync { updates: count(3), scales_by_staleness: true };
    let ssp = UpdaterSpec::Ssp { workers: count(2), staleness: 1 };
    for (updater, nodes) in
        [(UpdaterSpec::sync(count(2)), 3), (UpdaterSpec::sync(count(2)), 1), (soft, 1), (ssp, 2)]
    {
        let mut folder = tempdir().unwrap();
        for step in 0..STEPS {
            let cluster = stored_cluster(folder.path(), nodes, 1 << 30);
            act(&cluster, &updater, step);
            // Most restarts follow a kill, and some an orderly stop.
            let left = (step % 5 != 4).then(|| folder_of(&files(folder.path())));
            drop(cluster);
            folder = left.unwrap_or(folder);
        }
        assert_ends_as_in_memory(&stored_cluster(folder.path(), nodes, 1 << 30), &updater);
    }
}

#[test]
fn a_checkpoint_keeps_open_passes_and_early_pushes() {
    let soft = UpdaterSpec::SoftSync { updates: count(3), scales_by_staleness: true };
    for updater in
        [UpdaterSpec::sync(count(2)), soft, UpdaterSpec::Ssp { workers: count(2), staleness: 1 }]
    {
        let folder = tempdir().unwrap();
        let mut data = DataOptions::new(folder.path());
        data.checkpoints_only = Some(Duration::MAX);
        let cluster = || Cluster { nodes: vec![start(data.clone()).unwrap()], over_udp: true };
        (0..STEPS).for_each(|step| act(&cluster(), &updater, step));
        assert!(named(&mut files(folder.path()), "journal").is_empty());
        assert_ends_as_in_memory(&cluster(), &updater);
    }
}

const FORMAT_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/format-1");
const STEPS_IN_FORMAT_1: usize = 16;

/// Nodes 0 and 1 have a model with a journal, and node 2 has the same as a checkpoint alone.
#[test]
fn folders_of_format_1_open_and_training_goes_on() {
    let (folder, updater) = (folder_of(&files(Path::new(FORMAT_1))), UpdaterSpec::sync(count(2)));
    let alone = Cluster { nodes: vec![on(&folder.path().join("2"))], over_udp: true };
    for cluster in [stored_cluster(folder.path(), 2, 1 << 30), alone] {
        (STEPS_IN_FORMAT_1..STEPS).for_each(|step| act(&cluster, &updater, step));
        assert_ends_as_in_memory(&cluster, &updater);
    }
    let node = node();
    let loaded = client(&node, None)
        .load("w", folder.path().join("saved.safetensors"))
        .unwrap()
        .pull()
        .unwrap();
    let memory = Cluster::of(1);
    (0..STEPS_IN_FORMAT_1).for_each(|step| act(&memory, &updater, step));
    let (expected, _) = outcome(&memory);
    assert!(loaded.number() == expected.number() && loaded.arrays().eq(expected.arrays()));
}

/// Each has a checkpoint from the middle of a pass, and a journal after it.
#[test]
fn folders_of_format_1_open_under_the_other_updaters() {
    let folder = folder_of(&files(Path::new(FORMAT_1)));
    let open = |name| Cluster { nodes: vec![on(&folder.path().join(name))], over_udp: true };
    let soft = UpdaterSpec::SoftSync { updates: count(3), scales_by_staleness: true };
    let ssp = UpdaterSpec::Ssp { workers: count(2), staleness: 1 };
    for (cluster, updater) in [(open("softsync"), soft), (open("ssp"), ssp)] {
        (STEPS_IN_FORMAT_1..STEPS).for_each(|step| act(&cluster, &updater, step));
        assert_ends_as_in_memory(&cluster, &updater);
    }
    assert_eq!(open("timed").models()[0].figures["accumulated_updates"], 12);
}

#[test]
fn a_saved_model_of_a_newer_format_is_refused() {
    let mut all = files(Path::new(FORMAT_1));
    let (saved, mark) = (named(&mut all, "saved"), br#"\"format\":1"#);
    let at = saved.windows(mark.len()).position(|it| it == mark).unwrap();
    saved[at + mark.len() - 1] = b'3';
    let (folder, node) = (folder_of(&all), node());
    let outcome = client(&node, None).load("w", folder.path().join("saved.safetensors"));
    assert!(outcome.is_err_and(|error| error.to_string().contains("it has format 3")));
}

/// The files of a node whose model has had these many pushes of one.
fn after_pushes(pushes: usize) -> BTreeMap<PathBuf, Vec<u8>> {
    let folder = tempdir().unwrap();
    let node = on(folder.path());
    let mut model = zeros(&client(&node, None), 3, Training::default());
    (0..pushes).for_each(|_| add(&mut model, 1));
    files(folder.path())
}

fn reopened(node: &Node) -> Model {
    Client::connect(&format!("udp://{}", node.address()), &options(None))
        .unwrap()
        .open("w")
        .unwrap()
}

#[test]
fn a_torn_tail_is_cut_off_wherever_it_ends() {
    let [two, three] = [2, 3].map(|pushes| named(&mut after_pushes(pushes), "journal").len());
    let whole = after_pushes(3);
    // The last 56 bytes only say that the record before them is on disk.
    for (len, has_zeros) in
        (two..three - 56).step_by(23).flat_map(|len| [(len, false), (len, true)])
    {
        let mut torn = whole.clone();
        named(&mut torn, "journal").truncate(len);
        named(&mut torn, "journal").resize(if has_zeros { three + 100 } else { len }, 0);
        let folder = folder_of(&torn);
        add(&mut reopened(&on(folder.path())), 10);
        let found = level(&reopened(&on(folder.path())).pull().unwrap());
        assert!(found == (3, 12) || (len > three - 64 && found == (4, 13)), "{len}: {found:?}");
    }
}

#[test]
fn values_that_look_like_a_record_do_not_make_a_torn_tail_damage() {
    let (start, mut torn) = (named(&mut after_pushes(1), "journal").len(), after_pushes(2));
    let (journal, offset) = (named(&mut torn, "journal"), start + 64);
    let fields = [offset as u64, u64::MAX, 0, 0].map(u64::to_le_bytes).concat();
    let fields = [&fields, &journal[40..56]].concat();
    journal.truncate(offset);
    journal.extend([&b"NDWJ"[..], &crc32fast::hash(&fields).to_le_bytes(), &fields].concat());
    let folder = folder_of(&torn);
    assert_eq!(level(&reopened(&on(folder.path())).pull().unwrap()), (1, 1));
}

#[test]
fn damage_anywhere_else_is_an_error_that_changes_nothing() {
    let whole = after_pushes(3);
    let refused = |damaged: &BTreeMap<_, _>| {
        let folder = folder_of(damaged);
        let error = start(DataOptions::new(folder.path())).expect_err("it has started").to_string();
        assert!(files(folder.path()) == *damaged);
        error
    };
    for file in ["journal", "checkpoint", "manifest", "node"] {
        let len = named(&mut whole.clone(), file).len() - if file == "journal" { 64 } else { 0 };
        for at in (0..len).step_by(len / 12) {
            let mut damaged = whole.clone();
            // All of a word, as the padding of a record means nothing.
            named(&mut damaged, file).iter_mut().skip(at).take(8).for_each(|byte| *byte ^= 0x41);
            let error = refused(&damaged);
            assert!(error.contains(file) && error.contains("damaged"), "{at}: {error}");
        }
    }
    for file in ["journal", "checkpoint", "manifest", "node"] {
        let mut lacking = whole.clone();
        lacking.retain(|path, _| !path.to_str().unwrap().contains(file));
        assert!(refused(&lacking).contains(file));
    }
    for file in ["manifest", "node"] {
        let mut newer = whole.clone();
        let json = String::from_utf8(named(&mut newer, file).clone()).unwrap();
        *named(&mut newer, file) = json.replace(r#""format": 2"#, r#""format": 3"#).into();
        assert!(refused(&newer).contains("it has format 3"));
    }
}

#[test]
fn a_journal_of_another_model_or_node_is_an_error_that_changes_nothing() {
    let refusal = |mixed: &BTreeMap<_, _>, node: &str| {
        let folder = folder_of(mixed);
        let error = start(DataOptions::new(folder.path().join(node))).expect_err("it has started");
        assert!(files(folder.path()) == *mixed);
        error.to_string()
    };
    // The two models are alike, so the records would fit. One that is torn must not be cut either.
    let theirs = named(&mut after_pushes(3), "journal").clone();
    for len in [theirs.len(), 60] {
        let mut mixed = after_pushes(1);
        *named(&mut mixed, "journal") = theirs[..len].to_vec();
        let error = refusal(&mixed, "");
        assert!(error.contains("journal-1") && error.contains("another model"), "{error}");
    }
    let mut mixed = files(Path::new(FORMAT_1));
    let is_journal = |path: &&PathBuf| path.ends_with("journal-2");
    let journals = Vec::from_iter(mixed.keys().filter(is_journal).cloned());
    mixed.insert(journals[1].clone(), mixed[&journals[0]].clone());
    assert!(refusal(&mixed, "1").contains("on another node"));
}

#[test]
fn a_folder_without_its_manifest_is_not_taken_for_a_leftover() {
    let folder = folder_of(&after_pushes(1));
    on(folder.path()).stop().unwrap();
    let mut lacking = files(folder.path());
    lacking.retain(|path, _| !path.ends_with("manifest.json"));
    assert!(start(DataOptions::new(folder_of(&lacking).path())).is_err());
}

#[test]
fn a_small_model_made_on_several_nodes_survives_a_kill_with_checkpoints_alone() {
    let cluster = |folder: &Path| {
        let node = |name| {
            let mut data = DataOptions::new(folder.join(name));
            data.checkpoints_only = Some(Duration::MAX);
            start(data).unwrap()
        };
        Cluster { nodes: ["a", "b"].map(node).into(), over_udp: true }
    };
    let folder = tempdir().unwrap();
    let before = cluster(folder.path());
    add(&mut zeros(&before.client(None), 3, Training::default()), 1);
    let killed = folder_of(&files(folder.path()));
    assert_eq!(
        level(&cluster(killed.path()).client(None).open("w").unwrap().pull().unwrap()),
        (1, 1)
    );
}

#[test]
fn a_second_node_is_kept_out_of_a_folder() {
    let folder = tempdir().unwrap();
    let first = on(folder.path());
    assert!(
        start(DataOptions::new(folder.path()))
            .err()
            .unwrap()
            .to_string()
            .contains("another node is using")
    );
    first.stop().unwrap();
    on(folder.path());
}

#[test]
fn the_folder_stays_bounded_and_a_drop_empties_it() {
    let folder = tempdir().unwrap();
    let cluster = stored_cluster(folder.path(), 2, 0);
    let mut model = zeros(&cluster.client(None), SPREAD_LEN, Training::default());
    let size = || files(folder.path()).values().map(Vec::len).sum::<usize>();
    (0..200).for_each(|_| add(&mut model, 1));
    wait_until(|| size() < 3 * SPREAD_LEN * size_of::<i64>());
    drop((model, cluster));

    let cluster = stored_cluster(folder.path(), 2, 0);
    assert_eq!(level(&cluster.client(None).open("w").unwrap().pull().unwrap()), (200, 200));
    cluster.client(None).drop_model("w").unwrap();
    drop(cluster);
    assert_eq!(files(folder.path()).len(), 2);
}

#[test]
fn a_name_is_no_part_of_any_path() {
    let outer = tempdir().unwrap();
    let (folder, names) =
        (outer.path().join("a/data"), ["../../escaped", "/escaped", ".", "node.json"]);
    let spec = ModelSpec {
        tensors: vec![TensorSpec::new("../escaped", DType::U8, &[1])],
        training: Training::default(),
    };
    let node = on(&folder);
    names.iter().for_each(|name| drop(client(&node, None).create_with(name, &spec, &[]).unwrap()));
    drop(node);
    assert!(
        files(outer.path())
            .keys()
            .all(|it| it.starts_with("a/data") && !it.to_str().unwrap().contains("escaped"))
    );
    assert_eq!(on(&folder).recovered().len(), names.len());
}

#[test]
fn with_checkpoints_alone_a_restart_says_where_it_went_back_to() {
    let folder = tempdir().unwrap();
    let options_for = |folder: &Path, pause| {
        let mut data = DataOptions::new(folder);
        data.checkpoints_only = Some(pause);
        NodeOptions { data: Some(data), ..NodeOptions::default() }
    };
    let node = node_with(&options_for(folder.path(), Duration::from_millis(1)));
    let (address, mut model) =
        (node.address(), zeros(&client(&node, None), 3, Training::default()));
    (0..2).for_each(|_| add(&mut model, 1));
    let is_at_two = |bytes: &Vec<u8>| String::from_utf8_lossy(bytes).contains(r#""version": 2"#);
    wait_until(|| files(folder.path()).values().any(is_at_two));

    // An orderly stop loses nothing, so handles go on.
    drop(node);
    let node = Node::start(address, &options_for(folder.path(), Duration::MAX)).unwrap();
    add(&mut model, 1);
    let killed = folder_of(&files(folder.path()));
    drop(node);
    let node = Node::start(address, &options_for(killed.path(), Duration::MAX)).unwrap();
    assert_eq!((node.recovered()[0].version, node.recovered()[0].went_back), (2, true));
    let refusal = refusal(model.pull());
    assert!(
        refusal.kind == RefusalKind::WentBack && refusal.message.contains("went back to version 2"),
        "{refusal}"
    );
    assert_eq!(level(&reopened(&node).pull().unwrap()), (2, 2));
}

#[test]
fn the_lock_is_on_a_regular_file_and_on_the_directory() {
    let directory = tempdir().unwrap();
    let paths = [directory.path().join("node.json"), directory.path().to_owned()];
    let node = on(directory.path());
    assert!(paths.iter().all(|path| fs::File::open(path).unwrap().try_lock().is_err()));
    drop(node);
    // Another host of an NFS mount holds only the first, and a node of format 1 only the second.
    for path in paths {
        let holder = fs::File::open(path).unwrap();
        holder.lock().unwrap();
        let error = start(DataOptions::new(directory.path())).unwrap_err().to_string();
        assert!(error.contains("another node is using"), "{error}");
        holder.unlock().unwrap();
    }
}

fn get_mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

fn assert_is_private(directory: &Path) {
    assert_eq!(get_mode(directory), 0o700, "{directory:?}");
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        match path.is_dir() {
            true => assert_is_private(&path),
            false => assert_eq!(get_mode(&path), 0o600, "{path:?}"),
        }
    }
}

#[test]
fn a_data_directory_is_its_owners_alone() {
    let outer = tempdir().unwrap();
    let new = outer.path().join("a/b/data");
    let node = on(&new);
    add(&mut zeros(&client(&node, None), 3, Training::default()), 1);
    assert_is_private(&new);

    let earlier = folder_of(&files(Path::new(FORMAT_1)));
    let (dedicated, shared) = (earlier.path().join("2"), earlier.path().join("ssp"));
    fs::write(shared.join("notes.txt"), "").unwrap();
    for directory in [&dedicated, &shared] {
        for path in files(directory).into_keys().map(|it| directory.join(it)) {
            fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
            fs::set_permissions(path.parent().unwrap(), fs::Permissions::from_mode(0o755)).unwrap();
        }
        drop(on(directory));
    }
    assert_is_private(&dedicated);
    assert_eq!([get_mode(&shared), get_mode(&shared.join("notes.txt"))], [0o755, 0o644]);
    assert_is_private(&shared.join("model-cde498be419155ff"));
}

#[test]
fn recovery_writes_again_the_records_that_are_not_known_to_be_synced() {
    const RECORD_LEN: u64 = (SPREAD_LEN * size_of::<i64>()) as u64;
    // Recovery runs on the thread that starts the node.
    let read_written_len = || {
        let counters = fs::read_to_string("/proc/thread-self/io").ok()?;
        counters.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse::<u64>().ok())
    };
    if read_written_len().is_none() {
        return eprintln!("skipped: this kernel does not count the bytes that a thread writes");
    }
    let directory = tempdir().unwrap();
    let node = on(directory.path());
    let mut model = zeros(&client(&node, None), SPREAD_LEN, Training::default());
    (0..3).for_each(|_| add(&mut model, 1));
    // A sync that fails is not followed by the 56 bytes that say it has succeeded.
    for (cut_len, expected_count) in [(0, 0), (56, 1)] {
        let mut killed = files(directory.path());
        let journal = named(&mut killed, "journal");
        journal.truncate(journal.len() - cut_len);
        let (killed, before) = (folder_of(&killed), read_written_len().unwrap());
        let recovered = on(killed.path());
        assert_eq!((read_written_len().unwrap() - before) / RECORD_LEN, expected_count);
        assert_eq!(level(&reopened(&recovered).pull().unwrap()), (3, 3));
    }
}

#[test]
fn a_directory_of_format_1_is_upgraded_at_once_and_survives_a_kill_at_any_point() {
    let (original, updater) = (
        files(&Path::new(FORMAT_1).join("ssp")),
        UpdaterSpec::Ssp { workers: count(2), staleness: 1 },
    );
    let directory = folder_of(&original);
    let _node = on(directory.path());
    let mut upgraded = files(directory.path());
    assert!(String::from_utf8_lossy(named(&mut upgraded, "manifest")).contains(r#""format": 2"#));
    assert!(named(&mut upgraded, "journal").is_empty() && upgraded.len() == original.len());

    let merge = |base: &BTreeMap<_, _>, other: &BTreeMap<PathBuf, Vec<u8>>| {
        BTreeMap::from_iter(other.clone().into_iter().chain(base.clone()))
    };
    // The kill comes before the new manifest is installed, or before the old files are removed.
    for killed in [merge(&original, &upgraded), merge(&upgraded, &original)] {
        let directory = folder_of(&killed);
        let cluster = Cluster { nodes: vec![on(directory.path())], over_udp: true };
        assert_eq!(files(directory.path()).len(), original.len());
        (STEPS_IN_FORMAT_1..STEPS).for_each(|step| act(&cluster, &updater, step));
        assert_ends_as_in_memory(&cluster, &updater);
    }
}
