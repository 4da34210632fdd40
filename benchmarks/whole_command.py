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


def main(command: list[str]) -> int:
    started, peak = time.monotonic(), 0
    with subprocess.Popen(command) as running:
        process = psutil.Process(running.pid)
        while running.poll() is None:
            peak = max(peak, family_memory(process))
            time.sleep(0.5)
    print(f"{time.monotonic() - started:.0f} s, {peak / 2**30:.2f} GiB at the peak")
    return running.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
