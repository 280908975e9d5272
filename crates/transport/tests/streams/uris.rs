//! Aeron's channel URIs.

use std::assert_matches;

use ndwire_transport::{Channel, OfferError, OpenError, Publication, SessionId, Subscription};

use crate::support::*;

#[test]
fn a_parameter_that_is_wrong_or_not_supported_is_named() {
    for (parameters, cause) in [
        ("endpoint=localhost:1|mut=1408", "mut=1408: Aeron 1.54 has no parameter of this name"),
        ("endpoint=localhost:1|ats=true", "Aeron Transport Security"),
        ("endpoint=localhost:1|channel-snd-ts-offset=reserved", "timestamps"),
        ("endpoint=localhost:1|response-correlation-id=7", "response channels"),
        ("endpoint=localhost:1|session-id=tag:7", "by its tag"),
        ("tags=7", "by its tags"),
        ("endpoint=localhost:1|sparse=yes", "sparse=yes"),
        ("endpoint=localhost:1|so-tos=256", "so-tos=256"),
        ("endpoint=localhost:1|mtu=8x", "mtu=8x"),
        ("endpoint=localhost:1|term-length=99999999999g", "too large"),
        ("endpoint=localhost:1|linger=5 s", "linger=5 s"),
        ("endpoint=localhost:1|reliable=no", "reliable=no"),
        ("endpoint=localhost:1|ttl=256", "ttl=256"),
        ("endpoint=localhost:1|interface=eth0", "interface=eth0"),
        ("endpoint=localhost:1|fc=min,x:1", "fc=min,x:1"),
        ("endpoint=localhost:1|mtu", "name=value"),
        ("endpoint=localhost", "HOST:PORT"),
        (
            "control-mode=response|control=localhost:1",
            "control-mode=response: it needs response channels",
        ),
        ("control-mode=dynamic", "needs control"),
        ("mtu=1408", "needs endpoint"),
    ] {
        let error = format!("aeron:udp?{parameters}").parse::<Channel>().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert!("aeron:ipc".parse::<Channel>().unwrap_err().to_string().contains("ipc://NAME"));
}

#[test]
fn unicast_takes_its_settings_from_the_uri() {
    let uri = "aeron:udp?endpoint=localhost:0|alias=frames|mtu=8K|term-length=64k|session-id=-42|linger=250ms\
               |so-sndbuf=2m|so-rcvbuf=0|rcv-wnd=100000|reliable=true|tether=true|interface=127.0.0.0/8|ttl=4";
    let mut subscription = Place::new(uri).subscribe();
    let mut publication = Place::new(&subscription.channel().to_string()).publish();
    assert_eq!(publication.max_in_place_len(), 8192 - 32);
    assert_eq!(next_event(&mut subscription).peer.session, SessionId(-42));
    send_all(&mut publication, &[10, 1 << 20]);
    expect_all(&mut subscription, &[10, 1 << 20]);
}

#[test]
fn parameters_that_need_no_action_are_accepted() {
    let uri = "aeron:udp?endpoint=127.0.0.1:0|sparse=true|ssc=false|tags=1001,1002|pub-wnd=1m|eos=false\
               |group=true|rejoin=false|cc=cubic|ats=false|nak-delay=100us|max-resend=32|stream-id=1\
               |untethered-window-limit-timeout=5s|untethered-linger-timeout=1s|interface={lo}\
               |untethered-resting-timeout=10s|response-endpoint=localhost:1|init-term-id=7|term-id=7\
               |term-offset=0";
    for flow_control in ["tagged", "tagged,t:100ms", "max,rrwm:4"] {
        let mut subscription = Place::new(&format!("{uri}|fc={flow_control}")).subscribe();
        let mut publication = Place::new(&subscription.channel().to_string()).publish();
        send_all(&mut publication, &[10]);
        expect_all(&mut subscription, &[10]);
    }
}

#[test]
fn a_start_position_or_another_stream_id_is_refused_when_it_is_opened() {
    let uri = "aeron:udp?endpoint=127.0.0.1:0|init-term-id=7|term-id=8|term-offset=64|stream-id=1";
    let subscription = Subscription::open(uri, 1).unwrap();
    let error = Publication::open(&subscription.channel().to_string(), 1).unwrap_err().to_string();
    assert!(error.contains("starts after position 0"), "{error}");
    assert_matches!(Subscription::open(uri, 2), Err(OpenError::Option { name: "stream-id", .. }));
}

#[test]
#[ignore = "needs root, for a network namespace; tools/test --all runs it"]
fn so_tos_marks_the_datagrams_of_both_ends() {
    ndwire_testkit::enter_private_network();
    let rules = "ip dscp != ef drop; ip6 dscp != ef drop";
    ndwire_testkit::shell(&format!(
        "nft 'table inet marks {{ chain in {{ type filter hook input priority 0; {rules}; }}; }}'"
    ));
    for host in ["127.0.0.1", "[::1]"] {
        let (mut publication, mut subscription) =
            Place::new(&format!("aeron:udp?endpoint={host}:7000|so-tos=184")).connect();
        send_all(&mut publication, &[10, 100_000]);
        expect_all(&mut subscription, &[10, 100_000]);
        let mut unmarked = Place::new(&format!("aeron:udp?endpoint={host}:7000")).publish();
        assert!(unmarked.wait_for(1, MOMENT).is_err());
    }
}

#[test]
fn a_session_id_filters_a_subscription() {
    let mut first = Place::new("aeron:udp?endpoint=127.0.0.1:0|session-id=5").subscribe();
    let channel = first.channel().to_string().replace("|session-id=5", "");
    let create_place = |session: i32| Place::new(&format!("{channel}|session-id={session}"));
    let mut second = create_place(-6).subscribe();
    for overlapping in [channel.clone(), first.channel().to_string()] {
        assert_matches!(
            Subscription::open(&overlapping, 1),
            Err(OpenError::AlreadySubscribed { .. })
        );
    }

    let mut filtered_out = [-7, 1, 7].map(|session| create_place(session).publish());
    for (session, subscription) in [(5, &mut first), (-6, &mut second)] {
        let mut publication = create_place(session).publish();
        let mut replies = publication.subscribe_to_replies(2).unwrap();
        publication.send(b"request", PATIENCE).unwrap();
        let source = *subscription.recv(PATIENCE).unwrap().source();
        assert_eq!((source.session, subscription.publishers()), (SessionId(session), 1));
        send_all(&mut subscription.publish_replies(&source, 2).unwrap(), &[10]);
        expect_all(&mut replies, &[10]);
    }
    assert!(filtered_out.iter_mut().all(|publication| publication.wait_for(1, MOMENT).is_err()));
}

#[test]
fn dynamic_destinations_wait_for_the_tagged_group() {
    let mut publication =
        Place::new("aeron:udp?control=127.0.0.1:0|control-mode=dynamic|fc=tagged,g:9/1,t:5s")
            .publish();
    let control = publication.channel().to_string().split('|').next().unwrap().to_owned();
    let _untagged = Place::new(&control).subscribe();
    publication.wait_for(1, PATIENCE).unwrap();
    assert_eq!(publication.offer(b"early"), Err(OfferError::NotConnected));
    let mut tagged =
        Place::new(&format!("{control}|control-mode=dynamic|endpoint=127.0.0.1:0|gtag=9"))
            .subscribe();
    send_all(&mut publication, &[10]);
    expect_all(&mut tagged, &[10]);
}

#[test]
fn an_untethered_subscription_skips_what_it_has_no_room_for() {
    let mut subscription = Place::new("aeron:udp?endpoint=127.0.0.1:0|tether=false").subscribe();
    let mut publication = Place::new(&subscription.channel().to_string()).publish();
    send_all(&mut publication, &[1000; 20_000]);
    publication.flush(PATIENCE).unwrap();
    let kept = subscription.poll(|message| assert_eq!(message.skipped(), 0)).unwrap() as u64;
    assert_eq!(subscription.recv(MOMENT).ok().map(|it| it.len()), None);
    publication.send(b"last", PATIENCE).unwrap();
    assert_eq!(subscription.recv(PATIENCE).unwrap().skipped(), 20_000 - kept);
}
