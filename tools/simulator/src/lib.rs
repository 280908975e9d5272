//! The production protocol code under seeded faults, in virtual time.
//!
//! A [`Scenario`] is drawn from a seed or written by hand. [`run`] plays it: faults for a while,
//! then a healed network until every publisher has closed. It panics if a message is damaged, out
//! of order, delivered twice or missing without a reported loss, or if the stream stops moving.
//! With a key, it also panics if a nonce repeats or a replayed datagram is let in.

mod keys;
mod ledger;
mod network;
mod publisher;
mod scenario;
mod subscriber;
mod world;

pub use keys::Keying;
pub use scenario::{Incident, Scenario, Topology, Want};
pub use world::{Outcome, run};
