"""Multiple choice: the right choice's lead over the best wrong one. It moves before an answer flips."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tf_train.analysis.grid import Grid, joined
from tf_train.analysis.uncertainty import holm, ratio_of_sums


def margin_table(grids: Sequence[Grid]) -> pd.DataFrame:
    table = joined(map(_margins, grids))
    if len(table):
        table["p_value"] = table.groupby(["step", "group"], dropna=False)["p_value"].transform(holm)
    return table.drop(columns="group", errors="ignore")


def _margins(grid: Grid) -> pd.DataFrame:
    margins = grid.share(grid.rows["margin"])
    margins = margins[np.isfinite(margins).all(1)]  # a problem with several right choices has none
    if len(margins) < 2 or not grid.has_base:
        return pd.DataFrame()
    changes = [ratio_of_sums(column - margins[:, 0], np.ones(len(margins))) for column in margins.T]
    table = pd.DataFrame(changes, columns=["change", "low", "high", "p_value"])
    about = pd.DataFrame({"task": grid.task, "step": grid.steps, "margin": margins.mean(0), "group": grid.group})
    return about.join(table)
