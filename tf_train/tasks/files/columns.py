"""What the columns of a user's task or training set mean."""

import ast
import json
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import takewhile
from pathlib import Path
from typing import Any

from tf_train.errors import UserError
from tf_train.grading.choices import label
from tf_train.prompting.messages import Turns, as_plain_text
from tf_train.tasks.files.conversations import read_turns
from tf_train.tasks.files.gold import by_letter, gold_indices
from tf_train.tasks.files.table import Row, is_blank, read_table
from tf_train.tasks.problem import Choice, Problem
from tf_train.terminal import warn

QUESTION = ("problem", "question")
ANSWER = ("answer", "answerkey")
HEADER_NAMES = ("problem", "question", "answer", "choices", "id", "messages", "prompt", "response")
_OPTION_COLUMN = re.compile(r"(?:(?:choice|option)[ _-]?|answer[ _-])?([a-z])|(?:choice|option)[ _-]?(\d+)")
CHOICES = ("choices", "options")
_IDS = ("id", "problem_id")
_UNSHOWN = ("context", "passage")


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
            return _as_text(row, name, row.cells[name])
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


def _as_text(row: Row, name: str, value: object) -> str:
    if isinstance(value, float):
        return format(Decimal(repr(value)).normalize(), "f")
    if isinstance(value, str | int | Decimal):
        return str(value).strip()
    raise UserError(f"{row.where}: '{name}' must be text or a number, not {type(value).__name__}.")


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
    return [_as_text(row, "choices", value) for value in values]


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
