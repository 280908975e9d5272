//! The values of tensors.

mod blocks;
mod changed;
mod masters;
mod memory;
mod mirror;
mod planes;
mod region;
mod stretch;
mod table;

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use changed::Changed;
pub(crate) use memory::{HUGE_PAGE_LEN, Memory};
pub(crate) use mirror::{Mirror, Reflect, Reflection};
pub(crate) use planes::Plane;
pub use region::Region;
pub use stretch::Stretch;
pub(crate) use table::MAX_TABLE_ROWS;

use self::blocks::Blocks;
use self::mirror::Stamp;
use self::table::{BATCH_LEN, Table};
use crate::layout::{Member, NodeId, Placement, Plan, Share};
use crate::number::sum_dtype;
use crate::{Executor, Init, ModelSpec, Refusal, Selection, Tensor, TensorSpec};

/// The most arrays of state that a rule may keep for a tensor.
pub const MAX_STATE: usize = 3;
/// What a table's row takes beside its values and state, at most.
const TABLE_ROW_OVERHEAD: usize = 23;
/// Reaching an element far from the last one costs about as much as this many adjacent ones.
const RUN_COST: usize = 64;

/// Owns a tensor's values, or on a node those of its partitions, and the rule's state for them.
///
/// A clone is cheap and never changes: clones share each block until one of them writes to it.
///
/// ```
/// use ndwire_params::frame::DType;
/// use ndwire_params::{Holder, Selection, TensorSpec, Values};
///
/// let mut holder = Holder::new(TensorSpec::new("w", DType::I32, &[3, 2]))?;
/// let rows = holder.region(Selection::Rows(&[2, 0]))?;
/// holder.set(&rows, Values::of(&[1, 2, 3, 4]));
/// assert_eq!(holder.get(Selection::Columns(&[1]))?.as_slice::<i32>()?, [4, 0, 2]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Holder {
    site: Arc<Site>,
    values: Blocks,
    masters: Option<Blocks>,
    state: Vec<Blocks>,
    table: Option<Arc<Table>>,
    executor: Executor,
    changed: Changed,
    stamp: Stamp,
}

/// The id of each stretch of a selection in a table, and its slot if the row exists.
struct Lookup {
    ids: Vec<u64>,
    slots: Vec<Option<u32>>,
}

/// Which elements of which tensor a holder has.
#[derive(Debug)]
struct Site {
    plan: Arc<Plan>,
    tensor: usize,
    node: usize,
    share: Share,
    columns: usize,
}

impl Holder {
    /// All of a tensor, with its initial values.
    pub fn new(spec: TensorSpec) -> Result<Self, Refusal> {
        let spec = ModelSpec { tensors: vec![spec], training: Default::default() };
        let plan = Plan::on_one_node(spec, Member { id: NodeId(0), address: String::new() })?;
        let mut holder = Self::zeros(&Arc::new(plan), 0, 0, &Executor::off());
        holder.initialise(0);
        Ok(holder)
    }

    /// The partitions that `node` has of a tensor, which take memory only as they are written.
    pub(crate) fn zeros(plan: &Arc<Plan>, tensor: usize, node: usize, executor: &Executor) -> Self {
        let (spec, share) = (&plan.spec.tensors[tensor], plan.placements[tensor].share(node));
        Self {
            values: Blocks::zeros(spec.dtype.size(), share.len),
            masters: None,
            state: Vec::new(),
            table: spec.is_table().then(|| Arc::new(Table::new())),
            executor: executor.clone(),
            changed: Changed::everything(),
            stamp: Stamp::new(),
            site: Arc::new(Site {
                plan: plan.clone(),
                tensor,
                node,
                share,
                columns: spec.columns(),
            }),
        }
    }

    /// The whole tensor's name, type and shape.
    pub fn spec(&self) -> &TensorSpec {
        &self.site.plan.spec.tensors[self.site.tensor]
    }

    /// The number of elements here.
    pub fn len(&self) -> usize {
        self.values.len()
    }

    /// Whether no element is here.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The places of the elements of `selection` that are here. A table makes the rows it lacks.
    pub fn region(&mut self, selection: Selection<'_>) -> Result<Region, Refusal> {
        selection.shape(self.spec())?;
        Ok(self.make(selection))
    }

    /// A copy of the elements of `selection` that are here, in its shape if that is all of them.
    /// A row that a table lacks has its initial values.
    pub fn get(&self, selection: Selection<'_>) -> Result<Tensor, Refusal> {
        let mut shape = selection.shape(self.spec())?;
        if let (Some(table), Selection::Whole) = (&self.table, selection) {
            shape[0] = table.len();
        }
        let (holder, region) = self.find(selection);
        let values = holder.read(&region);
        Ok(if shape.iter().product::<usize>() == region.len() {
            values.shaped(shape)
        } else {
            values
        })
    }

    /// The ids of the rows here, in their order, if it is a table.
    pub fn ids(&self) -> Option<Vec<u64>> {
        self.table.as_ref().map(|table| (0..table.len()).map(|slot| table.id(slot)).collect())
    }

    /// Like [`region`](Self::region), for a selection that is known to fit.
    pub(crate) fn make(&mut self, selection: Selection<'_>) -> Region {
        self.try_find(selection).unwrap_or_else(|lookup| self.make_rows(selection, lookup))
    }

    /// The region of a selection that fits. If a table lacks a row of it, the region is of
    /// another table, which has just the selected rows.
    pub(crate) fn find(&self, selection: Selection<'_>) -> (Cow<'_, Self>, Region) {
        let Lookup { ids, slots } = match self.try_find(selection) {
            Ok(region) => return (Cow::Borrowed(self), region),
            Err(lookup) => lookup,
        };
        let Site { plan, tensor, node, columns, .. } = &*self.site;
        let known = ids
            .into_iter()
            .zip(slots)
            .filter_map(|(id, slot)| Some((id, slot? as usize * columns)));
        let (known, offsets): (Vec<_>, Vec<_>) = known.unzip();
        let mut excerpt = Self::zeros(plan, *tensor, *node, &self.executor);
        let (region, places) = (excerpt.make(selection), excerpt.make(Selection::Rows(&known)));
        excerpt.set(
            &places,
            self.read(&Region::of(offsets.into_iter().map(|it| it..it + columns))).values(),
        );
        (Cow::Owned(excerpt), region)
    }

    /// Calls `piece` with the row, the offset and the length of each stretch of `selection` that
    /// is here. In a table the offset is the column.
    #[inline]
    pub(crate) fn visit(&self, selection: Selection<'_>, mut piece: impl FnMut(u64, usize, usize)) {
        let (placement, here) = (self.placement(), self.site.node);
        selection.visit(self.spec(), |row, column, len| {
            placement.cut(row, column, len, |node, offset, len| {
                if node == here {
                    piece(row, offset, len);
                }
            });
        });
    }

    /// How many elements of a selection that fits are here.
    pub(crate) fn count(&self, selection: Selection<'_>, shape: &[usize]) -> usize {
        let mut count = 0;
        match selection {
            Selection::Whole => count = self.len(),
            _ if self.placement().nodes() == 1 => count = shape.iter().product(),
            _ => self.visit(selection, |_, _, len| count += len),
        }
        count
    }

    /// The most rows that a selection would make here.
    pub(crate) fn count_missing_rows(&self, selection: Selection<'_>) -> usize {
        self.try_find(selection)
            .err()
            .map_or(0, |it| it.slots.iter().filter(|slot| slot.is_none()).count())
    }

    /// The number of rows, if it is a table.
    pub(crate) fn table_rows(&self) -> Option<usize> {
        self.table.as_ref().map(|table| table.len())
    }

    pub(crate) fn partitions(&self) -> usize {
        self.site.share.partitions
    }

    /// The memory that it takes when every element has been written.
    pub(crate) fn footprint(&self) -> usize {
        self.len() * self.element_footprint() + self.table_rows().unwrap_or(0) * TABLE_ROW_OVERHEAD
    }

    pub(crate) fn table_row_footprint(&self) -> usize {
        self.site
            .columns
            .saturating_mul(self.element_footprint())
            .saturating_add(TABLE_ROW_OVERHEAD)
    }

    pub(crate) fn use_executor(&mut self, executor: &Executor) {
        self.executor = executor.clone();
    }

    /// Gives it `count` arrays of zeros as the rule's state.
    pub(crate) fn keep_state(&mut self, count: usize) {
        self.state = vec![Blocks::zeros(sum_dtype(self.spec().dtype).size(), self.len()); count];
    }

    /// A clone that pins the values alone.
    pub(crate) fn snapshot(&self) -> Self {
        Self {
            site: self.site.clone(),
            values: self.values.clone(),
            masters: None,
            state: Vec::new(),
            table: self.table.clone(),
            executor: self.executor.clone(),
            changed: Changed::everything(),
            stamp: self.stamp,
        }
    }

    /// What has changed since this was last set.
    pub(crate) fn changed(&mut self) -> &mut Changed {
        &mut self.changed
    }

    /// The same elements, as the number of the first in the whole tensor and the length of each stretch.
    pub(crate) fn spans(&self, offsets: &[Range<usize>]) -> Vec<[u64; 2]> {
        let (locator, mut spans) = (self.locator(), Vec::<[u64; 2]>::new());
        for offsets in offsets {
            locator.for_each_row(offsets.clone(), |row, column, piece| {
                let start = row * self.site.columns as u64 + column as u64;
                match spans.last_mut() {
                    Some([first, len]) if *first + *len == start => *len += piece.len() as u64,
                    _ => spans.push([start, piece.len() as u64]),
                }
            });
        }
        spans
    }

    fn locator(&self) -> Locator {
        Locator { site: self.site.clone(), table: self.table.clone() }
    }

    /// Writes the initial values from `offset` on, where there are zeros.
    pub(crate) fn initialise(&mut self, offset: usize) {
        if self.spec().init != Init::Zeros {
            let write = self.spec().init.writer(self.spec());
            let region = Region::of(Some(offset..self.len()));
            self.modify_rows(&region, |row, column, stretch| write(row, column, stretch.bytes));
        }
    }

    pub(crate) fn placement(&self) -> &Placement {
        &self.site.plan.placements[self.site.tensor]
    }

    fn element_footprint(&self) -> usize {
        self.state.iter().chain(&self.masters).chain([&self.values]).map(Blocks::element_size).sum()
    }

    fn try_find(&self, selection: Selection<'_>) -> Result<Region, Lookup> {
        let (mut region, columns) = (Region::for_selection(selection), self.site.columns);
        match (&self.table, selection) {
            (_, Selection::Whole) => region.push(0, self.len()),
            (None, Selection::Rows(rows)) if self.len() == self.spec().rows() * columns => {
                region.push_each(rows.iter().map(|&row| row as usize * columns), columns);
            }
            (None, _) => self.visit(selection, |_, offset, len| region.push(offset, len)),
            (Some(table), _) => {
                let lookup = self.look_up(table, selection);
                if lookup.slots.contains(&None) {
                    return Err(lookup);
                }
                let mut slots = lookup.slots.into_iter().flatten();
                self.visit(selection, |_, column, len| {
                    region.push(slots.next().unwrap_or(0) as usize * columns + column, len)
                });
            }
        }
        Ok(region)
    }

    fn look_up(&self, table: &Table, selection: Selection<'_>) -> Lookup {
        let mut ids = Vec::new();
        self.visit(selection, |id, _, _| ids.push(id));
        let mut slots = vec![None; ids.len()];
        let batches = ids.chunks(BATCH_LEN).zip(slots.chunks_mut(BATCH_LEN));
        self.executor
            .map(ids.len() * RUN_COST, batches.collect(), |(ids, slots)| table.slots(ids, slots));
        Lookup { ids, slots }
    }

    fn make_rows(&mut self, selection: Selection<'_>, lookup: Lookup) -> Region {
        let (mut region, columns, old_len) =
            (Region::for_selection(selection), self.site.columns, self.len());
        let mut shared = self.table.take().expect("only a table lacks rows");
        let (table, mut slots) = (Arc::make_mut(&mut shared), lookup.slots.into_iter());
        self.visit(selection, |id, column, len| {
            // A new id may be listed twice.
            let known = slots.next().flatten().map(|slot| slot as usize).or_else(|| table.slot(id));
            region.push(known.unwrap_or_else(|| table.insert(id)) * columns + column, len);
        });
        let len = table.len() * columns;
        self.table = Some(shared);
        self.grow_planes(len);
        self.note_change(&Region::of(Some(old_len..len)));
        self.initialise(old_len);
        region
    }

    fn note_change(&mut self, region: &Region) {
        self.stamp = Stamp::new();
        let (size, whole_len, columns) =
            ((region.runs.len(), region.len()), self.len(), self.site.columns);
        let runs = region.runs.iter();
        match &self.table {
            Some(table) => {
                let slots =
                    runs.flat_map(|run| run.offset / columns..run.offsets().end.div_ceil(columns));
                self.changed.add(slots.map(|slot| (table.id(slot), 0)), size, whole_len);
            }
            None => self.changed.add(runs.map(|run| (run.offset as u64, run.len)), size, whole_len),
        }
    }
}

/// Tells the row and column of a holder's elements.
struct Locator {
    site: Arc<Site>,
    table: Option<Arc<Table>>,
}

impl Locator {
    /// Cuts `offsets` where rows end, and calls `piece` with the row and column of each piece.
    #[inline]
    pub fn for_each_row(
        &self,
        offsets: Range<usize>,
        mut piece: impl FnMut(u64, usize, Range<usize>),
    ) {
        let (mut offset, columns) = (offsets.start, self.site.columns);
        while offset < offsets.end {
            let (row, column, len) = match &self.table {
                Some(table) => {
                    (table.id(offset / columns), offset % columns, columns - offset % columns)
                }
                None => self.site.share.locate(offset),
            };
            let end = offsets.end.min(offset + len);
            piece(row, column, offset..end);
            offset = end;
        }
    }
}
