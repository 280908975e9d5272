//! Clients and nodes over loopback and through shared memory.

mod aliases;
mod backups;
mod buffers;
mod creation;
mod encodings;
mod extensions;
mod faults;
mod following;
mod large;
mod masters;
mod opaque;
mod overload;
mod partitions;
mod passes;
mod relay;
mod requests;
mod saving;
mod storage;
mod support;
mod updaters;
mod workers;
