"""pub, sub and bench."""

import json
import os
import pty
import resource
import signal
import struct
import time
import uuid
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from conftest import PATIENCE


def test_raw_bytes_arrive_as_they_are(carry):
    contents = [b"", b"\x00", os.urandom(10_000_001)]
    for number, content in enumerate(contents):
        Path(str(number)).write_bytes(content)
    received = carry(0, 1, 2, flags=["--raw"])
    assert [path.name for path in received] == ["000000.bin", "000001.bin", "000002.bin"]
    assert [path.read_bytes() for path in received] == contents


def test_numbering_goes_on_after_the_files_that_are_there(carry):
    Path("out").mkdir()
    Path("out/000041.bin").write_text("kept")
    np.save("a.npy", [1])
    assert [path.name for path in carry("a.npy")] == ["000041.bin", "000042.npy"]
    assert Path("out/000041.bin").read_text() == "kept"


def test_the_publisher_may_start_first_and_repeats_at_its_rate(ndwire, channel):
    np.save("a.npy", np.ones((2, 3), "f4"))
    pub = ndwire.start("pub", channel, "a.npy", "--repeat", 5, "--rate", 20, "--stream", 7)
    time.sleep(0.3)
    start = time.monotonic()
    lines = ndwire.run("sub", channel, "--count", 5, "--stream", 7, "--json").splitlines()
    assert time.monotonic() - start >= 4 / 20
    assert [json.loads(line)["arrays"][0]["shape"] for line in lines] == [[2, 3]] * 5
    assert "sent 5 messages" in ndwire.finish(pub)


def test_nobody_at_the_other_end_is_an_error(ndwire, channel):
    np.save("a.npy", [1])
    assert "waiting for a subscriber" in ndwire.fails("pub", channel, "a.npy", "--timeout", 0.2)
    assert "waiting for a message" in ndwire.fails("sub", channel, "--timeout", "200ms")


def test_a_subscriber_that_leaves_early_fails_the_publisher(ndwire, channel):
    np.save("a.npy", np.zeros(1 << 20))
    sub = ndwire.start("sub", channel, "--count", 1)
    error = ndwire.fails("pub", channel, "a.npy", "--repeat", 100, "--timeout", 2)
    assert "closed before" in error or "waiting for a subscriber" in error
    ndwire.finish(sub)


ACKNOWLEDGING_CHANNELS = ["udp://{address}", "fanout://{address}", "ipc://{name}"]


@pytest.mark.parametrize("template", ACKNOWLEDGING_CHANNELS)
def test_messages_beyond_the_count_fail_the_publisher(ndwire, template, address):
    channel = template.format(address=address, name=uuid.uuid4())
    np.save("a.npy", [1])
    sub = ndwire.start("sub", channel, "--count", 2)
    error = ndwire.fails("pub", channel, "a.npy", "--repeat", 5, "--timeout", 5)
    # On a busy machine the subscriber may have gone before the third is sent.
    assert "closed before it had taken" in error or "waiting for a subscriber" in error
    assert len(ndwire.finish(sub).splitlines()) == 2


@pytest.mark.parametrize("template", ACKNOWLEDGING_CHANNELS)
def test_a_message_that_cannot_be_written_fails_the_publisher(ndwire, template, address):
    channel = template.format(address=address, name=uuid.uuid4())
    Path("small").write_bytes(bytes(10))
    Path("large").write_bytes(bytes(2 << 20))

    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    sub = ndwire.start("sub", channel, "--raw", "--out", "out", preexec_fn=limit_file_size)
    assert "had taken 1 of the messages" in ndwire.fails("pub", channel, "small", "large", "--raw")
    assert "cannot write" in ndwire.finish(sub, 1)
    assert os.listdir("out") == ["000000.bin"]


def test_a_publisher_that_is_killed_fails_the_subscriber(ndwire, channel):
    np.save("a.npy", [1])
    sub = ndwire.start("sub", channel)
    pub = ndwire.start("pub", channel, "a.npy", "--repeat", 1000, "--rate", 10)
    sub.stdout.readline()
    pub.kill()
    assert "messages may be missing" in ndwire.finish(sub, 1)


def test_everything_that_was_acknowledged_is_saved_before_ctrl_c(ndwire, channel):
    np.save("a.npy", [1])
    sub = ndwire.start("sub", channel, "--out", "out", "--quiet")
    ndwire.run("pub", channel, "a.npy", "--repeat", 300)
    assert len(os.listdir("out")) == 300
    sub.send_signal(signal.SIGINT)
    ndwire.finish(sub)


def test_a_closed_pipe_saves_everything_that_was_acknowledged(ndwire, channel):
    np.save("a.npy", [1])
    sub = ndwire.start("sub", channel, "--out", "out")
    # Its lines are more than the pipe holds, so some messages still wait when that is closed.
    pub = ndwire.start("pub", channel, "a.npy", "--repeat", 3000)
    ndwire.wait_until(lambda: count_sent_messages(ndwire, pub) == 3000)
    sub.stdout.close()
    assert sub.wait(PATIENCE) == 0
    untaken_count = 3000 - len(os.listdir("out"))
    assert f"had taken {untaken_count} of the messages" in ndwire.finish(pub, 1)


def count_sent_messages(ndwire, pub):
    processes = [it for it in ndwire.json("stat")["processes"] if it["pid"] == pub.pid]
    return sum(stream["messages"] for it in processes for stream in it["streams"] or [])


def frame(name=b"", address=(0, b""), meta=b""):
    """Two bytes, 7 and 8, as one array."""
    kind, place = address
    table = struct.pack("<4BIQ", 6, 1, kind, 0, len(name), 2) + place + name + bytes(-len(name) % 8)
    head = struct.pack("<4sHHIIQQ", b"\x89NDW", 1, 0, 1, len(meta), 0, len(table)) + table + meta
    return head + bytes(-len(head) % 64) + b"\7\10"


def deliver(ndwire, channel, message, status=0):
    Path("message").write_bytes(message)
    sub = ndwire.start("sub", channel, "--count", 1, "--out", "out")
    ndwire.run("pub", channel, "message", "--raw")
    ndwire.finish(sub, status)
    [path] = Path("out").iterdir()
    return path


def test_rows_are_saved_with_their_ids(ndwire, channel):
    saved = load_file(deliver(ndwire, channel, frame(address=(2, struct.pack("<2Q", 50, 20)))))
    assert (saved["array"].tolist(), saved["array.ids"].tolist()) == ([7, 8], [50, 20])


def test_a_sub_tensor_is_not_saved_as_a_whole_one(ndwire, channel):
    message = frame(address=(1, struct.pack("<IIQ", 1, 0, 3)))
    assert deliver(ndwire, channel, message, status=1).read_bytes() == message


def test_metadata_that_is_not_text_is_saved_as_json(ndwire, channel):
    path = deliver(ndwire, channel, frame(b"q", meta=b'{"task": "pick", "at": [1, 2]}'))
    with safe_open(path, "numpy") as file:
        assert file.metadata() == {
            "task": "pick",
            "at": "[1,2]",
            "ndwire.meta": '{"task": "pick", "at": [1, 2]}',
        }


def test_a_message_that_is_no_frame_is_kept_and_reported(ndwire, channel):
    Path("junk").write_bytes(b"junk")
    sub = ndwire.start("sub", channel, "--count", 1, "--out", "out")
    ndwire.run("pub", channel, "junk", "--raw")
    assert "--raw" in ndwire.finish(sub, 1)
    assert Path("out/000000.bin").read_bytes() == b"junk"


def test_an_address_beyond_loopback_needs_the_flag(ndwire):
    np.save("a.npy", [1])
    for command in [
        ("pub", "udp://192.0.2.1:7000", "a.npy"),
        ("sub", "udp://0.0.0.0:7000"),
        ("serve", "--listen", "0.0.0.0:7000"),
        ("status", "192.0.2.1:7000"),
    ]:
        assert "--plaintext" in ndwire.fails(*command)


def test_a_long_transfer_shows_a_bar_on_a_terminal_only(ndwire, channel, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    np.save("a.npy", np.zeros(64 << 20, "u1"))
    sub = ndwire.start("sub", channel, "--count", 2, "--quiet")
    screen, terminal = pty.openpty()
    ndwire.finish(ndwire.start("pub", channel, "a.npy", stderr=terminal))
    os.set_blocking(screen, False)
    assert b"/64.00 MiB" in os.read(screen, 1 << 16)
    assert ndwire.start("pub", channel, "a.npy").communicate()[1] == ""
    ndwire.finish(sub)


@pytest.mark.parametrize("size", [0, 32, "100KiB"])
def test_bench_reports_its_figures(ndwire, channel, size):
    latency = ndwire.json("bench", "latency", channel, "--size", size, "--duration", 0.1)
    assert 0 < latency["p50_us"] <= latency["p99_us"]
    stream = ndwire.json("bench", "throughput", channel, "--size", size, "--duration", 0.1)
    assert stream["messages_per_s"] > 0
    assert stream["bytes_per_s"] == pytest.approx(stream["messages_per_s"] * stream["size"])


def test_bench_takes_one_role_and_a_rate(ndwire, channel):
    answer = ndwire.start("bench", "latency", channel, "--role", "answer")
    flags = ["--role", "measure", "--rate", 500, "--duration", 0.2]
    assert ndwire.json("bench", "latency", channel, *flags)["count"] == 100
    ndwire.finish(answer)
