"""Which option a user's answer column means: it may hold letters, numbers or the options' text."""

import re
import string
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

from tf_train.data.columns import ANSWER, CHOICES, QUESTION, as_list, as_text, label, question_turns, text
from tf_train.data.conversations import as_plain_text
from tf_train.data.table import Row, is_blank
from tf_train.errors import UserError
from tf_train.tasks.problem import Choice, Problem
from tf_train.terminal import warn

_OPTION_COLUMN = re.compile(r"(?:(?:choice|option)[ _-]?|answer[ _-])?([a-z])|(?:choice|option)[ _-]?(\d+)")
_UNSHOWN = ("context", "passage")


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


def problems_from_rows(rows: Sequence[Row], needs_answer: bool = True) -> list[Problem]:
    """Problems with generated answers or, where the rows have choices, multiple choice with ARC's prompt."""
    turns = [question_turns(row) for row in rows]
    questions = [as_plain_text(each) if each else text(row, *QUESTION) for row, each in zip(rows, turns, strict=True)]
    answers = [_answer(row) if needs_answer or not is_blank(row.cells.get("answer")) else "" for row in rows]
    options = [_options(row) for row in rows]
    ids = _ids(rows)
    for name in _UNSHOWN:
        if not is_blank(rows[0].cells.get(name)):
            warn(f"{rows[0].where}: the model will not see '{name}'. Put it into the question.")
    if not any(options):
        if all(len(answer) == 1 and answer in "ABCDEFGHIJ" for answer in answers) and not re.search(
            r"\bB[.):]", questions[0]
        ):
            warn(f"{rows[0].where}: answers are letters, but the model will see no options. Add a 'choices' column.")
        return [Problem(ids[n], questions[n], answers[n], turns=turns[n], row=row.cells) for n, row in enumerate(rows)]
    golds = gold_indices(rows, answers, options)
    contexts = [f"Question: {question}\nAnswer:" for question in questions]
    return [
        Problem(ids[n], questions[n], label(gold), tuple(Choice(o, contexts[n], o, turns[n]) for o in options[n]))
        for n, gold in enumerate(golds)
    ]


def _answer(row: Row) -> str:
    answer = text(row, *ANSWER)
    if row.decimal_commas and not row.cells.keys() & set(CHOICES) and re.fullmatch(r"-?[\d.]+,\d+", answer):
        raise UserError(
            f"{row.where}: the answer {answer} could be a decimal, a list or a number with thousands. "
            "Write decimals with a point, and lists with a space after the comma."
        )
    return answer


def _ids(rows: Sequence[Row]) -> list[str]:
    if all(is_blank(row.cells.get("id")) and is_blank(row.cells.get("problem_id")) for row in rows):
        return [str(number) for number in range(len(rows))]
    seen: dict[str, Row] = {}
    for row in rows:
        name = text(row, "id", "problem_id")
        if seen.setdefault(name, row) is not row:
            raise UserError(f"{row.where}: the id '{name}' is already used at {seen[name].where}.")
    return list(seen)


def _options(row: Row) -> list[str]:
    column = next((name for name in CHOICES if not is_blank(row.cells.get(name))), None)
    values = as_list(row, column) if column else _one_option_a_column(row)
    if any(is_blank(value) for value in values):
        raise UserError(f"{row.where}: one of the choices is empty.")
    return [as_text(row, "choices", value) for value in values]


def _one_option_a_column(row: Row) -> list[Any]:
    """Columns named A, B, C or choice1, choice2. A row may leave the last ones empty."""
    matches = filter(None, map(_OPTION_COLUMN.fullmatch, row.cells))
    found = {match[1] or int(match[2]): row.cells[match[0]] for match in matches}
    for order in (string.ascii_lowercase, range(100), range(1, 100)):
        values = [found[key] for key in takewhile(found.__contains__, order)]
        # Two bare columns a and b may be a sum's operands. They are options only if the answer is a letter.
        operands = len(values) == 2 and "a" in row.cells and by_letter(_answer(row), []) < 0
        if len(values) > 1 and not operands:
            while values and is_blank(values[-1]):
                values.pop()
            return values
    return []
