"""Which checkpoints to keep, for Temporal Sampling.

The choice is made on all problems. What it promises is measured by choosing on some problems and scoring on the others.
"""

import numpy as np
import pandas as pd

from tf_train.analysis.exact import pass_curve
from tf_train.analysis.grid import Grid
from tf_train.analysis.pool import evenly_spaced, round_robin
from tf_train.analysis.uncertainty import folds, mean_interval

_MOST_CANDIDATES = 32
_MOST_PROBLEMS_TO_CHOOSE_ON = 2000


def keep_table(grid: Grid, budget: int, most_kept: int) -> pd.DataFrame:
    """For each number of checkpoints: those that give the highest Pass@k together, for k up to the `budget`."""
    places = evenly_spaced([place for place in grid.line if grid.steps[place] > 0], _MOST_CANDIDATES)[::-1]
    if len(places) < 2 or len(grid.problems) < 2:
        return pd.DataFrame()
    fewest, most_kept = min(budget, int(grid.drawn[:, places].min())), min(most_kept, len(places), budget)
    # The chance that a number of draws from one checkpoint all fail, by checkpoint, number and problem.
    curves = [pass_curve(grid.right[:, [place]], grid.drawn[:, [place]], fewest).T for place in places]
    misses = 1 - np.pad(np.stack(curves, dtype=np.float32), [(0, 0), (1, 0), (0, 0)])

    def solved(chosen: list[int], problems: np.ndarray) -> np.ndarray:
        split = round_robin(min(budget, fewest * len(chosen)), len(chosen))
        return 1 - np.prod([misses[each, k, problems] for each, k in zip(sorted(chosen), split, strict=True)], 0)

    def choose(problems: np.ndarray) -> list[int]:
        chosen, problems = list[int](), problems[:: -(-len(problems) // _MOST_PROBLEMS_TO_CHOOSE_ON)]
        for _ in range(most_kept):
            left = [each for each in range(len(places)) if each not in chosen]
            chosen.append(max(left, key=lambda each: round(float(solved([*chosen, each], problems).mean()), 6)))
        return chosen

    held_out, everything = np.zeros((most_kept, len(grid.problems))), np.arange(len(grid.problems))
    for choosing, scoring in folds(len(grid.problems), shuffles=1):
        chosen = choose(choosing)
        held_out[:, scoring] = [solved(chosen[:count], scoring) for count in range(1, most_kept + 1)]
    chosen, last, rows = choose(everything), solved([0], everything), []
    for count, values in enumerate(held_out, 1):
        row = {"task": grid.task, "keep": count, "k": min(budget, fewest * count)}
        row |= {"steps": " ".join(str(grid.steps[places[each]]) for each in sorted(chosen[:count]))}
        row |= {"pass": values.mean(), "last_k": fewest, "last_pass": float(last.mean())}
        rows.append(row | dict(zip(("gain", "low", "high"), map(float, mean_interval(values - last, 1)), strict=True)))
    return pd.DataFrame(rows)
