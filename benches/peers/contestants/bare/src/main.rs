//! What the kernel and the memory can do with no library in the way.

mod loops;
mod sockets;
mod tcp;

use anyhow::Result;
use peers_end::{End, Medium, Work};

fn main() -> Result<()> {
    let end = End::from_args()?;
    match end.work {
        Work::Add => loops::add(&end)?.print(),
        Work::Sum => loops::sum(&end)?.print(),
        _ if end.tuning.medium == Medium::Tcp => end.run(tcp::Tcp::open(&end)?),
        _ => end.run(sockets::Sockets::open(&end)?),
    }
}
