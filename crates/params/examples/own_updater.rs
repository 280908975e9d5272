//! An updater and a rule of one's own, on two nodes in this process.
//!
//! The updater publishes when a quorum of different workers has pushed. The rule takes a step
//! against the sign of a running mean of the gradient.

use std::collections::BTreeSet;

use ndwire_params::frame::ndarray::Array2;
use ndwire_params::frame::{DType, Part};
use ndwire_params::{
    Client, ClientOptions, Custom, Holder, Node, NodeOptions, Parameters, Refusal, RefusalKind,
    Rule, RuleSpec, Step, TensorSpec, Training, Update, Updater, UpdaterSpec, WorkerId,
};

struct Quorum {
    parameters: Parameters,
    quorum: usize,
    heard: BTreeSet<WorkerId>,
    update_count: usize,
}

impl Updater for Quorum {
    fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    fn parameters_mut(&mut self) -> &mut Parameters {
        &mut self.parameters
    }

    fn required_updates(&self) -> usize {
        self.quorum
    }

    fn update_count(&self) -> usize {
        self.update_count
    }

    fn is_async(&self) -> bool {
        true
    }

    fn admit(&mut self, worker: Option<WorkerId>) -> Result<(), Refusal> {
        worker.map(drop).ok_or_else(|| RefusalKind::Worker.because("a push needs a worker id"))
    }

    fn update(&mut self, update: &Update<'_>) {
        self.parameters.accumulate(update, 1.0);
        self.heard.extend(update.worker);
        self.update_count += 1;
    }

    fn is_ready(&self) -> bool {
        self.heard.len() >= self.quorum
    }

    fn reset(&mut self) {
        self.heard.clear();
        self.update_count = 0;
    }

    // Only a node with a data folder needs these two.
    fn save(&self) -> Option<serde_json::Value> {
        Some(serde_json::json!([self.heard, self.update_count]))
    }

    fn restore(&mut self, saved: serde_json::Value) -> serde_json::Result<()> {
        (self.heard, self.update_count) = serde_json::from_value(saved)?;
        Ok(())
    }
}

struct Signum {
    momentum: f32,
}

impl Rule for Signum {
    fn check(&self, tensor: &TensorSpec) -> Result<(), Refusal> {
        match tensor.dtype {
            DType::F32 => Ok(()),
            other => Err(RefusalKind::Mismatch.because(format!("signum needs f32, not {other}"))),
        }
    }

    fn state_count(&self) -> usize {
        1
    }

    fn learning_rate(&self) -> Option<f64> {
        Some(0.5)
    }

    fn apply(&self, holder: &mut Holder, step: &Step<'_>) {
        step.for_each(holder, |mut stretch, sums| {
            let (values, [means, ..]) = stretch.with_state::<f32, f32>().expect("it was checked");
            let sums = sums.as_slice::<f32>().expect("it was checked");
            for ((value, mean), sum) in values.iter_mut().zip(means).zip(sums) {
                *mean = self.momentum * *mean + sum / step.update_count as f32;
                *value -= step.learning_rate as f32 * mean.signum();
            }
        });
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut options = NodeOptions::default();
    options.extensions.rule("signum", |momentum| Signum { momentum });
    options.extensions.updater("quorum", |parameters, quorum| Quorum {
        parameters,
        quorum,
        heard: BTreeSet::new(),
        update_count: 0,
    });
    let anywhere = "127.0.0.1:0".parse()?;
    let nodes = [Node::start(anywhere, &options)?, Node::start(anywhere, &options)?];
    let servers = format!("{},{}", nodes[0].address(), nodes[1].address());

    let training = Training::new(
        UpdaterSpec::Custom(Custom::new("quorum", 2)),
        RuleSpec::Custom(Custom::new("signum", 0.9)),
    );
    let (zeros, gradient) = (Array2::<f32>::zeros((400, 100)), Array2::from_elem((400, 100), 3f32));
    let worker = |id| {
        let options = ClientOptions { worker: Some(WorkerId(id)), ..ClientOptions::default() };
        Client::connect(&servers, &options)?.create("w", &[Part::new("", &zeros)], training.clone())
    };
    let (mut first, mut second) = (worker(0)?, worker(1)?);

    first.push(&[Part::new("", &gradient)])?;
    assert_eq!(
        first.push_pull(&[Part::new("", &gradient)])?.number(),
        0,
        "one worker is no quorum"
    );
    let version = second.push_pull(&[Part::new("", &gradient)])?;
    assert!(version.single()?.as_slice::<f32>()?.iter().all(|&value| value == -0.5));
    println!("{version:?}");
    Ok(())
}
