//! Finishing or discarding the models whose creator has gone.
//!
//! A node other than a model's first cannot tell by itself whether the first has confirmed it.

use super::Cluster;
use crate::protocol::{Answer, Ask, CreationState, ModelAsk, PendingPart, Survey};
use crate::{Error, NodeStatus};

impl Cluster {
    /// The state of each node, after what failed creations have left is reclaimed.
    pub fn read_statuses(&mut self) -> Result<Vec<NodeStatus>, Error> {
        let statuses = self.request_statuses()?;
        if statuses.iter().all(|status| status.unfinished.is_empty()) {
            return Ok(statuses);
        }
        let links = Vec::from_iter(0..self.links.len());
        let surveys = self.request_surveys(&links, "")?;
        self.resolve_pending_parts(&surveys)?;
        self.request_statuses()
    }

    /// One for each of `links`.
    pub fn request_surveys(&mut self, links: &[usize], name: &str) -> Result<Vec<Survey>, Error> {
        let answers = self.ask_each(links, |_| (Ask::Survey(name.to_owned()), &[]))?;
        let surveys = answers.into_iter().zip(links).map(|(answer, &link)| match answer {
            Answer::Surveyed(survey) => Ok(*survey),
            _ => Err(self.error(self.wrong_answer(link))),
        });
        surveys.collect()
    }

    /// Confirms or drops each unconfirmed part as its first node has decided, if that node is in
    /// the list. There is one of `surveys` for each link.
    pub fn resolve_pending_parts(&mut self, surveys: &[Survey]) -> Result<(), Error> {
        for (link, survey) in surveys.iter().enumerate() {
            for &PendingPart { id, first_node } in &survey.pending_parts {
                let Some(first) = surveys.iter().position(|it| it.node == first_node) else {
                    continue;
                };
                let query = |_| (Ask::Model(id, 0, ModelAsk::QueryCreation), &[][..]);
                let decision = match self.ask_each(&[first], query)?.pop() {
                    Some(Answer::Creation(CreationState::InProgress)) => continue,
                    Some(Answer::Creation(CreationState::Confirmed)) => || ModelAsk::Confirm,
                    Some(Answer::Creation(CreationState::Absent)) => || ModelAsk::Drop,
                    _ => return Err(self.error(self.wrong_answer(first))),
                };
                match self.ask_each(&[link], |_| (Ask::Model(id, 0, decision()), &[])) {
                    // The call in progress may be about another model.
                    Ok(_) | Err(Error::Refused(_)) => {}
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(())
    }

    fn request_statuses(&mut self) -> Result<Vec<NodeStatus>, Error> {
        let links = Vec::from_iter(0..self.links.len());
        let answers = self.ask_each(&links, |_| (Ask::Status, &[]))?.into_iter().enumerate();
        let statuses = answers.map(|(link, answer)| match answer {
            Answer::Status(json) => {
                serde_json::from_str(&json).map_err(|it| self.links[link].unreadable(it))
            }
            _ => Err(self.error(self.wrong_answer(link))),
        });
        statuses.collect()
    }
}
