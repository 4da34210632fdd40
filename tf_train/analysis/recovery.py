"""After a phase moved a task: how much of a fall came back, how much of a gain stayed, and which problems returned."""

import math
from typing import Any

import numpy as np
import pandas as pd

from tf_train.analysis.change import GAINED, LOST
from tf_train.analysis.grid import Grid
from tf_train.analysis.run_series import PhaseSpan, RunSeries
from tf_train.analysis.series import ACCURACY, Series
from tf_train.analysis.uncertainty import Z, mean_interval, normal_p, ratio_interval, with_bounds

RECOVERED_SHARE = 0.9  # of a fall that has come back, or of a gain that has stayed, for either to count as whole
_PROBLEMS_A_STRATUM = 10


def recovery_table(run: RunSeries, control: RunSeries | None = None) -> pd.DataFrame:
    """A row for each phase that lost or gained on a task with per-problem results, and each later phase."""
    rows = []
    for series in run.of(ACCURACY):
        for number, moved in enumerate(spans := run.spans(series)):
            verdict = run.change(series, moved.start, moved.end).verdict
            if not series.grid or moved.blend or verdict not in (LOST, GAINED):
                continue
            for later in spans[number + 1 :]:
                places = [series.place[step] for step in (moved.start, moved.end, later.end)]
                row = {"task": series.task, "phase": moved.name, "recovery": later.name}
                row |= _shares(series.values[:, places], verdict == LOST) | _beside_control(series, later, control)
                rows.append(row | (_returns(series.grid, *places) if verdict == LOST else {}))
    return pd.DataFrame(rows)


def _shares(scores: np.ndarray, fell: bool) -> dict[str, Any]:
    baseline, before, after = scores.T
    value, low, high = ratio_interval(after - before, baseline - before)
    shares = (value, low, high) if fell else (1 - value, 1 - high, 1 - low)
    return {
        "measure": "recovered_share" if fell else "gain_kept",
        **dict(zip(("value", "low", "high"), shares, strict=True)),
        "baseline": baseline.mean(),
        "before": before.mean(),
        "after": after.mean(),
    }


def _beside_control(series: Series, later: PhaseSpan, control: RunSeries | None) -> dict[str, Any]:
    """The control gave the base model this phase alone. Only problems that both runs have are compared."""
    if not (control and (other := control.series.get((series.task, ACCURACY))) and other.protocol == series.protocol):
        return {}
    same = next((span for span in control.spans(other) if span.name == later.name), None)
    _, ours, theirs = np.intersect1d(series.units, other.units, return_indices=True)
    if not same or not len(ours):
        return {}
    start, end = (other.values[theirs, other.place[step]] for step in (same.start, same.end))
    gap = mean_interval(series.values[ours, series.place[later.end]] - end, 2)
    return {"control_after": end.mean(), "control_change": (end - start).mean(), **with_bounds("against_control", gap)}


def _returns(grid: Grid, baseline: int, fallen: int, later: int) -> dict[str, Any]:
    """Among problems that are wrong before recovery: do those that were right at the baseline return more often?

    Lost problems lie nearer to being right, so each is compared only with others that are about as near.
    """
    wrong = np.flatnonzero(grid.solved[:, fallen] < 0.5)
    was_right, after = grid.solved[wrong, baseline] >= 0.5, grid.solved[wrong, later]
    if was_right.all() or not was_right.any():
        return {"lost_problems": int(was_right.sum()), "return_rate_lost": after.mean() if was_right.any() else np.nan}
    margins = grid.share(grid.rows["margin"])[wrong, fallen]
    if np.isfinite(margins).all():
        matched_on, stratum = "margin", margins.argsort(kind="stable").argsort() // _PROBLEMS_A_STRATUM
    else:
        matched_on = "share right" if grid.drawn[:, fallen].min() > 2 else "nothing"
        stratum = np.unique(grid.solved[wrong, fallen], return_inverse=True)[1]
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
