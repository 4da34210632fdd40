"""Ends a process with all that it has started, even once ours is killed. Ray's agents would linger for a minute.

It runs as a script. Standard input is a pipe from our process, whose closing sets it off.
"""

import select
import subprocess
import sys
import time
from contextlib import suppress

import psutil

_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_TO_END = 10


def start_watchdog(pid: int) -> subprocess.Popen[bytes]:
    """The end of a `with` block sets it off too, and waits for it. Kill it to call it off."""
    command = [sys.executable, "-P", __file__, str(pid)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)


def _watch(watched: psutil.Process) -> None:
    family = {watched}
    while not select.select([sys.stdin], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
        # Now, since nothing leads to them once their parents are gone.
        family = set(filter(_is_alive, family)) | _descendants(watched)
    family = family.union(*map(_descendants, family)) - {psutil.Process()}
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    # Whatever starts next needs their GPU memory.
    deadline = time.monotonic() + _SECONDS_TO_END
    while any(map(_is_alive, family)) and time.monotonic() < deadline:
        time.sleep(0.05)


def _descendants(process: psutil.Process) -> set[psutil.Process]:
    with suppress(psutil.Error):
        return set(process.children(recursive=True))
    return set()


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    with suppress(psutil.NoSuchProcess):
        _watch(psutil.Process(int(sys.argv[1])))
