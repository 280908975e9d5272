"""ndwire's Python module, on its defaults."""

from typing import NoReturn, cast

import ndwire as nd
import numpy as np
import workloads
from end import End
from workloads import Ids, Numbers, Values


class Link:
    def __init__(self, end: End) -> None:
        leaving, arriving = (
            f"udp://{address}" if end.medium == "udp" else f"ipc://{end.folder.name}-{address}"
            for address in (end.there, end.here)
        )
        self.subscriber, self.publisher = nd.Subscriber(arriving), nd.Publisher(leaving)
        self.array = np.zeros(end.element_count, np.int32)
        self.send = self.publisher.send

    def blank(self) -> Numbers:
        return self.array

    def receive(self) -> Numbers:
        return self.subscriber.recv().array


class Client:
    def __init__(self, end: End) -> None:
        server = f"udp://{end.server}" if end.medium == "udp" else end.server
        self.model = nd.connect([server], worker=0).create("w", workloads.initial_values(end))

    def push_pull(self, update: Values) -> Values:
        return cast(Values, self.model.push_pull(update))

    def pull_rows(self, ids: Ids) -> Values:
        return cast(Values, self.model.pull_rows(ids))

    def push_rows(self, ids: Ids, update: Values) -> None:
        self.model.push_rows(ids, update)


def main(end: End) -> NoReturn:
    if end.measures and end.moves_arrays:
        end.report(workloads.measure_link(end, Link(end)))
    if end.measures:
        end.report(workloads.measure_client(end, Client(end)))
    held = Link(end) if end.moves_arrays else nd.Node(end.here)
    end.announce()
    if isinstance(held, Link):
        workloads.answer(end, held)
    end.stay()


if __name__ == "__main__":
    main(End())
