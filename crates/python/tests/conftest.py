"""Channels, nodes and child interpreters for the tests of the module."""

import subprocess
import sys
import textwrap
import uuid

import ndwire as nd
import numpy as np
import pytest

PATIENCE = 60
HEAD = """import os, signal, sys, time
import numpy as np, ndwire as nd
args = sys.argv[1:]
# The jobs of a shell's background start with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
"""


@pytest.fixture(autouse=True)
def no_ambient_key(monkeypatch):
    monkeypatch.delenv("NDWIRE_KEY_FILE", raising=False)


@pytest.fixture(params=["udp", "fanout", "ipc"])
def kind(request):
    return request.param


@pytest.fixture
def connect():
    """Opens both ends of a stream of some kind, connected."""
    opened = []

    def connect(kind, subscriber=None, **both):
        subscriber = {"timeout": PATIENCE, **both, **(subscriber or {})}
        if kind == "fanout":
            pub = nd.Publisher("fanout://127.0.0.1:0", **both)
            sub = nd.Subscriber(pub.channel, **subscriber)
        else:
            sub = nd.Subscriber(any_channel(kind), **subscriber)
            pub = nd.Publisher(sub.channel, **both)
        opened.append((pub, sub))
        pub.wait_for(1, PATIENCE)
        return pub, sub

    yield connect
    for pub, sub in opened:
        pub.abort()
        sub.close()


def any_channel(kind):
    return f"ipc://{uuid.uuid4().hex}" if kind == "ipc" else f"{kind}://127.0.0.1:0"


@pytest.fixture
def channel(kind):
    return any_channel(kind)


@pytest.fixture
def stream(connect, kind):
    return connect(kind)


@pytest.fixture
def carry(stream):
    """Sends something, and returns the message that arrives."""
    pub, sub = stream

    def carry(data, meta=None):
        pub.send(data, meta)
        return sub.recv()

    return carry


@pytest.fixture
def servers():
    with nd.Node() as first, nd.Node() as second:
        yield [first.address, f"udp://{second.address}"]


@pytest.fixture
def ps(servers):
    with nd.connect(servers, worker=0, timeout=PATIENCE) as client:
        yield client


@pytest.fixture
def same():
    def same(got, sent):
        assert (got.dtype, got.shape) == (sent.dtype.newbyteorder("="), sent.shape)
        assert got.tobytes() == np.asarray(sent, got.dtype).tobytes()

    return same


class Script(subprocess.Popen):
    def finish(self, status=0):
        """Returns standard output. There may be nothing on standard error unless it is to fail."""
        out, err = self.communicate(timeout=PATIENCE * 2)
        assert self.returncode == status, err
        assert status or not err, err
        return err if status else out


@pytest.fixture
def script(tmp_path):
    """Starts Python code, which finds its arguments in `args`."""
    started = []

    def script(code, *args):
        path = tmp_path / f"script{len(started)}.py"
        path.write_text(HEAD + textwrap.dedent(code))
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [sys.executable, "-u", "-W", "ignore::DeprecationWarning", path, *map(str, args)]
        started.append(Script(command, cwd=tmp_path, text=True, **pipes))
        return started[-1]

    yield script
    for process in started:
        process.kill()
        process.wait()
