//! Writing a whole model to one `.safetensors` file.

use std::collections::HashMap;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

use ndwire_frame::{Address, Part};
use serde::{Deserialize, Serialize};

use super::Model;
use super::version::Replica;
use crate::error::At;
use crate::format::FORMAT;
use crate::holder::Plane;
use crate::layout::Plan;
use crate::protocol::{Bookmark, Reading};
use crate::safetensors::{self, IDS_SUFFIX, UNNAMED};
use crate::{Error, MAX_STATE, ModelSpec, Tensor, TensorSpec, files};

/// The key of the file's metadata that has a [`Saved`].
pub(super) const KEY: &str = "ndwire";
/// Hugging Face's loaders insist on this key of the metadata.
pub(super) const FRAMEWORK_KEY: &str = "format";

#[derive(Serialize, Deserialize)]
pub(super) struct Saved {
    format: u32,
    pub spec: ModelSpec,
    #[serde(flatten)]
    pub bookmark: Bookmark,
}

impl Model {
    /// Writes one version to a file that PyTorch opens: the tensors, the rule's state as
    /// `optimizer.N.NAME`, master values as `optimizer.master.NAME`, and the rest as metadata. A
    /// tensor with aliases is written once. The pushes of an open pass are no part of it.
    /// The file appears only when it is whole. Returns the version.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<u64, Error> {
        self.write_file(path.as_ref(), true)
    }

    /// Like [`save`](Self::save), without the rule's state and the master values. A loader that
    /// refuses unknown names takes such a file, and an optimizer starts anew from it.
    pub fn save_values(&mut self, path: impl AsRef<Path>) -> Result<u64, Error> {
        self.write_file(path.as_ref(), false)
    }

    fn write_file(&mut self, path: &Path, has_optimizer_state: bool) -> Result<u64, Error> {
        let draft = files::draft_in(files::folder_of(path)).at(path)?;

        let delivery = self.exchange(None, Some(Reading::Everything), &[])?;
        let (mut delivery, (mut bookmark, has_masters)) = delivery
            .and_then(|it| it.bookmark().map(|mark| (it, mark)))
            .ok_or_else(|| super::unreadable("it has no bookmark"))?;
        delivery.plan = Arc::new(with_state(&self.route.plan, &bookmark, &has_masters)?);
        let mut replica = Replica::new(delivery.plan.clone());
        replica.apply(&delivery, None)?;
        drop(delivery);

        let mut arrays = Vec::from_iter(replica.version.tensors().map(|(_, array)| array));
        let (spec, version) = (&self.route.plan.spec, bookmark.version);
        if !has_optimizer_state {
            arrays.truncate(spec.tensors.len());
            bookmark.steps.fill(0);
            bookmark.state_counts.fill(0);
        }
        let ids = Vec::from_iter(arrays.iter().take(spec.tensors.len()).filter_map(|array| {
            match array.address() {
                Address::Rows(ids) => Some((
                    format!("{}{IDS_SUFFIX}", in_file(array.name())),
                    Tensor::from_slice(ids),
                )),
                _ => None,
            }
        }));
        let parts = arrays.iter().map(|array| Part::new(in_file(array.name()), array));
        let parts = Vec::from_iter(parts.chain(ids.iter().map(|(name, ids)| Part::new(name, ids))));
        let write = || {
            let saved =
                serde_json::to_string(&Saved { format: FORMAT, spec: spec.clone(), bookmark })?;
            // An alias is a key whose value names its tensor, as in `safetensors.torch.save_model`.
            let aliases = spec.list_names().filter(|(name, tensor)| *name != tensor.name);
            let meta = aliases.map(|(alias, tensor)| (alias, &*tensor.name));
            let meta = meta.chain([(KEY, &*saved), (FRAMEWORK_KEY, "pt")]);
            let meta = HashMap::from_iter(meta.map(|(key, value)| (key.into(), value.into())));
            let mut out = BufWriter::new(draft.as_file());
            safetensors::write(&mut out, &parts, Some(meta)).and_then(|()| out.flush())?;
            drop(out);
            files::persist_durably(draft, path)
        };
        write().at(path).map(|()| version)
    }
}

/// The model's tensors, and after them the state and the master values of each.
fn with_state(plan: &Plan, bookmark: &Bookmark, has_masters: &[bool]) -> Result<Plan, Error> {
    let (mut spec, mut layout) = (plan.spec.clone(), plan.layout.clone());
    let tensors = plan.spec.tensors.iter().zip(&plan.layout.blockings);
    for ((tensor, blocking), (&state_count, &has_masters)) in
        tensors.zip(bookmark.state_counts.iter().zip(has_masters))
    {
        for plane in Plane::list_optimizer_planes(state_count.min(MAX_STATE), has_masters) {
            spec.tensors.push(describe_plane(tensor, plane));
            layout.blockings.push(*blocking);
        }
    }
    Ok(Plan::new(spec, layout)?)
}

/// The array of the file that has a `plane` of `tensor`.
pub(super) fn describe_plane(tensor: &TensorSpec, plane: Plane) -> TensorSpec {
    let name = match plane {
        Plane::Values => tensor.name.clone(),
        Plane::State(index) => format!("optimizer.{index}.{}", in_file(&tensor.name)),
        Plane::Masters => format!("optimizer.master.{}", in_file(&tensor.name)),
    };
    TensorSpec { name, dtype: plane.get_dtype(tensor.dtype), aliases: Vec::new(), ..tensor.clone() }
}

pub(super) fn in_file(name: &str) -> &str {
    if name.is_empty() { UNNAMED } else { name }
}
