"""SIGUSR1, a scheduler's warning: save what can be saved, then exit with a status that asks to be run again."""

import os
import signal
import threading

EXIT_STATUS = os.EX_TEMPFAIL
received = threading.Event()


class Stopped(Exception):
    """Raised between pieces of work, never from the signal handler."""


def listen() -> None:
    signal.signal(signal.SIGUSR1, lambda *_: received.set())


def honour() -> None:
    if received.is_set():
        raise Stopped
