"""Findings, and numbers as the report writes them."""

import re
from dataclasses import dataclass

import pandas as pd

_OPENING_WORDS = ("the ", "that ", "these ", "step ", "runs are ")


@dataclass(frozen=True)
class Finding:
    kind: str
    text: str
    topic: str = ""  # the section of the page that it stands in

    @property
    def sentence(self) -> str:
        return f"{self.kind.capitalize()}. {self.text}"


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
