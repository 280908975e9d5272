"""Input past a limit, given to commands that may take little memory."""

import resource
import signal
import socket
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

CAP = 256 << 20
DATA, STATUS, REJECT, SETUP, RTTM = 1, 3, 4, 5, 6
STREAM, TERM = 1, 7


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))


def setup(session, term_len=1 << 16):
    frame = struct.pack(
        "<iBBH8i", 40, 0, 0, SETUP, 0, session, STREAM, TERM, TERM, term_len, 1408, 0
    )
    return frame + b"NDW1" + struct.pack("<IQII", term_len, 0, 0, 0)


def data(session, offset, flags, reserved, payload):
    fields = (32 + len(payload), 0, flags, DATA, offset, session, STREAM, TERM, reserved)
    return struct.pack("<iBBH4iQ", *fields) + payload


class Sender:
    """Sends datagrams of its own making to a `sub`."""

    def __init__(self, ndwire, address, *flags):
        args = ["sub", f"udp://{address}", "--raw", *flags]
        self.sub = ndwire.start(*args, preexec_fn=capped)
        assert "waiting" in self.sub.stderr.readline()
        host, port = address.split(":")
        self.socket = socket.socket(type=socket.SOCK_DGRAM)
        self.socket.connect((host, int(port)))
        self.socket.settimeout(60)

    def open(self, session, term_len=1 << 16):
        """Returns the kind of the answer, and all of it."""
        self.socket.send(setup(session, term_len))
        while True:
            answer = self.socket.recv(2000)
            kind, answered = struct.unpack_from("<Hi", answer, 6)
            if kind == RTTM:
                # A subscriber on loopback challenges a new session, and the echo has no flags.
                self.socket.send(answer[:5] + b"\0" + answer[6:])
                self.socket.send(setup(session, term_len))
            elif answered == session:
                return kind, answer


def test_a_header_that_claims_a_terabyte_is_refused(ndwire, address):
    sender = Sender(ndwire, address)
    assert sender.open(1)[0] == STATUS
    sender.socket.send(data(1, 0, 0x80, 1 << 40, bytes(1376)))
    assert str(1 << 40) in ndwire.finish(sender.sub, 1)


def test_a_term_of_a_gibibyte_takes_no_memory(ndwire, address):
    sender = Sender(ndwire, address, "--count", 8)
    for session in range(1, 9):
        assert sender.open(session, 1 << 30)[0] == STATUS
        sender.socket.send(data(session, 0, 0xC0, 1, bytes(32)))
    assert len(ndwire.finish(sender.sub).splitlines()) == 8


@pytest.mark.parametrize(("flags", "limit"), [([], 4096), (["--max-peers", 3], 3)])
def test_a_flood_of_sessions_is_refused_and_the_first_goes_on(ndwire, address, flags, limit):
    sender = Sender(ndwire, address, "--count", 1, *flags)
    assert sender.open(1)[0] == STATUS
    # The receiver would answer one session at a time more slowly than it forgets them.
    for first in range(2, limit + 1000, 100):
        for session in range(first, first + 99):
            sender.socket.send(setup(session))
        sender.socket.send(setup(1))
        kind, answer = sender.open(first + 99)
    assert kind == REJECT and b"too many senders" in answer
    sender.socket.send(data(1, 0, 0xC0, 1, bytes(32)))
    assert "32" in sender.sub.stdout.readline()
    sender.sub.send_signal(signal.SIGTERM)


def test_a_message_past_the_limit_of_a_subscriber_is_not_sent(ndwire, channel):
    Path("long.bin").write_bytes(bytes(2000))
    ndwire.start("sub", channel, "--raw", "--max-message", "1kB")
    assert "1000" in ndwire.fails("pub", channel, "long.bin", "--raw")


def frame(rank, names):
    """Arrays of one true value, under names of one letter."""
    entry = struct.pack(f"<4BI{rank}Q", 1, rank, 0, 0, 1, *[1] * rank)
    table = b"".join(entry + name.encode().ljust(8, b"\0") for name in names)
    body = struct.pack("<4sHHIIQQ", b"\x89NDW", 1, 0, len(names), 0, 0, len(table)) + table
    for _ in names:
        body += bytes(-len(body) % 64) + b"\1"
    return body


@pytest.mark.parametrize(
    ("flags", "refusal"),
    [
        ([], "40 axes; the limit is 32"),
        (["--max-rank", 40], None),
        (["--max-rank", 40, "--max-arrays", 1], "2 arrays; the limit is 1"),
    ],
)
def test_a_subscriber_sets_its_limits_on_axes_and_arrays(ndwire, address, flags, refusal):
    Path("deep.bin").write_bytes(frame(40, "ab"))
    sub = ndwire.start("sub", f"udp://{address}", "--count", 1, "--out", "out", *flags)
    ndwire.run("pub", f"udp://{address}", "deep.bin", "--raw")
    if refusal:
        assert refusal in ndwire.finish(sub, 1)
    else:
        ndwire.finish(sub)
        assert load_file("out/000000.safetensors")["b"].shape == (1,) * 40


def test_a_zip_bomb_is_refused_before_it_is_unpacked(ndwire, channel):
    with zipfile.ZipFile("bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open("x.npy", "w") as member:
            np.save(member, np.zeros(64 << 20, "u1"))
        # Each further entry points at the same bytes.
        archive.filelist += [zipfile.ZipInfo(f"{n}.npy") for n in range(60_000)]
        for entry in archive.filelist[1:]:
            for field in ("header_offset", "compress_type", "compress_size", "file_size", "CRC"):
                setattr(entry, field, getattr(archive.filelist[0], field))
    error = ndwire.finish(ndwire.start("pub", channel, "bomb.npz", preexec_fn=capped), 1)
    assert "bomb.npz" in error and "it unpacks to" in error


def test_a_node_refuses_models_past_its_limits(ndwire):
    node = ndwire.serve("--max-models", 1, "--max-memory", "1MB")
    assert "at most 1000000" in ndwire.model(node).fails("create", "--shape", 1 << 38)
    ndwire.model(node).create("--shape", 1)
    assert "limit of 1 models" in ndwire.model(node, "v").fails("create", "--shape", 1)
