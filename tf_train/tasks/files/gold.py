"""Which option a user's answer column means: it may hold letters, numbers or the options' text."""

import re
import string
from collections.abc import Callable, Sequence

from tf_train.errors import UserError
from tf_train.tasks.files.table import Row


def _by_text(answer: str, options: list[str]) -> int:
    for fold in (str, str.casefold):
        if fold(answer) in (folded := [fold(option) for option in options]):
            return folded.index(fold(answer))
    return -1


def by_letter(answer: str, _: list[str]) -> int:
    letter = answer.strip("().").upper()
    return string.ascii_uppercase.find(letter) if len(letter) == 1 else -1


def _by_number(first: int) -> Callable[[str, list[str]], int]:
    return lambda answer, _: int(float(answer)) - first if re.fullmatch(r"[0-9]{1,4}(\.0)?", answer) else -1


_READINGS = {
    "the choice's text": _by_text,
    "a letter": by_letter,
    "a number from 0": _by_number(0),
    "a number from 1": _by_number(1),
}


def gold_indices(rows: Sequence[Row], answers: list[str], options: list[list[str]]) -> list[int]:
    """Read the answer column in the one way that fits every row."""
    for row, texts in zip(rows, options, strict=True):
        if len(texts) < 2:
            raise UserError(f"{row.where}: multiple choice needs two choices or more in every row.")
    labelled = [_labelled_index(row, answer) for row, answer in zip(rows, answers, strict=True)]
    if min(labelled) >= 0:
        return labelled
    readings = {name: list(map(read, answers, options)) for name, read in _READINGS.items()}
    misfits = {
        name: [n for n, index in enumerate(indices) if not 0 <= index < len(options[n])]
        for name, indices in readings.items()
    }
    fitting = [name for name in readings if not misfits[name]]
    if not fitting:
        closest = min(misfits, key=lambda name: len(misfits[name]))
        n = misfits[closest][0]
        raise UserError(
            f"{rows[n].where}: the answer '{answers[n]}' is none of its {len(options[n])} choices. "
            "Give every row's answer in one way: as a letter, a number or the choice's text."
        )
    for other in fitting[1:]:
        for n, (one, two) in enumerate(zip(readings[fitting[0]], readings[other], strict=True)):
            if one != two:
                raise UserError(
                    f"{rows[n].where}: the answer '{answers[n]}' could be {fitting[0]} or {other}. "
                    "Write the answers as letters, or else as the choices' text."
                )
    return readings[fitting[0]]


def _labelled_index(row: Row, answer: str) -> int:
    choices = row.cells.get("choices")
    labels = [str(each) for each in choices.get("label") or []] if isinstance(choices, dict) else []
    return labels.index(answer) if answer in labels else -1
