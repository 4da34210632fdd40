"""Tasks of which only the whole score is known at each step: pooling their subjects, and testing their changes.

With no outcome of any single problem, two steps cannot be paired. They are compared as independent samples, which
overstates the noise between checkpoints that solve many of the same problems. So these tests err towards silence.
"""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.special import ndtri

from tf_train.analysis.turns import turning_places, with_corrections
from tf_train.analysis.uncertainty import LEVEL, holm, normal_p

MMLU, MMLU_SUBJECTS = "mmlu", 57
_MMLU_SUBJECT_PREFIX = "hendrycksTest-"


def unnamed_groups(tasks: Collection[str]) -> dict[str, list[str]]:
    """Before version 0.4, lm-eval scored MMLU's subjects and named no group for them."""
    subjects = sorted(task for task in tasks if task.startswith(_MMLU_SUBJECT_PREFIX))
    return {MMLU: subjects} if len(subjects) > 1 and MMLU not in tasks else {}


def problem_counts(scores: pd.DataFrame) -> dict[str, float]:
    """Where a tool gives no count, its standard error implies one: sqrt(p (1 - p) / (n - 1)). NaN with neither."""
    if scores.empty:
        return {}
    share, error, given = (scores[name].astype(float) for name in ("accuracy", "stderr", "problems"))
    implied = (share * (1 - share) / error.where(error > 0) ** 2 + 1).round()
    return given.where(given > 0, implied).groupby(scores["task"]).median().to_dict()


def with_pooled_scores(scores: pd.DataFrame, groups: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """Adds a score for each group that has none, over all its members' problems, at the steps that they all have."""
    counts, pooled = problem_counts(scores), []
    for name, members in groups.items():
        sizes = np.array([counts.get(member, np.nan) for member in members])
        if name in counts or not np.isfinite(sizes).all():
            continue
        own = scores[scores["task"].isin(members)]
        if own["metric"].nunique() > 1:
            continue
        shares = own.pivot(index="step", columns="task", values="accuracy")[list(members)].dropna()
        row = {"task": name, "step": shares.index, "accuracy": shares.to_numpy() @ sizes / sizes.sum()}
        row |= {"stderr": np.nan, "problems": sizes.sum(), "metric": own["metric"].iloc[0]}
        pooled.append(pd.DataFrame(row | {"protocol": own["protocol"].iloc[0]}))
    return pd.concat([scores, *pooled], ignore_index=True) if pooled else scores


def whole_change_table(curves: pd.DataFrame, margin: float) -> pd.DataFrame:
    """From each task's first step to its last. `curves` has task, group, step, accuracy and problems."""
    rows = []
    for task, curve in _testable(curves, fewest_steps=2):
        before, after = curve["accuracy"].iloc[[0, -1]]
        row = {"task": task, "group": curve["group"].iloc[0], "problems": curve["problems"].iloc[0]}
        row |= {"from_step": curve["step"].iloc[0], "to_step": curve["step"].iloc[-1], "before": before, "after": after}
        values = _difference(before, after, curve["problems"].iloc[0], comparisons=1)
        rows.append(row | dict(zip(("change", "low", "high", "p_value"), values, strict=True)))
    if (table := pd.DataFrame(rows)).empty:
        return table
    table["p_value"] = table.groupby("group", dropna=False)["p_value"].transform(holm)
    moved = np.where(table["change"] < 0, "degraded", "improved")
    unmoved = np.where((table["low"] >= -margin) & (table["high"] <= margin), "stable", "inconclusive")
    return table.assign(verdict=np.where(table["p_value"] < LEVEL, moved, unmoved), confidence=1 - LEVEL)


def whole_turn_table(curves: pd.DataFrame) -> pd.DataFrame:
    """The rows of `turn_table`, for these tasks."""
    rows = []
    for task, curve in _testable(curves, fewest_steps=3):
        shares, steps = curve["accuracy"].to_numpy(), curve["step"].to_numpy()
        peak, trough, rebound = turning_places(shares)
        row = {"task": task, "group": curve["group"].iloc[0]}
        row |= {"peak_step": steps[peak], "trough_step": steps[trough], "rebound_step": steps[rebound]}
        for name, start, end in (("decline", peak, trough), ("rebound", trough, rebound)):
            values = _difference(shares[start], shares[end], curve["problems"].iloc[0], math.comb(len(steps), 2))
            row |= dict(zip((name, f"{name}_low", f"{name}_high", f"{name}_p_value"), values, strict=True))
        rows.append(row)
    return with_corrections(pd.DataFrame(rows))


def _testable(curves: pd.DataFrame, fewest_steps: int) -> list[tuple[str, pd.DataFrame]]:
    by_task = curves.dropna(subset="problems").groupby("task")
    return [(str(task), curve) for task, curve in by_task if len(curve) >= fewest_steps]


def _difference(before: float, after: float, problems: float, comparisons: int) -> tuple[float, float, float, float]:
    """The change, its bounds and its p-value, with Bonferroni's correction.

    The error is that of the two-proportion z-test, from both scores pooled. Each side gets one more right and one more
    wrong answer (Agresti and Caffo 2000), so that a score of 0 or 1 does not pass for certain.
    """
    pooled = ((before + after) * problems + 2) / (2 * problems + 4)
    change, error = after - before, math.sqrt(2 * pooled * (1 - pooled) / problems)
    reach = float(ndtri(1 - LEVEL / comparisons / 2)) * error
    return change, max(change - reach, -1.0), min(change + reach, 1.0), min(1.0, normal_p(change / error) * comparisons)
