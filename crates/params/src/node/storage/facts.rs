//! What a journal records: the outcome of decisions, so that replaying one decides nothing.

use ndwire_transport::Bytes;
use serde::{Deserialize, Serialize};

use crate::WorkerId;
use crate::compact;
use crate::node::leader::Fate;
use crate::node::services::Services;
use crate::piece::Header;
use crate::protocol::{Edit, Step, Ticket};

/// One change to a model. This and all types in it are stored: variants are only ever appended.
#[derive(Serialize, Deserialize)]
pub(in crate::node) enum Fact {
    Confirmed,
    /// Its values are in the record's message.
    Staged(Ticket, Option<WorkerId>, Edit, Vec<Header>),
    Step(Step),
    /// This and the rest are the first node's alone.
    Decided(Ticket, Fate),
    /// With its ticket and length, if it is kept for a later pass.
    Pushed(Option<WorkerId>, Option<(Ticket, usize)>),
    /// The next thing that was kept for the open pass has its turn.
    Due,
    Leaving(WorkerId),
    Joined(WorkerId),
    Expired,
}

/// The facts of the request that is being served.
#[derive(Default)]
pub(in crate::node) struct Notes {
    pub is_journalled: bool,
    /// The number of facts in the model's life.
    pub count: u64,
    /// The number of facts before these, and then these.
    record: Vec<u8>,
    message: Bytes,
}

impl Notes {
    pub fn add(&mut self, fact: &Fact, services: &mut Services) {
        if let (true, Some(storage)) = (self.is_journalled, &services.storage) {
            if self.record.is_empty() {
                storage.hold(&mut services.replies);
                compact::append(&self.count, &mut self.record);
            }
            compact::append(fact, &mut self.record);
        }
        self.count += 1;
    }

    /// Has the request itself recorded.
    pub fn attach(&mut self, message: &Bytes) {
        if self.is_journalled {
            self.message = message.clone();
        }
    }

    pub(super) fn take_record(&mut self) -> Option<(Vec<u8>, Bytes)> {
        (!self.record.is_empty())
            .then(|| (std::mem::take(&mut self.record), std::mem::take(&mut self.message)))
    }
}

/// The number of facts before those of a record, and those.
pub(super) fn decode(record: &[u8]) -> Result<(u64, Vec<Fact>), String> {
    let ((before, mut rest), mut facts) = (compact::take(record)?, Vec::new());
    while !rest.is_empty() {
        let fact;
        (fact, rest) = compact::take(rest)?;
        facts.push(fact);
    }
    Ok((before, facts))
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;

    use super::*;
    use crate::function::{Mapping, Operator};
    use crate::piece::Form;
    use crate::{Encoding, Init};

    /// The error for an unknown variant lists the others, in order.
    fn assert_starts_with<T: DeserializeOwned>(stored: &str) {
        let error = serde_json::from_str::<T>("\"?\"").err().expect("it has no such variant");
        let (error, stored) = (error.to_string(), Vec::from_iter(stored.split(' ')));
        let variants = Vec::from_iter(error.split('`').skip(3).step_by(2));
        assert!(variants.starts_with(&stored), "{variants:?} were {stored:?}");
    }

    /// Postcard stores a variant as its place, so one that moved would be replayed as another.
    #[test]
    fn the_variants_of_format_1_keep_their_places() {
        assert_starts_with::<Fact>(
            "Confirmed Staged Step Decided Pushed Due Leaving Joined Expired",
        );
        assert_starts_with::<Step>("Apply Keep Discard Publish LearningRate Read Send");
        assert_starts_with::<Edit>("Push Call LearningRate Leave Join");
        assert_starts_with::<Fate>("Accepted Abandoned");
        assert_starts_with::<Form>("None Operands Encoded PerRow Rows State");
        assert_starts_with::<Encoding>("Exact Bf16 F16 Threshold");
        assert_starts_with::<Operator>("add sub mul div min max set");
        assert_starts_with::<Mapping>(
            "Fill Scale Abs Sign Clip Round Floor Ceil Sqrt Exp Log Pow SoftThreshold",
        );
        assert_starts_with::<Init>(
            "zeros constant uniform normal xavier_uniform xavier_normal kaiming_uniform kaiming_normal",
        );
    }
}
