"""A run as its changes from the base model, problem by problem, so that runs can be paired."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

import numpy as np
import pandas as pd

from tf_train.analysis.grid import Grid
from tf_train.analysis.likelihood import ScoredTexts
from tf_train.analysis.ship import Checks
from tf_train.analysis.uncertainty import mean_interval, ratio_of_sums

# The measures of loss, sharpest first. The first that the runs have draws the frontier and settles ties.
KL, FIRST_TOKEN_KL, TEXT, ACCURACY = LOSSES = ("kl", "first_token_kl", "bits_per_byte_rise", "accuracy_fall")


@dataclass(frozen=True, eq=False)
class Changes:
    """One measure of one task. At a step, it is the sum of the `values` over the sum of the `sizes`."""

    protocol: str
    problems: pd.Index  # equal only for the same problem, in any run
    steps: list[int]  # the first is 0
    values: np.ndarray  # problems by steps
    sizes: np.ndarray
    padding: float = 0  # as in `variance_of_mean`. Accuracy alone has any

    @classmethod
    def in_accuracy(cls, grid: Grid, protocol: str, problems: pd.Index) -> "Changes":
        rises = grid.scores - grid.scores[:, :1]
        return cls(protocol, problems, grid.steps.tolist(), rises, np.ones(len(rises)), padding=2)

    @classmethod
    def in_nats(cls, texts: ScoredTexts, nats: np.ndarray, sizes: np.ndarray) -> "Changes":
        problems = pd.Index([" ".join(pair) for pair in zip_longest(texts.ids, texts.contents, fillvalue="")])
        return cls(texts.protocol, problems, texts.steps.tolist(), nats - nats[:, :1], sizes)

    def negated(self) -> "Changes":
        return replace(self, values=0.0 - self.values)

    def only(self, problems: pd.Index, steps: Sequence[int]) -> "Changes":
        rows, columns = self.problems.get_indexer(problems), [self.steps.index(step) for step in steps]
        values = self.values[np.ix_(rows, columns)]
        return replace(self, problems=problems, steps=list(steps), values=values, sizes=self.sizes[rows])

    @cached_property
    def means(self) -> np.ndarray:
        return self.values.sum(0) / self.sizes.sum()

    @cached_property
    def bounds(self) -> np.ndarray:
        """Low and high, by step."""
        if self.padding:
            return np.array(mean_interval(self.values, self.padding)[1:])
        return np.array([ratio_of_sums(column, self.sizes)[1:3] for column in self.values.T]).T

    @property
    def effective_problems(self) -> float:
        return float(self.sizes.sum() ** 2 / (self.sizes**2).sum())


@dataclass(frozen=True, eq=False)
class RunChanges:
    gain: Changes
    losses: dict[tuple[str, str], Changes]  # by measure and task. Higher is worse
    checks: Checks

    @property
    def steps(self) -> list[int]:
        return self.gain.steps

    @property
    def measures(self) -> list[str]:
        return [name for name in LOSSES if self.tasks(name)]

    def tasks(self, measure: str) -> dict[str, Changes]:
        return {task: changes for (name, task), changes in self.losses.items() if name == measure}

    def loss(self, measure: str) -> np.ndarray:
        """The mean over the measure's tasks, and its low and high bounds, by step."""
        tasks = list(self.tasks(measure).values())
        mean = np.mean([each.means for each in tasks], 0)
        below, above = np.sqrt(sum((each.bounds - each.means) ** 2 for each in tasks)) / len(tasks)
        return np.array([mean, mean - below, mean + above])


@dataclass(frozen=True)
class PairedRuns:
    """All have the same problems, in the same order, for the gain and for each loss."""

    runs: dict[str, RunChanges]
    left_out: dict[str, str]  # for each run, a clause that says why
    unpaired_tasks: dict[str, str]  # for each task whose loss is not compared, a run that cannot be paired on it


def paired(runs: dict[str, RunChanges], target: str) -> PairedRuns:
    """With the first run. Each keeps the steps at which it is scored on everything."""
    first, kept, left_out = next(iter(runs.values())), {}, {}
    problems = first.gain.problems
    for name, run in runs.items():
        if unchecked := [task for measure, task in first.checks.names if (measure, task) not in run.checks.names]:
            left_out[name] = f"it is not scored on {unchecked[0]} as this run is, so a loss there would go unseen"
        elif run.gain.protocol != first.gain.protocol:
            left_out[name] = f"it is scored on {target} under another protocol or grader"
        elif (shared := _shared(problems, first.gain, run.gain)) is None:
            left_out[name] = f"it has under half of this run's problems of {target}"
        else:
            kept[name], problems = run, shared
    loss_problems, unpaired = {}, {}
    for key, ours in first.losses.items():
        shared = ours.problems
        for name, run in kept.items():
            if (shared := _shared(shared, ours, run.losses.get(key))) is None:
                unpaired[key[1]] = name
                break
        else:
            loss_problems[key] = shared
    aligned = {name: _restricted(run, problems, loss_problems) for name, run in kept.items()}
    return PairedRuns(aligned, left_out, unpaired)


def _shared(so_far: pd.Index, ours: Changes, theirs: Changes | None) -> pd.Index | None:
    """A run that has few of the problems must not take the rest from all the others."""
    if theirs is None or theirs.protocol != ours.protocol:
        return None
    shared = so_far[so_far.isin(theirs.problems)]
    return shared if len(shared) >= math.ceil(len(ours.problems) / 2) else None


def _restricted(run: RunChanges, problems: pd.Index, loss_problems: dict[tuple[str, str], pd.Index]) -> RunChanges:
    everywhere = set(run.steps).intersection(*(run.losses[key].steps for key in loss_problems))
    steps = [step for step in sorted(everywhere) if not run.checks.tasks_lacking(step)]
    losses = {key: run.losses[key].only(own, steps) for key, own in loss_problems.items()}
    return RunChanges(run.gain.only(problems, steps), losses, run.checks)
