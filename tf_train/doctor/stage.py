"""Run one command of the trial under a time limit, and read the cause of its failure from its logs."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tf_train.runtime import stop_request
from tf_train.runtime.preflight import SKIP_VARIABLE
from tf_train.runtime.watchdog import start_watchdog

_SECONDS_TO_STOP = 10
_SECONDS_BETWEEN_LOOKS = 0.5

_NCCL_CURE = (
    "Repeat with NCCL_DEBUG=INFO. Try NCCL_P2P_DISABLE=1 on one node, and between nodes set NCCL_SOCKET_IFNAME to "
    "the network that joins them."
)
_MEMORY_CURE = "End other jobs, or ask your scheduler for more: GRPO takes about 6 GiB even for a tiny model."
_REPORT_CURE = "If that does not show the way out, attach the doctor's file to a bug report."

# Faults that the quick checks can miss.
# The first match wins, so a cause comes before the errors that follow from it: NCCL fails whenever a peer does.
_KNOWN = (
    (
        r"CUDA out of memory|CUDA error: out of memory|less than desired GPU memory utilization"
        r"|No available memory for the cache blocks",
        "a GPU has too little free memory",
        "The model is tiny, so look in nvidia-smi for another process, and end it.",
    ),
    (
        r"driver on your system is too old|driver version is insufficient|compiled with an unsupported toolchain",
        "the NVIDIA driver is too old for these packages",
        "Upgrade the driver, or put NVIDIA's cuda-compat libraries on LD_LIBRARY_PATH.",
    ),
    (
        r"Python\.h: No such file",
        "Triton cannot find Python's headers",
        "Install them (apt install python3-dev), or use a Python from conda or uv.",
    ),
    (
        r"Failed to find C compiler|No working C\+\+ compiler",
        "a compiler is missing",
        "Install gcc and g++ (apt install build-essential), or set CC and CXX.",
    ),
    (
        r"libcuda\.so cannot found|cannot find -l:?(lib)?cuda",
        "Triton cannot find the driver's libcuda.so.1",
        "Run ldconfig, or set TRITON_LIBCUDA_PATH to its folder.",
    ),
    (
        r"Could not find nvcc|(nvcc|ninja): (command )?not found|No such file or directory: '\S*(nvcc|ninja)'"
        r"|Ninja (is required|build failed)",
        "a library tried to compile CUDA kernels, and nvcc or ninja is missing or failed",
        "Set VLLM_USE_FLASHINFER_SAMPLER=0, or install the CUDA toolkit and put nvcc and ninja on PATH.",
    ),
    (
        r"(Error while|failed to) (creating|extend).*/dev/shm|/dev/shm.*No space left|insufficient shared memory"
        r"|Bus error",
        "shared memory ran out",
        "Give Docker --shm-size=16g or --ipc=host.",
    ),
    (
        r"can't start new thread|(pthread_create|thread).*Resource temporarily unavailable",
        "no more threads could be started",
        "Raise ulimit -u, or Docker's --pids-limit.",
    ),
    (
        r"the trainer was killed|node running low on memory",
        "a process was killed, most likely for lack of memory",
        _MEMORY_CURE,
    ),
    (
        r"NCCL error|nccl(System|Internal|UnhandledCuda|Remote)Error|Watchdog caught collective operation timeout",
        "the GPUs cannot reach each other through NCCL",
        _NCCL_CURE,
    ),
)
_QUOTED_CHARACTERS = 200


@dataclass(frozen=True)
class StageRun:
    status: int | None  # None if it ran out of time
    seconds: float
    output: str


def run_stage(command: Sequence[str], folder: Path, log: Path, limit_seconds: float) -> StageRun:
    """None of its processes is left behind to hold a GPU, even if the doctor is killed."""
    started = time.monotonic()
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
        )
    with process, start_watchdog(process.pid):
        try:
            while (status := process.poll()) is None and time.monotonic() - started < limit_seconds:
                stop_request.honour()
                time.sleep(_SECONDS_BETWEEN_LOOKS)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_STOP)
    return StageRun(status, time.monotonic() - started, log.read_text(errors="replace"))


def explain(run: StageRun, logs: str, several_gpus: bool) -> tuple[str, str]:
    text = f"{run.output}\n{logs}"
    for pattern, cause, cure in _KNOWN:
        if found := re.search(pattern, text):
            quoted = text[found.start() :].partition("\n")[0][:_QUOTED_CHARACTERS].strip().rstrip(".")
            return f"{cause} ({quoted})", cure
    if run.status is None:
        cause = f"it hung, and was stopped after {run.seconds:.0f} s"
        if several_gpus:
            return f"{cause}. With several GPUs that is usually NCCL", _NCCL_CURE
        return cause, "See whether other jobs fill the machine or the cluster, and whether its file system is slow."
    if run.status == -signal.SIGKILL:
        return "it was killed, most likely for lack of memory", _MEMORY_CURE
    lines = run.output.strip().splitlines()
    errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    if run.status < 0 or not lines:
        return f"it crashed with status {run.status}", _REPORT_CURE
    # That log is about to be removed, and its end goes into the doctor's file.
    return (errors or lines)[-1].partition(" Log: ")[0].rstrip("."), _REPORT_CURE
