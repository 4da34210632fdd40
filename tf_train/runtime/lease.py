"""One holder at a time, on any host that shares the folder. A dead holder never blocks the next.

On one host a file lock decides, and the kernel frees it when its holders die. Between hosts file locks cannot be
trusted: some file systems keep them local, and others keep a dead host's for ever. So the holder also rewrites a
small file every few seconds, and another host takes over once that has stopped.
"""

import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tf_train.errors import UserError
from tf_train.terminal import say

BEAT_SECONDS = 2.0
EXPIRY_SECONDS = 30.0
# A killed command's trainer holds the file lock a moment longer, until it has noticed and stopped.
PATIENCE_SECONDS = 5.0
# Clocks differ between hosts, so a file's age alone decides only when it is far past the expiry.
_CLEARLY_DEAD_SECONDS = 3600
_NOTE_BYTES = 256


class Lease:
    def __init__(self, folder: Path, activity: str) -> None:
        self._folder, self._activity = folder, activity
        self._host = socket.gethostname()
        self._lock = folder / f".{activity}.{self._host}.lock"
        self._note = folder / f".{activity}.holder"

    @contextmanager
    def on_this_host(self) -> Iterator[int]:
        """The file lock alone. It lasts while any process holds the descriptor that is yielded."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._lock.open("a") as file:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not _try_lock(file, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise self._in_use()
                time.sleep(0.1)
            yield file.fileno()

    @contextmanager
    def held(self) -> Iterator[int]:
        with self.on_this_host() as descriptor:
            mine = {"host": self._host, "pid": os.getpid(), "token": uuid.uuid4().hex}
            self._take(mine)
            done = threading.Event()
            heart = threading.Thread(target=self._beat, args=(mine, done), daemon=True)
            heart.start()
            try:
                yield descriptor
            finally:
                done.set()
                heart.join()
                self._note.unlink(missing_ok=True)

    def holder(self) -> str | None:
        """Who seems to hold it now. For display: this neither waits nor writes."""
        note = self._read()
        if note.get("host") == self._host:
            with suppress(FileNotFoundError), self._lock.open() as file:
                if not _try_lock(file, fcntl.LOCK_SH):
                    return _describe(note)
            return None
        return _describe(note) if note and self._age() < EXPIRY_SECONDS else None

    def token(self) -> str | None:
        """Differs for each holder. A holder's helpers compare it, since they can run on while the holder sleeps."""
        return self._read().get("token")

    def _take(self, mine: dict[str, Any]) -> None:
        with suppress(FileExistsError):
            return self._write(mine, os.O_CREAT | os.O_EXCL)
        found = self._read()
        if found.get("host") != self._host and self._age() < _CLEARLY_DEAD_SECONDS:
            say(f"Checking for up to {EXPIRY_SECONDS:.0f} s whether {_describe(found)} still works on {self._folder}.")
            deadline = time.monotonic() + EXPIRY_SECONDS
            while time.monotonic() < deadline and self._note.exists():
                time.sleep(BEAT_SECONDS / 4)
                if self._read() not in (found, {}):
                    raise self._in_use()
        self._write(mine, os.O_CREAT)
        if found.get("host") != self._host:
            time.sleep(BEAT_SECONDS)  # of two hosts that take over together, the later writer wins
            if self._read().get("token") != mine["token"]:
                raise self._in_use()
        return None

    def _beat(self, mine: dict[str, Any], done: threading.Event) -> None:
        while not done.wait(BEAT_SECONDS):
            with suppress(OSError):  # a file server's hiccup is no reason to stop
                if (note := self._read()) and note["token"] != mine["token"]:
                    # We were suspended for too long. Even cleaning up would now damage the other's work.
                    say(f"error: {_describe(note)} has taken over {self._folder}.")
                    os._exit(1)
                self._write(mine, os.O_CREAT)

    def _write(self, mine: dict[str, Any], flags: int) -> None:
        """In place and at a fixed size, which works on a full disk."""
        with os.fdopen(os.open(self._note, os.O_WRONLY | flags, 0o666), "w") as file:
            file.write(json.dumps(mine | {"time": time.time()}).ljust(_NOTE_BYTES))

    def _read(self) -> dict[str, Any]:
        with suppress(FileNotFoundError, ValueError):
            return json.loads(self._note.read_bytes())
        return {}

    def _age(self) -> float:
        with suppress(FileNotFoundError):
            return time.time() - self._note.stat().st_mtime
        return float("inf")

    def _in_use(self) -> UserError:
        return UserError(
            f"{self._folder} is in use by another tf-train {self._activity} ({_describe(self._read())}). "
            "Wait for it, or stop it."
        )


def _try_lock(file: Any, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _describe(note: dict[str, Any]) -> str:
    return f"process {note['pid']} on {note['host']}" if note else "an unknown process"
