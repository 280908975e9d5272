"""Runs the ndwire command as users do, with NumPy and safetensors as the judges of its files."""

import json
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

PATIENCE = 120


@pytest.fixture(scope="session")
def binary():
    # With the features of the workspace's tests, nothing is compiled again.
    features = ["--workspace", "--features", "ndwire-python/test-features"]
    command = ["cargo", "build", *features, "--bin", "ndwire", "--message-format", "json"]
    built = subprocess.run(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, check=True)
    messages = map(json.loads, built.stdout.splitlines())
    return next(message["executable"] for message in messages if message.get("executable"))


class Ndwire:
    """Starts commands in one folder, and ends those that are left."""

    def __init__(self, binary, folder):
        self.binary, self.folder, self.started = binary, folder, []

    def start(self, *args, **streams):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
        command = [self.binary, *map(str, args)]
        self.started.append(subprocess.Popen(command, cwd=self.folder, text=True, **streams))
        return self.started[-1]

    def finish(self, process, status=0):
        """Returns standard output, or standard error if the command is to fail."""
        out, err = process.communicate(timeout=PATIENCE)
        assert process.returncode == status, err
        assert "panicked" not in (err or "")
        return err if status else out

    def run(self, *args):
        return self.finish(self.start(*args))

    def json(self, *args):
        return json.loads(self.run(*args, "--json"))

    def fails(self, *args, status=1):
        return self.finish(self.start(*args), status)

    def serve(self, *flags):
        """Starts a node, and returns its address."""
        process = self.start("serve", "--listen", "127.0.0.1:0", "--json", *flags)
        return json.loads(process.stdout.readline())["address"]

    def model(self, servers, name="w"):
        return Model(self, servers, name)

    @staticmethod
    def wait_until(is_done):
        deadline = time.monotonic() + PATIENCE
        while not is_done():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.01)


class Model:
    """The commands on one model. An array among their arguments goes through a file."""

    def __init__(self, ndwire, servers, name):
        self.ndwire, self.servers, self.name = ndwire, servers, name

    def start(self, command, *args):
        args = [self.save(it) if isinstance(it, np.ndarray | dict) else it for it in args]
        return self.ndwire.start(command, self.servers, self.name, *args)

    def run(self, command, *args):
        return self.ndwire.finish(self.start(command, *args))

    def json(self, command, *args):
        return json.loads(self.run(command, *args, "--json"))

    def fails(self, command, *args, status=1):
        return self.ndwire.finish(self.start(command, *args), status)

    def create(self, *args):
        self.run("create", *args)
        return self

    def pull(self, *flags):
        self.run("pull", "--out", "pulled.npy", *flags)
        return np.load("pulled.npy")

    def pull_all(self, *flags):
        self.run("pull", "--out", "pulled.npz", *flags)
        with np.load("pulled.npz") as arrays:
            return dict(arrays)

    def status(self):
        """What each node that has the model says of it."""
        nodes = self.ndwire.json("status", self.servers)["nodes"]
        return [it for node in nodes for it in node["models"] if it["name"] == self.name]

    def save(self, values):
        stem = f"values{len(self.ndwire.started)}"
        if isinstance(values, dict):
            np.savez(stem, **values)
            return f"{stem}.npz"
        np.save(stem, values)
        return f"{stem}.npy"


@pytest.fixture
def ndwire(binary, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = Ndwire(binary, tmp_path)
    yield commands
    for process in commands.started:
        process.kill()
        process.wait()


@pytest.fixture
def address():
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        return "{}:{}".format(*probe.getsockname())


@pytest.fixture
def channel(address):
    return f"udp://{address}"


@pytest.fixture
def node(ndwire):
    return ndwire.serve()


@pytest.fixture
def nodes(ndwire):
    return ",".join(ndwire.serve() for _ in range(3))


@pytest.fixture
def model(ndwire, nodes):
    """A model on three nodes, yet to be created."""
    return ndwire.model(nodes)


@pytest.fixture
def carry(ndwire, channel):
    """Sends files through pub and sub, and returns the files that arrive."""

    def carry(*files, flags=()):
        sub = ndwire.start("sub", channel, "--count", len(files), "--out", "out", *flags)
        ndwire.run("pub", channel, *files, *flags)
        ndwire.finish(sub)
        return sorted(Path("out").iterdir())

    return carry
