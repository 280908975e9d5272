//! One module for each command.

pub mod aggregate;
pub mod apply;
pub mod bench;
pub mod completions;
pub mod create;
pub mod follow;
pub mod keygen;
pub mod manage;
pub mod publish;
pub mod pull;
pub mod push;
pub mod serve;
pub mod set;
pub mod stat;
pub mod status;
pub mod subscribe;
