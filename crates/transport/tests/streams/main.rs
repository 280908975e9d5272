//! Publications and subscriptions over real sockets and shared memory.

mod acknowledgements;
mod bursts;
mod conformance;
mod faults;
mod forks;
mod groups;
mod keys;
mod leftovers;
mod long;
mod memory;
mod sandboxes;
mod shortages;
mod stats;
mod support;
mod threads;
mod udp;
mod uris;
