//! Test hosts: network namespaces joined by veth. They have no names, and go when they are dropped.

use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::thread;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::{Faults, Relay, enter_private_network, shell};

/// One host. Its link to the others is `eth0`.
pub struct Host {
    namespace: File,
    ip: IpAddr,
}

impl Host {
    fn new(ip: [u8; 4]) -> Self {
        let open = || {
            enter_private_network();
            File::open("/proc/thread-self/ns/net").expect("its own namespace")
        };
        Self { namespace: thread::spawn(open).join().expect("a new namespace"), ip: ip.into() }
    }

    /// A port of this host.
    pub fn address(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip, port)
    }

    /// Runs `work` on this host. The sockets and processes that it makes stay there.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            move_into_link_name_space(self.namespace.as_fd(), Some(LinkNameSpaceType::Network))
                .expect("the host");
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Runs commands on this host.
    pub fn shell(&self, commands: &str) {
        self.run(|| shell(commands));
    }

    /// Starts a relay on this host.
    pub fn relay(&self, target: SocketAddr, faults: Faults) -> Relay {
        self.run(|| Relay::start_at(self.ip, target, faults, 1))
    }

    fn join(&self, device: &str, other: &Self) {
        let path = format!("/proc/{}/fd/{}", std::process::id(), other.namespace.as_raw_fd());
        self.shell(&format!(
            "ip link add {device} type veth peer name eth0 netns {path}; ip link set {device} up"
        ));
    }
}

/// How two hosts are joined.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wiring {
    /// By one link.
    Direct,
    /// Through a switch, whose ports are `left0` and `right0`.
    Switched,
}

/// Two hosts on one subnet. It needs root, `ip`, `nft` and `ethtool`.
pub struct Hosts {
    /// 10.0.0.1.
    pub left: Host,
    /// 10.0.0.2.
    pub right: Host,
    /// 10.0.0.3, if they are switched.
    pub switch: Host,
}

impl Hosts {
    /// Unless the links `offload`, every packet on them is of wire size.
    pub fn new(wiring: Wiring, offloads: bool) -> Self {
        let [left, right, switch] = [1, 2, 3].map(|last| Host::new([10, 0, 0, last]));
        if wiring == Wiring::Direct {
            left.join("eth0", &right);
        } else {
            switch.join("left0", &left);
            switch.join("right0", &right);
            switch.shell(
                "ip link add eth0 type bridge; ip link set left0 master eth0; ip link set right0 master eth0
                 ip address add 10.0.0.3/24 dev eth0; ip link set eth0 up",
            );
        }
        for host in [&left, &right] {
            host.shell(&format!("ip address add {}/24 dev eth0; ip link set eth0 up; ip route replace 224.0.0.0/4 dev eth0", host.ip));
            if !offloads {
                host.shell("ethtool -K eth0 tx-udp-segmentation off tso off");
            }
        }
        Self { left, right, switch }
    }

    fn on_both(&self, commands: &str) {
        [&self.left, &self.right].into_iter().for_each(|host| host.shell(commands));
    }

    /// Makes both hosts drop the incoming UDP packets that match an nftables expression, in place
    /// of what they dropped before.
    pub fn drop_matching(&self, expression: &str) {
        let chain = format!(
            "chain in {{ type filter hook prerouting priority 0; meta l4proto udp {expression} drop; }}"
        );
        self.on_both(&format!("nft 'flush ruleset; table inet faults {{ {chain}; }}'"));
    }

    /// Drops this share of the packets, each way.
    pub fn drop_percent(&self, percent: u32) {
        match percent {
            0 => self.on_both("nft flush ruleset"),
            100.. => self.drop_matching(""),
            _ => self.drop_matching(&format!("numgen random mod 100 < {percent}")),
        }
    }
}
