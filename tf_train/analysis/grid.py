"""One task's outcomes as a grid of problems by steps, which every score is computed from."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import pandas as pd

from tf_train.errors import UserError


@dataclass(frozen=True)
class Grid:
    task: str
    solved: pd.DataFrame  # the share of samples that are right: a row for each problem, a column for each step
    outcomes: pd.DataFrame  # those that the grid is made of
    left_out: int  # problems that some step lacks. A missing outcome is never counted as wrong


def grids(outcomes: pd.DataFrame, in_progress: Collection[int] = ()) -> Iterator[Grid]:
    """A step `in_progress` is left out while it has under half of the outcomes of another, or it would hide theirs."""
    for task, rows in outcomes[outcomes["correct"].notna()].groupby("task", sort=True):
        if rows["protocol"].nunique() > 1:
            raise UserError(f"the outcomes of {task} come from several protocols. Run `tf-train eval` on it again.")
        counts = rows["step"].value_counts()
        rows = rows[~rows["step"].isin([s for s in in_progress if 2 * counts.get(s, 0) < counts.max()])]
        shares = rows["correct"].astype(float).groupby([rows["problem_id"], rows["step"]]).mean().unstack()
        shared = shares.dropna()
        if shared.empty:
            raise UserError(f"no problem of {task} is scored at every step. Run `tf-train eval` to finish it.")
        yield Grid(str(task), shared, rows[rows["problem_id"].isin(shared.index)], len(shares) - len(shared))
