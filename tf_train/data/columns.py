"""What the columns of a user's task or training set mean."""

import ast
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from tf_train.data.folders import HELD_OUT_SPLITS, stream_data
from tf_train.data.table import Row, is_blank, parsed
from tf_train.errors import UserError

QUESTION = ("problem", "question")
ANSWER = ("answer", "answerkey")
HEADER_NAMES = (
    *("problem", "question", "answer", "choices", "id", "messages", "prompt", "response"),
    *("completion", "instruction", "input", "output", "conversations", "text"),
)
CHOICES = ("choices", "options")
_IDS = ("id", "problem_id")
_ABSENT = object()


class ColumnNames:
    """A user's names for ours. For `choices` that may be a list, with one column an option."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._theirs = {
            ours: [str(each).strip().lower() for each in (name if isinstance(name, list) else [name])]
            for ours, name in columns.items()
        }
        self._outer = {
            ours: [*names, *(name.partition(".")[0] for name in names)] for ours, names in self._theirs.items()
        }

    @property
    def header_names(self) -> list[str]:
        return [*HEADER_NAMES, *sorted({name for names in self._outer.values() for name in names})]

    def missing(self, rows: Sequence[Row]) -> dict[str, str]:
        """For each of our names, a column of the user's that none of the rows has."""
        return {
            ours: name
            for ours, names in self._theirs.items()
            for name in names
            if all(nested(row.cells, name, _ABSENT) is _ABSENT for row in rows)
        }

    def renamed(self, row: Row) -> Row:
        if not self._theirs:
            return row
        cells = dict(row.cells)
        for ours, names in self._theirs.items():
            for rival in next((each for each in (QUESTION, ANSWER, CHOICES, _IDS) if ours in each), ()):
                cells.pop(rival, None)
            values = [nested(row.cells, name) for name in names]
            while len(names) > 1 and values and is_blank(values[-1]):
                values.pop()
            cells[ours] = values if len(names) > 1 else values[0]
        return replace(row, cells=cells, named=self._outer)


def read_problem_rows(path: Path, columns: Mapping[str, Any]) -> list[Row]:
    names = ColumnNames(columns)
    rows = list(stream_data(path, names.header_names, HELD_OUT_SPLITS))
    for name in names.missing(rows).values():
        raise UserError(f"eval.columns: {path} has no column '{name}'. Its columns are: {listed_columns(rows[0])}.")
    return list(map(names.renamed, rows))


def columns_present(path: Path, columns: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `columns` whose names the file has."""
    names = ColumnNames(columns)
    missing = names.missing(list(stream_data(path, names.header_names, HELD_OUT_SPLITS)))
    return {ours: theirs for ours, theirs in columns.items() if ours not in missing}


def nested(cells: Mapping[str, Any], name: str, default: Any = None) -> Any:
    """A column, or with dots a field or an item inside one: extra_info.answer, answers.text.0."""
    if name in cells:
        return cells[name]
    column, *keys = name.split(".")
    value = cells.get(column, default)
    for key in keys:
        holder = structured(value)
        if isinstance(holder, dict):
            value = next((each for own, each in holder.items() if str(own).lower() == key), default)
        elif isinstance(holder, list) and re.fullmatch(r"-?[0-9]+", key) and -len(holder) <= int(key) < len(holder):
            value = holder[int(key)]
        else:
            return default
    return value


def listed_columns(row: Row) -> str:
    names = []
    for name, cell in row.cells.items():
        names += [f"{name}.{key}" for key in cell] if isinstance(cell, dict) and cell else [name]
    return ", ".join(names)


def text(row: Row, *names: str) -> str:
    """The first of the named columns that the row fills."""
    if not any(name in row.cells for name in names):
        is_for_a_task = names[:2] in (QUESTION, ANSWER)
        wanted = " or ".join(map(repr, names[:2] if is_for_a_task else names))
        way_out = f" For a task, name the right one: eval.columns.{names[0]}=NAME." if is_for_a_task else ""
        raise UserError(f"{row.where}: no {wanted} column. Its columns are: {listed_columns(row)}.{way_out}")
    for name in names:
        if not is_blank(row.cells.get(name)):
            return as_text(row, name, row.cells[name])
    raise UserError(f"{row.where}: '{next(name for name in names if name in row.cells)}' is empty.")


def as_list(row: Row, name: str) -> list[Any]:
    value = parsed(structured(row.cells.get(name)))
    if isinstance(value, dict) and "text" in value:  # ARC's {"text": [...], "label": [...]}
        value = value["text"]
    if not isinstance(value, list):
        raise UserError(f"{row.where}: '{name}' must be a list in JSON's notation: [..., ...].")
    return value


def structured(cell: Any) -> Any:
    """What a text spells in JSON or as pandas writes it, as in CSV, or else None. Any other value stays as it is."""
    if not isinstance(value := parsed(cell), str):
        return value
    # NumPy prints ['a' 'b'], which Python would read as ['ab'].
    if re.search(r"""['"]\s+['"]""", cell):
        return None
    try:
        return ast.literal_eval(cell)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def as_text(row: Row, name: str, value: object) -> str:
    if isinstance(value, float):
        return format(Decimal(repr(value)).normalize(), "f")
    if isinstance(value, str | int | Decimal):
        return str(value).strip()
    raise UserError(f"{row.where}: '{name}' must be text or a number, not {type(value).__name__}.")


def label(index: int) -> str:
    """A, B, C and so on. Past Z, the option's number from 1."""
    return string.ascii_uppercase[index] if index < len(string.ascii_uppercase) else str(index + 1)
