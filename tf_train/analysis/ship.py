"""Which checkpoint to ship: the best on the target among those that pass every check.

The choice is made on all problems. What it promises is measured by choosing on some problems and scoring on the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from tf_train.analysis.grid import Grid
from tf_train.analysis.likelihood import ScoredTexts
from tf_train.analysis.takeover import FEWEST_PROMPTS
from tf_train.analysis.uncertainty import mean_interval, promised_gain, wilson_interval
from tf_train.config.schema import HOLDOUT
from tf_train.errors import UserError, did_you_mean

_HARDLY_ANY = 0.05
_ALWAYS_UNCHECKED = "safety, and whatever no task here measures"


@dataclass(frozen=True)
class OtherEvidence:
    """What a run has beside its per-problem outcomes."""

    whole_tasks: pd.DataFrame = field(default_factory=pd.DataFrame)  # accuracy, where no problem's own is known
    texts: Sequence[ScoredTexts] = ()
    likelihood: pd.DataFrame = field(default_factory=pd.DataFrame)
    drift: pd.DataFrame = field(default_factory=pd.DataFrame)


@dataclass(frozen=True)
class _Target:
    measure: str
    steps: list[int]
    values: np.ndarray  # problems by steps. Higher is better
    padding: float


@dataclass(frozen=True)
class _Check:
    task: str
    measure: str  # accuracy, likelihood or takeover
    passes: dict[int, bool]  # by step


_FAILURES = {
    "takeover": "is taken over on {task}",
    "accuracy": "falls past the margin on another task",
    "likelihood": "is worse on {task} by more than the margin",
}


class Checks:
    """What a run's checkpoints must pass to be advised, beside a gain on the target."""

    def __init__(self, grids: Sequence[Grid], target: str, margin: float, more: OtherEvidence) -> None:
        group = next((grid.group for grid in grids if grid.task == target), None)
        self.other_grids = [grid for grid in grids if grid.group is None and grid.task not in (target, group)]
        self._more = more
        self._checks = [
            *_takeover_checks(more),
            *_accuracy_checks(self.other_grids, more, margin),
            *_likelihood_checks(more, margin, {target, *(grid.task for grid in grids)}),
        ]

    @property
    def names(self) -> list[tuple[str, str]]:
        """The measure and the task of each."""
        return [(check.measure, check.task) for check in self._checks]

    def tasks_lacking(self, step: int) -> list[str]:
        return [check.task for check in self._checks if step not in check.passes]

    def failure(self, step: int) -> str:
        """A clause on the first check that the step fails, or nothing."""
        failed = (check for check in self._checks if not check.passes[step])
        return next((_FAILURES[check.measure].format(task=check.task) for check in failed), "")

    def ruled_out(self, steps: Sequence[int]) -> dict[str, object]:
        failures = {step: failure for step in steps if (failure := self.failure(step))}
        return {
            "ruled_out": " ".join(map(str, sorted(failures))),
            "ruled_out_for": " or ".join(dict.fromkeys(failures.values())),
        }

    def worst_task(self, step: object) -> dict[str, object]:
        changes = {
            grid.task: mean_interval(grid.scores[:, list(grid.steps).index(step)] - grid.scores[:, 0], 2)
            for grid in self.other_grids
        }
        if worst := min(changes, key=lambda task: float(changes[task][1]), default=None):
            change, low, _ = map(float, changes[worst])
            return {"worst_task": worst, "worst_change": change, "worst_low": low}
        return {}

    def described(self) -> dict[str, str]:
        return _what_was_checked(self._checks, self._more)


def ship_table(grids: Sequence[Grid], target: str, margin: float, more: OtherEvidence | None = None) -> pd.DataFrame:
    """One row. Its `step` is empty where none can be advised."""
    more = more or OtherEvidence()
    aim, checks = _target(grids, more.texts, target), Checks(grids, target, margin, more)
    row: dict[str, object] = {"target": target, "margin": margin, "step": None}
    row |= _choice(aim, target, checks, more.drift)
    if row["step"] is not None:
        row |= checks.worst_task(row["step"])
    return pd.DataFrame([row | {"measure": aim.measure} | checks.described()])


def is_hardly_ever_right(grid: Grid) -> bool:
    """As where a response has many right wordings. Two lucky answers in thirty do not make accuracy a measure."""
    return wilson_interval(float(grid.scores.mean(0).max()), len(grid.problems))[0] <= _HARDLY_ANY


def _target(grids: Sequence[Grid], texts: Sequence[ScoredTexts], name: str) -> _Target:
    has_texts = any(each.task == name for each in texts)
    for grid in (each for each in grids if each.task == name):
        if not (has_texts and is_hardly_ever_right(grid)):
            return _Target("accuracy", grid.steps.tolist(), grid.scores, 2)
    for task in (each for each in texts if each.task == name):
        # The mean of a change is then the share by which bits per byte fell.
        return _Target("bits_per_byte", task.steps.tolist(), -task.nats / task.nats[:, 0].mean(), 0)
    known = [each.task for each in grids] + [each.task for each in texts]
    raise UserError(f"the target {name} is no task with per-problem results.{did_you_mean(name, known)}")


def _takeover_checks(more: OtherEvidence) -> list[_Check]:
    looked_at = more.drift.dropna(subset="signs") if "signs" in more.drift else pd.DataFrame(columns=["task"])
    return [
        _Check(str(task), "takeover", dict(zip(rows["step"], ~rows["takeover"], strict=True)))
        for task, rows in looked_at.groupby("task")
    ]


def _accuracy_checks(others: Sequence[Grid], more: OtherEvidence, margin: float) -> list[_Check]:
    curves = {grid.task: dict(zip(grid.steps, grid.scores.mean(0), strict=True)) for grid in others}
    for task, rows in more.whole_tasks.groupby("task") if len(more.whole_tasks) else ():
        curves[str(task)] = dict(zip(rows["step"], rows["accuracy"], strict=True))
    return [
        _Check(task, "accuracy", {step: each - curve.get(0, 0) >= -margin - 1e-12 for step, each in curve.items()})
        for task, curve in curves.items()
    ]


def _likelihood_checks(more: OtherEvidence, margin: float, graded: set[str]) -> list[_Check]:
    """Where a task's answers are graded, that decides: a model may solve it in other words than the reference's."""
    table = more.likelihood[~more.likelihood["task"].isin(graded)] if len(more.likelihood) else more.likelihood
    checks = []
    for task, rows in table.groupby("task") if len(table) else ():
        fails = (rows["relative_change"] > margin) & (rows["verdict"] != "recalibrated")
        checks.append(_Check(str(task), "likelihood", dict(zip(rows["step"], ~fails, strict=True))))
    return checks


def _choice(aim: _Target, target: str, checks: Checks, drift: pd.DataFrame) -> dict[str, object]:
    if lacking := [target] * (aim.steps[0] != 0) + checks.tasks_lacking(0):
        return {"reason": f"{lacking[0]} is not scored at step 0"}
    scored = [step for step in aim.steps[:0:-1] if not checks.tasks_lacking(step)]
    if len(aim.values) < 2 and aim.measure != "accuracy":
        return {"reason": "one text is too few to tell a gain from luck"}
    if not scored:
        return {"reason": "no checkpoint is scored on every task"}
    ruled_out = checks.ruled_out(scored)
    allowed = [step for step in scored if not checks.failure(step)]
    if not allowed:
        which = (
            "every checkpoint" if len(scored) == len(aim.steps) - 1 else "every checkpoint that is scored on all tasks"
        )
        return {"reason": f"{which} {ruled_out['ruled_out_for']}"} | ruled_out
    if len(drift):  # of equally good ones, the one that has moved least
        allowed.sort(key=drift.groupby("step")["kl"].mean().reindex(allowed).fillna(np.inf).get)
    gains = aim.values[:, list(map(aim.steps.index, allowed))] - aim.values[:, :1]
    if gains.mean(0).max() <= 0:
        return {"reason": "no checkpoint within the margin beats the base model"} | ruled_out
    promised = promised_gain(gains, _highest, aim.padding)
    best = {"step": allowed[_highest(gains)], "reason": "the best within the margin"}
    return best | dict(zip(("gain", "low", "high"), promised, strict=True)) | ruled_out


def _highest(gains: np.ndarray) -> int:
    return int(gains.mean(0).round(12).argmax())


def _what_was_checked(checks: Sequence[_Check], more: OtherEvidence) -> dict[str, str]:
    tasks = {name: [check.task for check in checks if check.measure == name] for name in _FAILURES}
    prompts = int(more.drift.dropna(subset="signs").groupby("task")["prompts"].max().max()) if tasks["takeover"] else 0
    checked = [f"takeover, on {prompts:,} prompts of {_some(tasks['takeover'])}"] if prompts else []
    checked += [f"{name} on {_some(tasks[name])}" for name in ("accuracy", "likelihood") if tasks[name]]
    general = {name: [task for task in own if not task.startswith(HOLDOUT)] for name, own in tasks.items()}
    gaps = {
        "whether it still answers ordinary prompts (add the task drift)": not prompts,
        f"a takeover of only some prompts (that takes {FEWEST_PROMPTS} or more)": 0 < prompts < FEWEST_PROMPTS,
        "other skills and knowledge (add the tasks of retention)": not general["accuracy"],
        "the likelihood of general text (add wikitext, or a .txt file)": not general["likelihood"],
        _ALWAYS_UNCHECKED: True,
    }
    unchecked = "; ".join(gap for gap, applies in gaps.items() if applies)
    return {"checked": "; ".join(checked) or "the target alone", "not_checked": unchecked}


def _some(tasks: Sequence[str]) -> str:
    return ", ".join(tasks) if len(tasks) <= 10 else f"{', '.join(tasks[:8])} and {len(tasks) - 8} more"
