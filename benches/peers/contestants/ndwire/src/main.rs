//! ndwire, on its defaults but for the MTU and spinning.

mod arrays;
mod node;

use anyhow::Result;
use ndwire_bench::Streams;
use ndwire_transport::{Channel, Options, Publication, Subscription, Waiting};
use peers_end::{End, Medium, Work};

fn main() -> Result<()> {
    let end = End::from_args()?;
    match end.work {
        Work::Stream | Work::RoundTrip => {
            let (publication, subscription) = open(&end)?;
            end.run(Streams::new(publication, subscription, end.plan.timeout))
        }
        Work::ArrayStream | Work::ArrayRoundTrip => arrays::run(&end, open(&end)?),
        _ => node::run(&end),
    }
}

fn open(end: &End) -> Result<(Publication, Subscription)> {
    let defaults = Options::default();
    let options = Options {
        plaintext: !end.here.ip().is_loopback(),
        waiting: if end.tuning.spins { Waiting::Spin } else { defaults.waiting },
        mtu: end.tuning.mtu.unwrap_or(defaults.mtu),
        ..defaults
    };
    let [leaving, arriving] = match end.tuning.medium {
        Medium::Memory => end.directions().map(|name| format!("ipc://{name}")),
        _ => [end.there, end.here].map(|address| format!("udp://{address}")),
    };
    let subscription = Subscription::open_with(&arriving.parse::<Channel>()?, 1, &options)?;
    Ok((Publication::open_with(&leaving.parse::<Channel>()?, 1, &options)?, subscription))
}
