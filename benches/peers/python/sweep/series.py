"""Measurements that should lie on a smooth line, and the cliffs where they do not."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise


@dataclass
class Point:
    """One operation on `amount` of its series' unit. `measure` returns its seconds."""

    label: str
    amount: int
    measure: Callable[[], float]
    seconds: float = float("inf")
    note: str = ""

    @property
    def cost(self) -> float:
        return self.seconds / self.amount

    def take(self) -> None:
        """Noise only adds time, so the least counts."""
        self.seconds = min(self.seconds, self.measure())


@dataclass
class Cliff:
    point: Point
    beside: Point
    account: str


@dataclass
class Series:
    """A point is held against its neighbours if it `grows`, or else a `yardstick` or the median."""

    name: str
    unit: str
    points: list[Point]
    grows: bool = True
    yardstick: Point | None = None
    cliffs: list[Cliff] = field(default_factory=list)

    def run(self, factor: float) -> None:
        for point in self.points:
            point.take()
        # A cliff counts only if it is still there at a second look.
        suspects = {id(it): it for cliff in self.find(factor) for it in (cliff.point, cliff.beside)}
        for point in suspects.values():
            point.take()
        self.cliffs = self.find(factor)

    def find(self, factor: float) -> list[Cliff]:
        cliffs = []

        def compare(point: Point, beside: Point, ratio: float, what: str) -> None:
            if ratio > factor:
                cliffs.append(Cliff(point, beside, f"{ratio:.1f}x the {what} of {beside.label}"))

        each = f"time per {self.unit}"
        if self.grows:
            for small, large in pairwise(self.points):
                compare(large, small, large.cost / small.cost, each)
                compare(small, large, small.seconds / large.seconds, "time")
        else:
            by_cost = sorted(self.points, key=lambda it: it.cost)
            usual = self.yardstick or by_cost[(len(by_cost) - 1) // 2]
            for point in self.points:
                compare(point, usual, point.cost / usual.cost, each)
        return cliffs

    def __str__(self) -> str:
        lines = [self.name]
        for point in self.points:
            cliffs = [f"CLIFF {it.account}" for it in self.cliffs if it.point is point]
            times = f"{point.seconds * 1e6:13.3f} us {point.cost * 1e9:13.3f} ns/{self.unit}"
            remarks = "; ".join(filter(None, [point.note, *cliffs]))
            lines.append(f"  {point.label:20} {times}  {remarks}".rstrip())
        return "\n".join(lines)

    def as_json(self) -> object:
        points = [
            {"label": it.label, "amount": it.amount, "seconds": it.seconds, "note": it.note}
            for it in self.points
        ]
        cliffs = [{"label": it.point.label, "account": it.account} for it in self.cliffs]
        return {"series": self.name, "unit": self.unit, "points": points, "cliffs": cliffs}


def median_seconds(call: Callable[[], object], duration: float) -> float:
    """Calls it for `duration`, and at least three times after one to warm up."""
    call()
    times: list[float] = []
    stop = time.perf_counter() + duration
    while len(times) < 3 or time.perf_counter() < stop:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def size_label(size: int) -> str:
    """Such as `64 KiB + 1`."""
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        count = round(size / (1 << shift))
        rest = size - (count << shift)
        if count and abs(rest) < 256:
            return f"{count} {unit}" + (f" {'+' if rest > 0 else '-'} {abs(rest)}" if rest else "")
    return f"{size} B"
