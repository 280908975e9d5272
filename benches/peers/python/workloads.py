"""The work that every Python contestant does, and the checks that it was done."""

import time
from itertools import cycle
from typing import Protocol

import numpy as np
from end import End
from numpy.typing import NDArray

Numbers = NDArray[np.int32]
Values = NDArray[np.float32]
Ids = NDArray[np.int64]

# Numbers that ask for a reply, and for the last one.
SYNCHRONISE = -1
CLOSE = -2
BLOCK_LEN = 4096

TABLE_ROWS = 2_000_000
COLUMNS = 16
# Together they name most of the table, so that no batch finds its rows in the cache.
BATCHES = 32


class Link(Protocol):
    """Carries arrays to the other end and back, in order."""

    def blank(self) -> Numbers:
        """An array of the run's size that may be written and then sent."""

    def send(self, array: Numbers, /) -> object: ...

    def receive(self) -> Numbers: ...


class Client(Protocol):
    """A parameter server that holds `initial_values`. Pulls and pushes of rows alternate."""

    def push_pull(self, update: Values, /) -> Values: ...

    def pull_rows(self, ids: Ids, /) -> Values: ...

    def push_rows(self, ids: Ids, update: Values, /) -> object: ...


def check(holds: bool | np.bool_, complaint: str) -> None:
    if not holds:
        raise RuntimeError(complaint)


def fill(array: Numbers, number: int) -> None:
    """By copies of a block, as in Rust. NumPy's own `fill` is slower, and would hide the call."""
    array.reshape(-1, BLOCK_LEN)[:] = np.full(BLOCK_LEN, number, array.dtype)


def measure_link(end: End, link: Link) -> object:
    send, receive, array, number = link.send, link.receive, link.blank(), 0

    def ask(array: Numbers, number: int) -> None:
        array[0] = number
        send(array)
        if receive().item(0) != number:
            raise RuntimeError(f"the reply to {number} is wrong")

    def round_trip() -> None:
        nonlocal number
        number += 1
        ask(array, number)

    if end.work == "array-round-trip":
        outcome, _ = end.time(round_trip)
    else:
        for duration in (end.warm_up, end.duration):
            start, first = time.perf_counter(), number
            while number == first or time.perf_counter() - start < duration:
                number += 1
                array = link.blank()
                fill(array, number)
                send(array)
            ask(link.blank(), SYNCHRONISE)
            outcome = {"messages_per_s": (number - first) / (time.perf_counter() - start)}
    ask(link.blank(), CLOSE)
    return outcome


class Answerer:
    """The other end of `measure_link`."""

    def __init__(self, work: str) -> None:
        self.echoes, self.count = work == "array-round-trip", 0

    def take(self, array: Numbers) -> Numbers | None:
        """Returns the reply, if one is due."""
        if self.echoes:
            return array
        if array.item(0) < 0:
            return array[:1]
        self.count += 1
        # It reads every element, and a stale or unwritten one would be less.
        check(array.min() == self.count, f"array {self.count} is damaged or out of order")
        return None


def answer(end: End, link: Link) -> None:
    take, send, receive, number = Answerer(end.work).take, link.send, link.receive, 0
    while number != CLOSE:
        array = receive()
        number, reply = array.item(0), take(array)
        if reply is not None:
            send(reply)
        # A contestant that lends its memory may reuse it only once it is let go.
        del array, reply


def update_shape(end: End) -> tuple[int, ...]:
    return (end.element_count // COLUMNS, COLUMNS) if end.work == "rows" else (end.element_count,)


def initial_values(end: End) -> Values:
    """Ones and not zeros, so that every page is real."""
    return np.ones((TABLE_ROWS, COLUMNS) if end.work == "rows" else end.element_count, np.float32)


def measure_client(end: End, client: Client) -> object:
    ones = np.ones(update_shape(end), np.float32)
    if end.work == "push-pull":
        push_pull = client.push_pull
        outcome, count = end.time(lambda: push_pull(ones))
        check((push_pull(ones) == count + 2).all(), "the values are not the sum of the pushes")
        return outcome

    batches = np.random.default_rng(1).integers(TABLE_ROWS, size=(BATCHES, len(ones)))
    turns = cycle(batches)

    def pull_and_push() -> None:
        ids = next(turns)
        client.pull_rows(ids)
        client.push_rows(ids, ones)

    outcome, count = end.time(pull_and_push)
    pushes = np.bincount(batches.ravel(), minlength=TABLE_ROWS) * (count // BATCHES)
    pushes += np.bincount(batches[: count % BATCHES].ravel(), minlength=TABLE_ROWS)
    expected = 1 + pushes[batches[0], np.newaxis]
    check(
        (client.pull_rows(batches[0]) == expected).all(), "the rows are not the sum of the pushes"
    )
    return outcome


class NumpyServer:
    """What a server does with NumPy alone. It is a `Client` with no distance to it."""

    def __init__(self, values: Values) -> None:
        self.values = values

    def push_pull(self, update: Values) -> Values:
        self.values += update
        return self.values

    def pull_rows(self, ids: Ids) -> Values:
        return self.values.take(ids, axis=0)

    def push_rows(self, ids: Ids, update: Values) -> None:
        # `add.at` is quick only in one dimension, and pairs of floats need half the indices.
        width = COLUMNS // 2
        places = (ids * width)[:, np.newaxis] + np.arange(width)
        pairs, terms = (it.view(np.complex64).ravel() for it in (self.values, update))
        np.add.at(pairs, places.ravel(), terms)
