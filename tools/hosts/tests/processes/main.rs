//! Streams between real processes, which are stopped, killed and cut off.

mod addresses;
mod hosts;
mod memory;
mod ticker;
mod users;
