"""The forgetting scores of Li et al. 2025 (arXiv:2505.20196), as expected values for one draw a checkpoint."""

import math
from collections.abc import Sequence

import pandas as pd

from tf_train.analysis.grid import Grid

# `ever_correct` grows with the number of checkpoints, so a long trajectory is thinned to the study's eight.
_MOST_CHECKPOINTS, _THINNED_TO = 16, 8


def evenly_spaced(steps: Sequence[int], count: int) -> list[int]:
    """At most `count` of them, ending with the last."""
    return sorted({steps[math.ceil(len(steps) * n / count) - 1] for n in range(1, count + 1)})


def forgetting_table(grid: Grid) -> pd.DataFrame:
    """One row. Neither the base model nor a blend counts as a checkpoint. A score that lacks its step is empty."""
    blends = set(grid.outcomes.loc[grid.outcomes["kind"] == "blend", "step"])
    steps = [int(step) for step in grid.solved.columns if step > 0 and step not in blends]
    if len(steps) > _MOST_CHECKPOINTS:
        steps = evenly_spaced(steps, _THINNED_TO)
    absent = pd.Series(math.nan, grid.solved.index)
    base = grid.solved.get(0, absent)
    last = grid.solved[steps[-1]] if steps else absent
    wrong_earlier = (1 - grid.solved[steps[:-1]]).prod(axis=1)
    forgotten = ((1 - wrong_earlier) * (1 - last)).mean()
    row = {
        "task": grid.task,
        "final": last.mean(),
        "ever_correct": last.mean() + forgotten,
        "temporal_forgetting": forgotten,
        "lost": (base * (1 - last)).mean(),
        "gained": ((1 - base) * last).mean(),
        "base": base.mean(),
        "problems": len(grid.solved),
        "checkpoints": len(steps),
        "steps": " ".join(map(str, steps)),
    }
    return pd.DataFrame([row])
