//! Nodes and workers that are processes of their own.

mod limits;
mod paths;
mod restarts;
mod soak;
mod support;
mod workers;
