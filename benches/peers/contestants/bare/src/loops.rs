//! Vector loops over `f32`, with a thread for each core that the process may use.

use std::hint::black_box;
use std::thread;

use anyhow::{Result, ensure};
use multiversion::multiversion;
use peers_end::{End, Outcome};

/// Enough separate sums to keep the vector units busy.
const LANES: usize = 64;

pub fn add(end: &End) -> Result<Outcome> {
    let (ones, share) = ones_and_share(end)?;
    let mut values = vec![0.0; ones.len()];
    let (outcome, count) = end.time(|| {
        in_parallel(values.chunks_mut(share).zip(ones.chunks(share)), |(a, b)| add_to(a, b));
        Ok(())
    })?;
    ensure!(values.iter().all(|&it| it == count as f32), "the values are not {count}");
    Ok(outcome)
}

pub fn sum(end: &End) -> Result<Outcome> {
    let (ones, share) = ones_and_share(end)?;
    let timed = end.time(|| {
        let sum: f64 = in_parallel(black_box(&ones).chunks(share), sum_of).iter().sum();
        ensure!(sum == ones.len() as f64, "the sum is {sum}");
        Ok(())
    });
    Ok(timed?.0)
}

fn ones_and_share(end: &End) -> Result<(Vec<f32>, usize)> {
    let len = end.plan.size / size_of::<f32>();
    Ok((vec![1.0; len], len.div_ceil(thread::available_parallelism()?.get())))
}

/// The calling thread takes the first share.
fn in_parallel<S: Send, R: Send>(
    mut shares: impl Iterator<Item = S>,
    work: impl Fn(S) -> R + Sync,
) -> Vec<R> {
    thread::scope(|scope| {
        let first = shares.next();
        let others = Vec::from_iter(shares.map(|share| scope.spawn(|| work(share))));
        let others = others.into_iter().map(|it| it.join().expect("a loop does not panic"));
        first.map(&work).into_iter().chain(others).collect()
    })
}

#[multiversion(targets = "simd")]
fn add_to(values: &mut [f32], terms: &[f32]) {
    values.iter_mut().zip(terms).for_each(|(value, term)| *value += term);
}

#[multiversion(targets = "simd")]
fn sum_of(values: &[f32]) -> f64 {
    let ((rows, rest), mut sums) = (values.as_chunks::<LANES>(), [0.0; LANES]);
    for row in rows {
        sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
    }
    sums.iter().chain(rest).copied().map(f64::from).sum()
}
