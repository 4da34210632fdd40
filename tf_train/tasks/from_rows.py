"""A user's rows as problems. An answer column may hold letters, numbers or the options' text."""

import json
import re
import string
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import Any

from tf_train.data.columns import ANSWER, CHOICES, QUESTION, as_list, as_text, label, text
from tf_train.data.conversations import Message, as_plain_text, as_turns, questions_in
from tf_train.data.exchange import (
    AS_PROBLEM,
    CONVERSATIONS,
    RESPONSES,
    Exchange,
    UnusedColumns,
    answer_column,
    filled,
    read_answer,
    read_exchange,
    read_worked,
)
from tf_train.data.table import Row, is_blank, parsed
from tf_train.errors import UserError
from tf_train.prompting.responses import after_thought
from tf_train.tasks.problem import Choice, Problem, assistant_turn
from tf_train.terminal import warn

_OPTION_COLUMN = re.compile(r"(?:(?:choice|option)[ _-]?|answer[ _-])?([a-z])|(?:choice|option)[ _-]?(\d+)")
_LABELLED = "one of the choices' labels"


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


def _answer_reading(rows: Iterable[Row]) -> str:
    """The one way to read the answer column that fits every row."""
    misfits = dict.fromkeys([_LABELLED, *_READINGS], 0)
    first_misfit: dict[str, str] = {}
    first_difference: dict[tuple[str, str], str] = {}
    for row in rows:
        answer, options = _answer(row), _options(row)[0]
        if len(options) < 2:
            raise UserError(f"{row.where}: multiple choice needs two choices or more in every row.")
        indices = {name: read(answer, options) for name, read in _READINGS.items()}
        misfits[_LABELLED] += _labelled_index(row, answer) < 0
        subject = f"{row.where}: the answer '{answer}'"
        for name, index in indices.items():
            if not 0 <= index < len(options):
                misfits[name] += 1
                first_misfit.setdefault(name, f"{subject} is none of its {len(options)} choices")
            for other in (other for other in indices if indices[other] != index):
                first_difference.setdefault((name, other), subject)
    if not misfits.pop(_LABELLED):
        return _LABELLED
    best = min(misfits, key=misfits.__getitem__)
    if misfits[best]:
        raise UserError(
            f"{first_misfit[best]}. Give every row's answer in one way: as a letter, a number or the choice's text."
        )
    for other in (name for name in misfits if not misfits[name] and (best, name) in first_difference):
        raise UserError(
            f"{first_difference[best, other]} could be {best} or {other}. "
            "Write the answers as letters, or else as the choices' text."
        )
    return best


def _labelled_index(row: Row, answer: str) -> int:
    choices = row.cells.get("choices")
    labels = [str(each) for each in choices.get("label") or []] if isinstance(choices, dict) else []
    return labels.index(answer) if answer in labels else -1


def problems_from_rows(rows: Sequence[Row], needs_answer: bool = True, quietly: bool = False) -> list[Problem]:
    """Problems with generated answers or, where the rows have choices, multiple choice with ARC's prompt."""
    reader = ProblemReader(lambda: rows, UnusedColumns("eval.columns"), needs_answer)
    problems = list(map(reader.read, rows, problem_ids(rows)))
    if not quietly:
        reader.report(warn)
    return problems


def has_response(row: Row) -> bool:
    """Whether it is in a training file's form, or has a worked response beside its answer."""
    return read_worked(row).response is not None


def _solution(row: Row, answer: str) -> Message | None:
    worked = row.cells.get("solution")
    if isinstance(worked, str) and worked.strip():
        return assistant_turn(worked)
    with suppress(UserError):  # beside an answer, a column of responses may hold anything
        if response := read_worked(row).response:
            return response
    return assistant_turn(answer) if answer else None


class ProblemReader:
    """Reads one row at a time. Only all rows show how choices are numbered, so it can ask for them again."""

    def __init__(self, rows: Callable[[], Iterable[Row]], unused: UnusedColumns, needs_answer: bool = True) -> None:
        self._rows, self._unused, self._needs_answer = rows, unused, needs_answer
        self._hidden_options: str | None = None  # the first row's place, for as long as all answers are letters
        self._first_tool_call: str | None = None
        self._is_first = True

    def read(self, row: Row, name: str = "") -> Problem:
        exchange, answer = self._with_reference(row)
        options, option_columns = _options(row)
        self._unused.note(row, exchange, [*option_columns, answer_column(row) or "", *(["solution"] if name else [])])
        question = as_plain_text(as_turns(exchange.prompt))
        statement = "" if exchange.is_text else "\n\n".join(questions_in(exchange.prompt))
        if not options:
            self._watch_for_letters(row, question, answer)
            solution = _solution(row, answer) if name else None  # training has no use for it
            return Problem(name, question, answer, (), statement, exchange.turns, row=row.cells, solution=solution)
        gold = _labelled_index(row, answer) if self._reading == _LABELLED else _READINGS[self._reading](answer, options)
        choices = tuple(Choice(each, f"Question: {question}\nAnswer:", each, exchange.turns) for each in options)
        return Problem(name, question, label(gold), choices, statement)

    def report(self, warn: Callable[[str], None]) -> None:
        self._unused.report(warn)
        if where := self._hidden_options:
            warn(f"{where}: answers are letters, but the model will see no options. Add a 'choices' column.")
        if where := self._first_tool_call:
            warn(
                f"{where}: a response that is a tool call has its name and arguments, in JSON, as the reference. "
                "Models write calls in many ways, so check a few grades, or give your own eval.grader."
            )

    @cached_property
    def _reading(self) -> str:
        return _answer_reading(self._rows())

    def _with_reference(self, row: Row) -> tuple[Exchange, str]:
        """A row with no answer may be in a training file's form, and its last response is then the reference."""
        prefers_response = "response" in row.named and "answer" not in row.named
        if answer_column(row) and not prefers_response:
            exchange = read_exchange(row, AS_PROBLEM, with_response=False)
            if exchange.response:
                self._unused.add(row, [f"the last response in '{exchange.column}'"])
            reference = _answer(row, any_value=not self._needs_answer)
        else:
            is_open = not self._needs_answer and not prefers_response and filled(row, (*QUESTION, "messages"))
            exchange = read_exchange(row, AS_PROBLEM, with_response=False) if is_open else read_worked(row)
            reference = self._as_reference(row, exchange.response) if exchange.response else ""
            # Where other rows have an answer, a `response` is some model's, and no substitute for it.
            lacks_answer = not (row.cells.keys().isdisjoint(ANSWER) or prefers_response)
            if self._needs_answer and (not reference or (lacks_answer and exchange.column not in CONVERSATIONS)):
                if not exchange.response or reference:
                    text(row, *(RESPONSES if _has_only_responses(row) else ANSWER))
                raise UserError(f"{row.where}: the response has no answer, so there is no reference.")
        last = exchange.prompt[-1]
        may_end = ("user", "tool", "assistant") if exchange.column == "prompt" else ("user", "tool")
        if last["role"] not in may_end or is_blank(last["content"]):
            raise UserError(f"{row.where}: a problem's '{exchange.column}' must end with the user's question.")
        return exchange, reference

    def _as_reference(self, row: Row, response: Message) -> str:
        if "tool_calls" not in response:
            return (after_thought(response["content"]) or "").strip()
        self._first_tool_call = self._first_tool_call or row.where
        functions = (call["function"] for call in response["tool_calls"])
        calls = [{"name": each["name"], "arguments": parsed(each["arguments"])} for each in functions]
        return json.dumps(calls[0] if len(calls) == 1 else calls, ensure_ascii=False)

    def _watch_for_letters(self, row: Row, question: str, answer: str) -> None:
        if self._is_first and not re.search(r"\bB[.):]", question):
            self._hidden_options = row.where
        if len(answer) != 1 or answer not in "ABCDEFGHIJ":
            self._hidden_options = None
        self._is_first = False


def _has_only_responses(row: Row) -> bool:
    return row.cells.keys().isdisjoint(ANSWER) and not row.cells.keys().isdisjoint(RESPONSES)


def _answer(row: Row, any_value: bool = False) -> str:
    answer = read_answer(row, any_value)
    if row.decimal_commas and not row.cells.keys() & set(CHOICES) and re.fullmatch(r"-?[\d.]+,\d+", answer):
        raise UserError(
            f"{row.where}: the answer {answer} could be a decimal, a list or a number with thousands. "
            "Write decimals with a point, and lists with a space after the comma."
        )
    return answer


def problem_ids(rows: Sequence[Row]) -> list[str]:
    if all(is_blank(row.cells.get("id")) and is_blank(row.cells.get("problem_id")) for row in rows):
        return [str(number) for number in range(len(rows))]
    seen: dict[str, Row] = {}
    for row in rows:
        name = text(row, "id", "problem_id")
        if seen.setdefault(name, row) is not row:
            raise UserError(f"{row.where}: the id '{name}' is already used at {seen[name].where}.")
    return list(seen)


def _options(row: Row) -> tuple[list[str], list[str]]:
    """The options, and the columns that hold them."""
    column = next((name for name in CHOICES if not is_blank(row.cells.get(name))), None)
    columns = [column] if column else _option_columns(row)
    values: list[Any] = as_list(row, column) if column else [row.cells[name] for name in columns]
    if any(is_blank(value) for value in values):
        raise UserError(f"{row.where}: one of the choices is empty.")
    return [as_text(row, "choices", value) for value in values], columns


def _option_columns(row: Row) -> list[str]:
    """Columns named A, B, C or choice1, choice2. A row may leave the last ones empty."""
    matches = filter(None, map(_OPTION_COLUMN.fullmatch, row.cells))
    found = {match[1] or int(match[2]): match[0] for match in matches}
    for order in (string.ascii_lowercase, range(100), range(1, 100)) if found else ():
        columns = [found[key] for key in takewhile(found.__contains__, order)]
        # Two bare columns a and b may be a sum's operands. They are options only if the answer is a letter.
        operands = len(columns) == 2 and "a" in row.cells and not _is_answered_by_letter(row)
        if len(columns) > 1 and not operands:
            while columns and is_blank(row.cells[columns[-1]]):
                columns.pop()
            return columns
    return []


def _is_answered_by_letter(row: Row) -> bool:
    return bool(answer_column(row)) and by_letter(_answer(row), []) >= 0
