"""Processes that run `symbolic`, shared by all threads and started when first needed."""

import atexit
import json
import os
import queue
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from tf_train.errors import RunError

_MOST_PROCESSES = 8


class Pool:
    def __init__(self) -> None:
        self._idle: queue.LifoQueue[subprocess.Popen[str] | None] = queue.LifoQueue()
        for _ in range(min(_MOST_PROCESSES, os.cpu_count() or 1)):
            self._idle.put(None)
        atexit.register(self._close, os.getpid())

    def compare(self, text: str, is_formula: bool, reference: str) -> tuple[str | None, bool]:
        """`symbolic.compare`, or TimeoutError."""
        process = self._idle.get()
        try:
            process = process or _start()
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                print(json.dumps([text, is_formula, reference]), file=process.stdin, flush=True)
            if reply := process.stdout.readline():
                answer, equal = json.loads(reply)
                return answer, equal
            if process.wait() == -signal.SIGPROF:
                raise TimeoutError
            raise RunError(f"the grader's process ended with status {process.returncode}.")
        except BaseException:
            # After an interrupt, its next reply would be to this question.
            _stop(process)
            process = None
            raise
        finally:
            self._idle.put(process)

    def _close(self, owner: int) -> None:
        while owner == os.getpid() and not self._idle.empty():
            _stop(self._idle.get())


def shared_pool() -> Pool:
    return _pool_of(os.getpid())


@cache
def _pool_of(_process: int) -> Pool:
    """A forked child must not talk to its parent's processes."""
    return Pool()


def _start() -> subprocess.Popen[str]:
    # Run by path, not by multiprocessing, which would import an unguarded script again.
    return subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("symbolic.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
    )


def _stop(process: subprocess.Popen[str] | None) -> None:
    if process:
        with suppress(BrokenPipeError), process:
            process.kill()
