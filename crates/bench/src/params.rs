//! Dense rounds and row batches on parameter-server nodes. Both check their sums at the end.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use ndwire_params::frame::ndarray::{Array1, Array2};
use ndwire_params::frame::{DType, Part};
use ndwire_params::function::Statistic;
use ndwire_params::{
    Client, ClientOptions, Model, ModelSpec, RuleSpec, TensorSpec, Training, UpdaterSpec, WorkerId,
};
use serde::{Deserialize, Serialize};

use crate::Latency;

/// An `f32` counts exactly up to here.
const MOST_COUNTED: u64 = 1 << 24;
/// The first passes wait for workers to connect, and for new memory. The clock starts after this
/// many, or after the first that ends past this time.
const SETTLING: (u64, Duration) = (8, Duration::from_secs(2));
/// A table is filled in batches of this many elements.
const FILL_LEN: usize = 4 << 20;

/// Where and how long to measure.
pub struct Setting<'a> {
    /// The nodes.
    pub servers: &'a str,
    /// The settings of each client.
    pub options: &'a ClientOptions,
    /// The rule. Only the sums of `add` are checked.
    pub rule: &'a RuleSpec,
    /// How long to measure, after at least a quarter as long to warm up.
    pub duration: Duration,
}

/// A table, and the batches that are read and updated in it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Table {
    /// Its rows, which are all written before the measuring.
    pub rows: usize,
    /// The `f32` elements in a row.
    pub columns: usize,
    /// Whether rows are keyed by scattered 64-bit ids.
    pub is_hashed: bool,
    /// The random rows in each batch.
    pub batch: usize,
}

/// The times of row batches.
#[derive(Clone, Debug, Serialize)]
pub struct Batches {
    /// What was measured.
    #[serde(flatten)]
    pub table: Table,
    /// Reading a batch.
    pub pull: Latency,
    /// Updating it, until the update is accepted.
    pub push: Latency,
}

/// Times `sync` passes in which each worker, a thread, pushes and pulls `size` bytes of `f32`.
pub fn dense_rounds(setting: &Setting<'_>, size: usize, workers: NonZeroU32) -> Result<Latency> {
    let ones = Array1::<f32>::ones(size.div_ceil(size_of::<f32>()));
    let tensor = TensorSpec::new("", DType::F32, ones.shape());
    setting.with_model(tensor, UpdaterSpec::sync(workers), |model| {
        let (opened_at, last_pass, name) =
            (Instant::now(), AtomicU64::new(MOST_COUNTED / u64::from(workers.get())), model.name());
        let work = |worker: u32| -> Result<Histogram<u64>> {
            let options =
                ClientOptions { worker: Some(WorkerId(worker.into())), ..setting.options.clone() };
            let (mut model, mut nanos) =
                (Client::connect(setting.servers, &options)?.open(name)?, Histogram::new(3)?);
            let mut start = None::<Instant>;
            while model.next_pass() < last_pass.load(Ordering::SeqCst) {
                let Some(start) = start else {
                    model.push_pull(&[Part::new("", &ones)])?;
                    let is_settled =
                        model.next_pass() >= SETTLING.0 || opened_at.elapsed() > SETTLING.1;
                    start = is_settled.then(Instant::now);
                    continue;
                };
                // No other worker gets past this pass before this one has pushed.
                if worker == 0 && start.elapsed() > setting.duration * 5 / 4 && !nanos.is_empty() {
                    last_pass.store(model.next_pass() + 1, Ordering::SeqCst);
                }
                setting.time(start, &mut nanos, || {
                    Ok(model.push_pull(&[Part::new("", &ones)]).map(drop)?)
                })?;
            }
            Ok(nanos)
        };
        let mut all = Histogram::new(3)?;
        thread::scope(|scope| {
            let threads =
                Vec::from_iter((0..workers.get()).map(|it| scope.spawn(move || work(it))));
            threads.into_iter().try_for_each(|it| {
                anyhow::Ok(all.add(it.join().ok().context("a worker has panicked")??)?)
            })
        })?;
        setting.check_sum(
            model,
            last_pass.into_inner() * u64::from(workers.get()) * ones.len() as u64,
        )?;
        Ok(Latency::of(ones.len() * size_of::<f32>(), all))
    })
}

/// Times pulls and pushes of random rows, one batch at a time.
pub fn row_batches(
    setting: &Setting<'_>,
    table @ Table { rows, columns, batch, .. }: Table,
) -> Result<Batches> {
    ensure!(rows > 0 && columns > 0 && batch > 0, "a table and a batch need rows and columns");
    let len = DType::F32.byte_len(&[batch, columns])?;
    ensure!(
        len <= setting.options.transport.max_message_len / 8,
        "a batch is over an eighth of this host's memory"
    );
    let (tensor, scatter) = match table.is_hashed {
        true => (TensorSpec::table("", DType::F32, &[columns]), 0x9E37_79B9_7F4A_7C15),
        false => (TensorSpec::new("", DType::F32, &[rows, columns]), 1),
    };
    let id = |row: usize| (row as u64).wrapping_mul(scatter);
    setting.with_model(tensor, UpdaterSpec::Async, |model| {
        let step = FILL_LEN.div_ceil(columns);
        for first in (0..rows).step_by(step) {
            let ids = Vec::from_iter((first..rows.min(first + step)).map(id));
            model.push_rows("", &ids, &Array2::<f32>::ones((ids.len(), columns)))?;
        }
        let (ones, mut random) =
            (Array2::<f32>::ones((batch, columns)), fastrand::Rng::with_seed(1));
        let (mut pulls, mut pushes, mut pushed, start) =
            (Histogram::new(3)?, Histogram::new(3)?, 0, Instant::now());
        while start.elapsed() < setting.duration * 5 / 4 || pulls.is_empty() {
            let ids = Vec::from_iter((0..batch).map(|_| id(random.usize(..rows))));
            setting.time(start, &mut pulls, || Ok(model.pull_rows("", &ids).map(drop)?))?;
            setting.time(start, &mut pushes, || Ok(model.push_rows("", &ids, &ones)?))?;
            pushed += batch;
        }
        if pushed / rows < MOST_COUNTED as usize / 2 {
            setting.check_sum(model, ((rows + pushed) * columns) as u64)?;
        }
        Ok(Batches { table, pull: Latency::of(len, pulls), push: Latency::of(len, pushes) })
    })
}

impl Setting<'_> {
    /// Lends a new model, and drops it afterwards.
    fn with_model<T>(
        &self,
        tensor: TensorSpec,
        updater: UpdaterSpec,
        measure: impl FnOnce(&mut Model) -> Result<T>,
    ) -> Result<T> {
        let client = Client::connect(self.servers, self.options)?;
        let name = format!("bench-{:016x}", fastrand::u64(..));
        let spec = ModelSpec {
            tensors: vec![tensor],
            training: Training::new(updater, self.rule.clone()),
        };
        let outcome = measure(&mut client.create_with(&name, &spec, &[])?);
        // What has interrupted the run must not leave its model on the nodes.
        let mut options = self.options.clone();
        options.transport.interrupt = None;
        let dropped = Client::connect(self.servers, &options).and_then(|it| it.drop_model(&name));
        outcome.and_then(|it| Ok(dropped.map(|()| it)?))
    }

    fn time(
        &self,
        start: Instant,
        nanos: &mut Histogram<u64>,
        call: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let called_at = Instant::now();
        call()?;
        if called_at - start >= self.duration / 4 {
            nanos.record(called_at.elapsed().as_nanos() as u64)?;
        }
        Ok(())
    }

    fn check_sum(&self, model: &mut Model, expected: u64) -> Result<()> {
        let sum = model.aggregate("", Statistic::Sum)?.to_f64();
        ensure!(
            *self.rule != RuleSpec::Add || sum == expected as f64,
            "the sum is {sum}, not {expected}"
        );
        Ok(())
    }
}
