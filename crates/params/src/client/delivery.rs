//! The replies of all of a model's nodes for one version.

use std::ops::Range;
use std::sync::Arc;

use ndwire_frame::{Array, DType, Frame};
use ndwire_transport::Bytes;

use super::link::Received;
use crate::compact;
use crate::executor::Copies;
use crate::layout::Plan;
use crate::protocol::{Answer, Bookmark, Extent};
use crate::{Selection, Tensor, TensorSpec, Values};

const MISFIT: &str = "its values do not fit the model";

pub(crate) struct Delivery {
    pub plan: Arc<Plan>,
    pub version: u64,
    /// Those of the nodes, in their order.
    replies: Vec<(Vec<(usize, Extent)>, Bytes)>,
}

/// New values for some elements of one tensor, which they are known to fit.
pub(crate) struct Patch<'a> {
    pub tensor: usize,
    pub place: Place<'a>,
    pub values: Tensor,
}

pub(crate) enum Place<'a> {
    /// Numbers of elements in the whole tensor.
    Spans(Vec<Range<usize>>),
    /// Ids of a table's rows.
    Rows(&'a [u64]),
}

impl Patch<'_> {
    /// The offset in bytes, and the bytes, of each span.
    pub fn spans(&self) -> impl Iterator<Item = (usize, &[u8])> + Send {
        let spans = if let Place::Spans(spans) = &self.place { &spans[..] } else { &[] };
        let (mut rest, size) = (self.values.bytes(), self.values.dtype().size());
        spans.iter().map(move |span| {
            (span.start * size, rest.split_off(..span.len() * size).unwrap_or_default())
        })
    }
}

/// Has `copies` fill `whole`, which is of `target_dtype`, with the `patches` of a tensor. They must
/// have each element once.
pub(super) fn gather<'a>(
    patches: &'a [Patch<'_>],
    target_dtype: DType,
    mut whole: &'a mut [u8],
    copies: &mut Copies<'a>,
) -> Result<(), &'static str> {
    let dtype = patches.first().map_or(target_dtype, |patch| patch.values.dtype());
    let (mut gathered_len, mut spans) = (0, Vec::from_iter(patches.iter().flat_map(Patch::spans)));
    spans.sort_by_key(|(offset, _)| *offset);
    for (offset, bytes) in spans {
        if offset != gathered_len {
            return Err(MISFIT);
        }
        gathered_len += bytes.len();
        copies.add_converted(Values { dtype, bytes }, target_dtype, &mut whole);
    }
    if whole.is_empty() { Ok(()) } else { Err(MISFIT) }
}

impl Delivery {
    /// `None` unless they all are values of one version.
    pub(super) fn new(plan: Arc<Plan>, received: Vec<Received>) -> Option<Self> {
        let mut common = None;
        let replies = received.into_iter().map(|Received { answer, message, .. }| match answer {
            Answer::Values(standing, extents)
                if *common.get_or_insert(standing.version) == standing.version =>
            {
                Some((extents, Bytes::from_owner(message)))
            }
            _ => None,
        });
        Some(Self { replies: replies.collect::<Option<_>>()?, version: common?, plan })
    }

    /// The bytes that have travelled.
    pub fn len(&self) -> usize {
        self.replies.iter().map(|(_, message)| message.len()).sum()
    }

    /// Each node's result of a function.
    pub fn results(&self) -> impl Iterator<Item = Option<Tensor>> {
        let result =
            |message| Some(Tensor::within(message, &Frame::decode(message).ok()?.arrays().next()?));
        self.replies.iter().map(move |(_, message): &(_, Bytes)| result(message))
    }

    /// The last array of the first node's reply to a read of everything. It also tells for each
    /// tensor whether its master values follow its state.
    pub fn bookmark(&self) -> Option<(Bookmark, Vec<bool>)> {
        compact::read(Frame::decode(&self.replies.first()?.1).ok()?.arrays().last()?.bytes()).ok()
    }

    /// In the order of their tensors.
    pub fn patches(&self) -> Result<Vec<Patch<'_>>, &'static str> {
        let mut patches = Vec::new();
        for (node, (extents, message)) in self.replies.iter().enumerate() {
            let mut arrays = Frame::decode(message).map_err(|_| "it is no frame")?.arrays();
            for &(tensor, extent) in extents {
                let patch = self.patch(node, tensor, extent, &mut arrays, message);
                patches.push(patch.ok_or(MISFIT)?);
            }
        }
        patches.sort_by_key(|patch| patch.tensor);
        Ok(patches)
    }

    fn patch<'a>(
        &self,
        node: usize,
        tensor: usize,
        extent: Extent,
        arrays: &mut impl Iterator<Item = Array<'a>>,
        message: &Bytes,
    ) -> Option<Patch<'a>> {
        let spec = self
            .plan
            .spec
            .tensors
            .get(tensor)
            .filter(|it| it.is_table() == (extent == Extent::Rows))?;
        let mut list = || Values::from(&arrays.next()?).as_slice::<u64>();
        let place = match extent {
            Extent::Rows => Place::Rows(list()?),
            Extent::Share => Place::Spans(self.share(spec, tensor, node)),
            Extent::Spans => {
                let span = |&[start, len]: &[u64; 2]| {
                    let end = start.checked_add(len)? as usize;
                    (end <= spec.rows() * spec.columns()).then_some(start as usize..end)
                };
                Place::Spans(list()?.as_chunks().0.iter().map(span).collect::<Option<_>>()?)
            }
        };
        let count = match &place {
            Place::Rows(ids) => ids.len().checked_mul(spec.columns())?,
            Place::Spans(spans) => {
                spans.iter().try_fold(0usize, |sum, it| sum.checked_add(it.len()))?
            }
        };
        let values =
            arrays.next().filter(|it| it.dtype() == spec.dtype && it.shape() == [count])?;
        Some(Patch { tensor, place, values: Tensor::within(message, &values) })
    }

    fn share(&self, spec: &TensorSpec, tensor: usize, node: usize) -> Vec<Range<usize>> {
        let (mut spans, mut done) = (Vec::new(), 0);
        Selection::Whole.visit(spec, |row, column, len| {
            self.plan.placements[tensor].cut(row, column, len, |holder, _, len| {
                spans.extend((holder == node).then_some(done..done + len));
                done += len;
            });
        });
        spans
    }
}
