"""`stat`, and what a command says when nothing arrives."""

import fcntl
import os
import select
import signal
import struct
import termios
import threading
import uuid

import numpy as np
import pytest

from conftest import PATIENCE


@pytest.fixture(params=["udp", "fanout", "ipc"])
def any_channel(request, address):
    return f"{request.param}://{uuid.uuid4() if request.param == 'ipc' else address}"


@pytest.fixture
def file(ndwire):
    np.save("a.npy", np.ones(500))
    return "a.npy"


def reports(ndwire, process):
    return [it for it in ndwire.json("stat")["processes"] if it["pid"] == process.pid]


def cause(process):
    """The first cause that it gives for its wait."""
    limit = threading.Timer(PATIENCE, process.kill)
    limit.start()
    found = next((it for it in process.stderr if it.startswith(("still waiting:", "error:"))), "")
    limit.cancel()
    return found


def test_stat_shows_both_ends_and_nothing_of_one_that_was_killed(ndwire, any_channel, file):
    sub = ndwire.start("sub", any_channel, "--raw", "--stream", 5)
    pub = ndwire.start(
        "pub", any_channel, file, "--raw", "--stream", 5, "--repeat", 2, "--rate", 0.001
    )
    sub.stdout.readline()
    for process, end in [(pub, "publication"), (sub, "subscription")]:
        ndwire.wait_until(lambda it=process: reports(ndwire, it)[0]["streams"])
        [stream] = reports(ndwire, process)[0]["streams"]
        assert (stream["end"], stream["channel"], stream["stream"]) == (end, any_channel, 5)
        assert (stream["messages"], stream["bytes"]) == (1, os.path.getsize(file))
    rows = [line.split()[:5] for line in ndwire.run("stat").splitlines()]
    assert [str(sub.pid), "sub", any_channel, "5", "1"] in rows

    sub.send_signal(signal.SIGSTOP)
    ndwire.wait_until(lambda: reports(ndwire, sub)[0]["streams"] is None)
    sub.kill()
    sub.wait()
    assert reports(ndwire, sub) == []


def test_stat_in_a_terminal_follows_streams_and_gives_the_terminal_back(ndwire, channel):
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 500, 120, 0, 0))
    modes = termios.tcgetattr(terminal)
    stat = ndwire.start("stat", "--every", "100ms", stdin=terminal, stdout=terminal)

    def read_until(text):
        shown = b""
        while text not in shown:
            assert select.select([screen], [], [], PATIENCE)[0]
            shown += os.read(screen, 1 << 16)

    read_until(b"quit")
    ndwire.start("sub", channel, "--stream", 987654321)
    read_until(b"987654321")
    os.write(screen, b"q")
    read_until(b"\x1b[?1049l")
    ndwire.finish(stat)
    assert termios.tcgetattr(terminal) == modes
    os.close(screen)
    os.close(terminal)


def test_it_says_that_nobody_is_listening(ndwire, address, file):
    pub = ndwire.start("pub", f"udp://{address}", file)
    sub = ndwire.start("sub", f"ipc://{uuid.uuid4()}")
    pull = ndwire.start("pull", address, "w", "--out", "w.npy")
    assert "nobody is listening" in cause(pub)
    assert "no publisher of stream 1" in cause(sub)
    assert f"no node answers at udp://{address}" in cause(pull)


def test_both_ends_say_that_the_stream_ids_differ(ndwire, any_channel, file):
    sub, pub = (
        ndwire.start("sub", any_channel, "--stream", 2),
        ndwire.start("pub", any_channel, file),
    )
    assert "has stream 1, and this is 2 (--stream)" in cause(sub)
    assert "has stream 2, and this is 1 (--stream)" in cause(pub)


def test_both_ends_say_that_only_one_has_a_key(ndwire, any_channel, file):
    ndwire.run("keygen", "k")
    ends = (
        ndwire.start("sub", any_channel, "--key-file", "k"),
        ndwire.start("pub", any_channel, file),
    )
    for end in ends:
        assert "the same key file" in cause(end)


def test_it_says_how_many_subscribers_have_come(ndwire, address, file):
    ndwire.start("sub", f"fanout://{address}").stderr.readline()
    pub = ndwire.start("pub", f"fanout://{address}", file, "--wait", 3)
    assert "1 subscriber of 3" in cause(pub)


def test_the_others_name_a_subscriber_that_holds_them_up(ndwire, file):
    channel = f"ipc://{uuid.uuid4()}"
    # Nobody reads its output, so it stops once the pipe is full.
    slow = ndwire.start("sub", channel)
    with open(os.devnull, "w") as nowhere:
        quick = ndwire.start("sub", channel, stdout=nowhere)
    pub = ndwire.start("pub", channel, file, "--wait", 2, "--repeat", 100_000)
    for process in (pub, quick):
        assert f"(process {slow.pid}) is holding the stream up" in cause(process)


def test_a_pull_names_the_worker_that_it_waits_for(ndwire, node):
    model = ndwire.model(node).create("--shape", 2, "--updater", "sync", "--workers", 2)
    for worker in (0, 1, 0):
        model.run("push", np.ones(2, "f4"), "--worker", worker)
    pull = model.start("pull", "--out", "w.npy", "--worker", 0)
    assert cause(pull) == 'still waiting: model "w" needs worker 1\n'
    model.run("push", np.ones(2, "f4"), "--worker", 1)
    ndwire.finish(pull)
