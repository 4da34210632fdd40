"""Which checkpoints count, and how a budget is split among them. Online sampling follows the same two rules."""

import math
from collections.abc import Sequence

from tf_train.analysis.grid import Grid

# `ever_correct` grows with the number of checkpoints, so a long trajectory is thinned to the study's eight.
_MOST_CHECKPOINTS, _THINNED_TO = 16, 8


def evenly_spaced(steps: Sequence[int], count: int) -> list[int]:
    """At most `count` of them, ending with the last."""
    return sorted({steps[math.ceil(len(steps) * n / count) - 1] for n in range(1, count + 1)}) if steps else []


def thinned(trained: Sequence[int], count: int | None = None) -> list[int]:
    if count is None and len(trained) <= _MOST_CHECKPOINTS:
        return list(trained)
    return evenly_spaced(trained, min(count or _THINNED_TO, len(trained)))


def counted(grid: Grid, count: int | None) -> list[int]:
    """The places in the grid of the T checkpoints, oldest first. Neither the base model nor a blend is one."""
    return thinned(grid.trained, count)


def round_robin(k: int, t: int) -> list[int]:
    """The samples that each of t checkpoints gives, newest first. Online sampling splits its budget so too."""
    return [k // t + (turn < k % t) for turn in range(t)]
