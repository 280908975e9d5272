//! Making a model from a `.safetensors` file.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::iter::once;
use std::path::Path;

use ndwire_frame::DType;

use super::saving::{FRAMEWORK_KEY, KEY, Saved, describe_plane, in_file};
use super::{Client, Model};
use crate::error::At;
use crate::holder::Plane;
use crate::piece::{Form, Outgoing};
use crate::protocol::Bookmark;
use crate::safetensors::{self, Contents, IDS_SUFFIX};
use crate::{
    Error, MAX_STATE, ModelSpec, RefusalKind, RuleSpec, Selection, Tensor, TensorSpec, UpdaterSpec,
    files, format,
};

/// How a loaded model is trained. What is `None` is as in the file, or else the default.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LoadOptions {
    /// When a version is published.
    pub updater: Option<UpdaterSpec>,
    /// How an update changes the values, and the learning rate. It continues from the file's optimizer state if it is the
    /// same optimizer, and otherwise starts with none.
    pub rule: Option<RuleSpec>,
    /// Whether pushes may have NaN or infinity.
    pub allows_non_finite: Option<bool>,
}

impl Client {
    /// Makes a model from a file of [`Model::save`], on any number of nodes, and it goes on from
    /// that version. Any other `.safetensors` file gives a model with the default training. The
    /// name must be free.
    pub fn load(&self, name: &str, path: impl AsRef<Path>) -> Result<Model, Error> {
        self.load_with(name, path, &LoadOptions::default())
    }

    /// Like [`load`](Self::load), with another updater or rule.
    pub fn load_with(
        &self,
        name: &str,
        path: impl AsRef<Path>,
        options: &LoadOptions,
    ) -> Result<Model, Error> {
        let path = path.as_ref();
        if let Some(rule) = &options.rule {
            rule.check().map_err(|refusal| refusal.about(name, None))?;
        }
        let read = |file: File| safetensors::read(&files::to_end(&file, &file.metadata()?)?);
        let contents = File::open(path).and_then(read).at(path)?;
        let json = contents.meta.as_ref().and_then(|meta| meta.get(KEY));
        let (mut spec, mut bookmark) = match json.map(|json| parse(json)).transpose().at(path)? {
            Some(Saved { spec, bookmark, .. }) => (spec, Some(bookmark)),
            None => (describe_checkpoint(&contents), None),
        };
        let loads_masters = options.apply(&mut spec, bookmark.as_mut());
        spec.check().map_err(io::Error::other).at(path)?;
        let arrays = contents.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor));
        let pieces =
            list_pieces(&spec, bookmark.as_ref(), loads_masters, &arrays.collect()).at(path)?;
        let model = self.make(name, &spec, &|_| Ok(pieces.clone()), bookmark)?;
        if !model.is_new() {
            return Err(RefusalKind::Conflict
                .because("it exists; open it to go on with it, or use another name, or drop it first to replace it")
                .about(name, None)
                .into());
        }
        Ok(model)
    }
}

impl LoadOptions {
    /// Changes the training of `spec`. Returns whether its rule takes the file's master values.
    fn apply(&self, spec: &mut ModelSpec, bookmark: Option<&mut Bookmark>) -> bool {
        let training = &mut spec.training;
        training.updater = self.updater.as_ref().unwrap_or(&training.updater).clone();
        training.allows_non_finite = self.allows_non_finite.unwrap_or(training.allows_non_finite);
        let Some(rule) = &self.rule else { return bookmark.is_some() };
        let saved_rule = std::mem::replace(&mut training.rule, rule.clone());
        let Some(bookmark) = bookmark else { return false };
        bookmark.learning_rate = None;
        if !rule.shares_state_with(&saved_rule) {
            bookmark.steps.fill(0);
            bookmark.state_counts.fill(0);
        }
        rule.build().map_or(*rule == saved_rule, |rule| rule.uses_master_values())
    }
}

fn parse(json: &str) -> io::Result<Saved> {
    let json: serde_json::Value = serde_json::from_str(json)?;
    format::check(json["format"].as_u64())?;
    Ok(serde_json::from_value(json)?)
}

/// The model of a file that ndwire has not saved. `safetensors.torch.save_model` writes a tied
/// tensor once, and each of its other names as a key of the metadata whose value is the first.
fn describe_checkpoint(Contents { tensors, meta }: &Contents) -> ModelSpec {
    let specs = tensors.iter().map(|(name, it)| TensorSpec::new(name, it.dtype(), it.shape()));
    let mut specs = Vec::from_iter(specs);
    let indexes: HashMap<_, usize> = tensors.iter().map(|(name, _)| name).zip(0..).collect();
    for (alias, name) in meta.iter().flatten() {
        let is_alias = ![alias, name].iter().any(|it| it.is_empty())
            && alias != FRAMEWORK_KEY
            && !indexes.contains_key(alias);
        if let Some(&index) = indexes.get(name).filter(|_| is_alias) {
            specs[index].aliases.push(alias.clone());
        }
    }
    specs.iter_mut().for_each(|spec| spec.aliases.sort());
    ModelSpec { tensors: specs, training: Default::default() }
}

/// The values of each tensor, and then its state and its master values.
fn list_pieces<'a>(
    spec: &ModelSpec,
    bookmark: Option<&Bookmark>,
    loads_masters: bool,
    arrays: &HashMap<&str, &'a Tensor>,
) -> io::Result<Vec<Outgoing<'a>>> {
    let find = |name: &str| {
        arrays
            .get(name)
            .or(arrays.get(in_file(name)))
            .copied()
            .ok_or_else(|| io::Error::other(format!("it lacks the tensor {name:?}")))
    };
    let own_names: HashMap<_, _> = spec.list_names().collect();
    let mut pieces = Vec::new();
    for (index, tensor) in spec.tensors.iter().enumerate() {
        let selection = match tensor.is_table() {
            true => Selection::Rows(
                find(&format!("{}{IDS_SUFFIX}", in_file(&tensor.name)))?
                    .as_slice()
                    .map_err(io::Error::other)?,
            ),
            false => Selection::Whole,
        };
        let shape = selection.shape(tensor).map_err(io::Error::other)?;
        let state_count =
            bookmark.and_then(|it| it.state_counts.get(index)).map_or(0, |&it| it.min(MAX_STATE));
        let masters_name = describe_plane(tensor, Plane::Masters).name;
        let has_masters = loads_masters
            && arrays.contains_key(&*masters_name)
            && !own_names.contains_key(&*masters_name);
        for plane in
            once(Plane::Values).chain(Plane::list_optimizer_planes(state_count, has_masters))
        {
            let expected = describe_plane(tensor, plane);
            let found = find(&expected.name)?;
            let data = match (expected.dtype, found.dtype(), found.shape().split_last()) {
                (DType::Complex128, DType::F64, Some((2, rest))) if rest == shape => {
                    found.clone().retyped(expected.dtype, shape.clone())
                }
                _ if (found.dtype(), found.shape()) == (expected.dtype, &shape) => found.clone(),
                _ => {
                    return Err(io::Error::other(format!(
                        "its metadata says {expected}, but it has {found:?}"
                    )));
                }
            };
            let form = match plane {
                Plane::Values => Form::Operands(1),
                Plane::State(state_index) => Form::State(state_index),
                Plane::Masters => Form::Masters,
            };
            pieces.push(Outgoing { form, ..Outgoing::values(index, selection, data) });
        }
    }
    Ok(pieces)
}
