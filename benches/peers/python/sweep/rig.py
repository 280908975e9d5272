"""What every section measures with: the ndwire command, a folder, and limits."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .series import Point, median_seconds

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
MEDIA = ("ipc", "udp")
COUNTS = (1, 2, 4, 8, 16, 32)


@dataclass
class Rig:
    binary: str
    folder: Path
    duration: float
    largest: int

    def channel(self, medium: str) -> str:
        return f"ipc://sweep-{os.getpid()}" if medium == "ipc" else "udp://127.0.0.1:0"

    def json(self, *args: object) -> Any:
        return json.loads(subprocess.check_output([self.binary, *map(str, args), "--json"]))

    def bench(self, *args: object) -> Any:
        return self.json("bench", *args, "--duration", self.duration)

    def timed(self, label: str, amount: int, call: Callable[[], object]) -> Point:
        return Point(label, amount, lambda: median_seconds(call, self.duration))

    @contextmanager
    def started(self, *args: object) -> Iterator["subprocess.Popen[bytes]"]:
        with subprocess.Popen([self.binary, *map(str, args)], stdout=subprocess.PIPE) as process:
            try:
                yield process
            finally:
                process.terminate()

    @contextmanager
    def node(self, medium: str, *flags: object) -> Iterator[tuple[str, "subprocess.Popen[bytes]"]]:
        """A node, as a client names it, and its process."""
        with self.started("serve", "--listen", "127.0.0.1:0", "--json", *flags) as process:
            assert process.stdout
            address = json.loads(process.stdout.readline())["address"]
            yield (f"udp://{address}" if medium == "udp" else address), process
