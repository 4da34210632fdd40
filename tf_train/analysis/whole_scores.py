"""Tasks of which only the whole score is known at each step: their sizes, and their subjects pooled."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from tf_train.analysis.grid import joined

MMLU, MMLU_SUBJECTS = "mmlu", 57
_MMLU_SUBJECT_PREFIX = "hendrycksTest-"


def unnamed_groups(tasks: Collection[str]) -> dict[str, list[str]]:
    """Before version 0.4, lm-eval scored MMLU's subjects and named no group for them."""
    subjects = sorted(task for task in tasks if task.startswith(_MMLU_SUBJECT_PREFIX))
    return {MMLU: subjects} if len(subjects) > 1 and MMLU not in tasks else {}


def problem_counts(scores: pd.DataFrame) -> pd.Series:
    """For each score. Where a tool gives no count, its standard error implies one: sqrt(p (1 - p) / (n - 1)).

    A score with neither gets the median of its task's others, or NaN.
    """
    share, error, given = (scores[name].astype(float) for name in ("accuracy", "stderr", "problems"))
    counts = given.where(given > 0, (share * (1 - share) / error.where(error > 0) ** 2 + 1).round())
    return counts.fillna(counts.groupby(scores["task"]).transform("median"))


def with_pooled_scores(scores: pd.DataFrame, groups: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """Adds a score for each group that has none, over all its members' problems, at the steps that they all have."""
    pooled = []
    for name, members in groups.items() if len(scores) else ():
        own = scores.assign(problems=problem_counts(scores))[scores["task"].isin(members)]
        own = own[own.groupby("step")["task"].transform("size") == len(members)]
        if name in set(scores["task"]) or own["problems"].isna().any() or own["metric"].nunique() > 1:
            continue
        steps = own.assign(accuracy=own["accuracy"] * own["problems"]).groupby("step", as_index=False)
        sums = steps.agg({"accuracy": "sum", "problems": "sum", "metric": "first", "protocol": "first"})
        pooled.append(sums.assign(task=name, accuracy=sums["accuracy"] / sums["problems"], stderr=np.nan))
    return joined([scores, *pooled], scores.columns)
