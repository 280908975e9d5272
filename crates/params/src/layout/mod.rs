//! Which node holds which elements of a model.

mod placement;
mod selection;

use std::collections::HashMap;

pub(crate) use placement::{Blocking, Placement, Share, mix};
pub use selection::Selection;
use serde::{Deserialize, Serialize};

use crate::error::listed;
use crate::{ModelSpec, Partitioning, Refusal, RefusalKind, TensorSpec, strip_compile_prefix};

/// Cutting a smaller tensor would cost more in messages than it saves in bytes.
const LONGEST_KEPT_WHOLE: usize = 64 << 10;
/// With this many rows for each node, bands of rows are even to within an eighth.
const EVEN_ROWS: usize = 8;
const MAX_PARTITIONS: usize = 1 << 22;

/// Names one life of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct NodeId(pub u64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Member {
    pub id: NodeId,
    /// As the model's creator wrote it. It serves messages only.
    pub address: String,
}

/// What a model's nodes remember about its partitions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Layout {
    /// The first one decides.
    pub members: Vec<Member>,
    /// How many of them, from the first on, hold partitions. The rest only know the name.
    pub spread: usize,
    /// One for each tensor; `None` for a table.
    pub blockings: Vec<Option<Blocking>>,
}

impl Layout {
    /// Spreads a checked model evenly over `members`.
    pub fn plan(spec: &ModelSpec, members: Vec<Member>) -> Self {
        let is_whole = |it: &TensorSpec| {
            it.partitioning == Partitioning::Even && it.byte_len() <= LONGEST_KEPT_WHOLE
        };
        let is_small = spec.tensors.iter().all(is_whole)
            && spec.tensors.iter().map(TensorSpec::byte_len).sum::<usize>() <= LONGEST_KEPT_WHOLE;
        let nodes = if is_small { 1 } else { members.len() };
        let mut loads = vec![0usize; nodes];
        let blockings = spec.tensors.iter().map(|tensor| {
            let (rows, columns) = (tensor.rows().max(1), tensor.columns().max(1));
            let by_rows =
                rows >= nodes * EVEN_ROWS || rows >= columns || rows.is_multiple_of(nodes);
            let (block_rows, block_columns) = match tensor.partitioning {
                Partitioning::Hashed => return None,
                Partitioning::Blocks { rows: height, columns: width } => {
                    (height.min(rows), width.min(columns))
                }
                Partitioning::Even if is_whole(tensor) => (rows, columns),
                Partitioning::Even if by_rows => (rows.div_ceil(nodes), columns),
                Partitioning::Even => (rows, columns.div_ceil(nodes)),
            };
            let first_node = (0..nodes).min_by_key(|&node| loads[node]).unwrap_or(0);
            let blocking = Blocking { rows: block_rows, columns: block_columns, first_node };
            // The blocks that do not go round to every node.
            for turn in 0..blocking.count(tensor) % nodes {
                let load = &mut loads[(first_node + turn) % nodes];
                *load = load.saturating_add(block_rows * block_columns * tensor.dtype.size());
            }
            Some(blocking)
        });
        Self { blockings: blockings.collect(), members, spread: nodes }
    }

    fn check(&self, tensors: &[TensorSpec]) -> Result<(), Refusal> {
        let fits = |(tensor, blocking): (&TensorSpec, &Option<Blocking>)| match blocking {
            Some(it) => !tensor.is_table() && it.fits(tensor) && it.first_node < self.spread,
            None => tensor.is_table(),
        };
        if !(1..=self.members.len()).contains(&self.spread)
            || tensors.len() != self.blockings.len()
            || !tensors.iter().zip(&self.blockings).all(fits)
        {
            return Err(RefusalKind::Invalid.because("its layout does not fit its tensors"));
        }
        let counts =
            tensors.iter().zip(&self.blockings).filter_map(|(t, it)| Some((*it)?.count(t)));
        match counts.fold(0, usize::saturating_add) {
            0..=MAX_PARTITIONS => Ok(()),
            count => Err(RefusalKind::Limit.because(format!(
                "its blocks make {count} partitions, and the limit is {MAX_PARTITIONS}"
            ))),
        }
    }
}

/// A model's checked spec and layout, and what follows from them.
#[derive(Debug)]
pub(crate) struct Plan {
    pub spec: ModelSpec,
    pub layout: Layout,
    pub placements: Vec<Placement>,
    places: HashMap<String, usize, foldhash::fast::RandomState>,
}

impl Plan {
    pub fn new(spec: ModelSpec, layout: Layout) -> Result<Self, Refusal> {
        spec.check()?;
        layout.check(&spec.tensors)?;
        let placements = spec.tensors.iter().zip(&layout.blockings);
        let placements =
            placements.map(|(it, &cut)| Placement::new(it, cut, layout.spread)).collect();
        let tensors = spec.tensors.iter().enumerate();
        let names = tensors.flat_map(|(index, it)| it.names().map(move |name| (name, index)));
        // An exact name comes later, and so replaces a stripped one.
        let stripped =
            names.clone().map(|(name, index)| (strip_compile_prefix(name).into(), index));
        let places = stripped.chain(names.map(|(name, index)| (name.to_owned(), index))).collect();
        Ok(Self { spec, layout, placements, places })
    }

    /// The plan of a model that lies whole on `member`.
    pub fn on_one_node(spec: ModelSpec, member: Member) -> Result<Self, Refusal> {
        spec.check()?;
        let layout = Layout::plan(&spec, vec![member]);
        Self::new(spec, layout)
    }

    /// The place of the tensor called `name`. Where a model has one tensor and either side leaves
    /// the name out, any name will do.
    pub fn place_of(&self, name: &str) -> Result<usize, Refusal> {
        match &self.spec.tensors[..] {
            [only] if name.is_empty() || only.name.is_empty() => Ok(0),
            all => self.find_index(name).ok_or_else(|| {
                let names = listed(all.iter().map(|it| format!("{:?}", it.name)));
                let asked =
                    if name.is_empty() { "none of them".into() } else { format!("{name:?}") };
                let cause =
                    format!("the model has the tensors [{names}], but the call names {asked}");
                RefusalKind::Mismatch.because(cause)
            }),
        }
    }

    fn find_index(&self, name: &str) -> Option<usize> {
        self.places.get(name).or_else(|| self.places.get(&*strip_compile_prefix(name))).copied()
    }
}
