"""The page's list of tasks: a row for each, with its verdict, its numbers and a small curve."""

from dataclasses import dataclass

import numpy as np

from tf_train.analysis.run_analysis import RunAnalysis
from tf_train.analysis.task_summary import TaskSummary
from tf_train.report.arrangement import needs_log_axis
from tf_train.report.describe import bounds, size, value

_CURVE_WIDTH, _CURVE_HEIGHT = 100, 24
_LEAST_RANGE = 0.1  # of a small curve's height, so that noise does not fill it


@dataclass(frozen=True)
class TaskRow:
    summary: TaskSummary
    before: str
    after: str
    change: str
    interval: str
    curve: str  # the points of an SVG polyline


def task_rows(analysis: RunAnalysis) -> list[TaskRow]:
    rows = []
    for each in analysis.summaries:
        change, series = each.change, each.change.series
        interval = bounds(change) + f" ({change.confidence:.0%})" * (change.confidence != 0.95)
        curve = _polyline({step: series.means[step] for step in analysis.series.line(series)})
        ends = value(series, change.before), value(series, change.after)
        rows.append(TaskRow(each, *ends, size(change) if curve else "-", (curve and interval) or "-", curve))
    return rows


def _polyline(curve: dict[int, float]) -> str:
    if len(curve) < 2:
        return ""
    steps, values = np.array(list(curve.items()), float).T
    across = np.log1p(steps) if needs_log_axis(steps) else steps
    xs = 1 + (_CURVE_WIDTH - 2) * (across - across[0]) / np.ptp(across)
    middle, height = (values.max() + values.min()) / 2, max(np.ptp(values), _LEAST_RANGE)
    ys = _CURVE_HEIGHT / 2 - (_CURVE_HEIGHT - 4) * (values - middle) / height
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
