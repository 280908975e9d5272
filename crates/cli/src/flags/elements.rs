//! The flags that select some of a model's elements, and give values for them.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use ndwire_frame::{Address, Array, Axes};
use ndwire_params::{Model, Selection};

use super::parse::List;
use crate::files::Contents;

/// Rows or a sub-tensor.
#[derive(clap::Args)]
struct Place {
    /// These rows, such as 5,2
    #[arg(long, conflicts_with = "along")]
    rows: Option<List<u64>>,
    /// A sub-tensor that spans these axes, such as 0,2
    #[arg(long, value_name = "AXES", requires = "index")]
    along: Option<List<isize>>,
    /// Which of those sub-tensors: it walks the other axes, the last one fastest
    #[arg(long, requires = "along")]
    index: Option<u64>,
}

impl Place {
    fn address(&self) -> Result<Address<'_>> {
        Ok(match (&self.rows, &self.along, self.index) {
            (Some(List(rows)), ..) => Address::Rows(rows),
            (_, Some(List(axes)), Some(index)) => Address::Along { axes: Axes::new(axes)?, index },
            _ => Address::Whole,
        })
    }
}

/// Any elements of one tensor.
#[derive(clap::Args)]
pub struct Elements {
    /// The tensor, if the model has several
    #[arg(long, value_name = "NAME")]
    pub tensor: Option<String>,
    #[command(flatten)]
    place: Place,
    /// These columns, such as 0,3
    #[arg(long, conflicts_with_all = ["rows", "along"])]
    columns: Option<List<u64>>,
    /// These elements, each as its row and its column, such as 5,0,2,3
    #[arg(long, value_name = "ROW,COLUMN,...", conflicts_with_all = ["rows", "along", "columns"])]
    elements: Option<List<u64>>,
}

impl Elements {
    pub fn tensor(&self) -> &str {
        self.tensor.as_deref().unwrap_or_default()
    }

    pub fn selection(&self) -> Result<Selection<'_>> {
        Ok(match (&self.columns, &self.elements) {
            (Some(List(columns)), _) => Selection::Columns(columns),
            (_, Some(List(numbers))) => {
                ensure!(numbers.len() % 2 == 0, "--elements needs a column for each row");
                Selection::Elements(numbers.as_chunks().0)
            }
            _ => self.place.address()?.into(),
        })
    }
}

/// Values from a file, for some of a model's elements.
#[derive(clap::Args)]
pub struct Values {
    /// A .npy, .npz or .safetensors file with some or all of the model's tensors. NAME.ids beside NAME lists its rows
    file: PathBuf,
    /// The one tensor to update
    #[arg(long, value_name = "NAME")]
    tensor: Option<String>,
    #[command(flatten)]
    place: Place,
}

impl Values {
    pub fn read(&self) -> Result<Contents> {
        Contents::read(&self.file)?.pick(self.tensor.as_deref())
    }

    pub fn arrays<'a>(&'a self, contents: &'a Contents, model: &Model) -> Result<Vec<Array<'a>>> {
        let (arrays, address) = (contents.arrays_for(model)?, self.place.address()?);
        if address == Address::Whole {
            return Ok(arrays);
        }
        ensure!(
            arrays.iter().all(|it| it.address() == Address::Whole),
            "the file lists its rows already"
        );
        Ok(arrays.into_iter().map(|array| array.at(address)).collect::<Result<_, _>>()?)
    }
}
