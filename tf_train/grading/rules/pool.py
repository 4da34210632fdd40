"""Processes that run `server`, shared by all threads and started when first needed."""

import atexit
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from tf_train.errors import RunError

_MOST_PROCESSES = 8
_SERVE = "import sys; sys.path.append(sys.argv[1]); from tf_train.grading.rules.server import serve; serve()"


class Pool:
    def __init__(self) -> None:
        self._idle: queue.LifoQueue[subprocess.Popen[str] | None] = queue.LifoQueue()
        for _ in range(min(_MOST_PROCESSES, os.cpu_count() or 1)):
            self._idle.put(None)
        atexit.register(self._close, os.getpid())

    def ask(self, function: str, *arguments: str) -> Any:
        """The result of one of the server's functions, or TimeoutError when it runs out of time or memory."""
        process = self._idle.get()
        try:
            process = process or _start()
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                print(json.dumps([function, arguments]), file=process.stdin, flush=True)
            if reply := process.stdout.readline():
                return json.loads(reply)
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

    def warm_up(self) -> None:
        """Its first process takes a second or two to start, and can do so while the model writes."""
        self._idle.put(self._idle.get() or _start())

    def _close(self, owner: int) -> None:
        while owner == os.getpid() and not self._idle.empty():
            _stop(self._idle.get())


def shared_pool() -> Pool:
    return _pool_of(os.getpid())


@cache
def _pool_of(_process: int) -> Pool:
    """A forked child must not talk to its parent's processes."""
    return Pool()


def ask_once(function: str, *arguments: str) -> Any:
    """Threads that have the same question wait for one reply. A time-out is remembered too."""
    lock, replies = _memo(function, *arguments)
    with lock:
        if not replies:
            try:
                replies.append(shared_pool().ask(function, *arguments))
            except TimeoutError:
                replies.append(TimeoutError)
    if replies[0] is TimeoutError:
        raise TimeoutError
    return replies[0]


@lru_cache(maxsize=1 << 19)
def _memo(*_question: str) -> tuple[threading.Lock, list[Any]]:
    return threading.Lock(), []


def _start() -> subprocess.Popen[str]:
    # Not by multiprocessing, which would import an unguarded script again.
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _SERVE, Path(__file__).parents[3]],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
    )


def _stop(process: subprocess.Popen[str] | None) -> None:
    if process:
        with suppress(BrokenPipeError), process:
            process.kill()
