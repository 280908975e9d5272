//! The parameter server, called from Rust.

use anyhow::{Result, bail, ensure};
use ndwire_params::frame::ndarray::Array1;
use ndwire_params::frame::{DType, Part};
use ndwire_params::function::Statistic;
use ndwire_params::{
    Adam, AsyncUpdater, Client, ClientOptions, Holder, Model, Node, NodeOptions, Parameters,
    RuleSpec, Selection, TensorSpec, Training, Update, Updater, Values, WorkerId,
};
use peers_end::{End, Medium, Outcome, Work};

pub fn run(end: &End) -> Result<()> {
    if !end.measures {
        let node = Node::start(end.here, &NodeOptions::default())?;
        end.announce();
        end.stay();
        return Ok(node.stop()?);
    }
    let len = end.plan.size / size_of::<f32>();
    let outcome = match end.work {
        Work::PushPull => push_pull(end, len),
        Work::Sum => sum(end, len),
        Work::Add => steps(end, len, &RuleSpec::Add, 1.0),
        // While the gradient stays the same, each step of Adam is as long as its rate.
        Work::Adam => steps(end, len, &RuleSpec::Adam(Adam::default()), -Adam::default().lr),
        work => bail!("{} has no part in {work:?}", end.contestant),
    };
    outcome?.print()
}

fn create(server: &str, values: &Array1<f32>) -> Result<Model> {
    let options = ClientOptions { worker: Some(WorkerId(0)), ..ClientOptions::default() };
    Ok(Client::connect(server, &options)?.create(
        "w",
        &[Part::new("", values)],
        Training::default(),
    )?)
}

fn push_pull(end: &End, len: usize) -> Result<Outcome> {
    let scheme = if end.tuning.medium == Medium::Udp { "udp://" } else { "" };
    let mut model = create(&format!("{scheme}{}", end.there), &Array1::zeros(len))?;
    let ones = Array1::<f32>::ones(len);
    let (outcome, count) =
        end.time(|| Ok(model.push_pull(&[Part::new("", &ones)]).map(drop)?))?;
    let version = model.pull()?;
    let values = version.single()?.as_slice::<f32>()?;
    ensure!(values.iter().all(|&it| it == count as f32), "the values are not {count}");
    Ok(outcome)
}

/// The request and the reply are too small to show.
fn sum(end: &End, len: usize) -> Result<Outcome> {
    let node = Node::start(end.here, &NodeOptions::default())?;
    let mut model = create(&node.address().to_string(), &Array1::ones(len))?;
    let timed = end.time(|| {
        let sum = model.aggregate("", Statistic::Sum)?.to_f64();
        ensure!(sum == len as f64, "the sum is {sum}");
        Ok(())
    });
    Ok(timed?.0)
}

/// What a node does with an update of ones that has arrived. Each should move a value by `stride`.
fn steps(end: &End, len: usize, rule: &RuleSpec, stride: f64) -> Result<Outcome> {
    let holder = Holder::new(TensorSpec::new("", DType::F32, &[len]))?;
    let (rule, executor) = (rule.build().expect("it is built in"), NodeOptions::default().executor);
    let mut updater = AsyncUpdater::new(Parameters::new(vec![holder], rule, executor)?);
    let ones = vec![1f32; len];
    let (outcome, count) = end.time(|| {
        let change = updater.parameters().change(0, Selection::Whole, Values::of(&ones))?;
        updater.update(&Update::new(None, &[change]));
        updater.close_pass();
        updater.reset();
        Ok(())
    })?;
    let (values, expected) =
        (updater.parameters().holders()[0].get(Selection::Whole)?, stride * count as f64);
    let is_right = |&value: &f32| (f64::from(value) / expected - 1.0).abs() < 1e-3;
    ensure!(values.as_slice::<f32>()?.iter().all(is_right), "the values are not {expected}");
    Ok(outcome)
}
