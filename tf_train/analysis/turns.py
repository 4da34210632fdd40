"""The decline and the rebound in a curve that has no phase labels."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tf_train.analysis.grid import Grid
from tf_train.analysis.uncertainty import LEVEL, holm, mean_interval, sign_flip_p


def turn_table(grids: Sequence[Grid]) -> pd.DataFrame:
    """Each task's largest fall, and the largest rise after it. Both are corrected for every pair of steps."""
    return with_corrections(pd.DataFrame([_turns(grid) for grid in grids if len(grid.line) > 2]))


def with_corrections(table: pd.DataFrame) -> pd.DataFrame:
    """Corrects the p-values over the tasks, with a group's members as a family of their own, and decides."""
    if table.empty:
        return table
    for name in ("decline_p_value", "rebound_p_value"):
        table[name] = table.groupby("group", dropna=False)[name].transform(holm)
    table["declined"] = table["decline_p_value"] < LEVEL
    table["rebounded"] = table["declined"] & (table["rebound_p_value"] < LEVEL)
    return table.drop(columns="group")


def turning_places(curve: np.ndarray) -> tuple[int, int, int]:
    """The two ends of the largest fall, and the highest place after it. All are 0 where the curve never falls."""
    curve = curve.round(12)
    trough = int((np.maximum.accumulate(curve) - curve).argmax())
    return int(curve[: trough + 1].argmax()), trough, trough + int(curve[trough:].argmax()) if trough else 0


def _turns(grid: Grid) -> dict[str, object]:
    solved, steps = grid.scores[:, grid.line], grid.steps[grid.line]
    (peak, trough, rebound), pairs = turning_places(solved.mean(0)), len(steps) * (len(steps) - 1) // 2
    row: dict[str, object] = {"task": grid.task, "group": grid.group}
    row |= {"peak_step": steps[peak], "trough_step": steps[trough], "rebound_step": steps[rebound]}
    for name, start, end in (("decline", peak, trough), ("rebound", trough, rebound)):
        change = solved[:, end] - solved[:, start]
        bounds = map(float, mean_interval(change, 2, LEVEL / pairs))
        row |= dict(zip((name, f"{name}_low", f"{name}_high"), bounds, strict=True))
        row[f"{name}_p_value"] = min(1.0, sign_flip_p(change) * pairs)
    return row
