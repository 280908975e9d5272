//! The memory limits of this process: the host's, its cgroups' and its resource limits.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit};

/// The resource limits on mappings, each with the field of `/proc/self/status` that it bounds.
const MAPPING_LIMITS: [(Resource, &str); 2] =
    [(Resource::As, "VmSize:"), (Resource::Data, "VmData:")];

/// The files of one version of the memory controller.
struct Controller {
    mount_point: &'static str,
    limit_file: &'static str,
    usage_file: &'static str,
    /// The fields of `memory.stat` that count as usage, but that the kernel reclaims on demand.
    reclaimable_fields: &'static [&'static str],
}

const CGROUP_V1: Controller = Controller {
    mount_point: "sys/fs/cgroup/memory",
    limit_file: "memory.limit_in_bytes",
    usage_file: "memory.usage_in_bytes",
    reclaimable_fields: &["total_active_file", "total_inactive_file"],
};

const CGROUP_V2: Controller = Controller {
    mount_point: "sys/fs/cgroup",
    limit_file: "memory.max",
    usage_file: "memory.current",
    reclaimable_fields: &["active_file", "inactive_file", "slab_reclaimable"],
};

/// The most bytes that this process may use: the least of the host's memory, the limits of its
/// cgroup and that cgroup's ancestors, `RLIMIT_AS` and `RLIMIT_DATA`. It reads several files.
pub fn read_memory_limit() -> usize {
    let info = rustix::system::sysinfo();
    let host_len = (info.totalram as usize).saturating_mul(info.mem_unit as usize);
    let resource_limits = MAPPING_LIMITS.iter().filter_map(|&(it, _)| get_resource_limit(it));
    resource_limits.chain(read_cgroup_limit(Path::new("/"))).fold(host_len, usize::min)
}

/// The bytes that this process can still allocate and write, or `None` if that is unknown.
/// Reclaimable page cache counts as available. It reads several files.
pub fn read_available_memory() -> Option<usize> {
    read_available_physical_memory().into_iter().chain(read_available_address_space()).min()
}

/// The bytes that this process can still map before an allocation fails. It is `None`, at the cost
/// of two system calls, unless `RLIMIT_AS` or `RLIMIT_DATA` is set.
pub fn read_available_address_space() -> Option<usize> {
    let mut status = None;
    let available_lens = MAPPING_LIMITS.iter().filter_map(|&(resource, field)| {
        let limit = get_resource_limit(resource)?;
        let status = status.get_or_insert_with(|| read_text(Path::new("/proc/self/status")));
        Some(limit.saturating_sub(parse_field(status, field).unwrap_or(0) << 10))
    });
    available_lens.min()
}

/// The size of a cache of buffers or mappings: `len`, or a quarter of the memory limit if less.
pub(crate) fn clamp_cache_len(len: usize) -> usize {
    len.min(read_memory_limit() / 4)
}

/// The bytes that are left on the host and in the cgroups. Exceeding them fails no system call: it
/// invokes the out-of-memory killer.
pub(super) fn read_available_physical_memory() -> Option<usize> {
    read_available_under(Path::new("/"))
}

fn get_resource_limit(resource: Resource) -> Option<usize> {
    getrlimit(resource).current.and_then(|limit| limit.try_into().ok())
}

fn read_cgroup_limit(root: &Path) -> Option<usize> {
    find_cgroups(root).iter().filter_map(Cgroup::read_limit).min()
}

fn read_available_under(root: &Path) -> Option<usize> {
    let host_kib = parse_field(&read_text(&root.join("proc/meminfo")), "MemAvailable:");
    let cgroups = find_cgroups(root);
    cgroups.iter().filter_map(Cgroup::read_available).chain(host_kib.map(|kib| kib << 10)).min()
}

struct Cgroup {
    controller: &'static Controller,
    directory: PathBuf,
    /// Whether it is the topmost one that is mounted.
    is_mount_root: bool,
}

impl Cgroup {
    fn read_number(&self, file_name: &str) -> Option<usize> {
        read_text(&self.directory.join(file_name)).trim().parse().ok()
    }

    fn read_statistics(&self) -> String {
        read_text(&self.directory.join("memory.stat"))
    }

    fn read_limit(&self) -> Option<usize> {
        let limit = self.read_number(self.controller.limit_file)?;
        // Version 1 also reports the limit of the ancestors that a container does not mount.
        let inherited_limit = self
            .is_mount_root
            .then(|| parse_field(&self.read_statistics(), "hierarchical_memory_limit"));
        Some(inherited_limit.flatten().map_or(limit, |it| it.min(limit)))
    }

    fn read_available(&self) -> Option<usize> {
        let (limit, usage) = (self.read_limit()?, self.read_number(self.controller.usage_file)?);
        let (statistics, fields) = (self.read_statistics(), self.controller.reclaimable_fields);
        let reclaimable_lens = fields.iter().filter_map(|field| parse_field(&statistics, field));
        Some(limit.saturating_sub(reclaimable_lens.fold(usage, usize::saturating_sub)))
    }
}

/// This process's memory cgroups and their ancestors, in the file system at `root`.
fn find_cgroups(root: &Path) -> Vec<Cgroup> {
    let mut cgroups = Vec::new();
    for line in read_text(&root.join("proc/self/cgroup")).lines() {
        let mut fields = line.splitn(3, ':').skip(1);
        let controller = match fields.next() {
            Some("") => &CGROUP_V2,
            Some(names) if names.split(',').any(|name| name == "memory") => &CGROUP_V1,
            _ => continue,
        };
        let mount_point = root.join(controller.mount_point);
        // A container may mount a subtree, whose own path is then a prefix of the listed one.
        let names = fields.next().unwrap_or_default().split('/');
        let names = Vec::from_iter(names.filter(|name| !["", ".."].contains(name)));
        let path = (0..names.len())
            .map(|start| PathBuf::from_iter(&names[start..]))
            .find(|path| mount_point.join(path).is_dir())
            .unwrap_or_default();
        cgroups.extend(path.ancestors().map(|ancestor| Cgroup {
            controller,
            directory: mount_point.join(ancestor),
            is_mount_root: ancestor.as_os_str().is_empty(),
        }));
    }
    cgroups
}

/// Empty if the file cannot be read.
fn read_text(path: &Path) -> String {
    fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).unwrap_or_default()
}

/// The number that follows `name` on the line that starts with it.
fn parse_field(text: &str, name: &str) -> Option<usize> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|&word| word == name).and_then(|_| words.next()?.parse().ok())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The cgroup limit and the available bytes, in a file system that has only `files`.
    fn read_mocked_limits(files: &[(&str, &str)]) -> (Option<usize>, Option<usize>) {
        let root = tempfile::tempdir().unwrap();
        let host = ("proc/meminfo", "MemTotal: 2000 kB\nMemAvailable:    1000 kB\n");
        for (path, text) in [&host].into_iter().chain(files) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        (read_cgroup_limit(root.path()), read_available_under(root.path()))
    }

    #[test]
    fn the_host_is_the_limit_without_a_cgroup_limit() {
        assert_eq!(read_mocked_limits(&[]), (None, Some(1_024_000)));
        let files = [("proc/self/cgroup", "0::/\n"), ("sys/fs/cgroup/memory.max", "max\n")];
        assert_eq!(read_mocked_limits(&files), (None, Some(1_024_000)));
    }

    #[test]
    fn page_cache_is_available_and_shared_memory_is_not() {
        let statistics = "anon 1000\nfile 8000\nshmem 2000\ninactive_file 1000\nactive_file 5000\n";
        let limits = read_mocked_limits(&[
            ("proc/self/cgroup", "0::/\n"),
            ("sys/fs/cgroup/memory.max", "10000\n"),
            ("sys/fs/cgroup/memory.current", "9000\n"),
            ("sys/fs/cgroup/memory.stat", statistics),
        ]);
        assert_eq!(limits, (Some(10_000), Some(7000)));
    }

    #[test]
    fn every_ancestor_limits_a_version_2_cgroup() {
        let limits = read_mocked_limits(&[
            ("proc/self/cgroup", "0::/pod/a:b/task\n"),
            ("sys/fs/cgroup/pod/memory.max", "9000\n"),
            ("sys/fs/cgroup/pod/memory.current", "8500\n"),
            ("sys/fs/cgroup/pod/a:b/memory.max", "5000\n"),
            ("sys/fs/cgroup/pod/a:b/memory.current", "1000\n"),
            ("sys/fs/cgroup/pod/a:b/task/memory.max", "max\n"),
        ]);
        assert_eq!(limits, (Some(5000), Some(500)));
    }

    #[test]
    fn a_version_1_cgroup_is_found_in_a_mounted_subtree() {
        let statistics = "active_file 1\ntotal_inactive_file 300\ntotal_active_file 700\n";
        let limits = read_mocked_limits(&[
            ("proc/self/cgroup", "5:pids:/other\n4:cpu,memory:/docker/1f/task\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("sys/fs/cgroup/memory/task/memory.limit_in_bytes", "4000\n"),
            ("sys/fs/cgroup/memory/task/memory.usage_in_bytes", "3500\n"),
            ("sys/fs/cgroup/memory/task/memory.stat", statistics),
        ]);
        assert_eq!(limits, (Some(4000), Some(1500)));
    }

    #[test]
    fn a_version_1_ancestor_that_is_not_mounted_still_limits() {
        let limits = read_mocked_limits(&[
            ("proc/self/cgroup", "4:memory:/pod/container\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "7000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "hierarchical_memory_limit 6000\n"),
        ]);
        assert_eq!(limits, (Some(6000), Some(0)));
    }
}
