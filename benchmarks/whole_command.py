"""Wall time and peak memory of a command with all of its processes.

python benchmarks/whole_command.py tf-train run study=sft ...
"""

import subprocess
import sys
import time
from contextlib import suppress

import psutil


def family_memory(process: psutil.Process) -> int:
    """Proportional set size, which counts a shared page once."""
    total = 0
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                total += member.memory_full_info().pss
    return total


def measure(command: list[str], quiet: bool = False) -> tuple[int, float, int]:
    """Its exit status, seconds and peak bytes."""
    started, peak = time.monotonic(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL if quiet else None) as running:
        process = psutil.Process(running.pid)
        while running.poll() is None:
            peak = max(peak, family_memory(process))
            time.sleep(0.5)
    return running.returncode, time.monotonic() - started, peak


if __name__ == "__main__":
    status, seconds, most = measure(sys.argv[1:])
    print(f"{seconds:.0f} s, {most / 2**30:.2f} GiB at the peak")
    sys.exit(status)
