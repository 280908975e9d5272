//! Processes on one host.

use std::fs;
use std::time::{Duration, Instant};

use ndwire_testkit::free_address;
use rustix::process::Signal;

use crate::ticker::{PATIENCE, Ticker};

fn ipc() -> String {
    format!("ipc://test-{}", ndwire_transport::random_id())
}

/// Open descriptors, and mappings of shared memory.
fn holdings(ticker: &Ticker) -> [usize; 2] {
    let maps = fs::read_to_string(ticker.path("maps")).unwrap();
    [fs::read_dir(ticker.path("fd")).unwrap().count(), maps.matches("memfd:ndwire").count()]
}

fn resident_mib(ticker: &Ticker) -> usize {
    fs::read_to_string(ticker.path("statm"))
        .unwrap()
        .split(' ')
        .nth(1)
        .unwrap()
        .parse::<usize>()
        .unwrap()
        / 256
}

#[test]
fn fifty_kills_of_either_side_leave_nothing_behind_and_nobody_stuck() {
    let (sends, mut rng) = ("--send 3000000 --pause 0", fastrand::Rng::with_seed(1));
    for (survivor_flags, victim_flags) in [("", sends), (sends, "")] {
        let channel = ipc();
        let (mut survivor, mut after_first) = (Ticker::start(&channel, survivor_flags), None);
        for _ in 0..50 {
            let mut victim = Ticker::start(&channel, victim_flags);
            victim.expect_flow(2);
            std::thread::sleep(Duration::from_micros(rng.u64(..3000)));
            drop(victim);
            assert_eq!(
                survivor.expect("lost"),
                "lost its process ended without closing the stream"
            );
            after_first.get_or_insert_with(|| holdings(&survivor));
        }
        // A publisher keeps a few free segments, and a subscriber nothing.
        let (most_mappings, start) =
            (if survivor_flags.is_empty() { 0 } else { 12 }, Instant::now());
        while !matches!(holdings(&survivor), [fds, maps] if fds <= after_first.unwrap()[0] && maps <= most_mappings)
        {
            assert!(start.elapsed() < PATIENCE, "{:?} after {after_first:?}", holdings(&survivor));
        }
        drop(survivor);
        assert!(
            !fs::read_to_string("/proc/net/unix").unwrap().contains(&channel["ipc://".len()..])
        );
    }
}

#[test]
fn a_latest_subscriber_that_is_stopped_holds_up_nobody_and_counts_what_it_skipped() {
    for channel in
        [ipc(), format!("fanout://{}", free_address()), format!("udp://{}", free_address())]
    {
        let mut publisher = Ticker::start(&channel, "--send 1000000 --pause 1");
        let mut viewer = Ticker::start(&channel, "--latest");
        let mut recorder = (!channel.starts_with("udp")).then(|| Ticker::start(&channel, ""));
        recorder.iter_mut().chain([&mut viewer]).for_each(|it| it.expect_flow(20));
        viewer.signal(Signal::STOP);
        // With a recorder the stream goes on past the timeout. Without one, nobody would be left.
        publisher.expect_flow(if recorder.is_some() { 2500 } else { 200 });
        viewer.signal(Signal::CONT);
        viewer.expect_flow(50);
        recorder.iter_mut().for_each(|recorder| recorder.expect_flow(10));
        assert!(
            viewer.skipped >= 180 && viewer.losses.is_empty() && publisher.losses.is_empty(),
            "{channel}: {:?}",
            viewer.losses
        );
        assert!(recorder.is_none_or(|it| it.skipped == 0 && it.losses.is_empty()));
        assert!(resident_mib(&publisher) < 100 && resident_mib(&viewer) < 100, "{channel}");
    }
}
