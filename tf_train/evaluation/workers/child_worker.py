"""Both ends of a worker that is a child process, which is all that one worker on this machine needs.

Calls and answers travel over one socket. Its closing tells each end that the other has died.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any

from tf_train.evaluation.workers.worker import Update, Worker
from tf_train.runtime.environment import added_python_paths, prepare_process


class ChildWorker:
    deaths = EOFError, OSError

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._pid, self._wait = start_process(theirs, {**os.environ, **environment})
        self._caller = ThreadPoolExecutor(1)  # a child that hangs must not block the command

    def call(self, *message: Any) -> Future[Update | str]:
        return self._caller.submit(self._exchange, message)

    def kill(self) -> None:
        """With the processes that vLLM started. The GPUs are free once this returns."""
        with suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)
        self._wait()
        self._caller.shutdown(cancel_futures=True)
        self._connection.close()

    def _exchange(self, message: tuple[Any, ...]) -> Update | str:
        self._connection.send(message)
        return self._connection.recv()


def start_process(connection: Connection, environment: dict[str, str]) -> tuple[int, Callable[[], object]]:
    """Its id, which is also that of its process group, and a call that waits for its end."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=connection.fileno(),
        stdout=subprocess.DEVNULL,  # until it is given its log
        stderr=subprocess.DEVNULL,
        env=environment | {"PYTHONPATH": added_python_paths()},
        start_new_session=True,  # Ctrl-C is for the command, which keeps what is finished
    )
    return process.pid, process.wait


def serve(connection: Connection) -> None:
    calls = SimpleQueue[bytes]()

    def listen() -> None:
        try:
            while True:
                calls.put(connection.recv_bytes())
        finally:
            os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=listen, daemon=True).start()
    prepare_process()
    worker = Worker()
    while True:
        connection.send(worker.answer(*pickle.loads(calls.get())))


if __name__ == "__main__":
    # Off standard input, which vLLM's processes would inherit and keep open after this one has died.
    own = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.register_at_fork(after_in_child=own.close)
    serve(own)
