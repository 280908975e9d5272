"""The sections that go through the command line."""

import os
import resource
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from .rig import COUNTS, GIB, KIB, MEDIA, MIB, Rig
from .series import Point, Series, size_label

# Where the transport changes its ways: a datagram's payload with and without a key, the longest
# messages that are copied, inline, batched, pooled and offered, and the logs, terms and pools.
THRESHOLDS = (
    *(KIB, 1344, 1376, 4 * KIB, 16 * KIB, 64 * KIB, 128 * KIB, MIB, 2 * MIB),
    *(4 * MIB, 8 * MIB, 16 * MIB, 256 * MIB, 512 * MIB),
)


def sizes(rig: Rig) -> Iterator[Series]:
    """Streams of 1 B to 1 GiB, with and without a key."""
    lens = {4**power for power in range(16)} | {3, 31, 33, 1_000_003}
    lens |= {threshold + step for threshold in THRESHOLDS for step in (-1, 1)}
    key = rig.folder / "key"
    rig.json("keygen", key)

    def per_message(medium: str, size: int, flags: list[object]) -> float:
        result = rig.bench("throughput", rig.channel(medium), "--size", size, *flags)
        return 1 / float(result["messages_per_s"])

    keyings: dict[str, list[object]] = {"": [], " with a key": ["--key-file", key]}
    for medium in MEDIA:
        for keying, flags in keyings.items():
            points = [
                Point(size_label(size), size, partial(per_message, medium, size, flags))
                for size in sorted(lens)
                if size <= rig.largest
            ]
            yield Series(f"stream over {medium}{keying}", "B", points)


def workers(rig: Rig) -> Iterator[Series]:
    """A sync pass of 1 to 32 workers."""

    def per_pass(medium: str, size: int, count: int) -> float:
        flags = ["--size", size, "--workers", count, "--rows", 1, "--batch", 1]
        result = rig.bench("params", *flags, *["--udp"] * (medium == "udp"))
        return float(result["dense"]["p50_us"]) / 1e6

    for medium in MEDIA:
        for size in (KIB, MIB):
            points = [Point(str(it), it, partial(per_pass, medium, size, it)) for it in COUNTS]
            yield Series(f"workers in a pass of {size_label(size)} over {medium}", "worker", points)


def files(rig: Rig) -> Iterator[Series]:
    """Large files through pub and sub, and through a node, with each process's peak memory."""
    lens = [min(GIB, rig.largest) // 4 // share * 4 for share in (100, 10, 1)]
    for size in lens:
        write_npy(rig.folder / f"{size}.npy", size)
    for name, move in (("pub and sub", publish), ("create, push and pull", serve)):
        for medium in MEDIA:
            points = [file_point(rig, move, medium, size) for size in lens]
            yield Series(f"a file by {name} over {medium}", "B", points)


Peaks = dict[str, int]


def file_point(
    rig: Rig, move: Callable[[Rig, str, Path, Path], Peaks], medium: str, size: int
) -> Point:
    def measure() -> float:
        source, out = rig.folder / f"{size}.npy", rig.folder / "out"
        out.mkdir()
        start = time.perf_counter()
        peaks = move(rig, medium, source, out)
        seconds = time.perf_counter() - start
        [arrived] = out.iterdir()
        if not holds_the_same(source, arrived, size):
            raise RuntimeError(f"{arrived} differs from {source}")
        shutil.rmtree(out)
        # A child inherits the peak of this process, which hides any lower one of its own.
        floor = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KIB
        shares = (
            f"{who} {peak / size:.2f}x" if peak > floor else f"{who} under {floor / MIB:.0f} MiB"
            for who, peak in peaks.items()
        )
        point.note = "peak memory: " + ", ".join(shares)
        return seconds

    # On a virtual machine, the first run also pays for the memory that its host had taken back.
    point = Point(f"{size / MIB:.1f} MiB", size, lambda: min(measure() for _ in range(3)))
    return point


def write_npy(path: Path, size: int) -> None:
    """In pieces, as a child's peak memory starts from that of this process."""
    header = {"descr": "<i4", "fortran_order": False, "shape": (size // 4,)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for first in range(0, size // 4, MIB // 4):
            file.write(np.arange(first, min(first + MIB // 4, size // 4), dtype="<i4").data)


def holds_the_same(one: Path, other: Path, size: int) -> bool:
    """Whether the last `size` bytes agree. Headers may be padded differently."""
    with one.open("rb") as a, other.open("rb") as b:
        a.seek(-size, os.SEEK_END)
        b.seek(-size, os.SEEK_END)
        return all(piece == b.read(MIB) for piece in iter(partial(a.read, MIB), b""))


def peak_at_exit(process: "subprocess.Popen[bytes]") -> int:
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return usage.ru_maxrss * KIB


def peak_of(rig: Rig, *args: object) -> int:
    with rig.started(*args) as process:
        return peak_at_exit(process)


def publish(rig: Rig, medium: str, source: Path, out: Path) -> Peaks:
    channel = rig.channel(medium)
    if medium == "udp":
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.bind(("127.0.0.1", 0))
            channel = "udp://{}:{}".format(*probe.getsockname())
    with rig.started("sub", channel, "--count", 1, "--out", out, "--quiet") as subscriber:
        return {"pub": peak_of(rig, "pub", channel, source), "sub": peak_at_exit(subscriber)}


def serve(rig: Rig, medium: str, source: Path, out: Path) -> Peaks:
    with rig.node(medium) as (server, process):
        peaks = {
            "create": peak_of(rig, "create", server, "w", "--from", source, "--rule", "set"),
            "push": peak_of(rig, "push", server, "w", source),
            "pull": peak_of(rig, "pull", server, "w", "--out", out / "pulled.npy"),
        }
        status = Path(f"/proc/{process.pid}/status").read_text()
        return {**peaks, "node": int(status.split("VmHWM:")[1].split()[0]) * KIB}
