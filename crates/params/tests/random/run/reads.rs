//! Pulls, functions that read, and followers.

use std::rc::Rc;

use ndwire_params::frame::Address;
use ndwire_params::function::{Aggregate, Dot, Equal, Statistic};
use ndwire_params::{Follower, RefusalKind, Version};

use super::Run;
use crate::cluster::PATIENCE;
use crate::compare::{assert_array, assert_figure, assert_refused, assert_version};
use crate::draw;
use crate::oracle::Sheet;

pub struct Watcher {
    follower: Follower,
    is_relayed: bool,
    has: Option<u64>,
    /// An earlier version, which later ones must leave alone.
    kept: Option<Version>,
}

impl Run<'_> {
    pub(super) fn read(&mut self) {
        let who = self.any_handle(|oracle, worker| oracle.answers(worker, false));
        let who = who.expect("a reader without an id never waits");
        match self.rng.u32(..10) {
            0..2 => self.pull(who),
            2..5 => self.read_selection(who),
            5..8 => self.aggregate(who),
            _ => self.compare_rows(who),
        }
    }

    fn pull(&mut self, who: usize) {
        let (tensor, name, _) = self.any_tensor();
        let only = self.rng.bool().then_some(tensor);
        self.record(who, format!("pull {only:?}"));
        let model = &mut self.handles[who].model;
        let version = if only.is_some() { model.pull_tensor(&name) } else { model.pull() }.unwrap();
        self.note_read(who, version.number());
        assert_version(&version, &self.oracle, only);
        for array in version.arrays() {
            assert!(!matches!(array.address(), Address::Rows(ids) if !ids.is_sorted()));
        }
        self.tally.note("pull", if only.is_some() { "one_tensor" } else { "all" });
        self.tally.note_if(self.handles[who].is_relayed, "pull", "relayed");
    }

    fn read_selection(&mut self, who: usize) {
        let (tensor, name, sheet) = self.any_tensor();
        let pick = draw::pick(&mut self.rng, &sheet);
        self.record(who, format!("read {name} {pick:?}"));
        let values = self.handles[who].model.read(&name, pick.selection()).unwrap();
        let sheet = self.sheet_as_read(who, tensor);
        assert_array(&values.array(&name), &sheet, &pick, self.handles[who].basis);
        self.tally.note("read", &pick);
    }

    fn aggregate(&mut self, who: usize) {
        use Statistic::{Amax, Amin, Asum, Max, Min, Nnz, Nrm2, Sum};
        let (tensor, name, sheet) = self.any_tensor();
        let statistic = draw::one_of(&mut self.rng, &[Sum, Asum, Min, Max, Amin, Amax, Nnz, Nrm2]);
        let pick = self.pick_or_whole(&sheet);
        self.record(who, format!("{statistic:?} of {name} {pick:?}"));
        let outcome = self.handles[who].model.call(&name, &Aggregate(statistic, pick.selection()));
        let sheet = self.sheet_as_read(who, tensor);
        match sheet.aggregate(statistic, &pick) {
            // A lagging relay may have a version whose rounding the oracle never saw.
            Some(_) if !sheet.is_exact() => return,
            Some(figure) => assert_figure(outcome.unwrap(), figure),
            None => assert_refused(outcome, RefusalKind::Mismatch),
        }
        self.tally.note("statistic", statistic);
        self.tally.note("aggregate", &pick);
    }

    fn compare_rows(&mut self, who: usize) {
        let (tensor, name, sheet) = self.any_tensor();
        let rows = [(); 2].map(|()| draw::row(&mut self.rng, &sheet));
        let [Some(left), Some(right)] = rows else { return };
        self.record(who, format!("dot and equal of {name} rows {left} and {right}"));
        let dot = self.handles[who].model.call(&name, &Dot(left, right)).unwrap();
        let sheet = self.sheet_as_read(who, tensor);
        if sheet.is_exact() {
            assert_figure(dot, sheet.dot(left, right));
            self.tally.note("rows", "dot");
        }
        let are_equal = self.handles[who].model.call(&name, &Equal(left, right)).unwrap();
        let sheet = self.sheet_as_read(who, tensor);
        if sheet.is_exact() {
            assert_eq!(are_equal, sheet.row(left) == sheet.row(right));
            self.tally.note_if(left != right, "rows", if are_equal { "equal" } else { "unequal" });
        }
    }

    /// A tensor in the version that the handle's last call has read.
    fn sheet_as_read(&mut self, who: usize, tensor: usize) -> Rc<Sheet> {
        let version = self.handles[who].model.version();
        self.note_read(who, version);
        self.oracle.versions[version as usize][tensor].clone()
    }

    /// The follower takes one version or all that are due. Now and then it is replaced.
    pub(super) fn follow(&mut self) {
        let (is_replaced, catches_up) = (draw::one_in(&mut self.rng, 10), self.rng.u32(..4) > 0);
        let (who, keeps) = (self.rng.usize(..self.handles.len()), self.rng.bool());
        let mut watcher = self.watcher.take().filter(|_| !is_replaced).unwrap_or_else(|| {
            self.record(who, "start to follow".to_owned());
            let handle = &self.handles[who];
            let follower = handle.model.follow().unwrap();
            Watcher { follower, is_relayed: handle.is_relayed, has: None, kept: None }
        });
        self.diary.entries.push(format!("follow from {:?}", watcher.has));
        while watcher.has < Some(self.oracle.version()) {
            let version = watcher.follower.next_version(PATIENCE).unwrap().expect("one is due");
            self.check_followed(&mut watcher, &version);
            let earlier = std::mem::replace(&mut watcher.kept, keeps.then_some(version));
            earlier.inspect(|earlier| assert_version(earlier, &self.oracle, None));
            if !catches_up {
                break;
            }
        }
        self.watcher = Some(watcher);
    }

    /// After a drop, it may still get versions of the old model, but none of a new one.
    pub(super) fn see_follower_fail(&mut self) {
        let Some(mut watcher) = self.watcher.take() else { return };
        self.diary.entries.push(format!("follow the dropped model from {:?}", watcher.has));
        let end = loop {
            match watcher.follower.next_version(PATIENCE) {
                Ok(Some(version)) => self.check_followed(&mut watcher, &version),
                end => break end,
            }
        };
        assert_refused(end, RefusalKind::UnknownModel);
        self.tally.note("follower", "dropped");
    }

    fn check_followed(&mut self, watcher: &mut Watcher, version: &Version) {
        assert_version(version, &self.oracle, None);
        if let Some(had) = watcher.has.replace(version.number()) {
            assert_eq!(version.number(), had + 1 + version.skipped());
        }
        let len: usize = version.arrays().map(|array| array.bytes().len()).sum();
        self.tally
            .note("follower", if version.received_len() < len / 2 { "delta" } else { "whole" });
        self.tally.note_if(watcher.is_relayed, "follower", "relayed");
    }
}
