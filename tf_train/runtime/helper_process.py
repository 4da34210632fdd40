"""A second process for work that may have to stop at once. It never outlives ours, however ours ends."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any


def _exit() -> None:
    os._exit(0)


class HelperProcess:
    """`on_end` runs there, on a thread, when it is to stop. It starts with its first call."""

    def __init__(self, on_end: Callable[[], None] = _exit) -> None:
        self._on_end = on_end
        self._started: tuple[ProcessPoolExecutor, Connection] | None = None

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        if self._started:
            with suppress(BrokenProcessPool):
                return self._started[0].submit(function, *arguments)
            self.end()
        context = multiprocessing.get_context("spawn")
        theirs, ours = context.Pipe(duplex=False)
        self._started = ProcessPoolExecutor(1, context, _end_with_parent, (theirs, self._on_end)), ours
        return self._started[0].submit(function, *arguments)

    def kill(self) -> None:
        """For work that may hold the interpreter, and so never hear of `end`."""
        for process in self._started[0]._processes.values() if self._started else ():
            process.kill()
        self.end()

    def end(self) -> None:
        if self._started:
            (pool, lifeline), self._started = self._started, None
            lifeline.close()
            pool.shutdown(cancel_futures=True)


def _end_with_parent(lifeline: Connection, on_end: Callable[[], None]) -> None:
    def wait() -> None:
        lifeline.poll(None)
        on_end()
        _exit()

    for meant_for_the_command in (signal.SIGINT, signal.SIGUSR1):
        signal.signal(meant_for_the_command, lambda *_: None)
    threading.Thread(target=wait, daemon=True).start()
