//! Pushes, and what changes how they count: encodings, the learning rate, leaving and joining.

use std::mem::discriminant;

use ndwire_params::Encoding;
use ndwire_params::frame::DType;

use super::{Handle, Run};
use crate::cluster::wait_until;
use crate::compare::assert_version;
use crate::draw;
use crate::oracle::Oracle;
use crate::pick::{Patch, with_parts};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Manner {
    Plain,
    ForPass(u64),
    WithPull,
}

impl Run<'_> {
    pub(super) fn push(&mut self) {
        let Some(who) = self.any_handle(Oracle::takes_pushes_from) else { return };
        let (mut patches, manner) = (self.draw_update(), self.draw_manner(who));
        if draw::one_in(&mut self.rng, 8) {
            let handle = &mut self.handles[who];
            handle.basis = self.oracle.version().saturating_sub(self.rng.u64(..5));
            handle.model.set_basis(handle.basis);
        }
        self.record(who, format!("push {manner:?} from {}: {patches:?}", self.handles[who].basis));
        self.note_push(who, &patches);

        let Handle { model, worker, basis, encoder, .. } = &mut self.handles[who];
        let (tensors, before) = (&self.oracle.spec.tensors, self.oracle.version());
        let pulled = with_parts(tensors, &patches, |parts| match manner {
            Manner::Plain => model.push(parts).map(|()| None),
            Manner::ForPass(pass) => model.push_for_pass(pass, parts).map(|()| None),
            Manner::WithPull => model.push_pull(parts).map(Some),
        });
        let pulled = pulled.unwrap();
        patches.iter_mut().for_each(|patch| encoder.encode(&tensors[patch.tensor], patch));
        self.oracle.push(*worker, patches, *basis);

        if self.oracle.is_timed() {
            wait_until(|| self.observer.pull().unwrap().number() > before);
        } else {
            self.acknowledge(who);
        }
        if let Some(version) = pulled {
            self.note_read(who, version.number());
            assert_version(&version, &self.oracle, None);
        }
        let (training, has_published) =
            (&self.oracle.spec.training, self.oracle.version() > before);
        self.tally.note_if(has_published, "updater", &training.updater);
        self.tally.note_if(has_published, "rule", &training.rule);
        self.tally.note_if(has_published && self.oracle.new_rate.is_some(), "push", "at_new_rate");
        self.tally.note_if(manner == Manner::WithPull, "push", "with_pull");
        self.tally.note_if(matches!(manner, Manner::ForPass(_)), "push", "for_next_pass");
    }

    /// A push for a pass that was taken is ignored, whatever its values.
    pub(super) fn repeat_push(&mut self, who: usize) {
        let worker = self.handles[who].worker;
        let Some(pass) = worker.and_then(|it| self.oracle.workers[it].last_pass) else { return };
        let patches = self.draw_update();
        self.record(who, format!("push again for pass {pass}: {patches:?}"));
        let model = &mut self.handles[who].model;
        with_parts(&self.oracle.spec.tensors, &patches, |it| model.push_for_pass(pass, it))
            .unwrap();
        self.acknowledge(who);
        self.tally.note("push", "for_taken_pass");
    }

    pub(super) fn change_encoding(&mut self, who: usize) {
        // The highest threshold sends so little that positions are shorter than a bitmap.
        let threshold = Encoding::Threshold(draw::one_of(&mut self.rng, &[0.5, 2.0, 3.875]));
        let encodings = [Encoding::Exact, Encoding::Bf16, Encoding::F16, threshold, threshold];
        let encoding = draw::one_of(&mut self.rng, &encodings);
        self.record(who, format!("encode as {encoding:?}"));
        let has_f32 = self.oracle.spec.tensors.iter().any(|tensor| tensor.dtype == DType::F32);
        let is_taken = self.handles[who].model.set_encoding(encoding).is_ok();
        assert_eq!(is_taken, has_f32 || encoding == Encoding::Exact);
        if is_taken {
            self.handles[who].encoder.encoding = encoding;
        }
    }

    pub(super) fn change_rate(&mut self, who: usize) {
        if self.oracle.has_rate() {
            let rate = draw::one_of(&mut self.rng, &[0.05, 0.1, 0.4]);
            self.record(who, format!("set the learning rate to {rate}"));
            self.handles[who].model.set_learning_rate(rate).unwrap();
            self.oracle.new_rate = Some(rate);
            self.acknowledge(who);
        }
    }

    pub(super) fn leave_or_join(&mut self, who: usize) {
        // By chance alone, a leave would seldom close a pass, or have to wait for one.
        let telling = match self.rng.bool() {
            true => self.any_handle(Oracle::waits_only_for),
            false => self.any_handle(|oracle, it| it.is_some_and(|it| oracle.is_ahead(it))),
        };
        let who = telling.unwrap_or(who);
        let Some(worker) = self.handles[who].worker else { return };
        let (before, has_left) = (self.oracle.version(), self.oracle.workers[worker].has_left);
        if self.oracle.takes_pushes_from(Some(worker)) {
            self.record(who, "leave".to_owned());
            self.tally.note_if(self.oracle.is_ahead(worker), "worker", "leaves_while_ahead");
            self.handles[who].model.leave().unwrap();
            self.oracle.leave(worker);
            self.tally.note("worker", "leaves");
            self.tally.note_if(self.oracle.version() > before, "worker", "leave_closes_pass");
        } else if has_left || self.oracle.has_seen_all_workers() {
            self.record(who, "join".to_owned());
            self.handles[who].model.join().unwrap();
            self.oracle.join(worker);
            self.tally.note("worker", if has_left { "joins" } else { "spare_joins" });
        } else {
            return;
        }
        self.acknowledge(who);
    }

    /// For some of the tensors that take pushes, in any order, and now and then one twice.
    pub(super) fn draw_update(&mut self) -> Vec<Patch> {
        let (rng, sheets) = (&mut self.rng, self.oracle.sheets());
        let tensors = (0..sheets.len()).filter(|&tensor| self.oracle.takes_pushes_to(tensor));
        let mut tensors = Vec::from_iter(tensors);
        rng.shuffle(&mut tensors);
        tensors.truncate(rng.usize(1..=tensors.len()));
        if draw::one_in(rng, 8) {
            tensors.push(tensors[0]);
        }
        let patch = |tensor: usize| {
            let pick = draw::address(rng, &sheets[tensor]);
            draw::patch(rng, tensor, &sheets[tensor], pick)
        };
        tensors.into_iter().map(patch).collect()
    }

    fn draw_manner(&mut self, who: usize) -> Manner {
        let (worker, oracle) = (self.handles[who].worker, &self.oracle);
        match (self.rng.u32(..4), worker) {
            (0, Some(worker)) => Manner::ForPass(oracle.next_pass(worker)),
            (1, _) if oracle.answers(worker, true) && !oracle.is_timed() => Manner::WithPull,
            _ => Manner::Plain,
        }
    }

    fn note_push(&mut self, who: usize, patches: &[Patch]) {
        let (tally, oracle, handle) = (&mut *self.tally, &self.oracle, &self.handles[who]);
        let is_early = handle.worker.is_some_and(|worker| oracle.is_ahead(worker));
        for patch in patches {
            let mut in_pass = oracle.open_pushes.iter().flat_map(|push| &push.patches);
            let is_mixed = in_pass.any(|other| {
                other.tensor == patch.tensor
                    && discriminant(&other.pick) != discriminant(&patch.pick)
            });
            tally.note("push", &patch.pick);
            tally.note_if(is_mixed && !is_early, "push", "mixed_kinds");
            tally.note_if(patch.pick.has_repeated_rows(), "push", "repeated_rows");
            tally.note_if(patch.dtype == DType::F32, "encoding", handle.encoder.encoding);
        }
        let is_stale = oracle.scales_by_staleness() && oracle.version() > handle.basis + 1;
        tally.note_if(patches.len() < oracle.spec.tensors.len(), "push", "some_tensors");
        tally.note_if(is_early, "push", "early");
        tally.note_if(is_stale, "push", "stale");
        tally.note_if(handle.worker.is_none(), "push", "anonymous");
        tally.note_if(handle.is_relayed, "push", "relayed");
    }
}
