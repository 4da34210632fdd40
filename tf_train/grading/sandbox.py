"""Run a model's Python program under bubblewrap.

It sees the interpreter and the system's libraries, read-only, and nothing else: no network, no user's file and no
variable of the environment. It cannot write a file or start a process or a thread.
"""

import os
import platform
import shutil
import struct
import subprocess
import sys
import sysconfig
import tempfile
import threading
from enum import Enum
from functools import cache
from pathlib import Path

from tf_train.errors import UserError

CPU_SECONDS = 20  # the reference solution to MBPP's problem 123 takes 10 on a slow core
WALL_SECONDS = 60
MEMORY_BYTES = 2 << 30
OUTPUT_BYTES = 1 << 20

_STARTED = b"started\n"
_PASSED = 93  # an exit status that a program which leaves early is unlikely to give
_OUT_OF_TIME = 128 + 24  # SIGXCPU
_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64")
_RUNNER = f"""
import os, resource, sys
cpu, memory, output = map(int, sys.argv[1:])
program, leave = sys.stdin.buffer.read(), os._exit
resource.setrlimit(resource.RLIMIT_CPU, (cpu, cpu + 1))
for name, most in (("AS", memory), ("FSIZE", output), ("NOFILE", 32), ("CORE", 0)):
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (most, most))
os.write(1, {_STARTED!r})
try:
    exec(compile(program, "program.py", "exec"), {{}})
except BaseException:
    leave(1)
leave({_PASSED})
"""
# For each machine: its number in seccomp, and its calls that make a process, a socket, a namespace, or memory that the
# limit above does not count (clone, clone3, fork, vfork, socket, unshare, shmget, msgget, io_uring_setup).
_REFUSED_CALLS = {
    "x86_64": (0xC000003E, (56, 435, 57, 58, 41, 272, 29, 68, 425)),
    "aarch64": (0xC00000B7, (220, 435, 198, 97, 194, 186, 425)),
}
_slots = threading.Semaphore(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1)


class Result(Enum):
    PASSED = "ran to its end"
    FAILED = "raised, left early, or went past a limit other than time"
    TIMED_OUT = "went past the limit of time"


class SandboxFailed(Exception):
    """The program never started, which says nothing about it."""


@cache
def require_sandbox() -> None:
    if not shutil.which("bwrap") or platform.machine() not in _REFUSED_CALLS:
        raise UserError(
            "a model's code runs only in a sandbox, which needs Linux and bubblewrap: `apt install bubblewrap`, or "
            "`conda install -c conda-forge bubblewrap`."
        )
    try:
        result = run_program("import bisect, collections, decimal, hashlib, heapq, math, random, re, typing")
    except SandboxFailed as error:
        raise UserError(
            f"a model's code runs only in a sandbox, and bubblewrap cannot make one here: {error}. It needs user "
            "namespaces, which many containers forbid."
        ) from None
    if result is not Result.PASSED:
        raise UserError(f"in the sandbox, {sys.executable} cannot import its standard library. Use another Python.")


def run_program(program: str) -> Result:
    """Safe from any thread."""
    limits = map(str, (CPU_SECONDS, MEMORY_BYTES, OUTPUT_BYTES))
    with _slots, tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as rules:
        rules.write(_seccomp_filter())
        rules.seek(0)
        command = [str(shutil.which("bwrap")), *_isolation_options(), "--seccomp", str(rules.fileno())]
        command += [_interpreter(), "-I", "-S", "-c", _RUNNER, *limits]
        try:
            status = subprocess.run(
                command,
                input=program.encode(errors="replace"),
                stdout=output,
                stderr=output,
                pass_fds=[rules.fileno()],
                env={},
                timeout=WALL_SECONDS,
                check=False,
            ).returncode
        except subprocess.TimeoutExpired:
            status = _OUT_OF_TIME
        if status == _PASSED:
            return Result.PASSED
        output.seek(0)
        if _STARTED not in (said := output.read(2000)):
            raise SandboxFailed(said.decode(errors="replace").strip().partition("\n")[0] or f"status {status}")
    return Result.TIMED_OUT if status == _OUT_OF_TIME else Result.FAILED


def _interpreter() -> str:
    """Outside any virtual environment, which may lie among the user's files."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


@cache
def _isolation_options() -> tuple[str, ...]:
    standard_library = Path(sysconfig.get_path("stdlib")).resolve()
    shown = [*_LIBRARIES, str(standard_library.parent), _interpreter(), "/etc/ld.so.cache"]
    installed = [
        str(folder) for path in shown for folder in Path(path).glob("python*/*-packages") if not folder.is_symlink()
    ]
    return (
        *("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
        *(part for path in shown for part in ("--ro-bind-try", path, path)),
        *(part for path in installed for part in ("--tmpfs", path, "--remount-ro", path)),
        *(part for path in ("/dev/null", "/dev/urandom") for part in ("--dev-bind", path, path)),
        *("--remount-ro", "/", "--chdir", "/"),
    )


def _seccomp_filter() -> bytes:
    """Classic BPF. A limit on processes would not do, since it does not hold for root."""
    machine, calls = _REFUSED_CALLS[platform.machine()]
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    allow, refuse, other_abi = 0x7FFF0000, 0x00050001, 0x40000000
    steps = [
        (load, 0, 0, 4),  # the machine
        (if_equal, 0, len(calls) + 3, machine),
        (load, 0, 0, 0),  # the call
        (if_at_least, len(calls) + 1, 0, other_abi),
        *((if_equal, len(calls) - place, 0, call) for place, call in enumerate(calls)),
        (answer, 0, 0, allow),
        (answer, 0, 0, refuse),
    ]
    return b"".join(struct.pack("HBBI", *step) for step in steps)
