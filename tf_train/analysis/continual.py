"""Continual learning's measures (Lopez-Paz and Ranzato 2017; Chaudhry et al. 2018), from each phase's end."""

import numpy as np
import pandas as pd

from tf_train.analysis.phases import TrainedOn
from tf_train.analysis.run_series import RunSeries
from tf_train.analysis.series import ACCURACY


def phase_matrix(run: RunSeries) -> pd.DataFrame:
    """The accuracy after each training phase, in rows, on each task. Empty with fewer than two phases."""
    ends = {phase.name: phase.end for phase in run.phases if not phase.blend}
    tasks = [each for each in run.main(ACCURACY) if not each.is_ability] if len(ends) > 1 else []
    columns = {each.task: [each.means.get(step, np.nan) for step in ends.values()] for each in tasks}
    return pd.DataFrame(columns, list(ends), dtype=float)


def continual_measures(matrix: pd.DataFrame, trained_on: TrainedOn) -> dict[str, object] | None:
    """Those of Lopez-Paz and Ranzato 2017 and Chaudhry et al. 2018.

    A phase that trained several tasks counts once, with their mean, and one that trained none does not count.
    A measure is empty if it lacks a score or a phase's task. One over fewer tasks would pass for the published one.
    """
    if matrix.empty:
        return None
    unknown = [phase for phase in matrix.index if phase not in trained_on]
    own = {phase: list(matrix.columns.intersection(list(trained_on.get(phase, ())))) for phase in matrix.index}
    curves = [matrix.loc[phase:, tasks].to_numpy().mean(1) for phase, tasks in own.items() if tasks]
    earlier = [curve for curve in curves if len(curve) > 1]
    # A task that is first scored after the first phase, and that no phase here trained, had a phase with no scores.
    named = {task for tasks in own.values() for task in tasks}
    orphans = [task for task in matrix if task not in named and np.isnan(matrix[task].iloc[0])]

    def mean(values: list[float]) -> float:
        return float(np.mean(values)) if values and not unknown else np.nan

    return {
        "average_accuracy": mean([*(curve[-1] for curve in curves), *matrix[orphans].iloc[-1]]),
        "backward_transfer": mean([curve[-1] - curve[0] for curve in earlier]),
        "forgetting": mean([curve[:-1].max() - curve[-1] for curve in earlier]),
        "phases": len(matrix),
        "phases_without_task": " ".join(unknown),
        "tasks_without_phase": " ".join(orphans),
    }
