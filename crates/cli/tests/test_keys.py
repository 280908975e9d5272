"""keygen, and the commands that take its file."""

import socket
import uuid
from os import geteuid
from pathlib import Path

import numpy as np
import pytest

KEY, OTHER = ("--key-file", "key"), ("--key-file", "other")
MISMATCHES = [
    (KEY, OTHER, "it has a different key"),
    (KEY, (), "it has no key"),
    ((), KEY, "it needs a key"),
]


@pytest.fixture(autouse=True)
def files(ndwire):
    ndwire.run("keygen", "key")
    ndwire.run("keygen", "other")
    np.save("array.npy", np.arange(100_000))


def test_keygen_writes_a_private_file_and_never_replaces_one(ndwire):
    said = ndwire.run("keygen", "new")
    key = Path("new").read_text()
    assert len(bytes.fromhex(key)) == 32 and key.strip() not in said
    assert Path("new").stat().st_mode & 0o777 == 0o600
    assert "exists already" in ndwire.fails("keygen", "new")
    assert Path("new").read_text() == key != Path("key").read_text()


def test_the_flag_and_the_variable_give_the_same_key(ndwire, channel, monkeypatch):
    sub = ndwire.start("sub", channel, "--count", 1, "--out", "out", *KEY)
    monkeypatch.setenv("NDWIRE_KEY_FILE", "key")
    ndwire.run("pub", channel, "array.npy")
    ndwire.finish(sub)
    assert np.array_equal(np.load("out/000000.npy"), np.load("array.npy"))


def test_a_bad_key_file_is_named_and_a_key_is_never_printed(ndwire, channel, monkeypatch):
    key = Path("key").read_text().strip()
    Path("short").write_text(key[1:])
    for file, reason in [("short", "63 digits"), ("absent", "No such file"), (key, "in place of")]:
        said = ndwire.fails("sub", channel, "--key-file", file, status=2)
        assert reason in said and key[1:] not in said
    monkeypatch.setenv("NDWIRE_KEY_FILE", key)
    assert key not in ndwire.run("sub", "--help") + ndwire.fails("sub", channel, status=2)


@pytest.mark.parametrize(("ours", "theirs", "reason"), MISMATCHES)
def test_the_end_that_connects_is_told_how_the_keys_differ(ndwire, channel, ours, theirs, reason):
    sub = ndwire.start("sub", channel, "--count", 1, *theirs)
    said = ndwire.fails("pub", channel, "array.npy", "--plaintext", *ours)
    assert reason in said and "--key-file" in said
    ndwire.run("pub", channel, "array.npy", *theirs)
    assert "was turned away" in sub.communicate()[1]


@pytest.mark.parametrize(("ours", "theirs", "reason"), MISMATCHES)
def test_a_client_is_told_how_the_keys_differ(ndwire, ours, theirs, reason):
    node = ndwire.serve(*theirs)
    for client in [ndwire.start("status", it, *ours) for it in (node, f"udp://{node}")]:
        assert reason in ndwire.finish(client, 1)
    ndwire.run("status", node, *theirs)


@pytest.mark.skipif(geteuid() != 0, reason="it needs root, to act as another user")
def test_another_user_reaches_a_node_only_with_plaintext(ndwire):
    def start_as_another_user(*args):
        # The other user may not be able to reach the program by its path.
        with open(ndwire.binary, "rb") as program:
            descriptor = program.fileno()
            executable = f"/proc/self/fd/{descriptor}"
            return ndwire.start(*args, user=61_001, executable=executable, pass_fds=[descriptor])

    node = ndwire.serve()
    model = ndwire.model(node).create("--from", "array.npy")
    for command in [("status", node), ("drop", node, "w", "--plaintext")]:
        assert "another user of this host" in ndwire.finish(start_as_another_user(*command), 1)
    assert np.array_equal(model.pull(), np.load("array.npy"))
    ndwire.finish(start_as_another_user("status", ndwire.serve("--plaintext")))


def test_no_memory_is_shared_with_one_who_only_repeats_the_proof(ndwire):
    name = uuid.uuid4()
    ndwire.start("pub", f"ipc://{name}", "array.npy", *KEY)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
        ndwire.wait_until(lambda: client.connect_ex(f"\0ndwire/{geteuid()}/p0/1/{name}") == 0)
        heard = []
        while (message := socket.recv_fds(client, 100, 2))[0]:
            heard.append((len(message[0]), message[1]))
            client.send(message[0])
    assert heard == [(48, []), (16, [])]


@pytest.mark.parametrize(
    "command",
    [
        "demo --passes 5",
        "bench latency udp://127.0.0.1:0 --duration 0.05",
        "bench params --duration 0.05 --rows 1000 --batch 10",
    ],
)
def test_children_get_the_key(ndwire, command):
    ndwire.run(*command.split(), *KEY)
