//! A model as the arrays of a checkpoint, and back.

use std::io;
use std::iter::once;

use ndwire_frame::DType;
use serde::{Deserialize, Serialize};

use super::checkpoint::Checkpoint;
use super::folder::Manifest;
use crate::compact;
use crate::holder::Plane;
use crate::layout::Plan;
use crate::node::leader::Decisions;
use crate::node::model::Model;
use crate::node::replies::Shared;
use crate::node::services::{Services, guarded};
use crate::node::shard::{Pieces, Shard, StagedEdit};
use crate::piece::Header;
use crate::protocol::{Description, Edit, Ticket};
use crate::tensor::{cast, share};
use crate::updater::Tally;
use crate::{Holder, Refusal, RefusalKind, Tensor, Values, WorkerId};

const LEDGER: &str = "ledger";
/// Lists the tensor index and the worker of each buffer of the open pass. Format 1 lacks it.
const BUFFERS: &str = "buffers";
/// Starts the names of the published values, where the updater's own may be ahead of them.
const PUBLISHED: &str = "published-";

/// Everything but values. This and all types in it are stored.
#[derive(Serialize, Deserialize)]
struct Ledger {
    /// As JSON, so that a spec can gain fields.
    description: String,
    is_confirmed: bool,
    version: u64,
    passes_closed: u64,
    steps_taken: u64,
    fact_count: u64,
    tally: Tally,
    /// As JSON.
    updater: String,
    staged: Vec<Waiting>,
    decisions: Option<Decisions>,
}

/// A staged edit, and whether it is kept for a later pass.
type Waiting = (Ticket, Option<WorkerId>, Edit, Vec<Header>, bool);

/// Copies only the sum of the open pass. The other arrays pin the holders' blocks.
pub(super) fn save(model: &Model) -> Result<Vec<(String, Shared)>, Refusal> {
    let (shard, mut arrays) = (&model.shard, Vec::new());
    let unsaved = || {
        RefusalKind::Invalid
            .because("a node that stores models needs an updater that implements save")
    };
    let updater = guarded(|| shard.updater.save())?.ok_or_else(unsaved)?.to_string();
    let (tally, sums) = shard.updater.parameters().save();
    for (holder, sum) in shard.updater.holders().iter().zip(sums) {
        save_holder("", holder, &mut arrays);
        arrays.extend(sum.map(|sum| (format!("sum/{}", holder.spec().name), as_stored(sum))));
    }
    for holder in shard.snapshot.iter().flatten() {
        save_holder(PUBLISHED, holder, &mut arrays);
    }
    let mut buffers = Vec::new();
    for (tensor_index, worker, values) in shard.buffers.iter() {
        let name = &shard.plan.spec.tensors[tensor_index].name;
        arrays.push((format!("buffer/{name}"), as_stored(values.clone())));
        buffers.push((tensor_index, worker));
    }
    arrays.push((BUFFERS.to_owned(), Tensor::serialize(&buffers).into()));
    let mut staged = Vec::new();
    for (ticket, StagedEdit { edit, worker, pieces, .. }, is_kept) in shard.staged.iter() {
        let message = Shared::vector(DType::U8, [pieces.message.clone()].into_iter());
        arrays.push((format!("staged/{}", staged.len()), message));
        staged.push((ticket, *worker, edit.clone(), pieces.headers.clone(), is_kept));
    }
    let ledger = Ledger {
        description: serde_json::json!(model.describe()).to_string(),
        is_confirmed: model.is_confirmed,
        version: shard.version,
        passes_closed: shard.passes_closed,
        steps_taken: shard.steps_taken,
        fact_count: shard.notes.count,
        tally,
        updater,
        staged,
        decisions: model.leader.as_ref().map(|leader| leader.decisions.clone()),
    };
    arrays.push((LEDGER.to_owned(), Tensor::serialize(&ledger).into()));
    Ok(arrays)
}

pub(super) fn restore(
    file: &Checkpoint,
    manifest: &Manifest,
    services: &mut Services,
) -> io::Result<Model> {
    let ledger: Ledger = compact::read(&file.bytes(LEDGER)?).map_err(io::Error::other)?;
    let Description { member, spec, layout, .. } = serde_json::from_str(&ledger.description)?;
    let (training, plan) =
        (spec.training.clone(), Plan::new(spec, layout).map_err(io::Error::other)?);
    let mut model = Model::new((manifest.id, &manifest.name, member), plan, &training, services)
        .map_err(io::Error::other)?;
    let shard = &mut model.shard;
    if ledger.is_confirmed {
        shard.take_snapshot();
    }
    for holder in shard.snapshot.iter_mut().flatten() {
        restore_holder(PUBLISHED, holder, file)?;
    }
    let parameters = shard.updater.parameters_mut();
    parameters.holders_mut().iter_mut().try_for_each(|holder| restore_holder("", holder, file))?;
    parameters.restore(ledger.tally, |name| file.bytes(&format!("sum/{name}")))?;
    let is_format_1 = file.array(BUFFERS).is_err();
    if is_format_1 {
        parameters.keeps_masters = false;
    } else {
        restore_buffers(shard, file)?;
    }
    let state = serde_json::from_str(&ledger.updater)?;
    guarded(|| shard.updater.restore(state)).map_err(io::Error::other)??;
    for (number, (ticket, worker, edit, headers, is_kept)) in ledger.staged.into_iter().enumerate()
    {
        let message = share(file.bytes(&format!("staged/{number}"))?.into());
        let staged = StagedEdit::new(edit, worker, Pieces { headers, message }, services)
            .map_err(io::Error::other)?;
        shard.staged.insert(ticket, staged);
        if is_kept {
            shard.staged.keep(ticket);
        }
    }
    (shard.version, shard.passes_closed) = (ledger.version, ledger.passes_closed);
    (shard.steps_taken, shard.notes.count) = (ledger.steps_taken, ledger.fact_count);
    shard.count_growth(services);
    model.is_confirmed = ledger.is_confirmed;
    if let (Some(leader), Some(decisions)) = (&mut model.leader, ledger.decisions) {
        leader.resume(decisions, &mut services.budget);
    }
    Ok(model)
}

/// An opaque type is stored as bytes, since a node's share may end inside a packed value.
fn get_stored_dtype(dtype: DType) -> DType {
    if dtype.is_opaque() { DType::U8 } else { dtype }
}

fn as_stored(vector: Tensor) -> Shared {
    Shared::vector(get_stored_dtype(vector.dtype()), once(vector.into_bytes()))
}

fn restore_buffers(shard: &mut Shard, file: &Checkpoint) -> io::Result<()> {
    let buffers: Vec<(usize, Option<WorkerId>)> =
        compact::read(&file.bytes(BUFFERS)?).map_err(io::Error::other)?;
    for (tensor_index, worker) in buffers {
        let tensor = &shard.plan.spec.tensors[tensor_index];
        let bytes = file.bytes(&format!("buffer/{}", tensor.name))?;
        shard.buffers.offer(tensor_index, worker, Values { dtype: tensor.dtype, bytes: &bytes });
    }
    Ok(())
}

fn plane_name(prefix: &str, plane: Plane, holder: &Holder) -> String {
    let name = &holder.spec().name;
    match plane {
        Plane::Values => format!("{prefix}values/{name}"),
        Plane::State(index) => format!("{prefix}state{index}/{name}"),
        Plane::Masters => format!("{prefix}master/{name}"),
    }
}

fn save_holder(prefix: &str, holder: &Holder, arrays: &mut Vec<(String, Shared)>) {
    let spec = holder.spec();
    let shape = match holder.table_rows() {
        Some(rows) => [&[rows], spec.row_shape()].concat(),
        None if holder.len() == spec.rows() * spec.columns() => spec.shape.clone(),
        None => vec![holder.len()],
    };
    for plane in once(Plane::Values).chain(holder.list_optimizer_planes()) {
        let dtype = get_stored_dtype(plane.get_dtype(spec.dtype));
        let array = Shared::vector(dtype, holder.shared_plane(plane)).shaped(shape.clone());
        arrays.push((plane_name(prefix, plane, holder), array));
    }
    if spec.is_table() {
        arrays.push((
            format!("{prefix}ids/{}", spec.name),
            Shared::vector(DType::U64, holder.shared_ids()),
        ));
    }
}

fn restore_holder(prefix: &str, holder: &mut Holder, file: &Checkpoint) -> io::Result<()> {
    if holder.spec().is_table() {
        holder.restore_ids(cast(&file.bytes(&format!("{prefix}ids/{}", holder.spec().name))?));
    }
    let has_masters = file.array(&plane_name(prefix, Plane::Masters, holder)).is_ok();
    let optimizer_planes = Plane::list_optimizer_planes(holder.state_count(), has_masters);
    once(Plane::Values).chain(optimizer_planes).try_for_each(|plane| {
        let (input, _) = file.array(&plane_name(prefix, plane, holder))?;
        holder.restore_plane(plane, input)
    })
}
