"""Fixtures that run programs as their users do, on this host or on test hosts."""

import os
import re
import shlex
import subprocess
import time
from contextlib import ExitStack
from itertools import count

import pytest

PATIENCE = 180
NAMES = {"first": "192.0.2.1", "second": "192.0.2.2"}


class Program:
    """A process, with all that it prints in a file."""

    def __init__(self, command, cwd, log, variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("NDWIRE_", "RAY_"))}
        variables = {**inherited, "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1", **variables}
        self.log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                cwd=cwd,
                env=variables,
            )

    @property
    def output(self):
        return self.log.read_text()

    def until(self, condition):
        """Waits for `condition` to give something, for as long as the program runs."""
        deadline = time.monotonic() + PATIENCE
        while True:
            has_ended = self.process.poll() is not None
            if found := condition():
                return found
            assert not has_ended, "the program has ended"
            assert time.monotonic() < deadline, "the wait has timed out"
            time.sleep(0.01)

    def expect(self, pattern):
        return self.until(lambda: re.search(pattern, self.output, re.MULTILINE))

    def finish(self):
        assert self.process.wait(PATIENCE) == 0
        return self.output

    def stop(self):
        self.process.kill()
        self.process.stdin.close()
        self.process.wait(PATIENCE)
        # pytest shows this if the test has failed.
        print(f"$ {shlex.join(self.process.args)}\n{self.output}")


class Host:
    """Has a network, processes, a name and shared memory of its own.

    Ray and torchrun listen on every address and look up names, so they run only here.
    """

    def __init__(self, start, name, folder, cwd):
        hosts, sources = folder / f"{name}.hosts", folder / f"{name}.nsswitch"
        names = {"localhost": "127.0.0.1", **NAMES}
        hosts.write_text("".join(f"{address} {it}\n" for it, address in names.items()))
        sources.write_text("passwd: files\ngroup: files\nhosts: files\n")
        # The kernel ends all of a host's processes with this first one, which cannot outlive
        # pytest: it waits on a pipe.
        script = """
            hostname "$0"
            mount --bind "$1" /etc/hosts
            mount --bind "$2" /etc/nsswitch.conf
            mount -t tmpfs tmpfs /dev/shm
            ip link set lo up
            echo ready
            read -r _
        """
        unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        first = start(*unshare, "sh", "-ec", script, name, hosts, sources)
        first.expect("^ready$")
        self._start, self.pid = start, first.process.pid
        kinds = {"net": "net", "uts": "uts", "mount": "mnt", "pid": "pid_for_children"}
        entries = [f"--{flag}=/proc/{self.pid}/ns/{kind}" for flag, kind in kinds.items()]
        self._enter = ["nsenter", *entries, f"--wdns={cwd}"]

    def start(self, *command, **variables):
        return self._start(*self._enter, *command, **variables)

    def run(self, *command):
        return self.start(*command).finish()

    def signal(self, name, pid):
        """The id is this host's own, so it can only be of a process that the test has started."""
        self.run("sh", "-c", f"kill -{name} {int(pid)}")

    def bytes_sent(self):
        """Over the link to the other host."""
        counters = re.search(r"wire:(.*)", self.run("cat", "/proc/net/dev"))[1].split()
        return int(counters[8])


@pytest.fixture
def cwd(tmp_path):
    """Where programs run. A suite may override it."""
    return tmp_path


@pytest.fixture
def start(tmp_path, cwd):
    """Starts programs, which end with the test."""
    numbers = count()
    with ExitStack() as stack:

        def start(*command, **variables):
            program = Program(command, cwd, tmp_path / f"{next(numbers)}.log", variables)
            stack.callback(program.stop)
            return program

        yield start


@pytest.fixture
def host(start, tmp_path, cwd):
    """A host with nothing but loopback."""
    return Host(start, "localhost", tmp_path, cwd)


@pytest.fixture
def hosts(start, tmp_path, cwd):
    """Two hosts, joined to each other and to nothing else."""
    first, second = pair = [Host(start, name, tmp_path, cwd) for name in NAMES]
    ends = ["wire", "netns", first.pid, "type", "veth", "peer", "wire", "netns", second.pid]
    start("ip", "link", "add", *ends).finish()
    for host, address in zip(pair, NAMES.values(), strict=True):
        host.address = address
        host.run("ip", "address", "add", f"{address}/24", "dev", "wire")
        host.run("ip", "link", "set", "wire", "up")
    return pair
