"""The life of an end that is written in Python. The crate in `../end` describes its argument."""

import json
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn


class End:
    """One end of one run. Once it is made, the process cannot outlive the harness."""

    def __init__(self) -> None:
        told = json.loads(sys.argv[1])
        plan = told["plan"]
        self.contestant: str = told["contestant"]
        self.measures: bool = told["measures"]
        self.work: str = told["work"]
        self.medium: str = told["tuning"]["medium"]
        self.spins: bool = told["tuning"]["spins"]
        self.here: str = told["here"]
        self.there: str = told["there"]
        self.folder = Path(told["folder"])
        self.size: int = plan["size"]
        self.warm_up, self.duration, self.timeout = (
            float(plan[name]["secs"] + plan[name]["nanos"] / 1e9)
            for name in ("warm_up", "duration", "timeout")
        )
        # Libraries print too, so the harness gets a descriptor that they do not know.
        self._harness = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        threading.Thread(target=self._leave_when_dismissed, daemon=True).start()

    @staticmethod
    def _leave_when_dismissed() -> None:
        os.read(0, 1)
        os._exit(0)

    @property
    def element_count(self) -> int:
        """Every array has elements of four bytes."""
        return self.size // 4

    @property
    def moves_arrays(self) -> bool:
        """Whether the other end is its like, and not a parameter server."""
        return self.work.startswith("array-")

    @property
    def server(self) -> str:
        """The address of the answering end."""
        return self.there if self.measures else self.here

    def announce(self) -> None:
        """Tells the harness that this end listens."""
        print("null", file=self._harness)

    @staticmethod
    def stay() -> NoReturn:
        """Sleeps until the run is over."""
        while True:
            time.sleep(60)

    def report(self, outcome: object) -> NoReturn:
        """Ends the process too, without waiting for sockets to linger."""
        print(json.dumps(outcome), file=self._harness)
        os._exit(0)

    def time(self, call: Callable[[], object]) -> tuple[object, int]:
        """Times `call` again and again after warming up. Also returns how often it was called."""
        clock, count = time.perf_counter_ns, 0
        for duration in (self.warm_up, self.duration):
            times: list[int] = []
            stop, now = clock() + int(duration * 1e9), 0
            while now < stop:
                called_at = clock()
                call()
                now = clock()
                times.append(now - called_at)
            count += len(times)
        return {"times": list(Counter(times).items())}, count
