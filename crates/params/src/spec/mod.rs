//! What a model is made of.

mod init;
mod names;
mod optimizers;
mod training;

use std::collections::{HashMap, HashSet};
use std::fmt;

pub use init::Init;
pub use names::strip_compile_prefix;
use ndwire_frame::{Address, DType, MAX_ARRAYS, MAX_NAME_LEN, Part};
pub use optimizers::{Adadelta, Adagrad, Adam, AdamW, Ftrl, RmsProp, Sgd};
use serde::{Deserialize, Serialize};
pub use training::{Custom, RuleSpec, Training, UpdaterSpec};

use crate::layout::mix;
use crate::{Refusal, RefusalKind};

/// A request has up to two arrays for each tensor.
pub(crate) const MAX_TENSORS: usize = MAX_ARRAYS / 2;

/// It seeds initial values and picks a model's first node, so it must never change.
pub(crate) fn hash_of_name(name: &str) -> u64 {
    name.bytes().fold(0, |hash, byte| mix(hash ^ u64::from(byte)))
}

/// Names a worker. Any numbers will do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct WorkerId(pub u64);

impl fmt::Display for WorkerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One tensor of a model. Its rows are its first axis, and its columns all the others, flattened.
///
/// ```
/// use ndwire_params::frame::DType;
/// use ndwire_params::{Init, TensorSpec};
///
/// let kernel = TensorSpec::new("kernel", DType::F32, &[64, 3, 7, 7]).with_init(Init::KaimingNormal { seed: 1 });
/// assert_eq!((kernel.rows(), kernel.columns()), (64, 147));
/// assert!(TensorSpec::table("items", DType::BF16, &[16]).is_table());
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TensorSpec {
    /// Unique within the model. A model's only tensor may have an empty name.
    pub name: String,
    /// The element type.
    #[serde(with = "dtype_name")]
    pub dtype: DType,
    /// The length of each axis. The first one of a table is 0.
    pub shape: Vec<usize>,
    /// How it is spread over the nodes.
    pub partitioning: Partitioning,
    /// The values that it starts with, unless others are given.
    pub init: Init,
    /// Its other names, as tied weights have. It is stored once, and any name reaches it.
    #[serde(default)]
    pub aliases: Vec<String>,
}

/// How a tensor is spread over the nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Partitioning {
    /// One rectangle for each node. A tensor of up to 64 KiB stays whole.
    #[default]
    Even,
    /// Rectangles of this size, dealt to the nodes in turn.
    Blocks {
        /// Their height.
        rows: usize,
        /// Their width.
        columns: usize,
    },
    /// A table: any 64-bit id names a row, which is made on first use and placed by its hash.
    Hashed,
}

impl TensorSpec {
    /// A tensor of zeros, spread evenly.
    pub fn new(name: &str, dtype: DType, shape: &[usize]) -> Self {
        let (partitioning, init, aliases) = Default::default();
        Self { name: name.to_owned(), dtype, shape: shape.to_vec(), partitioning, init, aliases }
    }

    /// A table whose rows have `row_shape`.
    pub fn table(name: &str, dtype: DType, row_shape: &[usize]) -> Self {
        let shape = [&[0], row_shape].concat();
        Self { partitioning: Partitioning::Hashed, ..Self::new(name, dtype, &shape) }
    }

    /// The same, with other initial values.
    #[must_use]
    pub fn with_init(self, init: Init) -> Self {
        Self { init, ..self }
    }

    /// The same, cut into rectangles of this size.
    #[must_use]
    pub fn with_blocks(self, rows: usize, columns: usize) -> Self {
        Self { partitioning: Partitioning::Blocks { rows, columns }, ..self }
    }

    /// The same, with one more name.
    #[must_use]
    pub fn with_alias(mut self, alias: &str) -> Self {
        self.aliases.push(alias.to_owned());
        self
    }

    /// Its name, and then its aliases.
    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        std::iter::once(&self.name).chain(&self.aliases).map(String::as_str)
    }

    /// Whether its rows are keyed by id.
    pub fn is_table(&self) -> bool {
        self.partitioning == Partitioning::Hashed
    }

    /// The length of its first axis. A scalar has one row.
    pub fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// The number of elements in a row.
    pub fn columns(&self) -> usize {
        self.row_shape().iter().product()
    }

    /// All axes but the first.
    pub fn row_shape(&self) -> &[usize] {
        self.shape.get(1..).unwrap_or_default()
    }

    pub(crate) fn byte_len(&self) -> usize {
        self.rows() * self.columns() * self.dtype.size()
    }

    /// Refuses a tensor that cannot exist. The sizes of any other can be multiplied.
    pub(crate) fn check(&self) -> Result<(), Refusal> {
        let invalid = |cause: &str| Err(RefusalKind::Invalid.because(format!("{self}: {cause}")));
        if !self.aliases.is_empty() && self.names().any(str::is_empty) {
            return invalid("a tensor with aliases cannot have an empty name");
        }
        if self.names().any(|name| name.len() > MAX_NAME_LEN) {
            let cause = format!("a tensor's name is over {MAX_NAME_LEN} bytes");
            return Err(RefusalKind::Invalid.because(cause));
        }
        self.dtype.byte_len(&self.shape).map_err(|error| RefusalKind::Invalid.because(error))?;
        match self.partitioning {
            Partitioning::Blocks { rows: 0, .. } | Partitioning::Blocks { columns: 0, .. } => {
                invalid("a block must have rows and columns")
            }
            Partitioning::Hashed if self.rows() != 0 || self.columns() == 0 => {
                invalid("a table must start with no rows, and a row must have elements")
            }
            _ => self.init.check(self.dtype).or_else(|cause| invalid(&cause)),
        }
    }

    fn is_like(&self, other: &Self) -> bool {
        (self.dtype, &self.shape, self.is_table()) == (other.dtype, &other.shape, other.is_table())
    }
}

impl From<&Part<'_>> for TensorSpec {
    /// Rows with ids make a table.
    fn from(Part { name, source, address }: &Part<'_>) -> Self {
        match (address, source.shape()) {
            (Address::Rows(_), [_, row_shape @ ..]) => Self::table(name, source.dtype(), row_shape),
            (_, shape) => Self::new(name, source.dtype(), shape),
        }
    }
}

impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.name.is_empty() {
            write!(f, "{:?} ", self.name)?;
        }
        match self.is_table() {
            true => write!(f, "table of {} {:?}", self.dtype, self.row_shape()),
            false => write!(f, "{} {:?}", self.dtype, self.shape),
        }
    }
}

/// Everything about a model but its values.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelSpec {
    /// The tensors, in the order in which versions carry them.
    pub tensors: Vec<TensorSpec>,
    /// The updater and the rule.
    pub training: Training,
}

impl ModelSpec {
    /// Refuses a model that cannot exist.
    pub(crate) fn check(&self) -> Result<(), Refusal> {
        let (count, mut names) = (self.list_names().count(), HashSet::new());
        let invalid = |cause: String| Err(RefusalKind::Invalid.because(cause));
        if !(1..=MAX_TENSORS).contains(&count) {
            return invalid(format!("it has {count} tensors, and must have 1 to {MAX_TENSORS}"));
        }
        self.tensors.iter().try_for_each(TensorSpec::check)?;
        match self.list_names().find(|(name, _)| !names.insert(*name)) {
            Some((name, _)) => invalid(format!("two tensors are named {name:?}")),
            None => self.training.rule.check(),
        }
    }

    /// The first way in which `asked` differs from this, if any. The order of tensors, their
    /// initial values and their blocks are none, and this may store apart what `asked` ties.
    /// `asked` may have the first learning rate, or the `learning_rate` in force.
    pub(crate) fn difference(&self, asked: &Self, learning_rate: Option<f64>) -> Option<String> {
        if ![&self.training, &self.training.with_learning_rate(learning_rate)]
            .contains(&&asked.training)
        {
            return Some(format!("it has {}, not {}", self.training, asked.training));
        }
        let [ours, theirs] = [self, asked].map(|spec| {
            let names =
                spec.list_names().map(|(name, tensor)| (strip_compile_prefix(name), tensor));
            let mut names = Vec::from_iter(names);
            names.sort_by(|a, b| a.0.cmp(&b.0));
            names
        });
        if ours.len() != theirs.len() {
            return Some(format!("it has {} tensors, not {}", ours.len(), theirs.len()));
        }
        let mut counterparts = HashMap::new();
        ours.into_iter().zip(theirs).find_map(|((our_name, ours), (their_name, theirs))| {
            if our_name != their_name || !ours.is_like(theirs) {
                return Some(format!("it has {ours}, not {theirs}"));
            }
            let first = *counterparts.entry(&ours.name).or_insert(&theirs.name);
            (*first != theirs.name)
                .then(|| format!("its tensors {first:?} and {:?} are tied", theirs.name))
        })
    }

    /// Every name and alias, with its tensor.
    pub(crate) fn list_names(&self) -> impl Iterator<Item = (&str, &TensorSpec)> {
        self.tensors.iter().flat_map(|tensor| tensor.names().map(move |name| (name, tensor)))
    }
}

mod dtype_name {
    use ndwire_frame::DType;
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(dtype: &DType, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(dtype.name())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<DType, D::Error> {
        String::deserialize(input)?.parse().map_err(de::Error::custom)
    }
}
