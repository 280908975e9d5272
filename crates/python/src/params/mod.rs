//! The parameter server.

mod arguments;
mod client;
mod follower;
mod model;
mod node;
mod specs;

pub use client::{Client, connect};
pub use follower::Follower;
pub use model::Model;
pub use node::Node;
