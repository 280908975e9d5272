"""Waiting under asyncio."""

import asyncio
import contextlib
import contextvars
import os
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, ParamSpec, TypeVar

from ._ndwire import Cancellation, Follower, Message, Publisher, Subscriber
from .errors import ClosedError, TimeoutError

P = ParamSpec("P")
R = TypeVar("R")

# A waiting receiver notices a `close` this soon.
_LONGEST_SLEEP = 0.1

_threads: ThreadPoolExecutor


def _renew_threads() -> None:
    """A call may wait for a later one, so none can queue for a thread as in the loop's executor."""
    global _threads
    _threads = ThreadPoolExecutor(sys.maxsize, "ndwire-async")


_renew_threads()
os.register_at_fork(after_in_child=_renew_threads)


async def run_async(call: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Awaits any blocking ndwire call, which runs in a thread. Cancelling ends its wait."""
    cancellation = Cancellation()
    work = partial(cancellation.run, call, *args, **kwargs)
    context = contextvars.copy_context()
    running = asyncio.get_running_loop().run_in_executor(_threads, context.run, work)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        cancellation.cancel()
        # Once the task has ended, its arrays must no longer be read or written.
        while not running.done():
            with contextlib.suppress(Exception, asyncio.CancelledError):
                await asyncio.shield(running)
        raise


async def send(publisher: Publisher, data: Any, meta: Any, timeout: Any) -> None:
    await asyncio.sleep(0)
    if not publisher._offer(data, meta):
        await run_async(publisher.send, data, meta, timeout=timeout)


async def receive(subscriber: Subscriber, timeout: float) -> Message:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout
    # Other tasks get their turn however busy the stream is, and a cancelled one has taken nothing.
    await asyncio.sleep(0)
    while (message := subscriber._poll()) is None:
        if (left := deadline - loop.time()) <= 0:
            raise TimeoutError("timed out waiting for a message")
        rung = asyncio.Event()
        with contextlib.ExitStack() as waiting:
            waiting.callback(loop.call_later(min(left, _LONGEST_SLEEP), rung.set).cancel)
            # A copy of the descriptor, since tasks may share a subscriber and close it.
            if (bell := subscriber._arm()) is not None:
                waiting.callback(os.close, bell)
                loop.add_reader(bell, rung.set)
                waiting.callback(loop.remove_reader, bell)
            await rung.wait()
    return message


async def follow(follower: Follower, timeout: Any) -> Message:
    while True:
        # A version that arrives as the task is cancelled stays for the next call.
        await run_async(follower._wait, timeout)
        # Another task may have taken it.
        with contextlib.suppress(TimeoutError):
            return follower.recv(timeout=0)


async def next_or_stop(receiving: Awaitable[Message]) -> Message:
    try:
        return await receiving
    except ClosedError:
        raise StopAsyncIteration from None
