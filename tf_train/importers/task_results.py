"""From the results of lm-eval, lighteval or Inspect, each of a task and a model, to the curves of one run.

Of several results of one task and step, other problems add up, as shards do, and a problem scored again is replaced.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from tf_train.digest import fingerprint
from tf_train.errors import UserError
from tf_train.importers.imported_results import ImportedResults
from tf_train.importers.steps import ScoredModel, find_steps

ROUNDING = 1e-4


@dataclass(frozen=True, eq=False)
class TaskResult:
    path: Path
    model: ScoredModel
    task: str
    metric: str
    accuracy: float
    stderr: float | None
    problems: int | None
    settings: dict[str, Any]  # all that the tool records of how the task was asked
    outcomes: pd.DataFrame  # with `correct` from 0 to 1, or empty
    known_doubt: str | None = None  # see `doubt`
    may_overcount: bool = False  # `problems` may be the whole task's, though only a shard was scored

    @property
    def protocol(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if value not in (None, [], {})}

    @property
    def doubt(self) -> str | None:
        """Why its outcomes cannot stand for its score, if so. A part of them may: the report shows it beside that."""
        if self.known_doubt or self.outcomes.empty:
            return self.known_doubt
        if not self.outcomes["correct"].dropna().isin([0, 1]).all():
            return f"{self.metric} gives partial credit for {self.task}."
        accuracy, problems = _score(self.outcomes)
        if problems >= (self.problems or 0) and not abs(accuracy - self.accuracy) <= ROUNDING:
            return f"the samples of {self.task} give {accuracy:.1%}, where {self.path} says {self.accuracy:.1%}."
        return None

    @property
    def is_whole(self) -> bool:
        """Whether it has every outcome behind its score, so that it can be one shard of a task."""
        if self.outcomes.empty or self.doubt:
            return False
        accuracy, problems = _score(self.outcomes)
        return abs(accuracy - self.accuracy) <= ROUNDING and (self.may_overcount or self.problems in (None, problems))


def is_share(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value <= 1


def combine(results: Sequence[TaskResult], tool: str, notes: list[str]) -> ImportedResults:
    """For a tool whose task names leave out their arguments, so that other settings need not be a second try."""
    _check_one_protocol(results)
    return as_imported(by_task_and_step(results, notes), tool, notes)


def by_task_and_step(
    results: Sequence[TaskResult], notes: list[str], groups: Collection[str] = ()
) -> dict[tuple[str, int], TaskResult]:
    """`results` come oldest first. `groups` have a score in each shard, and never outcomes of their own."""
    tasks: dict[ScoredModel, set[str]] = {}
    for result in results:
        tasks.setdefault(result.model, set()).add(result.task)
    steps = find_steps(tasks, notes)
    merged, repeated, unlogged = dict[tuple[str, int], TaskResult](), [], []
    for newer in results:
        key = newer.task, steps[newer.model]
        older, merged[key] = merged.get(key), newer
        if not older:
            continue
        if (older.model.name, older.model.folder) != (newer.model.name, newer.model.folder):
            raise UserError(
                f"{older.path} and {newer.path} would both be {key[0]} at step {key[1]}. Import them into "
                "separate runs, or give each its step: 'source={0:a,100:b}'."
            )
        if not (older.is_whole and newer.is_whole):
            if newer.task not in groups:
                unlogged.append(key)
            continue
        if older.outcomes["problem_id"].isin(newer.outcomes["problem_id"]).any():
            repeated.append(key)
            if _differing_settings(older, newer) or _changed_problems(pd.concat([older.outcomes, newer.outcomes])):
                continue  # so nothing of the older one is comparable
        _check_one_protocol([older, newer])
        merged[key] = _added_up(older, newer)
    for task, step in sorted(unlogged or repeated)[:1]:
        shards = " Shards of a task add up only where their samples were logged." if unlogged else ""
        notes.append(f"{task} is scored twice at step {step}. Wherever that is so, the newer counts.{shards}")
    merged = dict(sorted(merged.items()))
    _check_one_protocol(merged.values())
    return merged


def as_imported(results: Mapping[tuple[str, int], TaskResult], tool: str, notes: list[str]) -> ImportedResults:
    scores, tables, doubts = [], [], []
    for (task, step), result in results.items():
        labels = {"task": task, "step": step, "protocol": f"{tool}:{fingerprint(result.protocol)}"}
        scores.append(labels | {name: getattr(result, name) for name in ("accuracy", "stderr", "problems", "metric")})
        if doubt := result.doubt:
            doubts.append(doubt)
        elif len(result.outcomes):
            tables.append(result.outcomes.assign(**labels, grader=f"{tool}:{result.metric}"))
    if doubts:
        notes.append(f"{len(doubts):,} results are imported as the score of the whole task alone. First: {doubts[0]}")
    outcomes = pd.concat(tables or [pd.DataFrame()], ignore_index=True)
    for task, problem in _changed_problems(outcomes, ["task", "problem_id"]) if tables else ():
        raise UserError(f"problem {problem} of {task} is not the same problem at every step. Was its data changed?")
    return ImportedResults(outcomes.drop(columns="doc_hash", errors="ignore"), pd.DataFrame(scores), notes)


def _score(outcomes: pd.DataFrame) -> tuple[float, int]:
    """The accuracy and the number of problems."""
    solved = outcomes.groupby("problem_id")["correct"].mean()
    return float(solved.mean()), len(solved)


def _added_up(older: TaskResult, newer: TaskResult) -> TaskResult:
    others = older.outcomes[~older.outcomes["problem_id"].isin(newer.outcomes["problem_id"])]
    if others.empty:
        return newer
    outcomes = pd.concat([others, newer.outcomes], ignore_index=True)
    accuracy, problems = _score(outcomes)
    return replace(newer, outcomes=outcomes, accuracy=accuracy, problems=problems, stderr=None)


def _check_one_protocol(results: Iterable[TaskResult]) -> None:
    first: dict[str, TaskResult] = {}
    for other in results:
        one = first.setdefault(other.task, other)
        if differing := _differing_settings(one, other):
            raise UserError(
                f"{one.path} and {other.path} ask {one.task} with another {' and '.join(differing)}, "
                "and results under different protocols are never mixed. Import them into separate runs."
            )


def _differing_settings(one: TaskResult, other: TaskResult) -> list[str]:
    ours, theirs = (each.protocol | {"metric": each.metric.removesuffix(",none")} for each in (one, other))
    return sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))


def _changed_problems(outcomes: pd.DataFrame, identity: Sequence[str] = ("problem_id",)) -> list[Any]:
    """Those with several contents. lm-eval's questions vary with their examples and template, but its hash does not."""
    versions = outcomes.groupby(list(identity))["doc_hash" if "doc_hash" in outcomes else "question"].nunique()
    return list(versions.index[versions > 1])
