//! Rows with ids, in files that know only arrays: the ids of `NAME` are the array `NAME.ids`.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use ndwire_frame::{Address, Array, DType, Limits};
use ndwire_params::Model;
use ndwire_params::safetensors::IDS_SUFFIX;

use super::{Contents, name_in_file};

pub(super) fn name_for(rows: &str) -> String {
    format!("{rows}{IDS_SUFFIX}")
}

/// Fails if an array has the name that the ids of another would get.
pub(super) fn check_names(arrays: &[Array<'_>]) -> Result<()> {
    let names = HashSet::<_>::from_iter(arrays.iter().map(Array::name));
    for rows in arrays.iter().filter(|it| matches!(it.address(), Address::Rows(_))) {
        let name = name_for(rows.name());
        ensure!(!names.contains(&*name), "the name {name:?} is taken, and the ids need it");
    }
    Ok(())
}

/// Lends `arrays` as they go into a file.
pub(super) fn with_ids<T>(
    arrays: &[Array<'_>],
    write: impl FnOnce(&[Array<'_>]) -> Result<T>,
) -> Result<T> {
    let names = Vec::from_iter(arrays.iter().map(|array| name_for(name_in_file(array, arrays))));
    let mut all = Vec::new();
    for (array, ids_name) in arrays.iter().zip(&names) {
        let Address::Rows(ids) = array.address() else {
            all.push(*array);
            continue;
        };
        all.push(Array::new_with(
            name_in_file(array, arrays),
            array.dtype(),
            array.shape(),
            array.bytes(),
            Limits::WIDEST,
        )?);
        all.push(Array::new(ids_name, DType::U64, &array.shape()[..1], bytemuck::cast_slice(ids))?);
    }
    write(&all)
}

impl Contents {
    /// The arrays as values of `model`, whose tensors may have names that end as those of ids do.
    pub fn arrays_for(&self, model: &Model) -> Result<Vec<Array<'_>>> {
        self.addressed(|name| model.spec().tensors.iter().any(|tensor| tensor.name == name))
    }

    /// The arrays, with ids as the address of their rows. `is_tensor` tells the names that stand
    /// for themselves.
    pub fn addressed(&self, is_tensor: impl Fn(&str) -> bool) -> Result<Vec<Array<'_>>> {
        let arrays = self.arrays()?;
        let by_name = HashMap::<_, _>::from_iter(arrays.iter().map(|it| (it.name(), *it)));
        let is_ids = |name: &str| {
            name.strip_suffix(IDS_SUFFIX).is_some_and(|it| by_name.contains_key(it))
                && !is_tensor(name)
        };
        let address = |array: &Array<'_>| {
            by_name.get(name_for(array.name()).as_str()).filter(|it| is_ids(it.name())).map(ids_in)
        };
        let addressed = arrays.iter().filter(|array| !is_ids(array.name())).map(|array| {
            let address = address(array).transpose()?.map_or(Address::Whole, Address::Rows);
            array.at(address).with_context(|| format!("{:?} does not fit", name_for(array.name())))
        });
        addressed.collect()
    }
}

/// NumPy's usual integers are signed. A negative one stands for the id with the same bits.
fn ids_in<'a>(array: &Array<'a>) -> Result<&'a [u64]> {
    let is_list = matches!(array.dtype(), DType::U64 | DType::I64) && array.shape().len() == 1;
    let ids = Array::new("", DType::U64, array.shape(), array.bytes()).ok().filter(|_| is_list);
    Ok(ids
        .with_context(|| format!("{:?} must be a vector of int64 or uint64", array.name()))?
        .as_slice()?)
}
