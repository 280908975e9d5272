//! Random sequences of every operation, on one to four nodes, against a plain model in `ndarray`.
//!
//! `NDWIRE_SEEDS=200` runs more seeds, and `NDWIRE_SEEDS=17..18` repeats one.

mod cluster;
mod compare;
mod draw;
mod number;
mod oracle;
mod pick;
mod run;
mod tally;

use std::ops::Range;

use cluster::{Cluster, Transport};
use fastrand::Rng;
use run::Run;
use tally::Tally;

const USUAL_SEEDS: u64 = 8;
const MODELS_PER_SEED: u64 = 4;
const OPERATIONS_PER_MODEL: usize = 100;

#[test]
fn nodes_agree_with_a_plain_model_through_shared_memory() {
    run_seeds(Transport::SharedMemory);
}

#[test]
fn nodes_agree_with_a_plain_model_over_lossy_udp() {
    run_seeds(Transport::LossyUdp);
}

fn run_seeds(transport: Transport) {
    let (seeds, mut tally) = (seeds(), Tally::default());
    for seed in seeds.clone() {
        let mut rng = Rng::with_seed(seed * 2 + transport as u64);
        let cluster = Cluster::start(seed, transport);
        for number in 0..MODELS_PER_SEED {
            let spec = draw::model(&mut rng, seed * MODELS_PER_SEED + number);
            let mut run = Run::create(&cluster, spec, rng.fork(), &mut tally);
            (0..OPERATIONS_PER_MODEL).for_each(|_| run.operate());
            run.drop_model();
        }
        cluster.finish(&mut tally);
    }
    if seeds.start == 0 && seeds.end >= USUAL_SEEDS {
        tally.assert_complete(transport);
    }
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("NDWIRE_SEEDS") else { return 0..USUAL_SEEDS };
    let (start, end) = text.split_once("..").unwrap_or(("0", &text));
    let parse = |text: &str| text.parse().expect("NDWIRE_SEEDS is a count, or START..END");
    parse(start)..parse(end)
}
