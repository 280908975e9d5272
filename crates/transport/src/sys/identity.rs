//! Whether a peer runs as this process's user, also inside a user namespace.
//!
//! The kernel reports every user that the namespace does not map as the overflow uid. Two
//! processes that both appear as that uid may therefore belong to different users.
#![allow(unsafe_code, reason = "no library wraps SO_PEERPIDFD, or signal 0 through a pidfd")]

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::{fs, ptr};

const DEFAULT_OVERFLOW_UID: u32 = 65534;

/// Whether `uid`, as the kernel reports it to this process, may stand for several users.
pub(crate) fn is_ambiguous_uid(uid: u32) -> bool {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let overflow_uid = read("/proc/sys/kernel/overflowuid").trim().parse();
    uid == overflow_uid.unwrap_or(DEFAULT_OVERFLOW_UID)
        && count_mapped_uids(&read("/proc/self/uid_map")) < u32::MAX.into()
}

fn count_mapped_uids(uid_map: &str) -> u64 {
    uid_map.lines().filter_map(|line| line.split_whitespace().nth(2)?.parse::<u64>().ok()).sum()
}

/// Whether this process may signal the peer of a Unix socket, which the kernel decides by the real
/// users and not by the mapped ones. Always false before Linux 6.5: a process id could be reused.
pub(super) fn can_signal_peer(socket: BorrowedFd<'_>) -> bool {
    let mut pidfd: libc::c_int = -1;
    let (value, mut len) = ((&raw mut pidfd).cast(), size_of_val(&pidfd) as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes to `pidfd`.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERPIDFD, value, &mut len)
    };
    if status != 0 {
        return false;
    }
    // SAFETY: the call has opened this descriptor, and nothing else owns it.
    let pidfd = unsafe { OwnedFd::from_raw_fd(pidfd) };
    let no_info = ptr::null::<libc::siginfo_t>();
    // SAFETY: signal 0 only checks the permission, and the kernel reads no memory.
    unsafe { libc::syscall(libc::SYS_pidfd_send_signal, pidfd.as_raw_fd(), 0, no_info, 0) == 0 }
}
