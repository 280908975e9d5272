//! Tells relays when the learning rate changes, which publishes no version.

use ndwire_transport::Source;

use super::{Leader, Leading};
use crate::node::replies::Asker;
use crate::node::shard::Shard;
use crate::protocol::Answer;

#[derive(Default)]
pub(super) struct LearningRate {
    /// That of the upstream model, on a relay. Its copy has no rule.
    upstream: Option<f64>,
    /// Each with the rate that it knows. One answer per request bounds what a stopped one is sent.
    watchers: Vec<(Asker, f64)>,
}

impl LearningRate {
    pub fn remove_watcher(&mut self, connection: &Source) {
        self.watchers.retain(|(asker, _)| asker.connection != *connection);
    }
}

impl Leader {
    pub fn learning_rate(&self, shard: &Shard) -> Option<f64> {
        self.learning_rate.upstream.or(shard.updater.parameters().learning_rate())
    }
}

impl Leading<'_> {
    pub fn watch_learning_rate(&mut self, asker: Asker, known_rate: f64) {
        self.leader.learning_rate.remove_watcher(&asker.connection);
        self.leader.learning_rate.watchers.push((asker, known_rate));
        self.answer_learning_rate_watchers();
    }

    pub fn set_upstream_learning_rate(&mut self, rate: Option<f64>) {
        self.leader.learning_rate.upstream = rate;
        self.answer_learning_rate_watchers();
    }

    pub(super) fn answer_learning_rate_watchers(&mut self) {
        let Some(rate) = self.leader.learning_rate(self.shard) else { return };
        let watchers = &mut self.leader.learning_rate.watchers;
        for (asker, _) in watchers.extract_if(.., |(_, known_rate)| *known_rate != rate) {
            self.services.replies.send(asker, Answer::LearningRate(rate));
        }
    }
}
