"""Which checkpoints to keep, and which one to ship.

The choice is made on all problems. What it promises is measured by choosing on some problems and scoring on the others.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tf_train.analysis.exact import pass_curve
from tf_train.analysis.grid import Grid
from tf_train.analysis.pool import evenly_spaced, round_robin
from tf_train.analysis.uncertainty import folds, held_out_best, mean_interval
from tf_train.errors import UserError, did_you_mean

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


def ship_table(grids: Sequence[Grid], target: str, margin: float, whole: pd.DataFrame | None = None) -> pd.DataFrame:
    """One row: the best checkpoint on `target` among those within `margin` of the base on every other task.

    `whole` has the accuracy of tasks with no per-problem results.
    """
    by_name = {grid.task: grid for grid in grids}
    if not (aim := by_name.get(target)):
        raise UserError(f"the target {target} is no task with per-problem results.{did_you_mean(target, by_name)}")
    others = [grid for grid in grids if grid is not aim and grid.group is None and grid.task != aim.group]
    curves = {grid.task: dict(zip(grid.steps, grid.solved.mean(0), strict=True)) for grid in others}
    for task, rows in () if whole is None else whole.groupby("task"):
        curves[str(task)] = dict(zip(rows["step"], rows["accuracy"], strict=True))
    row: dict[str, object] = {"target": target, "margin": margin, "step": None}
    if lacking := [target] * (not aim.has_base) + [task for task, curve in curves.items() if 0 not in curve]:
        return pd.DataFrame([row | {"reason": f"{lacking[0]} is not scored at step 0"}])
    scored = [
        place for place in range(len(aim.steps) - 1, 0, -1) if all(aim.steps[place] in c for c in curves.values())
    ]
    allowed = [n for n in scored if all(c[aim.steps[n]] - c[0] >= -margin - 1e-12 for c in curves.values())]
    if not allowed:
        which = "every checkpoint" + " that is scored on all tasks" * (len(scored) < len(aim.steps) - 1)
        reason = f"{which} falls past the margin on another task" if scored else "no checkpoint is scored on every task"
        return pd.DataFrame([row | {"reason": reason}])
    gains = aim.solved[:, allowed] - aim.solved[:, :1]
    if gains.mean(0).max() <= 0:
        return pd.DataFrame([row | {"reason": "no checkpoint within the margin beats the base model"}])
    step = int(aim.steps[allowed[gains.mean(0).round(12).argmax()]])
    row |= {"step": step, "reason": "the best within the margin"}
    row |= dict(zip(("gain", "low", "high"), map(float, mean_interval(held_out_best(gains), 2)), strict=True))
    guards = {g.task: mean_interval(g.solved[:, list(g.steps).index(step)] - g.solved[:, 0], 2) for g in others}
    if worst := min(guards, key=lambda task: float(guards[task][1]), default=None):
        row |= {"worst_task": worst, "worst_change": float(guards[worst][0]), "worst_low": float(guards[worst][1])}
    return pd.DataFrame([row])
