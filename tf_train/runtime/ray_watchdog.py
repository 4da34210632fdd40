"""A script that ends a command's processes if the command is killed. Ray's agents would linger for a minute.

Standard input is a pipe from the command, whose closing says that it has died.
"""

import os
import select
import sys
from contextlib import suppress

import psutil

_SECONDS_BETWEEN_LOOKS = 0.5


def main(command: psutil.Process) -> None:
    family: set[psutil.Process] = set()
    while not select.select([sys.stdin], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
        # Now, since nothing leads to them once their parents are gone.
        family = {each for each in family if each.is_running()} | _descendants(command)
    for process in family.union(*map(_descendants, family)):
        if process.pid != os.getpid():
            with suppress(psutil.Error):
                process.kill()


def _descendants(process: psutil.Process) -> set[psutil.Process]:
    with suppress(psutil.Error):
        return set(process.children(recursive=True))
    return set()


if __name__ == "__main__":
    main(psutil.Process(int(sys.argv[1])))
