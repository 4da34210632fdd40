"""How the figures and the page both arrange problems and steps."""

import numpy as np

from tf_train.analysis.grid import Grid


def map_order(grid: Grid) -> np.ndarray:
    """Problems that end below their best come first, then those that dipped, then those that rose, then the rest."""
    solved = grid.solved[:, grid.line]
    when = (solved * np.arange(solved.shape[1])).sum(1) / np.maximum(solved.sum(1), 1e-9)
    group = np.select(
        [solved.max(1) - solved[:, -1] >= 0.5, fall(grid) >= 0.5, np.ptp(solved, axis=1) >= 0.5], [0, 1, 2], 3
    )
    return np.lexsort([np.where(group == 3, -solved.mean(1), np.where(group == 2, when, -when)), group])


def fall(grid: Grid) -> np.ndarray:
    """Each problem's largest drop from one step to a later one."""
    solved = grid.solved[:, grid.line]
    return (np.maximum.accumulate(solved, 1) - solved).max(1)


def needs_log_axis(steps: np.ndarray) -> bool:
    """As for steps 1, 2, 4, 8 and so on to 143,000, where a linear axis would draw many in one stroke."""
    steps = steps[steps > 0]
    return bool(len(steps) and (steps <= steps.max() / 50).sum() >= max(4, len(steps) / 4))
