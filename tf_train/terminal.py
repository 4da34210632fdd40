"""Messages and progress. They go to standard error, which leaves standard output to the results."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

_SECONDS_BETWEEN_LINES = 10


def printable(text: str) -> str:
    """`text` on one line, with control characters spelt out, so that it cannot command a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(message: str) -> None:
    print(f"{printable(message)}\n", end="", file=sys.stderr, flush=True)  # in one piece, since threads share it


def warn(message: str) -> None:
    say(f"warning: {message}")


def number_of(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def listed(names: Sequence[object], most: int = 4) -> str:
    shown = [*map(str, names[: most - 1]), f"{len(names) - most + 1} more"] if len(names) > most else [*map(str, names)]
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def in_units(size: float) -> str:
    power = min(4, max(1, int(math.log(max(size, 1), 1024))))
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB"


def step_list(steps: Sequence[int]) -> str:
    return ", ".join(map(str, steps if len(steps) <= 12 else [*steps[:3], "...", *steps[-2:]]))


class _Clock:
    """Time left, at the pace since the first unit was done: start-up says nothing about the rest."""

    def __init__(self) -> None:
        self._first: tuple[float, int] | None = None

    def seconds_left(self, done: int, total: int) -> float | None:
        now = time.monotonic()
        self._first = self._first or (now, done)
        since, done_then = self._first
        return (now - since) / (done - done_then) * (total - done) if done > done_then else None


def time_left(seconds: float | None) -> str:
    """No more exact than it can be known, so that it stands still."""
    if seconds is None:
        return ""
    minutes = seconds / 60
    if minutes < 1:
        return "under a minute left"
    if minutes < 90:
        return f"about {round(minutes) if minutes < 20 else 5 * round(minutes / 5)} min left"
    return f"about {round(minutes / 30) / 2 if minutes < 600 else round(minutes / 60):g} h left"


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `update`, whose `seconds_left` is for units of unequal size.

    A terminal gets a bar, and a job's log file gets a line now and then.
    """
    console, clock, last_line = Console(stderr=True), _Clock(), 0.0
    columns = TextColumn(title, markup=False), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
    has_the_terminal = sys.stderr.isatty() and threading.current_thread() is threading.main_thread()
    with Progress(*columns, console=console, disable=not has_the_terminal) as bar:
        task = bar.add_task("starting", total=total, completed=done)

        def update(
            done: int, note: str, total: int = total, seconds_left: Callable[[], float | None] | None = None
        ) -> None:
            nonlocal last_line
            seconds = seconds_left() if seconds_left else clock.seconds_left(done, total)
            detail = ", ".join(filter(None, [note, time_left(seconds) if done < total else ""]))
            bar.update(task, completed=done, total=total, description=detail)
            if bar.disable and (done == total or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES):
                last_line = time.monotonic()
                say(f"{title} {done}/{total} {detail}".rstrip())

        yield update
