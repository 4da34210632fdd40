"""Continual learning's measures (Lopez-Paz and Ranzato 2017; Chaudhry et al. 2018), from each phase's end."""

import numpy as np
import pandas as pd

from tf_train.analysis.phases import TrainedOn
from tf_train.analysis.run_series import RunSeries
from tf_train.analysis.series import ACCURACY


def phase_matrix(run: RunSeries) -> pd.DataFrame:
    """The accuracy after each training phase, in rows, on each task. Empty with fewer than two phases."""
    ends = {phase.name: phase.end for phase in run.phases if not phase.blend}
    tasks = [each for each in run.of(ACCURACY) if not each.group] if len(ends) > 1 else []
    columns = {each.task: [each.means.get(step, np.nan) for step in ends.values()] for each in tasks}
    return pd.DataFrame(columns, list(ends), dtype=float)


def continual_measures(matrix: pd.DataFrame, trained_on: TrainedOn) -> dict[str, object] | None:
    """A phase that trained several tasks counts once, with their mean. None where no earlier phase's task is known."""
    if matrix.empty:
        return None
    own = {
        phase: tasks
        for phase in matrix.index
        if (tasks := list(matrix.columns.intersection(trained_on.get(phase, []))))
    }
    curves = [matrix.loc[phase:, tasks].mean(axis=1, skipna=False) for phase, tasks in own.items()]
    earlier = [curve for curve in curves if len(curve) > 1]
    # A task that is first scored after the first phase, and that no phase here trained, had a phase with no scores.
    named = {task for tasks in own.values() for task in tasks}
    orphans = [task for task in matrix if task not in named and np.isnan(matrix[task].iloc[0])]
    if not earlier:
        return None
    # A missing score leaves a measure empty. One over fewer tasks would pass for the published one.
    return {
        "average_accuracy": np.mean([*(curve.iloc[-1] for curve in curves), *matrix[orphans].iloc[-1]]),
        "backward_transfer": np.mean([curve.iloc[-1] - curve.iloc[0] for curve in earlier]),
        "forgetting": np.mean([curve.iloc[:-1].max() - curve.iloc[-1] for curve in earlier]),
        "phases": len(matrix),
        "phases_with_tasks": len(own),
        "tasks_without_phase": " ".join(orphans),
    }
