//! Every contestant, for a moment. An end fails the run unless each message is as it was sent.
//! They need root, and the second needs the packages of python/requirements.txt and ndwire's.
//! Without `--release`, run `cargo build --workspace` first.

use std::process::Command;

use serde_json::Value;

/// Runs some rows, and returns the contestants that have figures.
fn finishers(args: &[&str]) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("results.json");
    let mut harness = Command::new(env!("CARGO_BIN_EXE_ndwire-peers"));
    harness.args(["--rounds=1", "--millis=40", "--trial-millis=0", "--json"]).arg(&file);
    // Optimizing every peer takes many times as long as this test.
    if cfg!(debug_assertions) {
        harness.args(["--no-build", "--debug-contestants"]);
    }
    assert!(harness.args(args).status().unwrap().success());
    let rows: Vec<Value> = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    let figures = rows.iter().flat_map(|row| row["figures"].as_array().unwrap());
    let mut names = Vec::from_iter(figures.map(|figure| {
        assert!(figure["median"].as_f64().unwrap() > 0.0, "{figure}");
        figure["contestant"].as_str().unwrap().to_owned()
    }));
    names.sort();
    names.dedup();
    names
}

#[test]
fn each_rust_contestant_moves_and_checks_its_bytes() {
    let rows = ["udp-", "shm-", "node-", "hosts-stream-1MiB-loss-1", "--skip=torch,torch-fused"];
    assert_eq!(
        finishers(&rows).join(" "),
        "aeron aeron-best-mtu iceoryx2 loop loop-all-cores ndwire sockets tcp zenoh zenoh-shm zeromq"
    );
    assert_eq!(finishers(&["python-", "--only=rust,rust-udp"]), ["rust", "rust-udp"]);
    // A run without trials takes each contestant's first tuning, which blocks.
    let polling = ["udp-stream-32B", "--only=tcp,zeromq", "--trial-millis=10"];
    assert_eq!(finishers(&polling), ["tcp", "zeromq"]);
    assert_eq!(finishers(&["hosts-offload-1MiB", "--only=aeron-best-mtu"]), ["aeron-best-mtu"]);
}

#[test]
#[ignore = "it needs PyTorch and Ray"]
fn each_python_contestant_moves_and_checks_its_arrays() {
    let rows = [
        "python-round-trip",
        "python-stream-1MiB",
        "python-push-pull-1MiB",
        "python-rows",
        "node-adam",
    ];
    assert_eq!(
        finishers(&rows).join(" "),
        "gloo ndwire ndwire-udp pyzmq ray rust rust-udp torch torch-fused"
    );
    let polling = ["python-stream-1MiB", "--only=pyzmq", "--trial-millis=10"];
    assert_eq!(finishers(&polling), ["pyzmq"]);
    let builds = ["python-stream-1MiB", "--only=ndwire,baseline", "--baseline-python=python3"];
    assert_eq!(finishers(&builds), ["baseline", "ndwire"]);
}
