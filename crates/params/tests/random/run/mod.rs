//! The life of one model: each operation is done to the nodes and to the oracle.

mod edits;
mod lifecycle;
mod pushes;
mod reads;
mod refusals;

use std::rc::Rc;

use fastrand::Rng;
use ndwire_params::{Client, Model};

use self::reads::Watcher;
use crate::cluster::Cluster;
use crate::oracle::{Encoder, Oracle, Sheet};
use crate::tally::Tally;
use crate::{compare, draw};

const NAME: &str = "model";

/// A client's handle, and what the oracle knows of it.
struct Handle {
    model: Model,
    worker: Option<usize>,
    is_relayed: bool,
    /// The version that it last read.
    basis: u64,
    encoder: Encoder,
}

/// Says what led up to a failure.
struct Diary {
    heading: String,
    entries: Vec<String>,
}

impl Drop for Diary {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}\nThe last of these failed:\n{}", self.heading, self.entries.join("\n"));
        }
    }
}

pub struct Run<'a> {
    diary: Diary,
    cluster: &'a Cluster,
    tally: &'a mut Tally,
    rng: Rng,
    oracle: Oracle,
    owner: Client,
    /// Has no worker id and takes no relay, so it always gets the newest version at once.
    observer: Model,
    /// One for each worker, then one without an id.
    handles: Vec<Handle>,
    watcher: Option<Watcher>,
    /// The newest version that has passed through the relay.
    relayed_version: u64,
}

impl Run<'_> {
    pub fn operate(&mut self) {
        let who = self.rng.usize(..self.handles.len());
        match self.rng.u32(..100) {
            0..32 => self.push(),
            32..34 => self.repeat_push(who),
            34..37 => self.change_encoding(who),
            37..39 => self.change_rate(who),
            39..43 => self.leave_or_join(who),
            43..45 => self.reconnect(who),
            45..50 => self.refuse(who),
            50..71 => self.edit(who),
            71..90 => self.read(),
            90..97 => self.follow(),
            97..99 => self.follow_crossing_edits(who),
            _ => self.create_again(),
        }
        // A read after every operation would hide what goes wrong only between two updates.
        if draw::one_in(&mut self.rng, 8) || !self.oracle.sheets().iter().all(|it| it.is_exact()) {
            self.observe();
        }
    }

    /// Compares the newest version, which is exact in the oracle afterwards.
    fn observe(&mut self) {
        let version = self.observer.pull().unwrap();
        assert_eq!(version.number(), self.oracle.version());
        compare::assert_version(&version, &self.oracle, None);
        for (array, sheet) in version.arrays().zip(self.oracle.versions.last_mut().unwrap()) {
            if !sheet.is_exact() {
                compare::adopt(&array, Rc::make_mut(sheet));
            }
        }
    }

    fn record(&mut self, who: usize, operation: String) {
        let Handle { worker, is_relayed, .. } = self.handles[who];
        let (version, way) = (self.oracle.version(), if is_relayed { " relayed" } else { "" });
        self.diary.entries.push(format!("at version {version}, {worker:?}{way}: {operation}"));
    }

    /// After an update that was acknowledged, and that the oracle has taken too.
    fn acknowledge(&mut self, who: usize) {
        let Handle { model, worker, is_relayed, .. } = &self.handles[who];
        assert_eq!(model.version(), self.oracle.version());
        if let &Some(worker) = worker {
            assert_eq!(model.next_pass(), self.oracle.next_pass(worker));
        }
        if *is_relayed {
            self.relayed_version = self.oracle.version();
        }
    }

    /// After a read of this version. Only a relay may be behind, and it never goes back.
    fn note_read(&mut self, who: usize, version: u64) {
        let (handle, newest) = (&mut self.handles[who], self.oracle.version());
        let due = if handle.is_relayed { self.relayed_version } else { newest }..=newest;
        assert!(due.contains(&version), "it read version {version}, not one of {due:?}");
        handle.basis = version;
        if handle.is_relayed {
            self.relayed_version = version;
        }
    }

    /// The place, the name and the newest values of one of the tensors.
    fn any_tensor(&mut self) -> (usize, String, Rc<Sheet>) {
        let tensor = self.rng.usize(..self.oracle.spec.tensors.len());
        (
            tensor,
            self.oracle.spec.tensors[tensor].name.clone(),
            self.oracle.sheets()[tensor].clone(),
        )
    }

    fn any_handle(&mut self, suits: impl Fn(&Oracle, Option<usize>) -> bool) -> Option<usize> {
        let suits = |&who: &usize| suits(&self.oracle, self.handles[who].worker);
        let suitable = Vec::from_iter((0..self.handles.len()).filter(suits));
        self.rng.choice(suitable)
    }
}
