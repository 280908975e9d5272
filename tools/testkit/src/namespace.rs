//! A network that no packet leaves.

use std::process::Command;

use rustix::thread::{UnshareFlags, unshare_unsafe};

/// Moves this thread, and the threads and processes that it starts, to a new network namespace
/// that has only loopback, with a route for multicast.
///
/// # Panics
/// Without the right to make one, or without `ip`.
#[allow(unsafe_code, reason = "unshare is unsafe only with a flag that is not passed")]
pub fn enter_private_network() {
    // SAFETY: the table of descriptors stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("the right to make a network namespace");
    shell("ip link set lo up multicast on; ip route add 224.0.0.0/4 dev lo");
}

/// Runs commands in this thread's network.
///
/// # Panics
/// If one fails.
pub fn shell(commands: &str) {
    let output = Command::new("sh").args(["-ec", commands]).output().expect("a shell");
    assert!(output.status.success(), "{commands}: {}", String::from_utf8_lossy(&output.stderr));
}
