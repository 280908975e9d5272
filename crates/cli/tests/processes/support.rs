use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

pub const PATIENCE: Duration = Duration::from_secs(120);

/// It gets SIGKILL when this is dropped.
pub struct Process(pub Child);

impl Process {
    pub fn start(args: &[&str]) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ndwire"));
        Self(command.args(args).stdout(Stdio::piped()).spawn().unwrap())
    }

    /// Starts a node under the limits that these arguments of `ulimit` set.
    pub fn start_limited_node(limits: &str, flags: &[&str]) -> Self {
        let script =
            format!("ulimit {limits} && exec \"$0\" serve --listen=127.0.0.1:0 --json \"$@\"");
        let mut command = Command::new("sh");
        command.args(["-c", &script, env!("CARGO_BIN_EXE_ndwire")]).args(flags);
        Self(command.stdout(Stdio::piped()).spawn().unwrap())
    }

    /// Waits until this node has started.
    pub fn address(&mut self) -> SocketAddr {
        let mut line = String::new();
        BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let greeting: serde_json::Value = serde_json::from_str(&line).unwrap();
        greeting["address"].as_str().unwrap().parse().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        drop(self.0.kill().and_then(|()| self.0.wait()));
    }
}

pub fn start_nodes(count: usize) -> (Vec<Process>, Vec<SocketAddr>) {
    let mut nodes = Vec::from_iter(
        (0..count).map(|_| Process::start(&["serve", "--listen=127.0.0.1:0", "--json"])),
    );
    let addresses = nodes.iter_mut().map(Process::address).collect();
    (nodes, addresses)
}

pub fn list(scheme: &str, addresses: &[SocketAddr]) -> String {
    Vec::from_iter(addresses.iter().map(|address| format!("{scheme}{address}"))).join(",")
}
