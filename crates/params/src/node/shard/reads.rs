//! Answering readers and followers from the published version.

use ndwire_frame::DType;

use super::Shard;
use super::staged::Pieces;
use crate::function::Registered;
use crate::holder::{Changed, Plane};
use crate::node::replies::{Asker, Replies, Shared};
use crate::node::services::{Services, guarded};
use crate::protocol::{Answer, Bookmark, Extent, Standing};
use crate::{Holder, Region, Selection, Tensor};

/// A function that reads more elements runs on a snapshot, beside the node's other work.
const MOST_READ_AT_ONCE: usize = 4 << 20;

pub(in crate::node) struct StagedRead {
    pub asker: Asker,
    pub(super) question: Question,
}

pub(super) enum Question {
    Pull(Option<usize>),
    Call(Registered, Pieces),
    Nothing,
    Everything,
}

impl StagedRead {
    pub fn answer(self, shard: &mut Shard, standing: Standing, services: &mut Services) {
        let Self { asker, question } = self;
        let (mirror, holders) = (shard.take_mirror(asker), shard.published());
        let (function, pieces) = match question {
            Question::Call(function, pieces) => (function, pieces),
            Question::Nothing => {
                return services.replies.send(asker, Answer::Values(standing, Vec::new()));
            }
            Question::Everything => {
                return everything(shard).send(asker, standing, &mut services.replies);
            }
            Question::Pull(only) => {
                let (answer, arrays) = Patches::of(holders, only).into_reply(standing);
                let Some(mirror) = mirror else {
                    return services.replies.send_with(asker, answer, arrays);
                };
                let message = mirror.complete(holders, &services.executor);
                return services.replies.send_lent(asker, answer, &arrays, message);
            }
        };
        let holder = &holders[pieces.headers[0].tensor];
        let is_small = match pieces.parse()[0].selection {
            Selection::Whole => holder.len() <= MOST_READ_AT_ONCE,
            some => some
                .shape(holder.spec())
                .is_ok_and(|it| it.iter().product::<usize>() <= MOST_READ_AT_ONCE),
        };
        if is_small && function.is_read {
            let (holder, region) = holder.find(pieces.parse()[0].selection);
            let answer = Answer::Values(standing, Vec::new());
            return services.replies.send_region(asker, answer, &holder, &region);
        }
        let run = move |holder: &Holder| match guarded(|| function.read(holder, &pieces.parse()[0]))
        {
            Ok(result) => (Answer::Values(standing, Vec::new()), result.map(Shared::from)),
            Err(refusal) => (Answer::Unread(refusal), None),
        };
        if is_small {
            let (answer, result) = run(holder);
            return services.replies.send_with(asker, answer, Vec::from_iter(result));
        }
        let (snapshot, mailbox) = (holder.snapshot(), services.mailbox.clone());
        services.executor.spawn(move || {
            let (answer, result) = run(&snapshot);
            drop(snapshot);
            mailbox.post(move |server| {
                server.services.replies.send_with(asker, answer, Vec::from_iter(result))
            });
        });
    }
}

/// The updater's own values, which go with the rule's state.
fn everything(shard: &Shard) -> Patches {
    let (parameters, mut patches) = (shard.updater.parameters(), Patches::default());
    // Nodes must agree on which tensors have masters. One that took a step in format 1 has none yet.
    let mut holders = parameters.holders().to_vec();
    let stepped = holders.iter_mut().zip(&parameters.steps).filter(|(_, steps)| **steps > 0);
    stepped.filter(|_| parameters.keeps_masters).for_each(|(holder, _)| holder.allocate_masters());
    let values = holders.iter().map(|holder| (holder, Plane::Values));
    let states =
        holders.iter().flat_map(|it| it.list_optimizer_planes().map(move |plane| (it, plane)));
    for (tensor, (holder, plane)) in values.chain(states).enumerate() {
        if !holder.is_empty() {
            patches.add_plane(tensor, holder, plane);
        }
    }
    let bookmark = Bookmark {
        version: shard.version,
        passes: shard.passes_closed,
        learning_rate: parameters.learning_rate(),
        steps: parameters.steps.clone(),
        state_counts: holders.iter().map(Holder::state_count).collect(),
    };
    let has_masters = Vec::from_iter(holders.iter().map(Holder::has_masters));
    patches.arrays.push(Tensor::serialize(&(bookmark, has_masters)).into());
    patches
}

/// What a follower has yet to be sent. It pins nothing.
pub(super) struct Backlog {
    pub asker: Asker,
    changed: Vec<Changed>,
}

impl Backlog {
    pub fn new(asker: Asker, tensors: usize) -> Self {
        Self { asker, changed: vec![Changed::everything(); tensors] }
    }

    pub fn note(&mut self, tensor: usize, changed: &Changed, holder_len: usize) {
        self.changed[tensor].merge(changed, holder_len);
    }

    pub fn send(&mut self, holders: &[Holder], version: u64, replies: &mut Replies) {
        let mut patches = Patches::default();
        for (tensor, (holder, changed)) in holders.iter().zip(&mut self.changed).enumerate() {
            patches.add(tensor, holder, std::mem::replace(changed, Changed::nothing()));
        }
        patches.send(self.asker, Standing { version, next_pass: None }, replies);
    }
}

/// Some values of each of some tensors.
#[derive(Default)]
pub(super) struct Patches {
    extents: Vec<(usize, Extent)>,
    arrays: Vec<Shared>,
}

impl Patches {
    /// All values of all `holders`, or of `only` one.
    pub fn of(holders: &[Holder], only: Option<usize>) -> Self {
        let mut patches = Self::default();
        for tensor in only.map_or(0..holders.len(), |it| it..it + 1) {
            patches.add(tensor, &holders[tensor], Changed::everything());
        }
        patches
    }

    pub fn into_reply(self, standing: Standing) -> (Answer, Vec<Shared>) {
        (Answer::Values(standing, self.extents), self.arrays)
    }

    fn add(&mut self, tensor: usize, holder: &Holder, changed: Changed) {
        if holder.is_empty() || changed.is_nothing() {
            return;
        }
        let is_table = holder.spec().is_table();
        let (list, values) = if changed.is_everything() {
            return self.add_plane(tensor, holder, Plane::Values);
        } else if is_table {
            let ids = changed.into_ids();
            let (holder, region) = holder.find(Selection::Rows(&ids));
            (Tensor::from_slice(&ids), holder.read(&region))
        } else {
            let offsets = changed.into_offsets();
            let spans = Tensor::from_slice(holder.spans(&offsets).as_flattened());
            (spans, holder.read(&Region::of(offsets)))
        };
        self.extents.push((tensor, if is_table { Extent::Rows } else { Extent::Spans }));
        self.arrays.extend([list.into(), values.into()]);
    }

    fn add_plane(&mut self, tensor: usize, holder: &Holder, plane: Plane) {
        let (dtype, is_table) = (holder.spec().dtype, holder.spec().is_table());
        self.extents.push((tensor, if is_table { Extent::Rows } else { Extent::Share }));
        self.arrays.extend(is_table.then(|| Shared::vector(DType::U64, holder.shared_ids())));
        self.arrays.push(Shared::vector(plane.get_dtype(dtype), holder.shared_plane(plane)));
    }

    fn send(self, asker: Asker, standing: Standing, replies: &mut Replies) {
        let (answer, arrays) = self.into_reply(standing);
        replies.send_with(asker, answer, arrays);
    }
}
