"""Delivers what is under way when a process ends."""

from __future__ import annotations

import atexit
import sys
import threading
from typing import TYPE_CHECKING

from ._ndwire import close_all

if TYPE_CHECKING:
    from multiprocessing.util import Finalize

# Handlers run in reverse order, so those that the program registers can still send.
atexit.register(close_all)

_finalizer: Finalize[None] | None = None


def watch_this_process() -> None:
    """A forked child of `multiprocessing` never runs the handler above, but runs its finalizers."""
    if "multiprocessing.util" not in sys.modules:
        return
    from multiprocessing import parent_process, util

    if parent_process():
        _register_finalizer()
    else:
        # A child of a fork server imports the main module before it clears its finalizers.
        util.register_after_fork(watch_this_process, lambda _: _register_finalizer())


def _register_finalizer() -> None:
    global _finalizer
    from multiprocessing import get_start_method, util

    if get_start_method(allow_none=True) == "spawn":
        return
    if _finalizer:
        _finalizer.cancel()
    # The lowest priority runs last, when the process has joined its own children.
    _finalizer = util.Finalize(None, _close_after_threads, exitpriority=-sys.maxsize)
    if util.is_exiting() and threading.current_thread() is not threading.main_thread():
        # The finalizers may have run already.
        _start_closing_thread()


def _close_after_threads() -> None:
    """Python 3.11 runs the finalizers before it joins the threads, and 3.13 after it."""
    if _find_awaited_threads():
        _start_closing_thread()
    else:
        close_all()


class _ClosingThread(threading.Thread):
    def run(self) -> None:
        while threads := _find_awaited_threads():
            threads[0].join()
        close_all()


def _start_closing_thread() -> None:
    _ClosingThread(daemon=False).start()


def _find_awaited_threads() -> list[threading.Thread]:
    """The other threads that the process joins before it ends."""
    return [
        thread
        for thread in threading.enumerate()
        if thread is not threading.current_thread()
        and not isinstance(thread, _ClosingThread)
        and not thread.daemon
        and thread.is_alive()
    ]
