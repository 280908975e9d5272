//! Comparing what the nodes give with what the oracle has.

use ndwire_params::frame::{Address, Array};
use ndwire_params::{Error, RefusalKind, Scalar, Version};

use crate::number::numbers;
use crate::oracle::{Cell, Figure, Oracle, Sheet};
use crate::pick::Pick;

/// It must have `only` that tensor, or else all.
#[track_caller]
pub fn assert_version(version: &Version, oracle: &Oracle, only: Option<usize>) {
    assert!(version.number() <= oracle.version(), "version {} is not due", version.number());
    let tensors = Vec::from_iter(only.map_or(0..oracle.spec.tensors.len(), |it| it..it + 1));
    assert_eq!(version.arrays().count(), tensors.len());
    for (array, tensor) in version.arrays().zip(tensors) {
        assert_eq!(array.name(), oracle.spec.tensors[tensor].name);
        let sheet = &oracle.versions[version.number() as usize][tensor];
        assert_array(&array, sheet, &extent(&array, sheet), version.number());
    }
}

#[track_caller]
pub fn assert_array(array: &Array<'_>, sheet: &Sheet, pick: &Pick, version: u64) {
    let (expected, name) = (sheet.read(pick), array.name());
    assert_eq!((array.dtype(), array.shape()), (sheet.dtype, expected.shape()), "{name}");
    for (at, (value, cell)) in numbers(array).into_iter().zip(&expected).enumerate() {
        assert!(cell.admits(value), "{name}[{at}] is {value:?} in version {version}, not {cell:?}");
    }
}

/// Takes over the nodes' rounding, so that errors neither add up nor tip a later `floor`.
pub fn adopt(array: &Array<'_>, sheet: &mut Sheet) {
    let values = numbers(array);
    sheet.change(&extent(array, sheet), |at, _| Cell::exact(values[at]));
}

#[track_caller]
pub fn assert_figure(actual: Scalar, Figure { value, slack }: Figure) {
    let agrees = match (actual, value) {
        (Scalar::Float(actual), Scalar::Float(value)) => (actual - value).abs() <= slack,
        _ => actual == value,
    };
    assert!(agrees, "it is {actual:?}, not {value:?}");
}

#[track_caller]
pub fn assert_refused<T>(outcome: Result<T, Error>, kind: RefusalKind) {
    match outcome {
        Err(Error::Refused(refusal)) => assert_eq!(refusal.kind, kind, "{refusal}"),
        Err(other) => panic!("it was not refused as {kind:?}: {other}"),
        Ok(_) => panic!("it was not refused as {kind:?}"),
    }
}

/// All of a tensor, in the order of `array`. A table must have just the oracle's rows.
#[track_caller]
fn extent(array: &Array<'_>, sheet: &Sheet) -> Pick {
    match (array.address(), &sheet.rows_by_id) {
        (Address::Whole, None) => Pick::Whole,
        (Address::Rows(ids), Some(rows_by_id)) => {
            let mut sorted = ids.to_vec();
            sorted.sort_unstable();
            assert_eq!(sorted, Vec::from_iter(rows_by_id.keys().copied()), "{}", array.name());
            Pick::Rows(ids.to_vec())
        }
        (address, _) => panic!("{} has the address {address:?}", array.name()),
    }
}
