"""What each phase did to each task, and whether one task fell while another held."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pandas as pd
from scipy.special import ndtri

from tf_train.analysis.forgetting import by_cause
from tf_train.analysis.grid import Grid
from tf_train.analysis.uncertainty import (
    LEVEL,
    Z,
    allowing_for_looks,
    holm,
    interval_level,
    mean_interval,
    normal_p,
    sign_flip_p,
    variance_of_mean,
)

COLUMNS = ["task", "phase", "before", "after", "change", "low", "high", "p_value", "verdict"]
TrainedOn = Mapping[str, Collection[str]]  # for each phase whose data is known, the tasks of that kind


@dataclass(frozen=True)
class Span:
    """A phase, by the places in a grid of the checkpoint that it started from and of its last."""

    name: str
    start: int
    end: int
    blend: bool


def spans(grid: Grid) -> list[Span]:
    """A task that lacks the step which a phase started from has no change that is that phase's alone."""
    found, seen, places = [], Counter[str](), {step: place for place, step in enumerate(grid.steps)}
    start = None
    for (name, blend), group in groupby(grid.timeline, lambda s: (grid.timeline[s][0], grid.timeline[s][1] == "blend")):
        steps = list(group)
        own, is_first = [places[step] for step in steps if step in places], not start
        begin = places.get(start, own[0] if is_first and own else None)
        if steps != [0]:
            seen[name] += 1
        if own and begin is not None and own[-1] > begin:
            found.append(Span(name if seen[name] == 1 else f"{name} ({seen[name]})", begin, own[-1], blend))
        start = start if blend else steps[-1]
    return found


def as_lists(trained_on: Mapping[str, object]) -> dict[str, list[str]]:
    """A user may give a phase one task, or several."""
    listed = {phase: own if isinstance(own, list | tuple) else [own] for phase, own in trained_on.items()}
    return {phase: list(map(str, tasks)) for phase, tasks in listed.items()}


def phase_table(
    grids: Sequence[Grid], margin: float, trained_on: TrainedOn, guessed: TrainedOn | None = None
) -> pd.DataFrame:
    """`guessed` serves for phases that `trained_on` has no task for, and is reported as a guess."""
    table = _tested_changes([(grid, span) for grid in grids for span in spans(grid)], margin)
    if table.empty:
        return table
    targets, known = _training_targets(table, trained_on, guessed or {})
    table["trained_on"] = [bool({row.task, row.group} & set(targets.get(row.phase, ()))) for row in table.itertuples()]
    table["training_known"] = table["phase"].isin(known)
    return table[[*COLUMNS, *table.columns.drop(COLUMNS)]]


def whole_run_table(grids: Sequence[Grid], margin: float) -> pd.DataFrame:
    """As `phase_table`, with all of training as one phase."""
    lines = [(grid, grid.line) for grid in grids if len(grid.line) > 1]
    return _tested_changes([(grid, Span("whole run", line[0], line[-1], False)) for grid, line in lines], margin)


def _tested_changes(compared: Sequence[tuple[Grid, Span]], margin: float) -> pd.DataFrame:
    table = pd.DataFrame([_change(grid, span) for grid, span in compared])
    if table.empty:
        return pd.DataFrame(columns=COLUMNS)
    # A group's subjects are a family of their own, so that 57 of them do not blunt the test of every other task.
    families = table.groupby(["phase", "group"], dropna=False)["p_uncorrected"]
    table["p_value"], tested = families.transform(holm), families.transform("size")
    # A few problems that flip wholly may be missing from a small task, however many samples each has.
    within = (table["widest_low"] >= -margin) & (table["widest_high"] <= margin)
    moved = np.where(table["change"] < 0, "degraded", "improved")
    table["verdict"] = np.where(table["p_value"] < LEVEL, moved, np.where(within, "stable", "inconclusive"))
    table["problems_needed"] = pd.array(
        [
            _problems_needed(row.change, row.variance, row.problems, margin, count)
            if row.verdict == "inconclusive" and row.confidence == 1 - LEVEL
            else None
            for row, count in zip(table.itertuples(), tested, strict=True)
        ],
        "Int64",
    )
    return table


def _change(grid: Grid, span: Span) -> dict[str, object]:
    before, after = grid.scores[:, span.start], grid.scores[:, span.end]
    was_right, is_right = grid.solved[:, span.start], grid.solved[:, span.end]
    samples = int(grid.drawn[:, [span.start, span.end]].min())
    level = interval_level(grid.is_partial)
    change, low, high = map(float, mean_interval(after - before, 2 / samples, level))
    _, widest_low, widest_high = map(float, mean_interval(after - before, 2, level))
    later = not span.blend and grid.line[-1] > span.end
    return {
        "task": grid.task,
        "phase": span.name,
        "before": before.mean(),
        "after": after.mean(),
        "change": change,
        "low": low,
        "high": high,
        "p_uncorrected": allowing_for_looks(sign_flip_p(after - before), grid.is_partial),
        "from_step": int(grid.steps[span.start]),
        "to_step": int(grid.steps[span.end]),
        "problems": len(before),
        "lost": (was_right * (1 - is_right)).mean(),
        "gained": ((1 - was_right) * is_right).mean(),
        **{f"lost_{cause}": share for cause, share in by_cause(grid, was_right, span.end).items()},
        "backward_transfer": grid.scores[:, grid.line[-1]].mean() - after.mean() if later else np.nan,
        "variance": float(variance_of_mean(after - before, 0)) * len(before),
        "group": grid.group,
        "widest_low": widest_low,
        "widest_high": widest_high,
        "blend": span.blend,
        "confidence": 1 - level,
    }


def _problems_needed(change: float, variance: float, problems: int, margin: float, tasks: int) -> int:
    """For either verdict, if the change and its spread stayed as they are."""

    def needed(z: float, room: float) -> float:  # solves z² (variance / n + 2 / n²) = room²
        return (
            (variance + math.sqrt(variance**2 + 8 * (room / z) ** 2)) / (2 * (room / z) ** 2) if room > 0 else math.inf
        )

    fewest = min(needed(float(ndtri(1 - LEVEL / 2 / tasks)), abs(change)), needed(Z, margin - abs(change)))
    return max(problems + 1, math.ceil(min(fewest * 1.05, 1e9)))


def _training_targets(table: pd.DataFrame, stated: TrainedOn, guessed: TrainedOn) -> tuple[TrainedOn, list[str]]:
    """The tasks that each phase trained on, and the phases for which that is no guess.

    Where nothing names one of the tasks, the phase's most improved task is taken for it.
    """
    rising = table[(table["verdict"] == "improved") & table["group"].isna()].sort_values("change")
    guesses = {phase: [task] for phase, task in zip(rising["phase"], rising["task"], strict=True)}
    names = {*table["task"], *table["group"]}
    named = {phase: tasks for phase, tasks in stated.items() if names.intersection(tasks)}
    targets = {**guesses, **guessed, **named}
    return targets, [phase for phase in stated if phase in named or phase not in targets]


def selective_table(phases: pd.DataFrame) -> pd.DataFrame:
    """Each degraded task against each other one that the phase did not train on."""
    rows = []
    for phase, tasks in phases[phases["group"].isna()].groupby("phase", sort=False) if len(phases) else ():
        for fallen in tasks[tasks["verdict"] == "degraded"].itertuples():
            for other in tasks[~tasks["trained_on"] & (tasks["task"] != fallen.task)].itertuples():
                difference = fallen.change - other.change
                error = math.sqrt(sum(row.variance / row.problems + 2 / row.problems**2 for row in (fallen, other)))
                row = {"phase": phase, "task": fallen.task, "other": other.task, "other_verdict": other.verdict}
                row["training_known"] = other.training_known
                row |= {"difference": difference, "low": difference - Z * error, "high": difference + Z * error}
                rows.append(row | {"p_value": normal_p(difference / error)})
    if len(table := pd.DataFrame(rows)):
        table["p_value"] = table.groupby("phase")["p_value"].transform(holm)
        table["selective"] = table["other_verdict"].isin(["stable", "improved"]) & (table["p_value"] < LEVEL)
    return table


def agreement_table(runs: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """From each run's phase table. An inconclusive verdict neither agrees nor disagrees.

    Runs can agree that a task fell and differ widely in how far. `sizes_differ` says that two of the changes have
    intervals that do not overlap.
    """
    verdicts = [table.assign(run=name) for name, table in runs.items() if len(table)]
    rows = []
    for (task, phase), own in pd.concat(verdicts).groupby(["task", "phase"], sort=False) if verdicts else ():
        if len(own) > 1:
            decided = set(own["verdict"]) - {"inconclusive"}
            agreement = (
                "disagree" if len(decided) > 1 else "agree" if own["verdict"].isin(decided).all() else "undecided"
            )
            row = {"task": task, "phase": phase, "agreement": agreement}
            row["verdicts"] = "; ".join(f"{each.run}: {each.verdict}" for each in own.itertuples())
            row |= {"lowest_change": own["change"].min(), "highest_change": own["change"].max()}
            rows.append(row | {"sizes_differ": bool(own["low"].max() > own["high"].min())})
    return pd.DataFrame(rows)
