"""Continual learning's matrix: the accuracy on each task after each phase."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from tf_train.analysis.comparison import Comparison
from tf_train.analysis.continual import phase_matrix
from tf_train.report.figures.style import panels, set_title, short

_MOST_RUNS, _MOST_ACROSS = 4, 30


def continual_figure(comparison: Comparison) -> Figure | None:
    """Tasks stand in the order of their phases, so the diagonal has each just after it was trained."""
    runs = [(key, each) for key, each in comparison.runs.items() if each.continual][:_MOST_RUNS]
    if not runs:
        return None
    matrices = []
    for _, analysis in runs:
        matrix = phase_matrix(analysis.series)
        trained = [task for phase in matrix.index for task in analysis.trained_on[0].get(phase, ()) if task in matrix]
        matrices.append(matrix[list(dict.fromkeys([*trained, *matrix]))].iloc[-_MOST_ACROSS:, :_MOST_ACROSS])
    down, across = np.max([each.shape for each in matrices], 0)
    figure, all_axes = panels(len(runs), min(len(runs), 2), width=2.6 + 0.34 * across, height=1.8 + 0.28 * down)
    for axes, matrix, (key, _) in zip(all_axes, matrices, runs, strict=True):
        image = axes.imshow(matrix, aspect="auto", cmap="Blues", vmin=0, vmax=1, interpolation="none")
        for (row, column), share in np.ndenumerate(matrix.to_numpy()):
            if np.isfinite(share):
                colour = "white" if share > 0.6 else "black"
                axes.text(column, row, f"{100 * share:.0f}", ha="center", va="center", size=8, color=colour)
        axes.set_xticks(range(matrix.shape[1]), [short(task, 16) for task in matrix], rotation=45, ha="right")
        axes.set_yticks(range(len(matrix)), [short(phase, 16) for phase in matrix.index])
        axes.set(xlabel="task", ylabel="after phase")
        set_title(axes, comparison.names[key])
    figure.colorbar(image, ax=all_axes, format=PercentFormatter(1), label="accuracy", shrink=0.8, aspect=30)
    return figure
