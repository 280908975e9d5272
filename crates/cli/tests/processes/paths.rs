//! Commands whose path to a node is not loopback's.

use ndwire_testkit::{Faults, Relay};

use crate::support::*;

#[test]
fn a_model_crosses_a_path_that_drops_long_datagrams() {
    let mut node = Process::start(&["serve", "--listen=127.0.0.1:0", "--json", "--mtu=576"]);
    let relay = Relay::start(node.address(), Faults { longest: Some(576), ..Faults::default() }, 1);
    let (server, folder) = (format!("udp://{}", relay.address()), tempfile::tempdir().unwrap());
    let file = folder.path().join("w.npy");
    let file = file.to_str().unwrap();
    for (command, flags) in
        [("create", &["--shape=9000"][..]), ("pull", &["--out", file]), ("push", &[file])]
    {
        let mut process = Process::start(&[&[command, &server, "w", "--mtu=576"], flags].concat());
        assert!(process.0.wait().unwrap().success(), "{command}");
    }
}
