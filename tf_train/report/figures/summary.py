"""The figure of the report's first screen."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from tf_train.analysis.change import GAINED, LOST, NOT_TESTED
from tf_train.analysis.comparison import Comparison
from tf_train.analysis.series import ACCURACY, DIVERSITY, KL, LIKELIHOOD
from tf_train.analysis.task_summary import DRIFT, TaskSummary
from tf_train.report.figures.curves import accuracy_panel
from tf_train.report.figures.drift import drift_panel, likelihood_panel
from tf_train.report.figures.style import panels, set_title, shared_legend


def summary_figure(comparison: Comparison, tasks: Sequence[str]) -> Figure:
    """A panel for each task, by the measure that tells most, and with its verdict for a title."""
    figure, all_axes = panels(len(tasks), across=min(len(tasks), 2), width=3.3, height=2.5 if len(tasks) > 2 else 3.1)
    for axes, task in zip(all_axes, tasks, strict=True):
        own = [each for each in comparison.main.summaries if each.task == task and each.measure != DIVERSITY]
        summary = max(
            own, key=lambda each: (each.verdict in (GAINED, LOST) or bool(each.dip), each.measure == ACCURACY)
        )
        if summary.measure == DRIFT and task in set(comparison.main.drift["task"]):
            has_kl = (task, KL) in comparison.main.series.series
            drift_panel(axes, comparison, [task], "kl" if has_kl and not summary.dip else "affected")
        elif summary.measure == LIKELIHOOD:
            likelihood_panel(axes, comparison, task)
        elif summary.measure == ACCURACY:
            accuracy_panel(axes, comparison, task)
        set_title(axes, task, _verdict(summary))
    shared_legend(figure)
    return figure


def _verdict(summary: TaskSummary) -> str:
    if summary.verdict == NOT_TESTED:
        return ""
    is_takeover = (summary.measure, summary.verdict) == (DRIFT, LOST)
    return "takeover" if is_takeover else summary.on_the_way or summary.verdict
