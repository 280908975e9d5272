//! A model's holders and its rule: what an updater works on.

use std::io;

use ndwire_frame::AlignedBytes;
use serde::{Deserialize, Serialize};

use super::sum::{Adding, Outline, Sum};
use crate::holder::{Mirror, Reflection};
use crate::number::{Class, sum_dtype};
use crate::{
    Executor, Holder, MAX_STATE, Refusal, RefusalKind, Region, Repeats, Rule, Selection, Step,
    Tensor, Values, WorkerId,
};

/// Values for some elements of one tensor, which they are known to fit.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Change<'a> {
    /// The tensor's place among the holders.
    pub tensor: usize,
    /// The whole tensor, a sub-tensor or rows.
    pub selection: Selection<'a>,
    /// One for each of those elements that the holder has.
    pub values: Values<'a>,
}

/// One push.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Update<'a> {
    /// Who pushed it, if they said.
    pub worker: Option<WorkerId>,
    /// How many versions were published since the one that its pusher last pulled.
    pub staleness: u64,
    /// What it changes.
    pub changes: &'a [Change<'a>],
}

impl<'a> Update<'a> {
    /// An update that is not stale.
    pub fn new(worker: Option<WorkerId>, changes: &'a [Change<'a>]) -> Self {
        Self { worker, staleness: 0, changes }
    }

    /// Whether a pass of this alone needs no summing. Repeated rows would round differently.
    pub(super) fn is_its_own_sum(&self) -> bool {
        !self.changes.iter().any(|change| change.selection.may_repeat())
    }
}

/// A model's holders, its rule, and the sum of the open pass.
pub struct Parameters {
    holders: Vec<Holder>,
    rule: Box<dyn Rule>,
    executor: Executor,
    learning_rate: Option<f64>,
    /// For each tensor, the number of passes that have named it.
    pub(crate) steps: Vec<u64>,
    pass: Sums,
    /// For an update that is applied at once, and has repeats.
    scratch: Sums,
    /// False if the rule uses none, and while a journal of format 1 is replayed.
    pub(crate) keeps_masters: bool,
    /// Steps also write to it.
    pub(crate) mirror: Option<Mirror>,
}

/// Parameters without their arrays. It is stored.
#[derive(Serialize, Deserialize)]
pub(crate) struct Tally {
    learning_rate: Option<f64>,
    steps: Vec<u64>,
    update_count: usize,
    sums: Vec<(usize, Outline)>,
}

#[derive(Default)]
struct Sums {
    tensors: Vec<Sum>,
    named: Vec<usize>,
    update_count: usize,
}

impl Parameters {
    /// Gives each of `holders` the state that `rule` needs, and has them work on `executor`.
    pub fn new(
        mut holders: Vec<Holder>,
        rule: Box<dyn Rule>,
        executor: Executor,
    ) -> Result<Self, Refusal> {
        let count = rule.state_count();
        if count > MAX_STATE {
            let cause = format!("its rule keeps {count} arrays of state; the limit is {MAX_STATE}");
            return Err(RefusalKind::Limit.because(cause));
        }
        holders
            .iter_mut()
            .filter(|it| rule.check(it.spec()).is_ok())
            .for_each(|it| it.keep_state(count));
        holders.iter_mut().for_each(|it| it.use_executor(&executor));
        let (learning_rate, steps) = (rule.learning_rate(), vec![0; holders.len()]);
        let ((pass, scratch, mirror), keeps_masters) =
            (Default::default(), rule.uses_master_values());
        Ok(Self {
            holders,
            rule,
            executor,
            learning_rate,
            steps,
            pass,
            scratch,
            keeps_masters,
            mirror,
        })
    }

    /// The holder of each tensor.
    pub fn holders(&self) -> &[Holder] {
        &self.holders
    }

    /// The same, to change.
    pub fn holders_mut(&mut self) -> &mut [Holder] {
        &mut self.holders
    }

    /// The rule.
    pub fn rule(&self) -> &dyn Rule {
        &*self.rule
    }

    /// The learning rate, if the rule has one.
    pub fn learning_rate(&self) -> Option<f64> {
        self.learning_rate
    }

    /// Changes the learning rate, from the next step on.
    pub fn set_learning_rate(&mut self, rate: f64) {
        self.learning_rate = Some(rate);
    }

    /// Checks that `values` are an update for `selection` of the tensor at place `tensor`.
    pub fn change<'a>(
        &self,
        tensor: usize,
        selection: Selection<'a>,
        values: Values<'a>,
    ) -> Result<Change<'a>, Refusal> {
        let mismatch = |cause: String| RefusalKind::Mismatch.because(cause);
        let holder = self
            .holders
            .get(tensor)
            .ok_or_else(|| mismatch(format!("there is no tensor {tensor}")))?;
        let spec = holder.spec();
        if spec.is_table() && !matches!(selection, Selection::Rows(_)) {
            return Err(mismatch(format!("the tensor is {spec}, but the update names no rows")));
        }
        let count = holder.count(selection, &selection.shape(spec)?);
        if values.dtype != spec.dtype || values.count() != count {
            let (given, dtype) = (values.count(), values.dtype);
            return Err(mismatch(format!(
                "the tensor is {spec}, but the update has {given} {dtype} for {count} elements"
            )));
        }
        self.rule.check(spec).map(|()| Change { tensor, selection, values })
    }

    /// Has the rule apply `update` now, as a pass of its own.
    pub fn apply(&mut self, update: &Update<'_>) {
        let takes_repeats = |it: &Change<'_>| match self.rule.repeats() {
            Repeats::Summed => false,
            Repeats::Additive => sum_dtype(it.values.dtype) == it.values.dtype,
            Repeats::Last => true,
        };
        let changes = update.changes;
        if changes.is_sorted_by(|a, b| a.tensor < b.tensor)
            && changes.iter().all(|it| !it.selection.may_repeat() || takes_repeats(it))
        {
            let changes = changes.iter().map(|change| (change.tensor, change));
            self.step_each(changes, 1, |it, holder| (holder.make(it.selection), it.values));
        } else {
            std::mem::swap(&mut self.pass, &mut self.scratch);
            self.accumulate(update, 1.0);
            self.step();
            std::mem::swap(&mut self.pass, &mut self.scratch);
        }
    }

    /// Adds `weight` times `update` to the open pass. The holders stay as they are. Integers
    /// take no weight.
    pub fn accumulate(&mut self, update: &Update<'_>, weight: f64) {
        let Self { holders, rule, executor, pass, .. } = self;
        pass.tensors.resize_with(holders.len(), Sum::default);
        let mut changes = update.changes.to_vec();
        changes.sort_by_key(|change| change.tensor);
        let (mut sum_of, repeats) = (picker(pass.tensors.iter_mut()), rule.repeats());
        let sums = changes.chunk_by(|a, b| a.tensor == b.tensor).map(|changes| {
            let (tensor, work) = (changes[0].tensor, changes.iter().map(|it| it.values.count()));
            let sum = sum_of(tensor).expect("a change fits its tensor");
            pass.named.extend((!sum.is_named()).then_some(tensor));
            (work.sum(), (sum, changes))
        });
        executor.for_each_sized(Vec::from_iter(sums).into_iter(), |(sum, changes)| {
            let is_scalable = Class::of(changes[0].values.dtype).is_scalable();
            let how = Adding { weight: if is_scalable { weight } else { 1.0 }, repeats };
            changes.iter().for_each(|it| sum.add(&holders[it.tensor], it, how, executor));
        });
        pass.update_count += 1;
    }

    /// Has the rule apply what was accumulated, once to each tensor that was named.
    pub fn step(&mut self) {
        let mut pass = std::mem::take(&mut self.pass);
        pass.named.sort_unstable();
        let sums = pass.named.iter().map(|&tensor| (tensor, &pass.tensors[tensor]));
        self.step_each(sums, pass.update_count, Sum::total);
        for tensor in pass.named.drain(..) {
            pass.tensors[tensor].clear(self.holders[tensor].spec().dtype);
        }
        self.pass = Sums { update_count: 0, ..pass };
    }

    /// With a copy of the open pass's sum for each tensor that has one.
    pub(crate) fn save(&self) -> (Tally, Vec<Option<Tensor>>) {
        let (mut sums, mut values) = (Vec::new(), vec![None; self.holders.len()]);
        for &tensor in &self.pass.named {
            let (outline, sum) = self.pass.tensors[tensor].save(self.holders[tensor].spec().dtype);
            sums.push((tensor, outline));
            values[tensor] = Some(sum);
        }
        let (learning_rate, update_count) = (self.learning_rate, self.pass.update_count);
        (Tally { learning_rate, steps: self.steps.clone(), update_count, sums }, values)
    }

    /// `sum_of` gives the sum for the tensor of a name.
    pub(crate) fn restore(
        &mut self,
        tally: Tally,
        sum_of: impl Fn(&str) -> io::Result<AlignedBytes>,
    ) -> io::Result<()> {
        (self.learning_rate, self.steps, self.pass.update_count) =
            (tally.learning_rate, tally.steps, tally.update_count);
        self.pass.tensors.resize_with(self.holders.len(), Sum::default);
        for (tensor, outline) in tally.sums {
            self.pass.tensors[tensor] =
                Sum::restore(outline, sum_of(&self.holders[tensor].spec().name)?);
            self.pass.named.push(tensor);
        }
        Ok(())
    }

    /// Gives each of some tensors, whose places ascend, a step with what `locate` makes of its item.
    fn step_each<'v, T>(
        &mut self,
        items: impl ExactSizeIterator<Item = (usize, T)>,
        update_count: usize,
        locate: impl Fn(T, &mut Holder) -> (Region, Values<'v>),
    ) {
        let Self { holders, rule, executor, learning_rate, steps, keeps_masters, mirror, .. } =
            self;
        let mut holder_of = picker(holders.iter_mut());
        let mut reflection_of = picker(mirror.iter_mut().flat_map(Mirror::reflections));
        let turns = items.map(|(tensor, item)| {
            let holder = holder_of(tensor).expect("a change fits its tensor");
            if *keeps_masters {
                holder.allocate_masters();
            }
            let ((region, values), reflection) = (locate(item, holder), reflection_of(tensor));
            steps[tensor] += 1;
            let number = steps[tensor];
            (holder.work_on(&region), Turn { holder, region, values, number, reflection })
        });
        executor.for_each_sized(turns, |turn| {
            let step = Step {
                region: &turn.region,
                values: turn.values,
                update_count,
                number: turn.number,
                learning_rate: learning_rate.unwrap_or(0.0),
                reflection: turn.reflection.as_ref().map(|it| it as _),
            };
            rule.apply(turn.holder, &step);
        });
    }
}

/// One tensor's part in a step.
struct Turn<'a, 'v> {
    holder: &'a mut Holder,
    region: Region,
    values: Values<'v>,
    number: u64,
    reflection: Option<Reflection<'a>>,
}

/// Returns a function that takes `items` by their places, which must ascend.
fn picker<T>(mut items: impl Iterator<Item = T>) -> impl FnMut(usize) -> Option<T> {
    let mut next = 0;
    move |place| items.nth(place - std::mem::replace(&mut next, place + 1))
}
