"""Findings, and numbers as the report writes them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from tf_train.analysis.change import GAINED, LOST, Change
from tf_train.analysis.series import ACCURACY
from tf_train.terminal import printable

_OPENING_WORDS = ("the ", "that ", "these ", "step ", "runs are ")


class Subject(NamedTuple):
    """What a claim is about, so that the page can lead to the responses behind it."""

    task: str
    measure: str = ACCURACY
    step: int = 0
    story: str = ""  # of the problems that show it, as the list of problems names them

    @classmethod
    def of(cls, change: Change) -> "Subject":
        story = {LOST: "right-then-wrong", GAINED: "wrong-then-right"}.get(change.verdict, "")
        return cls(change.task, change.measure, change.to_step, story)


@dataclass(frozen=True)
class Finding:
    kind: str
    text: str
    about: Sequence[Subject] = ()
    next_step: str = ""  # a sentence with the command that follows from it
    topic: str = ""  # the section of the page that it stands in

    @property
    def in_full(self) -> str:
        return f"{self.text} {self.next_step}".rstrip()

    @property
    def sentence(self) -> str:
        return f"{self.kind.capitalize()}. {self.in_full}"


def about(*changes: Change) -> list[Subject]:
    return [Subject.of(each) for each in changes]


class Hint(str):
    """A note that says how to get more, and casts no doubt on any number. The terminal leaves these out."""


def as_sentence(note: str) -> str:
    """A note may open with a task's name, whose case must stay."""
    return note[0].upper() + note[1:] if note.startswith(_OPENING_WORDS) else note


def split_at_commands(text: str) -> list[str]:
    """Every second part is a command, which the sentence has between backticks."""
    return re.split(r"`(tf-train [^`]*)`", text)


def clipped(text: str, most: int) -> str:
    """On one line."""
    line = " ".join(text[: 4 * most].split())
    return line if len(line) <= most else f"{line[: most - 1]}…"


def aligned(rows: Sequence[Sequence[str]], indent: str = "") -> Iterator[str]:
    """The lines of a table, without its empty columns."""
    columns = [list(map(printable, column)) for column in zip(*rows, strict=True) if any(column)]
    widths = [max(map(len, column)) for column in columns]
    return (indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True))


def percent(share: float) -> str:
    return "-" if pd.isna(share) else f"{share:.1%}"


def points(change: float) -> str:
    return "-" if pd.isna(change) else f"{round(100 * change, 1) + 0.0:+.1f}"


def interval(low: float, high: float) -> str:
    return "-" if pd.isna(low) else f"{points(low)} to {points(high)}"


def with_interval(change: float, low: float, high: float, confidence: float = 0.95) -> str:
    return f"{points(change)} points ({confidence:.0%} interval {interval(low, high)})"


def interval_name(table: pd.DataFrame) -> str:
    """For the rows of `phases` or `likelihood`, where a task that stopped early has a wider one."""
    levels = sorted(set(table.get("confidence", ()))) or [0.95]
    return f"{' or '.join(f'{each:.0%}' for each in levels)} interval"


def p_value(value: float) -> str:
    return "-" if pd.isna(value) else "< 0.001" if value < 0.001 else f"{value:.3f}"
