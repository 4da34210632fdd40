"""The analysis for notebooks: each function takes a DataFrame of outcomes and gives one of the report's tables.

Outcomes need `step`, `problem_id` and `correct`, with a row for each sample. `task`, `phase`, `answer` and `reward` are
used where they are present, and `score` beside `grader`. docs/methods.md explains every column of the results.
"""

from collections.abc import Mapping, Sequence

import pandas as pd

from tf_train.analysis.accuracy import accuracy_table
from tf_train.analysis.advice import advise, ship_table
from tf_train.analysis.claims import agreement_table, selective_table
from tf_train.analysis.forgetting import forgetting_table, problem_table, transition_table
from tf_train.analysis.grid import Grid, grids, joined
from tf_train.analysis.phases import as_lists, phase_table, recovery_table, training_targets, turn_table, turns
from tf_train.analysis.run_series import RunSeries
from tf_train.analysis.temporal import keep_table, temporal_tables
from tf_train.config.checks import check_limits
from tf_train.config.schema import Report
from tf_train.errors import UserError
from tf_train.terminal import warn

_Targets = Mapping[str, str | Sequence[str]] | None


def accuracy(outcomes: pd.DataFrame) -> pd.DataFrame:
    """A row for each task and step, with a 95% interval."""
    return joined(map(accuracy_table, _grids(outcomes)))


def forgetting(outcomes: pd.DataFrame, *, checkpoints: int | None = None) -> pd.DataFrame:
    """A row for each task: the published scores, their noise floors, `peak_drop` and the count of `forgotten`."""
    _settings(checkpoints=checkpoints)
    return joined(forgetting_table(grid, checkpoints) for grid in _grids(outcomes))


def problems(outcomes: pd.DataFrame, *, checkpoints: int | None = None) -> pd.DataFrame:
    """A row for each problem: its peak, its final score, and whether it is `forgotten`."""
    _settings(checkpoints=checkpoints)
    return joined(problem_table(grid, checkpoints) for grid in _grids(outcomes))


def transitions(outcomes: pd.DataFrame) -> pd.DataFrame:
    """For neighbouring checkpoints: the shares forgotten, learned, kept and never solved."""
    return joined(map(transition_table, _grids(outcomes)))


def phases(outcomes: pd.DataFrame, *, margin: float = Report.margin, trained_on: _Targets = None) -> pd.DataFrame:
    """Each phase's change on each task, with a verdict. `trained_on` maps a phase to the tasks that it trained on."""
    run = _series(outcomes, margin)
    return phase_table(run, *training_targets(run, as_lists(trained_on or {})))


def selective_degradation(
    outcomes: pd.DataFrame, *, margin: float = Report.margin, trained_on: _Targets = None
) -> pd.DataFrame:
    """Each degraded task against each task that the phase did not train on."""
    return selective_table(phases(outcomes, margin=margin, trained_on=trained_on))


def recovery(outcomes: pd.DataFrame, *, control: pd.DataFrame | None = None) -> pd.DataFrame:
    """The share recovered or kept in later phases. `control` holds the outcomes of the recovery phase alone."""
    return recovery_table(_series(outcomes), None if control is None else _series(control))


def turning_points(outcomes: pd.DataFrame) -> pd.DataFrame:
    """Each task's decline and rebound, found in its curve."""
    return turn_table(list(turns(_series(outcomes))))


def verdict_agreement(runs: Mapping[str, pd.DataFrame], *, margin: float = Report.margin) -> pd.DataFrame:
    """Where the verdicts of several runs agree. `runs` maps a name to its outcomes."""
    return agreement_table({name: phases(outcomes, margin=margin) for name, outcomes in runs.items()})


def temporal_sampling(
    outcomes: pd.DataFrame,
    *,
    max_k: int = Report.max_k,
    max_t: int = Report.max_t,
    checkpoints: int | None = None,
    include_base: bool = False,
    conventions: str = Report.conventions,
    alone: bool = False,
) -> pd.DataFrame:
    """Pass, Maj and Best-of-N for each k and t, with their gains. With `alone`, the same for each single checkpoint."""
    settings = _settings(
        max_k=max_k, max_t=max_t, checkpoints=checkpoints, include_base=include_base, conventions=conventions
    )
    tables = (temporal_tables(grid, settings) for grid in _grids(outcomes))
    return joined(each.alone if alone else each.mixed for each in tables)


def checkpoints_to_keep(outcomes: pd.DataFrame, *, budget: int = Report.budget) -> pd.DataFrame:
    """For each number of checkpoints: those to sample `budget` answers from, and the gain on held-out problems."""
    return joined(keep_table(grid, _settings(budget=budget).budget, Report.max_t) for grid in _grids(outcomes))


def ship_from_outcomes(outcomes: pd.DataFrame, target: str, margin: float) -> pd.DataFrame:
    table = ship_table(advise({".": _series(outcomes, margin)}, target))
    unseen = "takeovers, likelihoods and contamination, which outcomes lack (pass the run's folder)"
    warn(f"checkpoint_to_ship could not see {unseen}.")
    return table.assign(not_checked=f"{unseen}; " + table["not_checked"])


def _series(outcomes: pd.DataFrame, margin: float = Report.margin) -> RunSeries:
    return RunSeries.of_grids(_grids(outcomes), _settings(margin=margin).margin)


def _settings(**values: object) -> Report:
    check_limits(settings := Report(**values), "")  # type: ignore[arg-type]
    return settings


def _grids(outcomes: pd.DataFrame) -> list[Grid]:
    key = [name for name in ("task", "step", "problem_id", "sample") if name in outcomes]
    if "sample" in key and (twice := outcomes.duplicated(key).to_numpy()).any():
        raise UserError(f"row {twice.argmax()} repeats the {', '.join(key)} of an earlier one.")
    if not (found := list(grids(outcomes))):
        raise UserError("there are no graded outcomes to analyse.")
    for grid in found:
        if grid.left_out or grid.steps_left_out:
            steps = f", and so are steps {grid.steps_left_out}" if grid.steps_left_out else ""
            warn(f"{grid.task}: {grid.left_out:,} problems are left out, because some step lacks them{steps}.")
    return found
