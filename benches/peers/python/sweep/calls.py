"""The sections that go through the Python module."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import combinations, count, cycle
from typing import Any

import ml_dtypes
import ndwire as nd
import numpy as np
from numpy.typing import NDArray

from .rig import COUNTS, KIB, MEDIA, MIB, Rig
from .series import Point, Series, size_label

DTYPES = (
    *(np.bool_, np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64),
    *(np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.complex64, np.complex128),
)
NAMES = (f"model{number}" for number in count())

Array = NDArray[Any]


@contextmanager
def client(rig: Rig, medium: str, *flags: object) -> Iterator[nd.Client]:
    with rig.node(medium, *flags) as (server, _), nd.connect([server], worker=0) as connected:
        yield connected


@contextmanager
def stream(rig: Rig, medium: str) -> Iterator[tuple[nd.Publisher, nd.Subscriber]]:
    with (
        nd.Subscriber(rig.channel(medium)) as subscriber,
        nd.Publisher(subscriber.channel) as publisher,
    ):
        yield publisher, subscriber


def ones(size: int, dtype: Any = np.float32) -> Array:
    return np.ones(size // np.dtype(dtype).itemsize, dtype)


def rounds(
    rig: Rig, server: nd.Client, label: str, amount: int, values: Any, **training: Any
) -> Point:
    """Pushes and pulls, on a model of its own."""
    model = server.create(next(NAMES), values, **training)
    return rig.timed(label, amount, partial(model.push_pull, values))


def dtypes(rig: Rig) -> Iterator[Series]:
    """Push, add and pull, and the sum, of 4 MiB of each type."""
    arrays = {np.dtype(it).name: ones(4 * MIB, it) for it in DTYPES}
    with client(rig, "ipc") as server:
        points = [rounds(rig, server, name, it.nbytes, it) for name, it in arrays.items()]
        yield Series("push and pull of 4 MiB by type", "B", points, grows=False)
        points = [
            rig.timed(name, it.nbytes, partial(server.create(name, it).aggregate, "sum"))
            for name, it in arrays.items()
        ]
        yield Series("sum of 4 MiB by type", "B", points, grows=False)


def dense(rig: Rig) -> Iterator[Series]:
    """Push, add and pull of 4 B to 256 MiB, in memory and with --data."""
    lens = {4**power for power in range(1, 15)}
    lens |= {it + 4 for it in (16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB)}
    for medium, stores in (("ipc", False), ("udp", False), ("ipc", True)):
        largest = min(rig.largest, 64 * MIB) if stores else rig.largest
        with client(rig, medium, *["--data", rig.folder / "data"] * stores) as server:
            points = [
                rounds(rig, server, size_label(it), it, ones(it))
                for it in sorted(lens)
                if it <= largest
            ]
            yield Series(f"push and pull over {medium}{' with --data' * stores}", "B", points)


def strides(rig: Rig) -> Iterator[Series]:
    """4 MiB that are not contiguous, beside the time that NumPy takes to make them so."""
    base = np.arange(2048 * 2048, dtype=np.float32).reshape(2048, 2048)
    square = base[:1024, :1024].copy()
    views = {
        "contiguous": square,
        "every other row": base[::2, :1024],
        "every other column": base[:1024, ::2],
        "reversed": square[::-1, ::-1],
        "transposed": square.T,
        "channels first": square.reshape(512, 512, 4).transpose(2, 0, 1),
        "broadcast": np.broadcast_to(square[0], square.shape),
    }

    def carry(
        publisher: nd.Publisher, subscriber: nd.Subscriber, view: Array, copies: bool
    ) -> Array:
        publisher.send(np.ascontiguousarray(view) if copies else view)
        return subscriber.recv().array

    with stream(rig, "ipc") as ends:
        for name, view in views.items():
            np.testing.assert_array_equal(carry(*ends, view, False), view)
            points = [
                rig.timed(label, view.nbytes, partial(carry, *ends, view, copies))
                for label, copies in (("as it is", False), ("after NumPy's copy", True))
            ]
            yield Series(f"send and receive: {name}", "B", points, grows=False, yardstick=points[1])


def state_dicts(rig: Rig) -> Iterator[Series]:
    """Dicts of 3 to 3,000 tensors of 4 KiB, as messages and as models."""
    dicts = [{f"layers.{it}.weight": ones(4 * KIB) for it in range(n)} for n in (3, 30, 300, 3000)]

    def carry(
        publisher: nd.Publisher, subscriber: nd.Subscriber, tensors: dict[str, Array]
    ) -> object:
        publisher.send(tensors)
        return dict(subscriber.recv())

    for medium in MEDIA:
        with stream(rig, medium) as ends:
            points = [rig.timed(str(len(it)), len(it), partial(carry, *ends, it)) for it in dicts]
            yield Series(f"tensors in a message over {medium}", "tensor", points)
        with client(rig, medium) as server:
            points = [rounds(rig, server, str(len(it)), len(it), it) for it in dicts]
            yield Series(f"tensors in a push and pull over {medium}", "tensor", points)


def sub_tensors(rig: Rig) -> Iterator[Series]:
    """Lines and planes of a cube of 256 elements a side, along each axis."""
    side = 256
    with client(rig, "ipc") as server:
        model = server.create("cube", np.ones((side,) * 3, np.float32))
        indices = cycle(range(side))

        def read(axes: list[int]) -> object:
            return model.read(along=axes, index=next(indices))

        def push(axes: list[int], update: Array) -> None:
            model.push(nd.Along(axes, next(indices), update))

        for rank, noun in ((1, "line"), (2, "plane")):
            update = np.ones((side,) * rank, np.float32)
            spans = [list(it) for it in combinations(range(3), rank)]
            for verb, call in (("read", read), ("push", partial(push, update=update))):
                points = [
                    rig.timed(f"along {it}", update.nbytes, partial(call, it)) for it in spans
                ]
                yield Series(f"{verb} a {noun}", "B", points, grows=False)


def tables(rig: Rig) -> Iterator[Series]:
    """Pull and push of rows, by the batch, the height and the width, dense and hashed."""

    def point(server: nd.Client, hashed: bool, varied: str, **shape: int) -> Point:
        batch, rows, columns = ({"batch": 10_000, "rows": 200_000, "columns": 16} | shape).values()
        model = server.create(
            next(NAMES), nd.Table(columns) if hashed else nd.Tensor((rows, columns))
        )
        ids = np.arange(rows, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15 if hashed else 1)
        model.push_rows(ids, np.ones((rows, columns), np.float32))
        batches = cycle(np.random.default_rng(1).choice(ids, (16, batch)))
        update = np.ones((batch, columns), np.float32)

        def pull_and_push() -> None:
            model.pull_rows(chosen := next(batches))
            model.push_rows(chosen, update)

        return rig.timed(
            f"{shape[varied]:,}", columns if varied == "columns" else batch, pull_and_push
        )

    ranges = {
        "batch": ("row", (1, 10, 100, 1000, 10_000, 100_000, 1_000_000)),
        "rows": ("row", (2000, 20_000, 200_000, 2_000_000)),
        "columns": ("column", (1, 3, 16, 17, 64, 257)),
    }
    for hashed in (False, True):
        for varied, (unit, values) in ranges.items():
            with client(rig, "ipc") as server:
                points = [point(server, hashed, varied, **{varied: it}) for it in values]
                name = f"{'hashed' if hashed else 'dense'} table by its {varied}"
                yield Series(name, unit, points, grows=varied != "rows")


def training(rig: Rig) -> Iterator[Series]:
    """Each updater, and each rule."""
    updaters = (nd.Async(), nd.Sync(1), nd.SoftSync(1), nd.Timed(0.01), nd.SSP(1, 2))
    rules = (
        *(nd.Add(), nd.Mean(), nd.Set(), nd.SGD(), nd.Adagrad()),
        *(nd.RMSprop(), nd.Adadelta(), nd.Adam(), nd.AdamW(), nd.FTRL()),
    )

    def point(server: nd.Client, size: int, **choice: Any) -> Point:
        # `push_pull` would wait for the clock of `Timed`.
        def push_and_pull() -> None:
            model.push(update)
            model.pull()

        update = ones(size)
        model = server.create(next(NAMES), update, **choice)
        return rig.timed(type(*choice.values()).__name__, size, push_and_pull)

    with client(rig, "ipc") as server:
        for size in (KIB, 4 * MIB):
            points = [point(server, size, updater=it) for it in updaters]
            yield Series(
                f"push, then pull, of {size_label(size)} by updater", "B", points, grows=False
            )
        points = [point(server, 4 * MIB, rule=it) for it in rules]
        yield Series("push, then pull, of 4 MiB by rule", "B", points, grows=False)


def subscribers(rig: Rig) -> Iterator[Series]:
    """A stream to 1 to 32 `ndwire sub` processes."""

    def per_message(channel: str, size: int, listeners: int) -> float:
        with ExitStack() as stack:
            publisher, array = stack.enter_context(nd.Publisher(channel)), ones(size)
            for _ in range(listeners):
                stack.enter_context(rig.started("sub", publisher.channel, "--quiet"))
            publisher.wait_for(listeners)
            for duration in (rig.duration, 2 * rig.duration):
                start, sent = time.perf_counter(), 0
                while time.perf_counter() - start < duration:
                    publisher.send(array)
                    sent += 1
                publisher.flush()
            seconds = (time.perf_counter() - start) / sent
            publisher.close()
            return seconds

    for medium, channel in (("ipc", rig.channel("ipc")), ("udp", "fanout://127.0.0.1:0")):
        for size in (KIB, MIB):
            points = [Point(str(it), it, partial(per_message, channel, size, it)) for it in COUNTS]
            yield Series(f"subscribers to {size_label(size)} over {medium}", "subscriber", points)
