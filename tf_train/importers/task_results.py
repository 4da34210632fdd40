"""From one tool's results, each of a task and a model, to the curves of one run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from tf_train.digest import fingerprint
from tf_train.errors import UserError, root_cause
from tf_train.importers.imported_results import ImportedResults
from tf_train.importers.steps import ScoredModel, find_steps

ROUNDING = 1e-4


@dataclass(frozen=True)
class TaskResult:
    path: Path
    origin: ScoredModel
    task: str
    metric: str
    accuracy: float
    stderr: float | None
    problems: int | None
    settings: dict[str, Any]  # all that the tool records of how the task was asked
    outcomes: pd.DataFrame  # with `correct` from 0 to 1, or empty

    @property
    def protocol(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if value not in (None, [], {})}


@contextmanager
def in_layout_of(tool: str, path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(
            f"{path} is damaged, or not in a layout of {tool}'s that we know ({root_cause(error)})."
        ) from None


def is_share(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value <= 1


def combine(results: Sequence[TaskResult], tool: str, base: str | None, notes: list[str]) -> ImportedResults:
    """`results` come oldest first."""
    tasks: dict[ScoredModel, set[str]] = {}
    for result in results:
        tasks.setdefault(result.origin, set()).add(result.task)
    steps = find_steps(tasks, base, notes)
    scores, outcomes, doubts = [], [], []
    for (task, step), result in sorted(_newest(results, steps, notes).items()):
        labels = {"task": task, "step": step, "protocol": f"{tool}:{fingerprint(result.protocol)}"}
        if doubt := _doubt(result):
            doubts.append(doubt)
        elif len(result.outcomes):
            outcomes.append(result.outcomes.assign(**labels, grader=f"{tool}:{result.metric}"))
        scores.append(labels | {name: getattr(result, name) for name in ("accuracy", "stderr", "problems", "metric")})
    notes += as_whole_scores(doubts)
    return ImportedResults(same_problems(outcomes, "question"), pd.DataFrame(scores), notes)


def is_whole(outcomes: pd.DataFrame, accuracy: float, problems: int | None) -> bool:
    """Whether a log holds every outcome behind its score, so that it can be one shard of a task."""
    if outcomes.empty or not outcomes["correct"].dropna().isin([0, 1]).all():
        return False
    own = score_of(outcomes)
    return problems in (None, own["problems"]) and abs(own["accuracy"] - accuracy) <= ROUNDING


def added_up(older: pd.DataFrame, newer: pd.DataFrame) -> pd.DataFrame:
    """The outcomes of two logs of one task and step. Of a problem that both have, the newer counts."""
    return pd.concat([older[~older["problem_id"].isin(newer["problem_id"])], newer], ignore_index=True)


def score_of(outcomes: pd.DataFrame) -> dict[str, Any]:
    solved = outcomes.groupby("problem_id")["correct"].mean()
    return {"accuracy": float(solved.mean()), "stderr": None, "problems": len(solved)}


def as_whole_scores(doubts: Sequence[str]) -> list[str]:
    """A note on the results whose samples are not used."""
    said = f"{len(doubts):,} results are imported as the score of the whole task alone. First: "
    return [said + first for first in doubts[:1]]


def _newest(
    results: Sequence[TaskResult], steps: dict[ScoredModel, int], notes: list[str]
) -> dict[tuple[str, int], TaskResult]:
    newest: dict[tuple[str, int], TaskResult] = {}
    first: dict[str, TaskResult] = {}
    repeated = []
    for result in results:
        _check_alike(first.setdefault(result.task, result), result)
        key = result.task, steps[result.origin]
        if older := newest.get(key):
            if (older.origin.model, older.origin.folder) != (result.origin.model, result.origin.folder):
                raise UserError(
                    f"{older.path} and {result.path} would both be {key[0]} at step {key[1]}. Import them into "
                    "separate runs, or give each its step: 'source={0:a,100:b}'."
                )
            parts = [each.outcomes for each in (older, result) if is_whole(each.outcomes, each.accuracy, each.problems)]
            if len(parts) < 2 or parts[0]["problem_id"].isin(parts[1]["problem_id"]).any():
                repeated.append(key)
            if len(parts) == 2 and len(outcomes := added_up(*parts)) > len(result.outcomes):
                result = replace(result, outcomes=outcomes, **score_of(outcomes))
        newest[key] = result
    if repeated:
        task, step = repeated[0]
        notes.append(f"{len(repeated):,} results were scored again, and the newer counts (first: {task}, step {step}).")
    return newest


def _check_alike(one: TaskResult, other: TaskResult) -> None:
    ours, theirs = (each.protocol | {"metric": each.metric} for each in (one, other))
    if differing := sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)):
        raise UserError(
            f"{one.path} and {other.path} ask {one.task} with another {' and '.join(differing)}, "
            "and results under different protocols are never mixed. Import them into separate runs."
        )


def _doubt(result: TaskResult) -> str | None:
    """Why its outcomes cannot stand for its score, if so."""
    if result.outcomes.empty:
        return None
    if not result.outcomes["correct"].dropna().isin([0, 1]).all():
        return f"{result.metric} gives partial credit for {result.task}."
    solved = result.outcomes.groupby("problem_id")["correct"].mean()
    if len(solved) >= (result.problems or 0) and not abs(solved.mean() - result.accuracy) <= ROUNDING:
        return f"the samples of {result.task} give {solved.mean():.1%}, where {result.path} says {result.accuracy:.1%}."
    return None


def same_problems(tables: Sequence[pd.DataFrame], column: str) -> pd.DataFrame:
    """The tables as one. Refuses a problem whose `column` differs from step to step."""
    if not tables:
        return pd.DataFrame()
    table = pd.concat(tables, ignore_index=True)
    versions = table.groupby(["task", "problem_id"])[column].nunique()
    if (versions > 1).any():
        task, problem = versions.idxmax()
        raise UserError(f"problem {problem} of {task} is not the same problem at every step. Was its data changed?")
    return table
