//! For each row, ndwire beside the strongest peer at its best tuning, whoever wins.

use std::fmt::Write;

use serde::Serialize;

use crate::contest::Standings;
use crate::contestants::{Contestant, Role};
use crate::figures::{Figure, Metric, median};
use crate::output::{describe, rounded};

#[derive(Serialize)]
pub struct Comparison {
    pub contestant: &'static str,
    pub metric: Metric,
    pub median: f64,
    pub peer: &'static str,
    pub peer_median: f64,
    /// Below 1 if the peer wins.
    pub ratio: f64,
}

/// One for each metric of each of ndwire's contestants. `figures` lacks those that failed.
pub fn compare_with_strongest(contestants: &[Contestant], figures: &[Figure]) -> Vec<Comparison> {
    let with_role = |role| contestants.iter().filter(move |it| it.role == role).map(|it| it.name);
    let compare = |ours: &Figure| {
        let comparisons = with_role(Role::Peer).filter_map(|peer| {
            let Figure { contestant, metric, .. } = *ours;
            let peer_median = median(figures, peer, metric)?;
            let ratio = metric.advantage(ours.median, peer_median);
            Some(Comparison { contestant, metric, median: ours.median, peer, peer_median, ratio })
        });
        comparisons.min_by(|a, b| a.ratio.total_cmp(&b.ratio))
    };
    let is_ours = |figure: &&Figure| with_role(Role::Subject).any(|it| it == figure.contestant);
    figures.iter().filter(is_ours).filter_map(compare).collect()
}

/// As Markdown.
pub fn format_table(rows: &[Standings]) -> String {
    let mut table = "| Row | Contestant | Median | Strongest peer | Its tuning | Ratio |\n\
        |---|---|---|---|---|---|\n"
        .to_owned();
    for Standings { row, entries, comparisons, .. } in rows {
        for Comparison { contestant, metric, median, peer, peer_median, ratio } in comparisons {
            let entry = entries.iter().find(|it| it.contestant == *peer);
            let tuning = entry.map(|it| describe(it.tuning)).unwrap_or_default();
            let (unit, loss) = (metric.unit(), if *ratio < 1.0 { " (loss)" } else { "" });
            let [median, peer_median, ratio] = [*median, *peer_median, *ratio].map(rounded);
            // Writing to a string cannot fail.
            let _ = writeln!(
                table,
                "| {row} | {contestant} | {median} {unit} | {peer} {peer_median} | {tuning} | {ratio}{loss} |"
            );
        }
    }
    table
}

#[cfg(test)]
mod tests {
    use peers_end::Medium::Udp;

    use super::*;
    use crate::contestants::{aeron_at_best_mtu, aeron_udp, ndwire, sockets, zeromq};

    #[test]
    fn each_metric_is_compared_with_its_strongest_peer_and_never_with_a_floor() {
        let contestants =
            [ndwire(Udp), aeron_udp(32), aeron_at_best_mtu(32), zeromq(32), sockets()];
        let medians = [
            ("ndwire", Metric::P50, 10.0),
            ("aeron", Metric::P50, 40.0),
            ("aeron-best-mtu", Metric::P50, 20.0),
            ("sockets", Metric::P50, 1.0),
            ("ndwire", Metric::P99, 100.0),
            ("aeron", Metric::P99, 50.0),
            ("aeron-best-mtu", Metric::P99, 200.0),
        ];
        let figures = medians.map(|(name, metric, it)| Figure::new(name, metric, vec![it]));
        let comparisons = compare_with_strongest(&contestants, &figures);
        let actual = Vec::from_iter(comparisons.iter().map(|it| (it.peer, it.ratio)));
        assert_eq!(actual, [("aeron-best-mtu", 2.0), ("aeron", 0.5)]);
    }
}
