"""A Ray actor. Ray starts it, so the harness's answering end has nothing to do."""

import json
import logging
import os
import subprocess
from collections import deque
from typing import Any, NoReturn

import numpy as np
import workloads
from end import End
from workloads import Ids, Numbers, Values

CALLS_IN_FLIGHT = 4
# Its agents go on starting for some seconds after `init` returns.
LEAST_WARM_UP = 4.0


class Link:
    def __init__(self, end: End, ray: Any) -> None:
        self.get, self.actor = ray.get, ray.remote(workloads.Answerer).remote(end.work)
        self.array = np.zeros(end.element_count, np.int32)
        self.calls: deque[Any] = deque()
        ray.get(self.actor.__ray_ready__.remote())

    def blank(self) -> Numbers:
        return self.array

    def send(self, array: Numbers) -> None:
        if len(self.calls) == CALLS_IN_FLIGHT:
            self.get(self.calls.popleft())
        self.calls.append(self.actor.take.remote(array))

    def receive(self) -> Numbers:
        reply: Numbers = self.get(list(self.calls))[-1]
        self.calls.clear()
        return reply


class Server(workloads.NumpyServer):
    def __init__(self, values: Values) -> None:
        """What comes from the object store is read-only."""
        super().__init__(values.copy())


class Client:
    def __init__(self, end: End, ray: Any) -> None:
        self.get, self.actor = ray.get, ray.remote(Server).remote(workloads.initial_values(end))
        ray.get(self.actor.__ray_ready__.remote())

    def push_pull(self, update: Values) -> Values:
        values: Values = self.get(self.actor.push_pull.remote(update))
        return values

    def pull_rows(self, ids: Ids) -> Values:
        rows: Values = self.get(self.actor.pull_rows.remote(ids))
        return rows

    def push_rows(self, ids: Ids, update: Values) -> None:
        self.get(self.actor.push_rows.remote(ids, update))


def start_ray(end: End) -> Any:
    """Ray listens on every address and asks after cloud metadata, so it gets no network."""
    links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
    names = [link["ifname"] for link in links if link]
    workloads.check(names == ["lo"], f"Ray runs only where loopback alone is up, not {names}")
    # Its store is touched at the start, and not by the first calls that are timed.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_preallocate_plasma_memory="1")
    import ray

    ray.init(
        address="local",
        num_cpus=1,
        object_store_memory=1 << 30,
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(end.folder),
    )
    return ray


def main(end: End) -> NoReturn:
    if not end.measures:
        end.announce()
        end.stay()
    ray = start_ray(end)
    end.warm_up = max(end.warm_up, LEAST_WARM_UP)
    try:
        if end.moves_arrays:
            outcome = workloads.measure_link(end, Link(end, ray))
        else:
            outcome = workloads.measure_client(end, Client(end, ray))
    finally:
        ray.shutdown()
    end.report(outcome)


if __name__ == "__main__":
    main(End())
