"""Gloo's point-to-point calls, into buffers that are made once and posted early."""

import os
from collections import deque
from itertools import cycle
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
import workloads
from end import End
from numpy.typing import NDArray
from workloads import Ids, Numbers, Values

# One is being worked on while another is on its way, and a third may be an echo.
BUFFERS = 3


class Pair:
    """It calls the group itself, which spares the checks of `dist.send` and `dist.recv`."""

    def __init__(self, end: End) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        rank, store = int(end.measures), f"file://{end.folder}/store"
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
        self.group: Any = dist.group.WORLD
        self.other = 1 - rank

    def send(self, array: NDArray[Any]) -> Any:
        return self.group.send([torch.from_numpy(array)], self.other, 0)

    def post(self, tensor: torch.Tensor) -> Any:
        return self.group.recv([tensor], self.other, 0)


class Link:
    def __init__(self, end: End, pair: Pair) -> None:
        self.pair = pair
        self.blanks = cycle(np.ones((BUFFERS, end.element_count), np.int32))
        gets_signals = end.measures and end.work == "array-stream"
        self.slots = cycle(np.ones((BUFFERS, 1 if gets_signals else end.element_count), np.int32))
        self.sending: deque[Any] = deque()
        self.posted = self.post()

    def post(self) -> tuple[Numbers, Any]:
        slot = next(self.slots)
        return slot, self.pair.post(torch.from_numpy(slot))

    def blank(self) -> Numbers:
        return next(self.blanks)

    def send(self, array: Numbers) -> None:
        self.sending.append(self.pair.send(array))
        if len(self.sending) > 1:
            self.sending.popleft().wait()

    def receive(self) -> Numbers:
        (slot, arrival), self.posted = self.posted, self.post()
        arrival.wait()
        return slot


class Client:
    def __init__(self, end: End, pair: Pair) -> None:
        self.pair, self.receipt = pair, torch.zeros(1)
        self.out = torch.ones(workloads.update_shape(end))
        self.result: Values = self.out.numpy()

    def exchange(self, reply: torch.Tensor, *arrays: NDArray[Any]) -> None:
        arrival = self.pair.post(reply)
        for sending in [self.pair.send(array) for array in arrays]:
            sending.wait()
        arrival.wait()

    def push_pull(self, update: Values) -> Values:
        self.exchange(self.out, update)
        return self.result

    def pull_rows(self, ids: Ids) -> Values:
        self.exchange(self.out, ids)
        return self.result

    def push_rows(self, ids: Ids, update: Values) -> None:
        self.exchange(self.receipt, ids, update)


def serve(end: End, pair: Pair) -> NoReturn:
    array, update = workloads.initial_values(end), torch.ones(workloads.update_shape(end))
    values = torch.from_numpy(array)
    arrival = pair.post(update) if end.work == "push-pull" else None
    while arrival is not None:
        arrival.wait()
        values.add_(update)
        arrival = pair.post(update)
        pair.send(array).wait()
    ids, receipt = torch.zeros(len(update), dtype=torch.int64), np.zeros(1, np.float32)
    while True:
        pair.post(ids).wait()
        pair.send(torch.index_select(values, 0, ids, out=update).numpy()).wait()
        for arrival in [pair.post(ids), pair.post(update)]:
            arrival.wait()
        values.index_add_(0, ids, update)
        pair.send(receipt).wait()


def main(end: End) -> NoReturn:
    if end.measures and end.moves_arrays:
        link = Link(end, Pair(end))
        end.report(workloads.measure_link(end, link))
    if end.measures:
        end.report(workloads.measure_client(end, Client(end, Pair(end))))
    # A group forms only when both ends are there.
    end.announce()
    try:
        if end.moves_arrays:
            link = Link(end, Pair(end))
            workloads.answer(end, link)
        else:
            serve(end, Pair(end))
    except RuntimeError as error:
        # That is how Gloo tells a server that its client has finished.
        if "by peer" not in str(error):
            raise
    end.stay()


if __name__ == "__main__":
    main(End())
