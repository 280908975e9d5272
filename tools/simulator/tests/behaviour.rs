//! What the protocol promises, in virtual time. `run` itself checks order, content and that no
//! message is missing without a report.

use std::time::Duration;

use ndwire_protocol::{FlowControl, LossCause};
use ndwire_simulator::{Incident, Keying, Outcome, Scenario, Topology, Want, run};
use ndwire_testkit::{Bottleneck, Faults};

const EARLY: Duration = Duration::from_micros(700);

fn with_incident(incident: Incident) -> Outcome {
    run(&Scenario { incidents: vec![(EARLY, incident)], ..Scenario::default() })
}

fn partition(seconds: u64) -> Incident {
    Incident::Partition { forward: true, backward: true, span: Duration::from_secs(seconds) }
}

fn assert_lossless(outcome: &Outcome, messages: u64) {
    assert!(outcome.delivered.iter().all(|&count| count == messages), "{outcome:?}");
    assert_eq!((&outcome.publisher_losses, &outcome.subscriber_losses), (&vec![], &vec![]));
}

#[test]
fn a_fixed_set_of_seeds_keeps_every_promise() {
    let delivered: u64 = (0..2000).flat_map(|seed| run(&Scenario::from_seed(seed)).delivered).sum();
    assert!(delivered > 200_000, "{delivered}");
}

#[test]
fn a_clean_link_needs_no_repair() {
    let outcome = run(&Scenario { publishers: 3, ..Scenario::default() });
    assert_lossless(&outcome, 600);
    assert_eq!(outcome.repaired_bytes, 0);
}

#[test]
fn a_hostile_link_loses_nothing() {
    for stock in [false, true] {
        let faults = Faults::HOSTILE;
        let outcome = run(&Scenario { publishers: 3, faults, stock, ..Scenario::default() });
        assert_lossless(&outcome, 600);
        assert!(outcome.repaired_bytes > 0);
    }
}

#[test]
fn a_keyed_stream_loses_nothing_to_a_meddler_while_its_keys_change() {
    let keying = Some(Keying { datagrams_per_key: 100, meddling: 0.3 });
    for topology in [Topology::Unicast, Topology::Fanout] {
        let faults = Faults::HOSTILE;
        assert_lossless(&run(&Scenario { topology, keying, faults, ..Scenario::default() }), 200);
    }
}

#[test]
fn messages_larger_than_the_log_and_the_term_arrive_whole() {
    let small = Scenario { term_len: 64 << 10, log_len: 64 << 10, ..Scenario::default() };
    let faults = Faults::HOSTILE;
    assert_lossless(&run(&Scenario { messages: 5, longest_message: 3 << 20, faults, ..small }), 5);
}

#[test]
fn a_lost_tail_costs_round_trips_and_not_a_heartbeat_interval() {
    let mut repaired = 0;
    for seed in 0..200 {
        let default = Scenario::default();
        let faults = Faults { loss: 0.05, ..default.faults };
        let outcome =
            run(&Scenario { seed, messages: 1, longest_message: 1000, faults, ..default });
        assert!(outcome.last_delivery < Duration::from_millis(10), "{seed}: {outcome:?}");
        repaired += u32::from(outcome.repaired_bytes > 0);
    }
    assert!(repaired >= 3, "only {repaired} runs lost their message");
}

#[test]
fn repairs_stay_near_the_loss_rate_on_a_long_path() {
    let faults = Faults { loss: 0.02, delay: Duration::from_millis(10), ..Faults::default() };
    let outcome = run(&Scenario { faults, messages: 1000, ..Scenario::default() });
    assert!(outcome.repaired_bytes * 100 < outcome.sent_bytes * 3, "{outcome:?}");
}

#[test]
fn a_user_who_computes_for_a_minute_loses_nothing() {
    let outcome = with_incident(Incident::UserPause(Duration::from_secs(60)));
    assert_lossless(&outcome, 200);
    assert!(outcome.last_delivery >= Duration::from_secs(60), "the publisher was not held back");
}

#[test]
fn a_partition_shorter_than_the_timeout_loses_nothing() {
    assert_lossless(&with_incident(partition(8)), 200);
}

#[test]
fn a_long_partition_is_reported_on_both_sides_and_the_stream_resumes() {
    let outcome = with_incident(partition(15));
    let silent = vec![LossCause::Silent(Duration::from_secs(10))];
    assert_eq!((&outcome.publisher_losses, &outcome.subscriber_losses), (&silent, &silent));
    assert!(outcome.last_delivery >= Duration::from_secs(15));
}

#[test]
fn a_subscriber_that_was_stopped_learns_that_it_was_evicted() {
    let outcome = with_incident(Incident::SubscriberPause(Duration::from_secs(30)));
    assert_eq!(outcome.subscriber_losses, [LossCause::Evicted]);
}

#[test]
fn a_restarted_subscriber_is_noticed_without_a_timeout() {
    let outcome = with_incident(Incident::SubscriberRestart);
    assert_eq!(outcome.publisher_losses, [LossCause::Rejoined]);
    assert!(outcome.last_delivery < Duration::from_millis(100));
}

#[test]
fn a_subscriber_that_leaves_early_is_a_loss_to_the_publisher() {
    let outcome = with_incident(Incident::SubscriberLeave);
    let message_count = outcome.untaken_counts[0];
    assert_eq!(outcome.publisher_losses, [LossCause::NotTaken { message_count }]);
}

#[test]
fn both_ends_count_the_messages_that_a_leaving_subscriber_has_not_taken() {
    let incidents = vec![
        (Duration::ZERO, Incident::UserPause(Duration::from_secs(60))),
        (Duration::from_secs(1), Incident::SubscriberLeave),
    ];
    for topology in TOPOLOGIES {
        for acknowledges_manually in [false, true] {
            // 64 of them are in the inbox, and the others in the publisher's log.
            let outcome = run(&Scenario {
                topology,
                acknowledges_manually,
                messages: 100,
                longest_message: 2000,
                incidents: incidents.clone(),
                ..Scenario::default()
            });
            assert_eq!(outcome.publisher_losses, [LossCause::NotTaken { message_count: 100 }]);
            assert_eq!(outcome.untaken_counts, [100]);
        }
    }
}

#[test]
fn a_flush_waits_for_manual_acknowledgements() {
    let pause = Duration::from_secs(30);
    for topology in TOPOLOGIES {
        for acknowledges_manually in [false, true] {
            let outcome = run(&Scenario {
                topology,
                acknowledges_manually,
                messages: 10,
                faults: Faults::HOSTILE,
                incidents: vec![(Duration::ZERO, Incident::UserPause(pause))],
                ..Scenario::default()
            });
            assert_lossless(&outcome, 10);
            assert_eq!(outcome.flushed_at[0] >= pause, acknowledges_manually);
        }
    }
}

#[test]
fn an_address_change_of_the_connecting_end_loses_nothing() {
    for topology in [Topology::Unicast, Topology::Fanout] {
        for keying in [None, Some(Keying { datagrams_per_key: 1000, meddling: 0.1 })] {
            let incidents = vec![(EARLY * 3, Incident::AddressChange)];
            let outcome = run(&Scenario { topology, keying, incidents, ..Scenario::default() });
            assert_lossless(&outcome, 200);
            assert!(outcome.flushed_at[0] < Duration::from_secs(1), "{outcome:?}");
        }
    }
}

#[test]
fn cancelled_messages_are_never_delivered() {
    let outcome = run(&Scenario { cancel_chance: 1.0, ..Scenario::default() });
    assert_lossless(&outcome, 0);
    assert!(outcome.sent_bytes > 100_000);
}

const TOPOLOGIES: [Topology; 3] = [Topology::Unicast, Topology::Fanout, Topology::Multicast];

/// The first of three subscribers wants `first`, and is struck by `incident`.
fn group(topology: Topology, first: Want, incident: Incident) -> Scenario {
    let (subscribers, incidents) =
        (vec![first, Want::Everything, Want::Everything], vec![(EARLY * 4, incident)]);
    Scenario { topology, subscribers, awaited: 3, messages: 1000, incidents, ..Scenario::default() }
}

#[test]
fn every_subscriber_that_was_waited_for_gets_every_message() {
    for topology in TOPOLOGIES {
        let scenario =
            group(topology, Want::Everything, Incident::UserPause(Duration::from_secs(30)));
        assert_lossless(
            &run(&Scenario { faults: Faults::HOSTILE, messages: 200, ..scenario }),
            200,
        );
    }
}

#[test]
fn max_and_tagged_flow_control_leave_a_slow_subscriber_behind_and_say_so() {
    for (topology, flow_control) in
        TOPOLOGIES.into_iter().zip([FlowControl::Max, FlowControl::Tagged(1), FlowControl::Max])
    {
        let scenario =
            group(topology, Want::Everything, Incident::SubscriberPause(Duration::from_secs(5)));
        let outcome = run(&Scenario { flow_control, log_len: 2 << 20, ..scenario });
        assert!(
            outcome.flushed_at[0] < Duration::from_secs(1) && outcome.delivered[1] == 1000,
            "{outcome:?}"
        );
        assert_eq!(outcome.publisher_losses, [LossCause::FellBehind]);
        assert_eq!(outcome.subscriber_losses.len(), 1);
    }
}

#[test]
fn a_stopped_latest_subscriber_holds_up_nobody_and_knows_what_it_skipped() {
    for topology in TOPOLOGIES {
        for seconds in [5, 15] {
            let scenario = group(
                topology,
                Want::Latest,
                Incident::SubscriberPause(Duration::from_secs(seconds)),
            );
            let outcome = run(&Scenario {
                longest_message: 100_000,
                log_len: 2 << 20,
                longest_pause: Duration::from_millis(40),
                ..scenario
            });
            assert!(outcome.flushed_at[0] < Duration::from_secs(22), "{outcome:?}");
            assert_eq!(outcome.delivered[1..], [1000, 1000]);
            assert!(
                outcome.skipped[0] > 50 && outcome.delivered[0] + outcome.skipped[0] == 1000,
                "{outcome:?}"
            );
            assert_eq!((outcome.publisher_losses, outcome.subscriber_losses), (vec![], vec![]));
        }
    }
}

fn through(bottleneck: Bottleneck, delay: Duration) -> Scenario {
    let faults = Faults { bottleneck: Some(bottleneck), delay, ..Faults::default() };
    Scenario {
        faults,
        longest_message: 1 << 20,
        window: 2 << 20,
        log_len: 4 << 20,
        term_len: 16 << 20,
        ..Scenario::default()
    }
}

#[test]
fn a_latest_subscriber_on_a_slow_path_never_starves_for_large_messages() {
    let slow =
        through(Bottleneck { bytes_per_s: 10e6, queue_len: 100_000 }, Duration::from_millis(1));
    let outcome = run(&Scenario {
        subscribers: vec![Want::Latest],
        longest_pause: Duration::from_millis(10),
        ..slow
    });
    assert!(
        (5..100).contains(&outcome.delivered[0])
            && outcome.delivered[0] + outcome.skipped[0] == 200,
        "{outcome:?}"
    );
}

#[test]
fn publishers_fill_a_bottleneck_evenly_and_resend_little() {
    let bottleneck = Bottleneck { bytes_per_s: 125e6, queue_len: 64 << 10 };
    for (publishers, delay_us) in [(1, 20), (1, 2000), (16, 20)] {
        let scenario = through(bottleneck, Duration::from_micros(delay_us));
        let outcome = run(&Scenario {
            publishers,
            messages: 2000 / publishers as u64,
            longest_message: 100_000,
            ..scenario
        });
        let rate = outcome.sent_bytes as f64 / outcome.last_delivery.as_secs_f64();
        let first_done = *outcome.flushed_at.iter().min().unwrap();
        assert!(rate > 0.85 * bottleneck.bytes_per_s, "{rate} {outcome:?}");
        assert!(
            outcome.repaired_bytes * (if publishers > 1 { 6 } else { 20 }) < outcome.sent_bytes,
            "{outcome:?}"
        );
        assert!(first_done > outcome.last_delivery / 2, "{outcome:?}");
    }
}

#[test]
fn a_path_that_drops_long_datagrams_is_named() {
    let default = Scenario::default();
    let outcome = run(&Scenario {
        faults: Faults { longest: Some(1200), ..default.faults },
        messages: 3,
        ..default
    });
    assert_eq!(outcome.publisher_losses, [LossCause::NarrowPath { mtu: 1408 }]);
    assert_eq!(outcome.subscriber_losses, outcome.publisher_losses);
    assert!(outcome.flushed_at[0] < Duration::from_secs(11));
}
