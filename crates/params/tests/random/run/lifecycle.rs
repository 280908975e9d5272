//! Making, opening and dropping the model.

use std::rc::Rc;

use fastrand::Rng;
use ndwire_params::function::Operator;
use ndwire_params::{ModelSpec, RefusalKind, TensorSpec};

use super::{Diary, Handle, NAME, Run};
use crate::cluster::{Cluster, wait_until};
use crate::compare::{assert_refused, assert_version};
use crate::draw;
use crate::oracle::{Encoder, Oracle, Sheet};
use crate::pick::{Patch, Pick, with_parts};
use crate::tally::Tally;

impl<'a> Run<'a> {
    pub fn create(
        cluster: &'a Cluster,
        spec: ModelSpec,
        mut rng: Rng,
        tally: &'a mut Tally,
    ) -> Self {
        let initial = initial_values(&mut rng, &spec);
        let entries = vec![format!("create with {initial:?}")];
        let diary = Diary { heading: format!("{cluster}\n{spec:?}"), entries };
        let mut sheets = Vec::from_iter(spec.tensors.iter().map(Sheet::new));
        initial
            .iter()
            .for_each(|it| sheets[it.tensor].combine(Operator::Set, &it.pick, &it.values));
        spec.tensors.iter().for_each(|tensor| note_tensor(tally, tensor));

        let owner = cluster.client(None, &mut rng);
        let created = with_parts(&spec.tensors, &initial, |it| owner.create_with(NAME, &spec, it));
        let observer = created.unwrap();
        assert!(observer.is_new());
        let statuses = owner.status().unwrap();
        let holders = statuses.iter().filter(|node| node.models.iter().any(|it| it.bytes > 0));
        tally.note_if(holders.count() > 1, "model", "spread");

        let oracle = Oracle::new(spec, sheets.into_iter().map(Rc::new).collect());
        let (handles, watcher, relayed_version) = Default::default();
        let mut run = Self {
            diary,
            cluster,
            tally,
            rng,
            oracle,
            owner,
            observer,
            handles,
            watcher,
            relayed_version,
        };
        for worker in (0..run.oracle.workers.len()).map(Some).chain([None]) {
            run.open(run.handles.len(), worker);
        }
        run
    }

    pub(super) fn reconnect(&mut self, who: usize) {
        self.record(who, "reconnect".to_owned());
        let Handle { worker, .. } = self.handles.remove(who);
        self.open(who, worker);
        self.tally.note_if(
            worker.is_some_and(|it| self.oracle.next_pass(it) > 0),
            "worker",
            "reconnects",
        );
    }

    /// The same description opens the model and leaves its values alone. Another is refused.
    pub(super) fn create_again(&mut self) {
        self.diary.entries.push("create again".to_owned());
        let spec = &self.oracle.spec;
        let initial = initial_values(&mut self.rng, spec);
        let opened =
            with_parts(&spec.tensors, &initial, |it| self.owner.create_with(NAME, spec, it));
        assert!(!opened.unwrap().is_new());
        assert_refused(self.owner.create_with(NAME, &reshaped(spec), &[]), RefusalKind::Conflict);
        self.tally.note("model", "created_again");
        self.observe();
    }

    /// Old handles must fail, also when the name is in use again.
    pub fn drop_model(mut self) {
        self.diary.entries.push("drop".to_owned());
        self.observe();
        self.owner.drop_model(NAME).unwrap();
        assert_refused(self.observer.pull(), RefusalKind::UnknownModel);
        assert_refused(self.owner.open(NAME), RefusalKind::UnknownModel);
        // The relay serves its copy until it has heard.
        let relayed = self.cluster.relayed_client(None);
        wait_until(|| relayed.open(NAME).is_err());

        let spec = reshaped(&self.oracle.spec);
        let mut successor = self.owner.create_with(NAME, &spec, &[]).unwrap();
        for who in 0..self.handles.len() {
            self.record(who, "use the old handle".to_owned());
            let (patches, model) = (self.draw_update(), &mut self.handles[who].model);
            let pushed = with_parts(&self.oracle.spec.tensors, &patches, |it| model.push(it));
            assert_refused(pushed, RefusalKind::UnknownModel);
            assert_refused(model.pull(), RefusalKind::UnknownModel);
        }
        self.see_follower_fail();

        let version = successor.pull().unwrap();
        let sheets = spec.tensors.iter().map(|it| Rc::new(Sheet::new(it))).collect();
        assert_version(&version, &Oracle::new(spec, sheets), None);
        self.owner.drop_model(NAME).unwrap();
        self.tally.note("model", "dropped");
    }

    fn open(&mut self, who: usize, worker: Option<usize>) {
        let is_relayed = draw::one_in(&mut self.rng, 3);
        let client = match is_relayed {
            true => self.cluster.relayed_client(worker),
            false => self.cluster.client(worker, &mut self.rng),
        };
        let model = client.open(NAME).unwrap();
        assert_eq!(model.spec(), &self.oracle.spec);
        assert_eq!(model.next_pass(), worker.map_or(0, |it| self.oracle.next_pass(it)));
        let (basis, encoder) = (model.version(), Encoder::default());
        assert!(basis == self.oracle.version() || (is_relayed && basis < self.oracle.version()));
        self.handles.insert(who, Handle { model, worker, is_relayed, basis, encoder });
    }
}

/// For about half of the tensors.
fn initial_values(rng: &mut Rng, spec: &ModelSpec) -> Vec<Patch> {
    let patches = spec.tensors.iter().enumerate().filter_map(|(place, tensor)| {
        let pick = if tensor.is_table() { Pick::Rows(vec![u64::MAX, 5, 2]) } else { Pick::Whole };
        rng.bool().then(|| draw::patch(rng, place, &Sheet::new(tensor), pick))
    });
    patches.collect()
}

fn reshaped(spec: &ModelSpec) -> ModelSpec {
    let mut other = spec.clone();
    other.tensors[0].shape.push(2);
    other
}

fn note_tensor(tally: &mut Tally, tensor: &TensorSpec) {
    let len: usize = tensor.shape.iter().product();
    let is_cut = len * tensor.dtype.size() > draw::KEPT_WHOLE_LEN;
    tally.note("type", tensor.dtype);
    tally.note("rank", tensor.shape.len());
    tally.note("partitioning", tensor.partitioning);
    tally.note_if(len == 0 && !tensor.is_table(), "tensor", "empty");
    tally.note_if(is_cut, "tensor", "above_64_kib");
    tally.note_if(is_cut && tensor.rows() == 1, "tensor", "long_row");
    tally.note_if(len > draw::BLOCK_LEN, "tensor", "above_a_block");
}
