//! Two hosts, with datagrams of wire size between them.

use std::thread::sleep;
use std::time::Duration;

use ndwire_testkit::{Faults, Host, Hosts, Wiring};
use rustix::process::Signal;

use crate::ticker::{Ticker, command};

const SENDS: &str = "--send 20000";
/// The publisher is on the left.
const CHANNELS: [&str; 3] =
    ["udp://10.0.0.2:7000", "fanout://10.0.0.1:7000", "udp://239.1.2.3:7000"];
const PAST_THE_TIMEOUT: Duration = Duration::from_secs(3);

fn start(host: &Host, channel: &str, flags: &str) -> Ticker {
    host.run(|| Ticker::start(channel, &format!("--plaintext {flags}")))
}

/// Runs `test` on a flowing stream of each kind, and checks that the stream flows afterwards.
/// `test` is given the publisher and the subscriber, and so is `check` after that.
fn on_each_channel(test: fn(&Hosts, &str, &mut [Ticker; 2]), check: fn(&[Ticker; 2])) {
    std::thread::scope(|scope| {
        for channel in CHANNELS {
            scope.spawn(move || {
                let hosts = Hosts::new(Wiring::Direct, false);
                let mut ends =
                    [start(&hosts.left, channel, SENDS), start(&hosts.right, channel, "")];
                ends[1].expect_flow(20);
                test(&hosts, channel, &mut ends);
                ends[1].expect_flow(400);
                ends[0].expect_flow(1);
                check(&ends);
            });
        }
    });
}

fn nothing_was_lost(ends: &[Ticker; 2]) {
    assert!(
        ends.iter().all(|end| end.losses.is_empty() && end.skipped == 0),
        "{:?}",
        ends.each_ref().map(|end| &end.losses)
    );
}

fn both_were_told(ends: &[Ticker; 2]) {
    assert!(
        ends.iter().all(|end| !end.losses.is_empty()),
        "{:?}",
        ends.each_ref().map(|end| &end.losses)
    );
}

macro_rules! root_tests {
    ($(fn $name:ident() $body:block)*) => {$(
        #[test]
        #[ignore = "needs root, for test hosts; tools/test --all runs it"]
        fn $name() $body
    )*};
}

root_tests! {
    fn a_tenth_of_the_packets_lost_loses_no_message() {
        on_each_channel(|hosts, _, _| hosts.drop_percent(10), nothing_was_lost);
    }

    fn a_partition_that_heals_before_the_timeout_loses_nothing() {
        on_each_channel(|hosts, _, _| partition(hosts, Duration::from_millis(700)), nothing_was_lost);
    }

    fn a_partition_that_heals_after_the_timeout_is_reported_on_both_sides() {
        on_each_channel(|hosts, _, _| partition(hosts, PAST_THE_TIMEOUT), both_were_told);
    }

    fn a_subscriber_that_is_paused_past_the_timeout_is_told_and_resumes() {
        on_each_channel(|_, _, [_, subscriber]| pause(subscriber), both_were_told);
    }

    fn a_publisher_that_is_paused_past_the_timeout_resumes() {
        let was_told = |[_, subscriber]: &[Ticker; 2]| assert_eq!(subscriber.losses.len(), 1);
        on_each_channel(|_, _, [publisher, _]| pause(publisher), was_told);
    }

    fn a_restarted_subscriber_is_reported_and_the_stream_resumes() {
        on_each_channel(|hosts, channel, ends| restart(&hosts.right, channel, "", ends, 1), |_| ());
    }

    fn a_restarted_publisher_is_reported_and_the_stream_resumes() {
        on_each_channel(|hosts, channel, ends| restart(&hosts.left, channel, SENDS, ends, 0), |_| ());
    }

    fn a_step_of_the_wall_clock_changes_nothing() {
        let (hosts, offset) = (Hosts::new(Wiring::Direct, false), tempfile::NamedTempFile::new().unwrap());
        std::fs::write(&offset, "+0").unwrap();
        let mut ends = [(&hosts.left, SENDS), (&hosts.right, "")].map(|(host, flags)| {
            let mut command = command(CHANNELS[0], &format!("--plaintext {flags}"));
            command.env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1");
            command.env("FAKETIME_TIMESTAMP_FILE", offset.path());
            command.envs([("FAKETIME_NO_CACHE", "1"), ("FAKETIME_DONT_FAKE_MONOTONIC", "1")]);
            host.run(|| Ticker::run(&mut command))
        });
        for step in ["+0", "+30d", "-30d"] {
            std::fs::write(&offset, step).unwrap();
            ends.iter_mut().for_each(|end| end.expect_flow(200));
        }
        let maps = std::fs::read_to_string(ends[0].path("maps")).unwrap();
        assert!(maps.contains("libfaketime"), "the clock was not faked");
        nothing_was_lost(&ends);
    }

    fn a_path_that_drops_long_datagrams_is_named() {
        let hosts = Hosts::new(Wiring::Direct, false);
        let mut publisher = start(&hosts.left, CHANNELS[0], SENDS);
        let mut subscriber = start(&hosts.right, CHANNELS[0], "");
        subscriber.expect_flow(20);
        hosts.drop_matching("meta length gt 1300");
        assert!(publisher.expect("lost").contains("set a smaller mtu"), "{:?}", publisher.losses);
        subscriber.expect("lost");
    }

    fn a_link_with_a_small_mtu_carries_everything() {
        let shrink = |hosts: &Hosts, _: &str, _: &mut [Ticker; 2]| hosts.left.shell("ip link set eth0 mtu 1280");
        on_each_channel(shrink, nothing_was_lost);
    }

    fn a_long_path_and_a_small_buffer_carry_large_messages_and_the_log_names_the_sysctl() {
        let hosts = Hosts::new(Wiring::Switched, false);
        let faults = Faults { delay: Duration::from_millis(10), ..Faults::default() };
        let relay = hosts.switch.relay(hosts.right.address(7000), faults);
        let mut subscriber = start(&hosts.right, "aeron:udp?endpoint=10.0.0.2:7000|so-rcvbuf=208k", "");
        let _publisher = start(&hosts.left, &format!("udp://{}", relay.address()), "--send 5000000");
        subscriber.expect("sysctl -w net.core.rmem_max");
        subscriber.expect("got 2 0");
        assert!(subscriber.losses.is_empty());
    }
}

fn partition(hosts: &Hosts, span: Duration) {
    hosts.drop_percent(100);
    sleep(span);
    hosts.drop_percent(0);
}

fn pause(ticker: &Ticker) {
    ticker.signal(Signal::STOP);
    sleep(PAST_THE_TIMEOUT);
    ticker.signal(Signal::CONT);
}

fn restart(host: &Host, channel: &str, flags: &str, ends: &mut [Ticker; 2], side: usize) {
    ends[side].signal(Signal::KILL);
    sleep(Duration::from_millis(200));
    ends[side] = start(host, channel, flags);
    ends[1 - side].expect("lost");
}
