//! Whether ndwire is as far ahead as it should be.

use serde::Serialize;

use crate::figures::{Figure, Metric, median};

/// A paced contestant whose median is above this has fallen behind the rate, and is no floor.
const KEEPS_UP_US: f64 = 1000.0;

/// What ndwire must reach beside the best of some peers.
#[derive(Clone, Copy)]
pub enum Need {
    /// At least this many times better.
    Times(f64),
    /// At most this many times worse than a floor.
    Within(f64),
    /// Less than `each` slower for each of `calls`.
    ExtraMicros { each: f64, calls: u32 },
}

pub struct Target {
    ours: &'static str,
    metric: Metric,
    /// One of them is enough.
    ways: Vec<(Need, &'static [&'static str])>,
}

#[derive(Serialize)]
pub struct Verdict {
    pub contestant: &'static str,
    pub metric: Metric,
    /// `None` if that depends on a contestant that has not run.
    pub is_met: Option<bool>,
    pub account: String,
}

impl Target {
    pub fn new(metric: Metric, need: Need, peers: &'static [&'static str]) -> Self {
        Self { ours: "ndwire", metric, ways: vec![(need, peers)] }
    }

    pub fn or(mut self, need: Need, peers: &'static [&'static str]) -> Self {
        self.ways.push((need, peers));
        self
    }

    pub fn of(self, ours: &'static str) -> Self {
        Self { ours, ..self }
    }

    /// `None` if there is nothing to compare.
    pub fn judge(&self, figures: &[Figure], is_paced: bool) -> Option<Verdict> {
        let ours = median(figures, self.ours, self.metric)?;
        let ways = self
            .ways
            .iter()
            .map(|&(need, peers)| self.judge_way(ours, need, peers, figures, is_paced));
        let ways = Vec::from_iter(ways);
        let accounts = Vec::from_iter(ways.iter().flatten().map(|(_, account)| account.as_str()));
        let outcomes = Vec::from_iter(ways.iter().map(|way| way.as_ref().and_then(|it| it.0)));
        let is_met = outcomes.contains(&Some(true));
        (!accounts.is_empty()).then(|| Verdict {
            contestant: self.ours,
            metric: self.metric,
            is_met: (is_met || !outcomes.contains(&None)).then_some(is_met),
            account: accounts.join(", or "),
        })
    }

    fn judge_way(
        &self,
        ours: f64,
        need: Need,
        peers: &[&str],
        figures: &[Figure],
        is_paced: bool,
    ) -> Option<(Option<bool>, String)> {
        let ran = Vec::from_iter(
            peers.iter().filter_map(|&it| Some((it, median(figures, it, self.metric)?))),
        );
        let lead = |theirs| self.metric.advantage(ours, theirs);
        let &(best, theirs) = ran.iter().min_by(|a, b| lead(a.1).total_cmp(&lead(b.1)))?;
        let ratio = lead(theirs);
        let (holds, account) = match need {
            Need::Times(least) => {
                (ratio >= least, format!("{ratio:.2}x as fast as {best} (at least {least:.2})"))
            }
            Need::Within(_) if is_paced && median(figures, best, Metric::P50)? > KEEPS_UP_US => {
                (false, format!("no floor, as {best} fell behind the rate"))
            }
            Need::Within(most) => (
                1.0 / ratio <= most,
                format!("{:.2}x the time of {best} (at most {most:.2})", 1.0 / ratio),
            ),
            Need::ExtraMicros { each, calls } => {
                let extra = (ours - theirs) / f64::from(calls);
                (extra < each, format!("{extra:.2} us a call more than {best} (under {each:.2})"))
            }
        };
        // A peer that has not run might have been the best.
        Some(((!holds || ran.len() == peers.len()).then_some(holds), account))
    }
}

#[cfg(test)]
mod tests {
    use super::Metric::{Bytes, P50, P99};
    use super::Need::{ExtraMicros, Times, Within};
    use super::*;

    fn is_met(target: &Target, medians: &[(&'static str, Metric, f64)]) -> Option<bool> {
        let figures =
            medians.iter().map(|&(name, metric, it)| Figure::new(name, metric, vec![0.0, 1e9, it]));
        target.judge(&Vec::from_iter(figures), true)?.is_met
    }

    #[test]
    fn the_best_peer_decides_and_an_absent_one_leaves_it_open() {
        let target = Target::new(Bytes, Times(2.0), &["a", "b"]);
        let (ours, a) = (("ndwire", Bytes, 10.0), ("a", Bytes, 1.0));
        assert_eq!(is_met(&target, &[ours, a, ("b", Bytes, 5.0)]), Some(true));
        assert_eq!(is_met(&target, &[ours, a, ("b", Bytes, 6.0)]), Some(false));
        assert_eq!(is_met(&target, &[ours, ("b", Bytes, 6.0)]), Some(false));
        assert_eq!(is_met(&target, &[ours, a]), None);
    }

    #[test]
    fn a_floor_counts_only_while_it_keeps_the_rate() {
        let target = Target::new(P99, Times(2.0), &["a"]).or(Within(1.1), &["floor"]);
        let (ours, a) = (("ndwire", P99, 21.0), ("a", P99, 30.0));
        let with_floor =
            |p50, p99| is_met(&target, &[ours, a, ("floor", P50, p50), ("floor", P99, p99)]);
        assert_eq!(with_floor(10.0, 20.0), Some(true));
        assert_eq!(with_floor(10.0, 19.0), Some(false));
        assert_eq!(with_floor(5e4, 9e4), Some(false));
    }

    #[test]
    fn extra_time_is_shared_among_the_calls() {
        let target = Target::new(P50, ExtraMicros { each: 2.0, calls: 4 }, &["rust"]);
        assert_eq!(is_met(&target, &[("ndwire", P50, 8.0), ("rust", P50, 1.0)]), Some(true));
        assert_eq!(is_met(&target, &[("ndwire", P50, 10.0), ("rust", P50, 1.0)]), Some(false));
    }
}
