"""pyzmq and NumPy. Both ends know the types and shapes, so a message is an array's bare bytes."""

import os
from typing import Any, NoReturn, cast

import numpy as np
import workloads
import zmq
from end import End
from numpy.typing import NDArray
from workloads import COLUMNS, Ids, Numbers, Values

# Few enough large messages to stay in the cache.
HIGH_WATER_MARK = 4
# As plain integers, since operations on an enum would slow the polling loop.
EVENTS, POLLIN, POLLOUT = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.POLLOUT)


class Socket:
    """A `Link`, and a `Client` of `serve`."""

    def __init__(self, end: End) -> None:
        self.element_count, self.spins = end.element_count, end.spins
        # Only a stream fills the queue.
        self.spins_to_send = end.spins and end.work == "array-stream"
        # Lending a buffer costs more than copying a small one.
        self.copies = end.size < zmq.COPY_THRESHOLD
        self.socket: zmq.Socket[bytes] = zmq.Context().socket(zmq.PAIR)
        self.socket.hwm = HIGH_WATER_MARK
        endpoint = f"tcp://{end.server}"
        if end.medium == "unix":
            endpoint = f"ipc://{end.folder}/socket"
            # TCP grows its own buffers, and Unix sockets do not.
            self.socket.sndbuf = self.socket.rcvbuf = 4 << 20
        (self.socket.connect if end.measures else self.socket.bind)(endpoint)

    def spin_until(self, event: int) -> None:
        """The I/O thread may need this core, so a poll that fails yields it."""
        while not cast(int, self.socket.get(EVENTS)) & event:
            os.sched_yield()

    def send(self, array: NDArray[Any], flags: int = 0) -> None:
        if self.spins_to_send:
            self.spin_until(POLLOUT)
        self.socket.send(array.data, flags, copy=self.copies)

    def receive_as(self, dtype: type[np.generic]) -> NDArray[Any]:
        if self.spins:
            self.spin_until(POLLIN)
        return np.frombuffer(
            self.socket.recv() if self.copies else self.socket.recv(copy=False).buffer, dtype
        )

    def blank(self) -> Numbers:
        """A new one, as ZeroMQ may still be sending the last."""
        return np.empty(self.element_count, np.int32)

    def receive(self) -> Numbers:
        return self.receive_as(np.int32)

    def push_pull(self, update: Values) -> Values:
        self.send(update)
        return self.receive_as(np.float32)

    def pull_rows(self, ids: Ids) -> Values:
        self.send(ids)
        return self.receive_as(np.float32).reshape(-1, COLUMNS)

    def push_rows(self, ids: Ids, update: Values) -> None:
        self.send(ids, zmq.SNDMORE)
        self.send(update)
        self.receive_as(np.uint8)


def serve(end: End, socket: Socket, server: workloads.NumpyServer) -> NoReturn:
    while end.work == "push-pull":
        socket.send(server.push_pull(socket.receive_as(np.float32)))
    while True:
        socket.send(server.pull_rows(socket.receive_as(np.int64)))
        server.push_rows(socket.receive_as(np.int64), socket.receive_as(np.float32))
        socket.socket.send(b"")


def main(end: End) -> NoReturn:
    socket = Socket(end)
    if end.measures:
        measure = workloads.measure_link if end.moves_arrays else workloads.measure_client
        end.report(measure(end, socket))
    if end.moves_arrays:
        end.announce()
        workloads.answer(end, socket)
        end.stay()
    server = workloads.NumpyServer(workloads.initial_values(end))
    end.announce()
    serve(end, socket, server)


if __name__ == "__main__":
    main(End())
