"""A user's file as a task. What it holds decides what is measured."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from tf_train.config.schema import Eval
from tf_train.data.columns import ANSWER, CHOICES, listed_columns, read_problem_rows, text
from tf_train.data.exchange import RESPONSES, answer_column, has_prompt_column
from tf_train.data.table import Row, data_name, is_blank, read_text
from tf_train.errors import UserError
from tf_train.grading.built_in import names_a_function
from tf_train.grading.rules.extraction import marked_answer
from tf_train.grading.rules.kinds import Kind, kind_of
from tf_train.tasks.from_rows import has_response, problem_ids, problems_from_rows
from tf_train.tasks.problem import Measure, Problem, Task, assistant_turn

_SHORT_WORDS, _SHORT_CHARACTERS = 8, 100
# Thai, Japanese and Chinese put no spaces between their words, which have about two characters.
_WORD = re.compile(r"[\u0e00-\u0e7f]{1,4}|[\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0e7f\u3040-\u9fff]+")
_LONGEST_STRUCTURE = 2000  # characters of JSON or SQL
_SHARE_THAT_IS_SHORT = 0.9
_LIKE_AN_ANSWER = re.compile(
    r"answ|antwort|r[eé]ponse|respuesta|target|label|gold|truth|expected|refer|result|solution|correct|reply|class|^[ay]$"
)


def file_task(path: Path, settings: Eval) -> Task:
    name = data_name(path)
    if path.suffix.lower() == ".txt":
        passages = _passages(path)
        return documents_task(name, passages, list(map(str, range(len(passages)))))
    rows = read_problem_rows(path, settings.columns)
    if _holds_documents(rows):
        return documents_task(name, [_document(row) for row in rows], problem_ids(rows))
    return rows_task(name, rows, settings)


def prompts_task(path: Path, columns: Mapping[str, Any]) -> Task:
    """A file that is read only for what it asks. A .txt file has a prompt on each line."""
    if path.suffix.lower() == ".txt":
        lines = filter(str.strip, read_text(path).splitlines())
        return Task(data_name(path), tuple(Problem(str(number), line.strip(), "") for number, line in enumerate(lines)))
    rows = list(map(_prompt_as_question, read_problem_rows(path, columns)))
    return Task(data_name(path), tuple(problems_from_rows(rows, needs_answer=False)))


def _prompt_as_question(row: Row) -> Row:
    """So that a `prompt` comes before `messages`, and a `response` beside it is no reference."""
    if "question" in row.cells or not isinstance(row.cells.get("prompt"), str):
        return row
    return replace(row, cells={"question" if name == "prompt" else name: cell for name, cell in row.cells.items()})


def rows_task(name: str, rows: Sequence[Row], settings: Eval, is_held_out: bool = False) -> Task:
    has_answers, has_own_function = any(map(answer_column, rows)), names_a_function(settings.grader)
    in_training_form = not has_answers and any(map(has_response, rows))
    if not (has_answers or in_training_form or settings.grader or _may_mean_answers(rows[0]) or is_held_out):
        return Task(name, tuple(problems_from_rows(rows, needs_answer=False)), measures=Measure.DRIFT)
    problems = problems_from_rows(rows, needs_answer=not has_own_function, quietly=is_held_out)
    measures = Measure.ACCURACY
    if in_training_form and not (settings.grader or _are_short(problems)):
        measures = Measure.LIKELIHOOD
    elif (is_held_out or (in_training_form and not has_own_function)) and all(map(has_response, rows)):
        measures |= Measure.LIKELIHOOD
    return Task(
        name, tuple(problems), per_character=settings.metric != "acc", measures=measures, needs_whole_prompts=True
    )


def documents_task(name: str, texts: Sequence[str], ids: Sequence[str], sizes: Sequence[int] = ()) -> Task:
    problems = (
        Problem(own_id, "", "", statement=content, solution=assistant_turn(content), size=size)
        for own_id, content, size in zip_longest(ids, texts, sizes)
    )
    return Task(name, tuple(problems), measures=Measure.DOCUMENTS, is_completion=True)


def _passages(path: Path) -> list[str]:
    """Its paragraphs or, where it has no blank line, its lines. A change is paired by these."""
    content = read_text(path).strip()
    passages = re.split(r"\n\s*\n", content) if re.search(r"\n\s*\n", content) else content.splitlines()
    if not passages:
        raise UserError(f"{path} has no text.")
    return [each.strip() for each in passages if each.strip()]


def _holds_documents(rows: Sequence[Row]) -> bool:
    first = rows[0]
    if "text" in first.named:
        return True
    if "text" not in first.cells or has_prompt_column(first):
        return False
    if _may_mean_answers(first):
        raise UserError(
            f"{first.where}: 'text' may be a question, or a document. Its columns are: {listed_columns(first)}. Set "
            "eval.columns.question=text and eval.columns.answer=NAME, or eval.columns.text=text for its likelihood."
        )
    return True


def _document(row: Row) -> str:
    cell = row.cells.get("text")
    return cell if isinstance(cell, str) and not is_blank(cell) else text(row, "text")


def _may_mean_answers(row: Row) -> bool:
    """Then it is more likely a task whose answers are empty or have another name, than a file with none."""
    return any(name in (*ANSWER, *RESPONSES, *CHOICES) or _LIKE_AN_ANSWER.search(name) for name in row.cells)


def _are_short(problems: Sequence[Problem]) -> bool:
    """Labels, JSON and marked answers can be right or wrong. Prose has too many right wordings."""
    return sum(_is_short(problem.reference) for problem in problems) >= _SHARE_THAT_IS_SHORT * len(problems)


def _is_short(reference: str) -> bool:
    if marked_answer(reference) or (
        len(reference) <= _SHORT_CHARACTERS and len(_WORD.findall(reference)) <= _SHORT_WORDS
    ):
        return True
    return len(reference) <= _LONGEST_STRUCTURE and kind_of(reference) in (Kind.JSON, Kind.SQL)
