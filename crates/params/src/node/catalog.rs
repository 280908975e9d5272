//! A node's models, from their creation to their end.
//!
//! A model is made and loaded on each of its nodes, and then confirmed, on the first node before
//! the others. Until then nobody can open it, and on the first node it holds its name for its
//! creator.

use std::collections::BTreeMap;
use std::ops::Bound;

use hashbrown::HashMap;
use ndwire_transport::Source;

use super::model::Model;
use super::replies::Asker;
use super::services::Services;
use super::shard::Pieces;
use super::storage::Stored;
use crate::error::listed;
use crate::layout::Plan;
use crate::protocol::{
    Answer, Bookmark, CreationState, Description, ModelId, PendingPart, Standing,
};
use crate::{Refusal, RefusalKind};

const MAX_MODEL_NAME_LEN: usize = 255;

struct Draft {
    model: Model,
    /// It is discarded when this connection ends. `None` once it is sealed.
    creator: Option<Source>,
    loads: u64,
}

pub(super) struct Catalog {
    max_models: usize,
    ids: BTreeMap<String, ModelId>,
    models: HashMap<ModelId, Model, foldhash::fast::RandomState>,
    drafts: Vec<Draft>,
    losses: Vec<(ModelId, Refusal)>,
}

impl Catalog {
    pub fn new(max_models: usize) -> Self {
        let (ids, models, drafts, losses) = Default::default();
        Self { max_models, ids, models, drafts, losses }
    }

    #[cfg(feature = "fuzzing")]
    pub fn all_ids(&self) -> Vec<ModelId> {
        self.models.keys().copied().chain(self.drafts.iter().map(|it| it.model.id)).collect()
    }

    pub fn get(&self, id: ModelId) -> Option<&Model> {
        self.models.get(&id)
    }

    pub fn get_mut(&mut self, id: ModelId) -> Result<&mut Model, Refusal> {
        let loss = || {
            self.losses.iter().find(|(lost, _)| *lost == id).map_or_else(gone, |it| it.1.clone())
        };
        self.models.get_mut(&id).ok_or_else(loss)
    }

    /// A model or a draft.
    pub fn any_mut(&mut self, id: ModelId) -> Option<&mut Model> {
        self.models
            .get_mut(&id)
            .or_else(|| self.drafts.iter_mut().map(|it| &mut it.model).find(|it| it.id == id))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Model> {
        self.models.values_mut()
    }

    pub fn named(&self, name: &str) -> Option<&Model> {
        self.get(*self.ids.get(name)?)
    }

    /// In the order of their names.
    pub fn iter(&self) -> impl Iterator<Item = &Model> {
        self.ids.values().map(|id| &self.models[id])
    }

    /// Those whose names come after `name`, in that order.
    pub fn after(&self, name: &str) -> impl Iterator<Item = &Model> {
        let ids = self.ids.range::<str, _>((Bound::Excluded(name), Bound::Unbounded));
        ids.map(|(_, id)| &self.models[id])
    }

    pub fn names(&self) -> String {
        listed(self.ids.keys().map(|name| format!("{name:?}")))
    }

    /// Those who wait for a draft to be stored.
    pub fn sealers(&self) -> impl Iterator<Item = Asker> {
        self.drafts.iter().filter_map(|it| it.model.stored.as_ref()?.sealer)
    }

    pub fn unfinished(&self) -> Vec<String> {
        self.drafts.iter().map(|it| it.model.name.clone()).collect()
    }

    pub fn unconfirmed(&self, name: &str) -> Vec<ModelId> {
        self.drafts.iter().filter(|it| it.model.name == name).map(|it| it.model.id).collect()
    }

    pub fn pending_parts(&self) -> Vec<PendingPart> {
        let parts = self.drafts.iter().map(|it| &it.model).filter(|model| model.member > 0);
        let describe = |model: &Model| PendingPart {
            id: model.id,
            first_node: model.shard.plan.layout.members[0].id,
        };
        parts.map(describe).collect()
    }

    pub fn creation_state(&self, id: ModelId) -> CreationState {
        if self.models.contains_key(&id) {
            CreationState::Confirmed
        } else if self.drafts.iter().any(|it| it.model.id == id) {
            CreationState::InProgress
        } else {
            CreationState::Absent
        }
    }

    pub fn create(
        &mut self,
        name: &str,
        Description { id, member, spec, layout }: Description,
        creator: Source,
        services: &mut Services,
    ) -> Result<Answer, Refusal> {
        if !(1..=MAX_MODEL_NAME_LEN).contains(&name.len()) || name.contains(char::is_control) {
            let cause = format!(
                "a name must be 1 to {MAX_MODEL_NAME_LEN} bytes, with no control characters"
            );
            return Err(RefusalKind::Invalid.because(cause));
        }
        if member >= layout.members.len() {
            return Err(RefusalKind::Invalid.because("this node is not in its layout"));
        }
        let is_own = |it: &Draft| {
            it.model.id == id || (it.creator == Some(creator) && it.model.name == name)
        };
        self.discard(is_own, services);
        let rival = self
            .drafts
            .iter()
            .find(|it| member == 0 && it.model.member == 0 && it.model.name == name);
        if rival.is_some() || self.ids.contains_key(name) || self.models.contains_key(&id) {
            return Ok(Answer::Busy(rival.map_or(0, |it| it.loads)));
        }
        if self.models.len() + self.drafts.len() >= self.max_models {
            return Err(RefusalKind::Limit
                .because(format!("the node has its limit of {} models", self.max_models)));
        }
        let training = spec.training.clone();
        let mut model =
            Model::new((id, name, member), Plan::new(spec, layout)?, &training, services)?;
        model
            .shard
            .overwrite(|holders| holders.iter_mut().for_each(|it| it.initialise(0)), services);
        self.drafts.push(Draft { model, creator: Some(creator), loads: 0 });
        Ok(Answer::Done(Standing::default()))
    }

    pub fn load(
        &mut self,
        id: ModelId,
        pieces: &Pieces,
        services: &mut Services,
    ) -> Result<(), Refusal> {
        let Draft { model, loads, .. } =
            self.drafts.iter_mut().find(|it| it.model.id == id).ok_or_else(gone)?;
        *loads += 1;
        let admitted = services.budget.address_space.check_edit(&pieces.message, 0);
        admitted
            .and_then(|()| model.load(pieces, services))
            .map_err(|refusal| refusal.about(&model.name, None))
    }

    /// Answers `asker` when the draft is stored.
    pub fn seal(
        &mut self,
        id: ModelId,
        bookmark: Option<Bookmark>,
        asker: Asker,
        services: &mut Services,
    ) -> Result<(), Refusal> {
        let Draft { model, creator, .. } =
            self.drafts.iter_mut().find(|it| it.model.id == id).ok_or_else(gone)?;
        // The first node may confirm it next, so the others keep it even if its creator goes.
        if model.member > 0 {
            *creator = None;
        }
        let turned = bookmark.map_or(Ok(()), |bookmark| model.turn_to(bookmark));
        turned
            .and_then(|()| model.seal(asker, services))
            .map_err(|refusal| refusal.about(&model.name, None))
    }

    pub fn confirm(&mut self, id: ModelId, services: &mut Services) -> Result<(), Refusal> {
        let Some(at) = self.drafts.iter().position(|it| it.model.id == id) else {
            return self.get_mut(id).map(drop);
        };
        let Model { name, stored, .. } = &self.drafts[at].model;
        if self.ids.contains_key(name) {
            let cause = "it was made on two lists of nodes at once, and must be dropped";
            return Err(RefusalKind::Conflict.because(cause).about(name, None));
        }
        if services.storage.is_some() && !stored.as_ref().is_some_and(Stored::has_checkpoint) {
            return Err(RefusalKind::Invalid.because("it is not stored yet").about(name, None));
        }
        let mut model = self.drafts.swap_remove(at).model;
        model.record_confirmation(services);
        model.confirm();
        self.adopt(model);
        Ok(())
    }

    /// Takes a model whose name is free, or a sealed draft.
    pub fn adopt(&mut self, model: Model) {
        if model.is_confirmed {
            self.ids.insert(model.name.clone(), model.id);
            self.models.insert(model.id, model);
        } else {
            self.drafts.push(Draft { model, creator: None, loads: 0 });
        }
    }

    /// Says what the handles of a model that is no more are told.
    pub fn explain_loss(&mut self, id: ModelId, cause: Refusal) {
        self.losses.push((id, cause));
    }

    pub fn remove(&mut self, id: ModelId, cause: Refusal, services: &mut Services) {
        self.discard(|it| it.model.id == id, services);
        if let Some(model) = self.models.remove(&id) {
            self.ids.remove(&model.name);
            model.dismiss(cause, services);
        }
    }

    pub fn forget(&mut self, connection: &Source, services: &mut Services) {
        self.discard(|it| it.creator == Some(*connection), services);
        self.models.values_mut().for_each(|model| model.forget(connection));
    }

    fn discard(&mut self, is_moot: impl Fn(&Draft) -> bool, services: &mut Services) {
        self.drafts
            .extract_if(.., |it| is_moot(it))
            .for_each(|it| it.model.dismiss(gone(), services));
    }
}

pub(super) fn gone() -> Refusal {
    let cause = "the model was dropped, or its node has restarted, since it was opened";
    RefusalKind::UnknownModel.because(cause)
}
