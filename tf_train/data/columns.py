"""What the columns of a user's task or training set mean."""

import ast
import json
import re
import string
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from tf_train.data.conversations import Turns, read_turns
from tf_train.data.table import Row, is_blank, read_table
from tf_train.errors import UserError

QUESTION = ("problem", "question")
ANSWER = ("answer", "answerkey")
HEADER_NAMES = ("problem", "question", "answer", "choices", "id", "messages", "prompt", "response")
CHOICES = ("choices", "options")
_IDS = ("id", "problem_id")


def read_problem_rows(path: Path, columns: Mapping[str, Any]) -> list[Row]:
    """`columns` gives the file's names for ours. For `choices` that may be a list, with one column an option."""
    theirs = _their_names(columns)
    named = {name for names in theirs.values() for name in names}
    rows = read_table(path, [*HEADER_NAMES, *sorted(named)])
    for name in named.difference(*(row.cells for row in rows)):
        raise UserError(f"eval.columns: {path} has no column '{name}'. Its columns are: {', '.join(rows[0].cells)}.")
    return [replace(row, cells=_renamed(row.cells, theirs)) for row in rows] if theirs else rows


def columns_present(path: Path, columns: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `columns` whose names the file has."""
    theirs = _their_names(columns)
    rows = read_table(path, [*HEADER_NAMES, *(name for names in theirs.values() for name in names)])
    present = {name for row in rows for name in row.cells}
    return {ours: columns[ours] for ours, names in theirs.items() if present.issuperset(names)}


def _their_names(columns: Mapping[str, Any]) -> dict[str, list[str]]:
    return {
        ours: [str(each).strip().lower() for each in (name if isinstance(name, list) else [name])]
        for ours, name in columns.items()
    }


def _renamed(cells: dict[str, Any], theirs: Mapping[str, list[str]]) -> dict[str, Any]:
    renamed = dict(cells)
    for ours, names in theirs.items():
        for rival in next((each for each in (QUESTION, ANSWER, CHOICES, _IDS) if ours in each), ()):
            renamed.pop(rival, None)
        values = [cells.get(name) for name in names]
        while len(names) > 1 and values and is_blank(values[-1]):
            values.pop()
        renamed[ours] = values if len(names) > 1 else values[0]
    return renamed


def question_turns(row: Row) -> Turns:
    """Beside a question, `messages` is a worked answer for training."""
    if is_blank(row.cells.get("messages")) or not all(is_blank(row.cells.get(name)) for name in QUESTION):
        return ()
    turns = read_turns(as_list(row, "messages"), row.where)
    if turns[-1][0] not in ("user", "tool") or is_blank(turns[-1][1]):
        raise UserError(f"{row.where}: a problem's 'messages' must end with the user's question, not with an answer.")
    return turns


def text(row: Row, *names: str) -> str:
    """The first of the named columns that the row fills."""
    if not any(name in row.cells for name in names):
        raise UserError(
            f"{row.where}: no {' or '.join(map(repr, names))} column. Its columns are: {', '.join(row.cells)}."
            + f" For a task, name the right one: eval.columns.{names[0]}=NAME." * (names in (QUESTION, ANSWER))
        )
    for name in names:
        if not is_blank(row.cells.get(name)):
            return as_text(row, name, row.cells[name])
    raise UserError(f"{row.where}: '{next(name for name in names if name in row.cells)}' is empty.")


def as_list(row: Row, name: str) -> list[Any]:
    """A cell that holds a list. CSV has it as text, in JSON or as pandas writes it."""
    value = row.cells.get(name)
    for parse in (json.loads, _python_list):
        if isinstance(value, str):
            try:
                value = parse(value)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    if isinstance(value, dict) and "text" in value:  # ARC's {"text": [...], "label": [...]}
        value = value["text"]
    if not isinstance(value, list):
        raise UserError(f"{row.where}: '{name}' must be a list in JSON's notation: [..., ...].")
    return value


def _python_list(cell: str) -> Any:
    # NumPy prints ['a' 'b'], which Python would read as ['ab'].
    if re.search(r"""['"]\s+['"]""", cell):
        raise ValueError("items without commas")
    return ast.literal_eval(cell)


def as_text(row: Row, name: str, value: object) -> str:
    if isinstance(value, float):
        return format(Decimal(repr(value)).normalize(), "f")
    if isinstance(value, str | int | Decimal):
        return str(value).strip()
    raise UserError(f"{row.where}: '{name}' must be text or a number, not {type(value).__name__}.")


def label(index: int) -> str:
    """A, B, C and so on. Past Z, the option's number from 1."""
    return string.ascii_uppercase[index] if index < len(string.ascii_uppercase) else str(index + 1)
