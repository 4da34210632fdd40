"""The decline and the rebound in a curve that has no phase labels."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tf_train.analysis.grid import Grid
from tf_train.analysis.uncertainty import LEVEL, holm, mean_interval, sign_flip_p


def turn_table(grids: Sequence[Grid]) -> pd.DataFrame:
    """Each task's largest fall, and the largest rise after it. Both are corrected for every pair of steps."""
    table = pd.DataFrame([_turns(grid) for grid in grids if len(grid.line) > 2])
    for name in ("decline", "rebound") if len(table) else ():
        table[f"{name}_p_value"] = table.groupby("group", dropna=False)[f"{name}_p_value"].transform(holm)
    if len(table):
        table["declined"] = table["decline_p_value"] < LEVEL
        table["rebounded"] = table["declined"] & (table["rebound_p_value"] < LEVEL)
    return table.drop(columns="group", errors="ignore")


def _turns(grid: Grid) -> dict[str, object]:
    solved, steps = grid.scores[:, grid.line], grid.steps[grid.line]
    curve, pairs = solved.mean(0).round(12), len(steps) * (len(steps) - 1) // 2
    trough = int((np.maximum.accumulate(curve) - curve).argmax())
    peak, rebound = int(curve[: trough + 1].argmax()), trough + int(curve[trough:].argmax())
    row: dict[str, object] = {"task": grid.task, "group": grid.group}
    row |= {"peak_step": steps[peak], "trough_step": steps[trough], "rebound_step": steps[rebound if trough else 0]}
    for name, start, end in (("decline", peak, trough), ("rebound", trough, rebound if trough else 0)):
        change = solved[:, end] - solved[:, start]
        bounds = map(float, mean_interval(change, 2, LEVEL / pairs))
        row |= dict(zip((name, f"{name}_low", f"{name}_high"), bounds, strict=True))
        row[f"{name}_p_value"] = min(1.0, sign_flip_p(change) * pairs)
    return row
