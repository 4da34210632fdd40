"""`eval.until_decided`: how many problems each look takes, and which tasks need another look."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tf_train.analysis.grid import Grid
from tf_train.analysis.uncertainty import mean_interval

FIRST_LOOK_PROBLEMS, FIRST_LOOK_TEXTS = 250, 25  # a text tells far more than one right or wrong does
_GROWTH = 0.25
# A change that lies right at the margin never comes down on one side of it. Knowing it this closely is enough.
_CLOSE_ENOUGH = 2 / 3


def look_sizes(problems: int, first: int) -> list[int]:
    """The last is the whole task."""
    sizes, size = [], first
    while size * (1 + _GROWTH) < problems:
        sizes.append(size)
        size += max(first, int(size * _GROWTH))
    return [*sizes, problems]


def undecided_accuracy(grids: Sequence[Grid], phases: pd.DataFrame, ship: pd.DataFrame, margin: float) -> set[str]:
    """A task with no verdict at all, as where only one model is scored, is undecided."""
    inconclusive = set(phases.loc[phases["verdict"] == "inconclusive", "task"])
    with_verdicts = set(phases["task"]) - inconclusive
    return {
        grid.task
        for grid in grids
        if not (grid.task in with_verdicts and _losses_are_clear(grid, margin) and _best_is_clear(grid, ship, margin))
    }


def undecided_likelihood(table: pd.DataFrame, margin: float) -> set[str]:
    undecided = set()
    for task, rows in table.groupby("task"):
        later = rows[rows["step"] > 0]
        room = margin * rows["bits_per_byte"].iloc[0]
        has_verdicts = len(later) and later["verdict"].notna().all() and (later["verdict"] != "inconclusive").all()
        if not (has_verdicts and _are_clear(later["low"].to_numpy(), later["high"].to_numpy(), room)):
            undecided.add(str(task))
    return undecided


def _losses_are_clear(grid: Grid, margin: float) -> bool:
    """The advice rules out each checkpoint that fell past the margin, and not only those that end a phase."""
    _, low, high = mean_interval(grid.scores[:, :1] - grid.scores[:, 1:], padding=2)
    return _are_clear(low, high, margin)


def _are_clear(low: np.ndarray, high: np.ndarray, margin: float) -> bool:
    """Whether each interval of a loss lies on one side of the margin, or is narrow."""
    return bool(((high <= margin) | (low > margin) | (high - low <= 2 * _CLOSE_ENOUGH * margin)).all())


def _best_is_clear(grid: Grid, ship: pd.DataFrame, margin: float) -> bool:
    """On the target, no checkpoint that could be advised may be better than the advised one by over the margin."""
    if ship.empty or (advice := ship.iloc[0])["target"] != grid.task or advice["measure"] != "accuracy":
        return True
    if pd.isna(advice["step"]):
        return True
    rivals = ~np.isin(grid.steps, [int(step) for step in advice["ruled_out"].split()])
    advised = grid.scores[:, grid.steps == advice["step"]]
    _, _, lead = mean_interval(grid.scores[:, rivals] - advised, padding=2)
    return bool((lead <= margin).all())
