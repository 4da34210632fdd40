"""Each run's gain on a target and its losses elsewhere, on the problems that all the runs share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from tf_train.analysis.change import compare
from tf_train.analysis.run_series import RunSeries
from tf_train.analysis.series import ACCURACY, FIRST_TOKEN_KL, KL, LIKELIHOOD, TAKEOVER, Series
from tf_train.config.schema import HOLDOUT

GAIN = "gain"
# The measures of loss and their columns, sharpest first. The first that runs have draws the frontier and settles ties.
LOSSES = {"kl": KL, "first_token_kl": FIRST_TOKEN_KL, "bits_per_byte_rise": LIKELIHOOD, "accuracy_fall": ACCURACY}


@dataclass(frozen=True, eq=False)
class GainAndLoss:
    run: RunSeries
    target: Series
    losses: dict[str, list[Series]]  # by their column
    _estimates: dict[tuple[str, int], np.ndarray] = field(default_factory=dict)

    @cached_property
    def steps(self) -> list[int]:
        """Those that are scored on everything. The first is 0."""
        others = (each.steps for own in self.losses.values() for each in own)
        return sorted(filter(self.run.is_scored_on_every_check, set(self.target.steps).intersection(*others)))

    def series(self, column: str) -> list[Series]:
        return [self.target] if column == GAIN else self.losses[column]

    def estimate(self, column: str, step: int) -> np.ndarray:
        """The gain or a loss, as a mean over its tasks, and its low and high bounds."""
        if (column, step) not in self._estimates:
            tasks = np.array([self._gain(each, step) if step else (0, 0, 0) for each in self.series(column)])
            below, above = np.sqrt(((tasks[:, 1:] - tasks[:, :1]) ** 2).sum(0)) / len(tasks)
            gain = tasks.mean(0)[0] + np.array([0, -below, above])
            self._estimates[column, step] = gain if column == GAIN else 0.0 - gain[[0, 2, 1]]
        return self._estimates[column, step]

    def _gain(self, series: Series, step: int) -> tuple[float, float, float]:
        is_whole = series is self.run.series[series.task, series.measure]
        change = self.run.change(series, 0, step) if is_whole else compare([(series, 0, step)], self.run.margin)[0]
        return change.gain, *change.gain_bounds


@dataclass(frozen=True)
class PairedRuns:
    runs: dict[str, GainAndLoss]
    left_out: dict[str, str]  # for each run, a clause that says why
    unpaired_tasks: dict[str, str]  # for each task whose loss is not compared, a run that cannot be paired on it


def pair_runs(runs: Mapping[str, RunSeries], target: Series) -> PairedRuns:
    """With the first run, whose `target` and checks have a step 0."""
    (main, first), *others = runs.items()
    kept, left_out, units = {main: first}, {}, pd.Index(target.units)
    for name, run in others:
        theirs = run.series.get((target.task, target.measure))
        if not (theirs and theirs.is_paired and target.is_paired and run.is_scored_on_every_check(0)):
            left_out[name] = f"it needs {target.task}, problem by problem, and step 0 of every task"
        elif unchecked := [each.task for each in first.checked if each is not target and _is_checked_less(each, run)]:
            left_out[name] = f"it is not scored on {unchecked[0]} as this run is, so a loss there would go unseen"
        elif theirs.protocol != target.protocol:
            left_out[name] = f"it is scored on {target.task} under another protocol or grader"
        elif (shared := _shared(units, target, theirs)) is None:
            left_out[name] = f"it has under half of this run's problems of {target.task}"
        else:
            kept[name], units = run, shared
    units_of, unpaired = {}, {}
    for ours in _measures_of_loss(first, target):
        shared = pd.Index(ours.units)
        for name, run in kept.items():
            if (shared := _shared(shared, ours, run.series.get((ours.task, ours.measure)))) is None:
                unpaired[ours.task] = name
                break
        else:
            units_of[ours] = shared

    def restricted(run: RunSeries) -> GainAndLoss:
        def own(series: Series, units: pd.Index) -> Series:
            found = run.series[series.task, series.measure]
            return found if units.equals(pd.Index(found.units)) else found.only(units)

        losses = {
            column: [own(each, shared) for each, shared in units_of.items() if each.measure == measure]
            for column, measure in LOSSES.items()
        }
        return GainAndLoss(run, own(target, units), {column: each for column, each in losses.items() if each})

    return PairedRuns({name: restricted(run) for name, run in kept.items()}, left_out, unpaired)


def _is_checked_less(ours: Series, run: RunSeries) -> bool:
    """Not at all, or on under half as many problems. It may be by likelihood where ours is by accuracy."""
    same = (e for e in run.checked if (e.task, e.measure == TAKEOVER) == (ours.task, ours.measure == TAKEOVER))
    return all(2 * each.count < ours.count for each in same)


def _measures_of_loss(run: RunSeries, target: Series) -> list[Series]:
    """Held-out training rows are meant to change. Abilities are many, and would drown the user's tasks in a mean."""
    return [
        each
        for each in (*run.of(KL, FIRST_TOKEN_KL), *run.checked)
        if each.measure != TAKEOVER and each.is_paired and 0 in each.place
        if each.task not in (target.task, target.group) and not (each.task.startswith(HOLDOUT) or each.is_ability)
    ]


def _shared(so_far: pd.Index, ours: Series, theirs: Series | None) -> pd.Index | None:
    """A run that has few of the problems must not take the rest from all the others."""
    if theirs is None or theirs.protocol != ours.protocol or 0 not in theirs.place:
        return None
    shared = so_far[so_far.isin(theirs.units)]
    return shared if 2 * len(shared) >= len(ours.units) else None
