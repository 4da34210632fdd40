"""Accuracy at each checkpoint, with its interval."""

import math
from statistics import NormalDist

import pandas as pd

from tf_train.analysis.grid import Grid

_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(share: float, problems: int) -> tuple[float, float]:
    """The 95% Wilson interval.

    The problem is the unit, however many samples it has. A share of samples varies less than a single right or
    wrong does, so with several samples the interval errs on the wide side.
    """
    pull = _Z**2 / problems
    centre = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return max(0.0, min(share, centre - reach)), min(1.0, max(share, centre + reach))


def accuracy_table(grid: Grid) -> pd.DataFrame:
    rows, problems = [], len(grid.solved)
    for step, outcomes in grid.outcomes.groupby("step"):
        accuracy = float(grid.solved[step].mean())
        low, high = wilson_interval(accuracy, problems)
        rows.append(
            {
                "task": grid.task,
                "step": step,
                "phase": outcomes["phase"].iloc[0],
                "accuracy": accuracy,
                "low": low,
                "high": high,
                "kind": outcomes["kind"].iloc[0],
                "problems": problems,
                "samples": int(outcomes.groupby("problem_id").size().min()),
                "cut_off": outcomes["cut_off"].eq(True).mean(),
                "no_answer": outcomes["answer"].isna().mean(),
                "timed_out": outcomes["failure"].eq("timed_out").mean(),
                "prompt_truncated": outcomes["prompt_truncated"].eq(True).mean(),
            }
        )
    return pd.DataFrame(rows)
