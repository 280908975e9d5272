//! Two functions of one's own, on three nodes in this process: one reads, and one updates rows
//! with a list of arguments for each.

use ndwire_params::frame::ndarray::{Array2, array};
use ndwire_params::frame::{DType, Part};
use ndwire_params::function::{Call, Data, Function, Partition, Results, Split};
use ndwire_params::{
    Client, ClientOptions, Node, NodeOptions, Refusal, Selection, Tensor, TensorSpec, Training,
};

/// The value, row and column of the greatest element.
struct ArgMax;

type Found = (f32, u64, usize);

fn greater(a: Found, b: Found) -> Found {
    if b.0 > a.0 { b } else { a }
}

impl Function for ArgMax {
    const NAME: &'static str = "argmax";
    type Args = ();
    type Output = Option<Found>;

    fn split(&self, _: &TensorSpec) -> Result<Split<'_, ()>, Refusal> {
        Ok(Split::new((), Selection::Whole))
    }

    fn check((): &(), call: &Call<'_>) -> Result<(), Refusal> {
        call.need(call.tensor.dtype == DType::F32, "f32")
    }

    fn run((): &(), partition: &mut Partition<'_>) -> Option<Tensor> {
        let mut best = None;
        partition.for_each_row(|row, column, _, values| {
            let values = values.as_slice::<f32>().expect("it was checked").iter().zip(column..);
            best = values.map(|(&value, column)| (value, row, column)).chain(best).reduce(greater);
        });
        Some(Tensor::serialize(&best?))
    }

    fn merge(&self, results: Results<'_>) -> Result<Option<Found>, Refusal> {
        Ok(results.deserialize()?.into_iter().reduce(greater))
    }
}

/// Scales and shifts each of some rows by its own two numbers.
struct Affine<'a> {
    rows: &'a [u64],
    scale_and_shift: Array2<f32>,
}

impl Function for Affine<'_> {
    const NAME: &'static str = "affine";
    const UPDATES: bool = true;
    type Args = ();
    type Output = ();

    fn split(&self, _: &TensorSpec) -> Result<Split<'_, ()>, Refusal> {
        Ok(Split::new((), Selection::Rows(self.rows)).with(Data::PerRow(&self.scale_and_shift)))
    }

    fn check((): &(), call: &Call<'_>) -> Result<(), Refusal> {
        call.need(call.tensor.dtype == DType::F32, "f32")?;
        call.need_row_arguments(DType::F32, 2)
    }

    fn run((): &(), partition: &mut Partition<'_>) -> Option<Tensor> {
        let arguments = partition.row_arguments();
        partition.modify_rows(|_, _, mut stretch| {
            let own =
                arguments.of(stretch.elements.start).as_slice::<f32>().expect("it was checked");
            let values = stretch.values::<f32>().expect("it was checked");
            values.iter_mut().for_each(|value| *value = *value * own[0] + own[1]);
        });
        None
    }

    fn merge(&self, _: Results<'_>) -> Result<(), Refusal> {
        Ok(())
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut options = NodeOptions::default();
    options.extensions.function::<ArgMax>().function::<Affine>();
    let anywhere = "127.0.0.1:0".parse()?;
    let nodes = (0..3).map(|_| Node::start(anywhere, &options)).collect::<Result<Vec<_>, _>>()?;
    let servers = Vec::from_iter(nodes.iter().map(|node| node.address().to_string())).join(",");

    let start = Array2::from_shape_fn((600, 50), |(_, column)| column as f32);
    let client = Client::connect(&servers, &ClientOptions::default())?;
    let mut model = client.create("w", &[Part::new("", &start)], Training::default())?;

    let scale_and_shift = array![[2.0, 1.0], [-1.0, 500.0]];
    model.call("", &Affine { rows: &[590, 2], scale_and_shift })?;
    assert_eq!(model.read("", Selection::Elements(&[[590, 10]]))?.as_slice::<f32>()?, [21.0]);
    let found = model.call("", &ArgMax)?;
    assert_eq!(found, Some((500.0, 2, 0)));
    println!("the greatest value, its row and its column: {found:?}");
    Ok(())
}
