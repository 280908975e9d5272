//! The user's own code on a node.

use std::assert_matches;

use ndwire_params::frame::ndarray::Array1;
use ndwire_params::frame::{Address, DType, Part};
use ndwire_params::function::{Function, Operator, Partition, Results, Split};
use ndwire_params::{
    Custom, Error, Model, ModelSpec, NodeOptions, Parameters, Refusal, RefusalKind, Selection,
    Tensor, TensorSpec, Training, Update, Updater, UpdaterSpec,
};

use crate::support::*;

/// Applies each update at once, and publishes only every few.
struct Eager(Parameters, usize, usize);

impl Updater for Eager {
    fn parameters(&self) -> &Parameters {
        &self.0
    }

    fn parameters_mut(&mut self) -> &mut Parameters {
        &mut self.0
    }

    fn required_updates(&self) -> usize {
        self.1
    }

    fn update_count(&self) -> usize {
        self.2
    }

    fn is_async(&self) -> bool {
        true
    }

    fn update(&mut self, update: &Update<'_>) {
        self.0.apply(update);
        self.2 += 1;
    }

    fn reset(&mut self) {
        self.2 = 0;
    }
}

struct Panicking<const UPDATES: bool>;

impl<const UPDATES: bool> Function for Panicking<UPDATES> {
    const NAME: &'static str = if UPDATES { "bad update" } else { "bad read" };
    const UPDATES: bool = UPDATES;
    type Args = ();
    type Output = ();

    fn split(&self, _: &TensorSpec) -> Result<Split<'_, ()>, Refusal> {
        Ok(Split::new((), Selection::Whole))
    }

    fn run((): &(), partition: &mut Partition<'_>) -> Option<Tensor> {
        partition.modify(|_| panic!("on purpose"));
        None
    }

    fn merge(&self, _: Results<'_>) -> Result<(), Refusal> {
        Ok(())
    }
}

fn extended() -> NodeOptions {
    let mut options = NodeOptions::default();
    options.extensions.updater("eager", |parameters, every| Eager(parameters, every, 0));
    options.extensions.function::<Panicking<true>>().function::<Panicking<false>>();
    options
}

#[test]
fn readers_never_see_what_an_updater_has_applied_and_not_published() {
    for tensor in
        [TensorSpec::new("", DType::I64, &[SPREAD_LEN]), TensorSpec::table("", DType::I64, &[])]
    {
        let cluster = Cluster::with(2, &extended());
        let mut model = made(
            &cluster.client(None),
            vec![tensor],
            adding(UpdaterSpec::Custom(Custom::new("eager", 2))),
        );
        let (all, zeros) = (Vec::from_iter(0..SPREAD_LEN as u64), Array1::<i64>::zeros(SPREAD_LEN));
        (0..2).for_each(|_| model.push_rows("", &all, &zeros).unwrap());
        let mut follower = model.follow().unwrap();
        next(&mut follower);
        let mut check = |model: &mut Model, expected: [i64; 3]| {
            assert_eq!(
                model.pull_rows("", &[1, 2, 9999]).unwrap().as_slice::<i64>().unwrap(),
                expected
            );
            let version = next(&mut follower);
            assert_eq!(
                [1, 2, 9999].map(|row| version.single().unwrap().as_slice::<i64>().unwrap()[row]),
                expected
            );
        };
        let one = Tensor::from_slice(&[1i64]);
        for round in 0..3 {
            model.push_rows("", &[1], &one).unwrap();
            model.combine(Operator::Add, &[Part::new("", &one).at(Address::Rows(&[2]))]).unwrap();
            check(&mut model, [round, round + 1, round]);
            model.push_rows("", &[9999], &one).unwrap();
            check(&mut model, [round + 1; 3]);
        }
    }
}

#[test]
fn what_a_node_lacks_is_named() {
    let mut cluster = Cluster::with(2, &extended());
    let create = |cluster: &Cluster, custom| {
        let spec = ModelSpec {
            tensors: vec![TensorSpec::new("", DType::U8, &[1 << 20])],
            training: adding(UpdaterSpec::Custom(custom)),
        };
        refusal(cluster.client(None).create_with("v", &spec, &[])).message
    };
    assert!(create(&cluster, Custom::new("eager", "two")).contains(r#"the settings of "eager""#));
    cluster.nodes.push(node());
    assert!(create(&cluster, Custom::new("eager", 2)).contains(r#"no updater "eager""#));
    let mut model = zeros(&cluster.client(None), SPREAD_LEN, Training::default());
    assert!(
        refusal(model.call("", &Panicking::<true>)).message.contains(r#"no function "bad update""#)
    );
}

#[test]
fn a_read_that_panics_fails_alone_and_an_update_that_does_ends_only_its_model() {
    let cluster = Cluster::with(2, &extended());
    let client = cluster.client(None);
    let mut model = zeros(&client, SPREAD_LEN, Training::default());
    assert!(refusal(model.call("", &Panicking::<false>)).message.contains("must set UPDATES"));
    add(&mut model, 1);
    assert_matches!(model.call("", &Panicking::<true>), Err(Error::Unconfirmed(_)));
    let failure = refusal(model.pull());
    assert!(
        failure.kind == RefusalKind::Failed && failure.message.contains("on purpose"),
        "{failure}"
    );
    client.drop_model("w").unwrap();
    assert_eq!(level(&zeros(&client, SPREAD_LEN, Training::default()).pull().unwrap()), (0, 0));
}
