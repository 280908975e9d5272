"""The kinds of channel, through the command line."""

import json
import os
import resource
import signal
import socket
import uuid
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(params=["fanout://{address}", "ipc://{name}", "aeron:udp?control={address}"])
def channel(request, address):
    return request.param.format(address=address, name=uuid.uuid4())


def test_every_subscriber_that_was_waited_for_gets_every_file(ndwire, channel):
    arrays = [np.arange(3), np.arange(3_000_000)]
    for number, array in enumerate(arrays):
        np.save(f"{number}.npy", array)
    subs = [ndwire.start("sub", channel, "--count", 2, "--out", name) for name in "abc"]
    ndwire.run("pub", channel, "0.npy", "1.npy", "--wait", 3)
    for sub, name in zip(subs, "abc", strict=True):
        ndwire.finish(sub)
        for path, array in zip(sorted(Path(name).iterdir()), arrays, strict=True):
            assert np.array_equal(np.load(path), array)


def test_too_few_subscribers_are_counted(ndwire, channel):
    np.save("a.npy", [1])
    ndwire.start("sub", channel).stderr.readline()
    error = ndwire.fails("pub", channel, "a.npy", "--wait", 2, "--timeout", 1)
    assert "2 subscribers, with 1 connected" in error


def test_a_latest_subscriber_accounts_for_every_message(ndwire, channel):
    np.save("a.npy", np.zeros(10_000))
    sub = ndwire.start("sub", channel, "--latest", "--json")
    pub = ndwire.start("pub", channel, "a.npy", "--repeat", 5000)
    accounted = 0
    while accounted < 5000:
        accounted += json.loads(sub.stdout.readline())["skipped"] + 1
    ndwire.finish(pub)
    sub.send_signal(signal.SIGINT)
    assert (accounted, ndwire.finish(sub)) == (5000, "")


def test_bench_measures_it(ndwire, channel):
    assert ndwire.json("bench", "latency", channel, "--duration", 0.1)["count"] > 0


def test_too_little_shared_memory_names_the_amount(ndwire):
    channel = f"ipc://{uuid.uuid4()}"
    Path("big").write_bytes(bytes(64 << 20))
    ndwire.start("sub", channel, "--raw")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (32 << 20, 32 << 20))

    error = ndwire.finish(ndwire.start("pub", channel, "big", "--raw", preexec_fn=limit), 1)
    assert f"{(64 << 20) + 4096} bytes of shared memory are needed" in error


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs root, to act as another user")
def test_another_user_cannot_attach(ndwire):
    name = uuid.uuid4()
    np.save("a.npy", [1])
    ndwire.start("pub", f"ipc://{name}", "a.npy")
    ndwire.wait_until(lambda: str(name) in Path("/proc/net/unix").read_text())

    def descriptors_given_to(user):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
            os.seteuid(user)
            try:
                ndwire.wait_until(lambda: client.connect_ex(f"\0ndwire/0/p0/1/{name}") == 0)
            finally:
                os.seteuid(0)
            # The publisher first says that it has no key, and is told the same.
            if claim := client.recv(100):
                client.send(claim)
            return len(socket.recv_fds(client, 100, 2)[1])

    assert (descriptors_given_to(65534), descriptors_given_to(0)) == (0, 2)
