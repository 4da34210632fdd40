"""Tasks of which only the whole score is known at each step: their sizes, and their subjects pooled."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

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
