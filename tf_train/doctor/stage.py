"""Run one command of the trial under a time limit, and leave none of its processes behind."""

import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tf_train.runtime import stop_request
from tf_train.runtime.preflight import SKIP_VARIABLE
from tf_train.training.processes import kill_family

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_STOP = 10
_SECONDS_BETWEEN_LOOKS = 0.5


@dataclass(frozen=True)
class StageRun:
    status: int | None  # None if it ran out of time
    seconds: float
    output: str


def run_stage(command: Sequence[str], folder: Path, log: Path, limit_seconds: float) -> StageRun:
    started, family = time.monotonic(), set[psutil.Process]()
    prctl = ctypes.CDLL(None).prctl
    with log.open("wb") as file:
        process = subprocess.Popen(
            command,
            cwd=folder,
            # The doctor has already run the quick checks.
            env=os.environ | {SKIP_VARIABLE: "1", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
            # Or a stage that hangs would hold its GPUs for ever, once the doctor was killed.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),
        )
    try:
        while (status := process.poll()) is None and time.monotonic() - started < limit_seconds:
            stop_request.honour()
            # Trainers have sessions of their own, so nothing would lead to them after the command has crashed.
            with suppress(psutil.Error):
                family.update(psutil.Process(process.pid).children(recursive=True))
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    finally:
        _end(process, family)
    return StageRun(status, time.monotonic() - started, log.read_text(errors="replace"))


def _end(process: subprocess.Popen[bytes], family: set[psutil.Process]) -> None:
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_STOP)
    finally:
        kill_family(process.pid)
        process.wait()
        for member in family:
            with suppress(psutil.Error):
                member.kill()
    # The next stage needs their GPU memory.
    deadline = time.monotonic() + _SECONDS_TO_STOP
    while any(map(_is_alive, family)) and time.monotonic() < deadline:
        time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
