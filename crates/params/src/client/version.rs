//! The values of a model, as a client puts them together.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use ndwire_frame::{Address, Array, ArrayError, DType};

use super::delivery::{Delivery, Patch, Place, gather};
use crate::executor::Copies;
use crate::layout::Plan;
use crate::tensor::{cast, cast_mut};
use crate::{Error, Executor, Holder, Refusal, RefusalKind, Selection, Tensor, TensorSpec};

/// One published version of a model, never mixed with another version.
///
/// A table is an array of its rows, with their ids as its address. They ascend in a pull. A
/// follower's later versions have new rows at the end.
#[derive(Clone)]
pub struct Version {
    plan: Arc<Plan>,
    number: u64,
    pub(super) skipped: u64,
    pub(super) received_len: usize,
    /// False in a pull of one tensor, which is one array.
    pub(super) lists_aliases: bool,
    /// `None` for a tensor that was not asked for.
    tensors: Vec<Option<Whole>>,
}

#[derive(Clone)]
struct Whole {
    values: Tensor,
    ids: Option<Tensor>,
}

impl Version {
    /// A copy of holders of whole tensors.
    pub(super) fn of_holders<'a>(
        plan: Arc<Plan>,
        number: u64,
        holders: impl Iterator<Item = Option<&'a Holder>>,
    ) -> Self {
        let copy = |holder: &Holder| {
            Some(Whole {
                values: holder.get(Selection::Whole).ok()?,
                ids: holder.ids().as_deref().map(Tensor::from_slice),
            })
        };
        Self {
            plan,
            number,
            skipped: 0,
            received_len: 0,
            lists_aliases: true,
            tensors: holders.map(|it| it.and_then(copy)).collect(),
        }
    }

    /// The initial values are version 0.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// How many versions a follower missed just before this one.
    pub fn skipped(&self) -> u64 {
        self.skipped
    }

    /// The bytes that travelled for it. A follower is sent only what has changed.
    pub fn received_len(&self) -> usize {
        self.received_len
    }

    /// The tensors, in the order of the model's. One with aliases comes under each of its names,
    /// unless it was pulled alone.
    pub fn arrays(&self) -> impl Iterator<Item = Array<'_>> {
        let name_count = if self.lists_aliases { usize::MAX } else { 1 };
        self.plan.spec.tensors.iter().enumerate().flat_map(move |(index, tensor)| {
            tensor.names().take(name_count).filter_map(move |name| self.get_as(index, name))
        })
    }

    /// Each tensor once, with its spec.
    pub fn tensors(&self) -> impl Iterator<Item = (&TensorSpec, Array<'_>)> {
        let tensors = self.plan.spec.tensors.iter().enumerate();
        tensors.filter_map(|(index, tensor)| Some((tensor, self.array(index)?)))
    }

    /// The tensor called `name`, with its ids if it is a table, in memory that no other version
    /// shares. A follower makes later versions from earlier ones, so only such memory may be lent
    /// to code that can write to it. This version keeps the copy in place of the original.
    pub fn detach(&mut self, name: &str) -> Result<(&TensorSpec, Tensor, Option<Tensor>), Refusal> {
        let index = self.plan.place_of(name)?;
        let not_pulled = || RefusalKind::Mismatch.because(format!("{name:?} was not pulled"));
        let Whole { values, ids } = self.tensors[index].as_mut().ok_or_else(not_pulled)?;
        ids.iter_mut().chain([&mut *values]).try_for_each(Tensor::unshare)?;
        Ok((&self.plan.spec.tensors[index], values.clone(), ids.clone()))
    }

    /// The tensor called `name`.
    pub fn get(&self, name: &str) -> Result<Array<'_>, ArrayError> {
        const NAMES_SHOWN: usize = 20;
        self.plan.place_of(name).ok().and_then(|place| self.array(place)).ok_or_else(|| {
            let present = self.arrays().take(NAMES_SHOWN).map(|it| it.name().to_owned()).collect();
            ArrayError::NoSuchArray { name: name.to_owned(), present }
        })
    }

    /// Its only tensor.
    pub fn single(&self) -> Result<Array<'_>, ArrayError> {
        let count = self.tensors.iter().flatten().count();
        self.arrays().next().filter(|_| count == 1).ok_or(ArrayError::NotSingle(count))
    }

    fn array(&self, index: usize) -> Option<Array<'_>> {
        self.get_as(index, &self.plan.spec.tensors[index].name)
    }

    fn get_as<'a>(&'a self, index: usize, name: &'a str) -> Option<Array<'a>> {
        let Whole { values, ids } = self.tensors[index].as_ref()?;
        let address = ids.as_ref().map_or(Address::Whole, |ids| Address::Rows(cast(ids.bytes())));
        values.array(name).at(address).ok()
    }
}

impl fmt::Debug for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "version {} of {:?}", self.number, Vec::from_iter(self.arrays()))
    }
}

/// A version that deliveries bring up to date. A tensor is changed in place, unless a clone of an
/// earlier version is still held.
pub(super) struct Replica {
    pub version: Version,
    /// For each table, how many of its first ids ascend, and where the others are.
    indexes: HashMap<usize, (usize, HashMap<u64, usize>)>,
}

impl Replica {
    pub fn new(plan: Arc<Plan>) -> Self {
        let tensors = vec![None; plan.spec.tensors.len()];
        Self {
            version: Version {
                plan,
                number: 0,
                skipped: 0,
                received_len: 0,
                lists_aliases: true,
                tensors,
            },
            indexes: HashMap::new(),
        }
    }

    /// Afterwards it has all tensors, or `only` that one. After a failure it has none, so that no
    /// mixture of versions remains.
    pub fn apply(&mut self, delivery: &Delivery, only: Option<usize>) -> Result<(), Error> {
        self.patch(delivery, only).inspect_err(|_| *self = Self::new(delivery.plan.clone()))
    }

    pub fn is_empty(&self) -> bool {
        self.version.tensors.iter().all(Option::is_none)
    }

    fn patch(&mut self, delivery: &Delivery, only: Option<usize>) -> Result<(), Error> {
        let patches = delivery.patches().map_err(super::unreadable)?;
        let mut by_tensor = patches.chunk_by(|a, b| a.tensor == b.tensor).peekable();
        for (place, spec) in delivery.plan.spec.tensors.iter().enumerate() {
            let patches = by_tensor.next_if(|it| it[0].tensor == place).unwrap_or_default();
            let held = &mut self.version.tensors[place];
            match spec.is_table() {
                _ if only.is_some_and(|only| only != place) => {}
                true => patch_table(held, self.indexes.entry(place).or_default(), spec, patches)?,
                false => patch_tensor(held, spec, patches)?,
            }
        }
        self.version.number = delivery.version;
        self.version.received_len += delivery.len();
        Ok(())
    }
}

fn patch_tensor(
    held: &mut Option<Whole>,
    spec: &TensorSpec,
    patches: &[Patch<'_>],
) -> Result<(), Error> {
    let is_all = patches.iter().map(|it| it.values.bytes().len()).sum::<usize>() == spec.byte_len();
    if let ([only], true) = (patches, is_all) {
        *held = Some(Whole { values: only.values.clone().shaped(spec.shape.clone()), ids: None });
        return Ok(());
    }
    // There is no need to copy what is shared and about to be overwritten.
    held.take_if(|whole| is_all && whole.values.is_shared());
    let whole = match held {
        Some(whole) => whole,
        None => held.insert(Whole {
            values: Tensor::try_zeros(spec.dtype, spec.shape.clone())?,
            ids: None,
        }),
    };
    if is_all {
        let mut copies = Copies::default();
        gather(patches, spec.dtype, whole.values.bytes_mut(), &mut copies)
            .map_err(super::unreadable)?;
        copies.make(Executor::copier());
    } else if !patches.is_empty() {
        whole.values.unshare()?;
        let out = whole.values.bytes_mut();
        for (offset, bytes) in patches.iter().flat_map(Patch::spans) {
            out[offset..][..bytes.len()].copy_from_slice(bytes);
        }
    }
    Ok(())
}

fn patch_table(
    held: &mut Option<Whole>,
    (sorted, others): &mut (usize, HashMap<u64, usize>),
    spec: &TensorSpec,
    patches: &[Patch<'_>],
) -> Result<(), Refusal> {
    let row_len = spec.columns() * spec.dtype.size();
    let empty = || Whole {
        values: Tensor::zeros(spec.dtype, spec.shape.clone()),
        ids: Some(Tensor::zeros(DType::U64, vec![0])),
    };
    let Whole { values, ids: Some(ids) } = held.get_or_insert_with(empty) else { return Ok(()) };
    let rows = patches.iter().flat_map(|Patch { place, values, .. }| {
        let ids = if let Place::Rows(ids) = place { *ids } else { &[] };
        ids.iter().copied().zip(values.bytes().chunks(row_len))
    });
    let mut rows = Vec::from_iter(rows);
    if rows.is_empty() {
        return Ok(());
    }
    let slots = if *sorted == 0 {
        rows.sort_unstable_by_key(|(id, _)| *id);
        *sorted = rows.len();
        Vec::from_iter(0..*sorted)
    } else {
        let known = &cast::<u64>(ids.bytes())[..*sorted];
        let mut append = |id| {
            let next = *sorted + others.len();
            *others.entry(id).or_insert(next)
        };
        Vec::from_iter(
            rows.iter().map(|&(id, _)| known.binary_search(&id).unwrap_or_else(|_| append(id))),
        )
    };
    values.grow(*sorted + others.len())?;
    ids.grow(*sorted + others.len())?;
    let (values, ids) = (values.bytes_mut(), cast_mut(ids.bytes_mut()));
    for (slot, (id, row)) in slots.into_iter().zip(rows) {
        ids[slot] = id;
        values[slot * row_len..][..row_len].copy_from_slice(row);
    }
    Ok(())
}
