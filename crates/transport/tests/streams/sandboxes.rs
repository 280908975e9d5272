//! Streams under seccomp filters and in user namespaces.

use std::assert_matches;
use std::collections::{BTreeMap, HashSet};

use ndwire_testkit::fork;
use ndwire_transport::{LossCause, OfferError, ProcessStats, RecvError, SendError};
use rustix::thread::{Gid, Uid, UnshareFlags};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::support::*;

/// The calls of systemd's `@resources` and `@privileged` that all architectures have.
const RESTRICTED_CALLS: &[libc::c_long] = {
    use libc::*;
    &[
        SYS_ioprio_set,
        SYS_mbind,
        SYS_migrate_pages,
        SYS_move_pages,
        SYS_sched_setaffinity,
        SYS_sched_setattr,
        SYS_sched_setparam,
        SYS_sched_setscheduler,
        SYS_set_mempolicy,
        SYS_setpriority,
        SYS_setrlimit,
        SYS_bpf,
        SYS_capset,
        SYS_chroot,
        SYS_fchown,
        SYS_fchownat,
        SYS_setfsuid,
        SYS_setgroups,
        SYS_setresuid,
        SYS_setreuid,
        SYS_setuid,
    ]
};

/// Applies `action` to `calls` that match `rules`, on this thread and those that it starts.
fn install_filter(calls: &[libc::c_long], rules: &[SeccompRule], action: SeccompAction) {
    let rules = BTreeMap::from_iter(calls.iter().map(|&call| (call, rules.to_vec())));
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, action, architecture).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}

on_channels! {
    [udp, fanout, ipc, keyed_udp]
    streams_make_no_call_that_systemd_restricts,
}

fn streams_make_no_call_that_systemd_restricts(place: Place) {
    let ((), child) = fork((), |(), _| {
        install_filter(RESTRICTED_CALLS, &[], SeccompAction::KillProcess);
        let (mut publication, mut subscription) =
            place.with(|it| it.copy_on_write = true).connect();
        let lens = [10, 100_000, 500_000];
        send_all(&mut publication, &lens);
        expect_all(&mut subscription, &lens);
        publication.close(PATIENCE).unwrap();
    });
    child.succeeds();
}

#[test]
fn segments_are_reused_where_holes_cannot_be_punched() {
    let ((), child) = fork((), |(), _| {
        let flag = libc::FALLOC_FL_PUNCH_HOLE as u64;
        let has_flag =
            SeccompCondition::new(1, SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(flag), flag);
        let rules = [SeccompRule::new(vec![has_flag.unwrap()]).unwrap()];
        install_filter(
            &[libc::SYS_fallocate],
            &rules,
            SeccompAction::Errno(libc::EOPNOTSUPP as u32),
        );
        let (mut publication, mut subscription) = Place::ipc().connect();
        let mut send_round = || {
            // Together they are more than a publisher keeps free.
            let messages = [(); 5].map(|()| {
                publication.claim(72 << 20).unwrap().commit();
                subscription.recv(PATIENCE).unwrap()
            });
            HashSet::<usize>::from_iter(messages.iter().map(|message| message.as_ptr().addr()))
        };
        // The subscriber keeps its mappings, so a new segment would have a new address.
        let first_addresses = send_round();
        assert_eq!(send_round(), first_addresses);
    });
    child.succeeds();
}

#[test]
fn an_owned_message_is_sent_or_refused_when_no_thread_can_start() {
    let ((), child) = fork((), |(), _| {
        let (mut publication, mut subscription) = Place::ipc().connect();
        let clone_calls = [libc::SYS_clone, libc::SYS_clone3];
        install_filter(&clone_calls, &[], SeccompAction::Errno(libc::EAGAIN as u32));
        let parts = [vec![1; 20 << 20].into()];
        publication.offer_owned(&parts).unwrap();
        assert_eq!(publication.offer_owned(&parts), Err(OfferError::BackPressure));
        assert_eq!(subscription.recv(PATIENCE).unwrap().len(), 20 << 20);
        publication.close(PATIENCE).unwrap();
    });
    child.succeeds();
}

/// Makes this process, which has one thread, the user `uid`, unmapped in a new user namespace.
#[allow(unsafe_code, reason = "unshare is unsafe only with a flag that is not passed")]
fn become_unmapped_user(uid: u32) {
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(uid));
    rustix::thread::set_thread_res_gid(gid, gid, gid).unwrap();
    rustix::thread::set_thread_res_uid(uid, uid, uid).unwrap();
    // SAFETY: the table of descriptors stays shared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER) }.unwrap();
}

/// Connects a publisher of one unmapped user to a subscriber of another, in a private network.
fn check_unmapped_users(place: Place, [publisher_uid, subscriber_uid]: [u32; 2], connects: bool) {
    ndwire_testkit::enter_private_network();
    let is_refusal =
        |cause: &LossCause| matches!(cause, LossCause::Handshake(it) if it.contains("use a key"));
    let ((), subscriber) = fork((), |(), line| {
        become_unmapped_user(subscriber_uid);
        let mut subscription = place.subscribe();
        match subscription.recv(PATIENCE) {
            Ok(_) => assert!(connects),
            Err(error) => {
                assert_matches!(error, RecvError::Lost(it) if !connects && is_refusal(&it.cause))
            }
        }
        line.hear();
    });
    let ((), publisher) = fork((), |(), _| {
        become_unmapped_user(publisher_uid);
        let mut publication = place.publish();
        match publication.send(b"secret", PATIENCE) {
            Ok(()) => assert!(connects),
            Err(error) => {
                assert_matches!(error, SendError::Lost(it) if !connects && is_refusal(&it.cause))
            }
        }
        let process_count = ProcessStats::of_host().unwrap().len();
        assert_eq!(process_count, if publisher_uid == subscriber_uid { 2 } else { 1 });
    });
    publisher.succeeds();
    subscriber.line.say();
    subscriber.succeeds();
}

#[test]
#[ignore = "needs root and Linux 6.5, to act as other users; tools/test --all runs it"]
fn two_unmapped_users_connect_only_with_a_key() {
    check_unmapped_users(Place::ipc(), [12_001, 12_002], false);
    check_unmapped_users(Place::keyed_ipc(), [12_001, 12_002], true);
    check_unmapped_users(Place::ipc(), [12_001, 12_001], true);
}
