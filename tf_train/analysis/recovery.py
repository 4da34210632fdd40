"""After a phase moved a task: how much of a fall came back, how much of a gain stayed, and which problems returned."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tf_train.analysis.grid import Grid
from tf_train.analysis.phases import Span, spans
from tf_train.analysis.uncertainty import Z, mean_interval, normal_p, ratio_interval

_PROBLEMS_A_STRATUM = 10


def recovery_table(grids: Sequence[Grid], phases: pd.DataFrame, controls: Sequence[Grid] = ()) -> pd.DataFrame:
    """A row for each verdict of `degraded` or `improved`, and each later phase."""
    verdicts, rows = {(row.task, row.phase): row.verdict for row in phases.itertuples()}, []
    for grid in grids:
        control, own = next((each for each in controls if each.task == grid.task), None), spans(grid)
        for number, moved in enumerate(own):
            verdict = verdicts[grid.task, moved.name]
            for later in own[number + 1 :] if verdict in ("degraded", "improved") and not moved.blend else ():
                row = _shares(grid, moved, later, verdict == "degraded") | _beside_control(grid, later, control)
                rows.append(row | (_returns(grid, moved, later) if verdict == "degraded" else {}))
    return pd.DataFrame(rows)


def _shares(grid: Grid, moved: Span, later: Span, fell: bool) -> dict[str, object]:
    baseline, before, after = grid.scores[:, [moved.start, moved.end, later.end]].T
    value, low, high = ratio_interval(after - before, baseline - before)
    return {
        "task": grid.task,
        "phase": moved.name,
        "recovery": later.name,
        "measure": "recovered_share" if fell else "gain_kept",
        **dict(
            zip(("value", "low", "high"), (value, low, high) if fell else (1 - value, 1 - high, 1 - low), strict=True)
        ),
        "baseline": baseline.mean(),
        "before": before.mean(),
        "after": after.mean(),
    }


def _beside_control(grid: Grid, later: Span, control: Grid | None) -> dict[str, object]:
    """The control gave the base model this phase alone. Only problems that both runs have are compared."""
    same = next((span for span in spans(control) if span.name == later.name), None) if control else None
    if not control or not same or control.protocol != grid.protocol:
        return {}
    _, ours, theirs = np.intersect1d(grid.problems, control.problems, return_indices=True)
    if not len(ours):
        return {}
    start, end = control.scores[theirs, same.start], control.scores[theirs, same.end]
    gap = map(float, mean_interval(grid.scores[ours, later.end] - end, 2))
    names = ("against_control", "against_control_low", "against_control_high")
    return {"control_after": end.mean(), "control_change": (end - start).mean(), **dict(zip(names, gap, strict=True))}


def _returns(grid: Grid, moved: Span, later: Span) -> dict[str, object]:
    """Among problems that are wrong before recovery: do those that were right at the baseline return more often?

    Lost problems lie nearer to being right, so each is compared only with others that are about as near.
    """
    wrong = np.flatnonzero(grid.solved[:, moved.end] < 0.5)
    was_right, after = grid.solved[wrong, moved.start] >= 0.5, grid.solved[wrong, later.end]
    if was_right.all() or not was_right.any():
        return {"lost_problems": int(was_right.sum()), "return_rate_lost": after.mean() if was_right.any() else np.nan}
    margins = grid.share(grid.rows["margin"])[wrong, moved.end]
    if np.isfinite(margins).all():
        matched_on, stratum = "margin", margins.argsort(kind="stable").argsort() // _PROBLEMS_A_STRATUM
    else:
        matched_on = "share right" if grid.drawn[:, moved.end].min() > 2 else "nothing"
        stratum = np.unique(grid.solved[wrong, moved.end], return_inverse=True)[1]
    # The Cochran-Mantel-Haenszel statistic, with one problem's worth of padding in its interval.
    sizes, lost = np.bincount(stratum), np.bincount(stratum, was_right)
    deviations, weights = after - (np.bincount(stratum, after) / sizes)[stratum], lost * (sizes - lost) / sizes
    excess = deviations[was_right].sum()
    variance = (weights / np.maximum(sizes - 1, 1) * np.bincount(stratum, deviations**2)).sum()
    weight = weights.sum() or math.nan
    difference, reach = excess / weight, Z * math.sqrt(variance + 1) / weight
    return {
        "lost_problems": int(was_right.sum()),
        "return_rate_lost": after[was_right].mean(),
        "return_rate_others": after[~was_right].mean(),
        "return_difference": difference,
        "return_low": np.maximum(difference - reach, -1.0),
        "return_high": np.minimum(difference + reach, 1.0),
        "return_p_value": normal_p(excess / math.sqrt(variance + 1)),
        "matched_on": matched_on,
    }
